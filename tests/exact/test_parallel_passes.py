"""Passes that threads share, with tasks so small that tiny models reach every kind of job and phase."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.exact import parallel_passes, plan, runner, schedule
from sepset.exact.output_spec import OutputSpec
from sepset.exact.planner import get_general_planner
from sepset.plugin import Options
from sepset.testing.comparisons import flatten_result
from sepset.testing.scenarios import generate_queries
from sepset_kernels.exact.parallel_pass import BY_BLOCKS, BY_BLOCKS_WITH_ACCUMULATORS, BY_OPERAND_B
from tests.exact.test_exact_backends import assert_matches_enumeration, build_dense_model, create_scenario
from tests.support.models import COMPILED_BACKENDS

MODEL_SEED = 0
MODEL_SIZES = [3, 2, 4, 3] * 4


def shrink_tasks(monkeypatch, task_operations, is_concurrent=True):
    monkeypatch.setattr(plan, "_MAX_SINGLE_CALL_TERM_COUNT", 0)
    monkeypatch.setattr(plan, "_SMALL_TABLE_ENTRY_COUNT", 0)
    monkeypatch.setattr(schedule, "TASK_OPERATIONS", task_operations)
    monkeypatch.setattr(parallel_passes, "TASK_OPERATIONS", task_operations)
    monkeypatch.setattr(parallel_passes, "_MIN_THREAD_OPERATIONS", 1)
    monkeypatch.setattr(parallel_passes, "_MIN_TERMS_PER_ACCUMULATOR_ENTRY", 1)
    monkeypatch.setattr(parallel_passes, "_CALL_OPERATIONS", 200 * task_operations)
    if not is_concurrent:
        monkeypatch.setattr(plan, "build_concurrent_schedule", lambda _: None)


@pytest.mark.parametrize("seed", range(16))
def test_parallel_passes_match_enumeration(seed, monkeypatch):
    shrink_tasks(monkeypatch, [8, 50][seed // 2 % 2], is_concurrent=seed < 12)
    model, evidence = create_scenario(seed, variable_count=9)
    assert_matches_enumeration(model, evidence, [ss.infer(model, backend, threads=2) for backend in COMPILED_BACKENDS])


@pytest.mark.parametrize("energy_sd", [1, 12, 150])
def test_parallel_passes_are_identical_on_any_number_of_threads(energy_sd, monkeypatch):
    """The energies make the passes run without rescaling, with it, and in log space."""
    model = build_dense_model(MODEL_SEED, MODEL_SIZES, max_arity=5, energy_sd=energy_sd)
    evidence = {3: 1, 10: ss.Likelihood([1, 3, 0, 2])}
    queries = [query for query in generate_queries(model, evidence) if not isinstance(query, ss.queries.Sample)]
    expected = [flatten_result(ss.infer(model, "junction-tree").run(query)) for query in queries]
    shrink_tasks(monkeypatch, 200)
    inferences = [ss.infer(model, "junction-tree", threads=thread_count) for thread_count in (1, 2, 7)]
    for query, expected_values in zip(queries, expected, strict=True):
        results = [flatten_result(inference.run(query)) for inference in inferences]
        assert_allclose(results[0], expected_values, rtol=1e-9, atol=1e-10)
        assert_array_equal(results[1], results[0])
        assert_array_equal(results[2], results[0])


def test_downward_pass_uses_every_division_and_concurrent_jobs(monkeypatch):
    shrink_tasks(monkeypatch, 200)
    model = build_dense_model(MODEL_SEED, MODEL_SIZES, max_arity=5)
    marginals_plan = get_general_planner(model, OutputSpec(needs_marginals=True), Options({})).plan
    jobs = parallel_passes.ParallelPass(marginals_plan, marginals_plan.concurrent_schedule, is_downward=True)._jobs
    assert set(jobs["division"][jobs["task_count"] > 1]) == {BY_BLOCKS, BY_BLOCKS_WITH_ACCUMULATORS, BY_OPERAND_B}
    assert jobs["index_in_level"].max() > 2


@pytest.mark.parametrize("energy_sd", [1, 15, 150])
def test_parallel_passes_over_rows_match_single_calls(energy_sd, monkeypatch):
    model = build_dense_model(0, [3, 2, 4, 3, 2, 3, 4, 3], max_arity=3, energy_sd=energy_sd)
    frame = ss.infer(model).sample(40, seed=0)
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.6)
    expected_counts = ss.infer(model).expected_counts(frame).flat
    expected_log_likelihoods = ss.infer(model).log_likelihood(frame)
    shrink_tasks(monkeypatch, 50)
    monkeypatch.setattr(runner, "_LARGE_PLAN_OPERATIONS", 0)
    inference = ss.infer(model, threads=2)
    assert_allclose(inference.expected_counts(frame).flat, expected_counts, atol=1e-290)
    pd.testing.assert_series_equal(inference.log_likelihood(frame), expected_log_likelihoods, atol=1e-9)


def test_concurrent_schedule_is_dropped_if_its_tables_would_take_much_more_memory(monkeypatch):
    shrink_tasks(monkeypatch, 200)
    rng = np.random.default_rng(0)
    pairs = [(10 * part + i, 10 * part + j) for part in range(12) for i in range(10) for j in range(i)]
    model = ss.MarkovNetwork([ss.Factor(pair, rng.random((2, 2))) for pair in pairs])
    concurrent_plan = get_general_planner(model, OutputSpec(), Options({})).plan
    monkeypatch.setattr(plan, "_MAX_CONCURRENCY_GROWTH_ENTRY_COUNT", 0)
    serial_plan = get_general_planner(model, OutputSpec(), Options({})).plan
    assert concurrent_plan.concurrent_schedule is not None
    assert serial_plan.concurrent_schedule is None
    assert serial_plan.buffer_size < concurrent_plan.buffer_size
