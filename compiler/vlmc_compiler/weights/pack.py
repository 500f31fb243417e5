"""Turns a weight's values into the bytes that kernels read, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import prod

import ml_dtypes
import numpy as np

from vlmc.errors import VlmcError
from vlmc_compiler.weights.blocks import Blocks, Panels, widened
from vlmc_compiler.weights.formats import (
    GROUP,
    QUADS,
    STRIP,
    TILE,
    BlockFormat,
    FloatFormat,
    Int8Format,
)
from vlmc_compiler.weights.layout import MatrixLayout
from vlmc_compiler.weights.low_bits import round_rows
from vlmc_compiler.weights.quantize import Quantized, quantize
from vlmc_graphs.weights import Matrix, Values, Weight

_CHUNK_ELEMENTS = 1 << 18  # small enough for the passes over a chunk to stay in cache
_LOW_BIT_PANELS = 32  # that rounding goes input by input, so it needs many rows at once
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Parameter:
    """A weight as it lies in the weights file: packed if it has a layout, else plain f32."""

    weight: Weight
    layout: MatrixLayout | None = None
    feedback: Callable[[], Values] | None = None  # from calibration: see `low_bits`

    @property
    def format_name(self) -> str | None:
        return self.layout.name if self.layout else None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout is None:
            return self.weight.shape
        return (prod(self.weight.shape[:-2]) * self.layout.words,)

    @property
    def dtype(self) -> type[np.generic]:
        return np.int32 if self.layout and self.layout.element == "i32" else np.float32

    def chunks(self) -> Iterator[Values]:
        layout = self.layout
        if layout is None:
            yield self._finite(np.ascontiguousarray(self._values(), np.float32))
            return
        match layout.format:
            case FloatFormat(name):
                for panels in self._panels(layout, layout.inputs):
                    yield panels.swapaxes(1, 2).astype(FLOATS[name], order="C")
            case Int8Format() as format:
                for panels in self._panels(layout, layout.groups * GROUP):
                    yield _pack(quantize(panels.reshape(len(panels), TILE, -1, GROUP), format))
            case BlockFormat(rotated=True) as format:
                yield from self._rounded(layout, format)
            case BlockFormat():
                yield from self._kept(layout)

    def _panels(self, layout: MatrixLayout, width: int, count: int = 0) -> Iterator[Values]:
        """The values as f32 [count, TILE, width], padded with zeros."""
        values = self._values().reshape(-1, layout.inputs)
        rows = _panel_rows(layout, range(layout.tiles), prod(self.weight.shape[:-2]))
        rows = rows.reshape(-1, TILE)
        count = count or max(1, _CHUNK_ELEMENTS // (TILE * width))
        for start in range(0, len(rows), count):
            chosen = rows[start : start + count]
            panels = np.zeros((len(chosen), TILE, width), np.float32)
            panels[..., : layout.inputs] = values[chosen]
            panels[chosen < 0] = 0
            yield self._finite(panels)

    def _rounded(self, layout: MatrixLayout, format: BlockFormat) -> Iterator[Values]:
        feedback, width = self.feedback() if self.feedback else None, layout.groups * GROUP
        for values in self._panels(layout, width, _LOW_BIT_PANELS):
            panels = Panels(format, len(values), layout.groups)
            panels.put(slice(None), round_rows(values.reshape(-1, width), format, feedback))
            yield panels.packed()

    def _kept(self, layout: MatrixLayout) -> Iterator[Values]:
        """The checkpoint's own levels."""
        assert isinstance(self.weight, Matrix)
        sources = [Source(part, rows) for part, rows in self.weight.placed_parts()]
        step = max(1, _CHUNK_ELEMENTS // (TILE * layout.inputs))
        for expert in range(prod(self.weight.shape[:-2])):
            for run in layout.runs:
                for start in range(0, len(run.tiles), step):
                    [rows] = _panel_rows(layout, run.tiles[start : start + step], experts=1)
                    parts = []
                    for part, format in enumerate(run.formats):
                        assert isinstance(format, BlockFormat)
                        panels = Panels(format, len(rows), layout.groups)
                        for source in sources:
                            source.fill(panels, expert, rows[:, part].ravel())
                        self._finite(panels.factors)
                        parts.append(panels.packed())
                    yield np.concatenate(parts, axis=1)

    def _values(self) -> Values:
        values = self.weight.load()
        assert values.shape == self.weight.shape, self.weight.name
        return values

    def _finite(self, values: Values) -> Values:
        if not np.isfinite(values).all():
            raise VlmcError(f"tensor {self.weight.name.rstrip('+')} holds NaN or infinity")
        return values


class Source:
    """One of the checkpoint's matrices, which gives these rows of a fused one."""

    def __init__(self, matrix: Matrix, rows: range) -> None:
        self._matrix, self.rows, self._load = matrix, rows, cache(matrix.load)

    def fill(self, panels: Panels, expert: int, wanted: Values) -> None:
        [places] = np.nonzero((wanted >= self.rows.start) & (wanted < self.rows.stop))
        if len(places):
            rows = expert * len(self.rows) + wanted[places] - self.rows.start
            panels.put(places, self.read(rows))

    def read(self, rows: Values) -> Blocks:
        encoding = self._matrix.encoding
        if encoding and encoding.read:
            blocks: Blocks = encoding.read(rows)
            return blocks
        return widened(self._load().reshape(-1, self._matrix.inputs)[rows])


def _panel_rows(layout: MatrixLayout, tiles: range, experts: int) -> Values:
    """[expert, tile, part, TILE]: the row that each output comes from, or -1 for padding."""
    outputs = np.arange(tiles.start * TILE, tiles.stop * TILE).reshape(-1, 1, TILE)
    firsts = layout.outputs * np.arange(experts * layout.parts).reshape(experts, 1, -1, 1)
    return np.where(outputs < layout.outputs, firsts + outputs, -1)


def _pack(quantized: Quantized) -> Values:
    """[panels, groups, words]: each group's scales, and then its levels four inputs to a word."""
    levels: Values = (quantized.levels + Int8Format.zero).astype(np.uint8)
    panels, _, groups, _ = levels.shape
    levels = levels.reshape(panels, -1, STRIP, groups, 4, QUADS)
    words = sum(levels[..., byte, :].astype(np.int32) << (8 * byte) for byte in range(4))
    quads = np.transpose(words, (0, 3, 1, 4, 2))  # [panel][group][strip][quad][STRIP]
    halves = (quantized.scales.view(np.uint32) >> 16).swapaxes(1, 2)
    scale_words = np.ascontiguousarray(halves, np.uint16).view(np.int32)
    return np.concatenate([scale_words, quads.reshape(*scale_words.shape[:2], -1)], axis=-1)
