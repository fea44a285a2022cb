"""Serialization of the values that are sent to and from workers."""

import io
import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import cloudpickle

from sepset.errors import Unsupported

_PICKLE_PROTOCOL = 5
"""The first protocol with out-of-band buffers.

It also preserves whether an array is writable, so that the array matches the signature of an already compiled kernel.
"""


class Payload[Value]:
    """A pickled value.

    An executor handles only the bytes, so it can copy them while a task uses the deserialized value. The objects in
    `shared_objects` are stored as references, and must be passed to `deserialize`.
    """

    def __init__(self, value: Value, shared_objects: Sequence[object] = ()) -> None:
        indices_by_id = {id(shared_object): index for index, shared_object in enumerate(shared_objects)}
        buffer = io.BytesIO()
        pickler = cloudpickle.Pickler(buffer, protocol=_PICKLE_PROTOCOL)
        if indices_by_id:
            pickler.persistent_id = lambda candidate: indices_by_id.get(id(candidate))
        try:
            pickler.dump(value)
        except (TypeError, pickle.PicklingError) as error:
            raise Unsupported(
                f"The task cannot be sent to workers: {error}. Omit executor, and do not pass a Dask DataFrame."
            ) from error
        self._content = buffer.getvalue()

    def deserialize(self, shared_objects: Sequence[object] = ()) -> Value:
        """Return a new copy of the value, with references resolved in `shared_objects`."""
        if not shared_objects:
            # A file object would copy the bytes once more.
            return pickle.loads(self._content)  # type: ignore[no-any-return]
        unpickler = pickle.Unpickler(io.BytesIO(self._content))
        unpickler.persistent_load = shared_objects.__getitem__  # type: ignore[method-assign]
        return unpickler.load()  # type: ignore[no-any-return]

    @cached_property
    def value(self) -> Value:
        """The deserialized value, which all tasks in this process share."""
        return self.deserialize()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Expose the bytes as an out-of-band buffer if `protocol` allows it, which Dask transfers without a copy."""
        content = pickle.PickleBuffer(self._content) if int(protocol) >= _PICKLE_PROTOCOL else bytes(self._content)
        return object.__new__, (Payload,), {"_content": content}

    def __sizeof__(self) -> int:
        return memoryview(self._content).nbytes
