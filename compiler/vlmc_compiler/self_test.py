"""Runs a target's dot products on this machine, against their JAX meaning."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

from vlmc.device import Device
from vlmc.errors import VlmcError
from vlmc.manifest import Tensor
from vlmc_compiler.iree_compile import compile_module
from vlmc_compiler.targets import Target
from vlmc_compiler.tracing import Tracer
from vlmc_compiler.weights_file import write_weights
from vlmc_graphs import ops
from vlmc_graphs.batch import Heads
from vlmc_graphs.weights import Linear, Matrix

_ROWS, _WIDTH, _HEADS = 75, 200, Heads(2, 2, 72)
# Several times what rounding the weights explains, and a fraction of what a wrong kernel gives.
_TOLERANCES = {32: 1e-4, 8: 0.05, 4: 0.4}


def self_test(target: Target, weight_bits: int) -> None:
    random = np.random.default_rng(0)
    weights = random.normal(0, _WIDTH**-0.5, (6 * _HEADS.size, _WIDTH)).astype(np.float32)
    layer = Linear(Matrix("weights", weights.shape, lambda: weights))
    rows = random.standard_normal((_ROWS, _WIDTH), np.float32)
    given = {"x": jnp.asarray(rows), "live": jnp.asarray([_ROWS], np.int32)}

    def graph(given: Mapping[str, Array]) -> dict[str, Array]:
        projected = ops.linear(given["x"], given["live"], layer)
        return {"y": ops.segment_attention(projected, given["live"], _HEADS, None, None)}

    tracer = Tracer("test", target.isa, weight_bits)
    inputs = [Tensor(name=name, dtype=x.dtype.name, shape=x.shape) for name, x in given.items()]
    entries = [tracer.trace(f"rounding_{on}", graph, inputs, on) for on in (False, True)]
    with tempfile.TemporaryDirectory() as folder:
        module, packed = Path(folder, "module"), Path(folder, "weights")
        compile_module(tracer.link(), target, module)
        write_weights(packed, tracer.requirements.parameters)
        device = Device([module.read_bytes()], np.memmap(packed, mode="r").data, threads=2)
    shared = [device.allocate(tensor.shape, tensor.dtype) for tensor in inputs]
    for (array, _), values in zip(shared, given.values(), strict=True):
        array[...] = values
    expected = np.asarray(graph(given)["y"])
    for entry in entries:
        [result] = device.call(entry.function, device.arguments([s.view for s in shared]), 1)
        error = np.linalg.norm(device.read(result) - expected) / np.linalg.norm(expected)
        if not error <= _TOLERANCES[weight_bits]:
            raise VlmcError(
                f"the {target.name} kernels are off by {error:.0%} on this CPU; "
                "please report it, and choose another --target"
            )
