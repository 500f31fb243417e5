"""Rows times a packed matrix, with bias, activation, gating, residual and requantising fused."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

from vlmc_compiler.codegen.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.codegen.values import LANES, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.activations import store_floats
from vlmc_compiler.cpu.kernels.block_panel import BlockProduct, Unpacked
from vlmc_compiler.cpu.kernels.numerics import activate
from vlmc_compiler.cpu.kernels.panel import Columns, PanelProduct, prefetch_words
from vlmc_compiler.cpu.kernels.rows import GroupQuantizer, NormSpec, RowNorm, read_group, write_row
from vlmc_compiler.cpu.row_layout import BlockRowLayout, RowLayout
from vlmc_compiler.weights.formats import STRIP, TILE, BlockFormat, MatrixFormat, ceil_div
from vlmc_compiler.weights.layout import MatrixLayout, Run
from vlmc_graphs.batch import Activation

_L2_BLOCK_BYTES = 256 << 10  # of the rows that stay in L2 while the matrix streams past
_L1_BLOCK_ROWS = 48  # whose totals stay in L1 while a panel streams past
_MEMORY_BOUND_ROWS = 32  # up to here, two workers that read the same panel would lose time
_WIDE_TILES = 256
_STRIPS = TILE // STRIP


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

    def __init__(self, k: Emitter, spec: MatmulSpec, most_rows: int = _L1_BLOCK_ROWS) -> None:
        self.k, self.spec, self.block_rows = k, spec, most_rows
        self.weights = k.input("weights", spec.matrix.element)
        self.bias = k.optional_input(spec.biased, "bias")
        self.residual = k.optional_input(spec.adds_residual, "residual")
        self.y = k.output("y", spec.rows_out.element)
        self.part_size = most_rows * TILE
        self.totals = k.scratch(spec.matrix.parts * self.part_size)
        self.quantizer = None
        if spec.rows_out.bits < 32:
            self.quantizer = GroupQuantizer(k, spec.rows_out, most_rows)

    def write_tile(
        self, x: Buffer, start: Index, stop: Value, tile: Value, expert: Index = 0
    ) -> None:
        k, spec = self.k, self.spec
        tallest = min(spec.isa.tile_rows[0], self.block_rows)
        heights = (tallest, *(height for height in spec.isa.tile_rows if height < tallest))
        product = partial(self._product, heights, Columns())
        for first in k.range(start, stop, self.block_rows):
            rows = (stop - first).min(self.block_rows)
            prefetch_row = partial(self._prefetch_result, first, tile)
            self._multiply(
                product, x + first * spec.rows_in.words, rows, tile, expert, prefetch_row
            )
            self._finish(first, rows, tile * TILE, TILE)

    def write_strip(self, x: Buffer, rows: Value, strip: Value) -> None:
        """A quarter of a tile. It cannot be quantised, since that needs a whole group."""
        product = partial(self._product, (1,), Columns(strip % _STRIPS * STRIP, STRIP))
        self._multiply(product, x, rows, strip // _STRIPS, 0)
        self._finish(0, rows, strip * STRIP, STRIP)

    def prefetch(self, tile: Value) -> None:
        """Start on the lines that the product's own prefetches are too late for."""
        for run, start in self._run_of(tile):
            for line in self.k.range(0, prefetch_words(run.formats[0]), LANES):
                self.weights.prefetch(start + line)

    def _prefetch_result(self, first: Value, tile: Value, row: Value) -> None:
        """A tile's rows lie too far apart for the processor to guess."""
        layout = self.spec.rows_out
        start = (first + row) * layout.words + tile * layout.group_words
        for line in range(0, layout.group_words, LANES):
            self.y.prefetch(start + line)
            if self.residual:
                self.residual.prefetch(start + line)

    def _multiply(
        self,
        product: Callable[[MatrixFormat], PanelProduct | BlockProduct],
        x: Buffer,
        rows: Value,
        tile: Value,
        expert: Index,
        prefetch_row: Callable[[Value], None] | None = None,
    ) -> None:
        matrix = self.spec.matrix
        for run, start in self._run_of(tile):
            panels = self.weights + (expert * matrix.words + start)
            first_words = run.formats[0].panel_words(matrix.inputs)
            alike = len(set(run.formats)) == 1
            for part in self.k.range(0, matrix.parts) if alike else range(matrix.parts):
                format = run.formats[part if isinstance(part, int) else 0]
                panel, totals = panels + part * first_words, self.totals + part * self.part_size
                product(format)(x, rows, panel, totals, prefetch_row)

    def _run_of(self, tile: Value) -> Iterator[tuple[Run, Value]]:
        """The run that holds this tile, and the word at which the tile starts."""
        matrix = self.spec.matrix
        for run, start in matrix.placed_runs():
            region: AbstractContextManager[None] = nullcontext()
            if len(matrix.runs) > 1:
                region = self.k.when((tile >= run.tiles.start) & (tile < run.tiles.stop))
            with region:
                words = run.tile_words(matrix.inputs)
                yield run, tile * words + (start - run.tiles.start * words)

    def _product(
        self, heights: tuple[int, ...], columns: Columns, format: MatrixFormat
    ) -> PanelProduct | BlockProduct:
        k, isa, rows = self.k, self.spec.isa, self.spec.rows_in
        if not isinstance(format, BlockFormat):
            return PanelProduct(k, isa, format, rows, heights, columns)
        assert isinstance(rows, BlockRowLayout)
        return BlockProduct(k, isa, format, rows, heights, columns, self._unpacked)

    @cached_property
    def _unpacked(self) -> Unpacked:
        return Unpacked(self.k)

    def _finish(self, first: Index, rows: Value, column: Value, width: int) -> None:
        """Turns the totals of `width` columns into results. The matrix may end among them."""
        k, layout = self.k, self.spec.rows_out
        left = layout.width % width
        whole = layout.width - left
        if whole:
            with k.when(column < whole):
                self._apply_epilogue(first, rows, column, width)
        if left:
            with k.when(column.equals(whole)):
                self._apply_epilogue(first, rows, whole, left)
        if self.quantizer:
            self.quantizer.write(rows, lambda row: (self.y + (first + row) * layout.words, column))

    def _apply_epilogue(self, first: Index, rows: Value, column: Index, columns: int) -> None:
        spec, width = self.spec, self.spec.rows_out.width
        degree = 3 if spec.rows_out.bits == 8 else 6  # bytes would not show the difference
        for row in self.k.range(0, rows):
            totals = self.totals + (row * TILE + column % TILE)
            start = (first + row) * width + column

            def result(
                at: Index, count: int, start: Value = start, totals: Buffer = totals
            ) -> Value:
                y = activate(self._biased(totals, 0, column, at, count), spec.activation, degree)
                if spec.matrix.gated:
                    y = y * self._biased(totals, 1, column, at, count)
                return y + self.residual.load(start + at, count) if self.residual else y

            vectors = read_group(self.k, result, 0, columns)
            if self.quantizer:
                self.quantizer.put(row, vectors)
            else:
                store_floats(self.y, start, vectors, columns)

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

    @property
    def label(self) -> str:
        return f"{self.name}_{self.spec.shape}"

    @property
    def groups_per_worker(self) -> int:
        return 6

    def pieces(self, rows: int) -> int:
        units = 1 if rows <= _MEMORY_BOUND_ROWS else ceil_div(rows, self.spec.isa.tile_rows[0])
        return units * self.spec.matrix.tiles

    def emit(self, k: Emitter) -> None:
        live, x = k.input("live", "i32").index(0), k.input("x", self.spec.rows_in.element)
        writer = TileWriter(k, self.spec)
        for tile, start, stop in self._share(k, live):
            writer.write_tile(x, start, stop, tile)

    def _share(self, k: Emitter, live: Value) -> Iterator[tuple[Value, Value, Value]]:
        """This workgroup's (tile, first row, end row) parts of the result.

        A piece of work is one tile of a unit of rows. Pieces are numbered by block of rows, then
        by tile, then by unit, so that a run of them reuses both its rows and its weights.
        """
        tiles, height = self.spec.matrix.tiles, self.spec.isa.tile_rows[0]
        unit = (live <= _MEMORY_BOUND_ROWS).select(k.index(_MEMORY_BOUND_ROWS), height)
        units = (live + unit - 1) // unit
        blocks = live.ceil_div(
            max(_L2_BLOCK_BYTES // (4 * self.spec.rows_in.words), _L1_BLOCK_ROWS)
        )
        low, high = k.share_bounds(units * tiles)
        for block in k.range(0, blocks):
            first = block * units // blocks
            count = (block + 1) * units // blocks - first
            start = (low - first * tiles).max(0)
            stop = (high - first * tiles).max(0).min(count * tiles)
            for tile in k.range(start // count, (stop + count - 1) // count):
                first_unit = first + (start - tile * count).max(0)
                end_unit = first + (stop - tile * count).min(count)
                yield tile, first_unit * unit, (end_unit * unit).min(live)


@dataclass(frozen=True)
class ShortMatmul(Kernel):
    """A decode step's few rows, with the work divided by columns.

    With `prepares` it takes f32 rows. Each workgroup then normalises and quantises them for
    itself, which costs less than another dispatch.
    """

    name = "short_matmul"
    spec: MatmulSpec
    rows: int
    prepares: bool
    norm: NormSpec | None = None

    @property
    def label(self) -> str:
        return f"{self.name}_{self.spec.shape}"

    @property
    def groups_per_worker(self) -> int:
        """Each group prepares the rows again, which only a wide product can afford."""
        return 1 if self.spec.matrix.tiles < _WIDE_TILES else 4

    @property
    def _divides_tiles(self) -> bool:
        """A wide product has tiles enough for any machine."""
        return self.spec.rows_out.bits == 32 and self.spec.matrix.tiles < _WIDE_TILES

    def pieces(self, rows: int) -> int:
        return ceil_div(self.spec.matrix.outputs, STRIP if self._divides_tiles else TILE)

    def emit(self, k: Emitter) -> None:
        layout = self.spec.rows_in
        live = k.input("live", "i32").index(0)
        x = k.input("x", "f32" if self.prepares else layout.element)
        norm = RowNorm(k, self.norm, layout.width)
        writer = TileWriter(k, self.spec, self.rows)
        low, high = k.share_bounds(self.pieces(self.rows))
        writer.prefetch(low // _STRIPS if self._divides_tiles else low)
        if self.prepares:
            floats, x = x, k.scratch(self.rows * layout.words, layout.element)
            for row in k.range(0, live):
                write_row(
                    k, x + row * layout.words, layout, norm.reader(floats + row * layout.width)
                )
        if not self._divides_tiles:
            for tile in k.range(low, high):
                writer.write_tile(x, 0, live, tile)
            return
        for tile in k.range(low // _STRIPS, high.ceil_div(_STRIPS)):
            start, stop = low.max(tile * _STRIPS), high.min((tile + 1) * _STRIPS)
            with k.when((stop - start).equals(_STRIPS)):
                writer.write_tile(x, 0, live, tile)
            with k.when(stop - start < _STRIPS):
                for strip in k.range(start, stop):
                    writer.write_strip(x, live, strip)
