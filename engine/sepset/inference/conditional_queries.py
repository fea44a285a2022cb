"""Queries on a model that was fitted with `given=`, and so defines only a distribution given those variables."""

from typing import Any, override

import numpy as np

from sepset import queries
from sepset.data.cases import match_columns
from sepset.data.evidence import Evidence
from sepset.data.frame_libraries import to_library_of, to_pandas_frame
from sepset.errors import EvidenceError
from sepset.models.base import Model
from sepset.queries.base import Derived, Query, QueryRunner
from sepset.queries.log_ratios import compute_log_ratio
from sepset.results import Number, attach_info
from sepset.runtime.budget import limit_time_fraction
from sepset.utils.names import format_values

_NUMERATOR_TIME_FRACTION = 0.5
"""The fraction of a time limit for the joint term of a conditional likelihood. The remainder is for the normalizer."""


def require_conditioning_variables(model: Model, query: Query[Any]) -> None:
    """Raise `EvidenceError` unless the checked query observes a label of every conditioning variable."""
    conditioning_indices = _get_conditioning_indices(model)
    if isinstance(query, queries.RowQuery):
        unobserved_indices = [
            index for index in conditioning_indices if index not in query.cases.fully_observed_indices
        ]
        location = "every row"
    else:
        unobserved_indices = [index for index in conditioning_indices if query.evidence.codes[index] < 0]
        location = "the evidence"
    if not unobserved_indices:
        return
    names = format_values([model.domain.variables[index] for index in unobserved_indices])
    raise EvidenceError(
        f"The model was fitted with given=, so it has no distribution of {names}. Observe one label of each in "
        f"{location}, or fit the model without given=."
    )


def condition_likelihood[Result](query: Derived[Result]) -> Derived[Any]:
    """Return the conditional version of a likelihood query, and any other query unchanged."""
    if type(query) is queries.LogEvidence:
        return _ConditionalLogEvidence(query.evidence)
    if type(query) is queries.LogLikelihood:
        return _ConditionalLogLikelihood(query.frame)
    return query


class _ConditionalLogEvidence(queries.LogEvidence):
    """The log probability of the evidence, given its labels of the conditioning variables."""

    @override
    def derive(self, model: Model, run: QueryRunner) -> Number:
        with limit_time_fraction(_NUMERATOR_TIME_FRACTION):
            log_joint: Number = run(queries.LogPartition(self.evidence, in_quotient=True))
        domain = model.domain
        evidence = Evidence(domain, self.evidence)
        conditions = {}
        for variable_index in _get_conditioning_indices(model):
            code = evidence.codes[variable_index]
            conditions[domain.variables[variable_index]] = domain.labels[variable_index][code]
        log_normalizer: Number = run(queries.LogPartition(conditions, in_quotient=True))
        if log_normalizer == -np.inf:
            raise Evidence(domain, conditions).impossible()
        log_probability, info = compute_log_ratio(
            log_joint, log_joint.info, float(log_normalizer), log_normalizer.info, evidence.max_log_weight
        )
        return Number.from_value(log_probability, info)


class _ConditionalLogLikelihood(queries.LogLikelihood):
    """The log probability of each row, given its labels of the conditioning variables."""

    @override
    def derive(self, model: Model, run: QueryRunner) -> Any:
        frame = to_pandas_frame(self.frame)
        with limit_time_fraction(_NUMERATOR_TIME_FRACTION):
            log_joints = run(queries.RowLogPartition(frame))
        column_indices = match_columns(model.domain, frame.columns.tolist(), -1)
        conditioning_columns = [column_indices[variable_index] for variable_index in _get_conditioning_indices(model)]
        log_normalizers = run(queries.RowLogPartition(frame.iloc[:, conditioning_columns]))
        # If the conditions have probability zero, so does the row, and its log-likelihood stays -inf.
        finite_log_normalizers = np.nan_to_num(log_normalizers.to_numpy(), neginf=0)
        log_likelihoods, info = compute_log_ratio(
            log_joints, log_joints.attrs["info"], finite_log_normalizers, log_normalizers.attrs["info"]
        )
        return to_library_of(self.frame, attach_info(log_likelihoods, info))


def _get_conditioning_indices(model: Model) -> tuple[int, ...]:
    assert model.fit_info is not None
    return model.domain.get_indices(model.fit_info.given)
