"""Tests on contingency tables, one for each stratum: an assignment of the conditioning variables that occurs.

Only the nonempty cells are stored, so the memory does not depend on the numbers of states.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

import sepset as ss
from sepset.plugin import IndependenceStatistic, StructureData
from sepset_kernels.jit import Floats, Indices

_MIN_VARIANCE_ROWS = 4  # the formula for the variance is undefined for a smaller stratum


class _Margin(NamedTuple):
    """The totals of one variable's states within each stratum."""

    cell_totals: Floats
    """(cell_count,): the total of each cell's state."""
    state_counts: Indices
    """(stratum_count,): the number of states that occur."""
    reciprocal_sums: Floats
    """(stratum_count,): the sum of the reciprocals of their totals."""


class _Tables:
    """The nonempty cells of all strata. A stratum has (r - 1)(c - 1) degrees of freedom for the states that occur."""

    def __init__(self, data: StructureData, first: int, second: int, given: list[int]) -> None:
        cell_indices, cell_count = data.group_rows([*given, first, second])
        self.observed_counts = _sum_by_group(cell_indices, data.weights)
        representative_rows = np.empty(cell_count, np.int64)
        representative_rows[cell_indices] = np.arange(cell_indices.size)
        codes = data.training_data.codes[np.ix_([first, second, *given], representative_rows)]
        # The cells are in lexicographic order, so those of a stratum are consecutive.
        self.strata = np.zeros(cell_count, np.int64)
        self.strata[1:] = (codes[2:, 1:] != codes[2:, :-1]).any(axis=0).cumsum()
        self.totals = _sum_by_group(self.strata, self.observed_counts)
        self.first_margin = self._sum_margin(codes[0], int(data.sizes[first]))
        self.second_margin = self._sum_margin(codes[1], int(data.sizes[second]))
        second_fractions = self.second_margin.cell_totals / self.totals[self.strata]
        self.expected_counts = self.first_margin.cell_totals * second_fractions
        self.degrees_of_freedom = (self.first_margin.state_counts - 1) * (self.second_margin.state_counts - 1)

    def _sum_margin(self, codes: np.ndarray, state_count: int) -> _Margin:
        keys, margin_indices = np.unique(self.strata * state_count + codes, return_inverse=True)
        totals = _sum_by_group(margin_indices, self.observed_counts)
        strata = keys // state_count
        return _Margin(totals[margin_indices], np.bincount(strata), _sum_by_group(strata, 1 / totals))


def run_g_test(data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
    """Return the outcome for G = 2 sum(O log(O / E))."""
    _require_discrete(data, [first, second, *given], "g-test")
    tables = _Tables(data, first, second, given)
    statistic = 2 * tables.observed_counts @ np.log(tables.observed_counts / tables.expected_counts)
    return compare_with_chi_square(float(statistic), int(tables.degrees_of_freedom.sum()))


def run_chi_square_test(data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
    """Return the outcome for sum((O - E)^2 / E), which equals sum(O (O - E) / E) and so needs no empty cell."""
    _require_discrete(data, [first, second, *given], "chi-square")
    correction = data.options.get("correction", True)
    if not isinstance(correction, bool | np.bool_):
        raise ss.InvalidArgument(f"correction must be True or False, but got {correction!r}.")
    tables = _Tables(data, first, second, given)
    relative_differences = (tables.observed_counts - tables.expected_counts) / tables.expected_counts
    statistics = _sum_by_group(tables.strata, tables.observed_counts * relative_differences)
    outcome = compare_with_chi_square(float(statistics.sum()), int(tables.degrees_of_freedom.sum()))
    if correction and outcome.degrees_of_freedom:
        return outcome._replace(p_value=_compute_corrected_p_value(tables, statistics))
    return outcome


def _compute_corrected_p_value(tables: _Tables, statistics: Floats) -> float:
    """Return a p-value that allows for small strata and rare states, from Pearson's statistic of each stratum.

    Over the permutations of one variable, that of a stratum with n rows has the mean n / (n - 1) times its degrees of
    freedom, and the biases of many strata add up. Rare states also make its variance exceed that of a chi-square
    distribution. The sum without the biases is compared with a chi-square distribution, and with one that is scaled to
    the exact variance. The second alone is too concentrated at 0 if the variance is huge, so the larger p-value counts.
    """
    factors = np.maximum(1 - 1 / tables.totals, 0)
    statistic = max(float(factors @ statistics), 0.0)
    mean = float(tables.degrees_of_freedom.sum())
    scale = max(float(np.square(factors) @ _compute_permutation_variances(tables)) / (2 * mean), 1.0)
    return float(max(chdtrc(mean, statistic), chdtrc(mean / scale, statistic / scale)))


def _compute_permutation_variances(tables: _Tables) -> Floats:
    """Return the variance of each stratum's statistic given its margins, by the formula of Haldane and Dawson."""
    totals = np.maximum(tables.totals, _MIN_VARIANCE_ROWS)
    first_product = 2 * totals / (totals - 3)
    second_product = np.square(totals) / (totals - 1)
    for _, state_counts, reciprocal_sums in (tables.first_margin, tables.second_margin):
        imbalances = (totals * reciprocal_sums - np.square(state_counts)) / (totals - 2)
        first_product *= (state_counts - 1) * (totals - state_counts) / (totals - 1) - imbalances
        second_product *= imbalances
    variances = np.maximum(first_product + second_product, 0)
    return np.where(tables.totals < _MIN_VARIANCE_ROWS, 2.0 * tables.degrees_of_freedom, variances)


def compare_with_chi_square(statistic: float, degrees_of_freedom: int) -> IndependenceStatistic:
    """Return the outcome for a statistic that has a chi-square distribution under the null hypothesis."""
    if not degrees_of_freedom:
        return IndependenceStatistic(1.0, 0.0, 0)
    statistic = max(statistic, 0.0)  # rounding error can make it negative
    return IndependenceStatistic(float(chdtrc(degrees_of_freedom, statistic)), statistic, degrees_of_freedom)


def _sum_by_group(group_indices: Indices, values: Floats) -> Floats:
    return np.bincount(group_indices, values).astype(np.float64, copy=False)


def _require_discrete(data: StructureData, variables: list[int], test_name: str) -> None:
    for variable in variables:
        if not data.sizes[variable]:
            raise ss.InvalidArgument(
                f"test={test_name!r} requires discrete columns, but {data.variables[variable]!r} is continuous. "
                "Omit test to select one by the types of the columns."
            )
