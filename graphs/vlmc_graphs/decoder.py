"""The language model: one function, entered with tokens or with embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import Rows, State
from vlmc_graphs.layers import Mixer
from vlmc_graphs.rope import Rope
from vlmc_graphs.weights import Linear, Matrix, Norm


class Wanted(NamedTuple):
    """The rows that ask for logits."""

    wanted_live: Array  # [1]
    wanted_rows: Array

    def pick(self, x: Array) -> Array:
        return x.at[self.wanted_rows].get(mode="clip")


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Decoder:
    table: Matrix
    layers: Sequence[Layer]
    norm: Norm
    head: Linear
    rope: Rope
    context: int

    @property
    def width(self) -> int:
        return self.table.inputs

    def embed(self, tokens: Array, live: Array) -> Array:
        return ops.embed(tokens, live, self.table)

    def from_tokens(
        self, tokens: Array, rows: Rows, wanted: Wanted, states: Sequence[State]
    ) -> tuple[Array, list[State]]:
        return self.from_embeddings(self.embed(tokens, rows.live), rows, wanted, states)

    def from_embeddings(
        self, embeddings: Array, rows: Rows, wanted: Wanted, states: Sequence[State]
    ) -> tuple[Array, list[State]]:
        """Rows wider than the model carry DeepStack features: one more slice after each layer."""
        starts = range(0, embeddings.shape[1], self.width)
        x, *deepstack = (embeddings[:, start : start + self.width] for start in starts)
        rotation = self.rope(rows.position)
        new_states, live = [], rows.live
        for depth, (layer, state) in enumerate(zip(self.layers, states, strict=True)):
            x, state = layer.mixer(x, rows, rotation, state)
            new_states.append(state)
            if depth == len(self.layers) - 1:
                # Nothing looks across rows after this, so only those that ask for logits go on.
                x, *deepstack = (wanted.pick(part) for part in (x, *deepstack))
                live = wanted.wanted_live
            x = layer.feed_forward(x, live)
            if depth < len(deepstack):
                x = x + deepstack[depth]
        return ops.linear(x, live, self.head, norm=self.norm), new_states
