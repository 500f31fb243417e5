"""Finds and opens artifacts, and checks them before any of their code runs."""

import hashlib
import json
import mmap
import os
import tarfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from vlmc import cpu
from vlmc.errors import VlmcError, describe_invalid
from vlmc.files import replacing
from vlmc.hub import download, is_hub_id
from vlmc.manifest import FORMAT_VERSION, MANIFEST_FILE, Build, Manifest

DEFAULT_FOLDER = Path("artifacts")
_PACKED = "*.vlmc"
_REMEDY = "copy the artifact again, or recompile it"


class _Place(NamedTuple):
    path: Path
    offset: int
    size: int


def open_artifact(name: str | os.PathLike[str] | None) -> "Artifact":
    """A folder, a packed file or a hub id. None is the only artifact under artifacts/."""
    if name is None:
        return Artifact(_only_artifact(DEFAULT_FOLDER, f"[!.]*/{MANIFEST_FILE}"))
    if Path(name).exists() or not isinstance(name, str) or not is_hub_id(name):
        return Artifact(Path(name))
    # The manifest comes first, so that a checkpoint's id does not download its weights.
    folder = download(name, [MANIFEST_FILE, _PACKED])
    if (manifest := folder / MANIFEST_FILE).exists():
        files = parse_manifest(manifest.read_bytes(), f"{name}/{MANIFEST_FILE}").files
        return Artifact(download(name, [MANIFEST_FILE, *files]))
    if not any(folder.glob(_PACKED)):
        raise VlmcError(f"{name} holds no artifact; if it is a checkpoint, `vlmc compile` it")
    return Artifact(_only_artifact(folder, MANIFEST_FILE))


def _only_artifact(folder: Path, manifests: str) -> Path:
    found = sorted([*(path.parent for path in folder.glob(manifests)), *folder.glob(_PACKED)])
    if not found:
        raise VlmcError(f"no artifact under {folder}/; run `vlmc compile MODEL`, or name one")
    if found[1:]:
        raise VlmcError(f"name one of these artifacts: {', '.join(map(str, found))}")
    return found[0]


def _folder_places(folder: Path) -> dict[str, _Place]:
    files = [path for path in folder.glob("*") if path.is_file()]
    return {path.name: _Place(path, 0, path.stat().st_size) for path in files}


def _archive_places(path: Path) -> dict[str, _Place]:
    """Nothing is extracted, and a link is no member, so no name can lead outside."""
    try:
        with tarfile.open(path, "r:") as archive:
            members = [member for member in archive if member.isreg() and not member.issparse()]
    except (tarfile.TarError, ValueError):
        raise VlmcError(f"{path} is truncated, or is not a packed artifact; {_REMEDY}") from None
    return {member.name: _Place(path, member.offset_data, member.size) for member in members}


def parse_manifest(text: bytes, where: str) -> Manifest:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise VlmcError(f"{where} is not valid JSON; {_REMEDY}") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise VlmcError(f"{where} is not the manifest of a vlmc artifact")
    if fields["format"] != FORMAT_VERSION:
        raise VlmcError(
            f"{where} has format {fields['format']!r:.20} and this vlmc reads {FORMAT_VERSION}; "
            "upgrade vlmc"
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise VlmcError(f"{where} is damaged ({describe_invalid(error)}); {_REMEDY}") from None


class Artifact:
    """A folder, or the tar file that `pack` makes of one, which is read in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places = _archive_places(path) if path.is_file() else _folder_places(path)
        if MANIFEST_FILE not in self._places:
            if "config.json" in self._places:
                raise VlmcError(f"{path} is a checkpoint; run `vlmc compile` on it first")
            problem = f"has no {MANIFEST_FILE}" if path.exists() else "does not exist"
            raise VlmcError(f"{path} is not an artifact: it {problem}")
        self.manifest = parse_manifest(bytes(self.map(MANIFEST_FILE)), str(path / MANIFEST_FILE))
        for name, file in self.manifest.files.items():
            if name not in self._places:
                raise VlmcError(f"{path / name} is missing; {_REMEDY}")
            if (size := self._places[name].size) != file.size:
                raise VlmcError(f"{path / name} has {size} bytes, not {file.size}; {_REMEDY}")

    def map(self, name: str) -> memoryview:
        """A file's bytes, unchecked and not copied."""
        path, offset, size = self._places[name]
        if not size:
            return memoryview(b"")
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapped)[offset : offset + size]

    def read(self, name: str) -> bytes:
        content = bytes(self.map(name))
        self._check(name, content)
        return content

    def check_all(self) -> None:
        for name in self.manifest.files:
            self._check(name, self.map(name))

    def pack(self, output: Path) -> None:
        """A tar file's members start at multiples of 512 bytes, so its weights can be mapped."""
        if output.exists():
            try:
                is_packed = output.is_file() and MANIFEST_FILE in _archive_places(output)
            except VlmcError:
                is_packed = False
            if not is_packed:
                raise VlmcError(f"{output} exists and is not a packed artifact; choose another")
        self.check_all()
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file, tarfile.open(fileobj=file, mode="w") as archive:
            for name in (MANIFEST_FILE, *sorted(self.manifest.files)):
                member, place = tarfile.TarInfo(name), self._places[name]
                member.size = place.size
                with place.path.open("rb") as source:
                    source.seek(place.offset)
                    archive.addfile(member, source)

    def _check(self, name: str, content: bytes | memoryview) -> None:
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name].sha256:
            raise VlmcError(f"{self.path / name} does not match its hash; {_REMEDY}")

    def runnable_build(self) -> Build:
        built, installed = self.manifest.iree_version, version("iree-base-runtime")
        if built != installed:
            raise VlmcError(
                f"{self.path} was built with IREE {built} and {installed} is installed; "
                f"install iree-base-runtime=={built}, or recompile"
            )
        gaps = {b: cpu.missing(b.architecture, b.features) for b in self.manifest.builds}
        nearest = min(gaps, key=lambda b: (b.architecture != cpu.architecture(), len(gaps[b])))
        if gaps[nearest]:
            raise VlmcError(
                f"{self.path} was built for {nearest.target}, and this machine lacks "
                f"{', '.join(gaps[nearest])}; recompile it with a --target for this CPU"
            )
        return nearest
