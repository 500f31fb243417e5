"""The checkpoints and artifacts that the benchmark runs, built under .bench/ on first use."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from support import specs
from support.checkpoints import write_checkpoint
from vlmc.hub import checkpoint_folder
from vlmc_compiler.pipeline import compile_model

HOME = Path(".bench")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Random weights at the published sizes. Speed does not depend on the values.
REAL_SIZES = {
    "interleave": replace(
        specs.INTERLEAVE.changed(
            text_config={"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24}
            | {"num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 152000}
            | {"max_position_embeddings": 32768},
            vision_config={"hidden_size": 1152, "intermediate_size": 4304, "image_size": 384}
            | {"num_hidden_layers": 26, "num_attention_heads": 16},
        ),
        preprocessor=specs.INTERLEAVE.preprocessor | {"size": {"height": 384, "width": 384}},
    ),
    "qwen3.5": replace(
        specs.QWEN3_5.changed(
            text_config={"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
            | {"num_attention_heads": 8, "head_dim": 256, "vocab_size": 248320}
            | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6}
            | {f"linear_num_{part}_heads": 16 for part in ("key", "value")}
            | {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
            | {"max_position_embeddings": 262144}
            | {"rope_parameters": {"mrope_section": [11, 11, 10], "rope_theta": 1e7}},
            vision_config={"hidden_size": 768, "intermediate_size": 3072, "depth": 12}
            | {"num_heads": 12, "out_hidden_size": 1024, "num_position_embeddings": 2304},
        ),
        preprocessor=specs.QWEN3_5.preprocessor
        | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    ),
}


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
