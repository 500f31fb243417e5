"""MiniCPM-V 4.6: SigLIP over slices, with a merger inside it, and a Qwen3.5 decoder."""

from vlmc_graphs.families import qwen3_5
from vlmc_graphs.layers import FeedForward
from vlmc_graphs.model import Recipe, VisionLanguageModel
from vlmc_graphs.readers.preprocessing import HALF_COLOURS, recipe
from vlmc_graphs.readers.siglip import SIGLIP_DEFAULTS, SiglipReader
from vlmc_graphs.readers.source import Source
from vlmc_graphs.vit import Projector, Tower, WindowMerger

_WINDOW = 4  # patches that each of the two mergers joins
_MERGES = {"16x": 4, "4x": 2}


def read(source: Source) -> VisionLanguageModel:
    config, tensors = source.config, source.tensors
    config.require("merger_times", 1)
    config.require("merge_kernel_size", [2, 2])
    source.text.require("model_type", "qwen3_5_text")
    body = tensors.under("model.language_model")
    decoder = qwen3_5.text_reader(source, "linear").decoder(source, body, tensors.under("lm_head"))
    tensors.ignore("mtp.*")

    vision = config.section("vision_config").with_defaults(**SIGLIP_DEFAULTS)
    vision.require("window_kernel_size", [2, 2])
    siglip, merge = SiglipReader(vision, tensors.under("model.vision_tower")), _merge(source)
    blocks, mergers = siglip.blocks(siglip.depth), {}
    if merge == _MERGES["4x"]:
        siglip.tensors.ignore("vit_merger.*")
    elif (depth := config.size("insert_layer_id", 6, least=0)) < len(blocks):
        mergers[depth] = _window_merger(siglip)
    else:
        raise config.error("insert_layer_id", f"is outside the {len(blocks)} blocks")

    mlp, merged = tensors.under("model.merger.mlp.0"), _WINDOW * siglip.width
    projector = Projector(
        mlp.linear("linear_1", merged, merged, True),
        "gelu",
        mlp.linear("linear_2", decoder.width, merged, True),
        [siglip.norm("post_layernorm")],
        mlp.layer_norm("pre_norm", merged, 1e-6),
    )
    tower = Tower(siglip.patch(), blocks, projector, siglip.positions(), mergers=mergers)
    return VisionLanguageModel(
        decoder, tower, _recipe(source, siglip, merge), source.image_token(248056)
    )


def _merge(source: Source) -> int:
    """Patches on a side of a token. The model and its processor must agree, where both say."""
    key = "downsample_mode"
    mode = source.config.choice(key, _MERGES, source.preprocessor.choice(key, _MERGES, "16x"))
    if source.preprocessor.text(key, mode) != mode:
        raise source.preprocessor.error(key, f"differs from the model's, {mode}")
    return _MERGES[mode]


def _window_merger(siglip: SiglipReader) -> WindowMerger:
    tensors, merged = siglip.tensors.under("vit_merger"), _WINDOW * siglip.width
    inner = _WINDOW * siglip.vision.size("intermediate_size")
    norm = siglip.norm("vit_merger.layer_norm1")
    mlp = FeedForward(
        tensors.layer_norm("pre_norm", merged, norm.eps),
        tensors.linear("linear_1", inner, merged, True).with_role("mlp_up"),
        "gelu_tanh",
        tensors.linear("linear_2", siglip.width, inner, True).with_role("mlp_down"),
    )
    return WindowMerger(_WINDOW, siglip.attention(tensors, norm), mlp)


def _recipe(source: Source, siglip: SiglipReader, merge: int) -> Recipe:
    preprocessor = source.preprocessor.with_defaults(**HALF_COLOURS)
    if preprocessor.size("patch_size", 14) != siglip.patch_size:
        raise preprocessor.error("patch_size", f"does not match the tower's, {siglip.patch_size}")
    slices = preprocessor.size("max_slice_nums", 9) if preprocessor.flag("slice_mode", True) else 1
    layout = {
        "kind": "slices",
        "side": preprocessor.size("scale_resolution", 448),
        "most_slices": slices,
        "numbered": preprocessor.flag("use_image_id", True),
    }
    positions = {"side": siglip.side, "sampling": "buckets"}
    more = {"merge": merge, "first_merge": merge // 2, "positions": positions}
    return recipe(preprocessor, layout, siglip.patch_size, **more)
