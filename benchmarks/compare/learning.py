"""Comparisons of counting, EM, structure search and mixture fitting with peer libraries."""

import math
import warnings
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare import peers
from benchmarks.compare.harness import Comparison, ComparisonJob, Implementation, ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row

_REPEAT_COUNT = 3
_MAX_REPEAT_SECONDS = 5
_MIXTURE_ROW_COUNT = 20_000
_MIXTURE_SETTINGS = ((1, 3, 2, "diag"), (2, 4, 1, "diag"), (4, 4, 0.7, "full"), (10, 12, 2, "diag"))
"""The column count, the component count, the sd of the means and the covariance type of each mixture."""
_COUNTING_ROW_COUNTS = (20_000, 1_000_000)
_CATEGORICAL_SIZES = [f"{name}/{count}/category" for name in ("alarm", "hepar2") for count in _COUNTING_ROW_COUNTS]
_OTHER_DTYPE_SIZES = [f"alarm/{count}/{dtype}" for dtype in ("int", "str") for count in _COUNTING_ROW_COUNTS]

_time_repeated_call = partial(measure_call, repeat_count=_REPEAT_COUNT, max_seconds=_MAX_REPEAT_SECONDS)


def _flatten_tables(model: ss.BayesianNetwork) -> Any:
    return np.concatenate(model.tables, None)


def _flatten_pyagrum_tables(model: ss.BayesianNetwork, network: Any) -> Any:
    tensors = (network.cpt(cpt.variable).reorganize([cpt.variable, *cpt.parents[::-1]]) for cpt in model.declarations)
    return np.concatenate([tensor.toarray() for tensor in tensors], None)


def _flatten_pgmpy_tables(model: ss.BayesianNetwork, network: Any) -> Any:
    tables = []
    for cpt in model.declarations:
        cpd = network.get_cpds(cpt.variable)
        tables.append(cpd.values.transpose([cpd.variables.index(name) for name in (*cpt.parents, cpt.variable)]))
    return np.concatenate(tables, None)


def _encode_frame(frame: Any) -> Any:
    """Return the state codes of `frame` for pyAgrum, with "?" for missing values."""
    import pandas as pd

    codes = pd.DataFrame({name: column.cat.codes for name, column in frame.items()})
    return codes.astype(object).mask(codes < 0, "?") if codes.min(axis=None) < 0 else codes


def _create_pyagrum_learner(encoded_frame: Any, network: Any = None) -> Any:
    gum = peers.import_pyagrum(2)
    learner = gum.BNLearner(encoded_frame) if network is None else gum.BNLearner(encoded_frame, network)
    learner.setNumberOfThreads(2)
    return learner


def compare_counting(size: str, is_preloaded: bool = False) -> Comparison:
    name, row_count, dtype = size.split("/")
    model = workloads.load_network(name)
    frame = workloads.sample_cases(model, int(row_count), 0)
    frame.attrs = {}
    encoded_frame = _encode_frame(frame)
    typed_model = model
    if dtype == "str":
        frame = frame.astype(str)
    elif dtype == "int":
        frame = encoded_frame.astype(int)
        typed_model = ss.BayesianNetwork(
            ss.CPT(cpt.variable, range(len(cpt.states)), table, cpt.parents)
            for cpt, table in zip(model.declarations, model.tables, strict=True)
        )

    def build_pyagrum() -> Implementation:
        network = peers.to_pyagrum_network(model)

        def preload_learner(_: Any) -> Any:
            return _create_pyagrum_learner(encoded_frame, network) if is_preloaded else None

        def fit_parameters(learner: Any) -> Any:
            if learner is None:
                learner = _create_pyagrum_learner(encoded_frame, network)
            learner.useSmoothingPrior(1)
            return learner.learnParameters(network.dag(), False)

        return Implementation(fit_parameters, partial(_flatten_pyagrum_tables, model), preload_learner)

    def build_pgmpy() -> Implementation:
        from pgmpy.models import DiscreteBayesianNetwork
        from pgmpy.parameter_estimator import DiscreteBayesianEstimator

        def fit_parameters(network: Any) -> Any:
            states = {variable: list(labels) for variable, labels in typed_model.states.items()}
            return network.fit(frame, DiscreteBayesianEstimator(state_names=states, prior_type="K2"))

        flatten_tables = partial(_flatten_pgmpy_tables, typed_model)
        return Implementation(fit_parameters, flatten_tables, lambda _: DiscreteBayesianNetwork(model.graph.edges))

    peer_factories = {"pyAgrum": [build_pyagrum]}
    if not is_preloaded:
        peer_factories["pgmpy"] = [build_pgmpy]
    return Comparison(
        [None], partial(Implementation, lambda _: ss.fit(typed_model, frame), _flatten_tables), peer_factories
    )


