"""How matrices and quantised rows lie in memory. One weight layout serves every target."""

from dataclasses import dataclass
from typing import Literal

from vlmc_compiler.kernels.values import LANES

GROUP = 64  # inputs that share a scale
TILE = 64  # outputs that lie together
TILE_VECTORS = TILE // LANES
SCALE_WORDS = TILE // 2


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class MatrixLayout:
    """[expert][tile of outputs][gate, up], each a panel that is read front to back.

    An f32 panel is [input][TILE]. An 8-bit panel is, for each group of inputs, TILE bf16 scales
    and then [GROUP / 4][TILE][4] unsigned bytes. A 4-bit panel is alike, with the second half of
    each group in the high nibbles of the first. Outputs and groups are padded with zeros.
    """

    outputs: int
    inputs: int
    bits: int
    gated: bool = False

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

    @property
    def zero(self) -> int:
        """The stored level that stands for 0."""
        return 1 << self.bits - 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.outputs, TILE)

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, GROUP)

    @property
    def element(self) -> str:
        return "f32" if self.bits == 32 else "i32"

    @property
    def group_words(self) -> int:
        return SCALE_WORDS + GROUP * TILE * self.bits // 32

    @property
    def panel_words(self) -> int:
        return self.inputs * TILE if self.bits == 32 else self.groups * self.group_words

    @property
    def words(self) -> int:
        return self.tiles * self.parts * self.panel_words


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
