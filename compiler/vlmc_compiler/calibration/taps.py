"""Runs part of a decoder in plain JAX, and shows what enters and leaves each of its products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vlmc_compiler.calibration.delta import chunked_delta
from vlmc_graphs import ops
from vlmc_graphs.batch import Activation, DeltaHeads, Heads, Rotation, Rows, State
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

_EXPERT_ROWS = 32  # that meet one expert in one product


@dataclass
class Product:
    matrix: Matrix
    inputs: Array  # [rows, choices, inputs], where only experts have more than one choice
    outputs: Array


@dataclass
class Taps:
    """A lowering. An op that it does not name keeps its meaning, on the weights given here.

    Weights go by the order of their first use, and `probes` are added to the products' outputs in
    turn, so that a gradient can be taken there. Without either, all are zeros: that finds shapes.
    """

    values: Sequence[Array] = ()
    probes: Sequence[Array] = ()
    weights: list[Weight] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        return getattr(ops, name).__wrapped__

    def value(self, weight: Weight) -> Array:
        if weight not in self.weights:
            self.weights.append(weight)
        return self.values[self.weights.index(weight)] if self.values else jnp.zeros(weight.shape)

    def linear(
        self,
        x: Array,
        live: Array,
        layer: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        x = ops.normalize(x, live, norm) if norm else x
        y = self._tap(layer.matrix, x[:, None], lambda x, weights: x @ weights.T)[:, 0]
        y = y + self.value(layer.bias) if layer.bias else y
        y = ops.activate(y, activation, layer.matrix.gated)
        return y if residual is None else y + residual

    def paged_attention(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> tuple[Array, State]:
        """A batch holds whole sequences, so it needs no cache."""
        ends = jnp.arange(len(x)) + 1
        seen = jnp.minimum(rows.cache_index + 1, heads.window or len(x))
        segments = jnp.stack([ends - seen, ends], axis=1)
        return ops.segment_attention(x, rows.live, heads, rotation, segments), state

    def gated_delta(
        self, x: Array, rows: Rows, heads: DeltaHeads, state: State
    ) -> tuple[Array, State]:
        return chunked_delta(x, rows, heads), state

    def experts(
        self,
        x: Array,
        live: Array,
        scores: Array,
        chosen: int,
        up: Matrix,
        activation: Activation,
        down: Matrix,
        *,
        shared: Array | None,
        residual: Array,
    ) -> Array:
        best, expert = jax.lax.top_k(scores[:, : up.shape[0]], chosen)

        def product(rows: Array, weights: Array) -> Array:
            flat = _by_expert(rows.reshape(expert.size, -1), expert.ravel(), weights)
            return flat.reshape(*expert.shape, -1)

        hidden = self._tap(up, x[:, None].repeat(chosen, axis=1), product)
        results = self._tap(down, ops.activate(hidden, activation, up.gated), product)
        routed = jnp.einsum("rc,rcd->rd", jax.nn.softmax(best), results)
        return residual + ops.with_shared_expert(routed, scores, shared)

    def _tap(self, matrix: Matrix, x: Array, product: Callable[[Array, Array], Array]) -> Array:
        y = product(x, self.value(matrix))
        if self.probes:
            y += self.probes[len(self.products)]
        self.products.append(Product(matrix, x, y))
        return y


def _by_expert(x: Array, expert: Array, weights: Array) -> Array:
    """Each row times its expert's matrix. Rows are sorted into blocks that share an expert."""
    members = jax.nn.one_hot(expert, len(weights), dtype=jnp.int32)
    blocks = -(-members.sum(axis=0) // _EXPERT_ROWS)
    ends = jnp.cumsum(blocks)
    ranks = (jnp.cumsum(members, axis=0) * members).sum(axis=1) - 1
    places = (ends - blocks)[expert] * _EXPERT_ROWS + ranks
    most = len(x) // _EXPERT_ROWS + len(weights)
    owners = jnp.searchsorted(ends, jnp.arange(most), side="right").clip(max=len(weights) - 1)
    ordered = jnp.zeros((most * _EXPERT_ROWS, x.shape[1])).at[places].set(x)

    def multiply(block: tuple[Array, Array]) -> Array:
        rows, owner = block
        return rows @ weights[owner].T

    # Checkpointed, or a gradient would keep a copy of the weights for each block.
    y: Array = jax.lax.map(
        jax.checkpoint(multiply), (ordered.reshape(most, _EXPERT_ROWS, -1), owners)
    )
    return y.reshape(len(ordered), -1)[places]
