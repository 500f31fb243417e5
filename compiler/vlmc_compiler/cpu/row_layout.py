"""How a row of activations lies in memory between two kernels."""

from dataclasses import dataclass
from typing import Literal

from vlmc_compiler.codegen.values import LANES
from vlmc_compiler.weights.formats import GROUP, ceil_div


@dataclass(frozen=True)
class RowLayout:
    """A row of activations: plain f32, or integers scaled in groups.

    An integer row holds each group's values, and after them a scale and a correction for each
    group. The correction cancels the offset `weight_zero` of the weights that the row will meet.
    A 16-bit group comes in two halves, in the form that the target multiplies most cheaply:
    "planes" has the high bytes and then the low bytes, "pairs" the even and then the odd inputs.
    """

    width: int
    form: Literal["floats", "bytes", "planes", "pairs"] = "floats"
    weight_zero: int = 0

    @property
    def bits(self) -> int:
        return {"floats": 32, "bytes": 8}.get(self.form, 16)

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
    def scales_at(self) -> int:
        return self.groups * self.group_words

    @property
    def words(self) -> int:
        if self.bits == 32:
            return self.width
        # An odd number of cache lines keeps the rows of a tile in different cache sets.
        return (ceil_div(self.scales_at + 2 * self.groups, LANES) | 1) * LANES
