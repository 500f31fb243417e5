"""Plans an image within its token budget and cuts it, unless its embeddings are already known."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass

from PIL import Image

from vlmc.images.anyres import plan_any_resolution
from vlmc.images.decode import DecodedImage
from vlmc.images.native import plan_native
from vlmc.images.plan import Features, Plan, Size, tile_tokens, within_budget
from vlmc.images.tiled import SinglePlan, plan_split
from vlmc.manifest import AnyResolution, ImageRecipe, NativeResolution, SingleTile, SplitTiles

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
    return tile_tokens(recipe, recipe.layout.tile) + isinstance(recipe.layout, AnyResolution)


class FeatureCache:
    """The embeddings of recent images, bounded in bytes."""

    def __init__(self, capacity: int = 256 << 20) -> None:
        self._entries: OrderedDict[bytes, Features] = OrderedDict()
        self._room = capacity
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Features | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, features: Features) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = features
                self._room -= features.nbytes
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        with self._lock:
            self._room += sum(features.nbytes for features in self._entries.values())
            self._entries.clear()


@dataclass(eq=False)
class PreparedImage:
    """Holds its pieces until the tower has turned them into features."""

    key: bytes  # of the pixels, their shape and the plan
    plan: Plan
    notices: tuple[str, ...]
    pieces: list[Image.Image]
    features: Features | None


def prepare_image(
    recipe: ImageRecipe,
    image: DecodedImage,
    name: str,
    budget: int | None,
    alone: bool,
    cache: FeatureCache,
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
    pieces = plan.cut(image.pixels) if features is None else []
    return PreparedImage(key, plan, notices, pieces, features)
