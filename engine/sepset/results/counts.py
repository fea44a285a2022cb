"""The expected counts of a model's factors."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import overload

from sepset.models.base import Model
from sepset.models.factor import Factor, build_factor_from_weights
from sepset.results.info import Info
from sepset.utils.formatting import DisplayTable
from sepset.utils.typing import Floats


class Counts(Sequence[Factor]):
    """The expected count of each entry of each factor, as `expected_counts` returns it.

    `counts[i]` is a `Factor` over the variables of `model.factors[i]`.

    Parameters
    ----------
    model : Model
        The model whose factors are counted.
    flat : ndarray of shape (entry_count,)
        The concatenated counts of all factors.
    log_partition : float
        The log partition function under the evidence.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    flat : ndarray of shape (entry_count,)
        The concatenated counts of all factors.
    log_partition : float
        log Z with the evidence applied, or for a frame its weighted sum over the rows. It is NaN if it is unknown.
    info : Info
        The backend and the accuracy.
    """

    def __init__(self, model: Model, flat: Floats, log_partition: float, info: Info) -> None:
        self._model = model
        self._entry_starts = model.arrays.cell_starts()
        self.flat = flat
        self.log_partition = float(log_partition)
        self.info = info

    @overload
    def __getitem__(self, index: int) -> Factor: ...

    @overload
    def __getitem__(self, index: slice) -> list[Factor]: ...

    def __getitem__(self, index: int | slice) -> Factor | list[Factor]:
        if isinstance(index, slice):
            return [self[factor_index] for factor_index in range(len(self))[index]]
        factor_index = range(len(self))[index]
        domain = self._model.domain
        scope = self._model.arrays.scope(factor_index).tolist()
        states = {domain.variables[variable_index]: domain.labels[variable_index] for variable_index in scope}
        counts = self.flat[self._entry_starts[factor_index] : self._entry_starts[factor_index + 1]].copy()
        return build_factor_from_weights(states, counts)

    def __len__(self) -> int:
        return len(self._entry_starts) - 1

    def __repr__(self) -> str:
        return f"<expected counts of {len(self):,} factors>"

    def _repr_html_(self) -> str:
        table = DisplayTable(["factor", "assignment", "count"], self._iter_rows(), self.flat.size)
        return table.to_html(self.info.caption)

    def _iter_rows(self) -> Iterator[tuple[int, str, float]]:
        """Yield the table rows from the array form, since a grid has too many factors to construct."""
        domain = self._model.domain
        counts = iter(self.flat)
        for factor_index in range(len(self)):
            state_texts = []
            for variable_index in self._model.arrays.scope(factor_index).tolist():
                name = domain.variables[variable_index]
                state_texts.append([f"{name}={label}" for label in domain.labels[variable_index]])
            for assignment_texts in product(*state_texts):
                yield factor_index, ", ".join(assignment_texts), float(next(counts))
