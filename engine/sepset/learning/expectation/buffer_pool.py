"""A pool of scratch buffers that the shards of a fit reuse.

A Dask worker returns freed memory to the operating system immediately, and mapping it again takes a fifth of a pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

import numpy as np

from sepset.utils.typing import Floats

_shared_pools: WeakValueDictionary[None, BufferPool] = WeakValueDictionary()


class BufferPool:
    """A pool that holds as many buffers as threads have used concurrently."""

    def __init__(self) -> None:
        self._free_buffers: list[Floats] = []

    @classmethod
    def get_shared_pool(cls) -> BufferPool:
        """Return the pool of this process. Its memory is freed once nothing references it."""
        return _shared_pools.setdefault(None, cls())

    @contextmanager
    def acquire_buffer(self, size: int) -> Iterator[Floats]:
        """Yield an uninitialized array of `size` floats, and return it to the pool on exit."""
        buffer = np.empty(0)
        with suppress(IndexError):
            buffer = self._free_buffers.pop()
        if buffer.size < size:
            buffer = np.empty(size)
        yield buffer[:size]
        self._free_buffers.append(buffer)
