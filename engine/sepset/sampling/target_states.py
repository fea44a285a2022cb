"""The joint states whose probabilities a query requests."""

from typing import Any, NamedTuple

import numpy as np

from sepset import queries
from sepset.models.base import Model
from sepset.utils.typing import Indices


class VariableGroups(NamedTuple):
    """Groups of variables whose joint states are counted. The joint states of all groups are concatenated."""

    starts: Indices
    """(group_count + 1,): the start of each group in `variables`."""
    variables: Indices
    """(slot_count,)"""
    sizes: Indices
    """(slot_count,): the state count of each item of `variables`."""
    joint_state_count: int

    @classmethod
    def from_query(cls, model: Model, query: Any) -> VariableGroups:
        """Create a group for each factor for `ExpectedCounts`, one for a `Joint`, and otherwise one for each target."""
        if isinstance(query, queries.ExpectedCounts):
            form = model.arrays
            sizes = form.sizes[form.scope_variables]
            return cls(form.scope_starts, form.scope_variables, sizes, int(form.cell_starts()[-1]))
        variables = get_target_indices(model, query)
        sizes = model.domain.sizes[variables]
        if isinstance(query, queries.Joint):
            return cls(np.array([0, variables.size]), variables, sizes, int(sizes.prod()))
        return cls(np.arange(variables.size + 1), variables, sizes, int(sizes.sum()))


def get_target_indices(model: Model, query: Any) -> Indices:
    """Return the indices of the query's targets, or of all variables if it names none."""
    return np.array(query.targets, np.int64) if query.targets else np.arange(len(model.domain))


def repeat_draws(draws: Any, filled_count: int) -> None:
    """Fill the last axis of `draws` by repeating its first `filled_count` entries.

    This is the fallback when the budget ends early. The caller marks the result as not converged.
    """
    while 0 < filled_count < draws.shape[-1]:
        copied_count = min(filled_count, draws.shape[-1] - filled_count)
        draws[..., filled_count : filled_count + copied_count] = draws[..., :copied_count]
        filled_count += copied_count
