"""IREE's CPU device: worker threads, loaded modules, and arrays that both sides can see."""

import ctypes
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

# The native half of `iree.runtime`, whose Python half takes longer to import than a model to load.
from iree._runtime.libs import _runtime as rt
from numpy.typing import DTypeLike, NDArray

from vlmc.artifact.manifest import WEIGHTS_SCOPE, WORKER_STACK_BYTES, Tensor
from vlmc.backend.cores import confining_workers
from vlmc.backend.device import Signature

_ELEMENTS = {
    "float16": rt.HalElementType.FLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
    "int32": rt.HalElementType.INT_32,
}
_TENSOR = re.compile(r"tensor<(\w+)>")
rt.disable_leak_checker()  # it reports, at exit, every model that is still loaded
_flags_lock = threading.Lock()  # IREE's flags are global, and a new driver reads them


def _abandon_inherited_devices() -> None:
    """Freeing one after a fork would wait for threads that the child does not have."""
    for device in _devices:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


_devices: weakref.WeakSet["CpuDevice"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_abandon_inherited_devices)


class _Handle:
    """An object of IREE's, which must not outlive what it points into."""

    def __init__(self, native: Any, *owners: object) -> None:
        self.native, self._owners = native, owners

    def __del__(self) -> None:
        del self.native  # before its owners, in whatever order the collector clears them


class CpuBuffer(NamedTuple):
    view: _Handle
    dtype: str
    array: NDArray[Any] | None = None  # the host's memory under the view; results have IREE's


def zero_pages(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Aligned zeros that take no memory until they are written."""
    size = prod(shape) * np.dtype(dtype).itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return np.frombuffer(mmap.mmap(-1, size, flags), dtype).reshape(shape)


class CpuDevice:
    """A `Device` whose buffers are host memory. Calls release the GIL."""

    def __init__(self, modules: Iterable[bytes], weights: memoryview, threads: int) -> None:
        with _flags_lock, confining_workers(threads):
            rt.parse_flags(
                f"--task_topology_group_count={threads}",
                f"--task_worker_stack_size={WORKER_STACK_BYTES}",
            )
            self._device = rt.create_hal_driver("local-task").create_default_device()
        _devices.add(self)
        self._weights = weights  # parameters point into it
        instance = rt.VmInstance()
        index = rt.ParameterIndex()
        index.load_from_file_handle(rt.FileHandle.wrap_memory(weights), "safetensors")
        self._modules = [rt.VmModule.copy_buffer(instance, module) for module in modules]
        support = [
            rt.create_io_parameters_module(instance, index.create_provider(scope=WEIGHTS_SCOPE)),
            rt.create_hal_module(instance, self._device),
        ]
        self._context = rt.VmContext(instance, [*support, *self._modules])
        self._functions = {
            f"{module.name}.{name}": module.lookup_function(name)
            for module in self._modules
            for name in module.function_names
        }

    def signatures(self) -> dict[str, Signature]:
        signatures = {}
        for name, function in self._functions.items():
            declaration = function.reflection.get("iree.abi.declaration")
            if declaration:  # IREE's own functions have none
                inputs, _, outputs = declaration.partition("->")
                signatures[name] = Signature(_TENSOR.findall(inputs), _TENSOR.findall(outputs))
        return signatures

    def allocate(self, tensor: Tensor) -> CpuBuffer:
        return self._share(zero_pages(tensor.shape, tensor.dtype), tensor.shape, tensor.dtype)

    def allocate_pool(self, tensor: Tensor, count: int) -> CpuBuffer:
        array = zero_pages((count, *tensor.shape), tensor.dtype)
        return self._share(array, (1, *tensor.shape), tensor.dtype)

    def write(self, buffer: CpuBuffer, values: NDArray[Any], start: int = 0) -> None:
        assert buffer.array is not None
        buffer.array[start : start + len(values)] = values

    def read(self, buffer: CpuBuffer, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        array, native = buffer.array, buffer.view.native
        if array is None:
            array = native.map().asarray(native.shape, np.dtype(buffer.dtype))
        return np.array(array[start:stop])

    def copy(self, pool: CpuBuffer, source: int, target: int) -> None:
        assert pool.array is not None
        pool.array[target] = pool.array[source]

    def bind(
        self, function: str, inputs: Sequence[CpuBuffer], outputs: Sequence[Tensor]
    ) -> Callable[[], list[CpuBuffer]]:
        arguments = _Handle(rt.VmVariantList(len(inputs)), self, *inputs)
        for buffer in inputs:
            arguments.native.push_ref(buffer.view.native)

        def call() -> list[CpuBuffer]:
            results = rt.VmVariantList(len(outputs))
            self._context.invoke(self._functions[function], arguments.native, results)
            return [
                CpuBuffer(_Handle(results.get_as_object(i, rt.HalBufferView), self), output.dtype)
                for i, output in enumerate(outputs)
            ]

        return call

    def _share(self, array: NDArray[Any], declared_shape: Sequence[int], dtype: str) -> CpuBuffer:
        buffer = self._device.allocator.import_host_allocation(
            array,
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
        )
        view = rt.HalBufferView(buffer, declared_shape, _ELEMENTS[dtype])
        return CpuBuffer(_Handle(view, self, array), dtype, array)
