"""What the kernels ask of an instruction set."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from vlmc_compiler.codegen.values import Value


@dataclass(frozen=True)
class Isa(ABC):
    # How many 16-lane accumulators fit in registers beside the operands.
    accumulators: ClassVar[int]
    # The row counts that kernels have register tiles for, ending in 1.
    tile_rows: ClassVar[tuple[int, ...]]
    # Whether `dot_pairs` does more in a cycle than multiplying and adding floats.
    has_fast_pairs: ClassVar[bool] = False
    has_byte_dot: ClassVar[bool] = False
    # Whether `dot_bytes` reads the weights as signed.
    byte_dot_is_signed: ClassVar[bool] = False

    def tile_vectors(self, rows: int) -> int:
        """The width of the register tile of `rows` rows: 1, 2 or 4 vectors."""
        return next(n for n in (4, 2, 1) if n * rows <= self.accumulators)

    @abstractmethod
    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """Add to each i32 lane the dot product of the two i16 in that lane of `a` and of `b`."""

    def dot_bytes(self, total: Value, weights: Value, signed: Value) -> Value:
        """Add to each i32 lane the dot product of the four bytes in that lane of each operand."""
        raise NotImplementedError(f"{type(self).__name__} has no byte dot product")
