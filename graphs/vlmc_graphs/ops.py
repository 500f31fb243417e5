"""The hot operations, each with its plain-JAX meaning. The compiler swaps in its kernels.

Every op takes the count of live rows. What it returns for the other rows is unspecified.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vlmc_graphs.batch import (
    PAGE_ROWS,
    TOKEN_TILE,
    Activation,
    DeltaHeads,
    Heads,
    Rotation,
    Rows,
    State,
)
from vlmc_graphs.lowering import op
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "softcap_30": lambda x: 30 * jnp.tanh(x / 30),
}


@op
def value(weight: Weight) -> Array:
    return jnp.asarray(weight.load().astype(np.float32))


@op
def embed(tokens: Array, live: Array, table: Matrix) -> Array:
    return value(table)[tokens]


@op
def normalize(x: Array, live: Array, norm: Norm) -> Array:
    return _normalize(x, norm)


@op
def linear(
    x: Array,
    live: Array,
    layer: Linear,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    y = _normalize(x, norm) @ value(layer.matrix).T
    y = activate(y + value(layer.bias) if layer.bias else y, activation, layer.matrix.gated)
    return y if residual is None else y + residual


@op
def score_tiles(x: Array, head: Linear, tiles: Array, count: Array) -> Array:
    """The first row's logits for the first `count` of these tiles of tokens, one after another."""
    tokens = tiles[:, None] * TOKEN_TILE + jnp.arange(TOKEN_TILE)
    return value(head.matrix).at[tokens].get(mode="clip") @ x[0]


@op
def mlp(
    x: Array,
    live: Array,
    up: Linear,
    activation: Activation,
    down: Linear,
    *,
    norm: Norm | None = None,
    residual: Array | None = None,
) -> Array:
    hidden = linear(x, live, up, norm=norm, activation=activation)
    return linear(hidden, live, down, residual=residual)


@op
def segment_attention(
    x: Array, live: Array, heads: Heads, rotation: Rotation | None, segments: Array | None
) -> Array:
    """Each row attends to the rows [start, end) of `segments`, or else to all live rows."""
    q, k, v = _split_heads(x, heads, rotation)
    at = jnp.arange(len(x))
    visible = jnp.broadcast_to(at < live, (len(x), len(x)))
    if segments is not None:
        visible = (segments[:, :1] <= at) & (at < segments[:, 1:])
    k, v = (jnp.where(at[:, None, None] < live, part, 0) for part in (k, v))
    mixed = jax.nn.dot_product_attention(q, k, v, mask=visible[None])
    return _gated(x, heads, mixed.reshape(len(x), -1))


@op
def paged_attention(
    x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
) -> tuple[Array, State]:
    """Causal attention over keys [pages, heads, size, row] and values [pages, heads, row, size]."""
    q, k, v = _split_heads(x, heads, rotation)
    state = _store(k, v, rows, heads, state)
    return _gated(x, heads, _attend(q, rows, heads, state)), state


@op
def store_keys(x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State) -> State:
    """The first half of `paged_attention`, for rows of [keys | values]."""
    _, k, v = _split_heads(x, replace(heads, q_heads=0), rotation)
    return _store(k, v, rows, heads, state)


@op
def attend_stored(x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State) -> Array:
    """Its second half, for rows of [queries | output gates]."""
    q, _, _ = _split_heads(x, replace(heads, kv_heads=0), rotation)
    return _gated(x, heads, _attend(q, rows, heads, state))


@op
def previous_rows(x: Array, rows: Rows, last: Array) -> tuple[Array, Array]:
    """Each row's predecessor in its sequence, or zeros. `last` is [slots, width]."""

    def advance(last: Array, row: Array) -> tuple[Array, Array]:
        [earlier] = _state_before(row, rows, (last,))
        return _state_after(row, rows, (last,), (x[row],))[0], earlier

    last, y = jax.lax.scan(advance, last, jnp.arange(len(x)))
    return y, last


@op
def gated_delta(x: Array, rows: Rows, heads: DeltaHeads, state: State) -> tuple[Array, State]:
    """The state is [slots, kernel size - 1, channels] and [slots, heads, key size, value size].

    A row at cache index 0 starts from zeros, so that a slot needs no clearing.
    """
    key_width, value_width = heads.k_heads * heads.k_dim, heads.v_heads * heads.v_dim
    cuts = np.cumsum([heads.channels, value_width, heads.v_heads])

    def unit(vectors: Array) -> Array:
        vectors = vectors.reshape(heads.k_heads, -1).repeat(heads.v_heads // heads.k_heads, axis=0)
        return vectors * jax.lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-6)

    def advance(state: State, row: Array) -> tuple[State, Array]:
        recent, memory = _state_before(row, rows, state)
        mixed, gate, beta, decay = jnp.split(x[row], cuts)
        recent = jnp.concatenate([recent, mixed[None]])
        mixed = jax.nn.silu((recent * value(heads.convolution)).sum(0))
        q, k, v = jnp.split(mixed, [key_width, 2 * key_width])
        q, k, v = unit(q) * heads.k_dim**-0.5, unit(k), v.reshape(heads.v_heads, -1)
        decay = value(heads.decay_rate) * jax.nn.softplus(decay + value(heads.decay_bias))
        memory = memory * jnp.exp(-decay)[:, None, None]
        delta = (v - jnp.einsum("hk,hkv->hv", k, memory)) * jax.nn.sigmoid(beta)[:, None]
        memory = memory + k[:, :, None] * delta[:, None, :]
        y = _normalize(jnp.einsum("hk,hkv->hv", q, memory), heads.norm).ravel()
        return _state_after(row, rows, state, (recent[1:], memory)), y * jax.nn.silu(gate)

    state, y = jax.lax.scan(advance, state, jnp.arange(len(x)))
    return y, state


