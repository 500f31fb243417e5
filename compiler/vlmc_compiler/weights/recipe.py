"""Chooses each matrix's format from its role and depth."""

from dataclasses import dataclass, replace
from typing import Literal

from vlmc_compiler.weights.formats import (
    F32,
    INT4,
    INT8,
    INT8_PLAIN,
    INT8_SUM8,
    INT8_SUM32,
    MatrixFormat,
    MatrixLayout,
)
from vlmc_graphs.weights import Matrix

Quant = Literal["q8", "q4", "f32"]


@dataclass(frozen=True)
class QuantRecipe:
    quant: Quant
    layers: int = 0  # of the decoder
    is_tower: bool = False
    # A matrix with fewer weights takes next to no time, and a model that narrow magnifies rounding.
    small_matrix: int = 1 << 17

    @property
    def is_quantized(self) -> bool:
        return self.quant != "f32"

    def for_tower(self) -> "QuantRecipe":
        return replace(self, is_tower=True)

    def layout(self, matrix: Matrix) -> MatrixLayout:
        return MatrixLayout(matrix.outputs, matrix.inputs, self.format(matrix), matrix.gated)

    def format(self, matrix: Matrix) -> MatrixFormat:
        # A rounding error in a router's score picks another expert.
        if self.quant == "f32" or matrix.role == "router":
            return F32
        # A tower is bound by arithmetic and not by memory, so 4 bits would gain it nothing.
        keeps_eight_bits = self.is_tower or matrix.role in ("head", "projection")
        if self.quant == "q4" and not keeps_eight_bits and not self._is_sensitive(matrix):
            return INT4
        if matrix.outputs * matrix.inputs < self.small_matrix:
            return INT8_PLAIN
        # These take little of a prompt's arithmetic, so they keep 16-bit activations.
        if matrix.role in ("head", "projection", "embedding"):
            return INT8
        if self.is_tower:
            return INT8_SUM32
        # The last MLP runs only on the rows that ask for logits, and its errors go straight there.
        is_last_mlp = matrix.role in ("mlp_up", "mlp_down") and matrix.depth == self.layers - 1
        return INT8 if is_last_mlp else INT8_SUM8

    def _is_sensitive(self, matrix: Matrix) -> bool:
        if matrix.role == "mlp_down" and matrix.depth is not None:
            # The first and last tenth of the layers write and erase the residual stream's
            # largest values.
            layers_from_an_end = min(matrix.depth, self.layers - 1 - matrix.depth)
            return layers_from_an_end < self.layers // 10
        return matrix.role == "mixer_in"
