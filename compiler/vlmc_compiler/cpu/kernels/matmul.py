"""Rows times a packed matrix, with bias, activation, gating, residual and requantising fused."""

from dataclasses import dataclass

from vlmc_compiler.codegen.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.codegen.values import LANES, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.numerics import activate
from vlmc_compiler.cpu.kernels.rows import NormSpec, RowNorm, read_group, write_group, write_row
from vlmc_compiler.cpu.kernels.tiles import PanelProduct, prefetch_words
from vlmc_compiler.cpu.row_layout import RowLayout
from vlmc_compiler.weights.formats import TILE, MatrixLayout
from vlmc_graphs.batch import Activation

_ROW_BLOCK_BYTES = 256 << 10  # the rows that stay in L2 while the matrix streams past


@dataclass(frozen=True)
class MatmulSpec:
    """What is computed for each row."""

    isa: Isa
    matrix: MatrixLayout
    rows_in: RowLayout
    rows_out: RowLayout
    activation: Activation | None = None
    biased: bool = False
    adds_residual: bool = False

    @property
    def shape(self) -> str:
        return f"{self.matrix.parts * self.matrix.outputs}x{self.matrix.inputs}"


class TileWriter:
    """Declares the bindings from `weights` to `y`, and computes tiles of y."""

    def __init__(self, k: Emitter, spec: MatmulSpec) -> None:
        self.k, self.spec = k, spec
        self.weights = k.input("weights", spec.matrix.element)
        self.bias = k.optional_input(spec.biased, "bias")
        self.residual = k.optional_input(spec.adds_residual, "residual")
        self.y = k.output("y", spec.rows_out.element)
        self.part_size = spec.isa.tile_rows[0] * TILE
        self.totals = k.scratch(spec.matrix.parts * self.part_size)

    def __call__(
        self, x: Buffer, start: Index, stop: Value, tile: Value, expert: Index = 0
    ) -> None:
        k, spec, matrix = self.k, self.spec, self.spec.matrix
        panels = self.weights + (expert * matrix.words + tile * (matrix.parts * matrix.panel_words))
        for first in k.range(start, stop, spec.isa.tile_rows[0]):
            end = (first + spec.isa.tile_rows[0]).min(stop)
            for part in k.range(0, matrix.parts):
                for row, rows in k.ladder(first, end, spec.isa.tile_rows):
                    PanelProduct(k, spec.isa, matrix, spec.rows_in, rows)(
                        x + row * spec.rows_in.words,
                        panels + part * matrix.panel_words,
                        self.totals + (part * self.part_size + (row - first) * TILE),
                    )
            whole_tiles, left = divmod(matrix.outputs, TILE)
            if whole_tiles:
                with k.when(tile < whole_tiles):
                    self._finish(first, end, tile * TILE, TILE)
            if left:
                with k.when(tile.equals(whole_tiles)):
                    self._finish(first, end, whole_tiles * TILE, left)

    def prefetch(self, tile: Value) -> None:
        """Start on the lines that the product's own prefetches are too late for."""
        matrix = self.spec.matrix
        for line in self.k.range(0, prefetch_words(matrix), LANES):
            self.weights.prefetch(tile * (matrix.parts * matrix.panel_words) + line)

    def _finish(self, first: Value, end: Value, column: Index, columns: int) -> None:
        layout = self.spec.rows_out
        for row in self.k.range(first, end):
            totals = self.totals + (row - first) * TILE

            def result(at: Index, count: int, row: Value = row, totals: Buffer = totals) -> Value:
                y = activate(self._biased(totals, 0, column, at, count), self.spec.activation)
                if self.spec.matrix.gated:
                    y = y * self._biased(totals, 1, column, at, count)
                if self.residual:
                    y = y + self.residual.load(row * layout.width + column + at, count)
                return y

            vectors = read_group(self.k, result, 0, columns)
            write_group(self.y + row * layout.words, layout, column, vectors, columns)

    def _biased(self, totals: Buffer, part: int, column: Index, at: Index, count: int) -> Value:
        total = totals.load(part * self.part_size + at)
        if self.bias is None:
            return total
        return total + self.bias.load(part * self.spec.matrix.outputs + column + at, count)


@dataclass(frozen=True)
class Matmul(Kernel):
    """Takes rows that are already in the layout `rows_in`."""

    name = "matmul"
    spec: MatmulSpec
    short: bool

    @property
    def label(self) -> str:
        return f"{self.name}_{self.spec.shape}"

    @property
    def groups_per_worker(self) -> int:
        return 1 if self.short else 8

    def emit(self, k: Emitter) -> None:
        spec, tiles = self.spec, self.spec.matrix.tiles
        live, x = k.input("live", "i32").index(0), k.input("x", spec.rows_in.element)
        write_tile = TileWriter(k, spec)
        unit = spec.isa.tile_rows[0]
        largest = max(_ROW_BLOCK_BYTES // (4 * spec.rows_in.words), 8 * unit)
        # Equal blocks of whole register tiles, so that equal shares of them take equal time.
        blocks, units = live.ceil_div(largest), live.ceil_div(unit)
        for item in k.share(blocks * tiles):
            block = item // tiles
            start, stop = (edge * units // blocks * unit for edge in (block, block + 1))
            write_tile(x, start, stop.min(live), item % tiles)


@dataclass(frozen=True)
class ShortMatmul(Kernel):
    """Takes a few f32 rows.

    Each workgroup prepares the rows for itself, which costs less than another dispatch.
    """

    name = "short_matmul"
    spec: MatmulSpec
    norm: NormSpec | None
    rows: int

    @property
    def label(self) -> str:
        return f"{self.name}_{self.spec.shape}"

    @property
    def groups_per_worker(self) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        layout = self.spec.rows_in
        live, x = k.input("live", "i32").index(0), k.input("x")
        norm = RowNorm(k, self.norm, layout.width)
        write_tile = TileWriter(k, self.spec)
        prepared = k.scratch(self.rows * layout.words, layout.element)
        write_tile.prefetch(k.first_share(self.spec.matrix.tiles))
        for row in k.range(0, live):
            write_row(k, prepared + row * layout.words, layout, norm.reader(x + row * layout.width))
        for tile in k.share(self.spec.matrix.tiles):
            write_tile(prepared, 0, live, tile)
