"""The hot operations, each with its plain-JAX meaning. The compiler swaps in its kernels.

Every op takes the count of live rows. What it returns for the other rows is unspecified.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vlmc_graphs.batch import PAGE_ROWS, Activation, DeltaHeads, Heads, Rotation, Rows, State
from vlmc_graphs.lowering import op
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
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
    keys, values = state
    q, k, v = _split_heads(x, heads, rotation)
    pages = rows.pages[rows.sequence]
    index = rows.cache_index[:, None]
    page = jnp.take_along_axis(pages, index // PAGE_ROWS, axis=1)[:, 0]
    page = jnp.where(jnp.arange(len(x)) < rows.live, page, len(keys))  # padding is dropped
    line = rows.cache_index % PAGE_ROWS
    limit = float(np.finfo(keys.dtype).max)
    k, v = (jnp.clip(part, -limit, limit).astype(keys.dtype) for part in (k, v))
    keys = keys.at[page, :, :, line].set(k, mode="drop")
    values = values.at[page, :, line].set(v, mode="drop")

    k = keys[pages].transpose(0, 1, 4, 2, 3).reshape(len(x), -1, heads.kv_heads, heads.head_dim)
    v = values[pages].transpose(0, 1, 3, 2, 4).reshape(k.shape)
    at = jnp.arange(k.shape[1])
    visible = (at <= index) & (at > index - (heads.window or k.shape[1]))
    return _attend(x, heads, q, k, v, visible), (keys, values)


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
        slot = rows.slots[rows.sequence[row]]
        recent, memory = (jnp.where(rows.cache_index[row] == 0, 0, part[slot]) for part in state)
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
        slot = jnp.where(row < rows.live[0], slot, len(state[0]))  # padding is dropped
        state = (
            state[0].at[slot].set(recent[1:], mode="drop"),
            state[1].at[slot].set(memory, mode="drop"),
        )
        return state, y * jax.nn.silu(gate)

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
    shared: Array,
    residual: Array,
) -> Array:
    """Mix each row's best-scoring experts. The last score gates the shared expert's output."""
    best, expert = jax.lax.top_k(scores[:, :-1], chosen)
    hidden = activate(jnp.einsum("rd,rcid->rci", x, value(up)[expert]), activation, up.gated)
    routed = jnp.einsum("rc,rci,rcdi->rd", jax.nn.softmax(best), hidden, value(down)[expert])
    return residual + routed + jax.nn.sigmoid(scores[:, -1:]) * shared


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
    return rotate(_normalize(q, heads.query_norm)), rotate(_normalize(k, heads.key_norm)), v


def _attend(x: Array, heads: Heads, q: Array, k: Array, v: Array, visible: Array) -> Array:
    """q is [rows, heads, size]; k and v are [rows, context, key heads, size]."""
    k, v = (jnp.where(visible[:, :, None, None], part, 0).astype(q.dtype) for part in (k, v))
    q = q.reshape(len(x), heads.kv_heads, -1, heads.head_dim) * heads.head_dim**-0.5
    scores = jnp.einsum("rhgd,rchd->rhgc", q, k)
    weights = jax.nn.softmax(scores, where=visible[:, None, None])
    return _gated(x, heads, jnp.einsum("rhgc,rchd->rhgd", weights, v).reshape(len(x), -1))


def _gated(x: Array, heads: Heads, y: Array) -> Array:
    return y * jax.nn.sigmoid(x[:, -y.shape[1] :]) if heads.gated else y
