"""The solver of the `graph-cut` backend, which checks an energy and minimizes it by one cut or by moves."""

import math

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined, Options
from sepset_kernels.jit import Codes
from sepset_plugins.graph_cut.conversion import EnergyProblem, convert_graph, estimate_table_bytes
from sepset_plugins.graph_cut.flow_network import MinCutSolver, estimate_network_bytes
from sepset_plugins.graph_cut.moves import MOVE_BUILDERS, run_move_cycles
from sepset_plugins.graph_cut.submodularity import SubmodularityViolation, find_violation

_EXPECTED_CYCLE_COUNT = 3  # for cost estimates and progress


class GraphCutSolver:
    """Answers MPE queries on one model by graph cuts."""

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options
        move_type = options.get("moves")
        if move_type is not None and (not isinstance(move_type, str) or move_type not in MOVE_BUILDERS):
            raise ss.InvalidArgument(f"moves must be 'expansion' or 'swap', but got {move_type!r}.")
        self._move_type = move_type

    def assess_query(self, query: ss.queries.MPE, operations_per_cut: float) -> Assessment:
        """Return the cost of `query`, or the reason why cuts cannot minimize its energy."""
        problem = self._get_problem(query.evidence)
        if isinstance(problem, Declined):
            return problem
        if not isinstance(problem, EnergyProblem):
            return Cost(operations_per_cut, 0, exact=True)
        memory = estimate_network_bytes(problem.mrf)
        rejection = self._check_energy(problem)
        if rejection is not None:
            return rejection
        if problem.graph is not None:
            memory += estimate_table_bytes(problem.graph) + toolkit.estimate_graph_bytes(self._model.arrays)
        elif query.evidence.observed:
            memory += 2 * problem.mrf.unary_energy.nbytes
        is_binary = problem.label_count <= 2
        cut_count = 1 if is_binary else _EXPECTED_CYCLE_COUNT * problem.label_count
        return Cost(operations_per_cut * cut_count, memory, exact=is_binary, any_evidence=problem.graph is None)

    def answer(self, query: ss.queries.MPE) -> Answer:
        """Return the best assignment found, with its log score."""
        problem = self._get_problem(query.evidence)
        is_complete = True
        if isinstance(problem, EnergyProblem):
            with self._options.budget().allocate_fraction():
                if problem.label_count <= 2:
                    labels, energy, is_complete = self._solve_binary(problem)
                else:
                    labels, energy = self._solve_by_moves(problem)
                codes, score = problem.to_scored_codes(labels, energy)
        else:
            assert not isinstance(problem, Declined)
            codes = problem.to_model_codes(np.zeros(len(problem), np.int32))
            score = problem.log_constant
        if not is_complete and not (self._options.approximate and score > -math.inf):
            raise ss.TooCostly("The cut takes longer than time_limit. Increase time_limit, or pass approximate=True.")
        if not score > -math.inf:
            raise query.evidence.impossible()
        return Answer((codes, score), exact=None if is_complete else False)

    def _get_problem(self, evidence: toolkit.Evidence) -> EnergyProblem | toolkit.FactorGraph | Declined:
        """Return the energy under `evidence`, or the factor graph itself if it is impossible or has no free variable.

        The last conversion is cached.
        """
        if isinstance(self._model, ss.PairwiseMRF):
            return EnergyProblem(self._model, evidence)
        cache = self._options.cache.get_entry(_ProblemCache)
        problem = cache.get_value(evidence.cache_key)
        if problem is None:
            graph = toolkit.FactorGraph(self._model.arrays, evidence)
            problem = graph
            if estimate_table_bytes(graph) > self._options.memory_limit:
                problem = Declined("its tables do not fit memory_limit", too_costly=True)
            elif graph.is_possible and len(graph):
                try:
                    problem = convert_graph(graph)
                except ss.ModelError:
                    problem = Declined("the sum of its energies exceeds the range of a pairwise model")
            cache.set_value(evidence.cache_key, problem)
        return problem

    def _check_energy(self, problem: EnergyProblem) -> Declined | None:
        """Return the reason why the moves cannot be solved by cuts, or None."""
        is_binary = problem.label_count <= 2
        if not is_binary and problem.mrf.pair_energy.max(initial=0) == math.inf:
            return Declined("some pairs of labels are impossible, which can leave no feasible move")
        is_expansion = self._move_type == "expansion" and not is_binary
        violation = find_violation(problem.mrf, is_expansion)
        if violation is None:
            return None
        if is_binary:
            requirement = "submodular"
        elif is_expansion:
            requirement = "a metric"
        else:
            requirement = "a semi-metric"
        return Declined(f"{self._describe_violation(problem, violation)}, so the energy is not {requirement}")

    def _describe_violation(self, problem: EnergyProblem, violation: SubmodularityViolation) -> str:
        """Format the violated inequality with the variable names and labels of the original model."""
        domain = self._model.domain
        edge, a, b, c = violation
        variable_indices = [problem.get_variable_index(node) for node in problem.mrf.edges[edge].tolist()]
        endpoint_labels = [domain.labels[index] for index in variable_indices]

        def format_term(*codes: int) -> str:
            # A code beyond a variable's states is a padded copy of its last state.
            label_pair = tuple(
                labels[min(code, len(labels) - 1)] for labels, code in zip(endpoint_labels, codes, strict=True)
            )
            return f"E{label_pair}"

        names = " and ".join(repr(domain.variables[index]) for index in variable_indices)
        left_side = f"{format_term(a, a)} + {format_term(b, c)}"
        right_side = f"{format_term(a, c)} + {format_term(b, a)}"
        return f"between {names}, {left_side} exceeds {right_side}"

    def _solve_binary(self, problem: EnergyProblem) -> tuple[Codes, float, bool]:
        """Return the labels, their energy, and whether the cut finished in time."""
        with toolkit.ThreadPool(self._options.threads, 1) as thread_pool:
            terms = problem.mrf.build_energy_terms(problem.evidence)
            cut_solver = MinCutSolver(problem.mrf, terms, np.zeros(len(problem.mrf.domain), np.int32), thread_pool)
            is_complete = cut_solver.run_binary_cut(self._options.budget())
            return cut_solver.labels, cut_solver.compute_energy(), is_complete

    def _solve_by_moves(self, problem: EnergyProblem) -> tuple[Codes, float]:
        """Return the labels and the energy of a local minimum.

        For a semi-metric, one cycle of expansions precedes the swaps. They are inexact there, but never increase the
        energy, and save many swaps.
        """
        terms = problem.mrf.build_energy_terms(problem.evidence)
        label_count = terms.label_count
        iterations = self._options.get("iterations")
        stages = [(self._move_type or "expansion", iterations)]
        if self._move_type is None and find_violation(problem.mrf, is_expansion=True):
            stages = [("expansion", 1), ("swap", iterations)]
        expected_cut_count = label_count * sum(max_cycles or _EXPECTED_CYCLE_COUNT for _, max_cycles in stages)
        max_operations = iterations and math.inf  # `iterations` replaces the default limit on operations
        with toolkit.ThreadPool(self._options.threads, expected_cut_count) as thread_pool:
            cut_solver = MinCutSolver(problem.mrf, terms, self._get_start_labels(problem), thread_pool)
            cut_solver.replace_infeasible_labels()
            if cut_solver.compute_energy() < math.inf:
                for move_type, max_cycles in stages:
                    budget = self._options.budget().allocate_operations(max_operations)
                    run_move_cycles(cut_solver, label_count, move_type, budget, max_cycles)
            return cut_solver.labels, cut_solver.compute_energy()

    def _get_start_labels(self, problem: EnergyProblem) -> Codes:
        """Return the labels of the `start` option, or -1 for each node if it is not set."""
        start_codes = toolkit.get_start_codes(self._options, self._model.domain)
        if start_codes is None:
            return np.full(len(problem.mrf.domain), -1, np.int32)
        return problem.to_node_labels(start_codes)


class _ProblemCache(toolkit.LastResult["EnergyProblem | toolkit.FactorGraph | Declined"]):
    """The conversion of the model under the most recent evidence."""
