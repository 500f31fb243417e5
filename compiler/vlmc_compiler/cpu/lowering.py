"""Lowers each op of `vlmc_graphs.ops` to calls of kernels, while JAX traces a graph."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jax import Array, ShapeDtypeStruct

from vlmc_compiler.codegen.calls import Calls, Operand, result
from vlmc_compiler.codegen.emitter import Kernel
from vlmc_compiler.cpu.isa.base import Isa
from vlmc_compiler.cpu.kernels.attention import Attend, AttendSplits, MergeSplits, split_count
from vlmc_compiler.cpu.kernels.deltanet import Convolve, DeltaRule, DeltaSpec, GateHeads
from vlmc_compiler.cpu.kernels.embed import Embed
from vlmc_compiler.cpu.kernels.experts import Combine, ExpertMatmul, Route
from vlmc_compiler.cpu.kernels.heads import AttentionSpec, StoreKeys
from vlmc_compiler.cpu.kernels.int8_attention import AttendInt8
from vlmc_compiler.cpu.kernels.int8_keys import Int8Pages, StoreInt8Keys
from vlmc_compiler.cpu.kernels.matmul import Matmul, MatmulSpec, ShortMatmul
from vlmc_compiler.cpu.kernels.rows import NormSpec, PrepareRows
from vlmc_compiler.cpu.kernels.slots import PreviousRows
from vlmc_compiler.cpu.kernels.softmax import partial_size
from vlmc_compiler.cpu.kernels.token_tiles import ScoreTiles
from vlmc_compiler.cpu.row_layout import RowLayout, rows_for
from vlmc_compiler.weights.formats import ceil_div
from vlmc_compiler.weights.pack import Parameter
from vlmc_compiler.weights.recipe import QuantRecipe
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
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

SHORT_ROWS = 4  # buckets up to this size get the kernels that save dispatches


class _Activations(NamedTuple):
    """Rows, and the layout that they are in."""

    array: Array
    layout: RowLayout

    @classmethod
    def plain(cls, x: Array) -> "_Activations":
        return cls(x, RowLayout(x.shape[1]))


@dataclass(frozen=True)
class CpuLowering:
    isa: Isa
    recipe: QuantRecipe
    calls: Calls

    def value(self, weight: Weight) -> Array:
        return self.calls.load(Parameter(weight))

    def embed(self, tokens: Array, live: Array, table: Matrix) -> Array:
        kernel = Embed(self.isa, self.recipe.layout(table))
        y = result("f32", len(tokens), table.inputs)
        return self._run(kernel, live=live, tokens=tokens, table=self._packed(table), y=y)

    def normalize(self, x: Array, live: Array, norm: Norm) -> Array:
        return self._prepare(x, live, RowLayout(x.shape[1]), norm)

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
        rows = _Activations.plain(x)
        return self._matmul(rows, live, layer, norm, activation, residual).array

    def score_tiles(self, x: Array, head: Linear, tiles: Array, count: Array) -> Array:
        matrix, one = head.matrix, count.clip(max=1)
        layout = self._rows_for(matrix)
        spec = MatmulSpec(self.isa, self.recipe.layout(matrix), layout, RowLayout(matrix.outputs))
        operands = {"x": self._prepare(x, one, layout, None), "weights": self._packed(matrix)}
        y = result("f32", len(tiles), TOKEN_TILE)
        return self._run(ScoreTiles(spec), count=count, tiles=tiles, **operands, y=y)

    def mlp(
        self,
        x: Array,
        live: Array,
        up: Linear,
        activation: Activation,
        down: Linear,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> Array:
        # The first product writes its result already quantised for the second.
        rows, between = _Activations.plain(x), self._rows_for(down.matrix)
        hidden = self._matmul(rows, live, up, norm, activation, rows_out=between)
        return self._matmul(hidden, live, down, residual=residual).array

    def segment_attention(
        self, x: Array, live: Array, heads: Heads, rotation: Rotation | None, segments: Array | None
    ) -> Array:
        assert heads.value_norm is None
        context: Literal["all", "segments"] = "all" if segments is None else "segments"
        spec = replace(_attention_spec(heads, rotation), context=context)
        store: Kernel
        attend: Kernel
        page_heads = ceil_div(len(x), PAGE_ROWS) * heads.kv_heads
        if self.recipe.is_quantized and self.isa.byte_dot:
            pages = Int8Pages(self.isa, spec)
            store, attend = StoreInt8Keys(pages), AttendInt8(pages)
            keys = result("i32", page_heads, pages.key_words)
            values = result("i32", page_heads, pages.value_words)
        else:
            store, attend = StoreKeys(spec), Attend(self.isa, spec)
            keys = values = result("f32", page_heads, PAGE_ROWS * heads.head_dim)
        rows = {"live": live, "segments": segments, "x": x}
        if rotation:
            rows |= rotation._asdict()
        k_norm = self._norm(heads.key_norm, "k_norm")
        pools = self.calls.dispatch(store, len(x), **rows, **k_norm, keys=keys, values=values)
        q_norm = self._norm(heads.query_norm, "q_norm")
        y = result("f32", len(x), heads.q_heads * heads.head_dim)
        return self._run(attend, **rows, **q_norm, **pools, y=y)

    def paged_attention(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> tuple[Array, State]:
        if len(x) <= SHORT_ROWS:
            return self._attend_splits(x, rows, heads, rotation, state, has_keys=True)
        spec = _paged_spec(heads, rows, rotation, state)
        state = self._store(spec, x, rows, heads, rotation, state)
        return self._attend(spec, x, rows, heads, rotation, state), state

    def store_keys(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> State:
        spec = replace(_paged_spec(heads, rows, rotation, state), q_heads=0)
        return self._store(spec, x, rows, heads, rotation, state)

    def attend_stored(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> Array:
        if len(x) <= SHORT_ROWS:
            return self._attend_splits(x, rows, heads, rotation, state, has_keys=False)[0]
        spec = replace(_paged_spec(heads, rows, rotation, state), has_keys=False)
        return self._attend(spec, x, rows, heads, rotation, state)

    def previous_rows(self, x: Array, rows: Rows, last: Array) -> tuple[Array, Array]:
        operands = _places(rows) | {"slots": rows.slots, "x": x, "last": last}
        y = result("f32", *x.shape)
        written = self.calls.dispatch(PreviousRows(x.shape[1]), len(x), **operands, y=y)
        return written["y"], written["last"]

    def gated_delta(
        self, x: Array, rows: Rows, heads: DeltaHeads, state: State
    ) -> tuple[Array, State]:
        kernel_size = heads.convolution.shape[0]
        spec = DeltaSpec(heads.k_heads, heads.v_heads, heads.k_dim, heads.v_dim, kernel_size)
        shared = _places(rows) | {"slots": rows.slots, "x": x}
        convolved = self.calls.dispatch(
            Convolve(spec),
            len(x),
            **shared,
            weights=self.value(heads.convolution),
            recent=state[0],
            y=result("f32", len(x), heads.channels),
        )
        y = result("f32", len(x), heads.v_heads * heads.v_dim)
        recalled = self.calls.dispatch(
            DeltaRule(self.isa, spec),
            len(x),
            **shared,
            convolved=convolved["y"],
            decay_rate=self.value(heads.decay_rate),
            decay_bias=self.value(heads.decay_bias),
            memory=state[1],
            y=y,
        )
        gate = GateHeads(spec, NormSpec(centred=False, eps=heads.norm.eps, biased=False))
        norm = self._norm(heads.norm)
        gated = self._run(gate, live=rows.live, x=x, recalled=recalled["y"], **norm, y=y)
        return gated, (convolved["recent"], recalled["memory"])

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
        route, count = Route(up.shape[0], chosen, shared is not None), len(x) * chosen
        routing = self.calls.dispatch(
            route,
            len(x),
            live=live,
            scores=scores,
            sorted_live=result("i32", 1),
            sources=result("i32", count),
            batches=result("i32", 1 + 3 * route.experts),
            places=result("i32", count),
            shares=result("f32", count),
        )
        hidden = self._rows_for(down)
        first = MatmulSpec(self.isa, self.recipe.layout(up), self._rows_for(up), hidden, activation)
        second = MatmulSpec(self.isa, self.recipe.layout(down), hidden, RowLayout(down.outputs))
        routed = self._run(
            PrepareRows(first.rows_in, gathers=True),
            live=routing["sorted_live"],
            x=x,
            sources=routing["sources"],
            y=_rows(count, first.rows_in),
        )
        for spec, matrix in ((first, up), (second, down)):
            routed = self._run(
                ExpertMatmul(spec, route.experts),
                batches=routing["batches"],
                x=routed,
                weights=self._packed(matrix),
                y=_rows(count, spec.rows_out),
            )
        return self._run(
            Combine(route, x.shape[1]),
            live=live,
            routed=routed,
            places=routing["places"],
            shares=routing["shares"],
            scores=scores,
            shared=shared,
            residual=residual,
            y=result("f32", *x.shape),
        )

    def _store(
        self, spec: AttentionSpec, x: Array, rows: Rows, heads: Heads, turn: Rotation, state: State
    ) -> State:
        operands = _paged_operands(x, rows, heads, turn, state) | self._key_norms(heads)
        pools = self.calls.dispatch(StoreKeys(spec), len(x), **operands)
        return pools["keys"], pools["values"]

    def _attend(
        self, spec: AttentionSpec, x: Array, rows: Rows, heads: Heads, turn: Rotation, state: State
    ) -> Array:
        operands = _paged_operands(x, rows, heads, turn, state)
        q_norm = self._norm(heads.query_norm, "q_norm")
        y = result("f32", len(x), heads.q_heads * heads.head_dim)
        return self._run(Attend(self.isa, spec), **operands, **q_norm, y=y)

    def _attend_splits(
        self, x: Array, rows: Rows, heads: Heads, turn: Rotation, state: State, has_keys: bool
    ) -> tuple[Array, State]:
        spec = replace(_paged_spec(heads, rows, turn, state), has_keys=has_keys)
        operands = _paged_operands(x, rows, heads, turn, state)
        norms = self._norm(heads.query_norm, "q_norm") | (
            self._key_norms(heads) if has_keys else {}
        )
        partials = result("f32", len(x), split_count(spec), heads.q_heads, partial_size(spec))
        written = operands | self.calls.dispatch(
            AttendSplits(self.isa, spec), len(x), **operands, **norms, partials=partials
        )
        placed = _places(rows) | {name: written[name] for name in ("pages", "x", "partials")}
        y = result("f32", len(x), heads.q_heads * heads.head_dim)
        return self._run(MergeSplits(spec), **placed, y=y), (written["keys"], written["values"])

    def _key_norms(self, heads: Heads) -> dict[str, Array]:
        return self._norm(heads.key_norm, "k_norm") | self._norm(heads.value_norm, "v_norm")

    def _matmul(
        self,
        rows: _Activations,
        live: Array,
        layer: Linear,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Array | None = None,
        rows_out: RowLayout | None = None,
    ) -> _Activations:
        x, matrix = rows.array, layer.matrix
        bias = self.value(layer.bias) if layer.bias else None
        spec = MatmulSpec(
            self.isa,
            self.recipe.layout(matrix),
            self._rows_for(matrix),
            rows_out or RowLayout(matrix.outputs),
            activation,
            biased=bias is not None,
            adds_residual=residual is not None,
        )
        operands = {"weights": self._packed(matrix), "bias": bias, "residual": residual}
        prepares = norm is not None or rows.layout != spec.rows_in
        kernel: Kernel = Matmul(spec)
        if len(x) <= SHORT_ROWS:
            kernel = ShortMatmul(spec, len(x), prepares, _norm_spec(norm))
            operands |= self._norm(norm)
        elif prepares:
            x = self._prepare(x, live, spec.rows_in, norm)
        y = self._run(kernel, live=live, x=x, **operands, y=_rows(len(x), spec.rows_out))
        return _Activations(y, spec.rows_out)

    def _prepare(self, x: Array, live: Array, layout: RowLayout, norm: Norm | None) -> Array:
        kernel = PrepareRows(layout, _norm_spec(norm))
        return self._run(kernel, live=live, x=x, **self._norm(norm), y=_rows(len(x), layout))

    def _rows_for(self, matrix: Matrix) -> RowLayout:
        return rows_for(self.recipe.layout(matrix), self.isa)

    def _norm(self, norm: Norm | None, name: str = "norm") -> dict[str, Array]:
        """The operands that a kernel's `RowNorm` of this name declares."""
        if norm is None:
            return {}
        weights = {f"{name}_scale": norm.scale, f"{name}_bias": norm.bias}
        return {binding: self.value(weight) for binding, weight in weights.items() if weight}

    def _packed(self, matrix: Matrix) -> Array:
        return self.calls.load(Parameter(matrix, self.recipe.layout(matrix)))

    def _run(self, kernel: Kernel, /, y: ShapeDtypeStruct, **operands: Operand) -> Array:
        """For a kernel whose one result has a row for each row of its bucket."""
        return self.calls.dispatch(kernel, y.shape[0], **operands, y=y)["y"]


