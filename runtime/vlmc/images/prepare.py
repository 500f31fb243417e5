"""Checks an image and plans it within its token budget. It waits in its smallest form."""

import hashlib
from dataclasses import dataclass
from math import prod

from PIL import Image

from vlmc.artifact.manifest import (
    AnyResolution,
    ImageRecipe,
    NativeResolution,
    SingleTile,
    SplitTiles,
)
from vlmc.images.decode import ImageFile
from vlmc.images.layouts.anyres import plan_any_resolution
from vlmc.images.layouts.base import Plan, Size, tile_tokens, within_budget
from vlmc.images.layouts.native import plan_native
from vlmc.images.layouts.tiled import SinglePlan, plan_split
from vlmc.limits import Limits

# The published limits allow 16,384 tokens an image, which on a CPU looks like a hang.
NATIVE_DEFAULT_TOKENS = 1024
_ANY_DETAIL = 20_000  # pixels on a side, more than any model takes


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


def page_size(
    recipe: ImageRecipe, budget: int | None, alone: bool, limits: Limits, shape: tuple[float, float]
) -> Size:
    """The size to draw a page at: all the detail that the model will use, and no more."""
    scale = _ANY_DETAIL / max(shape)
    large = max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))
    usual = NATIVE_DEFAULT_TOKENS if isinstance(recipe.layout, NativeResolution) else None
    most = min(budget or usual or limits.image_tokens, limits.image_tokens)
    return plan_image(recipe, large, most, alone).source_size(large)


def low_detail_budget(recipe: ImageRecipe) -> int:
    """One tile, or about 512 by 512 pixels."""
    if isinstance(recipe.layout, NativeResolution):
        return 256
    newlines = 1 if isinstance(recipe.layout, AnyResolution) else 0
    return tile_tokens(recipe, recipe.layout.tile) + newlines


@dataclass(frozen=True, eq=False)
class PreparedImage:
    key: bytes  # of the pixels, their shape and the plan
    plan: Plan
    notices: tuple[str, ...]
    source: ImageFile | list[Image.Image]  # or its tiles, where those are smaller
    original_size: Size

    @property
    def decoding_bytes(self) -> int:
        return self.source.decoding_bytes if isinstance(self.source, ImageFile) else 0

    def cut(self) -> list[Image.Image]:
        """Decodes a file again, since tiles can be a thousand times its size."""
        if isinstance(self.source, ImageFile):
            return self.plan.cut(self.source.decode().pixels)
        return self.source


def prepare_image(
    recipe: ImageRecipe, file: ImageFile, budget: int | None, alone: bool
) -> PreparedImage:
    image, most = file.decode(), file.limits.image_tokens
    notices = image.notices
    plan = plan_image(recipe, image.pixels.size, budget, alone)
    remedy = "that is the limit"
    is_native = isinstance(recipe.layout, NativeResolution)
    if budget is None and is_native and most > NATIVE_DEFAULT_TOKENS:
        most, remedy = NATIVE_DEFAULT_TOKENS, "raise the max image tokens for more detail"
    if plan.tokens > most:
        notices += (
            f"{file.name} would take {plan.tokens} tokens and is capped at {most}; {remedy}",
        )
        plan = plan_image(recipe, image.pixels.size, most, alone)
    key = hashlib.sha256(image.digest() + repr(plan).encode()).digest()
    came_as_pixels = file.content is image
    if came_as_pixels and plan.tile_count * prod(plan.tile_size) < prod(image.pixels.size):
        return PreparedImage(key, plan, notices, plan.cut(image.pixels), image.pixels.size)
    return PreparedImage(key, plan, notices, file, image.pixels.size)
