"""Fits whose expected counts come from a named backend: through its own engine, or through its queries."""

import math
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Cost, Declined, FitSettings, Options, TrainingData, hookimpl
from sepset.testing import plugged_in, random_model
from tests.support.models import build_ising_model, build_random_grid, compute_total_log_likelihood, sample_frame

STUDENT = ss.examples.student()
CHAIN = ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.3, 0.7]), ss.CPT("B", [0, 1], [[0.9, 0.1], [0.2, 0.8]], ["A"])])
CHAIN_GRAPH = ss.Structure([("D", "G"), ("I", "S")], undirected=[("G", "S"), ("G", "L")])
FIT_ARGUMENTS = {
    "EM": (STUDENT, {}),
    "undirected": (STUDENT.to_markov(), {"l2": 1}),
    "conditional": (STUDENT.to_markov(), {"given": ["D"], "l2": 1}),
    "chain graph": (CHAIN_GRAPH, {"l2": 1}),
}

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def frame():
    return sample_frame(STUDENT, 60, 0.1)


class EngineBackend:
    """Supplies the engine that a function returns, and answers no query."""

    name = "test"
    options = ("block_size",)

    def __init__(self, create_engine):
        self.create_expectation_engine = create_engine

    def assess(self, model, query, options):
        return Declined("it only serves fit")

    def prepare(self, model, options):
        raise NotImplementedError


class MinimalEngine:
    """Has only the required members, and passes each result through a function."""

    operations = 1e6

    def __init__(self, *arguments, transform=lambda *result: result):
        self._plan = toolkit.BatchedPlan(*arguments)
        self._transform = transform

    def compute_counts(self, log_tables):
        return self._transform(*self._plan.compute_counts(log_tables))


class QueryBackend:
    """Answers `ExpectedCounts` on one class of model by enumeration, and passes each value through a function."""

    name = "test"
    options = ("seed", "iterations")

    def __init__(self, model_class=ss.Model, transform=None):
        self._model_class = model_class
        self._transform = transform

    def assess(self, model, query, options):
        if not isinstance(model, self._model_class) or not isinstance(query, ss.queries.ExpectedCounts):
            return Declined(f"it needs a {self._model_class.__name__}")
        return Cost(1e4, 1e3, exact=self._transform is None)

    def prepare(self, model, options):
        self._solver = toolkit.SubquerySolver(model, Options({}))
        self._rng = np.random.default_rng(options.get("seed"))
        return self

    def answer(self, query):
        value = self._solver.answer(query).value
        return value if self._transform is None else self._transform(*value, self._rng)


def register_backend(backend):
    @hookimpl
    def sepset_backends():
        return [backend]

    return plugged_in(sepset_backends)


def create_noisy_backend(seed, log_partition=None):
    """Return a backend whose engine multiplies each count by noise of 1%, and may report a constant as log Z."""
    rng = np.random.default_rng(seed)

    def add_noise(exact_log_partition, counts):
        estimate = exact_log_partition + rng.normal() if log_partition is None else log_partition
        return estimate, counts * rng.normal(1, 0.01, counts.size)

    def create_engine(*arguments):
        engine = MinimalEngine(*arguments, transform=add_noise)
        engine.exact = False
        return engine

    return EngineBackend(create_engine)


@pytest.mark.parametrize("fit_type", FIT_ARGUMENTS)
@pytest.mark.parametrize("backend_type", ["batched plan", "minimal engine", "frame queries"])
def test_exact_backend_reaches_default_optimum(frame, fit_type, backend_type):
    structure, arguments = FIT_ARGUMENTS[fit_type]
    weights = np.arange(60) % 4 / 2
    backend = EngineBackend(toolkit.BatchedPlan if backend_type == "batched plan" else MinimalEngine)
    name = "elimination" if backend_type == "frame queries" else "test"
    with register_backend(backend):
        info = ss.fit(structure, frame, weights=weights, backend=name, **arguments).fit_info
    expected = ss.fit(structure, frame, weights=weights, **arguments).fit_info
    assert info.objectives[-1] == pytest.approx(expected.objectives[-1], abs=1e-5)
    assert (info.method, info.backend, info.exact) == (expected.method, name, True)
    assert (expected.backend, expected.exact) == (None, True)