def _places(rows: Rows) -> dict[str, Array]:
    return {"live": rows.live, "sequence": rows.sequence, "cache_index": rows.cache_index}


def _paged_operands(
    x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
) -> dict[str, Array]:
    pools = {
        "pages": rows.slots if heads.ring else rows.pages,
        "keys": state[0],
        "values": state[1],
    }
    return _places(rows) | {"x": x} | rotation._asdict() | pools


def _paged_spec(heads: Heads, rows: Rows, rotation: Rotation, state: State) -> AttentionSpec:
    return replace(
        _attention_spec(heads, rotation),
        context="paged",
        element=f"f{8 * state[0].dtype.itemsize}",
        table_width=rows.pages.shape[1],
        first_key=heads.first_key,
        ring_pages=heads.ring_pages if heads.ring else 0,
        value_norm=_norm_spec(heads.value_norm),
    )


def _attention_spec(heads: Heads, rotation: Rotation | None) -> AttentionSpec:
    return AttentionSpec(
        heads.q_heads,
        heads.kv_heads,
        heads.head_dim,
        rotated_pairs=rotation.cos.shape[1] if rotation else 0,
        norm=_norm_spec(heads.query_norm),
        gated=heads.gated,
        element="f32",
        context="all",
        window=heads.window,
    )


def _norm_spec(norm: Norm | None) -> NormSpec | None:
    return NormSpec(norm.kind == "layer", norm.eps, norm.bias is not None) if norm else None


def _rows(count: int, layout: RowLayout) -> ShapeDtypeStruct:
    return result(layout.element, count, layout.words)
