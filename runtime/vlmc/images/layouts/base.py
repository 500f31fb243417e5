"""What an image of a given size turns into. A plan needs no pixels until it cuts them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vlmc.arrays import Floats
from vlmc.artifact.manifest import ImageRecipe
from vlmc.errors import VlmcError

Size = tuple[int, int]  # (width, height), as in Pillow
_LONGEST_EXACT_SIDE = 1 << 16


@dataclass(frozen=True)
class Plan(ABC):
    """Equal plans of equal pixels give equal embeddings."""

    recipe: ImageRecipe

    @property
    @abstractmethod
    def size(self) -> Size:
        """The resolution at which the model sees the image."""

    @property
    @abstractmethod
    def tokens(self) -> int: ...

    @property
    def tile_size(self) -> Size:
        return self.size

    @property
    def tile_count(self) -> int:
        return 1

    @property
    def tile_patches(self) -> int:
        """The rows that the tower takes for each tile."""
        (width, height), recipe = self.tile_size, self.recipe
        return recipe.class_rows + (width // recipe.patch) * (height // recipe.patch)

    def source_size(self, shape: Size) -> Size:
        """The size of an image of this shape that has just the detail that the plan uses."""
        scale = max(seen / side for seen, side in zip(self.size, shape, strict=True))
        return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))

    @abstractmethod
    def cut(self, image: Image.Image) -> list[Image.Image]:
        """The tiles that go through the tower, each alone."""

    @property
    def grid(self) -> Size | None:
        """The tokens' arrangement, if it is a single rectangle."""
        return None

    def markup(self, placeholder: str) -> str:
        """The prompt text for the image; each placeholder stands for an equal share of tokens."""
        return placeholder

    def assemble(self, tiles: Sequence[Floats], newline: Floats | None) -> Floats:
        return np.concatenate(tiles)

    def _resize(self, image: Image.Image, size: Size) -> Image.Image:
        # A filter's table takes 48 bytes for each pixel of a side, so shrink an endless one first.
        gap = 3.0 if max(image.size) > _LONGEST_EXACT_SIDE else None
        return image.resize(size, Image.Resampling(self.recipe.resample), reducing_gap=gap)

    def _pad_to_square(self, image: Image.Image) -> Image.Image:
        # Padding a long strip at full size would take memory by the square of its length.
        if max(image.size) ** 2 > min(4 * image.width * image.height + (1 << 24), 1 << 27):
            image = image.copy()
            image.thumbnail((4096, 4096))
        red, green, blue = (int(255 * mean) for mean in self.recipe.mean)
        return pad_centred(image, (max(image.size),) * 2, (red, green, blue))


def tile_tokens(recipe: ImageRecipe, tile: int) -> int:
    return (tile // recipe.patch // recipe.merge) ** 2 + recipe.class_rows - recipe.dropped_rows


def pad_centred(image: Image.Image, size: tuple[int, ...], colour: tuple[int, ...]) -> Image.Image:
    canvas = Image.new("RGB", (size[0], size[1]), colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def cut_tiles(image: Image.Image, tile: int) -> list[Image.Image]:
    corners = ((x, y) for y in range(0, image.height, tile) for x in range(0, image.width, tile))
    return [image.crop((x, y, x + tile, y + tile)) for x, y in corners]


def within_budget(plan: Plan, budget: int | None) -> Plan:
    if budget is not None and plan.tokens > budget:
        raise VlmcError(
            f"max_image_tokens is {budget}, and this model needs at least {plan.tokens} an image"
        )
    return plan
