"""Detection of a hidden Markov model in the plates of a Bayesian network."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import sepset as ss
from sepset.plugin import Declined

if TYPE_CHECKING:
    from sepset_kernels.jit import Floats

_NOT_AN_HMM = Declined(
    "it needs plates with one chain of discrete states, and other variables that depend on those alone"
)


class HMMStructure(NamedTuple):
    """The plate variables of a hidden Markov model, and their tables. The chain runs along the innermost plate."""

    state_variable: Any
    initial_probabilities: Floats
    """(state_count,)"""
    transitions: Floats
    """(state_count, state_count)"""
    emissions: list[tuple[Any, Floats]]
    """Each output variable, with its table: (state_count, label_count), or (state_count, 2) means and sds."""


def detect_hmm(model: ss.Model) -> HMMStructure | Declined:
    """Return the structure of `model` as a hidden Markov model, or the reason why it is not one."""
    if not isinstance(model, ss.BayesianNetwork) or model.plate_layout is None or not model.plate_layout.is_regular:
        return _NOT_AN_HMM
    conditionals = list(zip(model.plate_layout.templates, model.tables, strict=True))
    roots = [(template, table) for template, table in conditionals if not template.parents]
    if len(roots) != 1:
        return _NOT_AN_HMM
    root_template, root_table = roots[0]
    state_variable = root_template.plate_variable
    if not state_variable.labels or not state_variable.shape:
        return _NOT_AN_HMM

    emission_lags = (0,) * len(state_variable.shape)
    transition_lags = (*emission_lags[:-1], 1)
    transition_tables = []
    emissions = []
    for template, table in conditionals:
        if not template.parents:
            continue
        variable = template.plate_variable
        expected_lags = transition_lags if variable is state_variable else emission_lags
        parents = [(parent.plate_variable, parent.lags) for parent in template.parents]
        if (
            variable.axes != state_variable.axes
            or template.min_indices != expected_lags
            or parents != [(state_variable, expected_lags)]
        ):
            return _NOT_AN_HMM
        if not variable.labels and not table[:, 1].all():
            return Declined("it needs standard deviations above 0")
        if variable is state_variable:
            transition_tables.append(table)
        else:
            emissions.append((variable, table))
    if not transition_tables:
        return _NOT_AN_HMM
    return HMMStructure(state_variable, root_table[0], transition_tables[0], emissions)
