"""The most probable assignment: backends with bounds run first, and local search starts from their assignments."""

import contextlib
from functools import partial
from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options
from sepset_plugins.portfolio.graph_cut_mpe import solve_by_cuts, solve_by_trws_and_cuts
from sepset_plugins.portfolio.size_thresholds import estimate_graph_method_bytes, is_large_pairwise

# The backends that supply initial assignments, each with its fraction of the remaining budget.
_INITIAL_BACKENDS = (("trws", 0.1), ("graph-cut", 0.1), ("mini-bucket", 0.2), ("loopy-bp", 0.15))
_MIN_SEARCH_OPERATIONS_PER_STATE = 3e3  # with less, local search would barely finish its setup


def find_mpe(model: ss.Model, query: Any, options: Options) -> Answer:
    """Answer an `MPE` query. For a large pairwise model, local search uses only the time left after graph cuts."""
    cut_answer = None
    if is_large_pairwise(model):
        budget = options.budget()
        cut_answer = solve_by_trws_and_cuts(model, query, options)
        if cut_answer is not None:
            min_search_operations = _MIN_SEARCH_OPERATIONS_PER_STATE * model.unary_energy.size
            if cut_answer.exact or not budget.has_time_limit or budget.remaining_operations < min_search_operations:
                return cut_answer
        required_bytes = estimate_graph_method_bytes(model)
        if required_bytes > options.memory_limit:
            if cut_answer is None:
                cut_answer = solve_by_cuts(model, query, options)
            if cut_answer is None:
                raise ss.TooCostly(
                    f"No method fits memory_limit={options.memory_limit:.2g}. "
                    f"All of them would fit in {required_bytes:.2g} bytes."
                )
            return cut_answer
    return toolkit.GraphSolver(model, options, partial(_solve_on_graph, cut_answer)).answer(query)


def _solve_on_graph(
    initial_answer: Answer | None, model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options
) -> Answer:
    return search_mpe(model, graph, options, initial_answer).to_answer(options.budget())


def search_mpe(
    model: ss.Model, graph: toolkit.FactorGraph, options: Options, initial_answer: Answer | None = None
) -> toolkit.Incumbent:
    """Run local search from `initial_answer`, or else from the results of other backends, and return the incumbent."""
    incumbent = toolkit.Incumbent(toolkit.MCMCContext(graph, options.memory_limit))
    if initial_answer is not None:
        _merge_answer(incumbent, initial_answer)
    else:
        query = ss.queries.MPE(graph.evidence)
        for backend, budget_fraction in _INITIAL_BACKENDS:
            with (
                contextlib.suppress(ss.NotConverged, ss.TooCostly, ss.Unsupported),
                options.budget().allocate_fraction(budget_fraction),
            ):
                answer = toolkit.delegate_query(model, backend, query, options, iterations=None, tolerance=None)
                _merge_answer(incumbent, answer)
            if incumbent.is_optimal:
                return incumbent
    toolkit.LocalSearch(incumbent, options, use_neighborhoods=True).improve_incumbent()
    return incumbent


def _merge_answer(incumbent: toolkit.Incumbent, answer: Answer) -> None:
    """Merge the assignment and the upper bound of a backend's answer into `incumbent`."""
    codes, score = answer.value
    incumbent.add_candidate(codes[incumbent.graph.free_variables])
    upper_bound = score if answer.exact else answer.upper
    if upper_bound is not None:
        incumbent.upper_bound = min(incumbent.upper_bound, upper_bound)
