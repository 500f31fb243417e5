"""How a matrix lies in the weights file."""

from dataclasses import dataclass

GROUP = 64  # inputs that share a scale
# Outputs that lie together. A product quantises each tile of its result as one group of the next
# product's inputs, so the two sizes must be equal.
TILE = GROUP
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
    def format(self) -> str:
        """Its name in the manifest."""
        return "f32" if self.bits == 32 else f"int{self.bits}"

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

    @property
    def zero(self) -> int:
        """The stored level that stands for 0."""
        return 1 << (self.bits - 1)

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
