"""The any-resolution plan of LLaVA-NeXT and LLaVA-OneVision."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np
from PIL import Image

from vlmc.arrays import Floats
from vlmc.artifact.manifest import AnyResolution, ImageRecipe
from vlmc.images.layouts.base import Plan, Size, cut_tiles, pad_centred, within_budget
from vlmc.images.patches import axis_taps


@dataclass(frozen=True)
class WholePlan(Plan):
    """One padded tile and a newline."""

    tile: int

    @property
    def size(self) -> Size:
        return self.tile, self.tile

    @property
    def tokens(self) -> int:
        return (self.tile // self.recipe.patch) ** 2 + 1

    def cut(self, image: Image.Image) -> list[Image.Image]:
        return [self._resize(self._pad_to_square(image), self.size)]

    def assemble(self, tiles: Sequence[Floats], newline: Floats | None) -> Floats:
        assert newline is not None
        return np.vstack([tiles[0], newline])


@dataclass(frozen=True)
class GridPlan(Plan):
    layout: AnyResolution
    original: Size
    canvas: Size

    @property
    def size(self) -> Size:
        (width, height), (full_width, full_height) = self.original, self.canvas
        if full_width / width < full_height / height:
            return full_width, min(ceil(height * (full_width / width)), full_height)
        return min(ceil(width * (full_height / height)), full_width), full_height

    @property
    def tokens(self) -> int:
        columns, rows = self._shrunk
        return self._side**2 + rows * (columns + 1)

    @property
    def tile_size(self) -> Size:
        return self.layout.tile, self.layout.tile

    @property
    def tile_count(self) -> int:
        return 1 + self.canvas[0] * self.canvas[1] // self.layout.tile**2

    def cut(self, image: Image.Image) -> list[Image.Image]:
        tile = self.layout.tile
        padded = pad_centred(self._resize(image, self.size), self.canvas, (0, 0, 0))
        return [self._resize(image, (tile, tile)), *cut_tiles(padded, tile)]

    def assemble(self, tiles: Sequence[Floats], newline: Floats | None) -> Floats:
        assert newline is not None
        side, (columns, rows), (left, top) = self._side, self._patches, self._margins
        grid = np.stack(tiles[1:]).reshape(rows // side, columns // side, side, side, -1)
        grid = grid.swapaxes(1, 2).reshape(rows, columns, -1)
        grid = grid[top : rows - top, left : columns - left]
        for axis, length in enumerate(reversed(self._shrunk)):
            if length != grid.shape[axis]:
                taps, weights = axis_taps(length, grid.shape[axis], "centres")
                blended = np.einsum("ltod,lt->lod", np.moveaxis(grid, axis, 0)[taps], weights)
                grid = np.moveaxis(blended, 0, axis)
        ends = np.broadcast_to(newline, (len(grid), 1, len(newline)))
        return np.vstack([tiles[0], np.hstack([grid, ends]).reshape(-1, len(newline))])

    @property
    def _side(self) -> int:
        return self.layout.tile // self.recipe.patch

    @property
    def _patches(self) -> Size:
        columns, rows = (length // self.layout.tile * self._side for length in self.canvas)
        return columns, rows

    @property
    def _margins(self) -> Size:
        """The patches at each edge that show only padding."""
        (width, height), (columns, rows) = self.original, self._patches
        if width / height > columns / rows:
            return 0, (rows - int(round(height * (columns / width), 7))) // 2
        return (columns - int(round(width * (rows / height), 7))) // 2, 0

    @property
    def _shrunk(self) -> Size:
        columns, rows = (n - 2 * m for n, m in zip(self._patches, self._margins, strict=True))
        if self.layout.max_tiles:
            ratio = sqrt(rows * columns / (self.layout.max_tiles * self._side**2))
            if ratio > 1.1:
                return int(columns // ratio), int(rows // ratio)
        return columns, rows


def plan_any_resolution(
    recipe: ImageRecipe, layout: AnyResolution, size: Size, budget: int | None, alone: bool
) -> Plan:
    plans = [GridPlan(recipe, layout, size, (width, height)) for height, width in layout.grids]
    plans = [plan for plan in plans if budget is None or plan.tokens <= budget]
    if not plans or (layout.only_when_alone and not alone):
        return within_budget(WholePlan(recipe, layout.tile), budget)
    return max(plans, key=_fit)


def _fit(plan: GridPlan) -> tuple[int, int]:
    """Keep the most of the image's own pixels, and then waste the least canvas."""
    (width, height), (full_width, full_height) = plan.original, plan.canvas
    scale = min(full_width / width, full_height / height)
    kept = min(int(width * scale) * int(height * scale), width * height)
    return kept, kept - full_width * full_height
