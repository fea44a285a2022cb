"""Queries about frames. The missing labels of most rows are enumerated together, and the other rows go one by one."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Cost, Mixture, Options, ParentValues
from sepset_kernels.jit import Flags, Floats

_MAX_BLOCK_SIZE = 1024  # a row that has a block with more assignments is a separate query
_BATCH_VALUE_COUNT = 1 << 19  # the values of the families of one batch of rows
_MAX_COMPLETED_VALUE_COUNT = 1 << 22  # the same after enumeration; a larger batch is split
_BYTES_PER_COMPLETED_VALUE = 40.0
_OPERATIONS_PER_VALUE = 20.0
_OVERHEAD_OPERATIONS = 2e4


class FrameSolver:
    """Answers `PredictProba` and `RowLogPartition`. `answer_row(query, row_label)` answers the query of one row."""

    def __init__(
        self, network: toolkit.DensityNetwork, options: Options, answer_row: Callable[[Any, Any], Answer]
    ) -> None:
        self._network = network
        self._domain = network.model.domain
        self._options = options
        self._answer_row = answer_row
        self._max_value_count = min(_MAX_COMPLETED_VALUE_COUNT, options.memory_limit / _BYTES_PER_COMPLETED_VALUE)

    def estimate_cost(self, query: Any) -> Cost:
        """Return the cost of `query` if its rows are complete. Other backends would need the same row queries."""
        operations = _OPERATIONS_PER_VALUE * len(query.cases) * len(self._domain)
        return Cost(_OVERHEAD_OPERATIONS + operations, 0, exact=True)

    def answer(self, query: Any) -> Answer:
        """Return each row's log density, its target's probabilities, or its target's mean and sd."""
        row_count = len(query.cases)
        result_shape = (self._domain.sizes[query.targets[0]] or 2,) if query.targets else ()
        results = np.empty((row_count, *result_shape))
        errors = np.zeros(results.shape)
        row_answers = []
        batch_size = max(_BATCH_VALUE_COUNT // self._network.arrays.scope_variables.size, 1)
        with toolkit.ThreadPool(1, row_count) as progress:
            for start in range(0, row_count, batch_size):
                rows = range(start, min(start + batch_size, row_count))
                values = self._read_rows(query.cases, rows)
                is_enumerated = self._enumerate_rows(query, values, results[rows.start : rows.stop])
                progress.advance(int(is_enumerated.sum()))
                separate_offsets = np.flatnonzero(~is_enumerated).tolist()
                for position, offset in enumerate(separate_offsets):
                    row = start + offset
                    remaining_count = (len(separate_offsets) - position) * (row_count - start) / len(rows)
                    with self._allocate_row_budget(1 / remaining_count):
                        answer = self._answer_separately(query, row, values[:, offset])
                    results[row] = answer.value
                    errors[row] = 0 if answer.stderr is None else answer.stderr
                    row_answers.append(answer)
                    progress.advance(1)
        estimates = [answer for answer in row_answers if not answer.exact]
        if not estimates:
            return Answer(results, exact=True)
        converged = all(answer.converged for answer in estimates)
        sample_size = min((answer.ess for answer in estimates if answer.ess is not None), default=None)
        backend = next((answer.backend for answer in estimates if answer.backend), None)
        return Answer(results, converged, errors, backend=backend, exact=False, ess=sample_size)

    def _allocate_row_budget(self, fraction: float) -> AbstractContextManager[object]:
        """Return a fraction of any time limit. Without one, each row has the default budget of a query."""
        budget = self._options.budget()
        return budget.allocate_fraction(fraction) if budget.has_time_limit else nullcontext()

    def _read_rows(self, cases: Any, rows: range) -> Floats:
        """Return the values and label indices, with shape (variable_count, row_count) and NaN where missing."""
        values = np.full((len(self._domain), len(rows)), np.nan)
        codes = cases.encode_rows(rows)
        values[list(cases.discrete_indices)] = np.where(codes >= 0, codes, np.nan)
        values[list(cases.continuous_indices)] = cases.continuous_columns.read_batch(rows)
        return np.where(np.isnan(values), self._network.constants[:, None], values)

    def _enumerate_rows(self, query: Any, values: Floats, out: Floats) -> Flags:
        """Write the results of the rows whose blocks are all small to `out`, and return which rows those are."""
        network = self._network
        row_count = values.shape[1]
        targets = np.array(query.targets, np.int64)
        is_enumerated = np.isnan(values[network.is_partly_deterministic]).all(axis=0)
        block_values = values
        if self._domain.is_numeric[targets].any():
            # The target must be barren. It then acts as an observed value that ties its parents into one block.
            is_enumerated &= ~network.find_row_ancestors(~np.isnan(values))[targets[0]]
            is_enumerated &= self._has_moments(targets[0])
            block_values = values.copy()
            block_values[targets] = 0
        blocks = toolkit.HiddenBlocks(network, block_values, targets)
        is_enumerated[blocks.block_rows[blocks.block_sizes > _MAX_BLOCK_SIZE]] = False
        block_mask = is_enumerated[blocks.block_rows]
        copy_counts = np.where(block_mask, blocks.block_sizes, 0)
        value_count = sum(copy_counts[group.blocks].sum() * group.cells.shape[1] for group in blocks.families)
        if value_count > self._max_value_count and row_count > 1:
            halves = slice(row_count // 2), slice(row_count // 2, None)
            return np.concatenate([self._enumerate_rows(query, values[:, half], out[half]) for half in halves])
        if is_enumerated.any():
            out[:] = self._combine_completions(blocks, toolkit.Completions(blocks, block_mask), query, row_count)
        return is_enumerated

    def _combine_completions(
        self, blocks: toolkit.HiddenBlocks, completions: toolkit.Completions, query: Any, row_count: int
    ) -> Floats:
        """Return the result of each row. It is arbitrary for a row whose blocks are not in `completions`."""
        target = query.targets[0] if query.targets else -1
        log_densities = [self._compute_log_densities(rows, target) for rows in completions.rows]
        log_totals, probabilities = completions.normalize_weights(completions.sum_by_completion(log_densities))
        log_likelihoods: Any = np.bincount(blocks.block_rows[completions.block_indices], log_totals, row_count)
        if not query.targets:
            return log_likelihoods  # type: ignore[no-any-return]

        conditional_index = self._network.arrays.conditional_indices[target]
        position = [rows.families.conditional_index for rows in completions.rows].index(conditional_index)
        rows = completions.rows[position]
        is_target = rows.families.variables[rows.family_indices] == target
        frame_rows = blocks.block_rows[rows.families.blocks[rows.family_indices[is_target]]]
        weights = probabilities[completions.row_completions[position][is_target]]
        state_count = self._domain.sizes[target]
        if state_count:
            entries = frame_rows * state_count + rows.values[is_target].astype(np.int64)
            results = np.bincount(entries, weights, row_count * state_count).reshape(row_count, state_count)
        else:
            evaluator: Any = self._network.evaluators[conditional_index]
            parents = ParentValues(rows.parents.states, rows.parents.values[is_target])
            means, variances = evaluator.compute_moments(parents)
            row_means = np.bincount(frame_rows, weights * means, row_count)
            terms = weights * (variances + np.square(means - row_means[frame_rows]))
            results = np.stack([row_means, np.sqrt(np.bincount(frame_rows, terms, row_count))], axis=1)
        return np.where(log_likelihoods[:, None] > -math.inf, results, np.nan)

    def _compute_log_densities(self, rows: Any, target: int) -> Floats:
        """Return the log density of each of the completed `rows`, with 0 for those of a numeric `target`."""
        network = self._network
        conditional_index = rows.families.conditional_index
        is_predicted = target >= 0 and self._domain.is_numeric[target]
        if not is_predicted or conditional_index != network.arrays.conditional_indices[target]:
            return rows.compute_log_density(network.evaluators)  # type: ignore[no-any-return]
        is_other = rows.families.variables[rows.family_indices] != target
        parents = ParentValues(rows.parents.states, rows.parents.values[is_other])
        log_densities = np.zeros(is_other.size)
        log_densities[is_other] = network.evaluators[conditional_index].compute_log_density(
            rows.values[is_other], parents
        )
        return log_densities

    def _has_moments(self, variable: int) -> bool:
        index = self._network.arrays.conditional_indices[variable]
        is_gaussian = not self._network.is_density[index]
        return is_gaussian or hasattr(self._network.arrays.conditionals[index], "compute_moments")

    def _answer_separately(self, query: Any, row: int, values: Floats) -> Answer:
        """Return the answer for one row, with its value and standard errors in the layout of the frame's."""
        evidence = toolkit.Evidence(self._domain)
        evidence.codes[:] = np.where(self._domain.is_numeric, -1, np.nan_to_num(values, nan=-1))
        evidence.values = np.where(self._domain.is_numeric, values, np.nan)
        row_label = next(iter(query.cases.index[row : row + 1]))  # iteration gives a Python scalar
        try:
            answer = self._answer_row(query.build_row_query(self._network.model, evidence), row_label)
        except ss.ImpossibleEvidence:
            return Answer(np.nan, exact=True)
        if not isinstance(answer.value, Mixture):
            return answer
        mean_error = answer.value.stderr
        stderr = None if mean_error is None else mean_error.item() * np.array([1, math.sqrt(0.5)])  # as for a normal
        return answer._replace(value=np.ravel(toolkit.compute_moments(answer.value)), stderr=stderr)
