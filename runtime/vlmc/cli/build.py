"""`vlmc compile` and `vlmc verify`, whose packages load only when they are called."""

import importlib
import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Argument, Exit, Option

from vlmc.artifact import open_artifact
from vlmc.cli import options
from vlmc.cli.run import image_parts
from vlmc.errors import VlmcError
from vlmc.limits import Limits


class Quant(StrEnum):
    q8 = "q8"
    q4 = "q4"
    f32 = "f32"


def compile_command(
    model: Annotated[str, Argument(help="A checkpoint's folder or hub id.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: artifacts/<name>.")
    ] = None,
    quant: Annotated[Quant, Option(help="How weights are stored.")] = Quant.q8,
    emit_mlir: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the StableHLO and the linked MLIR.")
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(help="host (the default), all, or a CPU such as x86-64-v3 or arm64. Repeatable."),
    ] = None,
    module_cache: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="VLMC_MODULE_CACHE", help="Default: ~/.cache/vlmc/modules."),
    ] = None,
) -> None:
    """Compile a checkpoint into an artifact."""
    from vlmc.progress import Progress

    pipeline = _from_extra("vlmc_compiler.pipeline", "compile")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache, targets = module_cache or home / "vlmc" / "modules", target or ["host"]
    print(pipeline.compile_model(model, output, quant.value, emit_mlir, targets, cache, Progress()))


def verify_command(
    reference: Annotated[str, Option(metavar="MODEL", help="The checkpoint's folder or hub id.")],
    artifact: options.ArtifactName = None,
    images: options.Images = None,
    max_image_tokens: options.MaxImageTokens = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Compare an artifact with transformers, stage by stage."""
    from vlmc.progress import Progress

    verify = _from_extra("vlmc_verify.verify", "verify").verify
    parts = image_parts(images or [], Limits())
    report = verify(
        open_artifact(artifact), reference, parts, max_image_tokens, threads, Progress()
    )
    print(json.dumps(report.as_json()) if as_json else report.as_table())
    if report.first_difference:
        print(f"error: the first stage that differs is {report.first_difference}", file=sys.stderr)
        raise Exit(1)


def _from_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise VlmcError(
            f"`vlmc {extra}` needs {error.name}; install vlmc with its extra: vlmc[{extra}]"
        ) from None
