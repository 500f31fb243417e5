"""Turns a matrix into the bytes that the GPU's kernels read."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from vlmc_compiler.cuda.formats import (
    GROUP,
    STEP,
    TILE,
    PanelFormat,
    padded,
    panel_format,
    source_format,
)
from vlmc_compiler.weights.blocks import Blocks, as_f16
from vlmc_compiler.weights.formats import INT8_PLAIN, Int8Format
from vlmc_compiler.weights.layout import MatrixLayout
from vlmc_compiler.weights.low_bits import round_rows
from vlmc_compiler.weights.pack import FLOATS, Parameter, Source
from vlmc_compiler.weights.quantize import quantize
from vlmc_graphs.weights import Matrix, Values

_CHUNK_ELEMENTS = 1 << 18
_LOW_BIT_LINES = 2048  # that rounding goes input by input, so it needs many lines at once

_BYTE_INPUTS = np.arange(GROUP).reshape(4, 2, 4, 2).transpose(2, 0, 3, 1).ravel()


@dataclass(frozen=True)
class GpuMatrix(Parameter):
    """It has the levels that `layout` would give a CPU, in the GPU's own order."""

    layout: MatrixLayout

    @property
    def format(self) -> PanelFormat:
        return panel_format(self.layout)

    @property
    def format_name(self) -> str:
        return self.format.name

    @property
    def lines(self) -> int:
        """Of one expert."""
        return padded(self.layout.outputs) * self.layout.parts

    @property
    def steps(self) -> int:
        return padded(self.layout.inputs) // STEP

    @property
    def shape(self) -> tuple[int, ...]:
        tiles = prod(self.weight.shape[:-2]) * self.lines // TILE
        return (tiles * self.steps * self.format.step_words,)

    @property
    def dtype(self) -> type[np.generic]:
        return np.int32

    def chunks(self) -> Iterator[Values]:
        format = self.format
        if not format.is_quantized:
            for values in self._lines():
                yield _in_steps(values.astype(FLOATS[format.element]))
        elif isinstance(self.layout.format, Int8Format):
            for values in self._lines():
                yield _packed(format, *_rounded_to_bytes(values))
        else:
            for blocks in self._rounded_blocks() if format.rotated else self._kept_blocks():
                levels, factors = _centred(blocks)
                yield _packed(format, levels, [self._finite(factor) for factor in factors])

    def _row_chunks(self, count: int = 0) -> Iterator[Values]:
        """For some lines at a time, the rows that they come from, or -1 for padding."""
        layout, experts = self.layout, prod(self.weight.shape[:-2])
        outputs = np.arange(padded(layout.outputs))[:, None]
        firsts = layout.outputs * np.arange(experts * layout.parts).reshape(experts, 1, -1)
        rows = np.where(outputs < layout.outputs, firsts + outputs, -1).ravel()
        count = count or TILE * max(1, _CHUNK_ELEMENTS // (TILE * layout.inputs))
        return (rows[start : start + count] for start in range(0, len(rows), count))

    def _lines(self, count: int = 0) -> Iterator[Values]:
        values = self._values().reshape(-1, self.layout.inputs)
        for rows in self._row_chunks(count):
            lines = np.zeros((len(rows), self.steps * STEP), np.float32)
            lines[:, : self.layout.inputs] = values[rows]
            lines[rows < 0] = 0
            yield self._finite(lines)

    def _rounded_blocks(self) -> Iterator[Blocks]:
        feedback, format = self.feedback() if self.feedback else None, source_format(self.layout)
        for values in self._lines(_LOW_BIT_LINES):
            blocks = self._empty_blocks(len(values))
            lines = values[:, : self.layout.groups * GROUP]
            _put(blocks, slice(None), round_rows(lines, format, feedback))
            yield blocks

    def _kept_blocks(self) -> Iterator[Blocks]:
        """The checkpoint's own levels."""
        assert isinstance(self.weight, Matrix)
        sources = [Source(part, rows) for part, rows in self.weight.placed_parts()]
        for rows in self._row_chunks():
            blocks = self._empty_blocks(len(rows))
            expert, row = np.divmod(rows, self.weight.shape[-2])
            for source in sources:
                places = (rows >= 0) & (row >= source.rows.start) & (row < source.rows.stop)
                if places.any():
                    own = expert[places] * len(source.rows) + row[places] - source.rows.start
                    _put(blocks, places, source.read(own))
            yield blocks

    def _empty_blocks(self, lines: int) -> Blocks:
        format = source_format(self.layout)
        shape = (lines, self.steps * STEP // format.block)
        minimums = np.zeros(shape, np.float32) if format.has_minimum else None
        levels = np.zeros((*shape, format.block), np.uint8)
        return Blocks(format, levels, np.zeros(shape, np.float32), minimums)


def _put(blocks: Blocks, lines: Values | slice, given: Blocks) -> None:
    given = given.converted(blocks.format)
    filled = given.scales.shape[1]
    blocks.levels[lines, :filled], blocks.scales[lines, :filled] = given.levels, given.scales
    if blocks.minimums is not None:
        blocks.minimums[lines, :filled] = given.minimums


def _rounded_to_bytes(lines: Values) -> tuple[Values, list[Values]]:
    groups = lines.reshape(len(lines), -1, GROUP)
    levels, scales = quantize(groups, INT8_PLAIN)
    stored = as_f16(scales)
    if (inexact := stored != scales).any():  # too small for f16 to hold them
        levels[inexact] = np.rint(groups[inexact] / stored[inexact][:, None]).clip(-128, 127)
    return levels.astype(np.int8), [stored]


def _centred(blocks: Blocks) -> tuple[Values, list[Values]]:
    """Signed levels and their factors. Small levels lose least when they are scaled in f16."""
    multiples = blocks.multiples()
    if blocks.minimums is None:
        return multiples.astype(np.int8), [blocks.scales]
    centres = (multiples.max(axis=-1) + multiples.min(axis=-1) + 1) // 2
    levels = (multiples - centres[..., None]).astype(np.int8)
    return levels, [blocks.scales, blocks.minimums + centres * blocks.scales]


def _in_steps(lines: Values) -> Values:
    """From [lines, inputs] to [tile, step, half, line, GROUP]."""
    steps = lines.reshape(len(lines) // TILE, TILE, -1, 2, GROUP)
    return np.ascontiguousarray(steps.transpose(0, 2, 3, 1, 4))


def _packed(format: PanelFormat, levels: Values, factors: list[Values]) -> Values:
    stored = levels.view(np.uint8) + np.uint8(1 << format.bits - 1)
    levels = _in_steps(stored.reshape(len(levels), -1, GROUP)[..., _BYTE_INPUTS])
    if format.bits == 4:
        levels = levels[:, :, 0] | levels[:, :, 1] << 4
    tiles, steps = levels.shape[:2]
    halves = np.stack(factors).astype(np.float16)
    halves = halves.reshape(len(factors), tiles, TILE, steps, 2, format.blocks)
    words = np.ascontiguousarray(halves.transpose(1, 3, 0, 5, 2, 4))
    parts = [part.reshape(tiles, steps, -1).view(np.int32) for part in (levels, words)]
    return np.concatenate(parts, axis=-1)
