"""A hash table of the families that a structure search has requested, with their scores and gains.

A family is a child with a set of parents, and is identified by its row in the table. It is *pending* from its insertion
until the caller has written its score and gains.
"""

from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Codes, Flags, Floats, Indices, get_pointer, helper, kernel

FAMILY_COUNT = 0
EVALUATED_COUNT = 1
NO_FAMILY = -1


class FamilyCache(NamedTuple):
    """The arrays of the table. The families from `counts[EVALUATED_COUNT]` on are pending."""

    counts: Indices
    """(2,): `FAMILY_COUNT` and `EVALUATED_COUNT`."""
    children: Indices
    """(capacity,)."""
    is_parent: Flags
    """(capacity, variable_count)."""
    parents: Codes
    """(capacity, variable_count): the number of parents, followed by their indices."""
    scores: Floats
    """(capacity,)."""
    gains: Floats
    """(capacity, variable_count): the gain of adding or removing each parent, or -inf if that is not allowed."""
    max_gains: Floats
    """(capacity,): the maximum of each row of `gains`."""
    hashes: Indices
    """(capacity,): the Zobrist hash, which is the exclusive or of the keys of the child and of the parents."""
    keys: Indices
    """(2, variable_count): the random keys of each variable as a child and as a parent."""
    slots: Codes
    """(slot_count,): a family or `NO_FAMILY`, by linear probing. The size is a power of two above `capacity`."""


@kernel(interpretable=True)
def index_families(cache: FamilyCache, family_count: int) -> None:
    """Insert the rows of `children` and `is_parent` that the caller has written, up to `family_count`."""
    for _ in range(cache.counts[FAMILY_COUNT], family_count):
        _index_next_family(cache)


@helper
def find_neighbor(cache: FamilyCache, family: int, variable: int) -> int:
    """Return the family that differs from `family` by the parent `variable`, or `NO_FAMILY` if it is not in `cache`."""
    variable_count = cache.is_parent.shape[1]
    is_parent = get_pointer(cache.is_parent, family * variable_count)
    neighbor_hash = cache.hashes[family] ^ cache.keys[1, variable]
    slot = neighbor_hash & (cache.slots.size - 1)
    while cache.slots[slot] != NO_FAMILY:
        candidate = int(np.int64(cache.slots[slot]))
        if cache.hashes[candidate] == neighbor_hash and cache.children[candidate] == cache.children[family]:
            is_candidate_parent = get_pointer(cache.is_parent, candidate * variable_count)
            difference_count = 0
            for other_variable in range(variable_count):
                difference_count += is_parent[other_variable] != is_candidate_parent[other_variable]
            if difference_count == 1 and is_parent[variable] != is_candidate_parent[variable]:
                return candidate
        slot = (slot + 1) & (cache.slots.size - 1)
    return NO_FAMILY


@helper
def request_neighbor(cache: FamilyCache, family: int, variable: int) -> int:
    """Return the family that differs from `family` by the parent `variable`, and insert it as pending if it is new."""
    neighbor = find_neighbor(cache, family, variable)
    if neighbor == NO_FAMILY:
        neighbor = cache.counts[FAMILY_COUNT]
        cache.children[neighbor] = cache.children[family]
        for other_variable in range(cache.is_parent.shape[1]):
            cache.is_parent[neighbor, other_variable] = cache.is_parent[family, other_variable]
        cache.is_parent[neighbor, variable] = not cache.is_parent[family, variable]
        _index_next_family(cache)
    return neighbor


@helper
def _index_next_family(cache: FamilyCache) -> None:
    """Insert the first row of `children` and `is_parent` that is not in the table yet."""
    family = cache.counts[FAMILY_COUNT]
    cache.counts[FAMILY_COUNT] += 1
    family_hash = cache.keys[0, cache.children[family]]
    parent_count = 0
    for variable in range(cache.is_parent.shape[1]):
        if cache.is_parent[family, variable]:
            family_hash ^= cache.keys[1, variable]
            parent_count += 1
            cache.parents[family, parent_count] = variable
    cache.parents[family, 0] = parent_count
    cache.hashes[family] = family_hash
    slot = family_hash & (cache.slots.size - 1)
    while cache.slots[slot] != NO_FAMILY:
        slot = (slot + 1) & (cache.slots.size - 1)
    cache.slots[slot] = family
