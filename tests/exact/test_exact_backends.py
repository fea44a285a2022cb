"""The compiled backends against enumeration on seeded random models, through every code path of the planner."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.exact.planner import PlannerCache
from sepset.exact.runner import PlanRunner
from sepset.testing import random_evidence, random_model
from sepset.testing.comparisons import assert_matches_reference, flatten_result
from sepset.testing.scenarios import generate_queries
from sepset.toolkit import OutputSpec
from tests.support.models import COMPILED_BACKENDS, build_random_grid


def create_scenario(seed, variable_count=None):
    """Return a random model and random evidence for it."""
    rng = np.random.default_rng(seed)
    model = random_model(
        seed,
        directed=seed % 2 == 0,
        variables=variable_count or int(rng.integers(1, 11)),
        zeros=rng.choice([0, 0.2, 0.6]),
        spread=rng.choice([1, 1, 60, 400]),
        parts=int(rng.integers(1, 4)),
    )
    return model, random_evidence(model, seed, rng.choice([0.1, 0.3, 0.7]))


def build_dense_model(seed, sizes, max_arity, energy_sd=1.0):
    """Return a model with large overlapping factors, so that the vectorized loops run."""
    rng = np.random.default_rng(seed)
    scopes = [rng.permutation(len(sizes))[: rng.integers(1, max_arity + 1)] for _ in range(2 * len(sizes))]
    tables = [rng.normal(0, energy_sd, np.array(sizes)[scope]) for scope in scopes]
    for table in tables:
        table[rng.random(table.shape) < 0.05] = np.inf
    states = {variable: range(size) for variable, size in enumerate(sizes)}
    return ss.MarkovNetwork(list(map(ss.Factor.from_energy, scopes, tables, strict=True)), states)


def assert_matches_enumeration(model, evidence, inferences, queries=None):
    reference = ss.infer(model, "enumeration")
    for query in queries or generate_queries(model, evidence):
        try:
            reference.run(query)
        except ss.ImpossibleEvidence:
            for inference in inferences:
                with pytest.raises(ss.ImpossibleEvidence):
                    inference.run(query)
        else:
            for inference in inferences:
                assert_matches_reference(query, inference.run(query), reference)


@pytest.mark.parametrize("seed", range(80))
def test_exact_backends_match_enumeration_on_every_query(seed):
    model, evidence = create_scenario(seed)
    assert_matches_enumeration(model, evidence, [ss.infer(model, backend) for backend in (None, *COMPILED_BACKENDS)])


@pytest.mark.parametrize("seed", range(9))
def test_contraction_of_large_tables_matches_enumeration(seed):
    sizes = [[2] * 13, [3, 5, 2, 7, 4, 3, 2], [40, 3, 300]][seed % 3]
    model = build_dense_model(seed, sizes, max_arity=5, energy_sd=[1, 1, 150][seed // 3])
    inferences = [ss.infer(model, backend) for backend in COMPILED_BACKENDS]
    assert_matches_enumeration(model, random_evidence(model, seed, 0.15), inferences)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("backend", COMPILED_BACKENDS)
def test_sliced_plans_match_enumeration(seed, backend):
    model = build_dense_model(seed, [3, 2, 4, 3, 2, 3, 4, 3], max_arity=3, energy_sd=[1, 150][seed % 2])
    evidence = random_evidence(model, seed, 0.2)
    queries = [*generate_queries(model, evidence), ss.queries.MarginalMAP(range(6), evidence)]
    sliced_count = 0
    for query in queries:
        unsliced_bytes = ss.infer(model, backend).explain(query).cost.memory
        inference = ss.infer(model, backend, memory_limit=0.9 * unsliced_bytes)
        if inference.explain(query).backend is not None:
            assert_matches_enumeration(model, evidence, [inference], [query])
            sliced_count += 1
    assert sliced_count >= 3


@pytest.mark.parametrize("energy_sd", [1, 40])
def test_slicing_gives_same_answers_in_a_third_of_the_memory(energy_sd):
    model = build_random_grid(6, state_count=5, energy_sd=energy_sd)
    evidence = {0: 1, 14: ss.Likelihood([1, 3, 0, 2, 1])}
    reference = ss.infer(model, "junction-tree")
    memory_limit = reference.explain().cost.memory / 3
    inference = ss.infer(model, "junction-tree", memory_limit=memory_limit)
    assert inference.explain().cost.memory <= memory_limit
    for query in (ss.queries.Marginals(evidence), ss.queries.Top(4, evidence), ss.queries.ExpectedCounts(evidence)):
        expected = flatten_result(reference.run(query))
        assert_allclose(flatten_result(inference.run(query)), expected, rtol=1e-8, atol=1e-290)


def test_slicing_accepts_evidence_on_a_sliced_variable():
    model = build_random_grid(6, state_count=5)
    reference = ss.infer(model, "junction-tree")
    inference = ss.infer(model, "junction-tree", memory_limit=reference.explain().cost.memory / 3)
    inference.marginals()
    planner = inference._selector.options.cache.get_entry(PlannerCache).planners[
        PlanRunner, OutputSpec(needs_marginals=True)
    ]
    variable = model.variables[planner.runner.plan.sliced_variables[0]]
    for value in (1, ss.OneOf([0]), ss.Likelihood([0.2, 5, 0, 1, 1])):
        assert_allclose(inference.marginals({variable: value}).flat, reference.marginals({variable: value}).flat)


@pytest.mark.parametrize(("side_length", "state_count"), [(15, 2), (10, 3)])
def test_merged_buckets_give_same_answers_in_less_memory(side_length, state_count, monkeypatch):
    model = build_random_grid(side_length, state_count=state_count)
    evidence = {0: 1, 14: ss.OneOf([0, 1])}
    queries = [
        ss.queries.Marginals(evidence),
        ss.queries.Top(3, evidence),
        ss.queries.Joint([1], evidence),
        ss.queries.MarginalMAP([1, 2], evidence),
    ]
    monkeypatch.setattr("sepset.exact.plan._MAX_SINGLE_CALL_TERM_COUNT", 0)
    monkeypatch.setattr("sepset.exact.planner._MIN_MERGED_OPERATIONS_PER_STEP", np.inf)
    reference = ss.infer(model, "junction-tree")
    expected_results = [flatten_result(reference.run(query)) for query in queries]
    monkeypatch.setattr("sepset.exact.planner._MIN_MERGED_OPERATIONS_PER_STEP", 0)
    inference = ss.infer(model, "junction-tree")
    for query, expected in zip(queries, expected_results, strict=True):
        assert_allclose(flatten_result(inference.run(query)), expected, rtol=1e-9)
    merged_bytes = inference.explain().cost.memory
    assert merged_bytes < 0.9 * reference.explain().cost.memory
    sliced_inference = ss.infer(model, "junction-tree", memory_limit=0.6 * merged_bytes)
    assert_allclose(sliced_inference.marginals(evidence).flat, expected_results[0], rtol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_frame_queries_match_enumeration_of_each_row(seed, monkeypatch):
    """Columns are complete, have missing values or are absent, and the rows fill several blocks."""
    if seed >= 6:
        monkeypatch.setattr("sepset.exact.runner._MIN_ROW_KERNEL_ROW_COUNT", 1)
    model, _ = create_scenario(seed, variable_count=7)
    rng = np.random.default_rng(seed)
    columns = {name: rng.choice(labels, 12) for name, labels in model.states.items() if rng.random() < 0.8}
    frame = pd.DataFrame(columns, index=range(12))
    frame = frame.mask(rng.random(frame.shape) < rng.choice([0, 0.6], frame.shape[1]))
    row_indices = rng.integers(12, size=2500)
    long_frame = frame.iloc[row_indices]
    reference = ss.infer(model, "enumeration")
    inference = ss.infer(model)
    target = model.variables[seed % 7]

    log_likelihoods = reference.log_likelihood(frame).to_numpy()[row_indices]
    assert_allclose(inference.log_likelihood(long_frame), log_likelihoods, atol=1e-9)
    expected = reference.predict_proba(frame, target, impossible="nan").iloc[row_indices]
    assert_allclose(inference.predict_proba(long_frame, target, impossible="nan"), expected, atol=1e-290)
    weights = rng.random(2500) * np.isfinite(log_likelihoods)
    expected = reference.expected_counts(frame, np.bincount(row_indices, weights, 12))
    assert_allclose(inference.expected_counts(long_frame, weights).flat, expected.flat, atol=1e-290)


@pytest.mark.parametrize("energy_sd", [1, 150])
def test_frame_queries_are_identical_on_any_number_of_threads(energy_sd, monkeypatch):
    """With the larger energies, the row kernel leaves its shards to log space."""
    model = build_dense_model(1, [3, 2, 4, 3, 2, 3], max_arity=3, energy_sd=energy_sd)
    frame = ss.infer(model).sample(1000, seed=0)
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < [0, 0.5, 0.5, 0, 0.5, 0.5])

    def run_queries(thread_count):
        inference = ss.infer(model, threads=thread_count)
        results = [
            inference.predict_proba(frame, 2),
            inference.log_likelihood(frame),
            inference.expected_counts(frame).flat,
        ]
        return np.concatenate([np.ravel(result) for result in results])

    expected = run_queries(1)
    monkeypatch.setattr("sepset.exact.runner._MIN_ROW_KERNEL_ROW_COUNT", 1)
    monkeypatch.setattr("sepset.exact.runner._MAX_LANE_COUNT", 12)
    monkeypatch.setattr("sepset.exact.row_queries._MIN_SHARD_OPERATIONS", 1e4)
    results = [run_queries(thread_count) for thread_count in (1, 2, 7)]
    assert_allclose(results[0], expected, atol=1e-9)
    assert_array_equal(results[1], results[0])
    assert_array_equal(results[2], results[0])


@pytest.mark.parametrize("seed", range(10))
def test_top_lists_every_possible_assignment_once(seed):
    model = random_model(seed, variables=6, zeros=0.2)
    expected_scores = [assignment.log_score for assignment in ss.infer(model, "enumeration").top(10**6)]
    for count in (10**6, len(expected_scores) // 3 + 1):
        assignments = ss.infer(model, "junction-tree").top(count)
        assert_allclose([assignment.log_score for assignment in assignments], expected_scores[:count], atol=1e-9)
        assert len({tuple(assignment.values()) for assignment in assignments}) == len(assignments)


class SharedTableNetwork(ss.MarkovNetwork):
    """A network whose three factors share one table, each with its own multiplier."""

    def lower(self):
        form = super().lower()
        return form._replace(
            table_starts=np.zeros(3, np.int64),
            log_tables=np.array([0.0, -1, -np.inf, 2]),
            multipliers=np.array([1, -0.5, 0]),
            has_zeros=True,
        )


def test_exact_backends_apply_multipliers_to_shared_tables():
    model = SharedTableNetwork([ss.Factor(scope, np.ones((2, 2))) for scope in (["A", "B"], ["B", "C"], ["A", "C"])])
    assert ss.infer(model).log_partition() == pytest.approx(np.log(np.exp([0, 0.5, -2, 1]).sum()))
    assert_matches_enumeration(model, {}, [ss.infer(model, backend) for backend in COMPILED_BACKENDS])
