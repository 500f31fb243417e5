"""Register tiles: a few rows times a few vectors of columns, summed along one axis.

Each output lane adds its terms in the same order in a tile of any size. That is what makes a
row's result independent of its batch.
"""

from collections.abc import Callable, Iterator, Sequence

from vlmc_compiler.kernels.emitter import Buffer, Emitter
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.layouts import (
    GROUP,
    SCALE_WORDS,
    TILE,
    TILE_VECTORS,
    MatrixLayout,
    RowLayout,
)
from vlmc_compiler.kernels.values import FLOATS, LANES, Index, Value

Tile = list[list[Value]]  # [row][vector]
_PREFETCH_WORDS = 1024


def multiply_add(total: Value, column: Value, row: Value) -> Value:
    return column.fma(row, total)


def accumulate(
    k: Emitter,
    start: Tile,
    steps: Index,
    row_scalar: Callable[[int, Value], Value],
    column_vectors: Callable[[Value], Sequence[Value]],
    dot: Callable[[Value, Value, Value], Value] = multiply_add,
) -> Tile:
    sums = [[k.variable(value) for value in row] for row in start]
    for step in k.range(0, steps, carry=[total for row in sums for total in row]):
        columns = column_vectors(step)
        for row, totals in enumerate(sums):
            scalar = row_scalar(row, step).spread()
            for total, column in zip(totals, columns, strict=True):
                total.set(dot(total.value, column, scalar))
    return [[total.value for total in row] for row in sums]


def column_runs(
    k: Emitter, isa: Portable, rows: int, columns: int
) -> Iterator[list[tuple[Index, int]]]:
    """Cover `columns` with runs of (start, count) vectors that fit a register tile."""
    for start, count in k.chunks(columns, size=isa.tile_vectors(rows) * LANES):
        yield [(start + at, min(LANES, count - at)) for at in range(0, count, LANES)]


def weight_scales(words: Buffer, column: Index) -> Value:
    scales = words.load(column // 2, LANES // 2, LANES // 2).bits_as("i16")
    return (scales.to("i32") << 16).bits_as("f32")


class PanelProduct:
    """Multiplies `rows` rows by one panel of a matrix, into totals[row][TILE]."""

    def __init__(
        self, k: Emitter, isa: Portable, matrix: MatrixLayout, layout: RowLayout, rows: int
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
        layout, quads = self.layout, GROUP // 4
        values, scales = x + group * layout.group_words, x + (layout.scales_at + 2 * group)

        def sweep(sums: Tile, half: int) -> Tile:
            def load(quad: Value) -> list[Value]:
                at = [SCALE_WORDS + quad * TILE + column for column in columns]
                if half == 0 and self.rows < self.isa.tile_rows[0]:
                    # A short tile waits for memory, not for arithmetic.
                    for place in at:
                        weights.prefetch(place + _PREFETCH_WORDS)
                words = [weights.load(place) for place in at]
                if layout.bits == 8:
                    return words
                pairs = [word.bits_as("i16") for word in words]
                return [(pair >> 8 if half else pair & 0xFF).bits_as("i32") for pair in pairs]

            def activation(row: int, quad: Value) -> Value:
                return values[row * layout.words + half * quads + quad]

            dot = self.isa.dot_bytes if layout.bits == 8 else self.isa.dot_pairs
            return accumulate(self.k, sums, quads, activation, load, dot)

        sums = [[scales[r * layout.words + 1].spread()] * len(columns) for r in range(self.rows)]
        for half in range(layout.bits // 8):
            sums = sweep(sums, half)
        column_scales = [weight_scales(weights, column) for column in columns]
        for row, vectors in enumerate(sums):
            row_scale = scales[row * layout.words].bits_as("f32")
            for column, scale, vector in zip(columns, column_scales, vectors, strict=True):
                at = row * TILE + column
                totals.store(at, vector.to("f32").fma(scale * row_scale, totals.load(at)))
