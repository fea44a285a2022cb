"""Parameter estimation for Bayesian networks: in closed form where counting suffices, and otherwise by EM."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from sepset import BayesianNetwork
from sepset.plugin import FitInfo, FitSettings
from sepset.toolkit import (
    GaussianPrior,
    Iterate,
    OptimizationRun,
    RestartingRun,
    ShardedData,
    TiedTables,
    select_best_run,
)
from sepset_kernels.jit import Flags
from sepset_plugins.em.acceleration import EMAccelerator
from sepset_plugins.em.approximate import start_approximate_run
from sepset_plugins.em.initialization import NetworkParameters
from sepset_plugins.em.steps import EMState, EMSteps, add_log_prior

_CONVERGENCE_WINDOW_ITERATIONS = 4
_UNACCELERATED_STEPS = 6  # these select the local optimum, which long early steps could leave
_STALL_GAIN = 1e-8  # per observed value; below it, small probabilities that still grow are increased
_SD_TOLERANCE_FACTOR = 30  # times sqrt(tolerance): the relative change of an sd above which the prior is revised
_MAX_PERTURBED_SIZE = 10_000  # values in the data, and entries in the tables; larger fits are not perturbed
_BOUNDARY_PROBABILITY = 1e-3
_PERTURBATION_SIZES = (0.1, 0.03, 0.01)
_MIN_ESCAPE_GAIN = 1e-6  # per observed value


def fit_network(model: BayesianNetwork, data: ShardedData, settings: FitSettings) -> tuple[BayesianNetwork, FitInfo]:
    """Fit the parameters of a Bayesian network, and return the new network and the report of the fit."""
    tables = TiedTables(model, settings)
    steps = EMSteps(tables, data, settings)
    if steps.needs_em:
        state, info = _EMDriver(steps, settings).run_all_starts()
    else:
        iterate = steps.fit_by_counting()
        state = iterate.state
        info = FitInfo("counting", True, (iterate.log_likelihood,), (iterate.objective,), (iterate.objective,))
    fitted_model = tables.build_model(state.parameters.probabilities, state.parameters.gaussian_parameters)
    return fitted_model, replace(info, statistics=state.statistics)


class _EMDriver:
    """The outer loops of EM: multiple starts, acceleration, revision of the prior, and escape from saddle points."""

    def __init__(self, steps: EMSteps, settings: FitSettings) -> None:
        self._steps = steps
        self._tables = steps.tables
        self._initializer = steps.initializer
        self._settings = settings
        self._options = settings.options
        self._observed_weight = steps.data.summary.observed_weight
        self._has_hidden = bool(steps.data.summary.is_hidden.any())

    def run_all_starts(self) -> tuple[EMState, FitInfo]:
        """Return the best result of all starts. If one of its sds has collapsed, freeze that sd and start again."""
        while True:
            runs = map(self._start_run, self._generate_starts())
            state, info = select_best_run(
                runs,
                "EM",
                self._settings.has_initial_parameters,
                lambda state: not self._find_collapsed_sds(state).any(),
            )
            is_collapsed = self._find_collapsed_sds(state)
            if not is_collapsed.any():
                break
            self._initializer.freeze_sds(is_collapsed)
        if self._steps.is_exact and self._may_be_saddle(state.parameters, info):
            return self._escape_saddle(state, info)
        return state, info

    def _find_collapsed_sds(self, state: EMState) -> Flags:
        return self._initializer.find_collapsed_sds(state.parameters, state.statistics.moments.sums)

    def _generate_starts(self) -> Iterator[Iterate]:
        """Yield each starting point after its E-step. Its objective does not yet include the Gaussians' prior."""
        steps = self._steps
        initializer = self._initializer
        settings = self._settings
        rng = np.random.default_rng(self._options.get("seed"))
        random_start_count = settings.restarts if self._has_hidden and not settings.previous_fit else 0
        if settings.has_initial_parameters:
            # EM never changes a zero. Zeros are kept only if the model alone gives meaning to the hidden labels.
            start = steps.run_e_step(initializer.build_model_start(replace_zeros=not self._has_hidden))
            if not steps.is_possible(start.objective):
                start = steps.run_e_step(initializer.build_model_start(replace_zeros=True))
            yield start
        elif self._has_hidden:
            random_start_count += 1
        else:
            yield steps.run_e_step(initializer.build_data_start(steps.complete_case_fit[0], steps.observed_statistics))
        for _ in range(random_start_count):
            parameters = initializer.build_data_start(steps.complete_case_fit[0], steps.observed_statistics, rng)
            yield steps.run_e_step(parameters)

    def _start_run(self, start: Iterate) -> OptimizationRun:
        """Return the run of EM from `start`, whose objective does not yet include the Gaussians' prior."""
        steps = self._steps
        steps.require_possible_rows(start)
        if not steps.is_exact:
            return start_approximate_run(steps, start, self._observed_weight, self._options)
        if not self._initializer.prior_specification.strengths.any():
            return self._start_run_without_prior(start)
        estimator = steps.create_prior_estimator()
        prior = estimator.estimate_initial_prior(start.state.statistics.moments)

        def revise_prior(iterate: Iterate, tolerance: float) -> Iterator[Iterate] | None:
            nonlocal prior
            if estimator.is_constant:
                return None
            statistics = iterate.state.statistics
            revised_prior = estimator.estimate_revised_prior(statistics.moments)
            revised_parameters = steps.run_m_step(statistics, revised_prior)
            sd_indices = self._tables.regressions.starts + 1
            current_sds = steps.run_m_step(statistics, prior).gaussian_parameters[sd_indices]
            revised_sds = revised_parameters.gaussian_parameters[sd_indices]
            # Near an optimum, the error of a parameter is proportional to the square root of the objective's.
            if np.allclose(revised_sds, current_sds, rtol=_SD_TOLERANCE_FACTOR * math.sqrt(tolerance), atol=0):
                return None
            prior = revised_prior
            return self._generate_iterates(steps.run_e_step(revised_parameters), prior)

        iterates = self._generate_iterates(start, prior)
        return RestartingRun(
            iterates, _CONVERGENCE_WINDOW_ITERATIONS, self._observed_weight, self._options, revise_prior
        )

    def _start_run_without_prior(self, start: Iterate) -> OptimizationRun:
        iterates = self._generate_iterates(start, None)
        return OptimizationRun(iterates, _CONVERGENCE_WINDOW_ITERATIONS, self._observed_weight, self._options)

    def _generate_iterates(self, start: Iterate, prior: GaussianPrior | None) -> Iterator[Iterate]:
        """Yield iterates of nondecreasing objective. After the first few, an EM step is only the fallback."""
        evaluate_parameters = partial(self._evaluate_log_posterior, prior)
        accelerator = EMAccelerator(self._tables, self._initializer, evaluate_parameters, prior)
        iterate = add_log_prior(start, prior)
        stall_gain = _STALL_GAIN * self._observed_weight
        gain = math.inf
        for iteration in count():
            yield iterate
            em_parameters = self._steps.run_m_step(iterate.state.statistics, prior)
            candidate = None
            if gain < stall_gain:
                candidate = accelerator.try_boosting_probabilities(iterate, em_parameters)
            if candidate is None and iteration >= _UNACCELERATED_STEPS:
                candidate = accelerator.try_quasi_newton_step(iterate, em_parameters)
            if candidate is None:
                candidate = evaluate_parameters(em_parameters)
            if not candidate.objective >= iterate.objective:  # only rounding error remains
                return
            gain = candidate.objective - iterate.objective
            iterate = candidate

    def _evaluate_log_posterior(self, prior: GaussianPrior | None, parameters: NetworkParameters) -> Iterate:
        return add_log_prior(self._steps.run_e_step(parameters), prior)

    def _may_be_saddle(self, parameters: NetworkParameters, info: FitInfo) -> bool:
        """Return whether a small discrete fit has converged with near-zero probabilities that have no pseudo-count.

        With few rows the likelihood has plateaus there, on which EM gains less than any useful tolerance for many
        iterations.
        """
        tables = self._tables
        value_count = self._steps.data.summary.row_count * tables.discrete_graph.sizes.size
        is_small = max(value_count, tables.probabilities.size) <= _MAX_PERTURBED_SIZE
        if not is_small or not info.converged or self._options.has_budget or tables.gaussian_parameters.size:
            return False
        is_unsmoothed = tables.is_free_probability & (tables.pseudo_counts == 0)
        return bool(np.any(is_unsmoothed & (parameters.probabilities < _BOUNDARY_PROBABILITY)))

    def _escape_saddle(self, state: EMState, info: FitInfo) -> tuple[EMState, FitInfo]:
        """Run EM again from perturbed copies of the result. Each run that ends higher adds one point to the traces."""
        rng = np.random.default_rng(self._options.get("seed"))
        min_gain = _MIN_ESCAPE_GAIN * self._observed_weight
        for perturbation_size in _PERTURBATION_SIZES:
            probabilities = state.parameters.probabilities
            noise = perturbation_size * rng.random(probabilities.size)
            if self._has_hidden:
                noise[self._tables.probabilities == 0] = 0
            parameters = state.parameters._replace(probabilities=self._tables.normalize_rows(probabilities + noise))
            run = self._start_run_without_prior(self._steps.run_e_step(parameters))
            run.run_to_convergence()
            iterate = run.current_iterate
            old_objective = info.objectives[-1]
            if run.converged and iterate.objective > old_objective + min_gain:
                state = iterate.state
                new_objective = float(iterate.objective)
                info = replace(
                    info,
                    objectives=(*info.objectives, new_objective),
                    log_likelihoods=(*info.log_likelihoods, float(iterate.log_likelihood)),
                    starts=tuple(new_objective if value == old_objective else value for value in info.starts),
                )
        return state, info
