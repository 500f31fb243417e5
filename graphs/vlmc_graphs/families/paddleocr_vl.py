"""PaddleOCR-VL: SigLIP at native resolution, and an ERNIE decoder with sectioned M-RoPE."""

from vlmc_graphs.model import VisionLanguageModel
from vlmc_graphs.readers.preprocessing import native_recipe
from vlmc_graphs.readers.rotary import read_tower_rope
from vlmc_graphs.readers.siglip import SIGLIP_DEFAULTS, SiglipReader
from vlmc_graphs.readers.source import Source
from vlmc_graphs.readers.text import TextReader
from vlmc_graphs.vit import Projector, Tower

_PIXELS = (384 * 384, 1536 * 1536)


def read(source: Source) -> VisionLanguageModel:
    tensors = source.tensors
    text = source.text.with_defaults(rms_norm_eps=1e-5, head_dim=128)
    text.require("sliding_window", None)
    bias = text.flag("use_bias")
    decoder = TextReader(text, "sectioned", bias, bias, bias).decoder(
        source, tensors.under("model.language_model", "model"), tensors.under("lm_head")
    )

    vision = source.config.section("vision_config").with_defaults(**SIGLIP_DEFAULTS)
    siglip = SiglipReader(vision, tensors.under("visual.vision_model", "model.visual.vision_model"))
    siglip.tensors.ignore("embeddings.packing_position_embedding.*", "head.*")
    merge = vision.size("spatial_merge_size", 2)
    merged, mlp = siglip.width * merge**2, tensors.under("mlp_AR", "model.projector")
    projector = Projector(
        mlp.linear("linear_1", merged, merged, True),
        "gelu",
        mlp.linear("linear_2", decoder.width, merged, True),
        [siglip.norm("post_layernorm"), mlp.layer_norm("pre_norm", siglip.width, 1e-5)],
    )
    tower = Tower(
        siglip.patch(),
        siglip.blocks(siglip.depth),
        projector,
        siglip.positions(),
        rope=read_tower_rope(vision, siglip.head_size),
    )
    recipe = native_recipe(source.preprocessor, siglip.patch_size, merge, _PIXELS, True)
    recipe["positions"] = {"side": siglip.side, "sampling": "centres"}
    return VisionLanguageModel(decoder, tower, recipe, source.image_token(100295))
