"""Gated DeltaNet: a short causal convolution, then the delta rule. Both visit live rows only."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmc_compiler.kernels.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.layouts import ceil_div
from vlmc_compiler.kernels.numerics import LOG2_E, activate, exp2, sigmoid, softplus
from vlmc_compiler.kernels.rows import NormSpec, RowNorm, sum_of_squares, total
from vlmc_compiler.kernels.tiles import accumulate, column_runs
from vlmc_compiler.kernels.values import FLOATS, Index, Value

_CHANNEL_BLOCK = 256


@dataclass(frozen=True)
class DeltaSpec:
    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def row_width(self) -> int:
        return self.channels + self.values * (self.value_size + 2)


class _Slots:
    """Declares (live, sequence, index, slots) and walks the live rows in order."""

    def __init__(self, k: Emitter) -> None:
        self.k = k
        self.live, self.sequence, self.index, self.slots = (k.binding("i32") for _ in range(4))

    def rows(self) -> Iterator[tuple[Value, Value, Value]]:
        """(row, its state slot, whether it starts its sequence)."""
        for row in self.k.range(0, self.live.index(0)):
            yield row, self.slots.index(self.sequence.index(row)), self.index[row].equals(0)


@dataclass(frozen=True)
class Convolve(Kernel):
    """(slots..., x, weights, recent inputs) -> [rows, channels]."""

    name = "convolve"
    spec: DeltaSpec

    @property
    def groups_per_worker(self) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        channels, taps = self.spec.channels, self.spec.taps
        slots = _Slots(k)
        x, weights, state, out = (k.binding() for _ in range(4))

        def convolve(first: Index, width: int) -> None:
            for row, slot, fresh in slots.rows():
                recent = state + (slot * (taps - 1) * channels + first)
                for at, count in k.chunks(width):
                    window = [
                        fresh.select(0, recent.load(tap * channels + at, count))
                        for tap in range(taps - 1)
                    ]
                    window.append(x.load(row * self.spec.row_width + first + at, count))
                    y = k.constant(0, FLOATS)
                    for tap, value in enumerate(window):
                        y = value.fma(weights.load(tap * channels + first + at, count), y)
                    for tap, value in enumerate(window[1:]):
                        recent.store(tap * channels + at, value, count)
                    out.store(row * channels + first + at, activate(y, "silu"), count)

        whole, left = divmod(channels, _CHANNEL_BLOCK)
        for block in k.share(ceil_div(channels, _CHANNEL_BLOCK)):
            with k.when(block < whole):
                convolve(block * _CHANNEL_BLOCK, _CHANNEL_BLOCK)
            with k.when(block.equals(whole)):
                convolve(whole * _CHANNEL_BLOCK, left)


@dataclass(frozen=True)
class DeltaRule(Kernel):
    """(slots..., x, convolved, decay rate, decay bias, norm, memory) -> [rows, values * size]."""

    name = "delta_rule"
    isa: Portable
    spec: DeltaSpec
    norm: NormSpec

    def emit(self, k: Emitter) -> None:
        spec, size = self.spec, self.spec.value_size
        slots = _Slots(k)
        x, convolved, decay_rate, decay_bias = (k.binding() for _ in range(4))
        norm = RowNorm(k, self.norm, size)
        state, out = k.binding(), k.binding()
        query_key, recalled = k.scratch(2 * spec.key_size), k.scratch(size)
        for head in k.share(spec.values):
            key_head = head // (spec.values // spec.keys)
            for row, slot, fresh in slots.rows():
                memory = state + (slot * spec.values + head) * (spec.key_size * size)
                with k.when(fresh):
                    for at, count in k.chunks(spec.key_size * size):
                        memory.store(at, k.constant(0, FLOATS), count)
                mixed = convolved + row * spec.channels
                for part, factor in enumerate((spec.key_size**-0.5, 1.0)):
                    source = mixed + (part * spec.keys + key_head) * spec.key_size
                    self._unit(k, source, query_key + part * spec.key_size, factor)
                gates = x + (row * spec.row_width + spec.channels)
                beta, step = (gates[spec.values * (size + part) + head] for part in (0, 1))
                decay = exp2(softplus(step + decay_bias[head]) * decay_rate[head] * -LOG2_E)
                value = mixed + (2 * spec.keys * spec.key_size + head * size)
                self._advance(k, memory, query_key, value, decay, sigmoid(beta), recalled)
                read = norm.reader(recalled)
                for at, count in k.chunks(size):
                    y = read(at, count) * activate(gates.load(head * size + at, count), "silu")
                    out.store((row * spec.values + head) * size + at, y, count)

    def _unit(self, k: Emitter, source: Buffer, out: Buffer, factor: float) -> None:
        length = (sum_of_squares(k, self.spec.key_size, source.load) + 1e-6).math("sqrt")
        scale = factor / length
        for at, count in k.chunks(self.spec.key_size):
            out.store(at, source.load(at, count) * scale, count)

    def _advance(
        self,
        k: Emitter,
        memory: Buffer,
        query_key: Buffer,
        value: Buffer,
        decay: Value,
        beta: Value,
        recalled: Buffer,
    ) -> None:
        """One pass reads the old memory for both query and key; a second one updates it."""
        depth, size = self.spec.key_size, self.spec.value_size
        key = query_key + depth
        overlap = total(k, depth, lambda at, count: query_key.load(at, count) * key.load(at, count))

        def advance(run: list[tuple[Index, int]]) -> None:
            by_query, by_key = accumulate(
                k,
                [[k.constant(0, FLOATS)] * len(run)] * 2,
                depth,
                lambda part, channel: query_key[part * depth + channel],
                lambda channel: [memory.load(channel * size + at, count) for at, count in run],
            )
            deltas = []
            for (at, count), seen, known in zip(run, by_query, by_key, strict=True):
                deltas.append((value.load(at, count) - known * decay) * beta)
                recalled.store(at, deltas[-1].fma(overlap, seen * decay), count)
            for channel in k.range(0, depth):
                for (at, count), delta in zip(run, deltas, strict=True):
                    faded = memory.load(channel * size + at, count) * decay
                    memory.store(channel * size + at, delta.fma(key[channel], faded), count)

        for run in column_runs(k, self.isa, 2, size):
            advance(run)
