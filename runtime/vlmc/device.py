"""IREE's CPU device: worker threads, loaded modules, and arrays that both sides can see."""

import mmap
import threading
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

# The native half of `iree.runtime`, whose Python half takes longer to import than a model to load.
from iree._runtime.libs import _runtime as rt
from numpy.typing import DTypeLike, NDArray

from vlmc.manifest import WEIGHTS_SCOPE, WORKER_STACK_BYTES

_ELEMENTS = {
    "float16": rt.HalElementType.FLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
    "int32": rt.HalElementType.INT_32,
}
rt.disable_leak_checker()  # it reports, at exit, every model that is still loaded
_flags_lock = threading.Lock()  # IREE's flags are global, and a new driver reads them


class Handle:
    """An array or argument list of IREE's, which must not outlive what it points into."""

    def __init__(self, native: Any, *owners: object) -> None:
        self.native, self._owners = native, owners

    def __del__(self) -> None:
        del self.native  # before its owners, in whatever order the collector clears them


class Shared(NamedTuple):
    """One array as NumPy and IREE see it."""

    array: NDArray[Any]
    view: Handle


def zero_pages(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Aligned zeros that take no memory until they are written."""
    size = prod(shape) * np.dtype(dtype).itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return np.frombuffer(mmap.mmap(-1, size, flags), dtype).reshape(shape)


class Device:
    """Not thread-safe, though calls release the GIL."""

    def __init__(self, modules: Iterable[bytes], weights: memoryview, threads: int) -> None:
        with _flags_lock:
            rt.parse_flags(
                f"--task_topology_group_count={threads}",
                f"--task_worker_stack_size={WORKER_STACK_BYTES}",
            )
            self._device = rt.create_hal_driver("local-task").create_default_device()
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

    def has(self, function: str) -> bool:
        return function in self._functions

    def allocate(
        self, shape: Sequence[int], dtype: str, declared_shape: Sequence[int] | None = None
    ) -> Shared:
        array = zero_pages(shape, dtype)
        buffer = self._device.allocator.import_host_allocation(
            array,
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
        )
        view = rt.HalBufferView(buffer, declared_shape or shape, _ELEMENTS[dtype])
        return Shared(array, Handle(view, self, array))

    def arguments(self, views: Sequence[Handle]) -> Handle:
        packed = rt.VmVariantList(len(views))
        for view in views:
            packed.push_ref(view.native)
        return Handle(packed, self, *views)

    def call(self, function: str, arguments: Handle, outputs: int) -> list[Handle]:
        """The first `outputs` results."""
        results = rt.VmVariantList(outputs)
        self._context.invoke(self._functions[function], arguments.native, results)
        return [Handle(results.get_as_object(i, rt.HalBufferView), self) for i in range(outputs)]

    def read(self, view: Handle, rows: int | None = None, dtype: str = "float32") -> NDArray[Any]:
        """A copy of the first rows, since IREE reuses the memory of results."""
        native = view.native
        return np.array(native.map().asarray(native.shape, np.dtype(dtype))[:rows])
