"""Completions of blocks: assignments of their missing values, enumerated or drawn, and their posterior weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepset.inference.densities.blocks import Families, HiddenBlocks
from sepset.inference.densities.network import DensityNetwork
from sepset.models.density_evaluators import DensityEvaluator
from sepset.models.parent_values import ParentValues
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Flags, Floats, Indices


class CompletedRows(NamedTuple):
    """Copies of some families without missing values, as the arguments of their conditional's methods.

    Attributes
    ----------
    families : Families
        The families.
    family_indices : ndarray of shape (row_count,)
        The family of which each row is a copy.
    copy_indices : ndarray of shape (row_count,)
        The index of each row among the copies of its family.
    values : ndarray of shape (row_count,)
        The value or label index of the child.
    parents : ParentValues
        Those of its parents.
    """

    families: Families
    family_indices: Indices
    copy_indices: Indices
    values: Floats
    parents: ParentValues

    def compute_log_density(self, evaluators: Sequence[DensityEvaluator]) -> Floats:
        """Compute the log density of each row.

        Parameters
        ----------
        evaluators : sequence of DensityEvaluator
            The evaluator of each distinct conditional of the network.

        Returns
        -------
        ndarray of shape (row_count,)
            The log densities.
        """
        return evaluators[self.families.conditional_index].compute_log_density(self.values, self.parents)


def complete_families(
    network: DensityNetwork,
    families: Families,
    copy_counts: Indices,
    strides: Indices | None = None,
    draws: Floats | None = None,
) -> CompletedRows:
    """Copy each family several times, with other values for its cells in each copy.

    Parameters
    ----------
    network : DensityNetwork
        The network.
    families : Families
        The families.
    copy_counts : ndarray of shape (family_count,)
        The number of copies of each family.
    strides : ndarray of shape (family_count, parent_count + 1), optional
        To enumerate labels: in copy k, a cell has the label index `k // stride % state_count`.
    draws : ndarray of shape (cell_count, copy_count), optional
        Instead of `strides`, the value of each cell in each copy.

    Returns
    -------
    CompletedRows
        The copies, with those of one family in consecutive rows.
    """
    parent_states = network.arrays.parent_states[families.conditional_index]
    column_states = [*parent_states, network.arrays.conditionals[families.conditional_index].states]
    family_indices = np.arange(copy_counts.size).repeat(copy_counts)
    copy_indices = np.arange(family_indices.size) - (copy_counts.cumsum() - copy_counts)[family_indices]
    columns = families.values.T.take(family_indices, axis=1)
    for column_index in np.flatnonzero(families.cells.max(axis=0) >= 0).tolist():
        cells = families.cells[family_indices, column_index]
        rows = np.flatnonzero(cells >= 0)
        if strides is not None:
            row_strides = strides[family_indices[rows], column_index]
            columns[column_index, rows] = copy_indices[rows] // row_strides % len(column_states[column_index])
        else:
            assert draws is not None
            columns[column_index, rows] = draws[cells[rows], copy_indices[rows]]
    parents = ParentValues(parent_states, columns[:-1].T)
    return CompletedRows(families, family_indices, copy_indices, columns[-1], parents)


class Completions:
    """The completions of some blocks: all assignments of their cells, or the given draws.

    Parameters
    ----------
    blocks : HiddenBlocks
        All blocks.
    block_mask : ndarray of shape (block_count,)
        The blocks to complete. Without `draws`, their sizes must be finite.
    draws : ndarray of shape (cell_count, draw_count), optional
        The value of each cell in each completion of its block.

    Attributes
    ----------
    block_indices : ndarray
        The selected blocks, in ascending order.
    rows : list of CompletedRows
        For each conditional that has families in those blocks, a row for each family and completion.
    row_completions : list of ndarray
        For each of `rows`, the index of the completion of each row.
    completion_counts : ndarray
        The number of completions of each selected block. They are indexed block by block.
    """

    def __init__(self, blocks: HiddenBlocks, block_mask: Flags, draws: Floats | None = None) -> None:
        self.block_indices: Indices = np.flatnonzero(block_mask)
        sizes = blocks.block_sizes if draws is None else draws.shape[1]
        block_counts = np.where(block_mask, sizes, 0).astype(np.int64)
        block_starts = block_counts.cumsum() - block_counts
        self.completion_counts: Indices = block_counts[block_mask]
        self._starts = block_starts[block_mask]
        cell_strides = _compute_cell_strides(blocks, block_mask) if draws is None else None
        self.rows: list[CompletedRows] = []
        self.row_completions: list[Indices] = []
        for families in blocks.select_families(block_mask):
            strides = None if cell_strides is None else cell_strides[families.cells]
            rows = complete_families(blocks.network, families, block_counts[families.blocks], strides, draws)
            self.rows.append(rows)
            self.row_completions.append(block_starts[families.blocks][rows.family_indices] + rows.copy_indices)

    def sum_by_completion(self, row_values: Sequence[Floats]) -> Floats:
        """Add up values of the rows, such as their log densities, within each completion.

        Parameters
        ----------
        row_values : sequence of ndarray
            For each of `rows`, a value for each row.

        Returns
        -------
        ndarray of shape (completion_count,)
            The sums.
        """
        sums = np.zeros(self.completion_counts.sum())
        for completions, values in zip(self.row_completions, row_values, strict=True):
            sums += np.bincount(completions, values, sums.size)
        return sums

    def normalize_weights(self, log_weights: Floats) -> tuple[Floats, Floats]:
        """Normalize the weights of the completions within each block.

        Parameters
        ----------
        log_weights : ndarray of shape (completion_count,)
            The log weight of each completion.

        Returns
        -------
        log_totals : ndarray
            The log of the total weight of each selected block.
        probabilities : ndarray of shape (completion_count,)
            The posterior probability of each completion, or 0 in a block of weight zero.
        """
        if not log_weights.size:
            return np.empty(0), np.empty(0)
        maxima = np.nan_to_num(np.maximum.reduceat(log_weights, self._starts), neginf=0)
        weights = np.exp(log_weights - maxima.repeat(self.completion_counts))
        totals = np.add.reduceat(weights, self._starts)
        # A total is 0, or at least the largest weight, which is 1.
        return log_allowing_zero(totals) + maxima, weights / np.maximum(totals, 1).repeat(self.completion_counts)


def _compute_cell_strides(blocks: HiddenBlocks, block_mask: Flags) -> Indices:
    """Return each cell's stride in the enumeration of its block, and a last entry for the index -1."""
    strides = np.ones(blocks.cell_blocks.size + 1, np.int64)
    cells = np.flatnonzero(block_mask[blocks.cell_blocks])
    cells = cells[np.argsort(blocks.cell_blocks[cells], kind="stable")]
    sorted_blocks = blocks.cell_blocks[cells]
    positions = np.arange(cells.size) - sorted_blocks.searchsorted(sorted_blocks)
    state_counts = blocks.network.model.domain.sizes[blocks.cell_variables[cells]]
    for position in range(1, positions.max(initial=0) + 1):
        previous_indices = np.flatnonzero(positions == position) - 1
        strides[cells[previous_indices + 1]] = strides[cells[previous_indices]] * state_counts[previous_indices]
    return strides