def compare_em_iteration(name: str) -> Comparison:
    true_model = workloads.load_network(name)
    frame = workloads.sample_cases(true_model, 5000, 0.2)
    initial_model = ss.BayesianNetwork(
        ss.CPT(cpt.variable, cpt.states, (table + 1 / len(cpt.states)) / 2, cpt.parents)
        for cpt, table in zip(true_model.declarations, true_model.tables, strict=True)
    )

    def run_iteration(_: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return ss.fit(initial_model, frame, iterations=1)

    def build_pyagrum() -> Implementation:
        network = peers.to_pyagrum_network(initial_model)

        def prepare_learner(_: Any) -> Any:
            learner = _create_pyagrum_learner(_encode_frame(frame), network)
            learner.useSmoothingPrior(1)
            learner.useEM(1e-9, 0.0)
            learner.EMsetMaxIter(1)
            return learner

        flatten_tables = partial(_flatten_pyagrum_tables, initial_model)
        return Implementation(lambda learner: learner.learnParameters(network, False), flatten_tables, prepare_learner)

    return Comparison([None], partial(Implementation, run_iteration, _flatten_tables), {"pyAgrum": [build_pyagrum]})


def _run_pyagrum_search(learner: Any) -> list[tuple[str, str]]:
    learner.useScoreBIC()
    learner.useNoPrior()
    learner.useLocalSearchWithTabuList()
    return [(learner.nameFromId(parent), learner.nameFromId(child)) for parent, child in learner.learnDAG().arcs()]


def _format_bic(edges: Any, frame: Any) -> str:
    model = ss.fit(ss.Structure(list(edges), variables=list(frame)), frame, prior=0)
    bic = model.fit_info.log_likelihood - model.parameter_count().free * math.log(len(frame)) / 2
    return f"{bic:,.0f}"


def report_tabu_search() -> None:
    print_header("network", "Sepset (s)", "pyAgrum (s)", "ratio", "BIC: Sepset", "pyAgrum", "the true graph")
    for name in ("alarm", "hepar2", "andes"):
        if name not in workloads.list_network_names():
            continue
        model = workloads.load_network(name)
        frame = workloads.sample_cases(model, 20_000, 0)
        sepset_seconds, graph = _time_repeated_call(partial(ss.learn_structure, frame))
        learners = [
            _create_pyagrum_learner(_encode_frame(frame), peers.to_pyagrum_network(model)) for _ in range(_REPEAT_COUNT)
        ]
        peer_seconds, peer_edges = _time_repeated_call(lambda learners=learners: _run_pyagrum_search(learners.pop()))
        scores = [_format_bic(edges, frame) for edges in (graph.edges, peer_edges, model.graph.edges)]
        print_row(name, f"{sepset_seconds:.3f}", f"{peer_seconds:.3f}", f"{peer_seconds / sepset_seconds:.1f}", *scores)


def report_sachs_graphs() -> None:
    directory = workloads.DATA_DIRECTORY / "tables"
    lines = (directory / "sachs-consensus-graph.txt").read_text().splitlines()
    consensus_edges = {(tokens[1], tokens[3]) for tokens in map(str.split, lines) if "-->" in tokens}
    frame = ss.read_cases(directory / "sachs-discrete.csv")
    learned_edges = {
        "Sepset": set(ss.learn_structure(frame).edges),
        "pyAgrum": set(_run_pyagrum_search(_create_pyagrum_learner(_encode_frame(frame)))),
    }
    print_header("search", "extra edges", "missing", "reversed", "distance", "BIC")
    for library, edges in learned_edges.items():
        reversed_edges = {edge for edge in edges if edge[::-1] in consensus_edges}
        extra_count = len(edges - consensus_edges - reversed_edges)
        missing_count = len(consensus_edges - edges) - len(reversed_edges)
        distance = extra_count + missing_count + len(reversed_edges)
        print_row(library, extra_count, missing_count, len(reversed_edges), distance, _format_bic(edges, frame))


def _sample_mixture(column_count: int, component_count: int, mean_sd: float, covariance_type: str) -> np.ndarray:
    rng = np.random.default_rng(0)
    components = rng.integers(component_count, size=_MIXTURE_ROW_COUNT)
    perturbations = rng.normal(0, 0.3, (component_count, column_count, column_count))
    if covariance_type == "diag":
        perturbations *= np.eye(column_count)
    covariance_roots = np.eye(column_count) + perturbations
    X = rng.normal(0, mean_sd, (component_count, column_count))[components]
    return X + np.einsum("ri,rij->rj", rng.normal(size=X.shape), covariance_roots[components])


def report_mixtures() -> None:
    import pandas as pd
    from sklearn.mixture import GaussianMixture

    print_header("columns", "components", "Sepset", "scikit-learn's defaults", "one start, `tol=1e-7`")
    for column_count, component_count, mean_sd, covariance_type in _MIXTURE_SETTINGS:
        X = _sample_mixture(column_count, component_count, mean_sd, covariance_type)
        edges = [("component", column) for column in range(column_count)]
        if covariance_type == "full":
            edges += combinations(range(column_count), 2)
        states = {"component": range(component_count)}
        seconds, model = _time_repeated_call(partial(ss.fit, edges, pd.DataFrame(X), states=states))
        row_cells = [f"{seconds:.2f}"]
        for options in ({}, {"tol": 1e-7, "max_iter": 20_000}):
            peer = GaussianMixture(component_count, covariance_type=covariance_type, random_state=0, **options)
            seconds, _ = _time_repeated_call(partial(peer.fit, X))
            row_cells.append(f"{seconds:.2f} ({model.fit_info.log_likelihood - peer.score(X) * len(X):,.1f})")
        print_row(f"{column_count}, {covariance_type}", f"{component_count}, sd of the means {mean_sd}", *row_cells)


BENCHMARKS = {
    "counting": ComparisonJob(
        "From a DataFrame to tables with a prior of 1, by network, row count and dtype",
        compare_counting,
        _CATEGORICAL_SIZES + _OTHER_DTYPE_SIZES,
    ),
    "counting_loaded": ComparisonJob(
        "From a DataFrame to tables, if pyAgrum is not charged for loading the frame",
        partial(compare_counting, is_preloaded=True),
        _CATEGORICAL_SIZES,
    ),
    "em_pass": ComparisonJob(
        "One iteration of EM over 5,000 rows with 20% missing, from the network's tables mixed with uniform ones",
        compare_em_iteration,
        networks=("alarm", "hepar2", "generated-small"),
    ),
    "tabu": ReportJob(
        "Tabu search with BIC on 20,000 rows; pyAgrum is not charged for loading them", report_tabu_search
    ),
    "sachs": ReportJob(
        "Graphs learned from the Sachs proteins, against the consensus of 20 edges", report_sachs_graphs
    ),
    "mixtures": ReportJob(
        "Seconds to fit Gaussian mixtures to 20,000 rows, and the log-likelihood by which scikit-learn falls short",
        report_mixtures,
    ),
}
