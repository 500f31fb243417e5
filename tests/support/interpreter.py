"""Runs Triton kernels under Triton's interpreter, in a process of its own.

Triton chooses between interpreting and compiling when it is imported, and other tests compile.
"""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import ml_dtypes
import numpy as np


def interpret(kernel, grid, arguments, written):
    """Gives the arrays named in `written`, as the kernel leaves them."""
    job = (kernel.fn.__module__, kernel.__name__, grid, arguments, written)
    return _process().submit(_run, *job).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    # It has no arithmetic for bf16, which ml_dtypes adds to NumPy.
    usual, builder = interpreter._get_np_dtype, interpreter.InterpreterBuilder

    def numpy_type(kind):
        is_bf16 = not isinstance(kind, tl.pointer_type) and kind.scalar == tl.bfloat16
        return np.dtype(ml_dtypes.bfloat16) if is_bf16 else usual(kind)

    def cast(_, source, kind):
        return interpreter.TensorHandle(source.data.astype(numpy_type(kind)), kind.scalar)

    interpreter._get_np_dtype, builder.cast_impl = numpy_type, cast
    np.seterr(all="ignore")  # padding holds NaN


def _run(module, name, grid, arguments, written):
    import torch

    def as_tensor(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    arrays = {key: np.array(v) for key, v in arguments.items() if isinstance(v, np.ndarray)}
    tensors = {key: as_tensor(array) for key, array in arrays.items()}
    getattr(importlib.import_module(module), name)[grid](**arguments | tensors)
    return {key: arrays[key] for key in written}
