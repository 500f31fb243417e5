"""Runs a function of ops twice: on generated kernels, and by its plain-JAX meaning."""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from support.emulation import EmulatedDevice, can_emulate
from vlmc.artifact import cpu
from vlmc.artifact.manifest import Tensor
from vlmc.backend.cpu_device import CpuDevice, zero_pages
from vlmc_compiler.codegen.calls import Calls
from vlmc_compiler.codegen.iree import compile_cached
from vlmc_compiler.codegen.linking import link
from vlmc_compiler.targets import TARGETS, runnable_targets
from vlmc_compiler.weights.file import write_weights
from vlmc_compiler.weights.recipe import QuantRecipe
from vlmc_graphs.lowering import lowered_by
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

_NATIVE = runnable_targets()
_FOREIGN = [t for t in TARGETS.values() if t.architecture == "aarch64" and t not in _NATIVE]
_NEEDS_QEMU = pytest.mark.skipif(not can_emulate(), reason="no qemu-aarch64 or Arm runtime")
EVERY_TARGET = pytest.mark.parametrize(
    "target",
    [
        *_NATIVE,
        *(pytest.param(target, marks=[_NEEDS_QEMU, pytest.mark.slow]) for target in _FOREIGN),
    ],
    ids=lambda target: target.name,
)


_QUANTS = {32: "f32", 8: "q8", 4: "q4"}


class Random:
    def __init__(self, seed=0, bits=8):
        self.extreme = 127 if bits > 4 else -8
        self.rng = np.random.default_rng(seed)
        self.names = (f"w{i}" for i in itertools.count())

    def floats(self, *shape, scale=1.0):
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def weight(self, *shape, scale=1.0, around=0.0):
        values = self.floats(*shape, scale=scale) + around
        return Weight(next(self.names), shape, lambda: values)

    def matrix(self, *shape, gated=False):
        """Values that its bits hold exactly, so that a kernel can be held to a tight bound."""
        levels = self.rng.integers(1 - abs(self.extreme), abs(self.extreme), shape).astype(
            np.float32
        )
        levels[..., ::64] = self.extreme
        scales = 2.0 ** self.rng.integers(-2, 1, (*shape[:-1], -(-shape[-1] // 64)))
        unit = 2.0 ** round(np.log2(shape[-1] ** -0.5 * 3 / abs(self.extreme)))
        values = (levels * scales.repeat(64, -1)[..., : shape[-1]] * unit).astype(np.float32)
        return Matrix(next(self.names), shape, lambda: values, gated=gated, role="mlp_up")

    def linear(self, outputs, inputs, bias=False, gated=False):
        outputs *= 2 if gated else 1
        matrix = self.matrix(outputs, inputs, gated=gated)
        return Linear(matrix, self.weight(outputs) if bias else None)

    def norm(self, kind, width):
        bias = self.weight(width, scale=0.3) if kind == "layer" else None
        return kind and Norm(kind, 1e-5, self.weight(width, scale=0.3, around=1.0), bias)


class Compiled:
    """`cases` maps names to (function, example arguments). One module holds them all.

    With `takes_calls`, a function gets a `Calls` before its arguments, to dispatch kernels with.
    """

    def __init__(
        self, cases, target, bits=32, int8_activations=False, threads=2, takes_calls=False
    ):
        self.cases, calls, functions, self.results = cases, Calls(), {}, {}
        with lowered_by(target.lowering(QuantRecipe(_QUANTS[bits]), calls, int8_activations)):
            for name, (function, arguments) in cases.items():
                bound = partial(function, calls) if takes_calls else partial(function)
                fresh = jax.jit(bound, keep_unused=True)
                lowered = fresh.lower(*arguments)
                functions[name], self.results[name] = lowered.as_text(), lowered.out_info
        self.module = compiled_module(link("test", functions, calls), target)
        with tempfile.NamedTemporaryFile() as weights:
            write_weights(Path(weights.name), calls.parameters)
            self.weights = aligned(np.fromfile(weights.name, np.uint8))
        kind = CpuDevice if target.architecture == cpu.architecture() else EmulatedDevice
        self.device = kind([self.module], memoryview(self.weights), threads)

    def run(self, name, *arguments):
        shapes, tree = jax.tree.flatten(self.results[name])
        inputs = self.upload(arguments or self.cases[name][1])
        results = self.device.bind(f"test.{name}", inputs, [*map(described, shapes)])()
        return tree.unflatten(map(self.device.read, results))

    def upload(self, arguments):
        leaves = jax.tree.leaves(arguments)
        buffers = [self.device.allocate(described(leaf)) for leaf in leaves]
        for buffer, leaf in zip(buffers, leaves, strict=True):
            self.device.write(buffer, leaf)
        return buffers

    def meaning(self, name, *arguments):
        function, example = self.cases[name]
        result = jax.jit(lambda *args: function(*args))(*(arguments or example))
        return jax.tree.map(np.asarray, result)


def compiled_module(source, target):
    cache = os.environ.get("VLMC_MODULE_CACHE")
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "test.vmfb")
        compile_cached(source, target, module, False, cache and Path(cache))
        return module.read_bytes()


def described(array):
    return Tensor(name="unnamed", dtype=array.dtype.name, shape=array.shape)


def aligned(array):
    copy = zero_pages(array.shape, array.dtype)
    copy[...] = array
    return copy


def live(count):
    return np.array([count], np.int32)


def assert_rows_close(actual, expected, tolerance):
    """Row by row, so that one dropped row among thousands fails."""
    error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.all(error <= tolerance), f"row {np.argmax(error)} is off by {np.max(error):.1e}"
