"""Lowers the ops that look across rows, and with `Products` every op of `vlmc_graphs.ops`."""

from dataclasses import replace
from typing import Any

from jax import Array, ShapeDtypeStruct
from triton import next_power_of_2

from vlmc_compiler.codegen.calls import result
from vlmc_compiler.cuda.kernels import attention, deltanet, slots
from vlmc_compiler.cuda.kernels.attention import AttentionSpec
from vlmc_compiler.cuda.kernels.deltanet import DeltaSpec
from vlmc_compiler.cuda.kernels.heads import store_heads, turn_heads
from vlmc_compiler.cuda.launches import InPlace, Launch
from vlmc_compiler.cuda.products import Products
from vlmc_compiler.weights.formats import ceil_div
from vlmc_graphs.batch import DeltaHeads, Heads, Rotation, Rows, State

_DELTA_COLUMNS = 16  # few enough for one warp, which needs no barrier
_COPIED_COLUMNS = 128


class CudaLowering(Products):
    def segment_attention(
        self, x: Array, live: Array, heads: Heads, rotation: Rotation | None, segments: Array | None
    ) -> Array:
        assert heads.q_heads == heads.kv_heads and not (heads.value_norm or heads.gated)
        turned = result("f16" if self.recipe.is_quantized else "f32", *x.shape)
        spec = _attention_spec(heads, rotation, turned)
        x = self.launch(
            Launch(turn_heads, (len(x), 3)),
            live=live,
            x=x,
            **(rotation._asdict() if rotation else {}),
            **self._head_scales(heads, "qk"),
            y=turned,
            SPEC=spec,
        )["y"]
        grid = (ceil_div(len(x), spec.lanes), heads.q_heads)
        y = self.mixed_rows(len(x), heads.q_heads * heads.head_dim)
        launch = Launch(attention.attend_segments, grid, stages=2)
        return self.widened(
            self.launch(launch, live=live, segments=segments, x=x, y=y, SPEC=spec)["y"]
        )

    def paged_attention(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> tuple[Array, State]:
        written = self._store_heads(x, rows, heads, rotation, state, "qkv")
        state = written["keys"], written["values"]
        return self._attend(x, written["queries"], rows, heads, rotation, state), state

    def store_keys(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> State:
        written = self._store_heads(x, rows, heads, rotation, state, "kv")
        return written["keys"], written["values"]

    def attend_stored(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> Array:
        queries = self._store_heads(x, rows, heads, rotation, state, "q")["queries"]
        return self._attend(x, queries, rows, heads, rotation, state)

    def previous_rows(self, x: Array, rows: Rows, last: Array) -> tuple[Array, Array]:
        grid = (ceil_div(x.shape[1], _COPIED_COLUMNS), len(rows.pages))
        written = self.launch(
            Launch(slots.previous_rows, grid, warps=1),
            **_places(rows),
            slots=rows.slots,
            x=x,
            last=InPlace(last),
            y=result("f32", *x.shape),
            width=x.shape[1],
            BLOCK=_COPIED_COLUMNS,
        )
        return written["y"], written["last"]

    def gated_delta(
        self, x: Array, rows: Rows, heads: DeltaHeads, state: State
    ) -> tuple[Array, State]:
        sizes = (heads.k_heads, heads.v_heads, heads.k_dim, heads.v_dim)
        spec = DeltaSpec(*sizes, heads.convolution.shape[0], heads.norm.eps)
        shared = {"slots": rows.slots, "x": x, "SPEC": spec}
        history = (spec.taps - 1) * spec.channels
        convolved = self.launch(
            Launch(deltanet.convolve, (len(x), 2 * spec.k_heads + spec.v_heads), warps=1),
            **_places(rows),
            **shared,
            weights=self.value(heads.convolution),
            recent=InPlace(state[0]),  # IREE would copy a pool that is read before it is updated
            y=result("f32", len(x), spec.channels),
            history=result("f32", len(x), history),
        )
        grid = (ceil_div(spec.v_dim, _DELTA_COLUMNS), spec.v_heads, len(rows.pages))
        recalled = self.launch(
            Launch(deltanet.delta_rule, grid, warps=1),
            **_places(rows),
            **shared,
            convolved=convolved["y"],
            decay_rate=self.value(heads.decay_rate),
            decay_bias=self.value(heads.decay_bias),
            memory=InPlace(state[1]),
            y=result("f32", len(x), spec.value_width),
            COLUMNS=_DELTA_COLUMNS,
        )
        gated = self.launch(
            Launch(deltanet.gate_heads, (len(x), spec.v_heads), warps=1),
            live=rows.live,
            **shared,
            recalled=recalled["y"],
            scale=self.value(heads.norm.scale),
            history=convolved["history"],
            recent=InPlace(convolved["recent"]),
            y=self.mixed_rows(len(x), spec.value_width),
            SHARE=next_power_of_2(ceil_div(history, spec.v_heads)),
        )
        return self.widened(gated["y"]), (gated["recent"], recalled["memory"])

    def _store_heads(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State, kinds: str
    ) -> dict[str, Array]:
        """`kinds` says which of queries, keys and values the rows hold."""
        queries = ShapeDtypeStruct((len(x), heads.q_heads, heads.head_dim), state[0].dtype)
        pools = {"keys": InPlace(state[0]), "values": InPlace(state[1])}
        return self.launch(
            Launch(store_heads, (len(x), 3)),
            **_paging(rows, heads),
            x=x,
            **rotation._asdict(),
            **self._head_scales(heads, kinds),
            **(pools if "k" in kinds else {}),
            queries=queries if "q" in kinds else None,
            width=x.shape[1],
            SPEC=_attention_spec(heads, rotation, state[0]),
        )

    def _attend(
        self, x: Array, queries: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> Array:
        spec = _attention_spec(heads, rotation, state[0])
        # Where every row may be a sequence of its own, rows share no keys.
        span = 1 if len(x) <= len(rows.pages) else spec.lanes // spec.group
        grid, parts = (ceil_div(len(x), span), spec.kv_heads, spec.splits), spec.splits
        splits = self.launch(
            Launch(attention.attend_pages, grid, stages=2),
            **_paging(rows, heads),
            queries=queries,
            keys=state[0],
            values=state[1],
            totals=result("f32", len(x), spec.q_heads, parts, spec.size),
            sums=result("f32", len(x), spec.q_heads, parts, 2),
            span=span,
            SPEC=spec,
        )
        merged = self.launch(
            Launch(attention.merge_splits, (len(x), spec.q_heads), warps=2),
            live=rows.live,
            cache_index=rows.cache_index,
            **splits,
            gates=x if heads.gated else None,
            y=self.mixed_rows(len(x), spec.q_heads * spec.size),
            width=x.shape[1],
            SPEC=spec,
        )
        return self.widened(merged["y"])

    def _head_scales(self, heads: Heads, kinds: str) -> dict[str, Array]:
        norms = {"q": heads.query_norm, "k": heads.key_norm, "v": heads.value_norm}
        return {f"{k}_scale": self.value(norm.scale) for k in kinds if (norm := norms[k])}


def _places(rows: Rows) -> dict[str, Array]:
    return {"live": rows.live, "sequence": rows.sequence, "cache_index": rows.cache_index}


def _paging(rows: Rows, heads: Heads) -> dict[str, Any]:
    table = rows.slots if heads.ring else rows.pages
    return _places(rows) | {"table": table, "table_width": rows.pages.shape[1]}


def _attention_spec(
    heads: Heads, rotation: Rotation | None, keys: Array | ShapeDtypeStruct
) -> AttentionSpec:
    norms = [norm for norm in (heads.query_norm, heads.key_norm, heads.value_norm) if norm]
    assert all((norm.kind, norm.eps, norm.bias) == ("rms", norms[0].eps, None) for norm in norms)
    spec = AttentionSpec(
        heads.q_heads,
        heads.kv_heads,
        heads.head_dim,
        pairs=rotation.cos.shape[1] if rotation else 0,
        eps=norms[0].eps if norms else 0.0,
        element_bytes=keys.dtype.itemsize,
        first_key=heads.first_key,
        ring_pages=heads.ring_pages if heads.ring else 0,
    )
    return replace(spec, window=heads.window) if heads.window else spec
