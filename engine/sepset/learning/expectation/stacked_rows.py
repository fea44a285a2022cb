"""An expectation engine that answers many rows with one query, about a model that has a disjoint copy for each row."""

from collections.abc import Callable, Iterator

import numpy as np

from sepset.learning.expectation.query_engine import QueryEngine
from sepset.models.array_form import ArrayForm
from sepset.utils.typing import Codes, Floats, Indices

_MAX_STACKED_ENTRIES = 1 << 17  # amortizes the overhead of a query, and bounds its memory


class StackedRowEngine:
    """An engine that stacks rows of equal weight, since a query gives only the sum of their log partition functions.

    The number of rows in a stack is a power of two, so that few distinct models are needed.
    """

    def __init__(
        self,
        create_engine: Callable[[ArrayForm, Codes, Floats], QueryEngine],
        form: ArrayForm,
        codes: Codes,
        weights: Floats,
    ) -> None:
        max_row_count = max(_MAX_STACKED_ENTRIES // int(form.cell_starts()[-1] + form.state_count), 1)
        engines_by_row_count: dict[int, QueryEngine] = {}
        self._engines = []
        for row_indices in _generate_stacks(weights, max_row_count):
            row_count = row_indices.size
            stacked_codes = codes[:, row_indices].T.reshape(-1, 1)
            stack_weights = weights[row_indices[:1]]
            if row_count not in engines_by_row_count:
                stacked_form = _repeat_form(form, row_count)
                engines_by_row_count[row_count] = create_engine(stacked_form, stacked_codes, stack_weights)
            self._engines.append(engines_by_row_count[row_count].copy_with_rows(stacked_codes, stack_weights))
        self.operations = sum(engine.operations for engine in self._engines)

    @property
    def exact(self) -> bool:
        """Whether the results are exact."""
        return all(engine.exact for engine in self._engines)

    @property
    def converged(self) -> bool:
        """Whether the last call reached the backend's tolerance."""
        return all(engine.converged for engine in self._engines)

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        """Return the weighted sum of the rows' log Z, and the expected counts."""
        log_partition = 0.0
        counts = np.zeros(log_tables.size)
        for engine in self._engines:
            stack_log_partition, stack_counts = engine.compute_counts(log_tables)
            log_partition += stack_log_partition
            counts += stack_counts
        return log_partition, counts


def _generate_stacks(weights: Floats, max_row_count: int) -> Iterator[Indices]:
    """Yield the row indices of each stack."""
    order = np.argsort(weights, kind="stable")
    for row_indices in np.split(order, np.flatnonzero(np.diff(weights[order])) + 1):
        row_start = 0
        while row_start < row_indices.size:
            row_count = 1 << (min(row_indices.size - row_start, max_row_count).bit_length() - 1)
            yield row_indices[row_start : row_start + row_count]
            row_start += row_count


def _repeat_form(form: ArrayForm, copy_count: int) -> ArrayForm:
    """Return the product of disjoint copies of `form`, which share its tables."""
    copy_indices = np.arange(copy_count)[:, None]
    variable_offsets = copy_indices * form.sizes.size
    slot_count = form.scope_variables.size
    return form._replace(
        sizes=np.tile(form.sizes, copy_count),
        scope_starts=np.append(form.scope_starts[:-1] + copy_indices * slot_count, copy_count * slot_count),
        scope_variables=np.ravel(form.scope_variables + variable_offsets),
        table_starts=np.tile(form.table_starts, copy_count),
        multipliers=np.tile(form.multipliers, copy_count),
        children=np.where(form.children < 0, -1, form.children + variable_offsets).ravel(),
        state_count=copy_count * form.state_count,
    )
