"""The models that were compiled on first use, kept under the user's cache."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlmc.artifact.atomic import locked
from vlmc.artifact.hub import is_hub_id
from vlmc.artifact.manifest import MANIFEST_FILE
from vlmc.artifact.placement import choose_cards, parse_device
from vlmc.artifact.reader import Artifact, CheckpointError, open_artifact
from vlmc.errors import VlmcError

_RECORD, _ARTIFACT = "source.json", "artifact"
_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".txt", ".safetensors", ".gguf")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vlmc"


def module_cache() -> Path:
    return Path(os.environ.get("VLMC_MODULE_CACHE") or cache_folder() / "modules")


@dataclass(frozen=True)
class Entry:
    """One model's place in the store. `source` is a hub id or an absolute path."""

    source: str
    mmproj: str | None = None

    @classmethod
    def of(cls, model: str, mmproj: str | os.PathLike[str] | None = None) -> "Entry":
        source = model if not Path(model).exists() and is_hub_id(model) else _absolute(model)
        return cls(source, _absolute(mmproj) if mmproj else None)

    @property
    def name(self) -> str:
        return Path(self.source).name if self._is_local else self.source

    @property
    def folder(self) -> Path:
        key = hashlib.sha256(json.dumps([self.source, self.mmproj]).encode()).hexdigest()
        return cache_folder() / "models" / key[:16]

    @property
    def artifact(self) -> Path:
        return self.folder / _ARTIFACT

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.artifact.glob("*"))

    def current(self, device: str = "auto") -> Artifact | None:
        """None if it was never compiled, its files have changed, or it cannot run here."""
        with suppress(OSError, ValueError, KeyError, VlmcError):
            recorded = json.loads((self.folder / _RECORD).read_bytes())["files"]
            # A checkpoint may be deleted once it is compiled.
            if self._fingerprint() in (recorded, []):
                artifact = Artifact(self.artifact)
                artifact.place(device)
                return artifact
        return None

    def compile(self, device: str = "auto") -> Artifact:
        targets = ["host", *_gpu_targets(device)]
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder, wait=True):  # whoever comes second finds it done
            if artifact := self.current(device):
                return artifact
            record = {"source": self.source, "mmproj": self.mmproj, "files": self._fingerprint()}
            # In a process of its own, so that this one never holds JAX or the compiler's memory.
            job = [self.source, str(self.artifact), self.mmproj or "", *targets]
            command = [sys.executable, "-P", "-m", "vlmc.artifact.compile_job", *job]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            if done.returncode:
                with suppress(OSError):
                    self.folder.rmdir()
                cause = done.stdout.decode(errors="replace").strip()
                raise VlmcError(cause or f"compiling {self.name} ended with {done.returncode}")
            (self.folder / _RECORD).write_text(json.dumps(record))
            return Artifact(self.artifact)

    def remove(self) -> None:
        with locked(self.folder, wait=True):
            shutil.rmtree(self.folder)

    @property
    def _is_local(self) -> bool:
        return Path(self.source).is_absolute()

    def _fingerprint(self) -> list[list[object]]:
        """Each file's name, size and times. A hub id stays at the commit that it first had."""
        if not self._is_local:
            return []
        path = Path(self.source if Path(self.source).exists() else self.source.rpartition(":")[0])
        if path.is_file():  # with its other parts, and whichever mmproj it takes
            stem = path.name.partition("-0000")[0]
            files = [
                p for p in path.parent.iterdir() if p.name.startswith(stem) or "mmproj" in p.name
            ]
        else:
            files = [*path.glob("*"), *path.glob("*/*.gguf")] if path.is_absolute() else []
        files += [Path(self.mmproj)] if self.mmproj and files else []
        stats = (
            (p, p.stat()) for p in sorted(files) if p.suffix in _CHECKPOINT_SUFFIXES and p.exists()
        )
        return [[p.name, stat.st_size, stat.st_mtime_ns] for p, stat in stats]


def entries() -> Iterator[Entry]:
    for record in sorted((cache_folder() / "models").glob(f"*/{_RECORD}")):
        with suppress(OSError, ValueError, KeyError):
            fields = json.loads(record.read_bytes())
            yield Entry(fields["source"], fields["mmproj"])


def find_entry(name: str) -> Entry | None:
    """By its source, or by the name that `vlmc list` shows, with or without its owner."""
    stored, source = list(entries()), Entry.of(name).source
    found = [entry for entry in stored if source == entry.source or name == entry.folder.name]
    found = found or [entry for entry in stored if name in (entry.name, Path(entry.name).name)]
    if len(found) > 1:
        listed = ", ".join(f"{entry.folder.name} ({entry.source})" for entry in found)
        raise VlmcError(f"{name} could be any of these; give its id or path: {listed}")
    return found[0] if found else None


def open_model(
    name: str | os.PathLike[str] | None,
    mmproj: str | os.PathLike[str] | None = None,
    compiles: bool = True,
    device: str = "auto",
) -> Artifact:
    """An artifact, or whatever `vlmc compile` takes, which is then compiled once."""
    parse_device(device)
    if name is None:
        return open_artifact(None)
    entry, is_bare = Entry.of(os.fspath(name), mmproj), os.sep not in os.fspath(name)
    if is_bare and not Path(name).exists():
        entry = find_entry(os.fspath(name)) or entry
    if artifact := entry.current(device if compiles else "auto"):
        return artifact
    if not entry.artifact.exists() or (Path(name) / MANIFEST_FILE).exists():
        try:
            return open_artifact(name)
        except CheckpointError:
            if not compiles:
                raise
    if not compiles:
        raise VlmcError(f"{name} has changed since it was compiled; `vlmc run` compiles it again")
    return entry.compile(device)


def _gpu_targets(device: str) -> list[str]:
    """Only a GPU that is asked for by name is compiled for."""
    kind, number = parse_device(device)
    if kind != "cuda":
        return []
    card = choose_cards(number)[0]
    if not card.runs("sm_80"):
        raise VlmcError(f"the {card.name} is sm_{card.capability}, and vlmc needs sm_80 or later")
    return ["cuda-sm90" if card.runs("sm_90") else "cuda-sm80"]


def _absolute(path: str | os.PathLike[str]) -> str:
    """A file keeps its own name, since a hub cache's files are links to nameless blobs."""
    path = Path(path)
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
