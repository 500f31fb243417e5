"""The native-resolution plan: one tile, with each side rounded to whole tokens."""

from dataclasses import dataclass
from math import ceil, floor, sqrt

from PIL import Image

from vlmc.artifact.manifest import ImageRecipe, NativeResolution
from vlmc.images.layouts.base import Plan, Size


@dataclass(frozen=True)
class NativePlan(Plan):
    columns: int
    rows: int

    @property
    def size(self) -> Size:
        unit = self.recipe.patch * self.recipe.merge
        return self.columns * unit, self.rows * unit

    @property
    def tokens(self) -> int:
        return self.columns * self.rows

    @property
    def grid(self) -> Size:
        return self.columns, self.rows

    def source_size(self, shape: Size) -> Size:
        return self.size

    def cut(self, image: Image.Image) -> list[Image.Image]:
        return [self._resize(image, self.size)]


def plan_native(
    recipe: ImageRecipe, layout: NativeResolution, size: Size, budget: int | None
) -> Plan:
    unit = recipe.patch * recipe.merge
    most = layout.max_pixels if budget is None else min(layout.max_pixels, budget * unit**2)
    least = min(layout.min_pixels, most)
    width, height = size
    if layout.enlarge_thin_sides and height < unit:
        width, height = round(width * unit / height), unit
    if layout.enlarge_thin_sides and width < unit:
        width, height = unit, round(height * unit / width)

    def shrunk() -> Size:
        ratio = sqrt(height * width / most)
        return max(1, floor(width / ratio / unit)), max(1, floor(height / ratio / unit))

    columns, rows = round(width / unit), round(height / unit)
    if columns * rows * unit**2 > most:
        columns, rows = shrunk()
    elif columns * rows * unit**2 < least:
        ratio = sqrt(least / (height * width))
        columns, rows = ceil(width * ratio / unit), ceil(height * ratio / unit)
        if columns * rows * unit**2 > most:
            columns, rows = shrunk()
    # A strip whose short side was rounded up to one token can still be too long.
    longest = max(1, most // unit**2)
    return NativePlan(recipe, min(columns, longest), min(rows, longest))
