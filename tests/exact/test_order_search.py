"""The search for elimination orders on threads: its costs against a simulated elimination, and its stopping rule."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from benchmarks import workloads
from sepset.exact import order_search
from sepset.exact.elimination_order import find_greedy_order
from sepset.exact.output_spec import OutputSpec
from sepset.exact.plan import create_variable_records
from sepset.exact.reduced_model import ReducedModel
from sepset_kernels.exact.program import RETAINED
from tests.support.models import build_random_grid


def run_search(model, output_spec, operations_per_entry, thread_count=1):
    reduced_model = ReducedModel.from_array_form(model.arrays)
    variables = create_variable_records(reduced_model, output_spec)
    first_order = find_greedy_order(reduced_model, variables)
    order = order_search.search_order(reduced_model, variables, first_order, operations_per_entry, 1e9, thread_count)
    return variables, first_order, order


def simulate_elimination(form, sequence):
    """Return the size of each eliminated variable's clique, and the number of edges at the eliminated variables."""
    neighbors = {variable: set() for variable in range(form.sizes.size)}
    for start, stop in itertools.pairwise(form.scope_starts):
        scope = [variable for variable in form.scope_variables[start:stop].tolist() if form.sizes[variable] > 1]
        for source, target in itertools.permutations(scope, 2):
            neighbors[source].add(target)
    clique_sizes = []
    edge_count = 0
    for variable in sequence.tolist():
        separator = neighbors.pop(variable)
        clique_sizes.append(math.prod(int(form.sizes[member]) for member in (variable, *separator)))
        edge_count += len(separator)
        for member in separator:
            neighbors[member] |= separator
            neighbors[member] -= {variable, member}
    return clique_sizes, edge_count


def build_sparse_model(seed):
    """Return a model with factors of up to three variables, some of which have one state."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 40)
    scopes = [rng.permutation(40)[: rng.integers(1, 4)] for _ in range(70)]
    factors = [ss.Factor(scope, rng.random(sizes[scope]) + 0.1) for scope in scopes]
    return ss.MarkovNetwork(factors, {variable: range(size) for variable, size in enumerate(sizes)})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "output_spec", [OutputSpec(), OutputSpec(retained_variables=(3, 7)), OutputSpec(maximized_variables=(0, 1, 5, 9))]
)
def test_search_order_reports_cost_of_its_sequence_and_respects_phases(seed, output_spec):
    model = build_sparse_model(seed)
    variables, first_order, order = run_search(
        model, output_spec, 3e7 / run_search(model, output_spec, 0)[1].entry_count
    )
    expected_variables = np.flatnonzero((variables["size"] > 1) & (variables["phase"] != RETAINED))
    assert_array_equal(np.sort(order.sequence), expected_variables)
    assert (np.diff(variables["phase"][order.sequence]) >= 0).all()
    clique_sizes, _ = simulate_elimination(model.arrays, order.sequence)
    assert_allclose(order.clique_sizes[order.sequence], clique_sizes)
    assert order.entry_count == pytest.approx(sum(clique_sizes))
    assert order.entry_count <= first_order.entry_count


def test_search_order_beats_sweep_of_grid_with_any_thread_count():
    model = workloads.generate_pairwise_grid(14, 2)
    orders = [run_search(model, OutputSpec(), 200, thread_count)[2] for thread_count in (1, 2, 7)]
    clique_sizes, edge_count = simulate_elimination(model.arrays, orders[0].sequence)
    assert orders[0].edge_count == edge_count
    assert sum(clique_sizes) < sum(simulate_elimination(model.arrays, np.arange(14 * 14))[0]) / 3
    for order in orders[1:]:
        assert_array_equal(order.sequence, orders[0].sequence)


def test_search_order_spends_little_of_its_budget_if_no_order_is_better(monkeypatch):
    round_operations = []
    record_round = order_search._OrderSearch._record_round

    def record_operations(search, operations):
        round_operations.append(operations)
        record_round(search, operations)

    monkeypatch.setattr(order_search._OrderSearch, "_record_round", record_operations)
    chain = ss.PairwiseMRF.grid(np.zeros((1, 40, 2)), 1 - np.eye(2))
    _, first_order, order = run_search(chain, OutputSpec(), 1e7)
    assert order.entry_count == pytest.approx(first_order.entry_count)
    assert 0 < sum(round_operations) < 0.02 * 1e7 * order.entry_count


def test_annealed_orders_give_same_answers_as_greedy_orders(monkeypatch):
    model = build_random_grid(8, state_count=4)
    queries = [ss.queries.LogPartition({5: 1}), ss.queries.MarginalMAP([0, 9, 30]), ss.queries.Joint([2, 40])]
    expected = [ss.infer(model).run(query) for query in queries]
    monkeypatch.setattr(order_search, "_MIN_PARALLEL_SEARCH_OPERATIONS", 0)
    monkeypatch.setattr("sepset.exact.planner._SINGLE_USE_OPERATIONS_PER_ENTRY", 20)
    actual = [ss.infer(model, "elimination").run(query) for query in queries]
    assert actual[0] == pytest.approx(expected[0])
    assert actual[1] == expected[1]
    assert_allclose(actual[2].values, expected[2].values)
