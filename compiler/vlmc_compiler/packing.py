"""Turns a weight's values into the bytes that kernels read, a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from vlmc.errors import VlmcError
from vlmc_compiler.kernels.layouts import GROUP, TILE, MatrixLayout
from vlmc_graphs.weights import Values, Weight

_CHUNK_ELEMENTS = 1 << 18  # small enough for the passes over a chunk to stay in cache
_REACHES = (7, 7.5, 8, 8.5, 9, 9.5)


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
                yield (
                    panels.swapaxes(1, 2).copy() if layout.bits == 32 else _quantize(panels, layout)
                )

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


def _quantize(panels: Values, layout: MatrixLayout) -> Values:
    groups = panels.reshape(len(panels), TILE, -1, GROUP)
    scales = _covering_scales(groups) if layout.bits == 8 else _searched_scales(groups)
    levels: Values = (_levels(groups, scales, layout.zero) + layout.zero).astype(np.uint8)
    if layout.bits == 4:
        levels = levels[..., : GROUP // 2] | levels[..., GROUP // 2 :] << 4
    quads = levels.view(np.int32).transpose(0, 2, 3, 1)
    halves = (scales.view(np.uint32) >> 16).swapaxes(1, 2)
    scale_words = np.ascontiguousarray(halves, np.uint16).view(np.int32)
    return np.concatenate([scale_words, quads.reshape(*scale_words.shape[:2], -1)], axis=-1)


def _levels(groups: Values, scales: Values, zero: int) -> Values:
    levels: Values = groups / scales[..., None]
    return np.clip(np.rint(levels, out=levels), -zero, zero - 1, out=levels)


def _as_bfloat16(scales: Values, rounding: int) -> Values:
    scales = np.copysign(np.maximum(np.abs(scales), np.float32(1e-30)), scales)
    return ((scales.view(np.uint32) + rounding) >> 16 << 16).view(np.float32)


def _covering_scales(groups: Values) -> Values:
    """Rounded up, so that nothing clips."""
    # As integers, sizes order as the floats do, and NumPy reduces them much faster.
    largest = (groups.view(np.int32) & 0x7FFFFFFF).max(axis=-1).view(np.float32)
    return _as_bfloat16(largest / np.float32(127), 0xFFFF)


def _searched_scales(groups: Values) -> Values:
    """The least-squares scale over several ways of mapping a group's extreme to about -8."""
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)[..., 0]
    best, explained = np.zeros_like(extreme), np.zeros_like(extreme)
    for reach in _REACHES:
        levels = _levels(groups, _as_bfloat16(extreme / np.float32(-reach), 0x8000), 8)
        overlap, energy = (np.einsum("...i,...i", levels, other) for other in (groups, levels))
        scale = overlap / np.maximum(energy, 1)
        is_better = scale * overlap > explained
        best[is_better], explained[is_better] = scale[is_better], (scale * overlap)[is_better]
    return _as_bfloat16(best, 0x8000)
