"""Queries with one set of evidence.

The docstring of each class specifies the value that a solver returns. If the evidence has probability zero, a solver
raises `query.evidence.impossible()`, except for `LogPartition`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, override

import numpy as np

from sepset import results
from sepset.data.domain import VariableType
from sepset.data.evidence import Evidence
from sepset.data.plate_variables import PlatedDomain
from sepset.errors import EvidenceError
from sepset.models.base import Model
from sepset.queries.base import NO_EVIDENCE, Derived, EvidenceField, Query, QueryRunner
from sepset.queries.log_ratios import compute_log_ratio
from sepset.results import Assignment, Counts, Distribution, Info, Number, Ranking, Traces
from sepset.results.densities import JointDensity
from sepset.results.mixed_marginals import MixedMarginals
from sepset.results.mixture import Mixture
from sepset.runtime.budget import limit_time_fraction
from sepset.runtime.options import validate_integer
from sepset.utils.typing import Name

if TYPE_CHECKING:
    import pandas as pd

_TYPICAL_CHAIN_COUNT = 32
"""The number of chains that is assumed in the size estimate of a trace."""
_LABELING_SECONDS_PER_COLUMN = 1.6e-5
"""The time that pandas takes to build one categorical column of a sample."""
_ASSIGNMENT_BYTES_PER_VARIABLE = 16
_ASSIGNMENT_OVERHEAD_BYTES = 500
_MAX_LOG2_ASSIGNMENT_COUNT = 1000
"""A cap that keeps the number of assignments within the range of floats."""
_MAX_ESTIMATED_DRAW_COUNT = 10**300
"""A cap that keeps the number of draws within the range of floats."""


class _SingleEvidenceQuery[Result](Query[Result]):
    """A query whose selected backend is cached by its type and its targets."""

    @property
    @override
    def cache_key(self) -> Hashable:
        query_type: type = type(self)
        return query_type, self.targets


class _TargetedQuery[Result](_SingleEvidenceQuery[Result]):
    """A query about a nonempty list of variables."""

    variables: Any

    @override
    def check(self, model: Model) -> None:
        if hasattr(self.variables, "items") and hasattr(self.variables, "get"):
            raise EvidenceError("variables must be a list of names, but got a mapping. Is it the evidence?")
        self.targets = model.domain.get_indices(self.variables)
        if not self.targets:
            raise EvidenceError("variables is empty. Name at least one variable.")
        super().check(model)


@dataclass
class Marginals(_TargetedQuery[results.Marginals]):
    """The posterior marginal distribution of each variable.

    A solver returns one array with the concatenated probabilities of the targets, or of all variables if `targets` is
    empty. If the model has continuous variables, it returns a pair of that array and a list of `Mixture` objects.

    Parameters
    ----------
    evidence : mapping, optional
        The observations, by variable name.
    variables : name or iterable of names, optional
        The query variables. By default, all variables.
    """

    evidence: EvidenceField = NO_EVIDENCE
    variables: Name | Iterable[Name] | None = None
    sums_out_auxiliaries = True
    defaults_to_all_variables = True
    is_subquery = False
    """Whether it covers a subset of a larger query. It is then not partitioned again, and its backend is not cached."""

    @property
    @override
    def cache_key(self) -> Hashable:
        query_type: type = type(self)
        return None if self.is_subquery else (query_type, self.targets)

    @override
    def check(self, model: Model) -> None:
        if self.variables is None:
            self.evidence = Evidence(model.domain, self.evidence)
        else:
            super().check(model)

    @override
    def label(self, model: Model, value: Any, info: Info) -> results.Marginals:
        domain = model.domain.select_variables(self.targets) if self.targets else model.domain
        if model.domain.has_continuous:
            probabilities, mixtures = value
            if self.targets:
                mixtures = self._reindex_mixtures(mixtures)
            return MixedMarginals(domain, probabilities, info, mixtures)
        if type(domain) is PlatedDomain:
            return MixedMarginals(domain, value, info)
        return results.Marginals(domain, value, info)

    def _reindex_mixtures(self, mixtures: list[Mixture]) -> list[Mixture]:
        """Convert the variable indices of `mixtures` from the model's domain to indices into `targets`."""
        targets = np.array(self.targets)
        target_order = np.argsort(targets)
        return [
            mixture._replace(positions=target_order[np.searchsorted(targets, mixture.positions, sorter=target_order)])
            for mixture in mixtures
        ]


