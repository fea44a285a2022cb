"""The choice among the exact reduction, likelihood weighting and the enumeration of rows, for each query."""

from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Declined, Options
from sepset_plugins.densities.exact import ExactSolver
from sepset_plugins.densities.frames import FrameSolver
from sepset_plugins.densities.weighting import WeightingSolver


class DensitySolver:
    """The solver of both backends. Unless `is_exact` is set, it samples every query with one set of evidence."""

    def __init__(self, model: ss.BayesianNetwork, options: Options, is_exact: bool) -> None:
        network = toolkit.DensityNetwork(model)
        self._exact_solver = ExactSolver(network, options)
        self._weighting_solver = WeightingSolver(network, options)
        self._solver = self._exact_solver if is_exact else self._weighting_solver
        self._frame_solver = FrameSolver(network, options, self._answer_row)
        self._is_exact = is_exact
        self._may_sample_rows = not is_exact or (options.approximate and options.backend is None)

    def assess_cost(self, query: Any) -> Assessment:
        """Return the cost of `query`, or the reason to decline it."""
        if isinstance(query, ss.queries.RowQuery):
            return self._frame_solver.estimate_cost(query)._replace(exact=self._is_exact)
        return self._solver.assess_cost(query)

    def answer(self, query: Any) -> Answer:
        """Return the unlabeled value of `query`, with its accuracy."""
        if isinstance(query, ss.queries.RowQuery):
            return self._frame_solver.answer(query)
        return self._solver.answer(query)

    def _answer_row(self, query: Any, row_label: Any) -> Answer:
        """Answer the query of a row that cannot be enumerated: exactly if possible, and otherwise by sampling."""
        assessment = self._exact_solver.assess_cost(query)
        if not isinstance(assessment, Declined):
            return self._exact_solver.answer(query)
        if self._may_sample_rows:
            assessment = self._weighting_solver.assess_cost(query)
            if not isinstance(assessment, Declined):
                return self._weighting_solver.answer(query)._replace(backend="likelihood-weighting")
            raise ss.Unsupported(f"Row {row_label!r} cannot be sampled, because {assessment.reason}.")
        raise ss.TooCostly(
            f"Row {row_label!r} has no exact answer, because {assessment.reason}. Fill in its missing values, or pass "
            "approximate=True."
        )
