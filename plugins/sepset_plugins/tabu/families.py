"""The memory and the evaluation of a search's `FamilyCache`."""

from functools import lru_cache

import numpy as np

from sepset.plugin import SearchProblem
from sepset_kernels.jit import Flags, Indices
from sepset_kernels.learning.family_cache import EVALUATED_COUNT, FAMILY_COUNT, NO_FAMILY, FamilyCache, index_families

_MAX_CACHED_GAINS = 1 << 24
_INITIAL_FAMILIES_PER_VARIABLE = 32
_FAMILIES_PER_DEADLINE_CHECK = 32


class FamilyStore:
    """The families that a search has requested from `problem`. `cache` is replaced when it grows or shrinks."""

    def __init__(self, problem: SearchProblem) -> None:
        self._problem = problem
        self._variable_count = len(problem.variables)
        self._has_time_limit = problem.options.get("time_limit") is not None
        # Eviction retains up to three graphs.
        self._max_family_count = _MAX_CACHED_GAINS // self._variable_count + 3 * self._variable_count
        self._keys = _generate_keys(self._variable_count)
        capacity = min(_INITIAL_FAMILIES_PER_VARIABLE * self._variable_count, self._max_family_count)
        self.cache = self._allocate_cache(capacity)

    @property
    def family_count(self) -> int:
        """The number of families, including the pending ones."""
        return int(self.cache.counts[FAMILY_COUNT])

    def add_families(self, children: Indices, is_parent: Flags) -> Indices:
        """Insert families that are not in the cache yet as pending, and return their indices."""
        self.reserve_families(children.size)
        start = self.family_count
        stop = start + children.size
        self.cache.children[start:stop] = children
        self.cache.is_parent[start:stop] = is_parent
        index_families(self.cache, stop)
        return np.arange(start, stop)

    def reserve_families(self, additional_count: int) -> None:
        """Ensure that a kernel can insert `additional_count` families. The indices of families do not change."""
        required_count = self.family_count + additional_count
        if required_count > self.cache.children.size:
            self._rebuild_cache(np.arange(self.family_count), 3 * required_count // 2)

    def evict_families(self, graphs: list[Indices]) -> bool:
        """If the cache is too large, remove all families but those of `graphs`, and renumber them in place.

        Return whether that happened. No family may be pending.
        """
        if self.family_count <= self._max_family_count:
            return False
        retained_families = np.unique(np.concatenate(graphs))
        self._rebuild_cache(retained_families, self.cache.children.size)
        for families in graphs:
            families[:] = retained_families.searchsorted(families)
        return True

    def evaluate_pending_families(self, is_interruptible: bool = True) -> bool:
        """Compute the scores and gains of the pending families, and return False if the deadline prevents that."""
        cache = self.cache
        evaluated_count = int(cache.counts[EVALUATED_COUNT])
        family_count = self.family_count
        has_deadline = is_interruptible and self._has_time_limit
        batch_size = _FAMILIES_PER_DEADLINE_CHECK if has_deadline else family_count
        for start in range(evaluated_count, family_count, batch_size):
            if has_deadline and self._problem.is_expired:
                return False
            batch = slice(start, min(start + batch_size, family_count))
            scores, gains = self._problem.compute_batch_gains(cache.children[batch], cache.is_parent[batch])
            cache.scores[batch] = scores
            cache.gains[batch] = gains
            np.maximum.reduce(gains, axis=1, out=cache.max_gains[batch])
        cache.counts[EVALUATED_COUNT] = family_count
        return True

    def _rebuild_cache(self, families: Indices, capacity: int) -> None:
        """Replace the cache by one that has only `families`, which are in increasing order."""
        old_cache = self.cache
        self.cache = self._allocate_cache(capacity)
        self.add_families(old_cache.children[families], old_cache.is_parent[families])
        evaluated_families = families[families < old_cache.counts[EVALUATED_COUNT]]
        evaluated_count = evaluated_families.size
        self.cache.scores[:evaluated_count] = old_cache.scores[evaluated_families]
        self.cache.max_gains[:evaluated_count] = old_cache.max_gains[evaluated_families]
        old_cache.gains.take(evaluated_families, axis=0, out=self.cache.gains[:evaluated_count], mode="clip")
        self.cache.counts[EVALUATED_COUNT] = evaluated_count

    def _allocate_cache(self, capacity: int) -> FamilyCache:
        shape = (capacity, self._variable_count)
        return FamilyCache(
            counts=np.zeros(2, np.int64),
            children=np.empty(capacity, np.int64),
            is_parent=np.empty(shape, np.bool_),
            parents=np.empty(shape, np.int32),
            scores=np.empty(capacity),
            gains=np.empty(shape),
            max_gains=np.empty(capacity),
            hashes=np.empty(capacity, np.int64),
            keys=self._keys,
            slots=np.full(2 << capacity.bit_length(), NO_FAMILY, np.int32),
        )


@lru_cache(maxsize=1)
def _generate_keys(variable_count: int) -> Indices:
    """Return the `keys` of a cache, which has no effect on the result of a search."""
    return np.random.default_rng(0).integers(1 << 62, size=(2, variable_count))
