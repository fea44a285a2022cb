"""The result types of graph queries: independence statements and active paths."""

from collections.abc import Iterable
from typing import NamedTuple

from sepset.utils.formatting import DisplayTable
from sepset.utils.typing import Name


class Independence(NamedTuple):
    """The statement that the variables `first` and `second` are conditionally independent given `given`."""

    first: tuple[Name, ...]
    second: tuple[Name, ...]
    given: tuple[Name, ...] = ()

    def __repr__(self) -> str:
        first_text, second_text, condition_text = (", ".join(map(str, names)) for names in self)
        if condition_text:
            return f"({first_text} ⟂ {second_text} | {condition_text})"
        return f"({first_text} ⟂ {second_text})"


class PathStep(NamedTuple):
    """An interior variable of an active path."""

    variable: Name
    connection_type: str
    """One of 'cascade', 'common parent' and 'v-structure', or 'undirected' next to an undirected edge."""
    opened_by: Name | None = None
    """For a v-structure, the observed variable that activates it: the collider or one of its descendants."""

    @property
    def reason(self) -> str:
        """The reason why this variable does not block the path."""
        if self.opened_by is None:
            return "it is not observed"
        if self.opened_by == self.variable:
            return "it is observed"
        return f"it leads to {self.opened_by}, which is observed"


class ActivePath(list[Name]):
    """The list of the variables on a path that the conditioning set does not block.

    Attributes
    ----------
    steps : tuple of PathStep
        For each interior variable, the reason why it does not block the path.
    """

    def __init__(self, variables: Iterable[Name], steps: Iterable[PathStep], path_text: str) -> None:
        super().__init__(variables)
        self.steps = tuple(steps)
        self._path_text = path_text

    def __repr__(self) -> str:
        if not self.steps:
            return self._path_text
        return f"{self._path_text}\n{self._build_step_table().to_text()}"

    def _repr_html_(self) -> str:
        return self._build_step_table().to_html(self._path_text)

    def _build_step_table(self) -> DisplayTable:
        rows = [(step.variable, step.connection_type, step.reason) for step in self.steps]
        return DisplayTable(["variable", "step", "open because"], rows, len(rows))
