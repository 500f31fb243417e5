"""A batch's output, which is also its record of what is done."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from vlmc.artifact.atomic import locked, replacing
from vlmc.batch.inputs import Key
from vlmc.errors import VlmcError

_ADVICE = "choose another output, or delete this one"


class Journal:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.done: set[Key] = set()
        self.rows = self.failed = 0

    def write(self, row: Mapping[str, Any]) -> None:
        # A name that is not UTF-8 holds surrogates, which this writes as JSON's escapes.
        self._file.write(
            f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace")
        )
        self._file.flush()
        self._count(row)

    def read_back(self) -> None:
        """Drops a last line that a kill cut short."""
        self._file.seek(0)
        whole = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                self.done.add((row["input"], row["page"]))
                self._count(row)
            except (ValueError, LookupError, TypeError):
                raise VlmcError(f"line {number} of {self._path} is not a row; mend it") from None
            whole += len(line)
        self._file.truncate(whole)

    def _count(self, row: Mapping[str, Any]) -> None:
        self.rows += 1
        self.failed += row["error"] is not None


@contextmanager
def open_journal(path: Path, settings: Mapping[str, Any]) -> Iterator[Journal]:
    """`settings` is all that an answer depends on. It is kept in a file beside the output."""
    if path.exists() and not path.is_file():
        raise VlmcError(f"{path} is not a plain file, which a batch needs in order to resume")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file, ExitStack() as stack:
        try:
            stack.enter_context(locked(path))
        except BlockingIOError:
            raise VlmcError(f"another batch is writing {path}") from None
        record = path.with_name(f"{path.name}.settings")
        if path.stat().st_size:
            _require_same(path, record, json.loads(json.dumps(settings)))
        else:
            with replacing(record) as written:
                written.write(json.dumps(settings, indent=1).encode())
        journal = Journal(path, file)
        journal.read_back()
        yield journal


def _require_same(path: Path, record: Path, settings: Mapping[str, Any]) -> None:
    try:
        earlier = dict(json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise VlmcError(f"{path} exists without a readable {record.name}; {_ADVICE}") from None
    if changed := [
        name for name in {**earlier, **settings} if earlier.get(name) != settings.get(name)
    ]:
        raise VlmcError(f"{path} was begun with other settings ({', '.join(changed)}); {_ADVICE}")
