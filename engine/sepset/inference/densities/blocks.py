"""The missing values of rows, grouped into blocks that are independent given the observed values.

A *cell* is a missing value that has to be summed out, because it is requested or has an observed descendant. A *family*
is one variable with its parents in one row. Cells that share a family are in the same *block*.
"""

from typing import NamedTuple

import numpy as np

from sepset.inference.densities.network import DensityNetwork
from sepset.utils.connected_components import label_connected_components
from sepset.utils.typing import Flags, Floats, Indices

_MAX_LOG_BLOCK_SIZE = 700.0  # keeps the number of a block's assignments finite


class Families(NamedTuple):
    """Families that share one conditional, sorted by block. The last column is the child, after its parents."""

    conditional_index: int
    variables: Indices
    """(family_count,): the child."""
    blocks: Indices
    """(family_count,)."""
    values: Floats
    """(family_count, parent_count + 1), with NaN for a cell."""
    cells: Indices
    """(family_count, parent_count + 1), with -1 for an observed value."""

    def select(self, selection: Flags | Indices | slice) -> Families:
        """Return the families that a mask, ascending indices or a slice selects."""
        return Families(
            self.conditional_index,
            self.variables[selection],
            self.blocks[selection],
            self.values[selection],
            self.cells[selection],
        )


class HiddenBlocks:
    """The cells, families and blocks of some rows. Block `r < row_count` has the fully observed families of row `r`.

    Parameters
    ----------
    network : DensityNetwork
        The network.
    values : ndarray of shape (variable_count, row_count)
        The values and label indices, with NaN where they are missing.
    required_variables : ndarray, optional
        The variables whose missing values are cells even if they are barren.
    variable_mask : ndarray of shape (variable_count,), optional
        The variables whose families are included, by default all. A missing parent of one must be included too.

    Attributes
    ----------
    network : DensityNetwork
        The network.
    families : list of Families
        The families of each distinct conditional.
    cell_variables, cell_blocks : ndarray of shape (cell_count,)
        The variable and the block of each cell. Cells are sorted by variable, and then by row.
    block_rows : ndarray of shape (block_count,)
        The row of each block.
    block_sizes : ndarray of shape (block_count,)
        The number of joint assignments of each block's cells, as a float, or inf if one is numeric.
    """

    def __init__(
        self,
        network: DensityNetwork,
        values: Floats,
        required_variables: Indices | None = None,
        variable_mask: Flags | None = None,
    ) -> None:
        self.network = network
        row_count = values.shape[1]
        is_missing = np.isnan(values)
        is_required = ~is_missing
        if required_variables is not None:
            is_required[required_variables] = True
        is_relevant = network.find_row_ancestors(is_required)
        if variable_mask is not None:
            is_relevant &= variable_mask[:, None]
        self.cell_variables, cell_rows = np.nonzero(is_relevant & is_missing)
        cell_count = cell_rows.size
        cell_indices = np.full(values.shape, -1)
        cell_indices[self.cell_variables, cell_rows] = np.arange(cell_count)

        row_families = []  # until the blocks are known, each family has the block of its row
        edge_groups = []
        for conditional_index, scopes in enumerate(network.scopes):
            members, rows = np.nonzero(is_relevant[scopes[:, -1]])
            positions = scopes[members], rows[:, None]
            cells = cell_indices[positions]
            row_families.append(Families(conditional_index, scopes[members, -1], rows, values[positions], cells))
            last_cells = np.broadcast_to(cells.max(axis=1, keepdims=True), cells.shape)
            is_edge = (cells >= 0) & (cells != last_cells)
            edge_groups.append(np.stack([cells[is_edge], last_cells[is_edge]], axis=1))
        self.cell_blocks: Indices = row_count + label_connected_components(cell_count, np.concatenate(edge_groups))
        self.families = list(map(self._assign_blocks, row_families))

        block_count = self.cell_blocks.max(initial=row_count - 1) + 1
        self.block_rows: Indices = np.arange(block_count)
        self.block_rows[self.cell_blocks] = cell_rows
        state_counts = network.model.domain.sizes[self.cell_variables]
        log_sizes = np.bincount(self.cell_blocks, np.log(np.maximum(state_counts, 1)), block_count)
        self.block_sizes: Floats = np.exp(np.minimum(log_sizes, _MAX_LOG_BLOCK_SIZE)).round()
        self.block_sizes[self.cell_blocks[state_counts == 0]] = np.inf

    def select_families(self, block_mask: Flags) -> list[Families]:
        """Select the families of some blocks.

        Parameters
        ----------
        block_mask : ndarray of shape (block_count,)
            Whether each block is selected.

        Returns
        -------
        list of Families
            The selected families of each distinct conditional that has any.
        """
        selections = (families.select(block_mask[families.blocks]) for families in self.families)
        return [families for families in selections if families.blocks.size]

    def _assign_blocks(self, families: Families) -> Families:
        last_cells = families.cells.max(axis=1)
        has_cell = last_cells >= 0
        families.blocks[has_cell] = self.cell_blocks[last_cells[has_cell]]
        return families.select(np.argsort(families.blocks, kind="stable"))
