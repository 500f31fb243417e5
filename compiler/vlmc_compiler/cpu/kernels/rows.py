"""Normalising and quantising rows, as a kernel and as pieces that other kernels fuse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from vlmc_compiler.codegen.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.codegen.values import FLOATS, LANES, Index, Value, concatenate
from vlmc_compiler.cpu.kernels.numerics import round_to_int
from vlmc_compiler.cpu.row_layout import RowLayout
from vlmc_compiler.weights.formats import GROUP

# Gives `count` elements from `at` on, padded with zeros to a vector.
Reader = Callable[[Index, int], Value]


@dataclass(frozen=True)
class NormSpec:
    centred: bool
    eps: float
    biased: bool


class RowNorm:
    """Declares the bindings of a norm, if there is one, and reads rows through it."""

    def __init__(self, k: Emitter, spec: NormSpec | None, width: int, name: str = "norm") -> None:
        self.k, self.spec, self.width = k, spec, width
        self.scale = k.optional_input(spec is not None, f"{name}_scale")
        self.bias = k.optional_input(spec is not None and spec.biased, f"{name}_bias")

    def reader(self, row: Buffer) -> Reader:
        spec, scale, bias = self.spec, self.scale, self.bias
        if spec is None or scale is None:
            return row.load
        mean = total(self.k, self.width, row.load) / self.width if spec.centred else None

        def centred(at: Index, count: int) -> Value:
            x = row.load(at, count)
            if mean is None:
                return x
            return (
                x - mean if count == LANES else (self.k.lane_numbers() < count).select(x - mean, 0)
            )

        variance = sum_of_squares(self.k, self.width, centred) / self.width
        factor = 1.0 / (variance + spec.eps).math("sqrt")

        def normalized(at: Index, count: int) -> Value:
            x, weight = centred(at, count) * factor, scale.load(at, count)
            return x * weight if bias is None else x.fma(weight, bias.load(at, count))

        return normalized


def total(k: Emitter, width: int, read: Reader) -> Value:
    sums = [k.variable(k.constant(0, FLOATS)) for _ in range(GROUP // LANES)]
    for at, count in k.chunks(width, sums, GROUP):
        for partial, vector in zip(sums, read_group(k, read, at, count), strict=True):
            partial.set(partial.value + vector)
    return reduce(Value.__add__, (partial.value for partial in sums)).sum()


def sum_of_squares(k: Emitter, width: int, read: Reader) -> Value:
    def square(at: Index, count: int) -> Value:
        x = read(at, count)
        return x * x

    return total(k, width, square)


def read_group(k: Emitter, read: Reader, at: Index, count: int) -> list[Value]:
    return [
        read(at + start, min(LANES, count - start)) if start < count else k.constant(0, FLOATS)
        for start in range(0, GROUP, LANES)
    ]


def write_group(
    row: Buffer, layout: RowLayout, at: Index, vectors: Sequence[Value], count: int
) -> None:
    """Store the group that starts at element `at`. Lanes beyond `count` must hold zeros."""
    if layout.bits == 32:
        for start, vector in zip(range(0, count, LANES), vectors, strict=False):
            row.store(at + start, vector, count - start)
        return
    # The scale comes from the group's own largest value, so no input can overflow.
    limit = 127 if layout.form == "bytes" else 127 * 256
    sizes = reduce(Value.max, (vector.math("absf") for vector in vectors))
    largest = sizes.reduce(Value.max).max(1e-30)
    inverse = float(limit) / largest
    integers = [round_to_int(vector, inverse) for vector in vectors]
    if layout.form == "pairs":
        packed = concatenate([vector.to("i16") for vector in integers])
        packed = packed.shuffle([*range(0, GROUP, 2), *range(1, GROUP, 2)])
    else:
        # The low byte counts as signed, so the high one rounds.
        high = [(vector + 128) >> 8 for vector in integers] if layout.form == "planes" else []
        packed = concatenate([vector.to("i8") for vector in (*high, *integers)])
    group = at // GROUP
    row.store(group * layout.group_words, packed.bits_as("i32"))
    row[layout.scales_at + 2 * group] = (largest * (1 / limit)).bits_as("i32")
    row[layout.scales_at + 2 * group + 1] = (
        reduce(Value.__add__, integers).sum() * -layout.weight_zero
    )


def write_row(k: Emitter, row: Buffer, layout: RowLayout, read: Reader) -> None:
    for at, count in k.chunks(layout.width, size=GROUP):
        write_group(row, layout, at, read_group(k, read, at, count), count)


@dataclass(frozen=True)
class PrepareRows(Kernel):
    """Normalises and quantises rows. With `gathers`, row i comes from row sources[i]."""

    name = "rows"
    layout: RowLayout
    norm: NormSpec | None = None
    gathers: bool = False

    def emit(self, k: Emitter) -> None:
        live, x = k.input("live", "i32"), k.input("x")
        sources = k.optional_input(self.gathers, "sources", "i32")
        norm = RowNorm(k, self.norm, self.layout.width)
        out = k.output("y", self.layout.element)
        for row in k.share(live.index(0)):
            source = x + (sources.index(row) if sources else row) * self.layout.width
            write_row(k, out + row * self.layout.words, self.layout, norm.reader(source))
