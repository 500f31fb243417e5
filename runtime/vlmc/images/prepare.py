"""Plans an image within its token budget and cuts it, unless its embeddings are already known."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from vlmc.arrays import Floats
from vlmc.artifact.manifest import (
    AnyResolution,
    ImageRecipe,
    NativeResolution,
    SingleTile,
    SplitTiles,
)
from vlmc.images.decode import DecodedImage
from vlmc.images.layouts.anyres import plan_any_resolution
from vlmc.images.layouts.base import Plan, Size, tile_tokens, within_budget
from vlmc.images.layouts.native import plan_native
from vlmc.images.layouts.tiled import SinglePlan, plan_split

# The published limits allow 16,384 tokens an image, which on a CPU looks like a hang.
NATIVE_DEFAULT_TOKENS = 1024


def plan_image(recipe: ImageRecipe, size: Size, budget: int | None, alone: bool = True) -> Plan:
    match layout := recipe.layout:
        case SingleTile():
            return within_budget(SinglePlan(recipe, layout), budget)
        case SplitTiles():
            return plan_split(recipe, layout, size, budget)
        case AnyResolution():
            return plan_any_resolution(recipe, layout, size, budget, alone)
        case NativeResolution():
            return plan_native(recipe, layout, size, budget)


def low_detail_budget(recipe: ImageRecipe) -> int:
    """One tile, or about 512 by 512 pixels."""
    if isinstance(recipe.layout, NativeResolution):
        return 256
    newlines = 1 if isinstance(recipe.layout, AnyResolution) else 0
    return tile_tokens(recipe, recipe.layout.tile) + newlines


class FeatureLookup(Protocol):
    def get(self, key: bytes) -> Floats | None:
        """The embeddings of an image that was encoded before."""


@dataclass(eq=False)
class PreparedImage:
    """Holds its tiles until the tower has turned them into features."""

    key: bytes  # of the pixels, their shape and the plan
    plan: Plan
    notices: tuple[str, ...]
    tiles: list[Image.Image]
    features: Floats | None


def prepare_image(
    recipe: ImageRecipe,
    image: DecodedImage,
    name: str,
    budget: int | None,
    alone: bool,
    cache: FeatureLookup,
) -> PreparedImage:
    notices = image.notices
    plan = plan_image(recipe, image.pixels.size, budget, alone)
    is_native = isinstance(recipe.layout, NativeResolution)
    if budget is None and is_native and plan.tokens > NATIVE_DEFAULT_TOKENS:
        notices += (
            f"{name} would take {plan.tokens} tokens and is capped at {NATIVE_DEFAULT_TOKENS}; "
            "raise the max image tokens for more detail",
        )
        plan = plan_image(recipe, image.pixels.size, NATIVE_DEFAULT_TOKENS)
    key = hashlib.sha256(image.digest() + repr(plan).encode()).digest()
    features = cache.get(key)
    tiles = plan.cut(image.pixels) if features is None else []
    return PreparedImage(key, plan, notices, tiles, features)
