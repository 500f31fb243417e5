"""Turns a batch's paths into items, each of which gives one row."""

import json
import os
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmc.errors import VlmcError, first_line
from vlmc.images.documents import Page, Pages, Pdf, choose_pages, open_document
from vlmc.limits import Limits

Key = tuple[str, int | None]  # a row's `input` and `page`
Part = dict[str, Any]

_DOCUMENTS = {".pdf", ".tif", ".tiff"}
# With those that vlmc cannot read, so that each gets a row that says so.
_IMAGES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp", ".avif"),
    *(".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpx", ".jxl", ".svg"),
}
_SIGNATURES = (b"%PDF", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Item:
    input: str
    page: int | None = None
    parts: Sequence[Part] = ()
    prompt: str | None = None  # if it has its own
    error: str | None = None
    copied: dict[str, Any] = field(default_factory=dict)  # into its row

    @property
    def key(self) -> Key:
        return self.input, self.page


@dataclass
class Inputs:
    """Holds only the files' names. A document's pages are counted when its turn comes."""

    files: list[Path]
    skipped: int  # files in folders that are neither images nor documents
    pages: Pages | None
    limits: Limits

    @classmethod
    def find(cls, paths: Sequence[Path], pages: Pages | None, limits: Limits) -> "Inputs":
        files, skipped = [], 0
        for path in paths:
            if not path.exists():
                raise VlmcError(f"the input {path} does not exist")
            if not path.is_dir():
                files.append(path)
                continue
            for file in _walk(path):
                if file.suffix.lower() in _IMAGES | _DOCUMENTS or file.is_dir():
                    files.append(file)
                else:
                    skipped += 1
        if not files:
            raise VlmcError(f"found no image or document in {', '.join(map(str, paths))}")
        distinct: dict[str, Path] = {}  # a file that is reached twice is still one input
        for file in files:
            distinct.setdefault(os.path.abspath(file), file)  # noqa: PTH100  (it keeps links)
        return cls(list(distinct.values()), skipped, pages, limits)

    def least_count(self) -> int:
        return sum(sum(1 for _ in _lines(f)) if _is_rows(f) else 1 for f in self.files)

    def items(self, done: Container[Key], found_more: Callable[[int], None]) -> Iterator[Item]:
        """Those that are not done. `found_more` hears of each document's further pages."""
        for path in self.files:
            if _is_rows(path):
                rows = (_from_row(path, number, line) for number, line in _lines(path))
                yield from (item for item in rows if item.key not in done)
            elif (str(path), None) not in done:
                items = self._from_file(path)
                found_more(len(items) - 1)
                yield from (item for item in items if item.key not in done)

    def _from_file(self, path: Path) -> list[Item]:
        name = str(path)
        whole = Item(name, parts=[{"type": "image", "image": path}])
        try:
            if not path.is_file():  # a pipe would never end
                raise VlmcError(f"cannot read {name}: it is a broken link, or no plain file")
            with path.open("rb") as file:
                if path.suffix.lower() not in _DOCUMENTS and file.read(4) not in _SIGNATURES:
                    return [whole]
            document = open_document(path, name, self.limits)
            if len(document) == 1 and not isinstance(document, Pdf):
                return [whole]
            numbers = choose_pages(self.pages, len(document), name)
        except (VlmcError, OSError) as error:
            return [Item(name, error=str(error))]
        pages = (Page(document, number) for number in numbers)
        return [Item(name, page.number, [{"type": "image", "image": page}]) for page in pages]


def _walk(folder: Path) -> Iterator[Path]:
    """In order, without hidden files and linked folders. A folder that it cannot list is given."""
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.name.startswith(".") or (entry.is_symlink() and entry.is_dir()):
            continue
        yield from _walk(entry) if entry.is_dir() else [entry]


def _is_rows(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def _from_row(path: Path, number: int, line: bytes) -> Item:
    name = f"{path}:{number}"
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        return Item(name, error=f"{name} is not valid JSON in UTF-8: {first_line(error)}")
    if not isinstance(row, dict):
        return Item(name, error=f"{name} must be a JSON object")
    copied = {"id": row["id"]} if "id" in row else {}
    prompt, images = row.get("prompt"), row.get("images", row.get("image")) or []
    images = images if isinstance(images, list) else [images]
    if not isinstance(prompt, str | None) or not all(isinstance(image, str) for image in images):
        return Item(name, error=f"{name} needs a text as prompt and paths as images", copied=copied)
    sources = [image if image.startswith("data:") else path.parent / image for image in images]
    parts = [{"type": "image", "image": source, "pages": row.get("pages")} for source in sources]
    return Item(name, None, parts, prompt, copied=copied)
