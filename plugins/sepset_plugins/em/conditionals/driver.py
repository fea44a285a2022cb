"""Counting, EM and Monte Carlo EM over completed rows, with restarts."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import FitInfo, FitSettings
from sepset_kernels.jit import Flags, Floats
from sepset_plugins.em.conditionals.e_step import (
    EStep,
    WeightedRows,
    count_affordable_values,
    create_exact_solvers,
    require_completion_memory,
)
from sepset_plugins.em.conditionals.m_step import MStep, Parameters
from sepset_plugins.em.conditionals.monte_carlo import BlockSampler
from sepset_plugins.em.conditionals.starts import compute_neutral_weights, draw_random_weights

_CONVERGENCE_WINDOW_ITERATIONS = 4

# Monte Carlo EM. An iteration draws completions, and takes several EM steps that only reweight them.
_STEPS_PER_DRAW = 10
_MIN_COMPLETION_COUNT = 32
_MAX_COMPLETION_COUNT = 1024
_FINAL_SAMPLE_SIZE = 512  # effective draws of each block, for the reported log-likelihood
_GAIN_PER_PARAMETER = 0.02  # this gain corresponds to a step of 0.2 standard errors in each parameter
_SCREENING_ITERATIONS = 3
_DEFAULT_MAX_ITERATIONS = 200
_TIE_STANDARD_ERRORS = 3  # by which another start must beat the caller's parameters


class CompletionDriver:
    """Fits the conditionals that `is_included` selects. A relevant missing parent of one must have such a one too."""

    def __init__(
        self,
        network: toolkit.DensityNetwork,
        rows: WeightedRows,
        is_included: Flags,
        is_free: Flags,
        settings: FitSettings,
    ) -> None:
        self._network = network
        self.settings = settings
        variable_mask = is_included[network.arrays.conditional_indices]
        self._rows = _merge_equal_rows(network, rows, variable_mask)
        self._blocks = toolkit.HiddenBlocks(network, self._rows.values, variable_mask=variable_mask)
        self._is_free = is_free
        self._varying_indices = [
            families.conditional_index
            for families in self._blocks.families
            if is_free[families.conditional_index] and (families.cells >= 0).any()
        ]
        """The conditionals that each M-step refits. The others have only complete rows, and are fitted once."""
        self._require_supported_blocks()
        is_observed = ~np.isnan(self._rows.values)
        self._is_hidden = ~is_observed.any(axis=1)
        self._observed_weight = float(is_observed[variable_mask].sum(axis=0) @ self._rows.weights)
        self._exact_solvers = create_exact_solvers(self._blocks, self._rows.weights[self._blocks.block_rows], settings)
        self._exact_step = EStep(self._blocks, self._exact_solvers)
        self._m_step = MStep(network, self._rows, settings)
        self.rng = np.random.default_rng(settings.options.get("seed"))
        self.sampler: BlockSampler | None = None
        if np.isinf(self._blocks.block_sizes).any():
            self.sampler = BlockSampler(self._blocks, self._rows)
            require_completion_memory(self.sampler.value_count * _MIN_COMPLETION_COUNT, settings)

    def run_all_starts(self) -> tuple[list[Any], FitInfo]:
        """Return the distinct conditionals of the best start, and the report of the fit."""
        if self.sampler is not None:
            parameters, info = self._run_monte_carlo_starts()
        elif self._varying_indices:
            options = self.settings.options
            runs = (
                toolkit.OptimizationRun(
                    self._generate_iterates(start), _CONVERGENCE_WINDOW_ITERATIONS, self._observed_weight, options
                )
                for start in self._generate_starts()
            )
            parameters, info = toolkit.select_best_run(runs, "EM", self.settings.has_initial_parameters)
        else:
            iterate, _ = self.run_e_step(self._exact_step, next(self._generate_starts()))
            parameters = iterate.state
            info = FitInfo("counting", True, (iterate.log_likelihood,), (iterate.objective,), (iterate.objective,))
        return parameters.conditionals, info

    def create_e_step(self, sampled_solver: Any) -> EStep:
        """Return the E-step of all blocks, with these completions of the sampled ones."""
        return EStep(self._blocks, [*self._exact_solvers, sampled_solver])

    def run_e_step(self, e_step: EStep, parameters: Parameters) -> tuple[toolkit.Iterate, dict[int, Floats]]:
        """Return the objective of `parameters` and the posterior of the rows, or raise `ImpossibleEvidence`."""
        log_likelihood, probabilities = e_step.compute_posterior(parameters.evaluators)
        if not log_likelihood > -math.inf:
            row = e_step.find_impossible_row(parameters.evaluators) or 0
            raise ss.ImpossibleEvidence(
                f"Row {self._rows.labels[row : row + 1].tolist()[0]!r} has probability zero under the conditionals "
                "that are fixed, or is outside the support of a plugin's. Correct it, or give it weight 0."
            )
        return toolkit.Iterate(log_likelihood + sum(parameters.log_priors), log_likelihood, parameters), probabilities

    def run_m_step(self, e_step: EStep, parameters: Parameters, probabilities: dict[int, Floats]) -> Parameters:
        """Refit the conditionals that have incomplete rows."""
        varying_probabilities = {index: probabilities[index] for index in self._varying_indices}
        return self._m_step.refit_conditionals(parameters, e_step.rows, varying_probabilities)

    def count_varying_parameters(self) -> int:
        """Return about how many parameters the M-step changes. A conditional need not state its own number."""
        parameter_count = 0
        for index in self._varying_indices:
            parent_states = self._network.arrays.parent_states[index]
            conditional = self._network.arrays.conditionals[index]
            if hasattr(conditional, "parameter_count"):
                parameter_count += conditional.parameter_count(parent_states)
            else:
                width = len(conditional.states) - 1 if conditional.states else 2 + parent_states.count(())
                parameter_count += width * math.prod(len(labels) for labels in parent_states if labels)
        return max(parameter_count, 1)

    def _require_supported_blocks(self) -> None:
        if not self._blocks.cell_blocks.size:
            return
        name = self._network.model.domain.variables[int(self._blocks.cell_variables[0])]
        if self.settings.backend is not None:
            raise ss.InvalidArgument(
                f"backend={self.settings.backend!r} cannot sum out the missing values of {name!r}, on which a plugin's "
                "conditional depends. Omit backend=."
            )
        for families in self._blocks.families:
            is_weighted = (families.cells[:, -1] < 0) & (families.cells.max(axis=1) >= 0)
            variables = families.variables[is_weighted]
            if self._network.is_partly_deterministic[variables].any() and not self._is_free[families.conditional_index]:
                name = self._network.model.domain.variables[int(variables[0])]
                raise ss.Unsupported(
                    f"The fixed Gaussian {name!r} has an sd of 0 for only some assignments of its missing parents, "
                    "which EM with a plugin's conditional cannot weight. Give it a small positive sd."
                )

    def _generate_starts(self) -> Iterator[Parameters]:
        """Yield the starting points. Only the conditionals that involve a hidden variable differ among them."""
        network = self._network
        conditionals = list(network.arrays.conditionals)
        initial_parameters = Parameters(conditionals, network.evaluators, [0.0] * len(conditionals))
        hidden_columns = {index: self._is_hidden[network.scopes[index]].all(axis=0) for index in self._varying_indices}
        hidden_columns = {index: columns for index, columns in hidden_columns.items() if columns.any()}
        exact_rows = self._exact_step.rows
        neutral_weights = {
            index: compute_neutral_weights(rows)
            for index, rows in exact_rows.items()
            if self._is_free[index] and index not in hidden_columns
        }
        parameters = self._m_step.refit_conditionals(initial_parameters, exact_rows, neutral_weights)
        if not hidden_columns:
            yield parameters
            return
        is_usable = self.settings.has_initial_parameters
        if is_usable and self._exact_step.compute_posterior(parameters.evaluators)[0] > -math.inf:
            yield parameters
        else:
            is_usable = False
        for _ in range(self.settings.restarts + (not is_usable)):
            rows = exact_rows
            if self.sampler is not None:
                sampled_solver = self.sampler.draw_from_prior(parameters.evaluators, _MIN_COMPLETION_COUNT, self.rng)
                rows = self.create_e_step(sampled_solver).rows
            random_weights = {
                index: draw_random_weights(rows[index], columns, len(conditionals[index].states), self.rng)
                for index, columns in hidden_columns.items()
            }
            yield self._m_step.refit_conditionals(parameters, rows, random_weights)

    def _generate_iterates(self, parameters: Parameters) -> Iterator[toolkit.Iterate]:
        """Yield the iterates of EM. The start itself is omitted, since its log prior is unknown."""
        _, probabilities = self.run_e_step(self._exact_step, parameters)
        while True:
            parameters = self.run_m_step(self._exact_step, parameters, probabilities)
            iterate, probabilities = self.run_e_step(self._exact_step, parameters)
            yield iterate

    def _run_monte_carlo_starts(self) -> tuple[Parameters, FitInfo]:
        """Screen each start for a few iterations, and finish the best."""
        runs = [_MonteCarloRun(self, start).run_iterations(_SCREENING_ITERATIONS) for start in self._generate_starts()]
        best_run = max(runs, key=lambda run: run.objective)
        margin = _TIE_STANDARD_ERRORS * math.hypot(runs[0].stderr, best_run.stderr)
        if self.settings.has_initial_parameters and runs[0].objective + margin >= best_run.objective:
            best_run = runs[0]
        best_run.run_iterations(math.inf)
        best_run.finish_trace()
        objectives, log_likelihoods = toolkit.split_trace(best_run.trace)
        starts = tuple(run.objective for run in runs)
        info = FitInfo("Monte Carlo EM", best_run.converged, log_likelihoods, objectives, starts, exact=False)
        return best_run.parameters, info


class _MonteCarloRun:
    """Monte Carlo EM from one start. It has converged when the gain of an iteration is statistically negligible."""

    def __init__(self, driver: CompletionDriver, parameters: Parameters) -> None:
        assert driver.sampler is not None
        self._driver = driver
        self._sampler = driver.sampler
        self.parameters = parameters
        self.trace: list[tuple[float, float]] = []
        self.objective = -math.inf
        self.stderr = 0.0
        self.converged = False
        self._completion_count = _MIN_COMPLETION_COUNT
        self._previous_gain = math.inf
        self._gain_scale = driver.count_varying_parameters() * self._sampler.mean_weight

    def run_iterations(self, max_count: float) -> _MonteCarloRun:
        """Iterate until convergence, the end of the budget, or a total of `max_count` iterations."""
        options = self._driver.settings.options
        max_count = min(max_count, options.get("iterations", _DEFAULT_MAX_ITERATIONS))
        with toolkit.ProgressBar(1) as progress:
            while not self.converged and len(self.trace) < max_count and time.monotonic() < options.get_deadline():
                gain = self._run_iteration()
                self.converged = gain <= _GAIN_PER_PARAMETER * self._gain_scale
                progress.advance_to(1 / max(gain / (_GAIN_PER_PARAMETER * self._gain_scale), 1))
                if self._previous_gain / 2 < gain < self._gain_scale:  # the noise of the draws may dominate the gain
                    max_count_in_memory = count_affordable_values(self._driver.settings) / self._sampler.value_count
                    if 2 * self._completion_count <= min(_MAX_COMPLETION_COUNT, max_count_in_memory):
                        self._completion_count *= 2
                self._previous_gain = gain
        return self

    def finish_trace(self) -> None:
        """Append a more precise estimate of the final log-likelihood."""
        e_step = self._draw_completions(_MIN_COMPLETION_COUNT, _FINAL_SAMPLE_SIZE, must_be_reliable=self.converged)
        iterate, _ = self._driver.run_e_step(e_step, self.parameters)
        self.trace.append(iterate[:2])
        self.objective = iterate.objective

    def _run_iteration(self) -> float:
        """Draw new completions, improve the parameters on them, and return the gain of the objective."""
        driver = self._driver
        count = self._completion_count
        e_step = self._draw_completions(count, count, must_be_reliable=len(self.trace) > 2 * _SCREENING_ITERATIONS)
        start, probabilities = driver.run_e_step(e_step, self.parameters)
        is_first = not self.trace
        self.trace.append(start[:2])
        previous_objective = start.objective
        for _ in range(_STEPS_PER_DRAW):
            self.parameters = driver.run_m_step(e_step, self.parameters, probabilities)
            iterate, probabilities = driver.run_e_step(e_step, self.parameters)
            self.objective = iterate.objective
            if abs(self.objective - previous_objective) < _GAIN_PER_PARAMETER * self._gain_scale / _STEPS_PER_DRAW**2:
                break
            previous_objective = self.objective
        return math.inf if is_first else abs(self.objective - start.objective)  # the log prior of a start is unknown

    def _draw_completions(self, count: int, min_sample_size: float, must_be_reliable: bool) -> EStep:
        driver = self._driver
        draws = self._sampler.draw_from_posterior(self.parameters.evaluators, count, min_sample_size, driver.rng)
        if must_be_reliable and draws.unreliable_row is not None:
            raise self._sampler.build_unreliable_error(draws.unreliable_row)
        self.stderr = draws.stderr
        return driver.create_e_step(draws.solver)


def _merge_equal_rows(network: toolkit.DensityNetwork, rows: WeightedRows, variable_mask: Flags) -> WeightedRows:
    """Return one row for each distinct value of the selected variables and their parents, if that speeds up EM."""
    is_used = variable_mask.copy()
    is_used[network.edges[0, variable_mask[network.edges[1]]]] = True
    is_incomplete = np.isnan(rows.values).any(axis=1)
    parents = network.edges[0, variable_mask[network.edges[1]]]
    # Without missing parents there is one pass. Rows with a missing number need draws of their own.
    if not is_incomplete[parents].any() or (is_incomplete & network.model.domain.is_numeric)[parents].any():
        return rows
    keys = np.ascontiguousarray(np.nan_to_num(rows.values[is_used], nan=np.inf).T)
    _, representatives, indices = np.unique(
        keys.view(f"V{keys[0].nbytes}").ravel(), return_index=True, return_inverse=True
    )
    return WeightedRows(
        rows.values[:, representatives],
        np.bincount(indices, rows.weights),
        np.bincount(indices, rows.case_counts),
        rows.labels[representatives],
    )
