"""The checkpoints and artifacts that the benchmark runs, built under .bench/ on first use."""

import json
from functools import cache, partial
from pathlib import Path

from support.checkpoints import write_checkpoint
from support.real_sizes import REAL_SIZES
from vlmc_sources.locate import checkpoint_folder
from vlmc.artifact.reader import Artifact
from vlmc_compiler.pipeline import compile_model
from vlmc_compiler.targets import host_target

HOME = Path(".bench")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def checkpoint(name):
    if name == "smolvlm":
        return checkpoint_folder(SMOLVLM)
    return once(HOME / name, lambda folder: write_checkpoint(folder, REAL_SIZES[name]))


def gguf(name):
    import gguf_files

    return once(HOME / f"{name}-gguf", lambda folder: gguf_files.convert(checkpoint(name), folder))


def artifact(name, quant="q8", target=None):
    return _compiled(name, quant, target or host_target().name)


@cache
def _compiled(name, quant, target):
    """Compiled afresh in each run, so that it is today's code that is timed."""
    output = HOME / f"{name}-{quant}-{target}"
    return compile_model(
        str(checkpoint(name)), output, quant, targets=[target], module_cache=HOME / "modules"
    )


def decoder_bytes(artifact):
    weights = Artifact(artifact).map("weights.safetensors")
    header = json.loads(bytes(weights[8 : 8 + int.from_bytes(weights[:8], "little")]))
    parts = "language_model", "text_model", "lm_head"
    return sum(t["shape"][0] for name, t in header.items() if any(part in name for part in parts))


def once(folder, build):
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.partial")
        build(unfinished)
        unfinished.rename(folder)
    return folder


def openvino_towers():
    from smolvlm_tower import write_openvino_models

    return once(HOME / "smolvlm-openvino", partial(write_openvino_models, checkpoint("smolvlm")))
