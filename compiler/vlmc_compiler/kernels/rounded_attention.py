"""The tower's attention in 16-bit integers, where their dot product is faster than floats'.

A page of one head has one scale for its keys and one for its values. Each word holds two
channels of a key, or one channel of two values, and the scale follows the last word.
"""

from dataclasses import dataclass
from functools import reduce
from math import isqrt

from vlmc_compiler.kernels.attention import NO_SCORE_YET, Attend, Page, QueryBlock
from vlmc_compiler.kernels.emitter import Buffer, Emitter
from vlmc_compiler.kernels.heads import AttentionSpec, Context, HeadReader, StoreKeys
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.layouts import ceil_div
from vlmc_compiler.kernels.numerics import exp2, round_to_int
from vlmc_compiler.kernels.tiles import accumulate, column_runs
from vlmc_compiler.kernels.values import FLOATS, LANES, WORDS, Index, Value
from vlmc_graphs.batch import PAGE_ROWS

# A page's sum of their products stays below 2^31.
_WEIGHT_LIMIT, _VALUE_LIMIT = 8192, 4095


def _key_limit(spec: AttentionSpec) -> int:
    """For keys and queries alike, so that a score stays below 2^31."""
    return min(isqrt((2**31 - 1) // spec.size), 2**15 - 1)


def _scale_at(spec: AttentionSpec) -> int:
    return ceil_div(spec.size, 2) * PAGE_ROWS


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
class StoreRoundedKeys(StoreKeys):
    def emit(self, k: Emitter) -> None:
        spec = self.spec
        context, reader = Context(k, spec), HeadReader(k, spec)
        keys, values = k.binding("i32"), k.binding("i32")
        stride = spec.padded_size
        lines, words = k.scratch(PAGE_ROWS * stride), k.scratch(stride // 2, "i32")
        for item in k.share(context.live.ceil_div(PAGE_ROWS) * spec.keys):
            page, head = item // spec.keys, item % spec.keys
            first = page * PAGE_ROWS
            filled = (context.live - first).min(PAGE_ROWS)
            start = context.page_start(first, page, head)
            _clear(k, lines, PAGE_ROWS * stride)

            for line in k.range(0, filled):
                reader.read_into(lines + line * stride, first + line, spec.queries + head)
            step = _step(k, lines, PAGE_ROWS * stride, _key_limit(spec))
            keys[start + _scale_at(spec)], inverse = step.bits_as("i32"), 1.0 / step
            for line in k.range(0, PAGE_ROWS):
                for at in range(0, stride, LANES):
                    words.store(at // 2, _pairs(lines.load(line * stride + at), inverse))
                for pair in k.range(0, ceil_div(spec.size, 2)):
                    keys[start + pair * PAGE_ROWS + line] = words[pair]

            for line in k.range(0, filled):
                value = reader.raw(first + line, spec.queries + spec.keys + head)
                for channel, count in k.chunks(spec.size):
                    lines.store(line * stride + channel, value.load(channel, count))
            step = _step(k, lines, PAGE_ROWS * stride, _VALUE_LIMIT)
            values[start + _scale_at(spec)], inverse = step.bits_as("i32"), 1.0 / step
            for pair in k.range(0, PAGE_ROWS // 2):
                for channel, count in k.chunks(spec.size):
                    even, odd = (
                        round_to_int(lines.load((2 * pair + line) * stride + channel), inverse)
                        for line in (0, 1)
                    )
                    both = even & 0xFFFF | odd << 16
                    values.store(start + pair * spec.size + channel, both, count)


@dataclass(frozen=True)
class AttendRounded(Attend):
    def query_block(self, k: Emitter, rows: int) -> QueryBlock:
        return _RoundedBlock(k, self.isa, self.spec, rows)


class _RoundedBlock(QueryBlock):
    """Weights are rounded against their page's own peak, so faint pages keep their precision."""

    def __init__(self, k: Emitter, isa: Portable, spec: AttentionSpec, rows: int) -> None:
        super().__init__(k, isa, spec, rows)
        count = self.capacity
        self.query_pairs = k.scratch(count * self.stride // 2, "i32")
        self.weight_pairs = k.scratch(count * PAGE_ROWS // 2, "i32")
        self.query_step, self.page_peak, self.gain = (k.scratch(count) for _ in range(3))
        self.page_mass = k.scratch(count * LANES)

    def begin(
        self, context: Context, reader: HeadReader, start: Value, stop: Value, head: Value
    ) -> None:
        k, stride = self.k, self.stride
        # Whole vectors of these are read, beyond what is written.
        _clear(k, self.queries, self.capacity * stride)
        for scalars in (self.peak, self.page_peak):
            _clear(k, scalars, self.capacity)
        super().begin(context, reader, start, stop, head)
        for query in k.range(0, (stop - start) * self.group):
            floats = self.queries + query * stride
            step = self.query_step[query] = _step(k, floats, stride, _key_limit(self.spec))
            for at in range(0, stride, LANES):
                pairs = _pairs(floats.load(at), 1.0 / step)
                self.query_pairs.store(query * (stride // 2) + at // 2, pairs)

    def score(self, first: Value, size: int, page: Page) -> None:
        k, words = self.k, self.stride // 2
        queries, scores = self.query_pairs + first * words, self.scores + first * PAGE_ROWS
        key_step = page.keys[_scale_at(self.spec)].bits_as("f32")

        def score(run: list[tuple[Index, int]]) -> None:
            sums = accumulate(
                k,
                [[k.constant(0, WORDS)] * len(run)] * size,
                ceil_div(self.spec.size, 2),
                lambda query, pair: queries[query * words + pair],
                lambda pair: [page.keys.load(pair * PAGE_ROWS + at) for at, _ in run],
                self.isa.dot_pairs,
            )
            for query, vectors in enumerate(sums):
                step = self.query_step[first + query] * key_step
                for (at, _), vector in zip(run, vectors, strict=True):
                    scores.store(query * PAGE_ROWS + at, vector.to("f32") * step)

        for run in column_runs(k, self.isa, size, PAGE_ROWS):
            score(run)

    def soften(self, count: Value, base: Value) -> None:
        k = self.k
        for query in k.range(0, count):
            vectors = self.visible_scores(query, base)
            self.page_peak[query] = reduce(Value.max, vectors).reduce(Value.max).max(NO_SCORE_YET)
        for query in k.range(0, count):
            scores, peak = self.scores + query * PAGE_ROWS, self.page_peak[query]
            places = range(0, PAGE_ROWS, LANES)
            weights = [exp2(scores.load(at) - peak, degree=3) for at in places]
            for at, weight in zip(places, weights, strict=True):
                pairs = _pairs(weight, weight.like(_WEIGHT_LIMIT))
                self.weight_pairs.store(query * (PAGE_ROWS // 2) + at // 2, pairs)
            self.page_mass.store(query * LANES, reduce(Value.__add__, weights))
        for first in k.range(0, count, LANES):
            old, own = self.peak.load(first), self.page_peak.load(first)
            self.peak.store(first, peak := old.max(own))
            self.fade.store(first, exp2(old - peak))
            self.gain.store(first, exp2(own - peak))
        for query in k.range(0, count):
            added = self.page_mass.load(query * LANES) * self.gain[query]
            mass = self.mass.load(query * LANES).fma(self.fade[query], added)
            self.mass.store(query * LANES, mass)

    def mix(self, first: Value, size: int, page: Page) -> None:
        k, spec, words = self.k, self.spec, PAGE_ROWS // 2
        mixed, weights = self.mixed + first * self.stride, self.weight_pairs + first * words
        step = page.values[_scale_at(spec)].bits_as("f32") * (1 / _WEIGHT_LIMIT)

        def mix(run: list[tuple[Index, int]]) -> None:
            sums = accumulate(
                k,
                [[k.constant(0, WORDS)] * len(run)] * size,
                page.filled.ceil_div(2),
                lambda query, pair: weights[query * words + pair],
                lambda pair: [page.values.load(pair * spec.size + at, n) for at, n in run],
                self.isa.dot_pairs,
            )
            for query, vectors in enumerate(sums):
                fade, gain = self.fade[first + query], self.gain[first + query] * step
                for (at, _), vector in zip(run, vectors, strict=True):
                    place = query * self.stride + at
                    mixed.store(place, vector.to("f32").fma(gain, mixed.load(place) * fade))

        for run in column_runs(k, self.isa, size, spec.size):
            mix(run)
