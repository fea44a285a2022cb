"""Reductions of a shard of draws to what a query needs, which run where the shard is drawn."""

from typing import Any, NamedTuple

import numpy as np

from sepset.models.base import Model
from sepset.plugin import Draws
from sepset.sampling.checked_samplers import SamplerOutputError, require_existing_states
from sepset.sampling.importance_weights import WeightSums
from sepset.sampling.target_states import VariableGroups
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Indices
from sepset_kernels.approximate.chain_statistics import count_weighted_states


class ShardReducer(NamedTuple):
    """The layout of a drawer's codes, with the reductions that depend on it."""

    sizes: Indices
    """(variable_count,): the state count of each of the model's variables."""
    row_variables: Indices
    """(row_count,): the variable in each row of the codes."""

    @classmethod
    def from_drawer(cls, model: Model, drawer: Any) -> ShardReducer:
        """Create the reducer for `drawer`, which draws all variables unless it has the attribute `variables`."""
        return cls(model.domain.sizes, getattr(drawer, "variables", np.arange(len(model.domain))))

    def sum_weights(self, groups: VariableGroups | None, draws: Draws) -> WeightSums:
        """Return the sums of the weights for each joint state of `groups`, without the individual weights."""
        weight_sums = WeightSums(draws, 0 if groups is None else groups.joint_state_count)
        if groups is not None:
            row_indices = self._find_rows(draws, groups.variables)
            scratch = np.empty(weight_sums.draw_count, np.int64)
            codes = np.ascontiguousarray(draws.codes, get_code_dtype(self.sizes))
            count_weighted_states(
                codes, weight_sums.weights, groups.starts, row_indices, groups.sizes, scratch, weight_sums.sums[1:]
            )
        weight_sums.weights = np.empty(0)
        return weight_sums

    def select_variables(self, variables: Indices, draws: Draws) -> Draws:
        """Return the draws of `variables`, with their weights."""
        row_indices = self._find_rows(draws, variables)
        if np.array_equal(row_indices, np.arange(len(draws.codes))):
            return draws
        return draws._replace(codes=draws.codes[row_indices])

    def select_without_weights(self, variables: Indices, draws: Draws) -> Draws:
        """Return the draws of `variables`, without their weights."""
        return Draws(self.select_variables(variables, draws).codes)

    def select_with_weight_sums(self, variables: Indices, draws: Draws) -> tuple[Draws, WeightSums]:
        """Return the draws of `variables`, and their scaled weights with the sums of those."""
        return self.select_variables(variables, draws), WeightSums(draws)

    def _find_rows(self, draws: Draws, variables: Indices) -> Indices:
        """Return the rows of `variables` in the codes, which are validated because kernels use them as indices."""
        codes = draws.codes
        row_indices = np.full(self.sizes.size, -1)
        row_indices[self.row_variables] = np.arange(len(self.row_variables))
        if len(codes) != len(self.row_variables) or (row_indices[variables] < 0).any():
            raise SamplerOutputError(
                f"Draws.codes must have a row for each of its {len(self.row_variables)} variables, including all "
                f"queried variables, but has shape {codes.shape}."
            )
        require_existing_states(codes, self.sizes[self.row_variables])
        return row_indices[variables]
