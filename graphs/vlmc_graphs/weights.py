"""Weights as recipes: a shape that is known now, and values that are read only on demand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from vlmc_graphs.config import ModelError

Values = NDArray[Any]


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
    # How far it may be quantised: to 4 bits, to no fewer than 8, or not at all.
    precision: Literal["any", "fine", "exact"] = "any"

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

    def sensitive(self) -> "Linear":
        return replace(self, matrix=replace(self.matrix, precision="fine"))


@dataclass(frozen=True)
class Norm:
    kind: Literal["rms", "layer"]
    eps: float
    scale: Weight
    bias: Weight | None = None


def fuse(parts: Sequence[Linear], gated: bool = False) -> Linear:
    """One layer that computes the outputs of several, side by side."""

    def joined(weights: Sequence[Weight]) -> tuple[str, tuple[int, ...], Callable[[], Values]]:
        first = weights[0]
        shape = (sum(weight.shape[0] for weight in weights), *first.shape[1:])
        return f"{first.name}+", shape, lambda: join([weight.load() for weight in weights])

    biases = [part.bias for part in parts if part.bias]
    assert len(biases) in (0, len(parts))
    matrix = Matrix(*joined([part.matrix for part in parts]), gated=gated)
    return Linear(matrix, Weight(*joined(biases)) if biases else None)


def join(parts: Sequence[Values], axis: int = 0) -> Values:
    """Concatenate, in f32 if the checkpoint mixes its types."""
    mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate([part.astype(np.float32) for part in parts] if mixed else parts, axis)


@dataclass(frozen=True)
class Tensors:
    """The tensors of a checkpoint below one prefix. It remembers which ones the model takes."""

    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], Values]
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    def under(self, *spellings: str) -> "Tensors":
        """Descend by the first spelling that the checkpoint uses."""
        prefixes = [f"{self.prefix}{spelling}." for spelling in spellings]
        found = (p for p in prefixes if any(name.startswith(p) for name in self.shapes))
        return replace(self, prefix=next(found, prefixes[0]) if prefixes[1:] else prefixes[0])

    def has(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def weight(self, name: str, *shape: int) -> Weight:
        name = self.prefix + name
        if name not in self.shapes:
            raise ModelError(f"the checkpoint has no tensor {name}")
        if self.shapes[name] != shape:
            found = list(self.shapes[name])
            raise ModelError(f"tensor {name} has shape {found}; the config implies {list(shape)}")
        self.taken.add(name)
        return Weight(name, shape, lambda: self.read(name))

    def matrix(self, name: str, *shape: int) -> Matrix:
        weight = self.weight(name, *shape)
        return Matrix(weight.name, shape, weight.load)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        matrix = self.matrix(f"{name}.weight", outputs, inputs)
        return Linear(matrix, self.weight(f"{name}.bias", outputs) if bias else None)

    def rms_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm("rms", eps, self.weight(f"{name}.weight", width))

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        scale, bias = (self.weight(f"{name}.{part}", width) for part in ("weight", "bias"))
        return Norm("layer", eps, scale, bias)

    def ignore(self, *patterns: str) -> None:
        """Mark tensors that are stored but play no part in the result."""
        for pattern in patterns:
            self.taken.update(n for n in self.shapes if fnmatchcase(n, self.prefix + pattern))

    def require_all_taken(self) -> None:
        """A tensor that nothing reads, a bias say, means that we compute another model."""
        if left := sorted(self.shapes.keys() - self.taken):
            more = f" and {len(left) - 1} more" if left[1:] else ""
            raise ModelError(f"the config has no use for the checkpoint's tensor {left[0]}{more}")
