"""Lowers each op of `vlmc_graphs.ops` to calls of kernels, while JAX traces a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from vlmc_compiler.kernels.attention import Attend
from vlmc_compiler.kernels.deltanet import Convolve, DeltaRule, DeltaSpec
from vlmc_compiler.kernels.embed import Embed
from vlmc_compiler.kernels.emitter import Executable, Kernel, generate
from vlmc_compiler.kernels.experts import Combine, ExpertMatmul, Route
from vlmc_compiler.kernels.heads import AttentionSpec, StoreKeys
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.layouts import MatrixLayout, RowLayout, ceil_div
from vlmc_compiler.kernels.matmul import Matmul, Product, ShortMatmul
from vlmc_compiler.kernels.rounded_attention import AttendRounded, StoreRoundedKeys
from vlmc_compiler.kernels.rows import NormSpec, PrepareRows
from vlmc_compiler.packing import Parameter
from vlmc_graphs.batch import PAGE_ROWS, DeltaHeads, Heads, Rotation, Rows
from vlmc_graphs.ops import Activation, State
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

SHORT_ROWS = 4  # buckets up to this size get the kernels that save dispatches
PARAMETER_CALL = "parameter"


@dataclass
class Requirements:
    """What the custom calls of the traced graphs refer to."""

    executables: dict[str, Executable] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)


@dataclass(frozen=True)
class Lowering:
    isa: Portable
    weight_bits: int
    requirements: Requirements
    tolerates_rounding: bool = False  # 8-bit activations are good enough

    def value(self, weight: Weight) -> Array:
        return self._parameter(Parameter(weight))

    def embed(self, tokens: Array, live: Array, table: Matrix) -> Array:
        kernel = Embed(self._layout(table))
        operands = [live, tokens, self._packed(table)]
        return self._call(kernel, operands, [_floats(len(tokens), table.inputs)])[0]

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
        return self._matmul(x, live, layer, norm, activation, residual)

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
        hidden = self._matmul(x, live, up, norm, activation, None, self._rows_for(down.matrix))
        return self._matmul(hidden, live, down, None, None, residual)

    def segment_attention(
        self, x: Array, live: Array, heads: Heads, rotation: Rotation | None, segments: Array | None
    ) -> Array:
        spec = replace(
            _attention_spec(heads, rotation), context="all" if segments is None else "segments"
        )
        pool = _floats(ceil_div(len(x), PAGE_ROWS) * PAGE_ROWS, heads.keys * heads.size)
        store, attend = StoreKeys(spec), Attend(self.isa, spec, short=False)
        if self.tolerates_rounding and self.weight_bits < 32 and self.isa.has_fast_pairs:
            spec, pool = replace(spec, element="i32"), _words(*pool.shape)
            store, attend = StoreRoundedKeys(spec), AttendRounded(self.isa, spec, short=False)
        shared = [live, segments, x, *(rotation or ())]
        state = self._call(store, [*shared, *self._norm(heads.key_norm)], [pool, pool])
        return self._attend(attend, heads, shared, state, len(x))

    def paged_attention(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> tuple[Array, State]:
        spec = replace(
            _attention_spec(heads, rotation),
            context="paged",
            element=f"f{8 * state[0].dtype.itemsize}",
            table_width=rows.pages.shape[1],
        )
        shared = [rows.live, rows.sequence, rows.cache_index, rows.pages, x, *rotation]
        if len(x) <= SHORT_ROWS:
            operands = [*shared, *self._norm(heads.query_norm), *self._norm(heads.key_norm)]
            result = _floats(len(x), heads.queries * heads.size)
            keys, values, y = self._call(Attend(self.isa, spec, True), operands, [result], state)
            return y, (keys, values)
        operands = [*shared, *self._norm(heads.key_norm)]
        keys, values = self._call(StoreKeys(spec), operands, [], updates=state)
        attend = Attend(self.isa, spec, short=False)
        return self._attend(attend, heads, shared, (keys, values), len(x)), (keys, values)

    def gated_delta(
        self, x: Array, rows: Rows, heads: DeltaHeads, state: State
    ) -> tuple[Array, State]:
        taps = heads.convolution.shape[0]
        spec = DeltaSpec(heads.keys, heads.values, heads.key_size, heads.value_size, taps)
        shared = [rows.live, rows.sequence, rows.cache_index, rows.slots, x]
        recent, convolved = self._call(
            Convolve(spec),
            [*shared, self.value(heads.convolution)],
            [_floats(len(x), heads.channels)],
            updates=state[:1],
        )
        decay = [self.value(heads.decay_rate), self.value(heads.decay_bias)]
        memory, y = self._call(
            DeltaRule(self.isa, spec, NormSpec(False, heads.norm.eps, False)),
            [*shared, convolved, *decay, *self._norm(heads.norm)],
            [_floats(len(x), heads.values * heads.value_size)],
            updates=state[1:],
        )
        return y, (recent, memory)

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
        shared: Array,
        residual: Array,
    ) -> Array:
        route, count = Route(up.shape[0], chosen), len(x) * chosen
        tables = [_words(1), _words(count), _words(1 + 3 * route.experts), _words(count)]
        sorted_live, sources, batches, places, shares = self._call(
            route, [live, scores], [*tables, _floats(count)]
        )
        hidden = self._rows_for(down)
        first = Product(self.isa, self._layout(up), self._rows_for(up), hidden, activation)
        second = Product(self.isa, self._layout(down), hidden, RowLayout(down.outputs))
        gather = PrepareRows(first.rows_in, gathers=True)
        [y] = self._call(gather, [sorted_live, x, sources], [_rows(count, first.rows_in)])
        for product, matrix in ((first, up), (second, down)):
            operands = [batches, y, self._packed(matrix)]
            [y] = self._call(ExpertMatmul(product), operands, [_rows(count, product.rows_out)])
        operands = [live, y, places, shares, scores, shared, residual]
        return self._call(Combine(route, x.shape[1]), operands, [_floats(*x.shape)])[0]

    def _matmul(
        self,
        x: Array,
        live: Array,
        layer: Linear,
        norm: Norm | None,
        activation: Activation | None,
        residual: Array | None,
        rows_out: RowLayout | None = None,
    ) -> Array:
        matrix, bias = layer.matrix, self.value(layer.bias) if layer.bias else None
        product = Product(
            self.isa,
            self._layout(matrix),
            self._rows_for(matrix),
            rows_out or RowLayout(matrix.outputs),
            activation,
            biased=bias is not None,
            adds_residual=residual is not None,
        )
        operands, result = [self._packed(matrix), bias, residual], _rows(len(x), product.rows_out)
        kernel: Kernel = Matmul(product, short=len(x) <= SHORT_ROWS)
        if norm or x.dtype != _rows(len(x), product.rows_in).dtype:
            if len(x) <= SHORT_ROWS:
                kernel = ShortMatmul(product, _norm_spec(norm), len(x))
                operands = [*self._norm(norm), *operands]
            else:
                x = self._prepare(x, live, product.rows_in, norm)
        return self._call(kernel, [live, x, *operands], [result])[0]

    def _prepare(self, x: Array, live: Array, layout: RowLayout, norm: Norm | None) -> Array:
        kernel = PrepareRows(layout, _norm_spec(norm))
        return self._call(kernel, [live, x, *self._norm(norm)], [_rows(len(x), layout)])[0]

    def _attend(
        self,
        kernel: Attend,
        heads: Heads,
        shared: Sequence[Array | None],
        state: Sequence[Array],
        rows: int,
    ) -> Array:
        operands = [*shared, *self._norm(heads.query_norm), *state]
        return self._call(kernel, operands, [_floats(rows, heads.queries * heads.size)])[0]

    def _layout(self, matrix: Matrix) -> MatrixLayout:
        least = {"any": 4, "fine": 8, "exact": 32}[matrix.precision]
        bits = max(least, self.weight_bits)
        return MatrixLayout(matrix.outputs, matrix.inputs, bits, matrix.gated)

    def _rows_for(self, matrix: Matrix) -> RowLayout:
        layout = self._layout(matrix)
        if layout.bits == 32:
            return RowLayout(matrix.inputs)
        if not self.isa.has_byte_dot:
            return RowLayout(matrix.inputs, "pairs", layout.zero)
        zero = 0 if self.isa.byte_dot_is_signed and layout.bits == 8 else layout.zero
        return RowLayout(matrix.inputs, "bytes" if self.tolerates_rounding else "planes", zero)

    def _norm(self, norm: Norm | None) -> list[Array]:
        return [self.value(weight) for weight in (norm.scale, norm.bias) if weight] if norm else []

    def _packed(self, matrix: Matrix) -> Array:
        return self._parameter(Parameter(matrix, self._layout(matrix)))

    def _parameter(self, parameter: Parameter) -> Array:
        name = parameter.weight.name
        known = self.requirements.parameters.setdefault(name, parameter)
        assert known == parameter, f"two different weights are named {name}"
        result = ShapeDtypeStruct(parameter.shape, parameter.dtype)
        return jax.ffi.ffi_call(f"{PARAMETER_CALL}:{name}", result)()

    def _call(
        self,
        kernel: Kernel,
        operands: Sequence[Array | None],
        results: Sequence[ShapeDtypeStruct],
        updates: Sequence[Array] = (),
    ) -> Sequence[Array]:
        """Returns the arrays of `updates`, written in place, and then the `results`."""
        executable = generate(kernel)
        self.requirements.executables[executable.symbol] = executable
        present = [operand for operand in operands if operand is not None]
        return jax.ffi.ffi_call(
            executable.symbol,
            [*(ShapeDtypeStruct(array.shape, array.dtype) for array in updates), *results],
            input_output_aliases={len(present) + i: i for i in range(len(updates))},
        )(*present, *updates)


def _attention_spec(heads: Heads, rotation: Rotation | None) -> AttentionSpec:
    return AttentionSpec(
        heads.queries,
        heads.keys,
        heads.size,
        rotated_pairs=rotation.cos.shape[1] if rotation else 0,
        norm=_norm_spec(heads.key_norm),
        gated=heads.gated,
        element="f32",
        context="all",
        window=heads.window,
    )


def _norm_spec(norm: Norm | None) -> NormSpec | None:
    return NormSpec(norm.kind == "layer", norm.eps, norm.bias is not None) if norm else None


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.float32)


def _words(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.int32)


def _rows(count: int, layout: RowLayout) -> ShapeDtypeStruct:
    return (_floats if layout.bits == 32 else _words)(count, layout.words)
