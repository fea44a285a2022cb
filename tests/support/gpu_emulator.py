"""A replacement for `sepset_kernels.cuda.runtime` that runs the GPU kernels' source on the CPU, with bounds checks.

Threads run one at a time in descending order, including the surplus threads of the last block. New arrays are filled
with a pattern that is neither zero nor a plausible value, so a read of uninitialized memory changes the result.
"""

import numba
import numpy as np
from numba.extending import intrinsic

from sepset_kernels.cuda.signatures import get_parameter_types

type DeviceArray = np.ndarray
type Launch = tuple

_THREADS_PER_BLOCK = 256
_thread_index = np.zeros(1, np.int64)
_THREAD_INDEX_ADDRESS = _thread_index.ctypes.data

free_bytes = 2 * 10**9
"""The emulated memory, which tests may lower."""


def device_function(function):
    return numba.njit(function, boundscheck=True, error_model="numpy")


class DeviceKernel:
    def __init__(self, function):
        self.parameter_types = get_parameter_types(function)
        self.dispatcher = device_function(function)


device_kernel = DeviceKernel


@device_function
def offset_pointer(pointer, offset):
    return pointer[offset:]


@intrinsic
def _get_thread_index_pointer(_):
    pointer_type = numba.types.CPointer(numba.int64)

    def generate_code(context, builder, signature, arguments):
        address = context.get_constant(numba.uint64, _THREAD_INDEX_ADDRESS)
        return builder.inttoptr(address, context.get_value_type(pointer_type))

    return pointer_type(), generate_code


@device_function
def get_thread_index():
    return _get_thread_index_pointer()[0]


@device_function
def update_maximum(maxima, index, value):
    maxima[index] = max(maxima[index], value)


@numba.njit
def _run_threads(kernel, thread_count, arguments):
    for thread_index in range(thread_count - 1, -1, -1):
        _get_thread_index_pointer()[0] = thread_index
        kernel(*arguments)


def is_gpu_available():
    return True


def get_free_memory():
    return free_bytes


class Stream:
    def allocate_array(self, size, dtype=np.float64):
        byte_count = int(size) * np.dtype(dtype).itemsize
        if byte_count > free_bytes:
            raise MemoryError(f"The GPU has no room for {byte_count:,} more bytes.")
        return np.full(byte_count, 0x7F, np.uint8).view(dtype)

    def upload_array(self, values):
        array = self.allocate_array(values.size, values.dtype)
        self.write_array(array, values)
        return array

    def write_array(self, array, values):
        array[: values.size] = values.ravel()

    def read_array(self, array):
        return array.copy()

    def clear_array(self, array):
        array.view(np.uint8).fill(0)

    def launch_kernel(self, kernel, thread_count, arguments):
        for argument, (dtype_name, is_pointer) in zip(arguments, kernel.parameter_types, strict=True):
            if is_pointer:
                assert (argument.dtype.name, argument.ndim) == (dtype_name, 1)
            else:
                assert type(argument) is {"int64": int, "float64": float}[dtype_name]
        block_count = -(-int(thread_count) // _THREADS_PER_BLOCK)
        _run_threads(kernel.dispatcher, block_count * _THREADS_PER_BLOCK, arguments)

    def record_launches(self, launches):
        recorded_launches = list(launches)

        def replay_launches():
            for launch in recorded_launches:
                self.launch_kernel(*launch)

        return replay_launches

    def synchronize(self):
        pass
