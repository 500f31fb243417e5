"""Edits of an artifact's manifest, and the artifacts that releases made."""

import json
import lzma
import tarfile
from pathlib import Path

from vlmc.artifact.formats import sealed
from vlmc.artifact.reader import Artifact

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = sorted(path.name.removesuffix(".vlmc.xz") for path in FIXTURES.glob("*.vlmc.xz"))


def restate(folder, change, reseal=False):
    """With `reseal`, the result is what a compiler that meant it would have written."""
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(sealed(manifest) if reseal else manifest))
    return folder


def released_file(name, folder):
    path = folder / f"{name}.vlmc"
    path.write_bytes(lzma.decompress((FIXTURES / f"{name}.vlmc.xz").read_bytes()))
    return path


def released_folder(name, folder):
    with tarfile.open(released_file(name, folder)) as archive:
        archive.extractall(folder / name, filter="data")
    return folder / name


def released_answers(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def decoder_bytes(artifact):
    weights = Artifact(artifact).map("weights.safetensors")
    header = json.loads(bytes(weights[8 : 8 + int.from_bytes(weights[:8], "little")]))
    parts = "language_model", "text_model", "lm_head"
    return sum(t["shape"][0] for name, t in header.items() if any(part in name for part in parts))
