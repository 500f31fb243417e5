"""Chooses each matrix's format from its role and depth."""

from dataclasses import dataclass, replace
from typing import Literal

from vlmc_compiler.weights.formats import MatrixLayout
from vlmc_graphs.weights import Matrix

Quant = Literal["q8", "q4", "f32"]


@dataclass(frozen=True)
class QuantRecipe:
    quant: Quant
    layers: int = 0  # of the decoder

    @property
    def is_quantized(self) -> bool:
        return self.quant != "f32"

    def for_tower(self) -> "QuantRecipe":
        """A tower is bound by arithmetic and not by memory, so 4 bits would gain it nothing."""
        return replace(self, quant="q8") if self.quant == "q4" else self

    def layout(self, matrix: Matrix) -> MatrixLayout:
        return MatrixLayout(matrix.outputs, matrix.inputs, self._bits(matrix), matrix.gated)

    def _bits(self, matrix: Matrix) -> int:
        # A rounding error in a router's score picks another expert.
        if self.quant == "f32" or matrix.role == "router":
            return 32
        if self.quant == "q8" or self._is_sensitive(matrix):
            return 8
        return 4

    def _is_sensitive(self, matrix: Matrix) -> bool:
        if matrix.role == "mlp_down" and matrix.depth is not None:
            # The first and last tenth of the layers write and erase the residual stream's
            # largest values.
            layers_from_an_end = min(matrix.depth, self.layers - 1 - matrix.depth)
            return layers_from_an_end < self.layers // 10
        return matrix.role in ("head", "mixer_in")
