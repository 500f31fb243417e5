"""How a row of activations lies in memory between two kernels."""

from dataclasses import dataclass
from typing import Literal

from vlmc_compiler.codegen.values import LANES
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.weights.formats import F32, GROUP, QUADS, MatrixFormat, MatrixLayout, ceil_div

# "bytes" has 8 bits, and so has "narrow", with scales that also keep sums within 16-bit lanes.
# The 16-bit forms come in two halves: "planes" has the high bytes and then the low bytes, and
# "pairs" has bytes 0 and 2 of each quad as 16-bit values and then bytes 1 and 3.
Form = Literal["floats", "bytes", "narrow", "planes", "pairs"]


@dataclass(frozen=True)
class RowLayout:
    """A row of activations: plain f32, or integers scaled in groups.

    An integer row holds each group's quads. After them comes each group's header: its scale, and
    for each span of quads a correction that cancels the offset `weight_zero` of the weights.
    """

    width: int
    form: Form = "floats"
    weights: MatrixFormat = F32  # of the matrix that the row will meet
    weight_zero: int = 0

    @property
    def bits(self) -> int:
        return {"floats": 32, "bytes": 8, "narrow": 8}.get(self.form, 16)

    @property
    def element(self) -> str:
        return "f32" if self.bits == 32 else "i32"

    @property
    def groups(self) -> int:
        return ceil_div(self.width, GROUP)

    @property
    def group_words(self) -> int:
        return GROUP * self.bits // 32

    @property
    def span_quads(self) -> int:
        """The quads that are summed before the sum is widened."""
        if self.form == "narrow" and self.weights.lanes:
            return self.weights.lanes.products // 2
        return QUADS

    @property
    def header_words(self) -> int:
        return 1 + QUADS // self.span_quads

    @property
    def headers_at(self) -> int:
        return self.groups * self.group_words

    @property
    def words(self) -> int:
        if self.bits == 32:
            return self.width
        # An odd number of cache lines keeps the rows of a tile in different cache sets.
        return (ceil_div(self.headers_at + self.groups * self.header_words, LANES) | 1) * LANES


def rows_for(matrix: MatrixLayout, isa: Isa) -> RowLayout:
    """The layout that this instruction set multiplies with the matrix most cheaply."""
    format = matrix.format
    if format.bits == 32:
        return RowLayout(matrix.inputs)
    form: Form
    if isa.byte_dot in ("unsigned", "signed"):
        form = "bytes" if format.lanes else "planes"
    else:
        form = "narrow" if format.lanes and isa.byte_dot == "narrow" else "pairs"
    # A signed dot product reads 8-bit weights with their offset already removed.
    zero = 0 if isa.byte_dot == "signed" and format.bits == 8 else format.zero
    return RowLayout(matrix.inputs, form, format, zero)
