"""The language model: one function, entered with tokens or with embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import Rows, State
from vlmc_graphs.draft_head import DraftHead
from vlmc_graphs.layers import Mixer, StateSpec
from vlmc_graphs.rope import Rope
from vlmc_graphs.weights import Linear, Matrix, Norm


class Wanted(NamedTuple):
    """The rows that ask for logits."""

    wanted_live: Array  # [1]
    wanted_rows: Array

    def pick(self, x: Array) -> Array:
        return x.at[self.wanted_rows].get(mode="clip")

    def of(self, rows: Rows) -> Rows:
        """As a batch of their own."""
        sequence, index, position, slots = map(
            self.pick, (rows.sequence, rows.cache_index, rows.position, rows.slots)
        )
        return Rows(self.wanted_live, sequence, index, position, rows.pages, slots)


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
    draft_head: DraftHead | None = None

    @property
    def width(self) -> int:
        return self.table.inputs

    def row_width(self, features: int) -> int:
        """Of an embedding row, if the tower has this many outputs."""
        return self.width * features

    def states(self) -> list[StateSpec]:
        own = [layer.mixer.state() for layer in self.layers]
        return own + (self.draft_head.states() if self.draft_head else [])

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
        first, rotation, count = x, self.rope(rows.position), len(self.layers)
        new_states, live = [], rows.live
        for depth, (layer, state) in enumerate(zip(self.layers, states[:count], strict=True)):
            x, state = layer.mixer(x, rows, rotation, state)
            new_states.append(state)
            if depth == count - 1 and not self.draft_head:
                # Nothing looks across rows after this, so only those that ask for logits go on.
                x, *deepstack = (wanted.pick(part) for part in (x, *deepstack))
                live = wanted.wanted_live
            x = layer.feed_forward(x, live)
            if depth < len(deepstack):
                x = x + deepstack[depth]
        if self.draft_head:
            hidden = ops.normalize(x, live, self.norm)
            new_states += self.draft_head.remember(first, hidden, rows, rotation, [*states[count:]])
            x = wanted.pick(x)
        return ops.linear(x, wanted.wanted_live, self.head, norm=self.norm), new_states

    def guess(self, tokens: Array, earlier: Array, rows: Rows, cache: State) -> tuple[Array, State]:
        """The draft head's output for tokens that the decoder has not seen."""
        assert self.draft_head
        embeddings, rotation = self.embed(tokens, rows.live), self.rope(rows.position)
        return self.draft_head.guess(embeddings, earlier, rows, rotation, cache)
