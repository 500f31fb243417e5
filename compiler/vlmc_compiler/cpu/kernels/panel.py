"""The innermost loops of a matmul: a block of rows times one panel of floats or of int8."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from vlmc_compiler.codegen.emitter import Buffer, Emitter
from vlmc_compiler.codegen.values import FLOATS, LANES, WORDS, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.tiles import Tile, accumulate, column_runs
from vlmc_compiler.cpu.row_layout import RowLayout
from vlmc_compiler.weights.formats import (
    BF16,
    F16,
    F32,
    QUADS,
    SCALE_WORDS,
    STRIP,
    TILE,
    FloatFormat,
    Int8Format,
    MatrixFormat,
)

TOP_BITS = 0x80808080 - (1 << 32)  # of each byte, as a signed word


def prefetch_words(format: MatrixFormat) -> int:
    """How far ahead to ask for weights: about 8 KiB, in whole groups."""
    return round(16 / format.bits) * format.group_words


@dataclass(frozen=True)
class Columns:
    """The columns of a panel that a product computes."""

    first: Index = 0
    count: int = TILE

    def runs(self, k: Emitter, isa: Isa, height: int) -> Iterator[list[Index]]:
        """Where each vector starts, for each register tile of this height."""
        for run in column_runs(k, isa, height, self.count):
            yield [self.first + at for at, _ in run]


def clear_totals(k: Emitter, totals: Buffer, rows: Value, columns: Columns) -> None:
    for row in k.range(0, rows):
        for column in range(0, columns.count, LANES):
            totals.store(row * TILE + columns.first + column, k.constant(0, FLOATS))


def load_floats(format: FloatFormat, words: Buffer, at: Index) -> Value:
    """The vector that starts at element `at`, as f32."""
    if format == F32:
        return words.load(at)
    halves = words.load(at // 2, LANES // 2, LANES // 2)
    if format == F16:
        return halves.bits_as("f16").to("f32")
    return (halves.bits_as("i16").to("i32") << 16).bits_as("f32")


@dataclass(frozen=True)
class PanelProduct:
    """Multiplies rows by some columns of a panel, into totals[row][TILE].

    For an int8 matrix it emits this loop nest. A group's 4 KiB of weights and the totals stay
    in L1, and `sums` in registers.

        for group of 64 inputs:
            for register tile of a few rows and columns:
                sums[row][vector] = the row's zero-point correction
                for quad of 4 inputs:
                    sums[row][vector] += dot(levels[quad][vector], x[row][quad])
                totals[row][vector] += float(sums[row][vector]) * row scale * column scales
    """

    k: Emitter
    isa: Isa
    format: FloatFormat | Int8Format
    layout: RowLayout
    heights: tuple[int, ...]  # of the register tiles, ending in 1
    columns: Columns

    def __call__(
        self,
        x: Buffer,
        rows: Value,
        panel: Buffer,
        totals: Buffer,
        prefetch_row: Callable[[Value], None] | None = None,
    ) -> None:
        """`prefetch_row` is called for rows whose totals will soon be ready."""
        k, words = self.k, self.layout.words
        if isinstance(self.format, FloatFormat):
            for row, height in k.ladder(0, rows, self.heights):
                for columns in self.columns.runs(k, self.isa, height):
                    self._floats(x + row * words, height, panel, totals + row * TILE, columns)
            return
        clear_totals(k, totals, rows, self.columns)
        for group in k.range(0, self.layout.groups):
            weights = panel + group * self.format.group_words
            for line in range(0, SCALE_WORDS, LANES):
                weights.prefetch(line + prefetch_words(self.format))
            groups_left = self.layout.groups - 1 - group
            for row, height in k.ladder(0, rows, self.heights):
                if prefetch_row and height > 1:
                    with k.when(groups_left < height):  # one row of the tile for each group
                        prefetch_row(row + groups_left)
                for columns in self.columns.runs(k, self.isa, height):
                    tile = _GroupTile(self, x + row * words, height, group, weights, columns)
                    tile.add_to(totals + row * TILE)

    def _floats(
        self, x: Buffer, height: int, panel: Buffer, totals: Buffer, columns: list[Index]
    ) -> None:
        format = self.format
        assert isinstance(format, FloatFormat)
        sums = accumulate(
            self.k,
            [[self.k.constant(0, FLOATS)] * len(columns)] * height,
            self.layout.width,
            lambda row, i: x[row * self.layout.words + i],
            lambda i: [load_floats(format, panel, i * TILE + column) for column in columns],
        )
        for row, vectors in enumerate(sums):
            for column, vector in zip(columns, vectors, strict=True):
                totals.store(row * TILE + column, vector)


class _GroupTile:
    """One register tile over one group. Its sums are exact integers, in any order."""

    def __init__(
        self,
        product: PanelProduct,
        x: Buffer,
        height: int,
        group: Value,
        weights: Buffer,
        columns: list[Index],
    ) -> None:
        self.k, self.isa, self.format = product.k, product.isa, product.format
        self.weights, self.columns = weights, columns
        self.layout = layout = product.layout
        starts = [x + row * layout.words for row in range(height)]
        self.quads = [start + group * layout.group_words for start in starts]
        self.headers = [
            start + (layout.headers_at + group * layout.header_words) for start in starts
        ]

    def add_to(self, totals: Buffer) -> None:
        if len(self.quads) > 1:
            for quads in self.quads:
                quads.prefetch(self.layout.group_words)
        sums = self._sums()
        column_scales = [load_floats(BF16, self.weights, column) for column in self.columns]
        for row, vectors in enumerate(sums):
            row_scale = self.headers[row][0].bits_as("f32")
            for column, scale, vector in zip(self.columns, column_scales, vectors, strict=True):
                at = row * TILE + column
                totals.store(at, vector.to("f32").fma(scale * row_scale, totals.load(at)))

    def _sums(self) -> Tile:
        form, span = self.layout.form, self.layout.span_quads
        if form == "pairs":
            return self._sweep(self._sweep(self._corrections(0), half=0), half=1)
        if form == "planes":
            zeros = [[self.k.constant(0, WORDS)] * len(self.columns)] * len(self.quads)
            high = self._sweep(zeros, half=0)
            shifted = [[total << 8 for total in row] for row in high]
            return self._sweep(_added(shifted, self._corrections(0)), half=1)
        spans = []
        for number, first in enumerate(range(0, QUADS, span)):
            sums = self._sweep(self._corrections(number), 0, first, first + span)
            spans.append([[self.isa.widen(total) for total in row] for row in sums])
        return reduce(_added, spans)

    def _corrections(self, span: int) -> Tile:
        return [[header[1 + span].spread()] * len(self.columns) for header in self.headers]

    def _sweep(self, sums: Tile, half: int, start: int = 0, stop: int = QUADS) -> Tile:
        """Adds the products of quads [start, stop) of one half of the rows."""

        def levels(step: Value) -> list[Value]:
            quad = SCALE_WORDS + (start + step) * STRIP
            places = [quad + column * QUADS for column in self.columns]
            self._prefetch(half * QUADS + start + step)
            return [self._levels(self.weights.load(place), half) for place in places]

        return accumulate(
            self.k,
            sums,
            stop - start,
            lambda row, step: self.quads[row][half * QUADS + start + step],
            levels,
            self.isa.dot_pairs if self.layout.form == "pairs" else self.isa.dot_bytes,
            unroll=2 if len(self.quads) == 1 else self.isa.unroll,
        )

    def _prefetch(self, step: Value) -> None:
        """A later group's weights, in address order and at an even pace over this group's steps."""
        words = len(self.columns) * QUADS * 8 // self.layout.bits
        start = SCALE_WORDS + prefetch_words(self.format) + self.columns[0] * QUADS
        for line in range(0, words, LANES):
            self.weights.prefetch(start + step * words + line)

    def _levels(self, word: Value, half: int) -> Value:
        """The weights of a word, each in the byte or the i16 that the dot product reads."""
        if self.layout.form == "pairs":
            return ((word.bits_as("i16") >> (8 * half)) & 0xFF).bits_as("i32")
        return word if self.layout.weight_zero else word ^ TOP_BITS  # as signed bytes


def _added(first: Tile, second: Tile) -> Tile:
    rows = zip(first, second, strict=True)
    return [[a + b for a, b in zip(*pair, strict=True)] for pair in rows]
