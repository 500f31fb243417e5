"""Rows of a matrix as levels and scales in a block format."""

from dataclasses import dataclass

import numpy as np

from vlmc_compiler.weights.formats import (
    GROUP,
    HALF_QUADS,
    STRIP,
    TILE,
    WIDENED,
    BlockFormat,
)
from vlmc_graphs.weights import Values


@dataclass(frozen=True)
class Blocks:
    format: BlockFormat
    levels: Values  # [rows, blocks, block], unsigned bytes
    scales: Values  # [rows, blocks]
    minimums: Values | None = None

    def values(self) -> Values:
        """As f32 [rows, inputs], still rotated if the format is."""
        values = self.multiples() * self.scales.astype(np.float32)[..., None]
        if self.minimums is not None:
            values += self.minimums.astype(np.float32)[..., None]
        return values.reshape(len(values), -1)

    def take_blocks(self, order: Values) -> "Blocks":
        minimums = None if self.minimums is None else self.minimums[:, order]
        return Blocks(self.format, self.levels[:, order], self.scales[:, order], minimums)

    def converted(self, format: BlockFormat) -> "Blocks":
        """The same values in a format that `covering_format` gave."""
        if format == self.format:
            return self
        multiples, minimums = self.multiples(), self.minimums
        if not format.has_minimum:
            multiples += format.zero
        elif minimums is None:
            multiples += self.format.zero
            minimums = self.scales * np.float32(-self.format.zero)
        times = self.format.block // format.block
        return Blocks(
            format,
            multiples.astype(np.uint8).reshape(len(multiples), -1, format.block),
            self.scales.repeat(times, axis=1),
            None if minimums is None else minimums.repeat(times, axis=1),
        )

    def multiples(self) -> Values:
        """What each weight's scale is multiplied by."""
        if self.format.table:
            return np.array(self.format.table, np.int16)[self.levels]
        return self.levels.astype(np.int16) - (0 if self.format.has_minimum else self.format.zero)


def widened(values: Values) -> Blocks:
    """Rows of floats, rounded to 8 bits."""
    padded = np.pad(values.astype(np.float32), [(0, 0), (0, -values.shape[1] % WIDENED.block)])
    blocks = padded.reshape(len(values), -1, WIDENED.block)
    scales = as_f16(np.abs(blocks).max(axis=-1) / 127)
    levels = np.clip(np.rint(blocks / scales[..., None]), -127, 127) + WIDENED.zero
    return Blocks(WIDENED, levels.astype(np.uint8), scales)


def as_f16(scales: Values) -> Values:
    """The nearest f16 values other than 0, as f32."""
    limits = np.finfo(np.float16)
    sizes = np.clip(np.abs(scales), limits.smallest_subnormal, limits.max)
    rounded: Values = np.copysign(sizes, scales).astype(np.float16).astype(np.float32)
    return rounded


class Panels:
    """Collects rows of blocks in their places, and packs them. The rest stays zero."""

    def __init__(self, format: BlockFormat, count: int, groups: int) -> None:
        self.format, self._count, self._groups = format, count, groups
        shape = (count * TILE, groups * GROUP // format.block)
        self._levels = np.zeros((*shape, format.block), np.uint8)
        self.factors = np.zeros((1 + format.has_minimum, *shape), np.float16)

    def put(self, rows: Values | slice, blocks: Blocks) -> None:
        blocks = blocks.converted(self.format)
        filled = blocks.scales.shape[1]
        self._levels[rows, :filled] = blocks.levels
        for factors, given in zip(self.factors, (blocks.scales, blocks.minimums), strict=False):
            with np.errstate(over="ignore"):  # the caller looks for infinities
                factors[rows, :filled] = given

    def packed(self) -> Values:
        """[panels, words], as `BlockFormat` describes."""
        count, groups = self._count, self._groups
        factors = self.factors.reshape(len(self.factors), count, TILE, groups, -1)
        headers = np.ascontiguousarray(factors.transpose(1, 3, 0, 4, 2)).view(np.uint32)
        quads = self._levels.view(np.uint32).reshape(count, -1, STRIP, groups, 2, HALF_QUADS)
        words = [word for plane in self.format.planes for word in _plane_words(quads, *plane)]
        levels = np.stack(words).transpose(1, 4, 5, 2, 0, 3)  # [panel][group][half][strip][bit]
        parts = [part.reshape(count, groups, -1) for part in (headers, levels)]
        return np.concatenate(parts, axis=-1).reshape(count, -1)


def byte_mask(width: int) -> int:
    """The low bits of each byte of a word."""
    return ((1 << width) - 1) * 0x01010101


def _plane_words(quads: Values, lowest_bit: int, width: int) -> list[Values]:
    fields = (quads >> lowest_bit) & byte_mask(width)
    share = 8 // width  # quads in a word
    return [
        sum(fields[..., word * share + place] << (place * width) for place in range(share))  # type: ignore[misc]
        for word in range(width)
    ]