@op
def experts(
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
    """Mix each row's best-scoring experts. A further score gates any shared expert's output."""
    best, expert = jax.lax.top_k(scores[:, : up.shape[0]], chosen)
    hidden = activate(jnp.einsum("rd,rcid->rci", x, value(up)[expert]), activation, up.gated)
    routed = jnp.einsum("rc,rci,rcdi->rd", jax.nn.softmax(best), hidden, value(down)[expert])
    return residual + with_shared_expert(routed, scores, shared)


def with_shared_expert(routed: Array, scores: Array, shared: Array | None) -> Array:
    return routed if shared is None else routed + jax.nn.sigmoid(scores[:, -1:]) * shared


def _state_before(row: Array, rows: Rows, state: State) -> State:
    continues = (row > 0) & (rows.sequence[row] == rows.sequence[row - 1])
    slot = rows.slots[jnp.where(continues, row - 1, row)]
    return tuple(jnp.where(rows.cache_index[row] == 0, 0, pool[slot]) for pool in state)


def _state_after(row: Array, rows: Rows, state: State, values: State) -> State:
    slot = jnp.where(row < rows.live[0], rows.slots[row], len(state[0]))  # padding is dropped
    return tuple(p.at[slot].set(new, mode="drop") for p, new in zip(state, values, strict=True))


def _normalize(x: Array, norm: Norm | None) -> Array:
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + norm.eps) * value(norm.scale)
    return x + value(norm.bias) if norm.bias else x


def activate(x: Array, activation: Activation | None, gated: bool) -> Array:
    if activation is None:
        return x
    if gated:
        gate, x = jnp.split(x, 2, axis=-1)
        return _ACTIVATIONS[activation](gate) * x
    return _ACTIVATIONS[activation](x)


def _split_heads(x: Array, heads: Heads, rotation: Rotation | None) -> tuple[Array, Array, Array]:
    def rotate(part: Array) -> Array:
        if rotation is None:
            return part
        cos, sin = rotation.cos[:, None], rotation.sin[:, None]
        a, b, rest = jnp.split(part, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    cuts = np.cumsum([heads.q_heads, heads.kv_heads, heads.kv_heads])
    q, k, v, _ = jnp.split(x.reshape(len(x), -1, heads.head_dim), cuts, axis=1)
    q, k = rotate(_normalize(q, heads.query_norm)), rotate(_normalize(k, heads.key_norm))
    return q, k, _normalize(v, heads.value_norm)


def _paged(rows: Rows, heads: Heads, state: State) -> tuple[Array, Array, Array]:
    """Each row's page table, and the keys and values as pools of pages."""
    keys, values = (pool.reshape(-1, *pool.shape[-3:]) for pool in state)
    if not heads.ring:
        return rows.pages[rows.sequence], keys, values
    turns = jnp.arange(rows.pages.shape[1]) % heads.ring_pages
    return rows.slots[:, None] * heads.ring_pages + turns, keys, values


def _store(k: Array, v: Array, rows: Rows, heads: Heads, state: State) -> State:
    pages, keys, values = _paged(rows, heads, state)
    page = jnp.take_along_axis(pages, rows.cache_index[:, None] // PAGE_ROWS, axis=1)[:, 0]
    page = jnp.where(jnp.arange(len(k)) < rows.live, page, len(keys))  # padding is dropped
    line = rows.cache_index % PAGE_ROWS
    limit = float(np.finfo(keys.dtype).max)
    k, v = (jnp.clip(part, -limit, limit).astype(keys.dtype) for part in (k, v))
    keys = keys.at[page, :, :, line].set(k, mode="drop")
    values = values.at[page, :, line].set(v, mode="drop")
    return keys.reshape(state[0].shape), values.reshape(state[1].shape)


def _attend(q: Array, rows: Rows, heads: Heads, state: State) -> Array:
    """q is [rows, heads, size]."""
    pages, keys, values = _paged(rows, heads, state)
    k = keys[pages].transpose(0, 1, 4, 2, 3).reshape(len(q), -1, heads.kv_heads, heads.head_dim)
    v = values[pages].transpose(0, 1, 3, 2, 4).reshape(k.shape)
    at, index = jnp.arange(k.shape[1]), rows.cache_index[:, None]
    visible = (heads.first_key <= at) & (at <= index) & (at > index - (heads.window or len(at)))
    k, v = (jnp.where(visible[:, :, None, None], part, 0).astype(q.dtype) for part in (k, v))
    q = q.reshape(len(q), heads.kv_heads, -1, heads.head_dim) * heads.head_dim**-0.5
    scores = jnp.einsum("rhgd,rchd->rhgc", q, k)
    weights = jax.nn.softmax(scores, where=visible[:, None, None])
    return jnp.einsum("rhgc,rchd->rhgd", weights, v).reshape(len(q), -1)


def _gated(x: Array, heads: Heads, y: Array) -> Array:
    return y * jax.nn.sigmoid(x[:, -y.shape[1] :]) if heads.gated else y
