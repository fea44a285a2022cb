"""Directed cycle detection in pure Python, which is faster than SciPy for small graphs."""

import graphlib
from collections.abc import Mapping, Sequence

from sepset.utils.typing import Name

_PRUNING_PASS_COUNT = 8
"""Networks are usually listed almost in topological order, so this many passes leave nothing for `graphlib`."""


def find_directed_cycle(parents: Mapping[Name, Sequence[Name]]) -> list[Name]:
    """Return one directed cycle, with its first variable repeated at the end, or an empty list if there is none."""
    sorted_variables: set[Name] = set()  # all their ancestors are sorted too, so they are on no cycle
    pending_parents = parents
    for _ in range(_PRUNING_PASS_COUNT):
        remaining_parents = {}
        for name, parent_names in pending_parents.items():
            if sorted_variables.issuperset(parent_names):
                sorted_variables.add(name)
            else:
                remaining_parents[name] = parent_names
        if not remaining_parents:
            return []
        pending_parents = remaining_parents
    try:
        graphlib.TopologicalSorter(pending_parents).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []
