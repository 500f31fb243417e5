"""Gemma 4's decoder: a second embedding for each layer, and later layers that share caches."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import Activation, Rows, State
from vlmc_graphs.decoder import Decoder, Wanted
from vlmc_graphs.layers import Attention, StateSpec, add_output
from vlmc_graphs.rope import Rope
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight


@dataclass(frozen=True)
class LayerInput:
    """The end of a layer, which gates its own embedding in."""

    gate: Linear
    activation: Activation
    out: Linear
    norm: Norm
    scale: Weight  # of the layer's whole result

    def __call__(self, x: Array, live: Array, embedding: Array) -> Array:
        gated = ops.linear(x, live, self.gate, activation=self.activation) * embedding
        return add_output(x, gated, live, self.out, self.norm) * ops.value(self.scale)


@dataclass(frozen=True, kw_only=True)
class PerLayerDecoder(Decoder):
    """An embedding row has the token's own embedding, and then its embeddings for the layers."""

    layer_table: Matrix
    layer_projection: Linear
    layer_norm: Norm
    layer_inputs: Sequence[LayerInput]
    sources: Sequence[int]  # for each layer, the one whose cache it reads
    window_rope: Rope
    media_tokens: Sequence[int]  # they are looked up as padding
    pad_token: int
    logit_cap: Activation | None

    def row_width(self, features: int) -> int:
        return self.width + self.layer_table.inputs

    def states(self) -> list[StateSpec]:
        return [layer.mixer.state() for layer in self.layers[: self._caching_layers]]

    def embed(self, tokens: Array, live: Array) -> Array:
        return jnp.concatenate(self._look_up(tokens, live), axis=1)

    def from_tokens(
        self, tokens: Array, rows: Rows, wanted: Wanted, states: Sequence[State]
    ) -> tuple[Array, list[State]]:
        return self._run(*self._look_up(tokens, rows.live), rows, wanted, list(states))

    def from_embeddings(
        self, embeddings: Array, rows: Rows, wanted: Wanted, states: Sequence[State]
    ) -> tuple[Array, list[State]]:
        x, looked_up = embeddings[:, : self.width], embeddings[:, self.width :]
        return self._run(x, looked_up, rows, wanted, list(states))

    @property
    def _caching_layers(self) -> int:
        return max(self.sources) + 1

    def _look_up(self, tokens: Array, live: Array) -> tuple[Array, Array]:
        for token in self.media_tokens:
            tokens = jnp.where(tokens == token, self.pad_token, tokens)
        x = ops.embed(tokens, live, self.table) * np.float32(self.width**0.5)
        return x, ops.embed(tokens, live, self.layer_table)

    def _run(
        self, x: Array, looked_up: Array, rows: Rows, wanted: Wanted, states: list[State]
    ) -> tuple[Array, list[State]]:
        embeddings = self._layer_embeddings(x, looked_up, rows.live)
        size = embeddings.shape[1] // len(self.layers)
        rotations = self.rope(rows.position), self.window_rope(rows.position)
        for depth, (layer, source) in enumerate(zip(self.layers, self.sources, strict=True)):
            if depth == self._caching_layers:
                # No later layer stores anything, so only the rows that ask for logits go on.
                x, embeddings, rows = wanted.pick(x), wanted.pick(embeddings), wanted.of(rows)
                rotations = self.rope(rows.position), self.window_rope(rows.position)
            assert isinstance(layer.mixer, Attention)
            rotation = rotations[layer.mixer.heads.window is not None]
            if source == depth:
                x, states[depth] = layer.mixer(x, rows, rotation, states[depth])
            else:
                x = layer.mixer.sharing(x, rows, rotation, states[source])
            own = embeddings[:, depth * size : (depth + 1) * size]
            x = self.layer_inputs[depth](layer.feed_forward(x, rows.live), rows.live, own)
        if self._caching_layers == len(self.layers):
            x = wanted.pick(x)
        live = wanted.wanted_live
        return ops.linear(x, live, self.head, norm=self.norm, activation=self.logit_cap), states

    def _layer_embeddings(self, x: Array, looked_up: Array, live: Array) -> Array:
        [size] = self.layer_norm.scale.shape
        projected = ops.linear(x, live, self.layer_projection).reshape(-1, size)
        projected = ops.normalize(projected, live * len(self.layers), self.layer_norm)
        mixed = projected.reshape(looked_up.shape) + looked_up * np.float32(size**0.5)
        return mixed * np.float32(0.5**0.5)
