"""The blocks that decoders and towers are made of. Each adds its result to its input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import PAGE_ROWS, Activation, DeltaHeads, Heads, Rotation, Rows, State
from vlmc_graphs.weights import Linear, Matrix, Norm

Shapes = dict[str, tuple[int, ...]]


class Mixer(ABC):
    """The part of a decoder layer that looks across rows, and therefore keeps state.

    Padding rows must reach neither its state nor a live row's result.
    """

    # Paged state grows by pages and can be cut at any row; recurrent state is one slot.
    storage: ClassVar[Literal["paged", "recurrent"]]

    @abstractmethod
    def state_shapes(self) -> Shapes:
        """The state tensors of one page or one slot."""

    @abstractmethod
    def __call__(
        self, x: Array, rows: Rows, rotation: Rotation, state: State
    ) -> tuple[Array, State]: ...


@dataclass(frozen=True)
class Attention(Mixer):
    storage = "paged"

    norm: Norm
    project: Linear
    heads: Heads
    out: Linear

    def state_shapes(self) -> Shapes:
        count, size = self.heads.kv_heads, self.heads.head_dim
        return {"keys": (count, size, PAGE_ROWS), "values": (count, PAGE_ROWS, size)}

    def __call__(
        self, x: Array, rows: Rows, rotation: Rotation, state: State
    ) -> tuple[Array, State]:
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

    norm: Norm
    project: Linear
    heads: DeltaHeads
    out: Linear

    def state_shapes(self) -> Shapes:
        heads = self.heads
        return {
            "convolution": (heads.convolution.shape[0] - 1, heads.channels),
            "memory": (heads.v_heads, heads.k_dim, heads.v_dim),
        }

    def __call__(
        self, x: Array, rows: Rows, rotation: Rotation, state: State
    ) -> tuple[Array, State]:
        projected = ops.linear(x, rows.live, self.project, norm=self.norm)
        mixed, state = ops.gated_delta(projected, rows, self.heads, state)
        return ops.linear(mixed, rows.live, self.out, residual=x), state


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    up: Linear
    activation: Activation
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
