"""Builds a folder beside its destination and moves it into place only when it is whole."""

import glob
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlmc.artifact.atomic import abandoned, locked
from vlmc.artifact.manifest import MANIFEST_FILE
from vlmc.errors import VlmcError


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    destination = destination.resolve()
    require_replaceable(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{destination.name}.partial-"
    for leftover in abandoned(destination.parent.glob(f"{glob.escape(prefix)}*")):
        shutil.rmtree(leftover, ignore_errors=True)
    staging = destination.with_name(prefix + secrets.token_hex(4))
    staging.mkdir()
    try:
        with locked(staging):
            yield staging
            require_replaceable(destination)
            _move_into_place(staging, destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_replaceable(destination: Path) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        manifest = json.loads((destination / MANIFEST_FILE).read_bytes())
        ours = {MANIFEST_FILE, *manifest["files"]} if "vlmc_version" in manifest else None
    except (OSError, ValueError, TypeError, KeyError):
        ours = None
    if ours is None:
        raise VlmcError(f"{destination} exists and is not an artifact; choose another output")
    if others := sorted(path.name for path in destination.iterdir() if path.name not in ours):
        raise VlmcError(f"{destination} holds {others[0]}, which replacing it would delete")


def _move_into_place(staging: Path, destination: Path) -> None:
    """Whatever was at the destination ends up at `staging`."""
    if not destination.exists():
        staging.rename(destination)
        return
    # A crash between the renames leaves the old artifact here.
    previous = destination.with_name(f"{destination.name}.previous-{secrets.token_hex(4)}")
    destination.rename(previous)
    try:
        staging.rename(destination)
    finally:
        previous.rename(staging if destination.exists() else destination)
