"""The tower's attention in 16-bit integers, where their dot product is faster than floats'.

A page of one head has one scale for its keys and one for its values. Each word holds two
channels of a key, or one channel of two values, and the scale follows the last word.
"""

from dataclasses import dataclass
from functools import reduce
from math import isqrt

from vlmc_compiler.codegen.emitter import Buffer, Emitter
from vlmc_compiler.codegen.values import FLOATS, LANES, WORDS, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.attention import NO_SCORE_YET, Attend, Page, QueryBlock
from vlmc_compiler.cpu.kernels.heads import AttentionSpec, Context, HeadReader, StoreKeys
from vlmc_compiler.cpu.kernels.numerics import exp2, round_to_int
from vlmc_compiler.cpu.kernels.tiles import accumulate, column_runs
from vlmc_compiler.weights.formats import ceil_div
from vlmc_graphs.batch import PAGE_ROWS

# The largest softmax weight and the largest value: a page of their products sums to under 2^31.
_WEIGHT_LIMIT, _VALUE_LIMIT = 8192, 4095


def _key_limit(spec: AttentionSpec) -> int:
    """For keys and queries alike, so that a score stays below 2^31."""
    return min(isqrt((2**31 - 1) // spec.head_dim), 2**15 - 1)


def _scale_at(spec: AttentionSpec) -> int:
    return ceil_div(spec.head_dim, 2) * PAGE_ROWS


def _step(k: Emitter, x: Buffer, length: int, limit: int) -> Value:
    """The size of one level, if the largest of whole vectors is to be `limit` levels."""
    largest = k.variable(k.constant(1e-30, FLOATS))
    for at in k.range(0, length, LANES, [largest]):
        largest.set(largest.value.max(x.load(at).math("absf")))
    return largest.value.reduce(Value.max) * (1 / limit)


def _pairs(x: Value, scale: Value) -> Value:
    return round_to_int(x, scale).to("i16").bits_as("i32")


def _clear(k: Emitter, x: Buffer, length: int) -> None:
    for at in k.range(0, length, LANES):
        x.store(at, k.constant(0, FLOATS))


@dataclass(frozen=True)
class StoreInt16Keys(StoreKeys):
    def emit(self, k: Emitter) -> None:
        spec = self.spec
        context, reader = Context(k, spec), HeadReader(k, spec, "k_norm")
        keys, values = k.output("keys", "i32"), k.output("values", "i32")
        stride = spec.padded_dim
        lines, words = k.scratch(PAGE_ROWS * stride), k.scratch(stride // 2, "i32")
        for item in k.share(context.live.ceil_div(PAGE_ROWS) * spec.kv_heads):
            page, head = item // spec.kv_heads, item % spec.kv_heads
            first = page * PAGE_ROWS
            filled = (context.live - first).min(PAGE_ROWS)
            start = context.page_start(first, page, head)
            _clear(k, lines, PAGE_ROWS * stride)

            for line in k.range(0, filled):
                reader.read_into(lines + line * stride, first + line, spec.q_heads + head)
            step = _step(k, lines, PAGE_ROWS * stride, _key_limit(spec))
            keys[start + _scale_at(spec)], inverse = step.bits_as("i32"), 1.0 / step
            for line in k.range(0, PAGE_ROWS):
                for at in range(0, stride, LANES):
                    words.store(at // 2, _pairs(lines.load(line * stride + at), inverse))
                for pair in k.range(0, ceil_div(spec.head_dim, 2)):
                    keys[start + pair * PAGE_ROWS + line] = words[pair]

            for line in k.range(0, filled):
                value = reader.raw(first + line, spec.q_heads + spec.kv_heads + head)
                for channel, count in k.chunks(spec.head_dim):
                    lines.store(line * stride + channel, value.load(channel, count))
            step = _step(k, lines, PAGE_ROWS * stride, _VALUE_LIMIT)
            values[start + _scale_at(spec)], inverse = step.bits_as("i32"), 1.0 / step
            for pair in k.range(0, PAGE_ROWS // 2):
                for channel, count in k.chunks(spec.head_dim):
                    even, odd = (
                        round_to_int(lines.load((2 * pair + line) * stride + channel), inverse)
                        for line in (0, 1)
                    )
                    both = (even & 0xFFFF) | (odd << 16)
                    values.store(start + pair * spec.head_dim + channel, both, count)


@dataclass(frozen=True)
class AttendInt16(Attend):
    def query_block(self, k: Emitter, rows: int) -> QueryBlock:
        return _Int16Block(k, self.isa, self.spec, rows)


class _Int16Block(QueryBlock):
    """Weights are rounded against their page's own maximum, so faint pages keep their precision."""

    def __init__(self, k: Emitter, isa: Isa, spec: AttentionSpec, rows: int) -> None:
        super().__init__(k, isa, spec, rows)
        count = self.capacity
        self.query_pairs = k.scratch(count * self.stride // 2, "i32")
        self.weight_pairs = k.scratch(count * PAGE_ROWS // 2, "i32")
        self.query_step, self.page_max, self.gain = (k.scratch(count) for _ in range(3))
        self.page_sum = k.scratch(count * LANES)

    def begin(
        self, context: Context, reader: HeadReader, start: Value, stop: Value, head: Value
    ) -> None:
        k, stride = self.k, self.stride
        # Whole vectors of these are read, beyond what is written.
        _clear(k, self.queries, self.capacity * stride)
        for scalars in (self.row_max, self.page_max):
            _clear(k, scalars, self.capacity)
        super().begin(context, reader, start, stop, head)
        for query in k.range(0, (stop - start) * self.group):
            floats = self.queries + query * stride
            step = self.query_step[query] = _step(k, floats, stride, _key_limit(self.spec))
            for at in range(0, stride, LANES):
                pairs = _pairs(floats.load(at), 1.0 / step)
                self.query_pairs.store(query * (stride // 2) + at // 2, pairs)

    def compute_scores(self, first: Value, size: int, page: Page) -> None:
        k, words = self.k, self.stride // 2
        queries, scores = self.query_pairs + first * words, self.scores + first * PAGE_ROWS
        key_step = page.keys[_scale_at(self.spec)].bits_as("f32")

        def compute_scores(run: list[tuple[Index, int]]) -> None:
            sums = accumulate(
                k,
                [[k.constant(0, WORDS)] * len(run)] * size,
                ceil_div(self.spec.head_dim, 2),
                lambda query, pair: queries[query * words + pair],
                lambda pair: [page.keys.load(pair * PAGE_ROWS + at) for at, _ in run],
                self.isa.dot_pairs,
            )
            for query, vectors in enumerate(sums):
                step = self.query_step[first + query] * key_step
                for (at, _), vector in zip(run, vectors, strict=True):
                    scores.store(query * PAGE_ROWS + at, vector.to("f32") * step)

        for run in column_runs(k, self.isa, size, PAGE_ROWS):
            compute_scores(run)

    def softmax(self, count: Value, base: Value) -> None:
        k = self.k
        for query in k.range(0, count):
            vectors = self.visible_scores(query, base)
            self.page_max[query] = reduce(Value.max, vectors).reduce(Value.max).max(NO_SCORE_YET)
        for query in k.range(0, count):
            scores, row_max = self.scores + query * PAGE_ROWS, self.page_max[query]
            places = range(0, PAGE_ROWS, LANES)
            weights = [exp2(scores.load(at) - row_max, degree=3) for at in places]
            for at, weight in zip(places, weights, strict=True):
                pairs = _pairs(weight, weight.like(_WEIGHT_LIMIT))
                self.weight_pairs.store(query * (PAGE_ROWS // 2) + at // 2, pairs)
            self.page_sum.store(query * LANES, reduce(Value.__add__, weights))
        for first in k.range(0, count, LANES):
            old, own = self.row_max.load(first), self.page_max.load(first)
            row_max = old.max(own)
            self.row_max.store(first, row_max)
            self.rescale.store(first, exp2(old - row_max))
            self.gain.store(first, exp2(own - row_max))
        for query in k.range(0, count):
            added = self.page_sum.load(query * LANES) * self.gain[query]
            row_sum = self.row_sum.load(query * LANES).fma(self.rescale[query], added)
            self.row_sum.store(query * LANES, row_sum)

    def add_values(self, first: Value, size: int, page: Page) -> None:
        k, spec, words = self.k, self.spec, PAGE_ROWS // 2
        output, weights = self.output + first * self.stride, self.weight_pairs + first * words
        step = page.values[_scale_at(spec)].bits_as("f32") * (1 / _WEIGHT_LIMIT)

        def add_values(run: list[tuple[Index, int]]) -> None:
            sums = accumulate(
                k,
                [[k.constant(0, WORDS)] * len(run)] * size,
                page.filled.ceil_div(2),
                lambda query, pair: weights[query * words + pair],
                lambda pair: [page.values.load(pair * spec.head_dim + at, n) for at, n in run],
                self.isa.dot_pairs,
            )
            for query, vectors in enumerate(sums):
                rescale, gain = self.rescale[first + query], self.gain[first + query] * step
                for (at, _), vector in zip(run, vectors, strict=True):
                    place = query * self.stride + at
                    output.store(place, vector.to("f32").fma(gain, output.load(place) * rescale))

        for run in column_runs(k, self.isa, size, spec.head_dim):
            add_values(run)
