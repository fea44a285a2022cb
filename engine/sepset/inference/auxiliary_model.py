"""Inference through a model's auxiliary model, in which hidden auxiliary variables factorize large tables."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from sepset import queries
from sepset.errors import TooCostly, Unsupported
from sepset.inference.backend_selection import BackendSelector
from sepset.inference.explanation import Explanation
from sepset.models.base import Model
from sepset.plugin import Backend
from sepset.results import Info
from sepset.runtime.options import Options


class AuxiliaryModelSelector:
    """A backend selector for a model that has an auxiliary model.

    A query that sums out the auxiliary variables goes to the auxiliary model. Any other query needs the full tables of
    the original model. If those are too costly for an MPE, it is solved as a marginal MAP of the auxiliary model.
    """

    def __init__(self, model: Model, options: Options, candidates: Mapping[str, Backend]) -> None:
        assert model.auxiliary_model is not None
        self.model = model
        self.options = options
        self._candidates = dict(candidates)
        self._auxiliary_selector = BackendSelector(model.auxiliary_model, options, self._candidates)

    def solve(self, query: queries.Query[Any]) -> tuple[Any, Info]:
        """Select a model and a backend for a checked query, and return its value and accuracy."""
        return self._route_query(query, BackendSelector.solve)

    def explain(self, query: queries.Query[Any]) -> Explanation:
        """Return the selection that `solve` makes for a checked query, with a verdict on every backend."""
        return self._route_query(query, BackendSelector.explain)

    def _route_query[Outcome](
        self, query: queries.Query[Any], method: Callable[[BackendSelector, queries.Query[Any]], Outcome]
    ) -> Outcome:
        """Call `method` on the selector of the model that suits `query`."""
        if query.sums_out_auxiliaries:
            return method(self._auxiliary_selector, self._translate_query(query))
        if type(query) is not queries.MPE:
            return method(self._full_table_selector, query)
        with contextlib.suppress(TooCostly):
            outcome = method(self._full_table_selector, query)
            # An explanation reports that no backend is feasible instead of raising an exception.
            if not isinstance(outcome, Explanation) or outcome.backend:
                return outcome
        try:
            return method(self._auxiliary_selector, self._translate_query(query))
        except Unsupported:
            return method(self._full_table_selector, query)  # this raises the more informative error

    @cached_property
    def _full_table_selector(self) -> BackendSelector:
        """The selector for the original model. Accessing it raises `TooCostly` if the tables are too large."""
        if not self.model.domain.has_continuous:
            self.model.arrays  # noqa: B018
        return BackendSelector(self.model, self.options.copy_without_cache(), self._candidates)

    def _translate_query(self, query: queries.Query[Any]) -> queries.Query[Any]:
        """Convert a checked query to the auxiliary model, whose domain starts with the original variables."""
        if isinstance(query, queries.RowQuery):
            return query
        evidence = query.evidence.extend_to_domain(self._auxiliary_selector.model.domain)
        original_indices = range(len(self.model.domain))
        if type(query) is queries.MPE:
            # Maximizing over the auxiliary variables too would give a different assignment.
            marginal_map = queries.MarginalMAP(self.model.variables, evidence)
            return marginal_map.replace(targets=tuple(original_indices), reported_name="MPE")
        targets = query.targets
        if query.defaults_to_all_variables:
            targets = tuple(targets or original_indices)
        return query.replace(evidence=evidence, targets=targets)
