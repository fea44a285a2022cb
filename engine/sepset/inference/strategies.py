"""The protocols between the backend selector and the strategies that split a query into subqueries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from sepset.models.base import Model
from sepset.plugin import Answer, Assessment, Cost
from sepset.queries import Query
from sepset.results import Info
from sepset.runtime.options import Options

if TYPE_CHECKING:
    from sepset.runtime.executors.base import RemoteHandle


class QueryDispatcher(Protocol):
    """The interface through which a strategy estimates and solves its subqueries."""

    model: Model
    options: Options

    @property
    def remote_handle(self) -> RemoteHandle:
        """The handle of this object's copy on the workers of the executor."""

    def estimate_cost(self, query: Query[Any], max_operations: float = ...) -> Assessment:
        """Return the cost of a checked query, or `Declined` if no backend answers it within `max_operations`."""

    def solve(self, query: Query[Any]) -> tuple[Any, Info]:
        """Select a backend for a checked query, and return its value and accuracy."""

    def solve_with_backend(self, backend_name: str, cost: Cost, query: Query[Any]) -> tuple[Any, Info]:
        """Return the value and accuracy of a checked query from a backend that has already been selected."""


class DecompositionStrategy(Protocol):
    """A solver that splits a query into subqueries, and competes with the backends by cost.

    Attributes
    ----------
    name : str
        The name under which `Inference.explain` lists it.
    is_always_explained : bool
        Whether `Inference.explain` evaluates its deferred cost even if another backend is cheaper.
    """

    name: ClassVar[str]
    is_always_explained: ClassVar[bool]

    def __init__(self, dispatcher: QueryDispatcher) -> None: ...

    @staticmethod
    def is_applicable(model: Model, query: Query[Any], options: Options) -> bool:
        """Return whether the strategy can split a checked query."""

    def assess(self, query: Any) -> Assessment:
        """Estimate the total cost of the subqueries."""

    def answer(self, query: Any) -> Answer:
        """Solve the subqueries, and combine their values."""
