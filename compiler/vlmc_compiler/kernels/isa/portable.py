"""Plain vector operations, which LLVM lowers for any CPU."""

from dataclasses import dataclass
from typing import ClassVar

from vlmc_compiler.kernels.values import LANES, Value


@dataclass(frozen=True)
class Portable:
    # How many 16-lane accumulators fit in registers beside the operands.
    accumulators: ClassVar[int] = 3
    # The row counts that kernels have register tiles for, ending in 1.
    tile_rows: ClassVar[tuple[int, ...]] = (3, 1)
    has_byte_dot: ClassVar[bool] = False

    def tile_vectors(self, rows: int) -> int:
        """The width of the register tile of `rows` rows: 1, 2 or 4 vectors."""
        return next(n for n in (4, 2, 1) if n * rows <= self.accumulators)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """Add to each i32 lane the dot product of the two i16 in that lane of `a` and of `b`."""
        products = a.bits_as("i16").to("i32") * b.bits_as("i16").to("i32")
        even, odd = (products.shuffle(range(first, 2 * LANES, 2)) for first in (0, 1))
        return total + (even + odd)

    def dot_bytes(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Add to each i32 lane the dot product of the four bytes in that lane of each operand."""
        raise NotImplementedError(f"{type(self).__name__} has no byte dot product")
