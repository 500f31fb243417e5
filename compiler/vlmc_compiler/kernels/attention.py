"""Attention with a running softmax: one page of scores exists at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from vlmc_compiler.kernels.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.kernels.heads import AttentionSpec, Context, HeadReader
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.layouts import ceil_div
from vlmc_compiler.kernels.numerics import LOG2_E, exp2, sigmoid
from vlmc_compiler.kernels.tiles import accumulate, column_runs
from vlmc_compiler.kernels.values import F32, FLOATS, LANES, Index, Value
from vlmc_graphs.batch import PAGE_ROWS

_BLOCK_QUERIES = 48  # queries that share one pass over the keys
_NO_SCORE_YET = -1e30


@dataclass(frozen=True)
class Attend(Kernel):
    """(context..., x, [cos, sin], [query norm], keys, values) -> [rows, queries * size]."""

    name = "attention"
    isa: Portable
    spec: AttentionSpec
    short: bool  # a few rows, probably of different sequences: share them out one by one

    def emit(self, k: Emitter) -> None:
        spec = self.spec
        context, reader = Context(k, spec), HeadReader(k, spec)
        keys, values, out = k.binding(spec.element), k.binding(spec.element), k.binding()
        rows = 1 if self.short else max(1, _BLOCK_QUERIES * spec.keys // spec.queries)
        block = _QueryBlock(k, self.isa, spec, rows)
        blocks = context.live.ceil_div(rows)
        for item in (k.deal if spec.context == "paged" else k.share)(blocks * spec.keys):
            head, first = item // blocks, item % blocks * rows
            for start, stop in _runs(context, first, (first + rows).min(context.live)):
                block.begin(context, reader, start, stop, head)
                low, high = context.visible(start)[0], context.visible(stop - 1)[1]
                for page in k.range(low // PAGE_ROWS, high.ceil_div(PAGE_ROWS)):
                    at = context.page_start(start, page, head)
                    filled = (high - page * PAGE_ROWS).min(PAGE_ROWS)
                    block.absorb(stop - start, keys + at, values + at, page * PAGE_ROWS, filled)
                block.finish(reader, out, start, stop, head)


def _runs(context: Context, first: Value, end: Value) -> Iterator[tuple[Value, Value]]:
    """The ranges of rows in [first, end) that belong to one sequence."""
    k = context.k
    start = k.variable(first)
    for row in k.range(first, end, carry=[start]):
        continues = context.sequence((row + 1).min(end - 1)).equals(context.sequence(row))
        last = continues.select(row + 1, end).equals(end)
        with k.when(last):
            yield start.value, row + 1
        start.set(last.select(row + 1, start.value))


class _QueryBlock:
    """The running softmax of the queries that some rows put to one key head."""

    def __init__(self, k: Emitter, isa: Portable, spec: AttentionSpec, rows: int) -> None:
        self.k, self.isa, self.spec = k, isa, spec
        self.group = spec.queries // spec.keys
        count = rows * self.group
        self.tile_rows = [size for size in isa.tile_rows if size <= count]
        self.stride = ceil_div(spec.size, LANES) * LANES
        self.queries, self.mixed = k.scratch(count * self.stride), k.scratch(count * self.stride)
        self.peak, self.mass = k.scratch(count), k.scratch(count * LANES)
        self.visible = k.scratch(2 * count, "i32")
        self.scores, self.fade = k.scratch(count * PAGE_ROWS), k.scratch(count)

    def begin(
        self, context: Context, reader: HeadReader, start: Value, stop: Value, head: Value
    ) -> None:
        k, spec = self.k, self.spec
        for query, row, query_head in self._members(start, stop, head):
            at = query * self.stride
            reader.read_into(self.queries + at, row, query_head, spec.size**-0.5 * LOG2_E)
            for lane in range(0, self.stride, LANES):
                self.mixed.store(at + lane, k.constant(0, FLOATS))
            self.peak[query] = k.constant(_NO_SCORE_YET, F32)
            self.mass.store(query * LANES, k.constant(0, FLOATS))
            self.visible[2 * query], self.visible[2 * query + 1] = context.visible(row)

    def absorb(self, rows: Value, keys: Buffer, values: Buffer, base: Value, filled: Value) -> None:
        """Take in one page. It leaves a query that sees none of it exactly as it was."""
        k, count = self.k, rows * self.group
        for first, size in k.ladder(0, count, self.tile_rows):
            self._score(first, size, keys)
        for query in k.range(0, count):
            self._soften(query, base.to("i32"))
        for first, size in k.ladder(0, count, self.tile_rows):
            self._mix(first, size, values, filled)

    def finish(
        self, reader: HeadReader, out: Buffer, start: Value, stop: Value, head: Value
    ) -> None:
        spec = self.spec
        for query, row, query_head in self._members(start, stop, head):
            inverse = 1.0 / self.mass.load(query * LANES).sum()
            for at, count in self.k.chunks(spec.size):
                y = self.mixed.load(query * self.stride + at) * inverse
                if spec.gated:
                    gate = reader.raw(row, spec.queries + 2 * spec.keys + query_head)
                    y = y * sigmoid(gate.load(at, count))
                out.store((row * spec.queries + query_head) * spec.size + at, y, count)

    def _members(
        self, start: Value, stop: Value, head: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        for query in self.k.range(0, (stop - start) * self.group):
            yield query, start + query // self.group, head * self.group + query % self.group

    def _score(self, first: Value, size: int, keys: Buffer) -> None:
        queries, scores = self.queries + first * self.stride, self.scores + first * PAGE_ROWS

        def score(run: list[tuple[Index, int]]) -> None:
            sums = accumulate(
                self.k,
                [[self.k.constant(0, FLOATS)] * len(run)] * size,
                self.spec.size,
                lambda query, channel: queries[query * self.stride + channel],
                lambda channel: [keys.load(channel * PAGE_ROWS + at).to("f32") for at, _ in run],
            )
            for query, vectors in enumerate(sums):
                for (at, _), vector in zip(run, vectors, strict=True):
                    scores.store(query * PAGE_ROWS + at, vector)

        for run in column_runs(self.k, self.isa, size, PAGE_ROWS):
            score(run)

    def _soften(self, query: Value, base: Value) -> None:
        k, scores = self.k, self.scores + query * PAGE_ROWS
        places = range(0, PAGE_ROWS, LANES)
        low, high = self.visible[2 * query] - base, self.visible[2 * query + 1] - base
        with k.when((low > 0) | (high < PAGE_ROWS)):
            for at in places:
                line = k.lane_numbers() + at
                seen = (line >= low) & (line < high)
                scores.store(at, seen.select(scores.load(at), float("-inf")))
        vectors = [scores.load(at) for at in places]
        old_peak = self.peak[query]
        peak = reduce(Value.max, vectors).reduce(Value.max).max(old_peak)
        fade = exp2(old_peak - peak)
        weights = [exp2(vector - peak) for vector in vectors]
        for at, weight in zip(places, weights, strict=True):
            scores.store(at, weight)
        mass = self.mass.load(query * LANES).fma(fade, reduce(Value.__add__, weights))
        self.mass.store(query * LANES, mass)
        self.peak[query], self.fade[query] = peak, fade

    def _mix(self, first: Value, size: int, values: Buffer, filled: Value) -> None:
        mixed, weights = self.mixed + first * self.stride, self.scores + first * PAGE_ROWS

        def mix(run: list[tuple[Index, int]]) -> None:
            faded = [
                [mixed.load(query * self.stride + at) * self.fade[first + query] for at, _ in run]
                for query in range(size)
            ]
            # Lines beyond `filled` were never written, and 0 times a stale NaN is not 0.
            sums = accumulate(
                self.k,
                faded,
                filled,
                lambda query, line: weights[query * PAGE_ROWS + line],
                lambda line: [
                    values.load(line * self.spec.size + at, n).to("f32") for at, n in run
                ],
            )
            for query, vectors in enumerate(sums):
                for (at, _), vector in zip(run, vectors, strict=True):
                    mixed.store(query * self.stride + at, vector)

        for run in column_runs(self.k, self.isa, size, self.spec.size):
            mix(run)
