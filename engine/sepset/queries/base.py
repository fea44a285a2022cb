"""The base classes of queries."""

import copy
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sepset.data.evidence import Evidence
from sepset.models.base import Model
from sepset.results import Info

type QueryRunner = Callable[[Query[Any]], Any]
"""A function that answers an unchecked query, and returns its labeled result."""

if TYPE_CHECKING:

    class EvidenceField:
        """Tells type checkers that the attribute accepts any evidence, and holds `Evidence` once it is checked."""

        def __get__(self, instance: object, owner: type) -> Evidence: ...

        def __set__(self, instance: object, value: Any) -> None: ...

else:
    EvidenceField = Any

NO_EVIDENCE: Any = None
"""The default of an `EvidenceField`."""


class Query[Result]:
    """An inference task, expressed in the names and labels of a model.

    `check` encodes the query before any backend receives it. The solver returns unlabeled values, which `label`
    converts to the result.

    Attributes
    ----------
    evidence : mapping, Evidence or None
        The evidence. After `check`, it is an `Evidence`.
    targets : tuple of int
        After `check`, the indices of the query variables.
    reported_name : str or None
        The name for error messages, if this query replaces another one that the user submitted.
    sums_out_auxiliaries : bool
        Whether the answer is unchanged if the model gains hidden variables that are summed out. Such a query is
        answered on the model's `auxiliary_model`, which needs no full tables. It is a class attribute, and a subclass
        does not inherit it.
    defaults_to_all_variables : bool
        Whether empty `targets` means all variables. It is a class attribute.
    """

    evidence: EvidenceField = NO_EVIDENCE
    targets: tuple[int, ...] = ()
    reported_name: str | None = None
    sums_out_auxiliaries: ClassVar[bool] = False
    defaults_to_all_variables: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass may ask another question than its base, and the full tables are right for every question.
        if "sums_out_auxiliaries" not in vars(cls):
            cls.sums_out_auxiliaries = False

    def check(self, model: Model) -> None:
        """Validate the query and encode its names and labels in place. `Inference.run` calls this on a copy.

        Parameters
        ----------
        model : Model
            The model to query.

        Raises
        ------
        EvidenceError
            If the query is invalid for the model.
        """
        self.evidence = Evidence(model.domain, self.evidence)

    def label(self, model: Model, value: Any, info: Info) -> Result:
        """Convert a solver's value to the labeled result.

        Parameters
        ----------
        model : Model
            The queried model.
        value : object
            The unlabeled value that the solver returned.
        info : Info
            The backend and the accuracy.

        Returns
        -------
        object
            The result that the user receives.
        """
        return value  # type: ignore[no-any-return]

    @property
    def cache_key(self) -> Hashable | None:
        """A key that is equal for checked queries that differ only in evidence.

        The selected backend is cached under it. If it is None, the backends are assessed for every query.
        """
        return None

    def estimate_labeling_seconds(self, model: Model) -> float:
        """Estimate the running time of `label`, which is reserved from any time limit.

        Parameters
        ----------
        model : Model
            The queried model.

        Returns
        -------
        float
            The time in seconds.
        """
        return 0

    def estimate_result_bytes(self, model: Model) -> float:
        """Estimate the size of the result, so that an oversized query fails before it is computed.

        Parameters
        ----------
        model : Model
            The queried model.

        Returns
        -------
        float
            The size in bytes, or 0 if the result cannot be much larger than the model.
        """
        return 0

    def replace(self, **fields: Any) -> Self:
        """Copy the query with some attributes replaced.

        Parameters
        ----------
        **fields
            The new attribute values.

        Returns
        -------
        Query
            A shallow copy.
        """
        query_type = type(self)
        if query_type.__module__.startswith("sepset.queries."):  # these have no other state, and `copy` is slow
            query_copy = object.__new__(query_type)
            vars(query_copy).update(vars(self))
        else:
            query_copy = copy.copy(self)
        vars(query_copy).update(fields)
        return query_copy


class Derived[Result](Query[Result]):
    """A query that is computed from the results of other queries, and therefore needs no backend."""

    def basis(self) -> Query[Any]:
        """Build the underlying query that dominates the cost. `Inference.explain` reports on it.

        Returns
        -------
        Query
            An unchecked query.
        """
        raise NotImplementedError

    def derive(self, model: Model, run: QueryRunner) -> Result:
        """Compute the result from other queries.

        Parameters
        ----------
        model : Model
            The queried model.
        run : callable
            A function that answers an unchecked query, and returns its labeled result.

        Returns
        -------
        object
            The result that the user receives.
        """
        raise NotImplementedError
