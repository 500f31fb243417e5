"""PDFs and TIFFs of several pages. A page becomes an image only when it is needed."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmc.errors import VlmcError
from vlmc.images.decode import ImageFile, read_file, read_image, tiff_pages
from vlmc.images.sniff import is_pdf
from vlmc.layouts.base import Size
from vlmc.limits import Limits

Source = str | os.PathLike[str] | bytes
Pages = str | int | Sequence[int]  # such as "1-3,7" or "5-", counted from 1
# From a page's shape, the pixels that the model will use.
Sizer = Callable[[tuple[float, float]], Size]

_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:(-)\s*(\d{1,9})?\s*)?")
_LONGEST_ASPECT = 200


@dataclass(frozen=True)
class Pdf:
    source: Source
    name: str
    limits: Limits
    sizes: Sequence[tuple[float, float]]  # in points

    def __len__(self) -> int:
        return len(self.sizes)

    def read(self, number: int, sizer: Sizer) -> ImageFile:
        name, (width, height) = _page_name(self.name, number), self.sizes[number - 1]
        if not 0 < max(width, height) <= _LONGEST_ASPECT * min(width, height):
            raise VlmcError(f"{name} has an unusable size, {width:g} by {height:g} points")
        size = sizer((width, height))
        if size[0] * size[1] > self.limits.image_pixels:
            raise VlmcError(
                f"{name} needs more than the limit of {self.limits.image_pixels:,} pixels"
            )
        rendered = _run_job(self.source, name, self.limits, page=number - 1, size=size)
        return read_image(rendered, name, self.limits)


@dataclass(frozen=True)
class Scans:
    """A TIFF, or any other image as a document of one page."""

    content: bytes
    name: str
    limits: Limits
    frames: Sequence[int]

    def __len__(self) -> int:
        return len(self.frames)

    def read(self, number: int, sizer: Sizer) -> ImageFile:
        name = _page_name(self.name, number) if len(self) > 1 else self.name
        return read_image(self.content, name, self.limits, self.frames[number - 1])


Document = Pdf | Scans


@dataclass(frozen=True)
class Page:
    document: Document
    number: int


def open_document(source: Source, name: str, limits: Limits) -> Document:
    document: Document
    if starts_as_pdf(source):
        if isinstance(source, bytes) and len(source) > limits.image_bytes:
            raise VlmcError(f"{name} is larger than the limit of {limits.image_bytes:,} bytes")
        sizes = json.loads(_run_job(source, name, limits, most_pages=limits.document_pages))
        document = Pdf(source, name, limits, sizes)
    else:
        content = source if isinstance(source, bytes) else read_file(source, name, limits)
        document = Scans(content, name, limits, tiff_pages(content, name, limits))
    if len(document) > limits.document_pages:
        raise VlmcError(f"{name} has more than the limit of {limits.document_pages:,} pages")
    return document


def starts_as_pdf(source: object) -> bool:
    """A path that is no plain file is not opened, since a pipe can be read only once."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113  (it never raises)
        try:
            with Path(source).open("rb") as file:
                source = file.read(1024)
        except OSError:
            return False
    return isinstance(source, bytes) and is_pdf(source)


def choose_pages(pages: Pages | None, count: int, name: str) -> list[int]:
    """A range may run past the last page, but must not start there."""
    chosen: dict[int, None] = {}
    for first, last in parse_pages("1-" if pages is None else pages):
        if first > count:
            raise VlmcError(f"{name} has no page {first}; its last is {count}")
        chosen |= dict.fromkeys(range(first, min(last or count, count) + 1))
    return list(chosen)


def parse_pages(pages: object) -> list[tuple[int, int | None]]:
    """The first and last page of each range. None is the document's last."""
    words = list(pages) if isinstance(pages, list | tuple | range) else str(pages).split(",")
    ranges = []
    for word in words[:1000] if 0 < len(words) <= 1000 else [""]:
        match = _RANGE.fullmatch(str(word))
        first = int(match[1]) if match else 0
        last = first if not match or not match[2] else int(match[3]) if match[3] else None
        if first < 1 or (last is not None and last < first):
            raise VlmcError(f"pages must be such as 3, 1-3,7 or 5-, from 1; got {pages!r:.60}")
        ranges.append((first, last))
    return ranges


def _page_name(name: str, number: int) -> str:
    return f"{name}, page {number}"


def _run_job(source: Source, name: str, limits: Limits, **job: object) -> bytes:
    path, content = (None, source) if isinstance(source, bytes) else (os.fspath(source), b"")
    line = json.dumps(job | {"path": path, "memory": limits.page_bytes}).encode()
    # By its path, so that it does not import the rest of vlmc.
    command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_job.py"))]
    try:
        done = subprocess.run(
            command,
            input=b"\n".join([line, content]),
            capture_output=True,
            timeout=limits.page_seconds,
            start_new_session=True,  # Ctrl-C is for its parent, and must not look like damage
        )
    except subprocess.TimeoutExpired:
        raise VlmcError(f"{name} takes longer than the limit of {limits.page_seconds} s") from None
    if not done.returncode:
        return done.stdout
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if not cause.startswith("is "):
        cause = f"is a damaged PDF, or needs more than the limit of {limits.page_bytes:,} bytes"
    raise VlmcError(f"{name} {cause}")
