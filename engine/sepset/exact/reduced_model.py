"""The factors and variables of a model that a query needs, with the states that remain feasible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepset.data.evidence import Evidence
from sepset.models.array_form import ArrayForm
from sepset.utils.typing import Flags, Indices
from sepset_kernels.exact import pruning
from sepset_kernels.exact.program import VARIABLE_DTYPE

_NO_CODES = np.empty(0, np.int32)
_NO_LOG_WEIGHTS = np.empty(0)


class ReducedModel:
    """An array form after pruning. The constructor only applies the evidence; the `from_` methods also prune.

    Attributes
    ----------
    form : ArrayForm
        The full model.
    variables : ndarray of shape (variable_count + 1,)
        A `VARIABLE_DTYPE` record for each variable, and a last one for the rows of a frame.
    factor_mask : bool ndarray of shape (factor_count,)
        Whether each factor is included.
    feasible_states : ndarray of shape (state_count,)
        The feasible states of each variable, from the offset `start` of its record on.
    state_mask : bool ndarray of shape (state_count,)
        Whether each state is feasible.
    is_feasible : bool
        False if constraint propagation has proved that every assignment has weight zero.
    has_clamps : bool
        Whether some variables take their only state from the evidence at each run.
    """

    def __init__(self, form: ArrayForm, evidence: Evidence | None, include_all: bool) -> None:
        self.form = form
        self.variables = np.zeros(form.sizes.size + 1, VARIABLE_DTYPE)
        self.factor_mask: Flags = np.empty(form.factor_count, np.bool_)
        self.factor_mask.fill(True)
        self.feasible_states: Indices = np.empty(form.state_count, np.int64)
        self.state_mask: Flags = np.empty(self.feasible_states.size, np.bool_)
        self.has_clamps = False
        self._has_zeros = np.zeros(form.factor_count, np.bool_)
        codes = _NO_CODES if evidence is None else evidence.codes
        log_weights = _NO_LOG_WEIGHTS if evidence is None or evidence.log_weights is None else evidence.log_weights
        self.is_feasible = pruning.initialize_variables(
            form.sizes, codes, log_weights, include_all, self.variables, self.feasible_states, self.state_mask
        )

    @classmethod
    def from_array_form(cls, form: ArrayForm) -> ReducedModel:
        """Return the full model, with an indicator for every variable, so that it accepts any evidence."""
        reduced_model = cls(form, None, include_all=True)
        reduced_model.variables["has_indicator"] = True
        reduced_model._propagate_constraints()
        return reduced_model

    @classmethod
    def from_evidence(
        cls, form: ArrayForm, evidence: Evidence, targets: Sequence[int] | None = None, needs_total: bool = True
    ) -> ReducedModel:
        """Return the model that the posterior of `targets` (None for all variables) needs under `evidence`.

        Unless `needs_total` is set, components that only scale the partition function are removed too.
        """
        reduced_model = cls(form, evidence, include_all=targets is None)
        reduced_model._restrict_to_targets(targets)
        reduced_model._propagate_constraints()
        if targets is not None and not needs_total:
            pruning.prune_disconnected_components(
                form.scope_starts,
                form.scope_variables,
                reduced_model.variables,
                reduced_model.factor_mask,
                reduced_model._has_zeros,
            )
        return reduced_model

    @classmethod
    def from_columns(
        cls,
        form: ArrayForm,
        column_variables: Sequence[int],
        fully_observed_variables: Sequence[int],
        targets: Sequence[int] | None,
    ) -> ReducedModel:
        """Return the model that `targets` needs for rows that may observe `column_variables`.

        The `fully_observed_variables`, which have no missing values, are clamped.
        """
        reduced_model = cls(form, None, include_all=targets is None)
        variables = reduced_model.variables
        observed_indices = list(column_variables)
        variables["is_included"][observed_indices] = True
        variables["has_indicator"][observed_indices] = True
        variables["column"][observed_indices] = range(len(observed_indices))
        reduced_model._restrict_to_targets(targets)
        reduced_model._propagate_constraints()
        clamped_indices = list(fully_observed_variables)
        variables["is_clamped"][clamped_indices] = True
        variables["size"][clamped_indices] = 1
        variables["has_indicator"][clamped_indices] = False
        reduced_model.has_clamps = bool(clamped_indices)
        return reduced_model

    def get_feasible_states(self, variable_index: int) -> Indices:
        """Return the codes of the states of a variable that pruning has not excluded."""
        variable = self.variables[variable_index]
        return self.feasible_states[variable["start"] : variable["start"] + variable["size"]]

    def _restrict_to_targets(self, targets: Sequence[int] | None) -> None:
        """Include `targets`, and then every variable that is not barren."""
        if targets is None:
            return
        needs_marginal = self.variables["needs_marginal"]
        is_included = self.variables["is_included"]
        for target in targets:
            needs_marginal[target] = True
            is_included[target] = True
        form = self.form
        stack = np.empty(form.factor_count + 1, np.int64)
        pruning.prune_barren_variables(
            form.scope_starts, form.scope_variables, form.children, self.variables[:-1], self.factor_mask, stack
        )

    def _propagate_constraints(self) -> None:
        """Enforce arc consistency, and exclude everything if the model turns out to be infeasible."""
        form = self.form
        if self.is_feasible and form.has_zeros:
            self.is_feasible = pruning.enforce_arc_consistency(
                form.scope_starts,
                form.scope_variables,
                form.table_starts,
                form.log_tables,
                self.variables,
                self.factor_mask,
                self.feasible_states,
                self.state_mask,
                self._has_zeros,
                np.zeros(self.state_mask.size, np.bool_),
                np.empty(2 * (form.factor_count + form.scope_variables.size), np.int64),
            )
        if not self.is_feasible:
            self.factor_mask[:] = False
            self.feasible_states[:] = 0
            self.variables["is_included"] = False
            self.variables["size"] = 1


def copy_records(records: NDArray[Any]) -> NDArray[Any]:
    """Copy a structured array as bytes, which is faster than NumPy's field-by-field copy."""
    return np.ndarray(records.size, records.dtype, bytearray(records.tobytes()))
