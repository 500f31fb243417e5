"""Runs a function of ops twice: on generated kernels, and by its plain-JAX meaning."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from support.emulation import EmulatedDevice, can_emulate
from vlmc import cpu
from vlmc.device import Device, zero_pages
from vlmc_compiler.iree_compile import compile_module
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.linking import link
from vlmc_compiler.lowering import Lowering, Requirements
from vlmc_compiler.targets import TARGETS, runnable_targets
from vlmc_compiler.weights_file import write_weights
from vlmc_graphs import ops
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

_NATIVE = runnable_targets()
_PLAIN = replace(_NATIVE[-1], name="portable", isa=Portable())
_FOREIGN = [t for t in TARGETS.values() if t.architecture == "aarch64" and t not in _NATIVE]
_NEEDS_QEMU = pytest.mark.skipif(not can_emulate(), reason="no qemu-aarch64 or Arm runtime")
EVERY_TARGET = pytest.mark.parametrize(
    "target",
    [*_NATIVE, _PLAIN, *(pytest.param(target, marks=_NEEDS_QEMU) for target in _FOREIGN)],
    ids=lambda target: target.name,
)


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
        return Matrix(next(self.names), shape, lambda: values, gated=gated)

    def linear(self, outputs, inputs, bias=False, gated=False):
        outputs *= 2 if gated else 1
        matrix = self.matrix(outputs, inputs, gated=gated)
        return Linear(matrix, self.weight(outputs) if bias else None)

    def norm(self, kind, width):
        bias = self.weight(width, scale=0.3) if kind == "layer" else None
        return kind and Norm(kind, 1e-5, self.weight(width, scale=0.3, around=1.0), bias)


class Compiled:
    """`cases` maps names to (function, example arguments). One module holds them all."""

    def __init__(self, cases, target, bits=32, tolerates_rounding=False, threads=2):
        self.cases, requirements, functions, self.results = cases, Requirements(), {}, {}
        with ops.lowered_by(Lowering(target.isa, bits, requirements, tolerates_rounding)):
            for name, (function, arguments) in cases.items():
                fresh = jax.jit(lambda *args, f=function: f(*args), keep_unused=True)
                lowered = fresh.lower(*arguments)
                functions[name], self.results[name] = lowered.as_text(), lowered.out_info
        with tempfile.TemporaryDirectory() as folder:
            module, weights = Path(folder, "test.vmfb"), Path(folder, "weights")
            compile_module(link("test", functions, requirements), target, module)
            write_weights(weights, requirements.parameters)
            self.module = module.read_bytes()
            self.weights = aligned(np.fromfile(weights, np.uint8))
        self.device = (Device if target.architecture == cpu.architecture() else EmulatedDevice)(
            [self.module], memoryview(self.weights), threads
        )

    def run(self, name, *arguments):
        views = self.upload(arguments or self.cases[name][1])
        shapes, tree = jax.tree.flatten(self.results[name])
        results = self.device.call(f"test.{name}", self.device.arguments(views), len(shapes))
        pairs = zip(results, shapes, strict=True)
        return tree.unflatten(self.device.read(view, dtype=s.dtype.name) for view, s in pairs)

    def upload(self, arguments):
        leaves = jax.tree.leaves(arguments)
        self.inputs = [self.device.allocate(leaf.shape, leaf.dtype.name) for leaf in leaves]
        for shared, leaf in zip(self.inputs, leaves, strict=True):
            shared.array[...] = leaf
        return [shared.view for shared in self.inputs]

    def meaning(self, name, *arguments):
        function, example = self.cases[name]
        result = jax.jit(lambda *args: function(*args))(*(arguments or example))
        return jax.tree.map(np.asarray, result)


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
