"""Reads a checkpoint's settings and tensors. It runs no code and no pickle from the checkpoint."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from safetensors import SafetensorError, safe_open

from vlmc.errors import VlmcError, first_line
from vlmc_compiler.checkpoint import mlx
from vlmc_graphs.families import FAMILIES
from vlmc_graphs.readers.config import Config
from vlmc_graphs.readers.source import Source
from vlmc_graphs.readers.tensors import Tensors
from vlmc_graphs.weights import Values

_FLOATS = ("F32", "F16", "BF16")
_LFS_POINTER = b"version https://git-lfs"


def read_text(path: Path) -> str:
    _require_content(path)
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


def read_source(folder: Path) -> Source:
    config = read_config(folder / "config.json")
    config.choice("model_type", FAMILIES)  # before any complaint about its other files
    processor = read_config(folder / "processor_config.json", required=False)
    if processor.has("image_processor"):
        preprocessor = processor.section("image_processor")
    else:
        preprocessor = read_config(folder / "preprocessor_config.json")
    return Source(config, preprocessor, _open_tensors(folder, config))


def _open_tensors(folder: Path, config: Config) -> Tensors:
    stored: dict[str, mlx.Stored] = {}
    is_mlx = mlx.quantization(config) is not None
    for shard in _shards(folder):
        with _open_shard(shard) as file:
            is_mlx |= (file.metadata() or {}).get("format") == "mlx"
            for name in file.keys():  # noqa: SIM118  (not a dict)
                tensor, load = file.get_slice(name), partial(_read_tensor, shard, name)
                stored[name] = mlx.Stored(tuple(tensor.get_shape()), tensor.get_dtype(), load)
    if is_mlx:
        stored = mlx.from_mlx(stored, config)
    for name, tensor in stored.items():
        if tensor.dtype not in _FLOATS and not name.endswith("position_ids"):
            floats = ", ".join(_FLOATS)
            raise VlmcError(f"tensor {name} is stored as {tensor.dtype}; vlmc reads {floats}")
    return Tensors({name: t.shape for name, t in stored.items()}, lambda name: stored[name].load())


def _read_tensor(shard: Path, name: str) -> Values:
    # Opened afresh each time, so that the pages of earlier tensors leave this process.
    with _open_shard(shard) as file:
        values: Values = file.get_tensor(name)
    return values


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or single.is_symlink():
        return [single]
    if index.exists():
        names = read_config(index).section("weight_map").values.values()
        if not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise VlmcError(f"{index} must name shards in its own folder")
        return [folder / name for name in sorted(set(names))]
    pickles = [path for suffix in ("bin", "pt", "pth") for path in folder.glob(f"*.{suffix}")]
    if pickles or (folder / "pytorch_model.bin.index.json").exists():
        raise VlmcError(f"{folder} has only pickle weights, which can run code; get safetensors")
    raise VlmcError(f"{folder} has neither {single.name} nor {index.name}; get safetensors weights")


def _open_shard(path: Path) -> Any:
    _require_content(path)
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        cause = first_line(error)
        raise VlmcError(f"{path} is truncated or damaged; download it again ({cause})") from None


def _require_content(path: Path) -> None:
    if not path.is_file():
        raise VlmcError(f"{path} is missing; download it into the checkpoint")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise VlmcError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
