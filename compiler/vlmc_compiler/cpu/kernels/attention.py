"""Attention with a running softmax: one page of scores exists at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from vlmc_compiler.codegen.emitter import Access, Buffer, Emitter, Kernel
from vlmc_compiler.codegen.values import F32, FLOATS, LANES, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.heads import AttentionSpec, Context, HeadReader, KeyWriter
from vlmc_compiler.cpu.kernels.numerics import LOG2_E, exp2, sigmoid
from vlmc_compiler.cpu.kernels.tiles import accumulate, column_runs
from vlmc_compiler.weights.formats import ceil_div
from vlmc_graphs.batch import PAGE_ROWS

_BLOCK_QUERIES = 48  # queries that share one pass over the keys
NO_SCORE_YET = -1e30


@dataclass(frozen=True)
class Attend(Kernel):
    """y is [rows, q_heads * head_dim].

    The short kernel takes a few rows one by one. It also does the work of `StoreKeys`, to save a
    dispatch.
    """

    name = "attention"
    isa: Isa
    spec: AttentionSpec
    short: bool

    def emit(self, k: Emitter) -> None:
        spec = self.spec
        context, reader = Context(k, spec), HeadReader(k, spec, "q_norm")
        key_reader = reader.with_norm("k_norm") if self.short else reader
        access: Access = "inout" if self.short else "input"
        keys, values = (k.bind(name, spec.element, access) for name in ("keys", "values"))
        out = k.output("y")
        rows = 1 if self.short else max(1, _BLOCK_QUERIES * spec.kv_heads // spec.q_heads)
        block = self.query_block(k, rows)
        blocks = context.live.ceil_div(rows)
        # Under a causal mask later blocks cost more, so they are dealt out in turn.
        divide = k.deal if spec.context == "paged" else k.share
        for item in divide(blocks * spec.kv_heads):
            head, first = item // blocks, item % blocks * rows
            for start, stop in k.runs(context.sequence, first, (first + rows).min(context.live)):
                if self.short:
                    # Rows of one sequence each store the earlier ones' keys too: the same bytes.
                    for row in k.range(0, stop):
                        with k.when(context.sequence(row).equals(context.sequence(start))):
                            KeyWriter(context, key_reader, keys, values)(row, head)
                block.begin(context, reader, start, stop, head)
                low, high = context.visible(start)[0], context.visible(stop - 1)[1]
                end = high.ceil_div(PAGE_ROWS)
                for page in k.range(low // PAGE_ROWS, end):
                    at = context.page_start(start, page, head)
                    following = context.page_start(start, (page + 1).min(end - 1), head)
                    base = page * PAGE_ROWS
                    filled = (high - base).min(PAGE_ROWS)
                    block.attend_page(
                        stop - start, Page(keys + at, values + at, keys + following, base, filled)
                    )
                block.finish(reader, out, start, stop, head)

    def query_block(self, k: Emitter, rows: int) -> "QueryBlock":
        return QueryBlock(k, self.isa, self.spec, rows)


class Page(NamedTuple):
    keys: Buffer
    values: Buffer
    next_keys: Buffer
    base: Value  # the cache index of its first line
    filled: Value


class QueryBlock:
    """The running softmax of the queries that some rows put to one key head."""

    def __init__(self, k: Emitter, isa: Isa, spec: AttentionSpec, rows: int) -> None:
        self.k, self.isa, self.spec = k, isa, spec
        self.group = spec.q_heads // spec.kv_heads
        self.is_one_row = rows == 1
        self.capacity = count = ceil_div(rows * self.group, LANES) * LANES
        tallest = min(isa.tile_rows[0], rows * self.group)
        self.tile_rows = sorted({tallest, self.group % tallest or 1, 1}, reverse=True)
        self.stride = spec.padded_dim
        self.queries, self.output = k.scratch(count * self.stride), k.scratch(count * self.stride)
        self.row_max, self.row_sum = k.scratch(count), k.scratch(count * LANES)
        self.visible = k.scratch(2 * count, "i32")
        self.scores, self.rescale = k.scratch(count * PAGE_ROWS), k.scratch(count)

    def begin(
        self, context: Context, reader: HeadReader, start: Value, stop: Value, head: Value
    ) -> None:
        k, spec = self.k, self.spec
        for query, row, query_head in self._members(start, stop, head):
            at = query * self.stride
            reader.read_into(self.queries + at, row, query_head, spec.head_dim**-0.5 * LOG2_E)
            for lane in range(0, self.stride, LANES):
                self.output.store(at + lane, k.constant(0, FLOATS))
            self.row_max[query] = k.constant(NO_SCORE_YET, F32)
            self.row_sum.store(query * LANES, k.constant(0, FLOATS))
            self.visible[2 * query], self.visible[2 * query + 1] = context.visible(row)

    def attend_page(self, rows: Value, page: Page) -> None:
        """Take in one page. It leaves a query that sees none of it exactly as it was."""
        k, count = self.k, rows * self.group
        for first, size in k.ladder(0, count, self.tile_rows):
            self.compute_scores(first, size, page)
        self.softmax(count, page.base.to("i32"))
        for first, size in k.ladder(0, count, self.tile_rows):
            self.add_values(first, size, page)

    def finish(
        self, reader: HeadReader, out: Buffer, start: Value, stop: Value, head: Value
    ) -> None:
        spec = self.spec
        for query, row, query_head in self._members(start, stop, head):
            inverse = 1.0 / self.row_sum.load(query * LANES).sum()
            for at, count in self.k.chunks(spec.head_dim):
                y = self.output.load(query * self.stride + at) * inverse
                if spec.gated:
                    gate = reader.raw(row, spec.q_heads + 2 * spec.kv_heads + query_head)
                    y = y * sigmoid(gate.load(at, count))
                out.store((row * spec.q_heads + query_head) * spec.head_dim + at, y, count)

    def _members(
        self, start: Value, stop: Value, head: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        for query in self.k.range(0, (stop - start) * self.group):
            yield query, start + query // self.group, head * self.group + query % self.group

    def _load(
        self, source: Buffer, upcoming: Buffer, line: Value, run: list[tuple[Index, int]]
    ) -> list[Value]:
        """A run of vectors. A decode step waits for memory, so it asks for what comes next."""
        if self.is_one_row:
            vectors_per_cache_line = 2 if source.element == "f16" else 1
            for at, _ in run[::vectors_per_cache_line]:
                upcoming.prefetch(line + at)
        return [source.load(line + at, count).to("f32") for at, count in run]

    def compute_scores(self, first: Value, size: int, page: Page) -> None:
        queries, scores = self.queries + first * self.stride, self.scores + first * PAGE_ROWS

        def compute_scores(run: list[tuple[Index, int]]) -> None:
            sums = accumulate(
                self.k,
                [[self.k.constant(0, FLOATS)] * len(run)] * size,
                self.spec.head_dim,
                lambda query, channel: queries[query * self.stride + channel],
                lambda channel: self._load(page.keys, page.values, channel * PAGE_ROWS, run),
            )
            for query, vectors in enumerate(sums):
                for (at, _), vector in zip(run, vectors, strict=True):
                    scores.store(query * PAGE_ROWS + at, vector)

        for run in column_runs(self.k, self.isa, size, PAGE_ROWS):
            compute_scores(run)

    def visible_scores(self, query: Value, base: Value) -> list[Value]:
        """Masks them in place too."""
        k, scores = self.k, self.scores + query * PAGE_ROWS
        places = range(0, PAGE_ROWS, LANES)
        low, high = self.visible[2 * query] - base, self.visible[2 * query + 1] - base
        with k.when((low > 0) | (high < PAGE_ROWS)):
            for at in places:
                line = k.lane_numbers() + at
                seen = (line >= low) & (line < high)
                scores.store(at, seen.select(scores.load(at), float("-inf")))
        return [scores.load(at) for at in places]

    def softmax(self, count: Value, base: Value) -> None:
        for query in self.k.range(0, count):
            vectors, old_max = self.visible_scores(query, base), self.row_max[query]
            row_max = reduce(Value.max, vectors).reduce(Value.max).max(old_max)
            rescale = exp2(old_max - row_max)
            weights = [exp2(vector - row_max) for vector in vectors]
            for number, weight in enumerate(weights):
                self.scores.store(query * PAGE_ROWS + number * LANES, weight)
            row_sum = self.row_sum.load(query * LANES).fma(rescale, reduce(Value.__add__, weights))
            self.row_sum.store(query * LANES, row_sum)
            self.row_max[query], self.rescale[query] = row_max, rescale

    def add_values(self, first: Value, size: int, page: Page) -> None:
        output, weights = self.output + first * self.stride, self.scores + first * PAGE_ROWS

        def add_values(run: list[tuple[Index, int]]) -> None:
            rescaled = [
                [
                    output.load(query * self.stride + at) * self.rescale[first + query]
                    for at, _ in run
                ]
                for query in range(size)
            ]
            # Lines beyond `filled` were never written, and 0 times a stale NaN is not 0.
            sums = accumulate(
                self.k,
                rescaled,
                page.filled,
                lambda query, line: weights[query * PAGE_ROWS + line],
                lambda line: self._load(
                    page.values, page.next_keys, line * self.spec.head_dim, run
                ),
            )
            for query, vectors in enumerate(sums):
                for (at, _), vector in zip(run, vectors, strict=True):
                    output.store(query * self.stride + at, vector)

        for run in column_runs(self.k, self.isa, size, self.spec.head_dim):
            add_values(run)
