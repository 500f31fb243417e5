"""The innermost loops of a matmul: a block of rows times one panel of a matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from vlmc_compiler.codegen.emitter import Buffer, Emitter
from vlmc_compiler.codegen.values import FLOATS, LANES, WORDS, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.tiles import Tile, accumulate, column_runs
from vlmc_compiler.cpu.row_layout import RowLayout
from vlmc_compiler.weights.formats import QUADS, SCALE_WORDS, STRIP, TILE, MatrixLayout

TOP_BITS = 0x80808080 - (1 << 32)  # of each byte, as a signed word


def prefetch_words(matrix: MatrixLayout) -> int:
    """How far ahead to ask for weights: about 8 KiB, in whole groups."""
    return 16 // matrix.bits * matrix.group_words


@dataclass(frozen=True)
class PanelProduct:
    """Multiplies rows by some columns of a panel, into totals[row][TILE].

    For a quantised matrix it emits this loop nest. A group's 4 KiB of weights and the totals stay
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
    matrix: MatrixLayout
    layout: RowLayout
    heights: tuple[int, ...]  # of the register tiles, ending in 1
    first_column: Index = 0
    columns: int = TILE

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
        if self.matrix.bits == 32:
            for row, height in k.ladder(0, rows, self.heights):
                for columns in self._column_runs(height):
                    self._floats(x + row * words, height, panel, totals + row * TILE, columns)
            return
        for row in k.range(0, rows):
            for column in range(0, self.columns, LANES):
                totals.store(row * TILE + self.first_column + column, k.constant(0, FLOATS))
        for group in k.range(0, self.matrix.groups):
            weights = panel + group * self.matrix.group_words
            for line in range(0, SCALE_WORDS, LANES):
                weights.prefetch(line + prefetch_words(self.matrix))
            groups_left = self.matrix.groups - 1 - group
            for row, height in k.ladder(0, rows, self.heights):
                if prefetch_row and height > 1:
                    with k.when(groups_left < height):  # one row of the tile for each group
                        prefetch_row(row + groups_left)
                for columns in self._column_runs(height):
                    tile = _GroupTile(self, x + row * words, height, group, weights, columns)
                    tile.add_to(totals + row * TILE)

    def _column_runs(self, height: int) -> Iterator[list[Index]]:
        for run in column_runs(self.k, self.isa, height, self.columns):
            yield [self.first_column + at for at, _ in run]

    def _floats(
        self, x: Buffer, height: int, panel: Buffer, totals: Buffer, columns: list[Index]
    ) -> None:
        sums = accumulate(
            self.k,
            [[self.k.constant(0, FLOATS)] * len(columns)] * height,
            self.matrix.inputs,
            lambda row, i: x[row * self.layout.words + i],
            lambda i: [panel.load(i * TILE + column) for column in columns],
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
        self.k, self.isa, self.matrix, self.layout = (
            product.k,
            product.isa,
            product.matrix,
            product.layout,
        )
        self.weights, self.columns = weights, columns
        layout = self.layout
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
        column_scales = [self._column_scales(column) for column in self.columns]
        for row, vectors in enumerate(sums):
            row_scale = self.headers[row][0].bits_as("f32")
            for column, scale, vector in zip(self.columns, column_scales, vectors, strict=True):
                at = row * TILE + column
                totals.store(at, vector.to("f32").fma(scale * row_scale, totals.load(at)))

    def _column_scales(self, column: Index) -> Value:
        scales = self.weights.load(column // 2, LANES // 2, LANES // 2).bits_as("i16")
        return (scales.to("i32") << 16).bits_as("f32")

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
        stored = self.matrix.stored_quads
        for first in range(start, stop, stored):  # with 4 bits, once for each nibble
            sums = self._sweep_nibble(sums, half, first, min(stored, stop - first))
        return sums

    def _sweep_nibble(self, sums: Tile, half: int, first: int, count: int) -> Tile:
        nibble, first_stored = divmod(first, self.matrix.stored_quads)

        def levels(step: Value) -> list[Value]:
            quad = SCALE_WORDS + (first_stored + step) * STRIP
            places = [quad + column * self.matrix.stored_quads for column in self.columns]
            self._prefetch(half * QUADS + first + step)
            return [self._levels(self.weights.load(place), nibble, half) for place in places]

        return accumulate(
            self.k,
            sums,
            count,
            lambda row, step: self.quads[row][half * QUADS + first + step],
            levels,
            self.isa.dot_pairs if self.layout.form == "pairs" else self.isa.dot_bytes,
            unroll=2 if len(self.quads) == 1 else self.isa.unroll,
        )

    def _prefetch(self, step: Value) -> None:
        """A later group's weights, in address order and at an even pace over this group's steps."""
        stored = self.matrix.stored_quads
        words = len(self.columns) * stored * 8 // self.layout.bits
        start = SCALE_WORDS + prefetch_words(self.matrix) + self.columns[0] * stored
        for line in range(0, words, LANES):
            self.weights.prefetch(start + step * words + line)

    def _levels(self, word: Value, nibble: int, half: int) -> Value:
        """The weights of a word, each in the byte or the i16 that the dot product reads."""
        bits = self.matrix.bits
        if self.layout.form == "pairs":
            pairs = word.bits_as("i16") >> (8 * half + 4 * nibble)
            return (pairs & ((1 << bits) - 1)).bits_as("i32")
        if bits == 4:
            return (word >> (4 * nibble)) & 0x0F0F0F0F
        return word if self.layout.weight_zero else word ^ TOP_BITS  # as signed bytes


def _added(first: Tile, second: Tile) -> Tile:
    rows = zip(first, second, strict=True)
    return [[a + b for a, b in zip(*pair, strict=True)] for pair in rows]