def test_engine_receives_distinct_incomplete_rows_and_options():
    calls = []

    class RecordingRunner(toolkit.PlanRunner):
        def create_workspace(self, semiring):
            calls.append("workspace")
            return super().create_workspace(semiring)

    def create_engine(form, codes, weights, options):
        calls.append((codes.tolist(), weights.tolist(), options.get("block_size"), options.threads))
        assert options.get("iterations") is None
        return toolkit.BatchedPlan(form, codes, weights, options, RecordingRunner)

    rows = pd.DataFrame({"A": [0, 1, None, None], "B": [0, 1, 1, 1]})
    with register_backend(EngineBackend(create_engine)):
        ss.fit(CHAIN, rows, backend="test", backend_options={"block_size": 8}, threads=3, iterations=100)
        assert ss.fit(CHAIN, rows.dropna(), backend="test").fit_info.backend is None
    assert calls[:2] == [([[-1], [1]], [2.0], 8, 3), "workspace"]


@pytest.mark.parametrize("model_class", [ss.MarkovNetwork, ss.BayesianNetwork, ss.PairwiseMRF])
def test_query_adapter_builds_the_class_that_the_backend_accepts(model_class):
    model = build_random_grid(2, 3) if model_class is ss.PairwiseMRF else STUDENT
    data = TrainingData.from_input(model.domain, sample_frame(model, 12, 0.3), np.arange(1, 13))
    data.codes[:2] = np.maximum(data.codes[:2], 0)  # so that some factors are fully observed
    results = []
    with register_backend(QueryBackend(model_class)):
        for backend in (None, "test"):
            settings = FitSettings(Options({}), backend=backend)
            engine = toolkit.create_expectation_engine(model.arrays, data.codes, data.weights, settings)
            results.append(np.append(*engine.compute_counts(model.arrays.log_tables)))
    np.testing.assert_allclose(*results, atol=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_loopy_bp_counts_agree_with_its_marginals_and_are_exact_on_trees(seed):
    model = random_model(seed, directed=seed % 2 == 0, zeros=0.1 * (seed % 3))
    evidence = sample_frame(model, 1, 0.7, seed).iloc[0].dropna().to_dict()
    inference = ss.infer(model, "loopy-bp", tolerance=1e-10)
    counts = inference.expected_counts(evidence)
    marginals = inference.marginals(evidence)
    for factor in counts:
        for axis, variable in enumerate(factor.variables):
            sums = np.moveaxis(factor.values, axis, 0).reshape(factor.shape[axis], -1).sum(axis=1)
            np.testing.assert_allclose(sums, marginals[variable].values, atol=1e-6)
    expected = ss.infer(model, "enumeration").expected_counts(evidence)
    np.testing.assert_allclose(counts.flat, expected.flat, atol=1e-9 if counts.info.exact else 0.2)


@pytest.mark.parametrize(("fit_type", "l1"), [("EM", None), ("undirected", None), ("undirected", 1)])
def test_loopy_bp_reaches_exact_optimum_on_a_tree(frame, fit_type, l1):
    structure, arguments = FIT_ARGUMENTS[fit_type]
    model = ss.fit(structure, frame, backend="loopy-bp", l1=l1, **arguments)
    expected = ss.fit(structure, frame, l1=l1, **arguments).fit_info
    assert model.fit_info.objectives[-1] == pytest.approx(expected.objectives[-1], abs=0.01)
    assert model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(model, frame))
    assert "with loopy-bp" in repr(model.fit_info)
    assert "approximate log-likelihood" in repr(model.fit_info)


def test_loopy_bp_estimates_a_weak_coupling_on_a_grid():
    model = build_ising_model(6, 0.15)
    labels = sample_frame(model, 300).to_numpy(float).reshape(300, *model.domain.shape)
    energies = [ss.fit(model, labels, backend=backend).pair_energy for backend in ("loopy-bp", None)]
    couplings = [np.sum(energy * [[-1, 1], [1, -1]]) / 4 for energy in energies]
    assert couplings[0] == pytest.approx(couplings[1], abs=0.01)


