"""Weights as recipes: a shape that is known now, and values that are read only on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]
# What a matrix does. The compiler's recipe chooses its format by this and by its depth.
Role = Literal[
    "embedding",
    "head",  # also a table that is tied to it
    "mixer_in",  # attention's or DeltaNet's input projections
    "mixer_out",
    "mlp_up",
    "mlp_down",
    "expert_up",  # shared experts too
    "expert_down",
    "router",
    "projection",  # of patches, or of features into the decoder
]


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that stays in f32."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Values]

    def map(self, change: Callable[[Values], Values], *shape: int) -> Self:
        """The result of `change` on the f32 values, of the given shape or else the same one."""
        return replace(
            self, shape=shape or self.shape, load=lambda: change(self.load().astype(np.float32))
        )


@dataclass(frozen=True, eq=False)
class Matrix(Weight):
    """[outputs, inputs] or [experts, outputs, inputs], which the compiler may quantise."""

    gated: bool = False  # the first half of the outputs gates the second half
    role: Role = "projection"
    depth: int | None = None  # the decoder layer that it belongs to

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def outputs(self) -> int:
        return self.shape[-2] // (2 if self.gated else 1)


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Weight | None = None

    def with_role(self, role: Role) -> "Linear":
        return replace(self, matrix=replace(self.matrix, role=role))


@dataclass(frozen=True)
class Norm:
    kind: Literal["rms", "layer"]
    eps: float
    scale: Weight
    bias: Weight | None = None


def fuse(parts: Sequence[Linear], role: Role, gated: bool = False) -> Linear:
    """One layer that computes the outputs of several, side by side."""

    def joined(weights: Sequence[Weight]) -> tuple[str, tuple[int, ...], Callable[[], Values]]:
        first = weights[0]
        shape = (sum(weight.shape[0] for weight in weights), *first.shape[1:])
        return f"{first.name}+", shape, lambda: join([weight.load() for weight in weights])

    biases = [part.bias for part in parts if part.bias]
    assert len(biases) in (0, len(parts))
    matrices = [part.matrix for part in parts]
    matrix = Matrix(*joined(matrices), gated=gated, role=role, depth=matrices[0].depth)
    return Linear(matrix, Weight(*joined(biases)) if biases else None)


def join(parts: Sequence[Values], axis: int = 0) -> Values:
    """Concatenate, in f32 if the checkpoint mixes its types."""
    mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate([part.astype(np.float32) for part in parts] if mixed else parts, axis)
