"""Attention's inputs: where a row's keys live, and normalising, rotating and storing heads."""

from copy import copy
from dataclasses import dataclass
from typing import Literal

from vlmc_compiler.kernels.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.kernels.layouts import ceil_div
from vlmc_compiler.kernels.rows import NormSpec, RowNorm
from vlmc_compiler.kernels.values import LANES, Index, Value
from vlmc_graphs.batch import PAGE_ROWS

_F16_MAX = 65504.0


@dataclass(frozen=True)
class AttentionSpec:
    queries: int
    keys: int
    size: int
    rotated_pairs: int
    norm: NormSpec | None
    gated: bool
    element: str  # of the stored keys and values
    # "paged" rows attend causally through a page table; the others lie in their own order.
    context: Literal["paged", "segments", "all"]
    table_width: int = 0
    window: int | None = None

    @property
    def padded_size(self) -> int:
        """A head in whole vectors."""
        return ceil_div(self.size, LANES) * LANES

    @property
    def row_width(self) -> int:
        return (self.queries * (2 if self.gated else 1) + 2 * self.keys) * self.size


class Context:
    """Declares (live, [sequence, index, pages] or [segments]) and answers where rows belong."""

    def __init__(self, k: Emitter, spec: AttentionSpec) -> None:
        self.k, self.spec = k, spec
        self.live = k.binding("i32").index(0)
        self.paging = [k.binding("i32") for _ in range(3 if spec.context == "paged" else 0)]
        self.segments = k.optional_binding(spec.context == "segments", "i32")

    def sequence(self, row: Value) -> Value:
        return self.paging[0].index(row) if self.paging else self.k.index(0)

    def cache_index(self, row: Value) -> Value:
        return self.paging[1].index(row) if self.paging else row

    def visible(self, row: Value) -> tuple[Value, Value]:
        """The range of cache indices that a row attends to. Neither end falls as rows go on."""
        if self.segments:
            return self.segments.index(2 * row), self.segments.index(2 * row + 1)
        if not self.paging:
            return self.k.index(0), self.live
        stop = self.cache_index(row) + 1
        return (stop - self.spec.window).max(0) if self.spec.window else self.k.index(0), stop

    def page_start(self, row: Value, page: Value, head: Value) -> Value:
        """Where one head of the `page`-th page of a row's sequence starts in the pool."""
        if self.paging:
            page = self.paging[2].index(self.sequence(row) * self.spec.table_width + page)
        return (page * self.spec.keys + head) * (PAGE_ROWS * self.spec.size)


class HeadReader:
    """Declares (x, [cos, sin], [norm scale]) and reads heads normalised and rotated."""

    def __init__(self, k: Emitter, spec: AttentionSpec) -> None:
        self.k, self.spec = k, spec
        self.x = k.binding()
        self.rotation = [k.binding() for _ in range(2 if spec.rotated_pairs else 0)]
        self.norm = RowNorm(k, spec.norm, spec.size)

    def with_own_norm(self) -> "HeadReader":
        """Declares another norm's scale, for other heads of the same rows."""
        other = copy(self)
        other.norm = RowNorm(self.k, self.spec.norm, self.spec.size)
        return other

    def raw(self, row: Value, head: Index) -> Buffer:
        return self.x + (row * self.spec.row_width + head * self.spec.size)

    def read_into(self, out: Buffer, row: Value, head: Index, factor: float = 1.0) -> None:
        read, pairs = self.norm.reader(self.raw(row, head)), self.spec.rotated_pairs
        for at, count in self.k.chunks(pairs):
            cos, sin = (table.load(row * pairs + at, count) for table in self.rotation)
            a, b = read(at, count), read(pairs + at, count)
            out.store(at, (a * cos - b * sin) * factor, count)
            out.store(pairs + at, (b * cos + a * sin) * factor, count)
        for at, count in self.k.chunks(self.spec.size - 2 * pairs):
            out.store(2 * pairs + at, read(2 * pairs + at, count) * factor, count)


class KeyWriter:
    """Stores one head of one row: its key as a column of the page, its value as a line."""

    def __init__(self, context: Context, reader: HeadReader, keys: Buffer, values: Buffer) -> None:
        self.context, self.reader, self.keys, self.values = context, reader, keys, values
        self.key = context.k.scratch(context.spec.size)
        self.stored_key = context.k.scratch(context.spec.size, context.spec.element)

    def __call__(self, row: Value, head: Value) -> None:
        k, spec = self.context.k, self.context.spec
        index = self.context.cache_index(row)
        page, line = self.context.page_start(row, index // PAGE_ROWS, head), index % PAGE_ROWS
        self.reader.read_into(self.key, row, spec.queries + head)
        value = self.reader.raw(row, spec.queries + spec.keys + head)
        for at, count in k.chunks(spec.size):
            self.stored_key.store(at, self._storable(self.key.load(at, count)), count)
            stored_value = self._storable(value.load(at, count))
            self.values.store(page + line * spec.size + at, stored_value, count)
        for channel in k.range(0, spec.size):
            self.keys[page + channel * PAGE_ROWS + line] = self.stored_key[channel]

    def _storable(self, x: Value) -> Value:
        return x.min(_F16_MAX).max(-_F16_MAX) if self.context.spec.element == "f16" else x


@dataclass(frozen=True)
class StoreKeys(Kernel):
    """(context..., x, [cos, sin], [key norm]) -> keys, values."""

    name = "store_keys"
    spec: AttentionSpec

    @property
    def groups_per_worker(self) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        spec = self.spec
        context, reader = Context(k, spec), HeadReader(k, spec)
        write = KeyWriter(context, reader, k.binding(spec.element), k.binding(spec.element))
        for item in k.share(context.live.ceil_div(PAGE_ROWS) * spec.keys):
            first = item // spec.keys * PAGE_ROWS
            for row in k.range(first, (first + PAGE_ROWS).min(context.live)):
                write(row, item % spec.keys)
