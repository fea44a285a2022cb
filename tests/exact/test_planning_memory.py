"""Planning counts against memory_limit, and TooCostly names the original query."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import sepset as ss

TRANSITIONS = [[0.9, 0.1], [0.2, 0.8]]


def create_hmm(step_count):
    members = [ss.CPT("S", [0, 1], TRANSITIONS, ["S[t-1]"]), ss.CPT("O", [0, 1], TRANSITIONS, ["S"])]
    plate = ss.Plate("t", step_count, members, first=[ss.CPT("S", [0, 1], [0.5, 0.5])])
    return ss.BayesianNetwork([plate]), {"O": np.arange(step_count) // 7 % 2}


def create_kalman_model(step_count):
    members = [ss.Gaussian("X", ["X[t-1]"], weights=[0.9], sd=1), ss.Gaussian("Y", ["X"], weights=[1], sd=1)]
    plate = ss.Plate("t", step_count, members, first=[ss.Gaussian("X", sd=1)])
    return ss.BayesianNetwork([plate]), {"Y": np.zeros(step_count)}


def create_random_field(variable_count):
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort(rng.integers(variable_count, size=(3 * variable_count, 2))), axis=0)
    edges = edges[edges[:, 0] < edges[:, 1]]
    return ss.PairwiseMRF(rng.normal(size=(variable_count, 2)), edges, 1 - np.eye(2)), {}


def measure_peak_bytes(create_model, size, create_query, memory_limit):
    """Return the peak allocation of one query. A small instance runs first, so that loading kernels is not measured."""
    model, evidence = create_model(20)
    ss.infer(model).run(create_query(evidence))
    model, evidence = create_model(size)
    tracemalloc.start()
    try:
        with contextlib.suppress(ss.TooCostly):
            ss.infer(model, memory_limit=memory_limit).run(create_query(evidence))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("step_count", "memory_limit"),
    [(100_000, 5e7), (1_000_000, 5e7), (20_000, 2e7), (20_000, 8e7), (20_000, 1e8), (20_000, 2e8)],
)
def test_top_on_a_long_chain_stays_within_memory_limit(step_count, memory_limit):
    peak_bytes = measure_peak_bytes(create_hmm, step_count, lambda evidence: ss.queries.Top(2, evidence), memory_limit)
    assert peak_bytes <= memory_limit


@pytest.mark.parametrize(("create_model", "size"), [(create_kalman_model, 100_000), (create_random_field, 5000)])
def test_marginals_stay_within_memory_limit(create_model, size):
    assert measure_peak_bytes(create_model, size, ss.queries.Marginals, 3e7) <= 3e7


def test_top_raises_too_costly_only_if_planning_exceeds_memory_limit():
    model, evidence = create_hmm(20_000)
    best_assignment, second_assignment = ss.infer(model, memory_limit=2e8).top(2, evidence)
    assert best_assignment.log_score == pytest.approx(ss.infer(model, "forward-backward").mpe(evidence).log_score)
    assert second_assignment.log_score <= best_assignment.log_score
    with pytest.raises(ss.TooCostly, match=r"planning needs about \d+ MB, and memory_limit is 20 MB"):
        ss.infer(model, memory_limit=2e7).top(2, evidence)


def test_mpe_of_noisy_or_raises_too_costly_that_names_mpe():
    causes = [ss.CPT(f"cause{index}", [0, 1], [0.9, 0.1]) for index in range(60)]
    effect = ss.NoisyOr("effect", [0, 1], parents=[cause.variable for cause in causes], strengths=[0.3] * 60)
    with pytest.raises(ss.TooCostly, match=r"^MPE is too costly") as exception_info:
        ss.infer(ss.BayesianNetwork([*causes, effect])).mpe({"effect": 1})
    assert "MarginalMAP" not in str(exception_info.value)
    assert "ask about fewer" not in str(exception_info.value)
