"""Turns a weight's values into the bytes that kernels read, a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from vlmc.errors import VlmcError
from vlmc_compiler.weights.formats import GROUP, QUADS, STRIP, TILE, MatrixLayout
from vlmc_compiler.weights.quantize import Quantized, quantize
from vlmc_graphs.weights import Values, Weight

_CHUNK_ELEMENTS = 1 << 18  # small enough for the passes over a chunk to stay in cache


@dataclass(frozen=True)
class Parameter:
    """A weight as it lies in the weights file: packed if it has a layout, else plain f32."""

    weight: Weight
    layout: MatrixLayout | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout is None:
            return self.weight.shape
        return (prod(self.weight.shape[:-2]) * self.layout.words,)

    @property
    def dtype(self) -> type[np.generic]:
        return np.int32 if self.layout and self.layout.element == "i32" else np.float32

    def chunks(self) -> Iterator[Values]:
        values, layout = self.weight.load(), self.layout
        assert values.shape == self.weight.shape, self.weight.name
        if layout is None:
            yield self._finite(np.ascontiguousarray(values, np.float32))
            return
        step = TILE * max(1, _CHUNK_ELEMENTS // (TILE * layout.inputs))
        for matrix in values.reshape(-1, layout.parts, layout.outputs, layout.inputs):
            for start in range(0, layout.outputs, step):
                panels = self._finite(_panels(matrix[:, start : start + step], layout))
                if layout.bits == 32:
                    yield panels.swapaxes(1, 2).copy()
                else:
                    groups = panels.reshape(len(panels), TILE, -1, GROUP)
                    yield _pack(quantize(groups, layout.format), layout)

    def _finite(self, values: Values) -> Values:
        if not np.isfinite(values).all():
            raise VlmcError(f"tensor {self.weight.name.rstrip('+')} holds NaN or infinity")
        return values


def _panels(rows: Values, layout: MatrixLayout) -> Values:
    """[parts, outputs, inputs] as f32 [panels, TILE, padded inputs]."""
    parts, outputs, inputs = rows.shape
    width = inputs if layout.bits == 32 else layout.groups * GROUP
    padded = np.zeros((parts, outputs + -outputs % TILE, width), np.float32)
    padded[:, :outputs, :inputs] = rows
    return padded.reshape(parts, -1, TILE, width).swapaxes(0, 1).reshape(-1, TILE, width)


def _pack(quantized: Quantized, layout: MatrixLayout) -> Values:
    """[panels, groups, words]: each group's scales, and then its levels four inputs to a word."""
    levels: Values = (quantized.levels + layout.format.zero).astype(np.uint8)
    panels, _, groups, _ = levels.shape
    levels = levels.reshape(panels, -1, STRIP, groups, 4, QUADS)
    if layout.bits == 4:
        levels = levels[..., : QUADS // 2] | (levels[..., QUADS // 2 :] << 4)
    words = sum(levels[..., byte, :].astype(np.int32) << (8 * byte) for byte in range(4))
    quads = np.transpose(words, (0, 3, 1, 4, 2))  # [panel][group][strip][quad][STRIP]
    halves = (quantized.scales.view(np.uint32) >> 16).swapaxes(1, 2)
    scale_words = np.ascontiguousarray(halves, np.uint16).view(np.int32)
    return np.concatenate([scale_words, quads.reshape(*scale_words.shape[:2], -1)], axis=-1)
