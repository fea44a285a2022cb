"""Suspending the cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable collection during a `with` block that allocates many long-lived objects, such as a large import."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() == 0:
            # This moves the objects to the oldest generation, without the collections that would promote them.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
