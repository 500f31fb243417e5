"""Reads a checkpoint's small files."""

import json
from pathlib import Path

from vlmc.errors import VlmcError, first_line
from vlmc_graphs.readers.config import Config

_LFS_POINTER = b"version https://git-lfs"


def read_text(path: Path) -> str:
    require_content(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise VlmcError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_config(path: Path, required: bool = True) -> Config:
    if not required and not path.exists() and not path.is_symlink():
        return Config({}, path.name)
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise VlmcError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(values, dict):
        raise VlmcError(f"{path} must hold a JSON object")
    return Config(values, path.name)


def require_content(path: Path) -> None:
    if not path.is_file():
        raise VlmcError(f"{path} is missing; download it into the checkpoint")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise VlmcError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
