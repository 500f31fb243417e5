"""Cuts a decoder into stages, each of which holds only its own weights in memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vlmc_compiler.calibration.taps import Taps
from vlmc_graphs import ops
from vlmc_graphs.batch import Rows
from vlmc_graphs.decoder import Decoder
from vlmc_graphs.layers import Mixer
from vlmc_graphs.lowering import lowered_by
from vlmc_graphs.weights import Matrix, Norm, Values


class Context(NamedTuple):
    """What a stage needs of a batch, beside its rows."""

    cache_index: Values
    position: Values


Graph = Callable[[Array, Context], Array]


def decoder_graphs(decoder: Decoder) -> Iterator[Graph]:
    """Each layer's two halves, and then the norm before the head."""
    for layer in decoder.layers:
        yield partial(_mix, decoder, layer.mixer)
        yield partial(_feed_forward, layer.feed_forward)
    yield partial(_normalize, decoder.norm)


def _all_rows(x: Array) -> Array:
    return jnp.array([len(x)])


def _mix(decoder: Decoder, mixer: Mixer, x: Array, context: Context) -> Array:
    """`Taps` reads neither pages nor state."""
    first = jnp.zeros(len(x), jnp.int32)
    cache_index, position = jnp.asarray(context.cache_index), jnp.asarray(context.position)
    rows = Rows(_all_rows(x), first, cache_index, position, pages=first, slots=first)
    return mixer(x, rows, decoder.rope(position), (first, first))[0]


def _feed_forward(block: Callable[[Array, Array], Array], x: Array, context: Context) -> Array:
    return block(x, _all_rows(x))


def _normalize(norm: Norm, x: Array, context: Context) -> Array:
    return ops.normalize(x, _all_rows(x), norm)


class Stage:
    """A graph with its weights loaded. `compiled` lets layers of one shape share their code."""

    def __init__(self, graph: Graph, x: Values, context: Context, compiled: dict[str, Any]) -> None:
        self._graph, self._compiled = graph, compiled
        self._functions: dict[Callable[..., Any], Any] = {}
        found = Taps()
        jax.eval_shape(partial(self._run, found), x, context)
        self.matrices: list[Matrix] = [product.matrix for product in found.products]
        self._output_shapes = [product.outputs.shape for product in found.products]
        self._values = [jnp.asarray(weight.load()).astype(np.float32) for weight in found.weights]

    def forward(self, x: Values, context: Context) -> tuple[Values, list[Values]]:
        """The result, and the inputs of each product."""
        return self._call(self._forward, x, context)  # type: ignore[no-any-return]

    def backward(
        self, x: Values, context: Context, gradient: Values
    ) -> tuple[Values, list[Values]]:
        """The gradient at `x`, and for each product what noise in its weights would cost.

        That cost is the loss's variance, were each weight given noise as large as its row's RMS.
        """
        return self._call(self._backward, x, context, gradient)  # type: ignore[no-any-return]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function not in self._functions:
            # Not the method itself, whose weights JAX's caches would keep alive.
            lowered = jax.jit(partial(function)).lower(self._values, *arguments)
            if (text := lowered.as_text()) not in self._compiled:
                self._compiled[text] = lowered.compile()
            self._functions[function] = self._compiled[text]
        return jax.tree.map(np.asarray, self._functions[function](self._values, *arguments))

    def _run(self, taps: Any, x: Array, context: Context) -> Array:
        with lowered_by(taps):
            return self._graph(x, context)

    def _forward(self, values: Sequence[Array], x: Array, context: Context) -> Any:
        taps = Taps(values)
        return self._run(taps, x, context), [product.inputs for product in taps.products]

    def _backward(
        self, values: Sequence[Array], x: Array, context: Context, gradient: Array
    ) -> Any:
        def probed(x: Array, probes: Sequence[Array]) -> Any:
            taps = Taps(values, probes)
            y = self._run(taps, x, context)
            return y, [(product.inputs, taps.value(product.matrix)) for product in taps.products]

        probes = [jnp.zeros(shape) for shape in self._output_shapes]
        _, pull_back, products = jax.vjp(probed, x, probes, has_aux=True)
        at_x, at_outputs = pull_back(gradient)
        costs = []
        for (inputs, weights), at_output in zip(products, at_outputs, strict=True):
            row_power = (
                jnp.square(weights).mean(axis=-1).reshape(-1, weights.shape[-2]).mean(axis=0)
            )
            costs.append(
                jnp.vdot(jnp.square(at_output) @ row_power, jnp.square(inputs).sum(axis=-1))
            )
        return at_x, costs

    def close(self) -> None:
        """JAX's caches may still refer to this stage."""
        self._values.clear()