@dataclass
class Joint(_TargetedQuery[Distribution]):
    """The joint posterior distribution of several variables.

    A solver returns an array in which the last variable changes fastest, or a `Mixture` for continuous variables.

    Parameters
    ----------
    variables : name or iterable of names
        The query variables, in the order of the result's axes. They must be all discrete or all continuous.
    evidence : mapping, optional
        The observations, by variable name.
    """

    variables: Name | Iterable[Name]
    evidence: EvidenceField = NO_EVIDENCE
    sums_out_auxiliaries = True

    @override
    def check(self, model: Model) -> None:
        if isinstance(self.variables, set | frozenset):
            raise EvidenceError("variables determines the order of the axes of a joint. Pass a list, not a set.")
        super().check(model)
        if model.domain.has_continuous:
            is_discrete = [model.domain.get_type(target) is VariableType.DISCRETE for target in self.targets]
            if any(is_discrete) and not all(is_discrete):
                raise EvidenceError(
                    "The variables of a joint must be all discrete or all continuous. For both, use sample, or "
                    "observe each label."
                )

    @override
    def label(self, model: Model, value: Any, info: Info) -> Any:
        if model.domain.get_type(self.targets[0]) is not VariableType.DISCRETE:
            names = tuple(model.domain.variables[target] for target in self.targets)
            return JointDensity(names, value, info)
        return Distribution(model.domain, self.targets, value, info)

    @override
    def estimate_result_bytes(self, model: Model) -> float:
        if model.domain.get_type(self.targets[0]) is not VariableType.DISCRETE:
            return 8.0 * len(self.targets) ** 2
        return 8 * math.prod(float(len(model.domain.labels[target])) for target in self.targets)


@dataclass
class LogPartition(_SingleEvidenceQuery[Number]):
    """The log partition function, log Z, with the evidence applied.

    A solver returns a float, which is -inf for impossible evidence.

    Parameters
    ----------
    evidence : mapping, optional
        The observations, by variable name.
    in_quotient : bool, default False
        Whether the value is a term of a difference of two log partition functions, for which a bound is useless.
    """

    evidence: EvidenceField = NO_EVIDENCE
    in_quotient: bool = False
    sums_out_auxiliaries = True

    @override
    def label(self, model: Model, value: Any, info: Info) -> Number:
        return Number.from_value(value, info)


@dataclass
class LogEvidence(Derived[Number]):
    """The log probability of the evidence.

    Parameters
    ----------
    evidence : mapping, optional
        The observations, by variable name.
    """

    evidence: EvidenceField = NO_EVIDENCE

    @override
    def basis(self) -> LogPartition:
        return LogPartition(self.evidence)

    @override
    def derive(self, model: Model, run: QueryRunner) -> Number:
        if model.normalized:
            return run(self.basis())  # type: ignore[no-any-return]
        # The other half of any time limit is for the normalizer.
        with limit_time_fraction(0.5):
            log_partition: Number = run(LogPartition(self.evidence, in_quotient=True))
        log_normalizer = compute_log_normalizer(model, run)
        evidence = Evidence(model.domain, self.evidence)
        if not evidence.observed:
            return Number.from_value(0, Info(log_normalizer.info.backend, exact=True))
        log_probability, info = compute_log_ratio(
            log_partition, log_partition.info, float(log_normalizer), log_normalizer.info, evidence.max_log_weight
        )
        return Number.from_value(log_probability, info)


@dataclass
class MPE(_SingleEvidenceQuery[Assignment]):
    """The most probable explanation: the most probable assignment of all variables.

    A solver returns a pair of the state indices and the log score.

    Parameters
    ----------
    evidence : mapping, optional
        The observations, by variable name.
    """

    evidence: EvidenceField = NO_EVIDENCE

    @override
    def label(self, model: Model, value: Any, info: Info) -> Assignment:
        return Assignment(model.domain, value[0], value[1], info)


@dataclass
class Top(_SingleEvidenceQuery[Ranking]):
    """The most probable assignments of all variables, best first.

    A solver returns a list with a pair of the state indices and the log score for each assignment.

    Parameters
    ----------
    count : int
        The number of assignments. The result has fewer if fewer have nonzero probability.
    evidence : mapping, optional
        The observations, by variable name.
    """

    count: int
    evidence: EvidenceField = NO_EVIDENCE

    @override
    def check(self, model: Model) -> None:
        super().check(model)
        self.count = min(validate_integer("count", self.count, 1), sys.maxsize)

    @override
    def label(self, model: Model, value: Any, info: Info) -> Ranking:
        return Ranking([Assignment(model.domain, codes, log_score, info) for codes, log_score in value], info)

    @override
    def estimate_result_bytes(self, model: Model) -> float:
        assignment_count = 2.0 ** min(np.log2(model.domain.sizes).sum(), _MAX_LOG2_ASSIGNMENT_COUNT)
        bytes_per_assignment = _ASSIGNMENT_BYTES_PER_VARIABLE * len(model.domain) + _ASSIGNMENT_OVERHEAD_BYTES
        return float(min(self.count, assignment_count) * bytes_per_assignment)


