"""The parts of a gradient-based fit that do not depend on its objective: starting points, penalties and optimizer."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from sepset.plugin import FitSettings, TrainingData
from sepset.toolkit import Iterate, Penalties, ShardedData, compute_log_score, maximize_lbfgs
from sepset_kernels.jit import Floats
from sepset_plugins.gradient_fit.parameterization import Parameterization
from sepset_plugins.gradient_fit.preconditioner import BandedPreconditioner

_ITERATION_OVERHEAD_OPERATIONS = 1e5  # the cost of the Python code in one iteration
_SYMMETRY_BREAKING_SD = 1e-3  # small, so that the model's hidden labels keep their meaning
_RANDOM_START_SD = 0.5


class TableObjective(NamedTuple):
    """An objective as a function of the log tables, with the cost of one evaluation."""

    evaluate_tables: Callable[[Floats], tuple[float, float, Floats]]
    """Maps log tables to the objective, the log-likelihood that it includes, and the objective's gradient."""
    operations: float


class GradientFit:
    """A model's parameterization, data and settings, from which L-BFGS runs are started."""

    def __init__(self, parameterization: Parameterization, data: ShardedData, settings: FitSettings) -> None:
        self.parameterization = parameterization
        self.data = data
        self.settings = settings
        self.options = settings.options
        self.is_given = np.zeros(data.value_indices.size, np.bool_)
        self.is_given[list(settings.given)] = True
        self.rng = np.random.default_rng(settings.options.get("seed"))
        self._penalties = Penalties(settings.l1, settings.l2, parameterization.is_penalized)

    def generate_starts(self) -> Iterator[Floats]:
        """Yield the initial parameters of each run.

        Without hidden variables, one start suffices. With them, a symmetric start is a saddle point, so noise is added.
        """
        parameterization = self.parameterization
        model_parameters = parameterization.model_parameters
        settings = self.settings
        if settings.previous_fit:
            yield model_parameters
            return
        if not self.data.summary.is_hidden.any():
            yield parameterization.get_default_parameters()
            return
        random_start_count = settings.restarts
        if settings.has_initial_parameters:
            yield model_parameters + self.rng.normal(0, _SYMMETRY_BREAKING_SD, model_parameters.size)
        else:
            random_start_count += 1
        for _ in range(random_start_count):
            noise = self.rng.normal(0, _RANDOM_START_SD, model_parameters.size)
            yield parameterization.get_default_parameters() + noise

    def build_preconditioner(self, counts: Floats) -> BandedPreconditioner:
        """Return a preconditioner for these table `counts`, to each of which the mean weight of a row is added."""
        parameterization = self.parameterization
        if parameterization.pseudo_counts is not None:
            counts = counts + parameterization.pseudo_counts
        mean_weight = self.data.summary.total_weight / self.data.summary.row_count
        diagonal = parameterization.sum_squared_features(counts + mean_weight)
        diagonal = np.where(diagonal > 0, diagonal, 1)
        l2_weights = self.settings.l2 * parameterization.is_penalized
        return BandedPreconditioner(parameterization, self.data, self.is_given, diagonal, l2_weights)

    def generate_iterates(
        self, objective: TableObjective, start: Floats, preconditioner: BandedPreconditioner
    ) -> Iterator[Iterate]:
        """Yield the iterates of L-BFGS from `start`, for `objective` plus the log prior and minus the penalties."""
        evaluate_objective = partial(self.evaluate_parameters, objective)
        for iterate in maximize_lbfgs(evaluate_objective, start, self._penalties, preconditioner.precondition_vector):
            yield iterate
            self.update_preconditioner(preconditioner, iterate.state, objective)

    def evaluate_parameters(self, objective: TableObjective, parameters: Floats) -> tuple[float, float, Floats]:
        """Return `objective` plus the log prior, the log-likelihood that it includes, and that sum's gradient."""
        parameterization = self.parameterization
        pseudo_counts = parameterization.pseudo_counts
        log_tables = parameterization.compute_log_tables(parameters)
        value, log_likelihood, table_gradient = objective.evaluate_tables(log_tables)
        if pseudo_counts is not None:
            value = value + compute_log_score(pseudo_counts, log_tables)
            table_gradient = table_gradient + pseudo_counts
        return value, log_likelihood, parameterization.compute_gradient(table_gradient, log_tables)

    def update_preconditioner(
        self, preconditioner: BandedPreconditioner, parameters: Floats, objective: TableObjective
    ) -> None:
        """Record an iteration in `preconditioner`, unless an L1 penalty needs it to stay diagonal."""
        if not self.settings.l1:
            preconditioner.record_iteration(parameters, objective.operations + _ITERATION_OVERHEAD_OPERATIONS)

    def require_possible_rows(self, total_score: float, score_rows: Callable[[TrainingData, Floats], float]) -> None:
        """Raise `ImpossibleEvidence` if `total_score`, the value of `score_rows` for all rows, is -inf."""
        if total_score != -math.inf:
            return
        log_tables = self.parameterization.compute_log_tables(self.parameterization.get_default_parameters())
        raise self.data.build_impossible_row_error(
            lambda rows: score_rows(rows, log_tables) > -math.inf, "the model's hard constraints"
        )


def average_parameters(samples: Floats) -> Floats:
    """Return the mean of the rows of `samples`. A weight that the L1 penalty holds at 0 in most of them stays 0."""
    return np.mean(samples, axis=0) * (np.median(samples, axis=0) != 0)  # type: ignore[no-any-return]
