"""Writing so that no reader sees half of a result, and no killed writer leaves any for long."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".vlmc-partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_SUFFIX}")
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        with locked(path.parent, wait=True):  # so that nobody finds the new file before its lock
            for leftover in abandoned(path.parent.glob(f".*{_SUFFIX}")):
                with suppress(OSError):  # it may be another user's
                    leftover.unlink()
            partial.touch(exist_ok=False)
            stack.enter_context(locked(partial))
        with partial.open("r+b") as file:
            yield file
        partial.replace(path)


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Marks a file or folder as in use. The system lets go when the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def abandoned(paths: Iterable[Path]) -> Iterator[Path]:
    """Those that no process has locked."""
    for path in paths:
        with suppress(OSError), locked(path):
            yield path
