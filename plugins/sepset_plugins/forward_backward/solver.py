"""Queries on a hidden Markov model: emission weights from the evidence, and the outputs' posteriors from the states'.

`variable` is always a plate variable, which has one member for each step.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Mixture
from sepset_kernels.jit import Codes, Floats
from sepset_kernels.simd import LANE_COUNT
from sepset_plugins.forward_backward.hmm_detection import HMMStructure

_BATCH_ENTRY_COUNT = 1 << 18  # bounds the temporary arrays for soft evidence
_MIN_COLUMNWISE_ROW_COUNT = 1000  # for more rows, NumPy finds their maxima faster one column at a time


class HMMSolver:
    """Answers queries by the forward-backward and Viterbi algorithms, and by backward sampling."""

    def __init__(self, hmm: HMMStructure) -> None:
        self._hmm = hmm
        self._state_variable = hmm.state_variable
        self._state_count = hmm.initial_probabilities.size
        self._is_sequence_start = np.zeros(hmm.state_variable.size + 1, np.bool_)
        self._is_sequence_start[:: hmm.state_variable.shape[-1]] = True

    def answer(self, query: Any) -> Any:
        """Return the unlabeled value of `query`."""
        evidence = query.evidence
        state_variable = self._state_variable
        is_mpe = isinstance(query, ss.queries.MPE)
        reduce_log_values = np.max if is_mpe else toolkit.log_sum_exp
        log_emissions, emission_rows, log_total = self._compute_log_emissions(evidence, reduce_log_values)
        runner = toolkit.ForwardBackwardRunner(
            self._hmm.initial_probabilities,
            self._hmm.transitions,
            log_emissions,
            emission_rows,
            self._is_sequence_start,
        )

        # The messages are written directly into the array of marginals, to avoid a copy.
        state_indices: Any = range(state_variable.start, state_variable.stop)
        needs_outputs = isinstance(query, ss.queries.Marginals) and query.targets != state_indices
        state_entry_count = state_variable.size * self._state_count
        state_start = 0
        entry_count = state_entry_count
        if needs_outputs:
            state_start = evidence.domain.get_state_offset(state_variable)
            entry_count += sum(variable.size * len(variable.labels) for variable, _ in self._hmm.emissions)
        marginals = np.zeros(entry_count + LANE_COUNT)
        if log_total > -math.inf:
            log_total += runner.run_forward(marginals[state_start:], is_mpe)

        if isinstance(query, ss.queries.LogPartition):
            return log_total
        if log_total == -math.inf:
            raise evidence.impossible()
        if is_mpe:
            codes, _ = self._complete_paths(evidence, runner.trace_paths(), None)
            return codes[:, 0], log_total
        if isinstance(query, ss.queries.Sample):
            return self._draw_samples(query, runner)

        runner.run_backward()
        state_stop = state_start + state_entry_count
        marginals[state_stop : state_stop + LANE_COUNT] = 0  # the forward pass overwrote these
        state_marginals = marginals[state_start:state_stop].reshape(-1, self._state_count)
        mixtures = self._compute_output_marginals(query, state_marginals, marginals) if needs_outputs else []
        if needs_outputs and query.targets:
            marginals = _select_marginals(marginals, evidence.domain, query.targets)
        else:
            marginals = marginals[:entry_count]
        return (marginals, mixtures) if evidence.domain.has_continuous else marginals

    def _draw_samples(self, query: Any, runner: toolkit.ForwardBackwardRunner) -> dict[int, Any]:
        """Return the draws of each target, or of all variables if there are no targets."""
        rng = np.random.default_rng(query.seed)
        codes, values = self._complete_paths(query.evidence, runner.trace_paths(query.count, rng), rng)
        labels = query.evidence.domain.labels
        return {index: codes[index] if labels[index] else values[index] for index in query.targets or range(len(codes))}

    def _compute_log_emissions(self, evidence: toolkit.Evidence, reduce_log_values: Any) -> tuple[Floats, Codes, float]:
        """Return the rows of per-state log likelihoods of the evidence, each step's row index, and a log offset.

        Each row's maximum is subtracted, and the offset is the sum of those maxima over the steps.
        `reduce_log_values` is the log-sum-exp or the maximum, which eliminates an unobserved output.
        """
        terms = self._list_emission_terms(evidence, reduce_log_values)
        if len(terms) == 1:
            log_emissions, rows = terms[0]
        else:
            log_emissions = np.zeros((1, self._state_count))
            rows = np.zeros(self._state_variable.size, np.int32)
            for term_log_emissions, term_rows in terms:
                if len(log_emissions) * len(term_log_emissions) < rows.size:  # each pair of rows is computed once
                    log_emissions = (log_emissions[:, None] + term_log_emissions).reshape(-1, self._state_count)
                    rows = rows * np.int32(len(term_log_emissions)) + term_rows
                else:
                    log_emissions = log_emissions[rows] + term_log_emissions[term_rows]
                    rows = np.arange(rows.size, dtype=np.int32)
        if len(log_emissions) < _MIN_COLUMNWISE_ROW_COUNT:
            maxima = log_emissions.max(axis=1)
        else:
            maxima = np.maximum.reduce(list(log_emissions.T))
        return log_emissions - np.where(maxima > -np.inf, maxima, 0)[:, None], rows, float(maxima.take(rows).sum())

    def _list_emission_terms(self, evidence: toolkit.Evidence, reduce_log_values: Any) -> list[tuple[Floats, Codes]]:
        """Return the rows of log likelihoods and each step's row, for each output and for evidence on the states."""
        terms = []
        for variable, table in [(self._state_variable, np.eye(self._state_count)), *self._hmm.emissions]:
            if not variable.labels:
                assert evidence.values is not None
                values = evidence.values[variable.start : variable.stop]
                log_densities = toolkit.compute_gaussian_log_densities(table, values, np.empty((values.size, 0)))
                log_densities[np.isnan(values)] = 0
                terms.append((log_densities, np.arange(values.size, dtype=np.int32)))
                continue
            codes = evidence.codes[variable.start : variable.stop]
            soft_evidence = _get_soft_evidence(evidence, variable)
            if variable is self._state_variable and soft_evidence is None and codes.max() < 0:
                continue
            # Row 0 is for a missing value. Then there is a row for each label, and one for each soft observation.
            log_table = toolkit.log_allowing_zero(table)
            missing_row = (
                reduce_log_values(log_table, axis=1) if reduce_log_values is np.max else np.zeros(self._state_count)
            )
            log_likelihoods = np.concatenate([missing_row[None], log_table.T])
            rows = codes + np.int32(1)
            if soft_evidence is not None:
                steps, log_weights = soft_evidence
                rows[steps] = len(log_likelihoods) + np.arange(steps.size)
                if variable is not self._state_variable:
                    log_weights = _eliminate_output(log_likelihoods[1:], log_weights, reduce_log_values)
                log_likelihoods = np.concatenate([log_likelihoods, log_weights])
            terms.append((log_likelihoods, rows))
        return terms

    def _compute_output_marginals(self, query: Any, state_marginals: Floats, marginals: Floats) -> list[Mixture]:
        """Write the discrete outputs' posteriors to `marginals`, and return those of the continuous outputs."""
        mixtures = []
        for variable, table in self._hmm.emissions:
            if variable.labels:
                _write_discrete_marginals(query.evidence, variable, table, state_marginals, marginals)
            else:
                mixtures += _build_mixtures(query.evidence, variable, table, state_marginals, query.targets)
        return mixtures

    def _complete_paths(
        self, evidence: toolkit.Evidence, paths: Codes, rng: np.random.Generator | None
    ) -> tuple[Codes, Any]:
        """Return the codes and the values of all variables given the states' `paths`, as (variable_count, path_count).

        Unobserved outputs are drawn with `rng`, or take their most probable labels if it is None.
        """
        codes = np.empty((len(evidence.domain), paths.shape[1]), np.int32)
        values: Any = np.empty(codes.shape) if evidence.values is not None else None
        codes[self._state_variable.start : self._state_variable.stop] = paths
        for variable, table in self._hmm.emissions:
            members = slice(variable.start, variable.stop)
            if variable.labels:
                observed_codes = evidence.codes[members, None]
                codes[members] = np.where(observed_codes < 0, _select_labels(table, paths, rng), observed_codes)
                for steps, log_weights in _iter_soft_evidence(evidence, variable, table.size):
                    step_tables = _condition_table(table, log_weights[:, None]).reshape(-1, table.shape[1])
                    rows = paths[steps] + len(table) * np.arange(steps.size)[:, None]
                    codes[variable.start + steps] = _select_labels(step_tables, rows, rng)
            else:
                assert evidence.values is not None
                assert rng is not None
                observed_values = evidence.values[members, None]
                draws = rng.normal(table[paths, 0], table[paths, 1])
                values[members] = np.where(np.isnan(observed_values), draws, observed_values)
        return codes, values


