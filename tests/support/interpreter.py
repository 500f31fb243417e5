"""Runs Triton kernels under Triton's interpreter, in a process of its own.

Triton chooses between interpreting and compiling when it is imported, and other tests compile.
"""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache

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
    np.seterr(all="ignore")  # padding holds NaN


def _run(module, name, grid, arguments, written):
    import torch

    arrays = {key: np.array(v) for key, v in arguments.items() if isinstance(v, np.ndarray)}
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    getattr(importlib.import_module(module), name)[grid](**arguments | tensors)
    return {key: arrays[key] for key in written}
