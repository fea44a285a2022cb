"""The exact results against which a backend is compared, behind one interface for discrete and Gaussian models."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from sepset import queries
from sepset.errors import ImpossibleEvidence, InvalidArgument, TooCostly
from sepset.inference.api import infer
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.conditional import get_shared_conditional
from sepset.models.gaussian import Gaussian
from sepset.testing.comparisons import assert_matches_reference, flatten_result
from sepset.testing.density_models import replace_densities_by_gaussians
from sepset.testing.gaussian_reference import DensePosterior, assert_matches_dense_posterior, compute_dense_posterior
from sepset.testing.source_text import format_query, format_value
from sepset.testing.weak_couplings import MeanFieldBaseline
from sepset.utils.typing import Floats, Name

_MAX_ENUMERATED_LOG2_COUNT = 16
_MAX_MIXTURE_LOG2_COUNT = 12
_MAX_GAUSSIAN_MEAN_ERROR = 0.05
"""In posterior standard deviations. Mean field and belief propagation have exact means in a Gaussian network."""


class Reference(Protocol):
    """The exact results of one model."""

    model: Model

    def is_impossible(self, query: Any) -> bool:
        """Return whether a backend must raise `ImpossibleEvidence` for `query`."""

    def compute_summary(self, query: Any) -> Floats:
        """Return the exact numbers that a result of `query` determines."""

    def compute_max_error(self, query: Any) -> float:
        """Return the largest acceptable error of an estimate that has no standard errors. It may be infinite."""

    def assert_matches(self, query: Any, result: Any, max_error: float, trusts_estimate: bool) -> None:
        """Raise `AssertionError` unless `result` is correct. An estimate's values count only if `trusts_estimate`."""


def create_reference(model: Model) -> Reference:
    """Return the reference for `model`, or raise `InvalidArgument` if the kit cannot solve it exactly."""
    if not model.continuous:
        return DiscreteReference(model)
    if isinstance(model, BayesianNetwork):
        model = replace_densities_by_gaussians(model)
    conditionals = model.conditionals if isinstance(model, BayesianNetwork) else {}
    continuous_conditionals = [get_shared_conditional(conditionals.get(name)) for name in model.continuous]
    is_gaussian = all(isinstance(conditional, Gaussian) for conditional in continuous_conditionals)
    log2_component_count = sum(math.log2(len(labels)) for labels in model.states.values())
    if not isinstance(model, BayesianNetwork) or not is_gaussian or log2_component_count > _MAX_MIXTURE_LOG2_COUNT:
        raise InvalidArgument(
            f"models contains {model!r}, for which the kit has no exact reference. Its continuous variables must be "
            f"Gaussian, and its discrete variables may have {2**_MAX_MIXTURE_LOG2_COUNT:,} assignments."
        )
    return GaussianReference(model)


class DiscreteReference:
    """Cached results of enumeration, or of variable elimination if the model has too many assignments."""

    def __init__(self, model: Model) -> None:
        self.model = model
        is_small = np.log2(model.domain.sizes).sum() <= _MAX_ENUMERATED_LOG2_COUNT
        self._inference = infer(model, "enumeration" if is_small else "elimination", threads=1)
        self._outcomes: dict[str, Any] = {}
        self._baselines: dict[str, MeanFieldBaseline] = {}

    def run(self, query: Any) -> Any:
        """Return the exact result of `query`, or raise `ImpossibleEvidence`."""
        outcome = self._get_outcome(query)
        if outcome is None:
            raise ImpossibleEvidence("The evidence has probability zero.")
        return outcome

    def is_possible(self, evidence: Any) -> bool:
        """Return whether `evidence` has nonzero probability."""
        return bool(self.run(queries.LogPartition(evidence)) > -math.inf)

    def is_impossible(self, query: Any) -> bool:
        """Return whether a backend must raise `ImpossibleEvidence` for `query`."""
        if isinstance(query, queries.Sample):
            return not self.is_possible(query.evidence)
        return self._get_outcome(query) is None

    def compute_summary(self, query: Any) -> Floats:
        """Return the exact values of `query`, or the expected counts for a sample."""
        if isinstance(query, queries.Sample):
            query = queries.ExpectedCounts(query.evidence)
        return flatten_result(self.run(query))

    def compute_max_error(self, query: Any) -> float:
        """Return a multiple of the error of mean field if the couplings are weak, and otherwise infinity."""
        if not isinstance(query, MeanFieldBaseline.query_types):
            return math.inf
        evidence: Any = query.evidence  # a mapping, since the query is not checked
        key = format_value(evidence)
        if key not in self._baselines:
            self._baselines[key] = MeanFieldBaseline(self.model, evidence)
        return self._baselines[key].compute_max_error(query, self.run)

    def assert_matches(self, query: Any, result: Any, max_error: float, trusts_estimate: bool) -> None:
        """Raise `AssertionError` unless `result` is correct. An estimate's values count only if `trusts_estimate`."""
        assert_matches_reference(query, result, self, max_error, trusts_estimate)

    def _get_outcome(self, query: Any) -> Any:
        """Return the result of `query`, or None if its evidence is impossible."""
        key = format_query(query)
        if key not in self._outcomes:
            try:
                self._outcomes[key] = self._inference.run(query)
            except ImpossibleEvidence:
                self._outcomes[key] = None
            except TooCostly as error:
                raise InvalidArgument(
                    f"models contains {self.model!r}, whose exact results are too costly. Pass a smaller model."
                ) from error
        return self._outcomes[key]


class GaussianReference:
    """Cached dense posteriors of a conditional linear Gaussian network."""

    def __init__(self, model: BayesianNetwork) -> None:
        self.model: Model = model
        self._network = model
        self._posteriors: dict[str, DensePosterior] = {}

    def is_impossible(self, query: Any) -> bool:
        """Return False, since the evidence of a Gaussian case is drawn from the model."""
        return False

    def compute_summary(self, query: Any) -> Floats:
        """Return the log density of the evidence for `LogPartition`, and otherwise the posterior means."""
        posterior = self._get_posterior(query.evidence)
        return np.array([posterior.log_density]) if isinstance(query, queries.LogPartition) else posterior.mean

    def compute_max_error(self, query: Any) -> float:
        """Return the acceptable error of a mean in standard deviations, or infinity for a mixture or a density."""
        if self.model.states or isinstance(query, queries.LogPartition):
            return math.inf
        return _MAX_GAUSSIAN_MEAN_ERROR

    def assert_matches(self, query: Any, result: Any, max_error: float, trusts_estimate: bool) -> None:
        """Raise `AssertionError` unless `result` is correct. An estimate's values count only if `trusts_estimate`."""
        if trusts_estimate:
            assert_matches_dense_posterior(self._network, self._get_posterior(query.evidence), query, result, max_error)

    def _get_posterior(self, evidence: Mapping[Name, Any]) -> DensePosterior:
        key = format_value(evidence)
        if key not in self._posteriors:
            self._posteriors[key] = compute_dense_posterior(self._network, evidence)
        return self._posteriors[key]
