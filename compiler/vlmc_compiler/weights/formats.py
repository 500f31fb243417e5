"""The formats that a matrix can have, and how each lies in the weights file."""

from dataclasses import dataclass
from math import sqrt

GROUP = 64  # inputs that share a scale
QUADS = GROUP // 4
# Outputs that lie together. A product quantises each tile of its result as one group of the next
# product's inputs, so the two sizes must be equal.
TILE = GROUP
STRIP = 16  # outputs whose levels are read as one vector
SCALE_WORDS = TILE // 2
_INT16_MAX = 32767


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class LaneBound:
    """Keeps a sum of byte products within a 16-bit lane, whatever the two operands hold.

    By Cauchy-Schwarz, a dot product is at most the product of its two vectors' lengths. So each
    operand's scale is chosen to keep the length of the levels that share a lane within a limit.
    """

    products: int  # that a lane sums before it is widened
    weight_length: float  # the limit for the weights' levels; the activations get the rest

    @property
    def activation_length(self) -> float:
        return _INT16_MAX / self.weight_length

    def before_rounding(self, length: float) -> float:
        """Rounding moves each level by up to a half, and f32 arithmetic by a hair more."""
        return length - sqrt(self.products) / 2 - 0.01


@dataclass(frozen=True)
class MatrixFormat:
    name: str
    bits: int
    rotated: bool = False  # each group of inputs is multiplied by `rotation.HADAMARD`
    lanes: LaneBound | None = None  # without one, it takes 16-bit activations

    @property
    def zero(self) -> int:
        """The stored level that stands for 0."""
        return 1 << (self.bits - 1)


F32 = MatrixFormat("f32", 32)
INT8_PLAIN = MatrixFormat("int8", 8)
INT8 = MatrixFormat("int8-rotated", 8, rotated=True)
INT8_SUM8 = MatrixFormat("int8-rotated-sum8", 8, rotated=True, lanes=LaneBound(8, 216))
INT8_SUM32 = MatrixFormat("int8-rotated-sum32", 8, rotated=True, lanes=LaneBound(32, 184))
# No 32 levels of 4 bits are longer than 8 * sqrt(32), so this bound restricts neither operand.
INT4 = MatrixFormat("int4", 4, lanes=LaneBound(32, 45.26))


@dataclass(frozen=True)
class MatrixLayout:
    """[expert][tile of outputs][gate, up], each a panel that is read front to back.

    An f32 panel is [input][TILE]. An 8-bit panel is, for each group of inputs, TILE bf16 scales
    and then [strip][quad][STRIP][4] unsigned bytes. Quad j holds inputs j, j + 16, j + 32 and
    j + 48, so that four vectors of activations pack into quads with no shuffle. A 4-bit panel is
    alike, with the second half of the quads in the high nibbles of the first. Outputs and groups
    are padded with zeros.
    """

    outputs: int
    inputs: int
    format: MatrixFormat
    gated: bool = False

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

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
    def stored_quads(self) -> int:
        return QUADS * self.bits // 8

    @property
    def group_words(self) -> int:
        return SCALE_WORDS + self.stored_quads * TILE

    @property
    def panel_words(self) -> int:
        return self.inputs * TILE if self.bits == 32 else self.groups * self.group_words

    @property
    def words(self) -> int:
        return self.tiles * self.parts * self.panel_words
