"""Gated DeltaNet: a short causal convolution, then the delta rule. Both visit live rows only."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmc_compiler.codegen.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.codegen.values import FLOATS, LANES, Index, Value
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.numerics import LOG2_E, activate, exp2, sigmoid, softplus
from vlmc_compiler.cpu.kernels.rows import NormSpec, RowNorm, sum_of_squares, total
from vlmc_compiler.cpu.kernels.tiles import accumulate, column_runs
from vlmc_compiler.weights.formats import ceil_div

_CHANNEL_BLOCK = 256
_ROW_BLOCK = 64


@dataclass(frozen=True)
class DeltaSpec:
    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    kernel_size: int

    @property
    def channels(self) -> int:
        return 2 * self.k_heads * self.k_dim + self.v_heads * self.v_dim

    @property
    def row_width(self) -> int:
        return self.channels + self.v_heads * (self.v_dim + 2)


class _Slots:
    """Declares the bindings that place each row, and walks the live rows in order."""

    def __init__(self, k: Emitter) -> None:
        self.k = k
        self.live, self.sequence, self.index, self.slots = (
            k.input(name, "i32") for name in ("live", "sequence", "cache_index", "slots")
        )

    def rows(self) -> Iterator[tuple[Value, Value, Value]]:
        """(row, its state slot, whether it starts its sequence)."""
        for row in self.k.range(0, self.live.index(0)):
            yield row, *self._place(row)

    def runs(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """(start, stop, slot, whether they start it) for blocks of one sequence's rows."""
        k, live = self.k, self.live.index(0)
        for first in k.range(0, live, _ROW_BLOCK):
            for start, stop in k.runs(self.sequence.index, first, (first + _ROW_BLOCK).min(live)):
                yield start, stop, *self._place(start)

    def _place(self, row: Value) -> tuple[Value, Value]:
        return self.slots.index(self.sequence.index(row)), self.index[row].equals(0)


@dataclass(frozen=True)
class Convolve(Kernel):
    """y is [rows, channels]. A slot of `recent` holds its sequence's last inputs."""

    name = "convolve"
    spec: DeltaSpec

    @property
    def groups_per_worker(self) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        channels, kernel_size = self.spec.channels, self.spec.kernel_size
        slots = _Slots(k)
        x, weights = k.input("x"), k.input("weights")
        state, out = k.inout("recent"), k.output("y")

        def convolve(first: Index, width: int) -> None:
            for row, slot, fresh in slots.rows():
                recent = state + (slot * (kernel_size - 1) * channels + first)
                for at, count in k.chunks(width):
                    window = [
                        fresh.select(0, recent.load(lag * channels + at, count))
                        for lag in range(kernel_size - 1)
                    ]
                    window.append(x.load(row * self.spec.row_width + first + at, count))
                    y = k.constant(0, FLOATS)
                    for lag, value in enumerate(window):
                        y = value.fma(weights.load(lag * channels + first + at, count), y)
                    for lag, value in enumerate(window[1:]):
                        recent.store(lag * channels + at, value, count)
                    out.store(row * channels + first + at, activate(y, "silu"), count)

        whole, left = divmod(channels, _CHANNEL_BLOCK)
        for block in k.share(ceil_div(channels, _CHANNEL_BLOCK)):
            with k.when(block < whole):
                convolve(block * _CHANNEL_BLOCK, _CHANNEL_BLOCK)
            with k.when(block.equals(whole)):
                convolve(whole * _CHANNEL_BLOCK, left)


