"""The `portfolio` backend, which `approximate=True` selects, and the time limits that it works under."""

import math
import time

import numpy as np
import pandas as pd
import pytest

import sepset as ss
from benchmarks.workloads import generate_network
from sepset import toolkit
from sepset.plugin import Cost, Declined, hookimpl
from sepset.runtime.budget import Budget
from sepset.testing import plugged_in
from sepset_plugins.uai import read_evidence
from tests.support.models import build_random_grid, build_spin_glass

SPIN_GLASS = build_spin_glass(14, 0.7)
LOW_MEMORY_OPTIONS = {"approximate": True, "memory_limit": 4.5e5, "seed": 0, "tolerance": 0.02}


@pytest.fixture(autouse=True)
def disable_exact_preference(monkeypatch):
    monkeypatch.setattr("sepset.inference.backend_selection._EXACT_PREFERENCE_OPERATIONS", 0)
    monkeypatch.setattr("sepset.inference.backend_selection._MAX_GENERAL_BACKEND_OPERATIONS", 0)
    monkeypatch.setattr("sepset_plugins.portfolio._TYPICAL_OPERATIONS", 0)
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 3e9)


def test_approximate_option_keeps_cheap_queries_exact(monkeypatch):
    monkeypatch.undo()
    inference = ss.infer(SPIN_GLASS, approximate=True)
    assert inference.marginals().info.exact
    assert "approximate=True" in ss.infer(SPIN_GLASS).explain().verdicts["portfolio"]
    assert ss.infer(build_spin_glass(40, 0.3), approximate=True).marginals().info.backend == "gibbs"


def test_portfolio_probabilities_match_exact_values():
    inference = ss.infer(SPIN_GLASS, **LOW_MEMORY_OPTIONS)
    reference = ss.infer(SPIN_GLASS)
    marginals = inference.marginals({0: 1})
    assert not marginals.info.exact
    assert np.all(np.abs(marginals.flat - reference.marginals({0: 1}).flat) <= 5 * marginals.info.stderr)
    assert inference.joint([20, 3]).values == pytest.approx(reference.joint([20, 3]).values, abs=0.06)
    assert inference.expected_counts().flat == pytest.approx(reference.expected_counts().flat, abs=0.08)
    frame = pd.DataFrame({1: [0, 1, None]})
    assert inference.predict_proba(frame, 2).values == pytest.approx(reference.predict_proba(frame, 2).values, abs=0.06)
    rows = inference.sample(3000, variables=[20, 3])
    assert (rows[20] == 1).mean() == pytest.approx(reference.marginals()[20][1], abs=0.04)


def test_portfolio_falls_back_to_loopy_bp_if_sampler_fails(monkeypatch):
    def raise_too_costly(model, graph, query, options):
        raise ss.TooCostly("The chains do not fit.")

    monkeypatch.setattr("sepset_plugins.portfolio.sampler_ranking.PILOT_BUDGET_FRACTIONS", ())
    monkeypatch.setattr("sepset_plugins.gibbs._solve_query", raise_too_costly)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(SPIN_GLASS, "portfolio", seed=0).marginals()
    marginals = error_info.value.partial
    assert marginals.info.backend == "loopy-bp"
    assert marginals.flat == pytest.approx(ss.infer(SPIN_GLASS, "loopy-bp").marginals().flat)


def test_unconverged_counts_come_from_a_sampler(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 3e7)
    model = build_spin_glass(14, 0.2)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(model, "portfolio", seed=0, tolerance=1e-4).expected_counts()
    counts = error_info.value.partial
    expected = ss.infer(model).expected_counts()
    assert counts.info.backend == "gibbs"
    assert np.all(np.abs(counts.flat - expected.flat) <= 5 * counts.info.stderr)


def test_portfolio_log_partition_has_both_bounds():
    estimate = ss.infer(SPIN_GLASS, **LOW_MEMORY_OPTIONS).log_partition()
    expected = ss.infer(SPIN_GLASS).log_partition()
    assert estimate.info.lower < expected < estimate.info.upper
    assert abs(estimate - expected) <= 4 * estimate.info.stderr


def test_portfolio_mpe_and_top_match_exact_values():
    model = build_spin_glass(14, 4.0, seed=1)
    inference = ss.infer(model, **LOW_MEMORY_OPTIONS)
    reference = ss.infer(model)
    mpe = inference.mpe({7: 1})
    assert mpe.log_score == pytest.approx(reference.mpe({7: 1}).log_score) == pytest.approx(-model.energy(mpe))
    assert mpe.info.upper >= mpe.log_score
    assert inference.top(4) == reference.top(4)


