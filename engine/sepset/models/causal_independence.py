"""Independence of causal influence: the tables and the chain factorization that noisy-OR and noisy-MAX share."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from sepset.errors import ModelError
from sepset.models.conditional import BaseConditional
from sepset.models.cpt import CPT, build_unchecked_cpt
from sepset.utils.names import NameMatcher
from sepset.utils.typing import Floats, Labels, Name

_MAX_CACHED_TABLE_STATES = 16
"""The largest number of states for which the cubic table of the maximum is cached."""


class CompactConditional(BaseConditional):
    """A conditional with independence of causal influence, whose variable is the maximum of several effects.

    Each parent independently causes some state, and so does a leak. The variable takes the highest of those states.
    """

    highest_first = False

    def build_effect_tables(self, parent_states: Sequence[Labels]) -> tuple[Floats, list[Floats]]:
        """Build the distributions of the states that the leak and each parent cause.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        leak : array of shape (state_count,)
            The distribution that the leak causes.
        effects : list of arrays of shape (parent_state_count, state_count)
            For each parent, the distribution that each of its states causes.

        Raises
        ------
        ModelError
            If the parameters do not fit `parent_states`.
        """
        raise NotImplementedError

    def find_active_states(self, parent_states: Sequence[Labels]) -> list[list[bool]]:
        """Find the states of the parents that have parameters. The other states have no effect.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        list of list of bool
            For each parent, whether each of its states has parameters.
        """
        raise NotImplementedError

    def copy_with_tables(
        self, parent_states: Sequence[Labels], leak: Floats, effects: Sequence[Floats]
    ) -> CompactConditional:
        """Build a conditional of the same form with other parameters.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.
        leak : array of shape (state_count,)
            The new distribution that the leak causes.
        effects : sequence of arrays of shape (parent_state_count, state_count)
            The new distributions that each parent causes.

        Returns
        -------
        NoisyOr or NoisyMax
            A conditional whose `build_effect_tables` returns `leak` and `effects`.
        """
        raise NotImplementedError

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Compute the full table, whose size is exponential in the number of parents.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        array of shape (assignment_count, state_count)
            A normalized row for each assignment of the parents, with the last parent changing fastest.
        """
        leak, effects = self.build_effect_tables(parent_states)
        state_count = leak.size
        rows = leak[None]
        for effect in effects:
            transition = _build_running_max_table(effect, self.highest_first).reshape(state_count, -1)
            rows = (rows @ transition).reshape(-1, state_count)
        return rows

    def factorize(self, parents: Mapping[Name, Labels], new_name: Callable[[], Name]) -> list[CPT]:
        """Decompose the conditional into a chain of running maxima, which is known as temporal transformation.

        Every chain visits its parents in the network's order, which keeps the treewidth low.

        Parameters
        ----------
        parents : mapping
            The labels of each parent, in the network's order.
        new_name : callable
            A function that returns an unused name for an auxiliary variable.

        Returns
        -------
        list of CPT
            A table for each parent. The last is for the variable itself, and the others for auxiliary variables.
        """
        leak, effects = self.build_effect_tables([parents[name] for name in self.parents])
        if not parents:
            return [CPT(self.variable, self.states, leak)]
        effects_by_parent = dict(zip(self.parents, effects, strict=True))
        chain: list[CPT] = []
        for parent in parents:
            is_last = len(chain) == len(parents) - 1
            name = self.variable if is_last else new_name()
            table = _build_running_max_table(effects_by_parent[parent], self.highest_first)
            chain_parents: tuple[Name, ...]
            if chain:
                rows = table.reshape(-1, leak.size)
                chain_parents = (chain[-1].variable, parent)
            else:  # the leak is summed out of the first table
                rows = leak @ table.swapaxes(0, 1)
                chain_parents = (parent,)
            rows.setflags(write=False)
            chain.append(build_unchecked_cpt(name, self.states, rows, chain_parents))
        return chain

    def parameter_count(self, parent_states: Sequence[Labels]) -> int:
        """Count the free parameters.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        int
            Those of one distribution for the leak, and of one for each state of each parent except one.
        """
        distribution_count = 1 + sum(len(labels) - 1 for labels in parent_states)
        return (len(self.states) - 1) * distribution_count

    def _order_values_by_label(
        self, parent: Name, labels: Labels, values: Mapping[Any, Any], default: Any
    ) -> list[Any]:
        """Return the entry of `values` for each of a parent's `labels`, or `default` where it has none."""
        matcher = NameMatcher(labels)
        ordered_values = [default] * len(labels)
        for label, value in values.items():
            matches = matcher.find_matches(label)
            if len(matches) != 1:
                raise ModelError(f"In {self.variable!r}, {matcher.describe_mismatch(label, 'state', repr(parent))}")
            ordered_values[matches[0]] = value
        return ordered_values

    def _find_specified_states(self, parent: Name, labels: Labels, values: Mapping[Any, Any]) -> list[bool]:
        """Return whether `values` has an entry for each of a parent's `labels`."""
        return self._order_values_by_label(parent, labels, dict.fromkeys(values, True), False)

    def _serialize_scope(self) -> dict[str, Any]:
        return {
            "type": type(self).__name__,
            "variable": self.variable,
            "states": list(self.states),
            "parents": list(self.parents),
        }


def build_max_table(state_count: int, highest_first: bool) -> Floats:
    """Return the array whose entry [i, j, k] is 1 if k is the higher of the states i and j, and 0 otherwise."""
    return _build_running_max_table(np.eye(state_count), highest_first)


def _build_running_max_table(effect: Floats, highest_first: bool) -> Floats:
    """Return P(new maximum | previous maximum, parent's state), with the axes (previous, parent, new).

    Probabilities are never subtracted, which avoids loss of precision in small ones.
    """
    state_count = effect.shape[1]
    if state_count <= _MAX_CACHED_TABLE_STATES:
        return effect @ _get_cached_max_table(state_count, highest_first)
    return _compute_running_max_table(effect, highest_first)


def _compute_running_max_table(effect: Floats, highest_first: bool) -> Floats:
    """Compute the running-maximum table without a cubic intermediate: the parent raises the maximum, or keeps it."""
    state_count = effect.shape[1]
    equal_mask = np.eye(state_count)
    at_most_mask = np.tri(state_count) if highest_first else np.tri(state_count).T
    lower_mask = at_most_mask - equal_mask
    return lower_mask[:, None] * effect + equal_mask[:, None] * (effect @ at_most_mask)


@cache
def _get_cached_max_table(state_count: int, highest_first: bool) -> Floats:
    return _compute_running_max_table(np.eye(state_count), highest_first)