@pytest.mark.parametrize("fit_type", ["EM", "undirected", "conditional"])
@pytest.mark.parametrize("log_partition", [None, math.nan])
def test_noisy_counts_converge_to_the_optimum(frame, fit_type, log_partition, tmp_path):
    structure, arguments = FIT_ARGUMENTS[fit_type]
    with register_backend(create_noisy_backend(0, log_partition)):
        model = ss.fit(structure, frame, backend="test", **arguments)
    expected = ss.fit(structure, frame, **arguments)
    joints = [ss.infer(ss.MarkovNetwork(each.factors)).joint(list("ISGL"), {"D": "d0"}) for each in (model, expected)]
    np.testing.assert_allclose(joints[0].values, joints[1].values, atol=0.005)
    assert 29 <= model.fit_info.iterations < 200
    assert math.isnan(model.fit_info.log_likelihood) == (log_partition is not None)
    ss.write(model, tmp_path / "model.sepset")
    for copy in (ss.read(tmp_path / "model.sepset"), pickle.loads(pickle.dumps(model))):
        assert (copy.fit_info.backend, copy.fit_info.exact) == ("test", False)
    if fit_type != "conditional":
        assert not ss.fit(model, frame, update=True).fit_info.exact


def test_short_noisy_steps_far_from_the_optimum_are_not_convergence():
    """With many rows, the noise in the counts shortens the steps so much that the parameters show no drift."""
    rows = sample_frame(STUDENT, 1000)
    with register_backend(create_noisy_backend(0)), pytest.warns(UserWarning, match="in 100 iterations"):
        ss.fit(STUDENT.to_markov(), rows, backend="test", iterations=100)


def test_noisy_counts_converge_with_a_deterministic_log_z(frame):
    with register_backend(create_noisy_backend(0, log_partition=-1.0)):
        assert ss.fit(STUDENT, frame, backend="test", iterations=200).fit_info.iterations < 200


@pytest.mark.parametrize("has_log_partition", [True, False])
def test_deterministic_oscillation_is_not_convergence(has_log_partition):
    def round_counts(log_partition, counts):
        return log_partition if has_log_partition else math.nan, 20 * np.round(counts / 20)

    def create_engine(*arguments):
        engine = MinimalEngine(*arguments, transform=round_counts)
        engine.exact = False
        return engine

    rows = pd.DataFrame({"A": [0] * 30 + [1] * 70})
    with register_backend(EngineBackend(create_engine)), pytest.warns(UserWarning, match="in 100 iterations"):
        ss.fit(nx.empty_graph("A"), rows, backend="test", iterations=100)


def test_sampler_gets_new_seeds_that_the_fit_seed_determines():
    draws = []

    def record_draw(counts, log_partition, rng):
        draws.append(rng.random())
        return counts, log_partition

    rows = pd.DataFrame({"A": [0, 1, None, None], "B": [0, 1, 0, 1]})
    with register_backend(QueryBackend(transform=record_draw)):
        ss.fit(CHAIN, rows, backend="test", seed=5)
        draw_count = len(draws)
        ss.fit(CHAIN, rows, backend="test", seed=5)
    assert len(set(draws)) == draw_count > 4
    assert draws[:draw_count] == draws[draw_count:]


def test_ancestral_sampling_fits_a_network():
    rows = pd.DataFrame({"A": [0] * 30 + [1] * 30 + [None] * 40, "B": [0] * 25 + [1] * 75})
    model = ss.fit(CHAIN, rows, backend="ancestral", backend_options={"tolerance": 0.02})
    np.testing.assert_allclose(model.tables[0], ss.fit(CHAIN, rows).tables[0], atol=0.005)
    assert (model.fit_info.converged, model.fit_info.exact) == (True, False)


def test_unconverged_backend_is_an_error_unless_it_has_a_budget():
    rows = pd.DataFrame({"A": [0, 1, None], "B": [0, 1, 1]})
    with register_backend(QueryBackend(transform=lambda *value: Answer(value[:2], converged=False))):
        with pytest.raises(ss.NotConverged, match="estimates of 'test' did not reach their tolerance"):
            ss.fit(CHAIN, rows, backend="test")
        with pytest.warns(UserWarning, match="estimates of 'test'"):
            assert not ss.fit(CHAIN, rows, backend="test", backend_options={"iterations": 1}).fit_info.converged


