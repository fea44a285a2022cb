"""The M-step for one conditional of any class, from weighted complete rows."""

from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import FitSettings, Options, ParentValues, TrainingData
from sepset_kernels.jit import Floats
from sepset_plugins.em.conditionals.e_step import ConditionalRows, WeightedRows
from sepset_plugins.em.driver import fit_network

_MIN_RELATIVE_WEIGHT = 1e-100  # lighter rows are omitted, so that a plugin's products of weights do not underflow
_INNER_ITERATIONS = 4  # of EM over the auxiliary variables of a noisy-OR or noisy-MAX


class Parameters(NamedTuple):
    """The current state of each distinct conditional."""

    conditionals: list[Any]
    evaluators: list[Any]
    log_priors: list[float]
    """The log density of the pseudo-counts. It omits the shrinkage of Gaussians, which is re-estimated in each step."""


class MStep:
    """Refits conditionals: a plugin's by its own method, and a built-in one by the learner that it has elsewhere."""

    def __init__(self, network: toolkit.DensityNetwork, rows: WeightedRows, settings: FitSettings) -> None:
        self._rows = rows
        self._settings = settings
        arrays = network.arrays
        self._priors = toolkit.assign_table_priors(
            settings.prior, network.model.domain, arrays.conditional_indices, len(arrays.conditionals)
        )

    def refit_conditionals(
        self, parameters: Parameters, rows: dict[int, ConditionalRows], probabilities: dict[int, Floats]
    ) -> Parameters:
        """Return new parameters, in which each conditional with an entry in `probabilities` is fitted to its `rows`."""
        conditionals, evaluators, log_priors = map(list[Any], parameters)
        for index, row_probabilities in probabilities.items():
            if row_probabilities.any():
                conditional_rows = rows[index]
                conditionals[index], log_priors[index] = self._fit_conditional(
                    conditionals[index], self._priors[index], conditional_rows, row_probabilities
                )
                evaluators[index] = toolkit.create_evaluator(conditionals[index], conditional_rows.parents.states)
        return Parameters(conditionals, evaluators, log_priors)

    def _fit_conditional(
        self, conditional: Any, prior: Any, rows: ConditionalRows, probabilities: Floats
    ) -> tuple[Any, float]:
        """Return the fitted conditional and its log prior."""
        values = rows.values
        parents = rows.parents
        weights = probabilities * self._rows.weights[rows.source_rows]
        shared_type = type(toolkit.get_shared_conditional(conditional))
        if shared_type is ss.CPT:
            return _fit_table(conditional, prior, values, parents, weights)
        case_counts = probabilities * self._rows.case_counts[rows.source_rows]
        is_retained = weights > _MIN_RELATIVE_WEIGHT * weights.max()
        if not is_retained.all():
            values, weights, case_counts = values[is_retained], weights[is_retained], case_counts[is_retained]
            parents = ParentValues(parents.states, parents.values[is_retained])
        if conditional.states and all(parents.states):
            values, parents, weights = _merge_equal_rows(values, parents, weights, len(conditional.states))
            case_counts = weights
        if not toolkit.is_built_in(conditional):
            return toolkit.fit_conditional(conditional, values, parents, weights), 0.0
        return self._fit_family_network(conditional, prior, values, parents, weights, case_counts)

    def _fit_family_network(
        self, conditional: Any, prior: Any, values: Floats, parents: ParentValues, weights: Floats, case_counts: Floats
    ) -> tuple[Any, float]:
        """Fit a Gaussian, a noisy-OR or a noisy-MAX, in a network that has only fixed placeholders as its parents."""
        placeholders = map(toolkit.build_placeholder, conditional.parents, parents.states, strict=True)
        model = ss.BayesianNetwork([*placeholders, conditional])
        is_numeric = model.domain.is_numeric
        columns = np.vstack([parents.values.T, values])
        codes = np.where(is_numeric[:, None], 0, columns).astype(toolkit.get_code_dtype(model.domain.sizes), "C")
        value_indices = np.where(is_numeric, is_numeric.cumsum() - 1, -1)
        numeric_values = np.ascontiguousarray(columns[is_numeric])
        data = TrainingData(codes, numeric_values, value_indices, weights, case_counts, np.arange(weights.size))
        settings = FitSettings(
            Options({"threads": 1, "seed": 0, "iterations": _INNER_ITERATIONS}),
            prior={conditional.variable: prior},
            fixed=tuple(range(len(parents.states))),
            min_sd=self._settings.min_sd,
            has_initial_parameters=True,
        )
        fitted_model, info = fit_network(model, toolkit.ShardedData.from_rows(data, settings.options), settings)
        log_prior = info.objectives[-1] - info.log_likelihood if conditional.states else 0.0
        return fitted_model.declarations[-1], log_prior


def _fit_table(
    conditional: Any, prior: Any, values: Floats, parents: ParentValues, weights: Floats
) -> tuple[ss.CPT, float]:
    state_count = len(conditional.states)
    entries = parents.assignments * state_count + values.astype(np.int64)
    counts = np.bincount(entries, weights, parents.assignment_count * state_count).reshape(-1, state_count)
    prior = toolkit.reshape_prior(prior, conditional.variable, [*map(len, parents.states), state_count])
    pseudo_counts = np.broadcast_to(prior, counts.shape)
    counts = counts + pseudo_counts
    counts[~counts.any(axis=1)] = 1
    table = counts / counts.sum(axis=1, keepdims=True)
    log_prior = toolkit.compute_log_score(pseudo_counts.ravel(), toolkit.log_allowing_zero(table).ravel())
    return ss.CPT(conditional.variable, conditional.states, table, conditional.parents), log_prior


def _merge_equal_rows(
    values: Floats, parents: ParentValues, weights: Floats, state_count: int
) -> tuple[Floats, ParentValues, Floats]:
    """Return the distinct rows of a discrete family, with their total weights."""
    if parents.assignment_count * state_count > values.size:
        return values, parents, weights
    entries = parents.assignments * state_count + values.astype(np.int64)
    totals = np.bincount(entries, weights)
    representatives = np.empty(totals.size, np.int64)
    representatives[entries] = np.arange(entries.size)
    row_indices = representatives[totals > 0]
    return values[row_indices], ParentValues(parents.states, parents.values[row_indices]), totals[totals > 0]
