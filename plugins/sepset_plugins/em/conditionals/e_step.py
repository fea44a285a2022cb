"""The E-step for any conditionals: completed copies of each family, with their posterior probabilities.

A small block of missing labels is enumerated. A large one, such as the chain of a hidden Markov model, goes to an
expectation engine. A block with a missing number is completed by draws, which `monte_carlo` provides.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import FitSettings, ParentValues
from sepset_kernels.jit import Flags, Floats, Indices

MAX_ENUMERATED_BLOCK_SIZE = 64
_BYTES_PER_COMPLETED_VALUE = 64.0  # with the indices, the weights and the copy for the M-step


class WeightedRows(NamedTuple):
    """The rows of a fit."""

    values: Floats
    """(variable_count, row_count), with NaN for a missing value."""
    weights: Floats
    case_counts: Floats
    """(row_count,), as in `TrainingData`."""
    labels: Any
    """(row_count,): the index of the frame."""


class BlockSolver(Protocol):
    """The posterior of some blocks."""

    rows: list[toolkit.CompletedRows]

    def compute_posterior(self, log_densities: Sequence[Floats]) -> tuple[float, list[Floats]]:
        """Return the weighted log-likelihood and the probability of each of `rows`, given their log densities."""

    def find_impossible_block(self, log_densities: Sequence[Floats]) -> int | None:
        """Return a block whose likelihood is zero, or None."""


class CompletionSolver:
    """Blocks whose completions are listed. `log_offsets` is added to the log weight of each completion."""

    def __init__(self, completions: toolkit.Completions, block_weights: Floats, log_offsets: Any = 0.0) -> None:
        self.rows = completions.rows
        self._completions = completions
        self._block_weights = block_weights[completions.block_indices]
        self._log_offsets = log_offsets

    def compute_posterior(self, log_densities: Sequence[Floats]) -> tuple[float, list[Floats]]:
        """Return the weighted log-likelihood and the probability of each of `rows`, given their log densities."""
        log_totals, probabilities = self._normalize_weights(log_densities)
        row_probabilities = [probabilities[indices] for indices in self._completions.row_completions]
        return float(log_totals @ self._block_weights), row_probabilities

    def find_impossible_block(self, log_densities: Sequence[Floats]) -> int | None:
        """Return a block whose likelihood is zero, or None."""
        log_totals, _ = self._normalize_weights(log_densities)
        return next(iter(self._completions.block_indices[log_totals == -math.inf].tolist()), None)

    def _normalize_weights(self, log_densities: Sequence[Floats]) -> tuple[Floats, Floats]:
        completions = self._completions
        return completions.normalize_weights(completions.sum_by_completion(log_densities) + self._log_offsets)


class EliminationSolver:
    """Blocks of equal `weight`, as one Markov network with a variable for each cell and a factor for each family."""

    def __init__(self, blocks: toolkit.HiddenBlocks, block_mask: Flags, weight: float, settings: FitSettings) -> None:
        self._block_mask = block_mask
        self._weight = weight
        cells = np.flatnonzero(block_mask[blocks.cell_blocks])
        cell_sizes = blocks.network.model.domain.sizes[blocks.cell_variables]
        self.rows = []
        arity_groups = []
        scope_groups = []
        size_groups = []
        for families in blocks.select_families(block_mask):
            is_cell = families.cells >= 0
            column_sizes = np.where(is_cell, cell_sizes[families.cells], 1)
            table_sizes = column_sizes.prod(axis=1)
            strides = table_sizes[:, None] // column_sizes.cumprod(axis=1)
            self.rows.append(toolkit.complete_families(blocks.network, families, table_sizes, strides))
            arity_groups.append(is_cell.sum(axis=1))
            scope_groups.append(cells.searchsorted(families.cells[is_cell]))
            size_groups.append(table_sizes)
        arities, scope_variables, self._table_sizes = map(np.concatenate, (arity_groups, scope_groups, size_groups))
        self._table_starts = toolkit.compute_start_offsets(self._table_sizes)
        form = toolkit.ArrayForm(
            sizes=cell_sizes[cells],
            scope_starts=np.append(0, arities.cumsum()),
            scope_variables=scope_variables,
            table_starts=self._table_starts,
            log_tables=np.zeros(self._table_sizes.sum()),
            multipliers=np.ones(arities.size),
            children=np.full(arities.size, -1),
            state_count=int(cell_sizes[cells].sum()),
            has_zeros=False,
        )
        self._engine = toolkit.create_expectation_engine(form, np.full((cells.size, 1), -1), np.ones(1), settings)

    def compute_posterior(self, log_densities: Sequence[Floats]) -> tuple[float, list[Floats]]:
        """Return the weighted log-likelihood and the probability of each of `rows`, given their log densities."""
        log_tables = np.concatenate(log_densities)
        log_scales = np.nan_to_num(np.maximum.reduceat(log_tables, self._table_starts), neginf=0)
        log_partition, counts = self._engine.compute_counts(log_tables - log_scales.repeat(self._table_sizes))
        boundaries = np.cumsum([values.size for values in log_densities])[:-1]
        return self._weight * float(log_partition + log_scales.sum()), np.split(counts, boundaries)

    def find_impossible_block(self, log_densities: Sequence[Floats]) -> int | None:
        """Return a block whose likelihood is zero, or None. It is located by bisection."""
        if self.compute_posterior(log_densities)[0] > -math.inf:
            return None
        candidates = np.flatnonzero(self._block_mask)
        while candidates.size > 1:
            first_half, second_half = np.array_split(candidates, 2)
            masked_densities = [
                np.where(np.isin(rows.families.blocks, first_half)[rows.family_indices], values, 0)
                for rows, values in zip(self.rows, log_densities, strict=True)
            ]
            candidates = second_half if self.compute_posterior(masked_densities)[0] > -math.inf else first_half
        return int(candidates[0])


def create_exact_solvers(
    blocks: toolkit.HiddenBlocks, block_weights: Floats, settings: FitSettings
) -> list[BlockSolver]:
    """Return the solvers of all blocks without a missing number."""
    is_small = blocks.block_sizes <= MAX_ENUMERATED_BLOCK_SIZE
    is_large = ~is_small & np.isfinite(blocks.block_sizes)
    cell_sizes = np.append(blocks.network.model.domain.sizes[blocks.cell_variables], 1).astype(np.float64)
    value_count = 0.0
    for families in blocks.families:
        copy_counts = np.where(is_small[families.blocks], blocks.block_sizes[families.blocks], 0)
        copy_counts += is_large[families.blocks] * cell_sizes[families.cells].prod(axis=1)
        value_count += copy_counts.sum() * families.cells.shape[1]
    require_completion_memory(value_count, settings)
    solvers: list[BlockSolver] = [CompletionSolver(toolkit.Completions(blocks, is_small), block_weights)]
    # An engine returns only the total log Z, so blocks of different weights cannot share one.
    for weight in np.unique(block_weights[is_large]).tolist():
        solvers.append(EliminationSolver(blocks, is_large & (block_weights == weight), weight, settings))
    return solvers


def count_affordable_values(settings: FitSettings) -> float:
    """Return how many values the completed rows may hold within the memory limit."""
    return settings.options.memory_limit / _BYTES_PER_COMPLETED_VALUE


def require_completion_memory(value_count: float, settings: FitSettings) -> None:
    """Raise `TooCostly` if completed rows with `value_count` values exceed the memory limit."""
    if value_count > count_affordable_values(settings):
        required_bytes = value_count * _BYTES_PER_COMPLETED_VALUE
        raise ss.TooCostly(
            f"The completed rows for the plugin's conditionals would take {required_bytes:.2g} bytes, "
            f"and memory_limit is {settings.options.memory_limit:.2g}. Raise it, or fit fewer rows."
        )


class ConditionalRows(NamedTuple):
    """All completed rows of one conditional."""

    values: Floats
    parents: ParentValues
    source_rows: Indices
    """(row_count,): the row of the data from which each comes."""
    is_cell: Flags
    """(row_count, parent_count + 1): whether each value was missing."""


class EStep:
    """The E-step over the blocks of some solvers.

    Attributes
    ----------
    rows : dict
        The `ConditionalRows` of each conditional that has any, by its index.
    """

    def __init__(self, blocks: toolkit.HiddenBlocks, solvers: Sequence[BlockSolver]) -> None:
        self._blocks = blocks
        self._solvers = solvers
        self._cached_densities: dict[int, tuple[Any, Floats]] = {}
        segments: dict[int, list[toolkit.CompletedRows]] = {}
        for solver in solvers:
            for rows in solver.rows:
                segments.setdefault(rows.families.conditional_index, []).append(rows)
        self.rows = {index: self._concatenate_rows(row_groups) for index, row_groups in segments.items()}

    def compute_posterior(self, evaluators: Sequence[Any]) -> tuple[float, dict[int, Floats]]:
        """Return the weighted log-likelihood, and the posterior probability of each of `rows`."""
        log_likelihood = 0.0
        segments: dict[int, list[Floats]] = {}
        for solver in self._solvers:
            log_densities = self._compute_log_densities(solver, evaluators)
            solver_log_likelihood, probabilities = solver.compute_posterior(log_densities)
            log_likelihood += solver_log_likelihood
            for rows, row_probabilities in zip(solver.rows, probabilities, strict=True):
                segments.setdefault(rows.families.conditional_index, []).append(row_probabilities)
        return log_likelihood, {index: np.concatenate(arrays) for index, arrays in segments.items()}

    def find_impossible_row(self, evaluators: Sequence[Any]) -> int | None:
        """Return a row whose likelihood is zero, or None."""
        for solver in self._solvers:
            block = solver.find_impossible_block(self._compute_log_densities(solver, evaluators))
            if block is not None:
                return int(self._blocks.block_rows[block])
        return None

    def _compute_log_densities(self, solver: BlockSolver, evaluators: Sequence[Any]) -> list[Floats]:
        """Return the log densities of the solver's rows. Those of an unchanged conditional are reused."""
        log_densities = []
        for rows in solver.rows:
            evaluator = evaluators[rows.families.conditional_index]
            cached_evaluator, values = self._cached_densities.get(id(rows), (None, np.empty(0)))
            if cached_evaluator is not evaluator:
                values = rows.compute_log_density(evaluators)
                self._cached_densities[id(rows)] = evaluator, values
            log_densities.append(values)
        return log_densities

    def _concatenate_rows(self, row_groups: Sequence[toolkit.CompletedRows]) -> ConditionalRows:
        parents = row_groups[0].parents
        if len(row_groups) > 1:
            parents = ParentValues(parents.states, np.concatenate([rows.parents.values for rows in row_groups]))
        row_blocks = np.concatenate([rows.families.blocks[rows.family_indices] for rows in row_groups])
        is_cell = np.concatenate([(rows.families.cells >= 0)[rows.family_indices] for rows in row_groups])
        values = np.concatenate([rows.values for rows in row_groups])
        return ConditionalRows(values, parents, self._blocks.block_rows[row_blocks], is_cell)
