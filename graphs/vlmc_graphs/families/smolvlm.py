"""SmolVLM and Idefics3: SigLIP over split tiles, pixel shuffle, and a Llama decoder."""

from vlmc_graphs.model import Recipe, VisionLanguageModel
from vlmc_graphs.readers.preprocessing import HALF_COLOURS, LANCZOS, recipe, square_side
from vlmc_graphs.readers.siglip import SIGLIP_DEFAULTS, SiglipReader
from vlmc_graphs.readers.source import Source
from vlmc_graphs.readers.text import backbone
from vlmc_graphs.vit import Projector, Tower

_VISION_DEFAULTS = SIGLIP_DEFAULTS | {
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "patch_size": 32,
}


def read(source: Source) -> VisionLanguageModel:
    config, tensors = source.config, source.tensors
    decoder = backbone(source).decoder(
        source, tensors.under("model.text_model"), tensors.under("lm_head")
    )
    vision = config.section("vision_config").with_defaults(**_VISION_DEFAULTS)
    siglip = SiglipReader(vision, tensors.under("model.vision_model"))
    merge = config.size("scale_factor", 2)
    if siglip.side % merge:
        raise config.error("scale_factor", f"does not divide a tile's {siglip.side} patches")
    connector = tensors.linear(
        "model.connector.modality_projection.proj", decoder.width, siglip.width * merge**2, False
    )
    projector = Projector(connector, patch_norms=[siglip.norm("post_layernorm")])
    tower = Tower(siglip.patch(), siglip.blocks(siglip.depth), projector, siglip.positions())
    return VisionLanguageModel(
        decoder, tower, _recipe(source, siglip, merge), source.image_token(128257)
    )


def _recipe(source: Source, siglip: SiglipReader, merge: int) -> Recipe:
    preprocessor = source.preprocessor.with_defaults(
        **HALF_COLOURS, resample=LANCZOS, max_image_size={"longest_edge": 364}
    )
    tile = siglip.vision.size("image_size")
    square_side(preprocessor, "max_image_size", tile)
    layout = {
        "kind": "split",
        "tile": tile,
        "longest_edge": preprocessor.section("size").size("longest_edge", 4 * 364),
        "split": preprocessor.flag("do_image_splitting", True),
        "separator": "<fake_token_around_image>",
        "tile_label": "<row_{row}_col_{column}>",
        "whole_label": "<global-img>",
    }
    positions = {"side": siglip.side, "sampling": "exact"}
    return recipe(preprocessor, layout, siglip.patch_size, merge=merge, positions=positions)
