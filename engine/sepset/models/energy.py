"""The energy of complete assignments: the negative log of the factor product."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from sepset.data.cases import FrameCases
from sepset.data.domain import Domain, IntegerDomain
from sepset.data.evidence import Evidence
from sepset.errors import EvidenceError
from sepset.models.array_form import ArrayForm
from sepset.utils.names import format_values
from sepset.utils.typing import Codes, Floats
from sepset_kernels.approximate.assignment_scores import score_rows

if TYPE_CHECKING:
    import pandas as pd


@runtime_checkable
class EncodedAssignment(Protocol):
    """An assignment that already holds state codes, as the result of an MPE query does."""

    domain: Domain
    log_score: float

    def to_array(self) -> Codes:
        """Return the state code of each variable."""


def compute_log_scores(form: ArrayForm, codes: Any) -> Floats:
    """Return the log of the factor product at each column of valid `codes`, of shape (variable_count, row_count)."""
    log_scores = np.zeros(codes.shape[1])
    entry_offsets = np.empty(log_scores.size, np.int64)
    score_rows(
        form.sizes,
        form.scope_starts,
        form.scope_variables,
        form.table_starts,
        form.log_tables,
        form.multipliers,
        np.ascontiguousarray(codes, np.int32),
        entry_offsets,
        log_scores,
    )
    return log_scores


def compute_energy(domain: Domain, form: ArrayForm, assignment: Any) -> float | pd.Series[float]:
    """Return the energy of one assignment, or of each row of a frame, as `Model.energy` describes."""
    if hasattr(assignment, "columns"):
        return _compute_row_energies(domain, form, assignment)
    codes = _encode_assignment(domain, assignment)
    return 0.0 - compute_log_scores(form, codes[:, None]).item()  # unlike negation, this never gives -0.0


def _encode_assignment(domain: Domain, assignment: Any) -> Codes:
    if isinstance(assignment, EncodedAssignment) and assignment.domain is domain:
        return assignment.to_array().ravel()
    if isinstance(domain, IntegerDomain) and not hasattr(assignment, "items"):
        return _encode_label_array(domain, assignment)
    codes = Evidence(domain, assignment).codes
    _require_complete_assignment(domain, np.flatnonzero(codes < 0), "The assignment")
    return codes


def _encode_label_array(domain: IntegerDomain, assignment: Any) -> Codes:
    try:
        labels = np.asarray(assignment)
    except ValueError:
        raise EvidenceError(f"The labels are ragged, but must fill an array of shape {domain.shape}.") from None
    if labels.shape not in (domain.shape, (len(domain),)):
        raise EvidenceError(f"The labels have shape {labels.shape}, but the model has shape {domain.shape}.")
    if labels.dtype.kind not in "biuf" or not np.isin(labels, np.arange(domain.label_count)).all():
        raise EvidenceError(f"The labels must be integers from 0 to {domain.label_count - 1}.")
    return labels.astype(np.int32).ravel()


def _compute_row_energies(domain: Domain, form: ArrayForm, frame: Any) -> pd.Series[float]:
    import pandas as pd

    cases = FrameCases(domain, frame)
    missing_indices = np.setdiff1d(np.arange(len(domain)), cases.fully_observed_indices)
    _require_complete_assignment(domain, missing_indices, "Some row")
    energies = np.empty(len(cases))
    column_order = np.argsort(cases.discrete_indices)
    for start, codes in cases.iter_batches():
        energies[start : start + codes.shape[1]] = 0.0 - compute_log_scores(form, codes[column_order])
    return pd.Series(energies, frame.index, name="energy", copy=False)


def _require_complete_assignment(domain: Domain, missing_indices: Any, subject: str) -> None:
    if missing_indices.size:
        names = format_values([domain.variables[index] for index in missing_indices.tolist()])
        raise EvidenceError(
            f"{subject} has no single label for {names}. An energy needs every variable; "
            "log_partition and log_likelihood sum over the unobserved ones."
        )
