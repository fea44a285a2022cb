"""Every use of numba's CUDA target and of the CUDA driver: compilation, memory, launches and CUDA graphs."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
from cuda.bindings import driver
from numba_cuda_mlir import cuda, types
from numpy.typing import DTypeLike, NDArray

from sepset_kernels.cuda.signatures import Float64Pointer, get_parameter_types

type Launch = tuple[Any, int, tuple[Any, ...]]
"""A kernel, its number of threads, and its arguments."""

_THREADS_PER_BLOCK = 256


class DeviceArray:
    """A one-dimensional, contiguous array in the GPU's memory. A slice of it is a view."""

    def __init__(self, address: int, size: int, dtype: DTypeLike, allocation: object) -> None:
        self.address = address
        self.size = size
        self.dtype = np.dtype(dtype)
        self._allocation = allocation  # frees the memory once no view references it

    def __getitem__(self, entries: slice) -> DeviceArray:
        start, stop, _ = entries.indices(self.size)
        return DeviceArray(self.address + start * self.dtype.itemsize, stop - start, self.dtype, self._allocation)

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """Return the same bytes as an array of another type."""
        size = self.size * self.dtype.itemsize // np.dtype(dtype).itemsize
        return DeviceArray(self.address, size, dtype, self._allocation)


class DeviceKernel:
    """A kernel that is compiled on first use, and whose machine code is cached on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        parameter_types = get_parameter_types(function)
        self.argument_types = tuple(
            types.CPointer(getattr(types, name)) if is_pointer else getattr(types, name)
            for name, is_pointer in parameter_types
        )
        self.argument_ctypes = tuple(
            ctypes.c_double if parameter_type == ("float64", False) else ctypes.c_longlong
            for parameter_type in parameter_types
        )

    @cached_property
    def handle(self) -> Any:
        """The driver's handle of the machine code.

        Launches bypass numba's dispatcher, which takes far longer than the driver, and warns about small grids.
        """
        _activate_context()
        dispatcher = cuda.jit(types.void(*self.argument_types), cache=True, annotations_as_signatures=False)(
            self.function
        )
        [compilation] = dispatcher.overloads.values()
        module = _check_status(driver.cuModuleLoadData(compilation.metadata["cubin"]))
        return _check_status(driver.cuModuleGetFunction(module, compilation.metadata["func_name"].encode()))


def device_kernel(function: Callable[..., None]) -> DeviceKernel:
    """Declare `function` as a kernel. Its annotations must be `int`, `float` or those of `signatures`."""
    return DeviceKernel(function)


def device_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from kernels."""
    return cast(Function, cuda.jit(device=True, forceinline=True, annotations_as_signatures=False)(function))


@device_function
def offset_pointer(pointer: Any, offset: int) -> Any:
    """Return a pointer to `pointer[offset]`."""
    return pointer + offset


@device_function
def get_thread_index() -> int:
    """Return the index of this thread. A launch rounds the number of threads up, so each kernel checks it."""
    return np.int64(cuda.blockIdx.x) * _THREADS_PER_BLOCK + cuda.threadIdx.x  # type: ignore[no-any-return]


@device_function
def update_maximum(maxima: Float64Pointer, index: int, value: float) -> None:
    """Raise `maxima[index]` to at least `value`, atomically. The read bypasses the multiprocessor's stale cache."""
    if value > cuda.ldcg(maxima, index):
        cuda.atomic.max(cuda.carray(maxima + index, 1), 0, value)


def is_gpu_available() -> bool:
    """Return whether the driver, a GPU and the compiler's libraries are all present."""
    return bool(cuda.is_available()) and len(cuda.gpus) > 0


def get_free_memory() -> int:
    """Return the unallocated bytes of the GPU."""
    _activate_context()
    status, free_bytes, _ = driver.cuMemGetInfo()
    return int(_check_status((status, free_bytes)))


class _Resource:
    """A handle of the driver, which `release` frees once this object is unreferenced."""

    def __init__(self, handle: Any, release: Callable[[Any], Any]) -> None:
        self.handle = handle
        weakref.finalize(self, _release_resource, handle, release).atexit = False


