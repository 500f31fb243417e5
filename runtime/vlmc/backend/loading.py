"""Loads one build of an artifact onto its device."""

from collections.abc import Iterator, Sequence
from typing import Any

from vlmc.artifact.formats import REMEDY
from vlmc.artifact.manifest import Build, Entry, Manifest, Tensor
from vlmc.artifact.reader import Artifact
from vlmc.backend.cpu_device import CpuDevice
from vlmc.backend.device import Device
from vlmc.errors import VlmcError, first_line


def load_build(artifact: Artifact, build: Build, threads: int) -> Device[Any]:
    modules = [artifact.read(name) for name in (build.language, build.vision)]
    try:
        device = CpuDevice(modules, artifact.map(build.weights), threads)
    except (RuntimeError, ValueError, IndexError) as error:
        raise VlmcError(f"{artifact.path} does not load: {first_line(error)}") from None
    for entry, pools in _entries(artifact.manifest):
        declared = device.signature(entry.function)
        if declared is None:
            module = entry.function.partition(".")[0]
            raise VlmcError(f"{artifact.path} lacks a part of its {module} module; {REMEDY}")
        inputs = [tensor.mlir_shape for tensor in (*entry.inputs, *pools)]
        outputs = [tensor.mlir_shape for tensor in (*entry.outputs, *pools)]
        if declared != (inputs, outputs):
            raise VlmcError(
                f"{artifact.path} is damaged (its manifest and its module disagree on the shapes "
                f"of {entry.function}); {REMEDY}"
            )
    return device


def _entries(manifest: Manifest) -> Iterator[tuple[Entry, Sequence[Tensor]]]:
    """Every entry, with the pools that follow its listed inputs and outputs."""
    pools = manifest.language.declared_pools
    for bucket in manifest.language.buckets:
        yield from ((bucket.embed, ()), (bucket.tokens, pools), (bucket.embeddings, pools))
    for tower in manifest.vision.buckets:
        yield from ((stage, ()) for stage in tower.stages)
