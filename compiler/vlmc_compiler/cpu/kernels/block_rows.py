"""Quantises one group of activations for a matrix in a block format."""

from collections.abc import Sequence

from vlmc_compiler.codegen.emitter import Buffer
from vlmc_compiler.codegen.values import LANES, Index, Value, concatenate
from vlmc_compiler.cpu.kernels.activations import TINY, pack_halves
from vlmc_compiler.cpu.kernels.numerics import round_to_int
from vlmc_compiler.cpu.row_layout import BlockRowLayout
from vlmc_compiler.weights.formats import GROUP

_PAIR_ORDER = [4 * (lane // 4) + (0, 2, 1, 3)[lane % 4] for lane in range(LANES)]


def store_blocks(row: Buffer, layout: BlockRowLayout, at: Index, vectors: Sequence[Value]) -> None:
    """Store the group that starts at element `at`, and its header."""
    group = at // GROUP
    header = row + (layout.headers_at + group * layout.header_words)
    words = []
    for half, (first, second) in enumerate((vectors[:2], vectors[2:])):
        largest = first.math("absf").max(second.math("absf")).butterfly(Value.max).max(TINY)
        factor = layout.top_level / largest
        header[layout.scale_at(half)] = (1.0 / factor.lane(0)).bits_as("i32")
        low, high = (round_to_int(vector, factor) for vector in (first, second))
        words += [_packed(layout, low), _packed(layout, high)]
        sums = [_sums(layout, low), _sums(layout, high)]
        sums.append([a + b for a, b in zip(*sums, strict=True)])
        for (start, size), (total, lanes) in zip(((0, 16), (16, 16), (0, 32)), sums, strict=True):
            place = layout.sums_at(half, start, size)
            header[place] = _negated(layout, lanes)
            header[place + 1] = total.to("f32").bits_as("i32")
    row.store(group * layout.group_words, concatenate(words))


def _packed(layout: BlockRowLayout, levels: Value) -> Value:
    if layout.form == "pairs":
        return levels.shuffle(_PAIR_ORDER).to("i16").bits_as("i32")
    return levels.to("i8").bits_as("i32")


def _sums(layout: BlockRowLayout, levels: Value) -> list[Value]:
    """The levels' sum, and the same as a dot product holds it, where bytes 2 and 3 count apart."""
    if layout.form != "narrow":
        return [levels.sum()] * 2
    places = levels.with_lanes([16 if lane & 2 else 0 for lane in range(LANES)])
    return [levels.sum(), (levels << places).sum()]


def _negated(layout: BlockRowLayout, lanes: Value) -> Value:
    negative = 0 - lanes
    if layout.form != "narrow":
        return negative
    # The low sum is small, so its sign can be taken back out of the high one.
    return pack_halves(negative, (negative + 0x8000) >> 16)