@dataclass(frozen=True)
class DeltaRule(Kernel):
    """y is [rows, v_heads * v_dim]. The gates come from x, and q, k and v from `convolved`."""

    name = "delta_rule"
    isa: Isa
    spec: DeltaSpec
    norm: NormSpec

    def emit(self, k: Emitter) -> None:
        spec, size = self.spec, self.spec.v_dim
        slots = _Slots(k)
        x, convolved, decay_rate, decay_bias = map(
            k.input, ("x", "convolved", "decay_rate", "decay_bias")
        )
        norm = RowNorm(k, self.norm, size)
        state, out = k.inout("memory"), k.output("y")
        block = _DeltaBlock(k, spec)
        for head in k.share(spec.v_heads):
            key_head = head // (spec.v_heads // spec.k_heads)
            for start, stop, slot, fresh in slots.runs():
                rows = stop - start
                mixed = convolved + start * spec.channels
                gates = x + (start * spec.row_width + spec.channels)
                for row in k.range(0, rows):
                    scalars = gates + (row * spec.row_width + spec.v_heads * size + head)
                    step = softplus(scalars[spec.v_heads] + decay_bias[head])
                    block.decay[row] = exp2(step * decay_rate[head] * -LOG2_E)
                    block.beta[row] = sigmoid(scalars[0])
                for row in k.range(0, rows):
                    block.read_row(row, mixed + row * spec.channels, key_head, head)
                memory = state + (slot * spec.v_heads + head) * (spec.k_dim * size)
                for run in column_runs(k, self.isa, 2, size):
                    block.advance(memory, fresh, rows, run)
                for row in k.range(0, rows):
                    read = norm.reader(block.values + row * size)
                    gate = gates + (row * spec.row_width + head * size)
                    for at, count in k.chunks(size):
                        y = read(at, count) * activate(gate.load(at, count), "silu")
                        out.store(((start + row) * spec.v_heads + head) * size + at, y, count)


class _DeltaBlock:
    """One head's inputs for a block of rows. Each value is replaced by what its row recalls."""

    def __init__(self, k: Emitter, spec: DeltaSpec) -> None:
        self.k, self.spec = k, spec
        self.query_keys = k.scratch(_ROW_BLOCK * 2 * spec.k_dim)
        self.values = k.scratch(_ROW_BLOCK * spec.v_dim)
        self.decay, self.beta, self.overlap = (k.scratch(_ROW_BLOCK) for _ in range(3))

    def read_row(self, row: Value, mixed: Buffer, key_head: Value, head: Value) -> None:
        k, spec, depth, size = self.k, self.spec, self.spec.k_dim, self.spec.v_dim
        query = self.query_keys + row * (2 * depth)
        key = query + depth
        for part, (unit, factor) in enumerate(((query, depth**-0.5), (key, 1.0))):
            source = mixed + (part * spec.k_heads + key_head) * depth
            scale = factor / (sum_of_squares(k, depth, source.load) + 1e-6).math("sqrt")
            for at, count in k.chunks(depth):
                unit.store(at, source.load(at, count) * scale, count)
        self.overlap[row] = total(k, depth, lambda at, n: query.load(at, n) * key.load(at, n))
        value = mixed + (2 * spec.k_heads * depth + head * size)
        for at, count in k.chunks(size):
            self.values.store(row * size + at, value.load(at, count), count)

    def advance(
        self, memory: Buffer, fresh: Value, rows: Value, run: list[tuple[Index, int]]
    ) -> None:
        """Takes some columns of the memory through every row, in a copy that fits in L1."""
        k, depth, size = self.k, self.spec.k_dim, self.spec.v_dim
        width = len(run) * LANES
        near, places = k.scratch(depth * width), range(0, width, LANES)
        for channel in k.range(0, depth):
            for place, (at, count) in zip(places, run, strict=True):
                stored = memory.load(channel * size + at, count)
                near.store(channel * width + place, fresh.select(0, stored))
        for row in k.range(0, rows):
            self._step(near, width, row, run)
        for channel in k.range(0, depth):
            for place, (at, count) in zip(places, run, strict=True):
                memory.store(channel * size + at, near.load(channel * width + place), count)

    def _step(self, memory: Buffer, width: int, row: Value, run: list[tuple[Index, int]]) -> None:
        """One pass reads the old memory for both query and key; a second one updates it."""
        k, depth, places = self.k, self.spec.k_dim, range(0, width, LANES)
        query_key = self.query_keys + row * (2 * depth)
        value = self.values + row * self.spec.v_dim
        decay, beta, overlap = self.decay[row], self.beta[row], self.overlap[row]
        by_query, by_key = accumulate(
            k,
            [[k.constant(0, FLOATS)] * len(run)] * 2,
            depth,
            lambda part, channel: query_key[part * depth + channel],
            lambda channel: [memory.load(channel * width + place) for place in places],
        )
        deltas = []
        for (at, count), seen, known in zip(run, by_query, by_key, strict=True):
            deltas.append((value.load(at, count) - known * decay) * beta)
            value.store(at, deltas[-1].fma(overlap, seen * decay), count)
        for channel in k.range(0, depth):
            key = query_key[depth + channel]
            for place, delta in zip(places, deltas, strict=True):
                faded = memory.load(channel * width + place) * decay
                memory.store(channel * width + place, delta.fma(key, faded))