@pytest.mark.parametrize("backend", ["enumeration", "elimination", "loopy-bp"])
def test_backend_names_an_impossible_row(backend):
    conditionals = [ss.CPT("A", [0, 1], [0.5, 0.5]), ss.CPT("B", [0, 1], [[1, 0], [1, 0]], ["A"])]
    rows = pd.DataFrame({"A": [0, None, None], "B": [0, 0, 1]})
    with pytest.raises(ss.ImpossibleEvidence, match="Row 2"):
        ss.fit(ss.BayesianNetwork(conditionals), rows, fixed=["B"], backend=backend)


def test_unsuitable_backend_gives_its_reason(frame):
    with pytest.raises(ss.Unsupported, match=r"(?s)backend='graph-cut' cannot .* because it only answers MPE"):
        ss.fit(STUDENT, frame, backend="graph-cut")
    with pytest.raises(ss.Unsupported, match="does not take backend="):
        ss.fit(STUDENT.to_markov(), frame, method="pseudo-likelihood", backend="gibbs")
    with pytest.raises(ss.Unsupported, match="continuous variables"):
        ss.fit([("D", "x")], frame.assign(x=np.linspace(0, 1, 60)), backend="elimination")
    backend = EngineBackend(lambda *_: Declined("its device is full", too_costly=True))
    with register_backend(backend), pytest.raises(ss.TooCostly, match="because its device is full"):
        ss.fit(STUDENT.to_markov(), frame, backend="test")
    with (
        register_backend(create_noisy_backend(0, math.nan)),
        pytest.raises(ss.Unsupported, match="no estimate of log Z"),
    ):
        ss.fit(CHAIN_GRAPH, frame, backend="test")


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda log_partition, counts: (counts, log_partition), "log Z, which is one number"),
        (lambda log_partition, counts: (log_partition, counts[1:]), r"counts of shape \(25,\)"),
        (lambda log_partition, counts: (log_partition, "counts"), "counts of the type str"),
        (lambda log_partition, counts: (log_partition, -counts), "negative, infinite or NaN"),
        (lambda log_partition, counts: (log_partition, counts * math.nan), "negative, infinite or NaN"),
        (lambda log_partition, counts: (math.nan, counts), "a log Z of nan"),
    ],
)
def test_invalid_engine_result_names_the_backend(frame, transform, message):
    backend = EngineBackend(lambda *arguments: MinimalEngine(*arguments, transform=transform))
    with register_backend(backend), pytest.raises(ss.SepsetError, match=f"backend 'test' .*{message}"):
        ss.fit(STUDENT, frame, backend="test")


def test_invalid_engine_or_answer_names_the_backend(frame):
    for backend, message in (
        (EngineBackend(lambda *_: None), "must have compute_counts"),
        (QueryBackend(transform=lambda counts, *_: (counts[1:], 0.0)), "must return counts and log Z with the shapes"),
    ):
        with register_backend(backend), pytest.raises(ss.SepsetError, match=f"backend 'test' {message}"):
            ss.fit(STUDENT, frame, backend="test")


@pytest.mark.parametrize("backend", ["junction-tree", "elimination"])
def test_exact_backend_returns_with_a_warning_at_the_time_limit(frame, backend):
    with pytest.warns(UserWarning, match="not converged in 0 iterations"):
        model = ss.fit(STUDENT, frame, backend=backend, time_limit=1e-6)
    assert model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(model, frame))


@pytest.mark.parametrize("structure", [CHAIN, CHAIN.to_markov()], ids=["EM", "likelihood"])
def test_restarts_need_an_estimate_of_log_z(structure):
    rows = pd.DataFrame({"B": [0, 1, 1]})
    with register_backend(create_noisy_backend(0, math.nan)):
        with pytest.raises(ss.Unsupported, match=r"no estimate of log Z.*restarts=0"):
            ss.fit(structure, rows, backend="test")
        assert len(ss.fit(structure, rows, backend="test", restarts=0).fit_info.starts) == 1
