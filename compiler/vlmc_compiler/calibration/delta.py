"""`ops.gated_delta` for whole sequences, in chunks whose work is matrix products.

The op's own meaning goes row by row, and its gradient keeps a state for each.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import DeltaHeads, Rows

CHUNK_ROWS = 64
_FORGET = 50.0  # a decay that leaves nothing of the sequence before


def chunked_delta(x: Array, rows: Rows, heads: DeltaHeads) -> Array:
    key_width, value_width = heads.k_heads * heads.k_dim, heads.v_heads * heads.v_dim
    cuts = np.cumsum([heads.channels, value_width, heads.v_heads])
    mixed, gate, beta, decay = jnp.split(x, cuts, axis=1)
    index = rows.cache_index[:, None]
    taps = ops.value(heads.convolution)[::-1]
    earlier = (jnp.where(index >= back, jnp.roll(mixed, back, 0), 0) for back in range(len(taps)))
    mixed = jax.nn.silu(sum(tap * values for tap, values in zip(taps, earlier, strict=True)))
    q, k, v = jnp.split(mixed, [key_width, 2 * key_width], axis=1)

    def unit(vectors: Array) -> Array:
        vectors = vectors.reshape(len(x), heads.k_heads, -1)
        vectors *= jax.lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-6)
        return vectors.repeat(heads.v_heads // heads.k_heads, axis=1)

    decay = ops.value(heads.decay_rate) * jax.nn.softplus(decay + ops.value(heads.decay_bias))
    decay = jnp.where(index == 0, _FORGET, decay)
    parts = unit(q) * heads.k_dim**-0.5, unit(k), v, jax.nn.sigmoid(beta), decay
    shape = (len(x) // CHUNK_ROWS, CHUNK_ROWS, heads.v_heads, -1)
    chunks = tuple(part.reshape(shape).swapaxes(1, 2) for part in parts)
    empty = jnp.zeros((heads.v_heads, heads.k_dim, heads.v_dim))
    _, recalled = jax.lax.scan(_advance, empty, chunks)
    normalized = ops.normalize(recalled.swapaxes(1, 2), rows.live, heads.norm)
    return normalized.reshape(len(x), -1) * jax.nn.silu(gate)


def _advance(memory: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each part is [heads, rows, size]. All the rows' deltas solve one triangular system."""
    q, k, v, beta, decay = chunk
    total = jnp.cumsum(decay, axis=1)
    since_start, until_end = jnp.exp(-total), jnp.exp(total - total[:, -1:])
    between = jnp.exp(jnp.where(np.tri(CHUNK_ROWS, dtype=bool), total.mT - total, -jnp.inf))
    overlaps = beta * (k @ k.mT) * between
    unexplained = beta * (v - since_start * (k @ memory))
    deltas = _unit_lower_inverse(overlaps) @ unexplained
    recalled = since_start * (q @ memory) + ((q @ k.mT) * between) @ deltas
    return since_start[:, -1:] * memory + (k * until_end).mT @ deltas, recalled


def _unit_lower_inverse(below: Array) -> Array:
    """Of the identity plus what lies below the diagonal, from ever larger diagonal blocks.

    JAX's own triangular solver can deadlock on a machine with few cores.
    """
    row, column = np.indices((CHUNK_ROWS, CHUNK_ROWS))
    inverse = jnp.eye(CHUNK_ROWS)
    for bit in range(CHUNK_ROWS.bit_length() - 1):
        joins_two_blocks = (row > column) & ((row ^ column) >> bit == 1)
        inverse -= inverse @ jnp.where(joins_two_blocks, below, 0) @ inverse
    return inverse