@dataclass
class MarginalMAP(_TargetedQuery[Assignment]):
    """The most probable assignment of some variables, with the others summed out.

    A solver returns a pair of the state indices of the targets and the log score.

    Parameters
    ----------
    variables : name or iterable of names
        The variables to maximize over.
    evidence : mapping, optional
        The observations, by variable name.
    """

    variables: Name | Iterable[Name]
    evidence: EvidenceField = NO_EVIDENCE
    sums_out_auxiliaries = True

    @override
    def label(self, model: Model, value: Any, info: Info) -> Assignment:
        return Assignment(model.domain.select_variables(self.targets), value[0], value[1], info)


@dataclass
class _SamplingQuery[Result](_TargetedQuery[Result]):
    """A query for a number of random states."""

    count: int
    evidence: EvidenceField = NO_EVIDENCE
    seed: int | None = None
    variables: Name | Iterable[Name] | None = None
    defaults_to_all_variables = True

    @override
    def check(self, model: Model) -> None:
        if self.variables is None:
            self.evidence = Evidence(model.domain, self.evidence)
        else:
            super().check(model)
        self.count = validate_integer("count", self.count, 0)
        if self.seed is not None:
            self.seed = validate_integer("seed", self.seed, 0)

    @override
    def estimate_result_bytes(self, model: Model) -> float:
        bytes_per_value = 8.0 if model.domain.has_continuous else 2.0
        return bytes_per_value * min(self.count, _MAX_ESTIMATED_DRAW_COUNT) * len(self.targets or model.domain)


class Sample(_SamplingQuery["pd.DataFrame"]):
    """Equally weighted draws from the posterior.

    A solver returns state indices with shape (variable_count, count) for all variables, or a dict from each target
    to its row. The row of a continuous variable contains its values.

    Parameters
    ----------
    count : int
        The number of draws.
    evidence : mapping, optional
        The observations, by variable name.
    seed : int, optional
        The seed of the random number generator.
    variables : name or iterable of names, optional
        The variables to return. By default, all variables.
    """

    sums_out_auxiliaries = True

    @override
    def label(self, model: Model, value: Any, info: Info) -> pd.DataFrame:
        import pandas as pd

        names = model.domain.variables
        labels_by_variable = model.domain.labels
        if isinstance(value, np.ndarray) and not (self.targets or any(labels_by_variable) or model.has_densities):
            return results.attach_info(pd.DataFrame(value.T, columns=list(names), copy=False), info)
        selected_variables: Iterable[tuple[int, Name, Any]]
        if self.targets:
            selected_variables = [(target, names[target], labels_by_variable[target]) for target in self.targets]
        else:
            selected_variables = zip(range(len(names)), names, labels_by_variable, strict=True)
        columns = {}
        for variable_index, name, labels in selected_variables:
            draws = value[variable_index]
            if labels:
                draws = results.build_categorical(draws, labels)
            elif model.domain.get_type(variable_index) is VariableType.COUNT and draws.max(initial=0) < 2.0**63:
                draws = draws.astype(np.int64)
            columns[name] = draws
        return results.attach_info(pd.DataFrame(columns, copy=False), info)

    @override
    def estimate_labeling_seconds(self, model: Model) -> float:
        return _LABELING_SECONDS_PER_COLUMN * len(self.targets or model.domain)


class Trace(_SamplingQuery[Traces]):
    """Successive states of each Markov chain, after its warm-up.

    A solver returns state indices with shape (variable_count, chain_count, count) for all variables, or a dict from
    each target to its array.

    Parameters
    ----------
    count : int
        The number of states of each chain.
    evidence : mapping, optional
        The observations, by variable name.
    seed : int, optional
        The seed of the random number generator.
    variables : name or iterable of names, optional
        The variables to return. By default, all variables.
    """

    sums_out_auxiliaries = True

    @override
    def label(self, model: Model, value: Any, info: Info) -> Traces:
        variable_indices = self.targets or range(len(model.domain))
        traces = Traces({str(model.domain.variables[index]): value[index] for index in variable_indices})
        traces.info = info
        return traces

    @override
    def estimate_result_bytes(self, model: Model) -> float:
        return _TYPICAL_CHAIN_COUNT * super().estimate_result_bytes(model)


@dataclass
class ExpectedCounts(_SingleEvidenceQuery[Counts]):
    """The joint posterior of each factor's variables.

    A solver returns a pair of the concatenated tables and log Z with the evidence applied.

    Parameters
    ----------
    evidence : mapping, optional
        The observations, by variable name.
    """

    evidence: EvidenceField = NO_EVIDENCE

    @override
    def label(self, model: Model, value: Any, info: Info) -> Counts:
        return Counts(model, value[0], value[1], info)


def compute_log_normalizer(model: Model, run: QueryRunner) -> Number:
    """Compute log Z without evidence, and raise `ImpossibleEvidence` if every assignment has weight zero."""
    log_normalizer: Number = run(LogPartition(in_quotient=True))
    if log_normalizer == -math.inf:
        raise Evidence(model.domain).impossible()
    return log_normalizer