class Stream:
    """An ordered queue of copies and launches. Streams run concurrently, and each belongs to one thread at a time."""

    def __init__(self) -> None:
        _activate_context()
        # A stream that synchronized with the default one could not record a graph while other threads use the GPU.
        self._handle = _check_status(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._resource = _Resource(self._handle, driver.cuStreamDestroy)

    def allocate_array(self, size: int, dtype: DTypeLike = np.float64) -> DeviceArray:
        """Return an uninitialized array, or raise `MemoryError`."""
        byte_count = int(size) * np.dtype(dtype).itemsize
        _activate_context()
        results = driver.cuMemAlloc(max(byte_count, 1))
        if results[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"The GPU has no room for {byte_count:,} more bytes.")
        address = int(_check_status(results))
        return DeviceArray(address, int(size), dtype, _Resource(address, driver.cuMemFree))

    def upload_array(self, values: NDArray[Any]) -> DeviceArray:
        """Return a flat copy of `values` on the GPU."""
        array = self.allocate_array(values.size, values.dtype)
        self.write_array(array, values)
        return array

    def write_array(self, array: DeviceArray, values: NDArray[Any]) -> None:
        """Copy `values`, converted to the type of `array`, to its start."""
        assert values.size <= array.size
        values = np.ascontiguousarray(values, array.dtype)
        _activate_context()
        if values.size:  # the driver has read pageable memory by the time that the call returns
            _check_status(driver.cuMemcpyHtoDAsync(array.address, values.ctypes.data, values.nbytes, self._handle))

    def read_array(self, array: DeviceArray) -> NDArray[Any]:
        """Wait for the queued work, and return a copy of `array`."""
        out = np.empty(array.size, array.dtype)
        _activate_context()
        if out.size:
            _check_status(driver.cuMemcpyDtoHAsync(out.ctypes.data, array.address, out.nbytes, self._handle))
        self.synchronize()
        return out

    def clear_array(self, array: DeviceArray) -> None:
        """Set every byte of `array` to zero."""
        _activate_context()
        if array.size:
            _check_status(driver.cuMemsetD8Async(array.address, 0, array.size * array.dtype.itemsize, self._handle))

    def launch_kernel(self, kernel: DeviceKernel, thread_count: int, arguments: tuple[Any, ...]) -> None:
        """Queue at least `thread_count` threads of `kernel`. Each argument is a `DeviceArray`, an int or a float."""
        if thread_count == 0:
            return
        grid_shape = (-(-int(thread_count) // _THREADS_PER_BLOCK), 1, 1)
        block_shape = (_THREADS_PER_BLOCK, 1, 1)
        values = tuple([argument.address if type(argument) is DeviceArray else argument for argument in arguments])
        parameters = (values, kernel.argument_ctypes)
        _activate_context()
        _check_status(driver.cuLaunchKernel(kernel.handle, *grid_shape, *block_shape, 0, self._handle, parameters, 0))

    def record_launches(self, launches: Iterable[Launch]) -> Callable[[], None]:
        """Return a function that queues `launches` as one CUDA graph."""
        launches = list(launches)
        for kernel, _, _ in launches:
            kernel.handle  # noqa: B018  (loads it before the capture)
        _activate_context()
        relaxed_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # permits allocating and freeing
        _check_status(driver.cuStreamBeginCapture(self._handle, relaxed_mode))
        try:
            for launch in launches:
                self.launch_kernel(*launch)
        finally:
            graph = _Resource(_check_status(driver.cuStreamEndCapture(self._handle)), driver.cuGraphDestroy)
        executable_handle = _check_status(driver.cuGraphInstantiate(graph.handle, 0))
        return partial(_launch_graph, _Resource(executable_handle, driver.cuGraphExecDestroy), self._resource, launches)

    def synchronize(self) -> None:
        """Wait for the queued work, without the GIL."""
        _activate_context()
        _check_status(driver.cuStreamSynchronize(self._handle))


def _launch_graph(graph: _Resource, stream: _Resource, _launches: list[Launch]) -> None:
    """Queue a graph. The launches keep the arrays alive, of which it has only the addresses."""
    _activate_context()
    _check_status(driver.cuGraphLaunch(graph.handle, stream.handle))


@cache
def _get_context() -> Any:
    """Return the primary context of the first GPU, which numba and other libraries share."""
    _check_status(driver.cuInit(0))
    return _check_status(driver.cuDevicePrimaryCtxRetain(_check_status(driver.cuDeviceGet(0))))


def _activate_context() -> None:
    """Make the GPU's context that of the calling thread."""
    _check_status(driver.cuCtxSetCurrent(_get_context()))


def _release_resource(handle: Any, release: Callable[[Any], Any]) -> None:
    """Free a handle, on any thread. Errors are ignored, since every call fails in a forked process."""
    driver.cuCtxSetCurrent(_get_context())
    release(handle)


def _check_status(results: tuple[Any, ...]) -> Any:
    """Return the value that a driver function returned after its status, or raise `RuntimeError`."""
    if results[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The CUDA driver reported {results[0].name}.")
    return results[-1]
