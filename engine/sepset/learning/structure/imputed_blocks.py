"""Blocks of rows whose missing values are filled in, and their first values.

A draw depends only on a key and on the position of its cell among all rows. The imputed rows are therefore the same
however they are divided among threads or partitions.
"""

from typing import NamedTuple

import numpy as np

from sepset.data.training_data import TrainingData
from sepset.runtime.shards.base import Shards
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.learning.imputation import generate_uniforms

_DONOR_COUNT = 512  # the observed values of a column from which its first imputed values are drawn


class ImputedBlock(NamedTuple):
    """Consecutive rows. Shards may be computed more than once, so only a new copy of a block may be modified."""

    rows: TrainingData
    is_missing: Flags
    """(variable_count, row_count): whether each value is imputed."""
    first_row: int
    """The number of rows in the preceding blocks."""

    def copy_rows(self) -> ImputedBlock:
        """Return this block with a copy of its codes and values."""
        return self._replace(rows=self.rows._replace(codes=self.rows.codes.copy(), values=self.rows.values.copy()))

    def draw_uniforms(self, key: int, variables: Indices | int, row_indices: Indices) -> Floats:
        """Return a uniform variate in [0, 1) for each of these cells."""
        counters = (self.first_row + row_indices) * len(self.is_missing) + variables
        uniforms = np.empty(counters.size)
        generate_uniforms(np.uint64(key), counters, uniforms)
        return uniforms


def draw_key(rng: np.random.Generator) -> int:
    """Return a key for `ImputedBlock.draw_uniforms`."""
    return int(rng.integers(2**63))


def get_block_rows(block: ImputedBlock) -> TrainingData:
    """Return the completed rows of a block."""
    return block.rows


def fill_missing_values(
    shards: Shards[TrainingData], row_counts: list[int], incomplete_variables: Indices, rng: np.random.Generator
) -> Shards[ImputedBlock]:
    """Return the shards with each missing value drawn from the observed values of its column, or 0 if it has none."""
    observed_counts = np.array(shards.map(_count_observed_values, incomplete_variables))
    donor_ranks = rng.random((incomplete_variables.size, _DONOR_COUNT)) * observed_counts.sum(axis=0)[:, None]
    preceding_counts = list(observed_counts.cumsum(axis=0) - observed_counts)
    donors = shards.zip_items(preceding_counts).sum(_read_donors, incomplete_variables, donor_ranks.astype(np.int64))
    first_rows = np.cumsum([0, *row_counts[:-1]]).tolist()
    return shards.zip_items(first_rows).derive(_fill_block, incomplete_variables, donors, draw_key(rng)).persist()


def _count_observed_values(rows: TrainingData, variables: Indices) -> Indices:
    return np.add.reduce(rows.codes[variables] >= 0, axis=1, dtype=np.int64)  # type: ignore[no-any-return]


def _read_donors(rows_and_counts: tuple[TrainingData, Indices], variables: Indices, ranks: Indices) -> Floats:
    """Return the codes or values that have `ranks` among the observed ones of `variables`, and 0 for other shards'."""
    rows, preceding_counts = rows_and_counts
    is_observed = rows.codes[variables] >= 0
    observed_counts = np.add.reduce(is_observed, axis=1, dtype=np.int64)
    local_ranks = ranks - preceding_counts[:, None]
    positions, donor_indices = np.nonzero((local_ranks >= 0) & (local_ranks < observed_counts[:, None]))
    observed_cell_indices = (observed_counts.cumsum() - observed_counts)[positions] + local_ranks[
        positions, donor_indices
    ]
    row_indices = np.flatnonzero(is_observed)[observed_cell_indices] % rows.weights.size
    value_indices = rows.value_indices[variables[positions]]
    is_continuous = value_indices >= 0
    cells = rows.codes[variables[positions], row_indices].astype(np.float64)
    cells[is_continuous] = rows.values[value_indices[is_continuous], row_indices[is_continuous]]
    donors = np.zeros(ranks.shape)
    donors[positions, donor_indices] = cells
    return donors


def _fill_block(rows_and_start: tuple[TrainingData, int], variables: Indices, donors: Floats, key: int) -> ImputedBlock:
    """Return the rows with each missing value of `variables` drawn from its row of `donors`."""
    block = ImputedBlock(rows_and_start[0], rows_and_start[0].codes < 0, rows_and_start[1]).copy_rows()
    rows = block.rows
    positions, row_indices = np.divmod(np.flatnonzero(block.is_missing[variables]), rows.weights.size)
    cell_variables = variables[positions]
    donor_indices = (block.draw_uniforms(key, cell_variables, row_indices) * _DONOR_COUNT).astype(np.int64)
    cells = donors[positions, donor_indices]
    value_indices = rows.value_indices[cell_variables]
    is_continuous = value_indices >= 0
    rows.codes[cell_variables, row_indices] = np.where(is_continuous, 0, cells)
    rows.values[value_indices[is_continuous], row_indices[is_continuous]] = cells[is_continuous]
    return block
