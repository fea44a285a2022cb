"""Queries about frames with continuous columns.

Rows with the same pattern of missing values and discrete states share one factorization. The prior probabilities of
the discrete states come from one subquery for each batch of rows.
"""

import math
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined
from sepset_kernels.exact.sparse_qr import VARIANCES_BY_SOLVING
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_plugins.gaussian.equations import NO_INDICES, EquationPlan, find_indices
from sepset_plugins.gaussian.network import AncestorFinder, HybridNetwork

_MAX_COMPONENT_COUNT = 1 << 14  # a frame with a larger mixture is declined, and is then answered row by row
_BATCH_ENTRY_COUNT = 1 << 20  # bounds the temporary arrays of a batch
_MAX_BATCH_ROW_COUNT = 1 << 14
_OVERHEAD_OPERATIONS = 1e5  # spent in Python
_SHARED_FACTORIZATION_FRACTION = 0.01  # of a factorization's cost for each row, if all rows have one pattern


class GaussianFrameSolver:
    """Answers `PredictProba` or `RowLogPartition` for frames with the same columns and the same incomplete columns.

    Each row is a mixture over a discrete target and over the discrete parents that are missing in any row.
    """

    def __init__(self, network: HybridNetwork, query: Any) -> None:
        self._network = network
        cases = query.cases
        column_variables = np.array(cases.continuous_indices, np.int64)
        targets = np.array(query.targets, np.int64)
        is_always_observed, is_ever_observed, is_evidence_ancestor = np.zeros((3, network.sizes.size), np.bool_)
        complete_variables = column_variables[~cases.continuous_columns.has_missing]
        is_always_observed[[*complete_variables, *cases.fully_observed_indices]] = True
        is_ever_observed[column_variables] = True

        ancestral_equations = AncestorFinder(network, network.is_continuous).find_ancestors(column_variables)
        is_evidence_ancestor[ancestral_equations] = True
        continuous_targets = targets[network.is_continuous[targets]]
        barren_finder = AncestorFinder(network, network.is_continuous & ~is_evidence_ancestor)
        barren_equations = barren_finder.find_ancestors(continuous_targets)
        if targets.size:
            ancestral_equations = _select_informative_equations(network, ancestral_equations, is_always_observed)
        self._plan = EquationPlan(
            network,
            ancestral_equations,
            barren_equations,
            is_always_observed,
            is_ever_observed,
            continuous_targets,
            VARIANCES_BY_SOLVING,
        )
        self._source_columns = find_indices(column_variables, self._plan.source_variables)
        self._incomplete_sources = np.flatnonzero(~is_always_observed[self._plan.source_variables])

        self._discrete_targets = np.setdiff1d(targets, continuous_targets)
        excluded_parents = [*cases.fully_observed_indices, *self._discrete_targets]
        incomplete_parents = np.setdiff1d(self._plan.discrete_parents, excluded_parents).astype(np.int64)
        self._enumerated_variables = np.append(self._discrete_targets, incomplete_parents)
        self._component_count = math.prod(network.sizes[self._enumerated_variables].tolist())

    def assess_cost(self, row_count: int) -> Assessment:
        """Return the cost for a frame of `row_count` rows, or decline if its mixture is too large."""
        plan = self._plan
        if self._component_count > _MAX_COMPONENT_COUNT or plan.operations == math.inf:
            return Declined("the missing values of all rows together make too large a mixture", too_costly=True)
        has_many_patterns = self._incomplete_sources.size or plan.discrete_parents.size
        factorization_fraction = 1 if has_many_patterns else _SHARED_FACTORIZATION_FRACTION
        output_count = row_count * self._component_count
        operations = output_count * (factorization_fraction * plan.operations + plan.operations_per_row)
        memory = plan.memory + 100.0 * min(_BATCH_ENTRY_COUNT, output_count)
        return Cost(_OVERHEAD_OPERATIONS + operations, memory, exact=True)

    def answer(self, query: Any) -> Answer:
        """Return each row's log density, its target's probabilities, or its target's mean and sd."""
        cases = query.cases
        network = self._network
        result_shape: tuple[int, ...] = ()
        if query.targets:
            result_shape = (int(network.sizes[query.targets[0]]) or 2,)
        out = np.empty((len(cases), *result_shape))
        component_entry_count = self._component_count * (len(cases.discrete_indices) + 4)
        entries_per_row = (component_entry_count + self._source_columns.size + self._enumerated_variables.size) / 4
        batch_size = int(min(max(_BATCH_ENTRY_COUNT / entries_per_row, 1), _MAX_BATCH_ROW_COUNT))
        subquery_answers: list[Answer] = []

        def process_batch(start: int) -> int:
            rows = range(start, min(start + batch_size, len(cases)))
            order, log_weights, means, variances = self._compute_components(cases, rows, subquery_answers)
            out[rows.start : rows.stop][order] = self._combine_components(log_weights, means, variances, result_shape)
            return len(rows)

        # The discrete subqueries use the threads themselves.
        thread_count = 1 if network.discrete_indices.size else network.options.threads
        with toolkit.ThreadPool(thread_count, len(cases)) as pool:
            for row_count in pool.map(process_batch, range(0, len(cases), batch_size)):
                pool.advance(row_count)
        has_converged = all(answer.converged for answer in subquery_answers)
        return Answer(out, has_converged, exact=all(answer.exact for answer in subquery_answers))

    def _compute_components(
        self, cases: Any, rows: range, subquery_answers: list[Answer]
    ) -> tuple[Any, Floats, Floats, Floats]:
        """Return an order of `rows` and, in that order, the log weights and the target's means and variances.

        The three arrays have the shape (component_count, row_count).
        """
        plan = self._plan
        row_count = len(rows)
        observed_codes = cases.encode_rows(rows)
        values = cases.continuous_columns.read_batch(rows)[self._source_columns]
        patterns = np.concatenate([observed_codes, np.isnan(values[self._incomplete_sources])])
        order, pattern_starts = _group_equal_columns(patterns)
        values = np.ascontiguousarray(values[:, order])
        variables, codes, log_priors = self._compute_log_priors(
            cases.discrete_indices, observed_codes[:, order][:, pattern_starts], subquery_answers
        )

        # Each job is repeated for every component of nonzero prior probability.
        jobs, job_patterns = plan.create_jobs(pattern_starts, row_count)
        job_log_priors = log_priors[:, job_patterns]
        components, job_indices = np.nonzero(job_log_priors > -np.inf)
        component_jobs = jobs[job_indices]
        component_jobs["output_start"] += components * row_count
        parent_codes = codes[np.searchsorted(variables, plan.discrete_parents)][
            :, components, job_patterns[job_indices]
        ]
        job_codes = np.ascontiguousarray(parent_codes.T, np.int64)
        results = plan.run_jobs(component_jobs, job_codes, values, self._component_count * row_count)

        atom_counts, variances = np.zeros((2, self._component_count, jobs.size))
        atom_counts[components, job_indices] = results.atom_counts
        variances[components, job_indices] = results.dispersions.sum(axis=1)
        log_weights = results.log_densities.reshape(-1, row_count) + job_log_priors.repeat(jobs["row_count"], axis=1)
        if atom_counts.any():  # only the components with the most atoms have posterior probability
            atom_counts = atom_counts.repeat(jobs["row_count"], axis=1)
            log_weights[atom_counts < atom_counts.max(axis=0, where=log_weights > -np.inf, initial=0)] = -np.inf
        return order, log_weights, results.means.reshape(-1, row_count), variances.repeat(jobs["row_count"], axis=1)

    def _compute_log_priors(
        self, column_variables: tuple[int, ...], observed_codes: Any, subquery_answers: list[Answer]
    ) -> tuple[Indices, Any, Floats]:
        """Return the relevant discrete variables, their codes, and the log probabilities of those codes.

        The codes have the shape (variable_count, component_count, pattern_count), and the log probabilities have its
        last two axes. The subquery's diagnostics are appended to `subquery_answers`.
        """
        import pandas as pd

        pattern_count = observed_codes.shape[1]
        if not column_variables and not self._enumerated_variables.size:
            return NO_INDICES, np.empty((0, 1, pattern_count), np.int32), np.zeros((1, pattern_count))
        network = self._network
        variables = np.union1d(column_variables, self._enumerated_variables).astype(np.int64)
        codes = np.full((variables.size, self._component_count, pattern_count), -1, np.int32)
        codes[np.searchsorted(variables, column_variables)] = observed_codes[:, None]
        is_consistent = np.ones(codes.shape[1:], np.bool_)
        flat_indices = np.arange(self._component_count)[:, None]
        for variable in self._enumerated_variables[::-1]:
            flat_indices, states = np.divmod(flat_indices, network.sizes[variable])
            variable_codes = codes[np.searchsorted(variables, variable)]
            is_consistent &= (variable_codes < 0) | (variable_codes == states)
            variable_codes[:] = states

        domain = network.model.domain
        columns = {}
        for variable, variable_codes in zip(variables.tolist(), codes, strict=True):
            dtype = pd.CategoricalDtype(list(domain.labels[variable]))
            columns[domain.variables[variable]] = pd.Categorical.from_codes(
                variable_codes[is_consistent], dtype=dtype, validate=False
            )
        subquery = ss.queries.RowLogPartition(pd.DataFrame(columns, copy=False))
        subquery.check(network.discrete_solver.model)
        answer = network.discrete_solver.answer(subquery)
        subquery_answers.append(answer._replace(value=None))
        log_priors = np.where(is_consistent, 0.0, -np.inf)
        log_priors[is_consistent] = answer.value
        return variables, codes, log_priors

    def _combine_components(
        self, log_weights: Floats, means: Floats, variances: Floats, result_shape: tuple[int, ...]
    ) -> Any:
        """Return the result of each row, with shape (row_count, *result_shape)."""
        if not result_shape:
            return log_weights[0] if len(log_weights) == 1 else toolkit.log_sum_exp(log_weights, axis=0)
        with np.errstate(invalid="ignore"):  # an impossible row gives NaN
            weights = np.exp(log_weights - log_weights.max(axis=0))
        weights /= weights.sum(axis=0)
        if self._discrete_targets.size:
            return weights.reshape(*result_shape, -1, log_weights.shape[1]).sum(axis=1).T
        mean = (weights * means).sum(axis=0)
        sd = np.sqrt((weights * (variances + np.square(means - mean))).sum(axis=0))
        return np.stack([mean, sd], axis=1)


def _select_informative_equations(network: HybridNetwork, equations: Indices, is_always_observed: Flags) -> Indices:
    """Return the equations that can affect a prediction: those with an unobserved term, and deterministic ones.

    A row can violate a deterministic equation, and then has no prediction.
    """
    arities, term_variables = network.get_scopes(equations)
    has_noise = np.array([table[:, 1:2].all() for table in network.model.tables])
    is_informative = ~has_noise[network.arrays.conditional_indices[equations]]
    term_equations = np.arange(equations.size).repeat(arities)
    is_informative[term_equations[~is_always_observed[term_variables]]] = True
    return equations[is_informative]


def _group_equal_columns(matrix: Any) -> tuple[Any, Indices]:
    """Return an order in which equal columns of `matrix` are adjacent, and the start of each group in that order."""
    if not len(matrix):
        return slice(None), np.zeros(1, np.int64)
    order = np.lexsort(matrix)
    return order, np.append(0, np.flatnonzero(np.diff(matrix[:, order]).any(axis=0)) + 1)
