"""The data that describes a step, and the static shapes of the layers that read it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jax import Array

from vlmc_graphs.weights import Norm, Weight

PAGE_ROWS = 64

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
State = tuple[Array, Array]  # a layer's two pools


class Rows(NamedTuple):
    """A flat batch. Rows from `live` on are padding: they may hold anything and change nothing.

    The rows of one sequence are adjacent, with consecutive cache indices. Sequences are numbered
    from 0 in the order of their rows.
    """

    live: Array  # [1]
    sequence: Array  # [rows]: a line of `pages` and of `slots`
    cache_index: Array  # [rows]: linear; it alone decides what a row may attend to
    position: Array  # [rows, 3]: rotary (t, h, w)
    pages: Array  # [sequences, pages]: where each sequence keeps its keys and values
    slots: Array  # [sequences]: where each sequence keeps its recurrent state


class Rotation(NamedTuple):
    """Turns the first 2 * pairs channels of a head; channel i pairs with i + pairs."""

    cos: Array  # [rows, pairs]
    sin: Array


@dataclass(frozen=True)
class Heads:
    """Attention over rows laid out as [queries | keys | values | output gates]."""

    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    gated: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class DeltaHeads:
    """Gated DeltaNet over rows laid out as [queries | keys | values | gates | beta | decay]."""

    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    convolution: Weight  # [kernel size, channels]
    decay_rate: Weight  # [v_heads]
    decay_bias: Weight  # [v_heads]
    norm: Norm

    @property
    def channels(self) -> int:
        return self.convolution.shape[1]
