"""Register tiles: a few rows times a few vectors of columns, summed along one axis.

Each output lane adds its terms in the same order in a tile of any size. That is what makes a
row's result independent of its batch.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from vlmc_compiler.codegen.emitter import Buffer, Emitter
from vlmc_compiler.codegen.values import FLOATS, LANES, WORDS, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.row_layout import RowLayout
from vlmc_compiler.weights.formats import GROUP, SCALE_WORDS, TILE, MatrixLayout

Tile = list[list[Value]]  # [row][vector]
QUADS = GROUP // 4
TILE_VECTORS = TILE // LANES
_TOP_BITS = 0x80808080 - (1 << 32)  # of each byte, as a signed word


def accumulate(
    k: Emitter,
    start: Tile,
    steps: Index,
    row_scalar: Callable[[int, Value], Value],
    column_vectors: Callable[[Value], Sequence[Value]],
    add_product: Callable[[Value, Value, Value], Value] = lambda total, a, b: a.fma(b, total),
) -> Tile:
    sums = [[k.variable(value) for value in row] for row in start]
    for step in k.range(0, steps, carry=[total for row in sums for total in row]):
        columns = column_vectors(step)
        for row, totals in enumerate(sums):
            scalar = row_scalar(row, step).spread()
            for total, column in zip(totals, columns, strict=True):
                total.set(add_product(total.value, column, scalar))
    return [[total.value for total in row] for row in sums]


def column_runs(k: Emitter, isa: Isa, rows: int, columns: int) -> Iterator[list[tuple[Index, int]]]:
    """Cover `columns` with runs of (start, count) vectors that fit a register tile."""
    for start, count in k.chunks(columns, size=isa.tile_vectors(rows) * LANES):
        yield [(start + at, min(LANES, count - at)) for at in range(0, count, LANES)]


def weight_scales(words: Buffer, column: Index) -> Value:
    scales = words.load(column // 2, LANES // 2, LANES // 2).bits_as("i16")
    return (scales.to("i32") << 16).bits_as("f32")


class PanelProduct:
    """Multiplies `rows` rows by one panel of a matrix, into totals[row][TILE].

    For a quantised matrix it emits this loop nest, with `sums` in registers:

        for group of 64 inputs:
            for run of columns:
                sums[row][vector] = the row's zero-point correction
                for quad of 4 inputs:
                    sums[row][vector] += dot(levels[quad][vector], x[row][quad])
                totals[row][vector] += float(sums[row][vector]) * row scale * column scales
    """

    def __init__(
        self, k: Emitter, isa: Isa, matrix: MatrixLayout, layout: RowLayout, rows: int
    ) -> None:
        self.k, self.isa, self.matrix, self.layout, self.rows = k, isa, matrix, layout, rows

    def __call__(self, x: Buffer, panel: Buffer, totals: Buffer) -> None:
        k, rows = self.k, self.rows
        if self.matrix.bits == 32:
            for run in column_runs(k, self.isa, rows, TILE):
                self._floats(x, panel, totals, [at for at, _ in run])
            return
        for vector in range(rows * TILE_VECTORS):
            totals.store(vector * LANES, k.constant(0, FLOATS))
        for group in k.range(0, self.matrix.groups):
            weights = panel + group * self.matrix.group_words
            for line in range(0, SCALE_WORDS, LANES):
                weights.prefetch(line + prefetch_words(self.matrix))
            for run in column_runs(k, self.isa, rows, TILE):
                self._integers(x, group, weights, totals, [at for at, _ in run])

    def _floats(self, x: Buffer, panel: Buffer, totals: Buffer, columns: list[Index]) -> None:
        sums = accumulate(
            self.k,
            [[self.k.constant(0, FLOATS)] * len(columns)] * self.rows,
            self.matrix.inputs,
            lambda row, i: x[row * self.layout.words + i],
            lambda i: [panel.load(i * TILE + column) for column in columns],
        )
        for row, vectors in enumerate(sums):
            for column, vector in zip(columns, vectors, strict=True):
                totals.store(row * TILE + column, vector)

    def _integers(
        self, x: Buffer, group: Value, weights: Buffer, totals: Buffer, columns: list[Index]
    ) -> None:
        layout = self.layout
        scales = x + (layout.scales_at + 2 * group)
        sums = self._group_sums(x + group * layout.group_words, scales, weights, columns)
        column_scales = [weight_scales(weights, column) for column in columns]
        for row, vectors in enumerate(sums):
            row_scale = scales[row * layout.words].bits_as("f32")
            for column, scale, vector in zip(columns, column_scales, vectors, strict=True):
                at = row * TILE + column
                totals.store(at, vector.to("f32").fma(scale * row_scale, totals.load(at)))

    def _group_sums(self, x: Buffer, scales: Buffer, weights: Buffer, columns: list[Index]) -> Tile:
        """Exact integers, so the number of sweeps over the group cannot change them."""
        layout, rows = self.layout, self.rows
        corrections = [scales[row * layout.words + 1].spread() for row in range(rows)]
        corrected = [[correction] * len(columns) for correction in corrections]
        zeros = [[self.k.constant(0, WORDS)] * len(columns)] * rows
        nibbles = range(8 // self.matrix.bits)

        def sweep(tiles: dict[int, Tile], nibbles: Sequence[int], first: bool) -> list[Tile]:
            return self._sweep(x, weights, columns, tiles, nibbles, first)

        def in_turn(half: int, sums: Tile) -> Tile:
            for nibble in nibbles:
                [sums] = sweep({half: sums}, [nibble], first=half == nibble == 0)
            return sums

        if layout.form == "bytes":
            return in_turn(0, corrected)
        shift = 8 if layout.form == "planes" else 0
        if 3 * rows * len(columns) <= self.isa.accumulators:  # both halves fit in registers
            high, low = sweep({0: zeros, 1: corrected}, nibbles, first=True)
            return _shifted_sum(high, shift, low)
        return in_turn(1, _shifted_sum(in_turn(0, zeros), shift, corrected))

    def _sweep(
        self,
        x: Buffer,
        weights: Buffer,
        columns: list[Index],
        tiles: dict[int, Tile],
        nibbles: Sequence[int],
        prefetches: bool,
    ) -> list[Tile]:
        """Adds the products of each given half of the rows to that half's tile."""
        k, layout = self.k, self.layout
        steps, unrolled = QUADS * self.matrix.bits // 8, 2 if self.rows == 1 else 1
        dot = self.isa.dot_pairs if layout.form == "pairs" else self.isa.dot_bytes
        sums = {half: [[*map(k.variable, row)] for row in tile] for half, tile in tiles.items()}
        carry = [total for tile in sums.values() for row in tile for total in row]
        for first in k.range(0, steps, unrolled, carry):
            for step in (first + offset for offset in range(unrolled)):
                places = [SCALE_WORDS + step * TILE + column for column in columns]
                if prefetches:
                    for place in places:
                        weights.prefetch(place + prefetch_words(self.matrix))
                words = [weights.load(place) for place in places]
                for nibble, (half, tile) in product(nibbles, sums.items()):
                    levels = [self._levels(word, nibble, half) for word in words]
                    for row, totals in enumerate(tile):
                        at = row * layout.words + half * QUADS + nibble * steps + step
                        inputs = x[at].spread()
                        for total, level in zip(totals, levels, strict=True):
                            total.set(dot(total.value, level, inputs))
        return [[[total.value for total in row] for row in tile] for tile in sums.values()]

    def _levels(self, word: Value, nibble: int, half: int) -> Value:
        """The weights of a word, each in the byte or the i16 that the dot product reads."""
        bits = self.matrix.bits
        if self.layout.form == "pairs":
            pairs = word.bits_as("i16") >> (8 * half + 4 * nibble)
            return (pairs & ((1 << bits) - 1)).bits_as("i32")
        if bits == 4:
            return (word >> (4 * nibble)) & 0x0F0F0F0F
        return word if self.layout.weight_zero else word ^ _TOP_BITS  # as signed bytes


def prefetch_words(matrix: MatrixLayout) -> int:
    """How far ahead to ask for weights: about 8 KiB, in whole groups."""
    return 16 // matrix.bits * matrix.group_words


def _shifted_sum(high: Tile, shift: int, low: Tile) -> Tile:
    rows = zip(high, low, strict=True)
    return [[(a << shift) + b for a, b in zip(*pair, strict=True)] for pair in rows]
