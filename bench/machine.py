"""This machine's read bandwidth and arithmetic peak, from loops that do nothing else."""

import time
from dataclasses import dataclass

import numpy as np
from jax import ShapeDtypeStruct

from contenders import THREADS
from support.kernels import Compiled, described
from vlmc_compiler.codegen.emitter import Kernel
from vlmc_compiler.codegen.values import LANES, WORDS
from vlmc_compiler.targets import host_target

_BLOCKS, _BLOCK_WORDS = 64, 3 << 20  # 800 MB, far more than any cache
_TURNS, _SUMS = 1 << 18, 12
_OPERATIONS = {"f32": 2, "int16": 4, "int8": 8}  # for each lane


@dataclass(frozen=True)
class Read(Kernel):
    name = "read"

    def pieces(self, rows):
        return _BLOCKS

    def emit(self, k):
        x, out = k.input("x", "i32"), k.output("y", "i32")
        for block in k.share(_BLOCKS):
            total, start = k.variable(k.constant(0, WORDS)), block * _BLOCK_WORDS
            for at in k.range(start, start + _BLOCK_WORDS, LANES, [total]):
                x.prefetch(at + 1024)
                total.set(total.value + x.load(at))
            out.store(block * LANES, total.value)


@dataclass(frozen=True)
class Multiply(Kernel):
    name = "multiply"
    form: str

    def pieces(self, rows):
        return _BLOCKS

    def emit(self, k):
        x, out, isa = k.input("x", "i32"), k.output("y", "i32"), host_target().isa
        for block in k.share(_BLOCKS):
            a = x.load(0).to("f32") if self.form == "f32" else x.load(0)
            sums = [k.variable(a + n) for n in range(_sums())]
            for _ in k.range(0, _TURNS, 1, sums):
                for total in sums:  # each depends on its last result, so none can be hoisted
                    if self.form == "f32":
                        total.set(a.fma(a, total.value))
                    else:
                        dot = isa.dot_bytes if self.form == "int8" else isa.dot_pairs
                        total.set(dot(total.value, total.value, a))
            results = [total.value.bits_as("i32") for total in sums]
            out.store(block * LANES, sum(results[1:], results[0]))


def _sums():
    return min(_SUMS, host_target().isa.accumulators + 2)


class Machine:
    def __init__(self):
        forms = ["f32", "int8" if host_target().isa.byte_dot else "int16"]
        kernels = {"read": Read()} | {form: Multiply(form) for form in forms}
        x = np.broadcast_to(np.int32(1), (_BLOCKS * _BLOCK_WORDS,))
        result = ShapeDtypeStruct((_BLOCKS * LANES,), np.int32)

        def dispatching(kernel):
            return lambda calls, x: calls.dispatch(kernel, 1, x=x, y=result)["y"]

        cases = {name: (dispatching(kernel), (x,)) for name, kernel in kernels.items()}
        compiled = Compiled(cases, host_target(), threads=THREADS, takes_calls=True)
        inputs, outputs = compiled.upload((x,)), [described(result)]
        self._calls = {n: compiled.device.bind(f"test.{n}", inputs, outputs) for n in kernels}
        self._forms = forms

    def bandwidth(self):
        """Bytes a second."""
        return 4 * _BLOCKS * _BLOCK_WORDS / self._seconds("read", 10)

    def peaks(self):
        """Operations a second, by type."""
        lanes = _BLOCKS * _TURNS * _sums() * LANES
        return {form: lanes * _OPERATIONS[form] / self._seconds(form, 5) for form in self._forms}

    def _seconds(self, name, calls):
        start = time.perf_counter()
        for _ in range(calls):
            self._calls[name]()
        return (time.perf_counter() - start) / calls
