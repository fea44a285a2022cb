"""The cached and validated calls to an independence test, with test-wise deletion of missing values."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from sepset.data.domain import Domain
from sepset.data.training_data import TrainingData
from sepset.errors import ModelError
from sepset.graphs.independence_results import Independence
from sepset.learning.structure.selection import get_registered_object
from sepset.plugin import IndependenceStatistic, IndependenceTest, StructureData

_MAX_CACHED_OUTCOMES = 1 << 20


class IndependenceTester:
    """Tests on the observed rows. Without a `test`, the types of each statement's variables select one."""

    def __init__(self, test: IndependenceTest | None, data: StructureData) -> None:
        self._test = test
        self._data = data
        self._is_incomplete = data.training_data.compute_incomplete_mask().tolist()
        self._outcomes: dict[tuple[int, ...], IndependenceStatistic] = {}

    def select_test(self, variables: Sequence[int]) -> IndependenceTest:
        """Return the test for a statement about `variables`."""
        if self._test is not None:
            return self._test
        discrete_count = np.count_nonzero(self._data.sizes.take(variables))
        if discrete_count == len(variables):
            name = "chi-square"
        elif discrete_count == 0:
            name = "fisher-z"
        else:
            name = "likelihood-ratio"
        return get_registered_object("test", name)  # type: ignore[no-any-return]

    def run_test(self, first: int, second: int, given: Sequence[int]) -> IndependenceStatistic:
        """Test a statement about distinct variables. The order of the pair, and that of `given`, have no effect."""
        variables = (min(first, second), max(first, second), *sorted(given))
        if variables not in self._outcomes:
            if len(self._outcomes) >= _MAX_CACHED_OUTCOMES:
                self._outcomes.clear()
            self._outcomes[variables] = self._evaluate_test(variables)
        return self._outcomes[variables]

    def _evaluate_test(self, variables: tuple[int, ...]) -> IndependenceStatistic:
        test = self.select_test(variables)
        data = self._data
        indices = list(variables)
        if any(self._is_incomplete[variable] for variable in variables):
            data = select_complete_rows(data, indices)
            indices = list(range(len(variables)))
        if not data.weights.size:
            return IndependenceStatistic(1.0, 0.0, 0)
        result = test.run_test(data, indices[0], indices[1], indices[2:])
        outcome = result if isinstance(result, IndependenceStatistic) else IndependenceStatistic(result)
        if not _is_valid_outcome(outcome):
            first_name, second_name, *given_names = (self._data.variables[variable] for variable in variables)
            statement = Independence((first_name,), (second_name,), tuple(given_names))
            raise ModelError(
                f"The test {test.name!r} returned {result!r:.120} for {statement}. It must return a p-value from 0 to "
                "1, or an IndependenceStatistic of numbers that has one."
            )
        return IndependenceStatistic(float(outcome.p_value), float(outcome.statistic), outcome.degrees_of_freedom)


def select_complete_rows(data: StructureData, variables: list[int]) -> StructureData:
    """Return the columns of `variables`, in that order, in the rows where all of them are observed."""
    source = data.training_data
    codes = source.codes[variables]
    is_continuous = data.sizes[variables] == 0
    columns = TrainingData(
        codes,
        source.values[source.value_indices[variables][is_continuous]],
        np.where(is_continuous, is_continuous.cumsum() - 1, -1),
        source.weights,
        source.case_counts,
        np.arange(source.weights.size),
    )
    domain = Domain({data.variables[variable]: data.labels[variable] for variable in variables})
    return StructureData(domain, columns.select_rows(np.flatnonzero(codes.min(axis=0) >= 0)), data.options)


def _is_valid_outcome(outcome: Any) -> bool:
    p_value, statistic, degrees_of_freedom = outcome
    has_numbers = all(isinstance(value, Real) and not isinstance(value, bool) for value in (p_value, statistic))
    return has_numbers and isinstance(degrees_of_freedom, Real | None) and 0 <= p_value <= 1
