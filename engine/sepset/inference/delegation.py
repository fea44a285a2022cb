"""Delegation of a query from one backend to another, through the registry."""

import math
from typing import Any

from sepset.errors import TooCostly, Unsupported
from sepset.inference.answers import pack_answer, unpack_answer
from sepset.inference.backend_selection import BackendSelector
from sepset.inference.cost_limits import CostLimits
from sepset.inference.devices import find_backends
from sepset.models.base import Model
from sepset.models.markov import MarkovNetwork
from sepset.plugin import Answer, Assessment, Cost, Declined, Deferred
from sepset.registry import get_registry
from sepset.results import Info
from sepset.runtime.budget import Budget
from sepset.runtime.options import Options
from sepset.utils.typing import Floats, Indices

_EXACT_BUDGET_FRACTION = 0.5
"""The fraction of the remaining budget that an exact plan may be expected to take, since it cannot stop early."""
_NEGLIGIBLE_OPERATIONS = 1e6
"""The cost of about a millisecond, which is allowed even if the budget is exhausted."""
_SETUP_OPERATIONS_PER_BYTE = 1.5
"""A lower bound on the cost of initializing an approximate backend, per byte of its memory."""
_PLANNING_OPERATIONS = 3e5
"""The fixed cost that is charged for evaluating a deferred assessment."""
_PLANNING_OPERATIONS_PER_VARIABLE = 2e3
_INHERITED_OPTIONS = ("memory_limit", "threads", "device", "seed", "time_limit", "tolerance")


def delegate_query(
    model: Model,
    backend_name: str,
    query: Any,
    options: Options,
    *,
    max_operations: float = math.inf,
    is_optional: bool = True,
    **overrides: Any,
) -> Answer:
    """Answer a query with a named backend, within the current budget.

    Parameters
    ----------
    model : Model
        The model to query.
    backend_name : str
        The name of a registered backend. One that accelerates it on the requested device is preferred.
    query : Query
        The checked query.
    options : Options
        The options of the calling backend.
    max_operations : float, default inf
        The highest acceptable cost of an exact backend. Half of the remaining budget is a limit too.
    is_optional : bool, default True
        Whether to skip an approximate backend whose initialization would take most of the remaining time.
    **overrides
        Options to replace for the backend. None removes an option.

    Returns
    -------
    Answer
        The unlabeled answer, with `backend` and `exact` set. An unconverged answer is returned without an error.

    Raises
    ------
    TooCostly
        If the backend exceeds the memory limit or one of the limits above.
    Unsupported
        If the backend is not installed, or does not support the query.
    """
    backend_options = options.copy_for_backend(backend_name, **overrides)
    budget = options.budget()
    if backend_name not in get_registry().backends:
        raise Unsupported(f"The backend {backend_name!r} is not installed.{get_registry().format_load_failures()}")
    max_operations = min(max_operations, _EXACT_BUDGET_FRACTION * budget.remaining_operations)
    max_operations = max(max_operations, _NEGLIGIBLE_OPERATIONS)
    candidates = find_backends(backend_name, backend_options.device)
    for candidate_name, backend in candidates.items():
        assessment = backend.assess(model, query, backend_options)
        try:
            cost = _require_acceptable_cost(candidate_name, assessment, model, options, budget, max_operations)
            break
        except TooCostly, Unsupported:
            if candidate_name == backend_name:  # the last, after any that accelerate it
                raise
    is_skippable = is_optional and not cost.exact and budget.has_time_limit
    if is_skippable and budget.remaining_operations < _SETUP_OPERATIONS_PER_BYTE * cost.memory:
        raise TooCostly(f"The initialization of {backend_name!r} would take most of time_limit.")
    if cost.exact:
        budget.spend_operations(cost.operations)
    if cost.exact and budget.has_time_limit:
        with budget.allocate_fraction() as exact_budget:
            exact_budget.is_strict = True
            solver_output = backend.prepare(model, backend_options).answer(query)
    else:
        budget.is_strict = False
        solver_output = backend.prepare(model, backend_options).answer(query)
    value, info = unpack_answer(solver_output, Info(candidate_name, cost.exact))
    return pack_answer(value, info)


def _require_acceptable_cost(
    backend_name: str, assessment: Assessment, model: Model, options: Options, budget: Budget, max_operations: float
) -> Cost:
    """Return the cost of `assessment`, or raise `TooCostly` or `Unsupported` with the reason for rejecting it.

    A deferred assessment is evaluated unless its lower bound exceeds `max_operations`, and `budget` is charged for it.
    """
    while isinstance(assessment, Deferred):
        budget.spend_operations(_PLANNING_OPERATIONS + _PLANNING_OPERATIONS_PER_VARIABLE * len(model.domain))
        if assessment.operations <= max_operations:
            assessment = assessment.assess()
        else:
            assessment = Declined("it would take too long", too_costly=True)
    limits = CostLimits(options.memory_limit, max_operations, allow_approximate=True)
    assessment = limits.filter_assessment(assessment)
    if isinstance(assessment, Declined):
        error_class = TooCostly if assessment.too_costly else Unsupported
        raise error_class(f"{backend_name!r} was not used because {assessment.reason}.")
    assert isinstance(assessment, Cost)
    return assessment


class SubquerySolver:
    """A solver for queries about a model that a backend has constructed. Each goes to the cheapest backend.

    Parameters
    ----------
    model : Model
        The constructed model.
    options : Options
        The options of the calling backend. Its limits, seed and tolerance apply. Approximate backends are allowed only
        if the user passed `approximate=True` and named no backend.

    Attributes
    ----------
    model : Model
        The constructed model.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.model = model
        self._parent_options = options
        inherited_values = {name: options.get(name) for name in _INHERITED_OPTIONS}
        subquery_options = Options(inherited_values, approximate=options.approximate and options.backend is None)
        self._selector = BackendSelector(model, subquery_options, find_backends(None, options.device))

    def multiply_factors(self, arities: Indices, scopes: Indices, log_tables: Floats) -> SubquerySolver:
        """Create a solver for the product of the model and additional factors.

        Parameters
        ----------
        arities : ndarray of shape (factor_count,)
            The number of variables of each additional factor.
        scopes : ndarray
            The concatenated variable indices of the factors.
        log_tables : ndarray
            Their concatenated log tables.

        Returns
        -------
        SubquerySolver
            The solver for the resulting Markov network.
        """
        array_form = self.model.arrays.append_factors(arities, scopes, log_tables)
        return SubquerySolver(MarkovNetwork.from_array_form(self.model.domain, array_form), self._parent_options)

    def estimate_cost(self, query: Any, max_operations: float = math.inf) -> Assessment:
        """Estimate the cost of a query with the cheapest backend.

        Parameters
        ----------
        query : Query
            The checked query.
        max_operations : float, default inf
            The highest acceptable cost.

        Returns
        -------
        Cost or Declined
            The cost, or `Declined` if no backend answers the query within `max_operations`.
        """
        return self._selector.estimate_cost(query, max_operations)

    def answer(self, query: Any) -> Answer:
        """Answer a query with the cheapest backend.

        Parameters
        ----------
        query : Query
            The checked query.

        Returns
        -------
        Answer
            The unlabeled value, with `converged`, `stderr` and `exact`.
        """
        value, info = self._selector.solve(query)
        # The name and the bounds are omitted, since they describe the constructed model and not the user's.
        return Answer(value, info.converged, info.stderr, exact=info.exact)
