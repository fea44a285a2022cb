"""The linear program for both axes of a layered layout: separation constraints, and costs on absolute distances."""

from collections.abc import Sequence

import numpy as np

from sepset.utils.typing import Floats


class PlacementProgram:
    """A linear program whose variables are positions along one axis."""

    def __init__(self, variable_count: int) -> None:
        self._costs = [0.0] * variable_count
        self._matrix_entries: list[tuple[int, int, float]] = []
        self._dual_variables: list[tuple[float, float, float]] = []

    def add_variable(self) -> int:
        """Add a position, and return its index."""
        self._costs.append(0.0)
        return len(self._costs) - 1

    def add_separation(self, lower_index: int, upper_index: int, min_distance: float, weight: float = 0) -> None:
        """Require the upper position to exceed the lower by `min_distance`. Each unit of distance costs `weight`."""
        self._costs[lower_index] -= weight
        self._costs[upper_index] += weight
        self._add_dual_variable([(upper_index, 1), (lower_index, -1)], min_distance, 0, np.inf)

    def add_attraction(self, index: int, neighbor_indices: Sequence[int], weight: float) -> None:
        """Add the cost `weight` for each unit of distance between a position and the mean of its neighbors."""
        neighbor_terms = [(neighbor, -1 / len(neighbor_indices)) for neighbor in neighbor_indices]
        self._add_dual_variable([(index, 1), *neighbor_terms], 0, -weight, weight)

    def compute_positions(self) -> Floats:
        """Return the optimal positions, shifted so that their minimum is 0.

        It solves the dual program, which has a row for each position instead of one for each constraint.
        """
        from scipy.optimize import linprog
        from scipy.sparse import coo_array

        if not self._dual_variables:
            return np.zeros(len(self._costs))
        rows, columns, values = zip(*self._matrix_entries, strict=True)
        dual_variables = np.array(self._dual_variables)
        matrix = coo_array((values, (rows, columns)), (len(self._costs), len(dual_variables)))
        solution = linprog(
            -dual_variables[:, 0], A_eq=matrix, b_eq=self._costs, bounds=dual_variables[:, 1:], method="highs-ds"
        )
        positions: Floats = -solution.eqlin.marginals
        return (positions - positions.min()).round(3)

    def _add_dual_variable(
        self, terms: Sequence[tuple[int, float]], objective_coefficient: float, lower_bound: float, upper_bound: float
    ) -> None:
        column = len(self._dual_variables)
        self._matrix_entries += [(row, column, coefficient) for row, coefficient in terms]
        self._dual_variables.append((objective_coefficient, lower_bound, upper_bound))
