"""The checkpoints and artifacts that the benchmark runs, built under .bench/ on first use."""

from functools import cache
from pathlib import Path

from support.checkpoints import write_checkpoint
from support.real_sizes import REAL_SIZES
from vlmc.artifact.hub import checkpoint_folder
from vlmc_compiler.pipeline import compile_model

HOME = Path(".bench")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def checkpoint(name):
    if name == "smolvlm":
        return checkpoint_folder(SMOLVLM)
    return _once(HOME / name, lambda folder: write_checkpoint(folder, REAL_SIZES[name]))


def gguf(name):
    import gguf_files

    return _once(HOME / f"{name}-gguf", lambda folder: gguf_files.convert(checkpoint(name), folder))


@cache
def artifact(name, quant="q8"):
    """Compiled afresh in each run, so that it is today's code that is timed."""
    output = HOME / f"{name}-{quant}"
    return compile_model(str(checkpoint(name)), output, quant, module_cache=HOME / "modules")


def _once(folder, build):
    if not folder.exists():
        build(partial := folder.with_name(f"{folder.name}.partial"))
        partial.rename(folder)
    return folder