def test_portfolio_finds_marginal_map_that_differs_from_mpe():
    model = build_random_grid(8, energy_sd=0.5)
    targets = list(range(0, 64, 2))
    reference = ss.infer(model, "elimination")
    expected = reference.marginal_map(targets)
    mpe = reference.mpe()
    assert expected != {name: mpe[name] for name in targets}
    assignment = ss.infer(model, **LOW_MEMORY_OPTIONS | {"memory_limit": 1.2e5}).marginal_map(targets)
    assert assignment == expected
    assert assignment.log_score == pytest.approx(expected.log_score)


def test_marginal_map_with_estimated_score_reports_stderr():
    model = build_spin_glass(30, 0.3)
    assignment = ss.infer(model, approximate=True, seed=0, tolerance=0.05).marginal_map([0, 500])
    assert 0 < assignment.info.stderr < 0.5
    assert assignment.info.lower < assignment.log_score < assignment.info.upper


def test_backend_selection_detects_evidence_that_makes_query_costly(monkeypatch):
    monkeypatch.undo()
    inference = ss.infer(generate_network(300, 150), approximate=True, seed=0, tolerance=0.02)
    assert inference.log_evidence().info.exact
    assert not inference.log_evidence({f"v{index}": "s0" for index in range(285, 300)}).info.exact


def test_exact_plan_over_time_limit_raises_too_costly():
    with pytest.raises(ss.TooCostly, match="time_limit"):
        ss.infer(build_random_grid(24), time_limit=0.02).marginals()


def test_thread_pool_raises_once_strict_budget_expires():
    with Budget(seconds=0) as budget, toolkit.ThreadPool(1, 2) as pool:
        pool.advance(1)
        budget.is_strict = True
        with pytest.raises(ss.TooCostly, match="time_limit"):
            pool.advance(1)


@pytest.mark.filterwarnings("ignore:The estimate")
@pytest.mark.parametrize("method_name", ["marginals", "log_partition", "mpe"])
def test_portfolio_builds_no_blocks_under_short_time_limit(method_name, monkeypatch):
    monkeypatch.delattr(toolkit.MCMCContext, "get_block_moves")
    model = ss.PairwiseMRF.grid(np.zeros((60, 60, 3)), [[0, np.inf, 1], [1, 0, 1], [1, 1, 0]])
    result = getattr(ss.infer(model, approximate=True, time_limit=0.3, seed=0), method_name)()
    values = model.energy(result) if method_name == "mpe" else getattr(result, "flat", result)
    assert np.isfinite(values).all()


def test_time_limit_covers_all_subqueries_of_a_call():
    remaining_seconds = []

    class DeadlineRecorder:
        name = "deadline-recorder"
        options = ("time_limit",)

        def assess(self, model, query, options):
            return Cost(1, 1, False) if type(query) is ss.queries.LogPartition else Declined("no")

        def prepare(self, model, options):
            self.call_options = options
            return self

        def answer(self, query):
            remaining_seconds.append(self.call_options.get_deadline() - time.monotonic())
            return 0.0

    @hookimpl
    def sepset_backends():
        return [DeadlineRecorder()]

    with plugged_in(sepset_backends):
        ss.infer(SPIN_GLASS, "deadline-recorder", time_limit=1e6).log_likelihood(pd.DataFrame({0: [0, 1]}))
    # Each subquery inherits the time that the previous ones did not use.
    assert remaining_seconds == pytest.approx(0.97e6 * np.array([0.35, 0.7, 1]), rel=0.001)
    assert Budget.get_current() is None


def test_budget_counts_operations_of_its_children():
    budget = Budget(operations=100)
    with budget.allocate_fraction(0.2) as child_budget:
        child_budget.spend_operations(20)
        assert child_budget.used_fraction == 1
    assert child_budget.is_expired
    assert not budget.is_expired
    assert budget.remaining_operations == 80


@pytest.mark.parametrize("name", ["Grids_26", "ImageAlignment_12", "ObjectDetection_11", "Segmentation_17", "wcsp_15"])
def test_portfolio_reaches_best_known_score_on_high_treewidth_uai_instances(data, name):
    model_path = data / "uai" / "MAP" / f"{name}.uai"
    reference_scores = pd.read_csv(model_path.with_name("reference.csv"), index_col="name")
    model = ss.read(f"{model_path}.gz")
    mpe = ss.infer(model, approximate=True, seed=0).mpe(read_evidence(f"{model_path}.evid"))
    assert -model.energy(mpe) / math.log(10) >= reference_scores.loc[name, "best_known_log10_score"] - 1e-6
