"""`vlmc compile`: a checkpoint into an artifact."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlmc.cli.extras import import_extra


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

    pipeline = import_extra("vlmc_compiler.pipeline", "compile")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache, targets = module_cache or home / "vlmc" / "modules", target or ["host"]
    print(pipeline.compile_model(model, output, quant.value, emit_mlir, targets, cache, Progress()))
