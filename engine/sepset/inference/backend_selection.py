"""Cost-based selection of a backend for each query. This module refers to no backend by name.

The selection depends only on the query and never on earlier queries, so that a seed determines the result.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from sepset.data.evidence import Evidence
from sepset.errors import SepsetError, TooCostly, Unsupported
from sepset.inference.answers import unpack_answer
from sepset.inference.cost_limits import CostLimits
from sepset.inference.devices import CPU
from sepset.inference.distributed_rows import DistributedRowSolver
from sepset.inference.explanation import Explanation, format_verdict
from sepset.inference.partitioned_marginals import PartitionedMarginalsSolver
from sepset.inference.per_row_queries import PerRowSolver
from sepset.inference.strategies import DecompositionStrategy
from sepset.models.base import Model
from sepset.plugin import Assessment, Backend, Cost, Declined, Deferred, Solver
from sepset.queries import MPE, Marginals, Query, RowQuery, Top
from sepset.registry import get_registry
from sepset.results import Info
from sepset.runtime.budget import OPERATIONS_PER_SECOND, limit_time_fraction
from sepset.runtime.options import Options
from sepset.utils.names import format_values

if TYPE_CHECKING:
    from sepset.runtime.executors.base import RemoteHandle

_MAX_GENERAL_BACKEND_OPERATIONS = 5e7
"""The cost below which one backend serves all evidence, since assessing each set would cost more than it saves."""
_EXACT_PREFERENCE_OPERATIONS = 1e9
"""The cost below which an exact answer is preferred to any approximate one."""
_EXACT_PREFERENCE_TIME_FRACTION = 0.4
"""The fraction of `time_limit` below which an exact answer is preferred. An exact plan cannot stop early."""
_SELECTION_TIME_FRACTION = 0.25
"""The fraction of the remaining time that assessing the backends for one set of evidence may take."""
_MAX_CACHED_SELECTION_COUNT = 256
"""The size at which a cache of selections is cleared, which bounds its memory."""

_DENSITIES_NOT_SUPPORTED = Declined("it does not support density conditionals")
_DEVICE_PREFERRED = Declined("a backend on the requested device runs the same algorithm")

_STRATEGY_CLASSES: dict[str, type[DecompositionStrategy]] = {
    PerRowSolver.name: PerRowSolver,
    PartitionedMarginalsSolver.name: PartitionedMarginalsSolver,
}


class _SolverSelection(NamedTuple):
    """A prepared solver, and the metadata of its values unless they specify their own."""

    solver: Solver
    info: Info


class BackendSelector:
    """The candidate backends, cached selections and prepared solvers of one `Inference` object.

    A general selection serves a query under any evidence. If there is none, or it fails with `TooCostly`, the backends
    are assessed again for the specific evidence.
    """

    def __init__(self, model: Model, options: Options, candidates: dict[str, Backend]) -> None:
        self.model = model
        self.options = options
        self._candidates = candidates
        self._approximation_penalty_operations = _EXACT_PREFERENCE_OPERATIONS
        max_exact_operations = math.inf
        time_limit = options.get("time_limit")
        if time_limit is not None:
            self._approximation_penalty_operations = (
                _EXACT_PREFERENCE_TIME_FRACTION * time_limit * OPERATIONS_PER_SECOND
            )
            if options.backend is None:
                max_exact_operations = time_limit * OPERATIONS_PER_SECOND
        self._limits = CostLimits(options.memory_limit, max_exact_operations, options.approximate)
        self._solvers: dict[str, Solver] = {}
        self._general_selections: dict[Hashable, _SolverSelection | None] = {}
        self._specific_selections: dict[Hashable, _SolverSelection] = {}

    def solve(self, query: Query[Any]) -> tuple[Any, Info]:
        """Select a backend for a checked query, and return its value and accuracy."""
        cache_key = query.cache_key
        selection = self._general_selections.get(cache_key)
        if selection is None and cache_key not in self._general_selections:
            with limit_time_fraction(_SELECTION_TIME_FRACTION / 2):
                general_backend = self._find_general_backend(query)
                if general_backend is not None:
                    selection = self._prepare_solver(*general_backend)
                _cache_selection(self._general_selections, cache_key, selection)
        if selection is not None:
            try:
                return unpack_answer(selection.solver.answer(query), selection.info)
            except TooCostly:
                pass  # this evidence is unusually costly, so every backend assesses it
        selection = self._select_solver_for_evidence(query)
        return unpack_answer(selection.solver.answer(query), selection.info)

    def solve_with_backend(self, backend_name: str, cost: Cost, query: Query[Any]) -> tuple[Any, Info]:
        """Return the value and accuracy of a checked query from a backend that another process has selected."""
        solver, info = self._prepare_solver(backend_name, cost)
        return unpack_answer(solver.answer(query), info)

    def estimate_cost(self, query: Query[Any], max_operations: float = math.inf) -> Assessment:
        """Return the cost of a checked query, or `Declined` if no backend answers it within `max_operations`."""
        assessments = self._assess_candidates(query)
        backend_name = self._find_cheapest_backend(assessments, max_operations)
        if backend_name is None:
            is_too_costly = isinstance(self._build_selection_error(query, assessments), TooCostly)
            return Declined("no backend can answer a single row", is_too_costly)
        assessment = assessments[backend_name]
        if assessment.operations > max_operations:  # type: ignore[union-attr]
            return Declined("it would take too long", too_costly=True)
        return assessment

    def explain(self, query: Query[Any]) -> Explanation:
        """Return the selection that `solve` makes for a checked query, with a verdict on every backend."""
        assessments = self._assess_candidates(query)
        selected_name = self._find_cheapest_backend(assessments)
        for name, strategy_class in _STRATEGY_CLASSES.items():
            if not strategy_class.is_always_explained and isinstance(assessments.get(name), Deferred):
                del assessments[name]
        for name in assessments:
            while isinstance(assessment := assessments[name], Deferred):
                assessments[name] = self._limits.filter_assessment(assessment.assess())
        general_backend = self._find_general_backend(query)
        if general_backend is not None:
            general_name, _ = general_backend
            if isinstance(assessments[general_name], Cost):
                selected_name = general_name
        selected_cost = _get_cost(assessments, selected_name)
        verdicts = {}
        for name, assessment in assessments.items():
            verdicts[name] = format_verdict(assessment, name == selected_name, selected_cost)
        return Explanation(selected_name, selected_cost, verdicts)

    @cached_property
    def remote_handle(self) -> RemoteHandle:
        """The handle of this object's copy on the workers of the executor."""
        assert self.options.cluster is not None
        return self.options.cluster.store_value(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the model, the options and the candidates, without the caches."""
        return BackendSelector, (self.model, self.options, self._candidates)

    def _find_general_backend(self, query: Query[Any]) -> tuple[str, Cost] | None:
        """Return the name and cost of a backend that answers `query` cheaply under any evidence, if there is one."""
        if query.cache_key is None:
            return None
        assessments = self._assess_candidates(query.replace(evidence=Evidence(self.model.domain)))
        backend_name = self._find_cheapest_backend(assessments, _MAX_GENERAL_BACKEND_OPERATIONS)
        cost = _get_cost(assessments, backend_name)
        if backend_name is None or cost is None:
            return None
        if cost.any_evidence and cost.operations < _MAX_GENERAL_BACKEND_OPERATIONS:
            return backend_name, cost
        return None

    def _select_solver_for_evidence(self, query: Query[Any]) -> _SolverSelection:
        """Select the cheapest backend for `query` under its evidence, or raise an error that gives every reason."""
        cache_key = None if query.cache_key is None else (query.cache_key, query.evidence.cache_key)
        selection = self._specific_selections.get(cache_key)
        if selection is not None:
            return selection
        with limit_time_fraction(_SELECTION_TIME_FRACTION):
            assessments = self._assess_candidates(query)
            backend_name = self._find_cheapest_backend(assessments)
        cost = _get_cost(assessments, backend_name)
        if backend_name is None or cost is None:
            raise self._build_selection_error(query, assessments)
        cluster = self.options.cluster
        is_divisible = isinstance(query, RowQuery) and query.is_divisible
        if cluster and is_divisible and cluster.should_distribute(cost.operations):
            solver = DistributedRowSolver(self, cluster, backend_name, cost)
            return _SolverSelection(solver, Info(backend_name, cost.exact))
        selection = self._prepare_solver(backend_name, cost)
        if cache_key is not None:
            _cache_selection(self._specific_selections, cache_key, selection)
        return selection

    def _prepare_solver(self, backend_name: str, cost: Cost) -> _SolverSelection:
        """Return the solver of a backend or a strategy. A backend's solver is created on first use."""
        info = Info(backend_name, cost.exact)
        if backend_name in _STRATEGY_CLASSES:
            return _SolverSelection(_STRATEGY_CLASSES[backend_name](self), info)
        if backend_name not in self._solvers:
            # Racing threads each prepare a solver, and one is kept. A lock is avoided, since a fork could inherit it
            # in the locked state.
            solver = self._candidates[backend_name].prepare(self.model, self.options)
            self._solvers.setdefault(backend_name, solver)
        return _SolverSelection(self._solvers[backend_name], info)

    def _assess_candidates(self, query: Query[Any]) -> dict[str, Assessment]:
        """Return the assessment of every candidate backend and every applicable strategy, by name."""
        model = self.model
        is_discrete = not model.domain.has_continuous
        has_densities = model.has_densities
        assessments: dict[str, Assessment] = {}
        for name, backend in self._candidates.items():
            if has_densities and not getattr(backend, "densities", False):
                assessments[name] = _DENSITIES_NOT_SUPPORTED
            elif is_discrete or getattr(backend, "continuous", False) or has_densities:
                assessment = backend.assess(model, query, self.options)
                is_cost = isinstance(assessment, Cost)
                assessments[name] = self._limits.filter_assessment(assessment) if is_cost else assessment
            else:
                assessments[name] = Declined("it needs discrete variables")
        for name, strategy_class in _STRATEGY_CLASSES.items():
            if strategy_class.is_applicable(model, query, self.options):
                assessments[name] = strategy_class(self).assess(query)
        return assessments

    def _find_cheapest_backend(
        self, assessments: dict[str, Assessment], max_operations: float = math.inf
    ) -> str | None:
        """Return the name of the cheapest assessment, or None if all are declined.

        This is a best-first search. A deferred assessment is evaluated, and replaced in `assessments`, only while its
        lower bound is the lowest cost and at most `max_operations`.
        """
        while True:
            cheapest_name = None
            min_operations = math.inf
            for name, assessment in assessments.items():
                if isinstance(assessment, Declined):
                    continue
                operations = assessment.operations
                if isinstance(assessment, Cost) and not assessment.exact:
                    operations += self._approximation_penalty_operations
                if operations < min_operations:
                    cheapest_name = name
                    min_operations = operations
            if cheapest_name is None or min_operations > max_operations:
                return cheapest_name
            cheapest_assessment = assessments[cheapest_name]
            if not isinstance(cheapest_assessment, Deferred):
                return cheapest_name
            if self.options.device != CPU and self._yields_to_device(cheapest_name, assessments):
                assessments[cheapest_name] = _DEVICE_PREFERRED
            else:
                assessments[cheapest_name] = self._limits.filter_assessment(cheapest_assessment.assess())

    def _yields_to_device(self, name: str, assessments: dict[str, Assessment]) -> bool:
        """Return whether a backend that accelerates `name` has accepted the query.

        Planning for the CPU is then skipped, since it can take far longer than the whole query on the device.
        """
        return any(
            name in getattr(backend, "accelerates", ()) and isinstance(assessments[backend_name], Cost)
            for backend_name, backend in self._candidates.items()
        )

    def _build_selection_error(self, query: Query[Any], assessments: dict[str, Assessment]) -> SepsetError:
        """Build the error for a query that no backend accepts."""
        query_name = query.reported_name or type(query).__name__
        rejections = {name: assessment for name, assessment in assessments.items() if isinstance(assessment, Declined)}
        cost_rejections = {name: rejection for name, rejection in rejections.items() if rejection.too_costly}
        if cost_rejections:
            has_targets = isinstance(query, Marginals) or (query.targets and query.reported_name is None)
            target_advice = "ask about fewer, " if has_targets else ""
            return TooCostly(
                f"{query_name} is too costly for every backend.{_format_reasons(cost_rejections)}\n"
                f"Observe more variables, {target_advice}raise memory_limit, or pass approximate=True."
            )
        if self.model.domain.has_continuous and isinstance(query, MPE | Top):
            return Unsupported(
                f"{query_name} needs discrete variables. Use marginal_map for the most probable labels of the "
                "discrete variables, and marginals for the means of the continuous ones."
            )
        registry = get_registry()
        message = f"No backend answers {query_name}.{registry.format_load_failures()}"
        if self.model.has_densities:
            names = [name for name, backend in registry.backends.items() if getattr(backend, "densities", False)]
            message += f" The backends for density conditionals are {format_values(names)}."
            rejections = {name: rejection for name, rejection in rejections.items() if name in names}
        return Unsupported(message + _format_reasons(rejections))


def _get_cost(assessments: Mapping[str, Assessment], backend_name: str | None) -> Cost | None:
    """Return the assessment of `backend_name` if it is a `Cost`, and otherwise None."""
    assessment = None if backend_name is None else assessments.get(backend_name)
    return assessment if isinstance(assessment, Cost) else None


def _cache_selection(cache: dict[Hashable, Any], cache_key: Hashable, selection: _SolverSelection | None) -> None:
    if len(cache) >= _MAX_CACHED_SELECTION_COUNT:
        cache.clear()
    cache[cache_key] = selection


def _format_reasons(rejections: Mapping[str, Declined]) -> str:
    return "".join(f"\n  {backend_name}: {rejection.reason}" for backend_name, rejection in rejections.items())