def _get_soft_evidence(evidence: toolkit.Evidence, variable: Any) -> tuple[Any, Floats] | None:
    """Return the steps at which a discrete variable has `OneOf` or `Likelihood` evidence, and their log weights."""
    if evidence.log_weights is None:
        return None
    start = evidence.domain.get_state_offset(variable)
    log_weights = evidence.log_weights[start : start + variable.size * len(variable.labels)].reshape(variable.size, -1)
    steps = np.flatnonzero(log_weights.any(axis=1))
    return (steps, log_weights[steps]) if steps.size else None


def _iter_soft_evidence(
    evidence: toolkit.Evidence, variable: Any, entries_per_step: int
) -> Iterator[tuple[Any, Floats]]:
    """Yield the result of `_get_soft_evidence` in batches, for a computation with `entries_per_step` entries."""
    soft_evidence = _get_soft_evidence(evidence, variable)
    if soft_evidence is None:
        return
    steps, log_weights = soft_evidence
    batch_size = max(_BATCH_ENTRY_COUNT // entries_per_step, 1)
    for start in range(0, len(steps), batch_size):
        yield steps[start : start + batch_size], log_weights[start : start + batch_size]


def _eliminate_output(log_table: Floats, log_weights: Floats, reduce_log_values: Any) -> Floats:
    """Return the log likelihood of soft evidence on an output, with shape (step_count, state_count).

    `log_table` has shape (label_count, state_count), and `log_weights` has shape (step_count, label_count).
    """
    batch_count = min(len(log_weights) * log_table.size // _BATCH_ENTRY_COUNT + 1, len(log_weights))
    batches = np.array_split(log_weights, batch_count)
    return np.concatenate([reduce_log_values(log_table + batch[:, :, None], axis=1) for batch in batches])


def _condition_table(table: Floats, log_weights: Floats) -> Floats:
    """Return each row of `table` conditioned on soft evidence, or zeros where the evidence is impossible."""
    log_products = toolkit.log_allowing_zero(table) + log_weights
    log_totals = np.nan_to_num(toolkit.log_sum_exp(log_products, axis=-1), neginf=0)
    return np.exp(log_products - log_totals[..., None])


def _select_labels(table: Floats, rows: Any, rng: np.random.Generator | None) -> Any:
    """Return a code for each of the `rows` of `table`: a draw by the inverse CDF, or the mode if `rng` is None."""
    if rng is None:
        return table.argmax(axis=1)[rows]
    label_count = table.shape[1]
    cumulative_sums = table.cumsum(axis=1)
    thresholds = rng.random(rows.shape) * cumulative_sums[rows, -1]
    codes = np.zeros(rows.shape, np.int32)
    for bit in reversed(range(label_count.bit_length())):  # a binary search for the first sum above the threshold
        codes += (cumulative_sums[rows, np.minimum(codes + (1 << bit), label_count) - 1] <= thresholds) << bit
    return codes


def _write_discrete_marginals(
    evidence: toolkit.Evidence, variable: Any, table: Floats, state_marginals: Floats, marginals: Floats
) -> None:
    """Write the posterior of each member of a discrete output to its range of `marginals`, which holds zeros."""
    start = evidence.domain.get_state_offset(variable)
    label_count = len(variable.labels)
    codes = evidence.codes[variable.start : variable.stop]
    out = marginals[start : start + variable.size * label_count].reshape(-1, label_count)
    out.ravel()[np.arange(0, out.size, label_count) + np.maximum(codes, 0)] = 1
    if codes.min() < 0:
        is_missing = codes < 0
        out[is_missing] = state_marginals[is_missing] @ table
    for steps, log_weights in _iter_soft_evidence(evidence, variable, table.size):
        out[steps] = np.einsum("ts,tsx->tx", state_marginals[steps], _condition_table(table, log_weights[:, None]))


def _build_mixtures(
    evidence: toolkit.Evidence, variable: Any, table: Floats, state_marginals: Floats, targets: Any
) -> list[Mixture]:
    """Return the posteriors of a continuous output: mixtures for its missing members, and point masses for the rest."""
    assert evidence.values is not None
    member_indices = np.arange(variable.start, variable.stop)
    if targets:
        member_indices = np.intersect1d(member_indices, targets)
    values = evidence.values[member_indices]
    is_observed = ~np.isnan(values)
    missing_indices = member_indices[~is_observed]
    means, sds = np.broadcast_to(table.T[:, :, None], (2, len(table), missing_indices.size))
    return [
        Mixture(missing_indices, state_marginals[missing_indices - variable.start].T, means, np.square(sds)),
        Mixture(member_indices[is_observed], np.ones(1), values[None, is_observed], np.zeros((1, is_observed.sum()))),
    ]


def _select_marginals(marginals: Floats, domain: Any, targets: Any) -> Floats:
    """Return the concatenated marginals of `targets`, from those of all variables."""
    target_indices = np.array(targets)
    sizes = domain.sizes[target_indices]
    shifts = domain.state_starts[target_indices] - sizes.cumsum() + sizes
    return marginals[np.arange(sizes.sum()) + np.repeat(shifts, sizes)]  # type: ignore[no-any-return]
