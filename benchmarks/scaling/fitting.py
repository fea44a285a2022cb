"""Counting, and EM for a discrete network, a Gaussian mixture and a hidden Markov model."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

import sepset as ss
from benchmarks import workloads
from benchmarks.scaling import ScalingJob, ThreadedCall


def build_fit(structure: Any, data: Any, **options: Any) -> ThreadedCall:
    """Return a fit, which includes the inference of labels and the encoding of the rows."""

    def fit_model(thread_count: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            model = ss.fit(structure, data, threads=thread_count, **options)
        return np.append(model.fit_info.objectives, model.fit_info.statistics.counts)

    return fit_model


def build_counting() -> ThreadedCall:
    model = workloads.load_network("alarm")
    frame = pd.concat([workloads.sample_cases(model, 500_000, 0)] * 40, ignore_index=True)
    return build_fit(model.graph, frame)


def build_network_em() -> ThreadedCall:
    model = workloads.load_network("alarm")
    return build_fit(model.graph, workloads.sample_cases(model, 100_000, 0.2))


def build_mixture_em(row_count: int = 500_000, column_count: int = 8, component_count: int = 8) -> ThreadedCall:
    rng = np.random.default_rng(0)
    means = rng.normal(size=(component_count, column_count))
    values = rng.normal(means[rng.integers(component_count, size=row_count)])
    frame = pd.DataFrame(values).add_prefix("x")
    edges = [("component", name) for name in frame]
    return build_fit(edges, frame, states={"component": range(component_count)}, restarts=0, iterations=25)


def draw_hmm_tables(state_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random transition and emission tables, whose states persist for about five steps."""
    rng = np.random.default_rng(seed)
    transitions = 0.8 * np.eye(state_count) + 0.2 * rng.dirichlet(np.ones(state_count), state_count)
    return transitions, rng.dirichlet(np.full(2 * state_count, 0.5), state_count)


def sample_symbols(step_count: int, state_count: int, run_count: int = 500) -> np.ndarray:
    """Return the concatenated symbols of several runs of one hidden Markov model."""
    rng = np.random.default_rng(0)
    transition_cdfs, emission_cdfs = (table.cumsum(axis=1)[:, :-1] for table in draw_hmm_tables(state_count, 0))
    states = rng.integers(state_count, size=run_count)
    symbols = np.empty((run_count, step_count // run_count), np.int64)
    for step in range(symbols.shape[1]):
        states = np.sum(transition_cdfs[states] < rng.random((run_count, 1)), axis=1)
        symbols[:, step] = np.sum(emission_cdfs[states] < rng.random((run_count, 1)), axis=1)
    return symbols.ravel()


def build_hmm_em(step_count: int = 400_000, state_count: int = 16) -> ThreadedCall:
    states = range(state_count)
    transitions, emissions = draw_hmm_tables(state_count, 1)
    conditionals = [
        ss.CPT("state", states, transitions, ["state[t-1]"]),
        ss.CPT("symbol", range(2 * state_count), emissions, ["state"]),
    ]
    first_state = ss.CPT("state", states, np.full(state_count, 1 / state_count))
    model = ss.BayesianNetwork([ss.Plate("t", step_count, conditionals, first=[first_state])])
    return build_fit(model, {"symbol": sample_symbols(step_count, state_count)}, restarts=0, iterations=20)


JOBS: dict[str, ScalingJob] = {
    "fit by counting, 20 million rows of alarm": build_counting,
    "fit by EM, 100,000 rows of alarm": build_network_em,
    "fit a mixture, 500,000 rows": build_mixture_em,
    "fit an HMM, 400,000 steps": build_hmm_em,
}
