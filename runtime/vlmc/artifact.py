"""Finds and opens artifacts, and checks them before any of their code runs."""

import hashlib
import json
import mmap
from importlib.metadata import version
from pathlib import Path

from pydantic import ValidationError

from vlmc import cpu
from vlmc.errors import VlmcError, describe_invalid
from vlmc.manifest import FORMAT_VERSION, MANIFEST_FILE, WEIGHTS_FILE, Build, Manifest

DEFAULT_FOLDER = Path("artifacts")
_REMEDY = "copy the artifact again, or recompile it"


def only_artifact(folder: Path = DEFAULT_FOLDER) -> Path:
    found = sorted(path.parent for path in folder.glob(f"[!.]*/{MANIFEST_FILE}"))
    if not found:
        raise VlmcError(f"no artifact under {folder}/; run `vlmc compile MODEL`, or name one")
    if found[1:]:
        raise VlmcError(f"name one of these artifacts: {', '.join(map(str, found))}")
    return found[0]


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
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / MANIFEST_FILE).is_file():
            if (path / "config.json").is_file():
                raise VlmcError(f"{path} is a checkpoint; run `vlmc compile` on it first")
            problem = f"has no {MANIFEST_FILE}" if path.exists() else "does not exist"
            raise VlmcError(f"{path} is not an artifact: it {problem}")
        where = path / MANIFEST_FILE
        self.manifest = parse_manifest(where.read_bytes(), str(where))
        for name, file in self.manifest.files.items():
            if not (path / name).is_file():
                raise VlmcError(f"{path / name} is missing; {_REMEDY}")
            if (size := (path / name).stat().st_size) != file.size:
                raise VlmcError(f"{path / name} has {size} bytes, not {file.size}; {_REMEDY}")

    def read(self, name: str) -> bytes:
        content = (self.path / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name].sha256:
            raise VlmcError(f"{self.path / name} does not match its hash; {_REMEDY}")
        return content

    def map_weights(self) -> memoryview:
        with (self.path / WEIGHTS_FILE).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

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
                f"{', '.join(gaps[nearest])}; recompile it for this CPU"
            )
        return nearest
