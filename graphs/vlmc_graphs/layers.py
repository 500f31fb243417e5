"""The blocks that decoders and towers are made of. Each adds its result to its input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import PAGE_ROWS, DeltaHeads, Heads, Rotation, Rows
from vlmc_graphs.weights import Linear, Matrix, Norm

Shapes = dict[str, tuple[int, ...]]


class Mixer(ABC):
    """The part of a decoder layer that looks across rows, and therefore keeps state."""

    # Paged state grows by pages and can be cut at any row; recurrent state is one slot.
    storage: ClassVar[Literal["paged", "recurrent"]]
    # Padding rows are either hidden from live rows by the mask, or never visited.
    padding: ClassVar[Literal["masked", "skipped"]]

    def __init_subclass__(cls) -> None:
        for statement in ("storage", "padding"):
            if statement not in vars(cls):
                raise TypeError(f"layer kind {cls.__name__} must state its {statement}")
        if cls.storage == "recurrent" and cls.padding != "skipped":
            raise TypeError(f"{cls.__name__}: recurrent state absorbs padding unless it is skipped")

    @abstractmethod
    def state_shapes(self) -> Shapes:
        """The state tensors of one page or one slot."""

    @abstractmethod
    def __call__(
        self, x: Array, rows: Rows, rotation: Rotation, state: ops.State
    ) -> tuple[Array, ops.State]: ...


@dataclass(frozen=True)
class Attention(Mixer):
    storage = "paged"
    padding = "masked"

    norm: Norm
    project: Linear
    heads: Heads
    out: Linear

    def state_shapes(self) -> Shapes:
        count, size = self.heads.keys, self.heads.size
        return {"keys": (count, size, PAGE_ROWS), "values": (count, PAGE_ROWS, size)}

    def __call__(
        self, x: Array, rows: Rows, rotation: Rotation, state: ops.State
    ) -> tuple[Array, ops.State]:
        projected = ops.linear(x, rows.live, self.project, norm=self.norm)
        mixed, state = ops.paged_attention(projected, rows, self.heads, rotation, state)
        return ops.linear(mixed, rows.live, self.out, residual=x), state

    def bidirectional(
        self, x: Array, live: Array, rotation: Rotation | None, segments: Array | None
    ) -> Array:
        projected = ops.linear(x, live, self.project, norm=self.norm)
        mixed = ops.segment_attention(projected, live, self.heads, rotation, segments)
        return ops.linear(mixed, live, self.out, residual=x)


@dataclass(frozen=True)
class DeltaNet(Mixer):
    storage = "recurrent"
    padding = "skipped"

    norm: Norm
    project: Linear
    heads: DeltaHeads
    out: Linear

    def state_shapes(self) -> Shapes:
        heads = self.heads
        return {
            "convolution": (heads.convolution.shape[0] - 1, heads.channels),
            "memory": (heads.values, heads.key_size, heads.value_size),
        }

    def __call__(
        self, x: Array, rows: Rows, rotation: Rotation, state: ops.State
    ) -> tuple[Array, ops.State]:
        projected = ops.linear(x, rows.live, self.project, norm=self.norm)
        mixed, state = ops.gated_delta(projected, rows, self.heads, state)
        return ops.linear(mixed, rows.live, self.out, residual=x), state


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    up: Linear
    activation: ops.Activation
    down: Linear

    def __call__(self, x: Array, live: Array) -> Array:
        return ops.mlp(x, live, self.up, self.activation, self.down, norm=self.norm, residual=x)


@dataclass(frozen=True)
class MixtureOfExperts:
    shared: FeedForward
    router: Linear  # a score for each expert, then the shared expert's gate
    chosen: int
    up: Matrix
    down: Matrix

    def __call__(self, x: Array, live: Array) -> Array:
        activation = self.shared.activation
        h = ops.normalize(x, live, self.shared.norm)
        scores = ops.linear(h, live, self.router)
        shared = ops.mlp(h, live, self.shared.up, activation, self.shared.down)
        return ops.experts(
            h, live, scores, self.chosen, self.up, activation, self.down, shared=shared, residual=x
        )
