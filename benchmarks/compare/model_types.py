"""Comparisons of factors, graphs, Gaussian networks and hidden Markov models with peer libraries."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare import peers
from benchmarks.compare.harness import Comparison, ComparisonJob, Implementation, ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row

_ROW_COUNT = 10_000
_STEP_COUNT = 100_000
_GRAPH_NETWORKS = ("alarm", "munin", "generated-medium")
_GAUSSIAN_NETWORKS = ("ecoli70", "magic-niab", "magic-irri", "arth150")


def compare_d_separation(name: str) -> Comparison:
    model = workloads.load_network(name)
    rng = np.random.default_rng(0)
    # The first two variables of a query are tested given the others.
    query_size = 2 + len(model.variables) // 10
    queries = [rng.choice(model.variables, query_size, replace=False).tolist() for _ in range(50)]

    def build_pgmpy() -> Implementation:
        from pgmpy.base import DAG

        graph = DAG(model.graph.edges)
        graph.add_nodes_from(model.variables)
        return Implementation(lambda query: not graph.is_dconnected(query[0], query[1], query[2:]), float)

    def build_networkx() -> Implementation:
        import networkx as nx

        graph = model.graph
        return Implementation(lambda query: nx.is_d_separator(graph, query[0], query[1], set(query[2:])), float)

    implementation = Implementation(lambda query: model.independent(query[0], query[1], query[2:]), float)
    return Comparison(queries, lambda: implementation, {"pgmpy": [build_pgmpy], "networkx": [build_networkx]})


def compare_markov_equivalence(name: str) -> Comparison:
    model = workloads.load_network(name)
    equivalent_graph = model.graph.copy()
    for parent, child in model.graph.edges:
        is_covered = set(equivalent_graph.pred[child]) == {parent, *equivalent_graph.pred[parent]}
        if is_covered:
            equivalent_graph.remove_edge(parent, child)
            equivalent_graph.add_edge(child, parent)

    def build_pgmpy() -> Implementation:
        from pgmpy.base import DAG

        original_dag = DAG(model.graph.edges)
        equivalent_dag = DAG(equivalent_graph.edges)
        return Implementation(lambda _: original_dag.is_iequivalent(equivalent_dag), float)

    implementation = Implementation(model.markov_equivalent, float, lambda _: ss.Structure(equivalent_graph))
    return Comparison([None], lambda: implementation, {"pgmpy": [build_pgmpy]})


def compare_factor_algebra(axis_count: str) -> Comparison:
    rng = np.random.default_rng(0)
    names = [f"x{axis}" for axis in range(int(axis_count))]
    tables = [(scope, rng.random((3,) * len(scope))) for scope in (names, [*names[::-2], "y"])]

    def sort_values(factor: Any) -> Any:
        return np.sort(factor.values, None)

    def build_sepset() -> Implementation:
        left_factor, right_factor = (ss.Factor(scope, values) for scope, values in tables)
        return Implementation(lambda summed_names: (left_factor * right_factor).sum_out(summed_names), sort_values)

    def build_pyagrum() -> Implementation:
        gum = peers.import_pyagrum()
        variables = {name: gum.RangeVariable(name, "", 0, 2) for name in [*names, "y"]}
        tensors = [gum.Tensor(), gum.Tensor()]
        for tensor, (scope, values) in zip(tensors, tables, strict=True):
            for name in reversed(scope):
                tensor.add(variables[name])
            tensor[:] = values
        # The tensors do not keep their variables alive, so a default argument does.
        return Implementation(
            lambda summed_names, _=variables: (tensors[0] * tensors[1]).sumOut(summed_names),
            lambda tensor: np.sort(tensor[:], None),
        )

    def build_pgmpy() -> Implementation:
        from pgmpy.factors.discrete import DiscreteFactor

        left_factor, right_factor = (DiscreteFactor(scope, values.shape, values) for scope, values in tables)
        return Implementation(
            lambda summed_names: (left_factor * right_factor).marginalize(summed_names, inplace=False), sort_values
        )

    return Comparison([names[::2]], build_sepset, {"pyAgrum": [build_pyagrum], "pgmpy": [build_pgmpy]})


def _to_pgmpy_network(model: ss.BayesianNetwork) -> Any:
    from pgmpy.factors.continuous import LinearGaussianCPD
    from pgmpy.models import LinearGaussianBayesianNetwork

    network = LinearGaussianBayesianNetwork(model.graph.edges)
    network.add_nodes_from(model.variables)
    for gaussian in model.declarations:
        coefficients = [gaussian.intercept, *gaussian.weights]
        network.add_cpds(LinearGaussianCPD(gaussian.variable, coefficients, gaussian.sd, list(gaussian.parents)))
    return network


def compare_gaussian_marginals(name: str, is_prepared: bool = True) -> Comparison:
    import pandas as pd

    model = workloads.load_continuous_network(name)
    rng = np.random.default_rng(0)
    evidence_sets = []
    for row in ss.infer(model).sample(10, seed=0).to_dict("records"):
        observed_names = rng.choice(model.variables, len(row) // 5, replace=False).tolist()
        evidence_sets.append({variable: row[variable] for variable in observed_names})

    def extract_unobserved_moments(marginals: Any) -> Any:
        return marginals.moments[:, marginals.moments[1] > 0]

    def compute_first_marginals(arguments: tuple[ss.Model, dict[Any, Any]]) -> Any:
        model_copy, evidence = arguments
        return ss.infer(model_copy).marginals(evidence)

    def build_sepset() -> Implementation:
        if is_prepared:
            return Implementation(ss.infer(model).marginals, extract_unobserved_moments)
        return Implementation(
            compute_first_marginals,
            extract_unobserved_moments,
            lambda evidence: (workloads.copy_network(model), evidence),
        )

    def extract_pgmpy_moments(posterior: Any) -> Any:
        variables, means, covariance = posterior
        order = np.argsort([model.variables.index(variable) for variable in variables])
        return means[0, order], np.sqrt(np.diag(covariance))[order]

    def build_pgmpy() -> Implementation:
        network = _to_pgmpy_network(model)
        return Implementation(network.predict_probability, extract_pgmpy_moments, lambda row: pd.DataFrame([row]))

    return Comparison(evidence_sets, build_sepset, {"pgmpy": [build_pgmpy]}, tolerance=1e-4)


def _compare_gaussian_calls(
    model: ss.BayesianNetwork,
    call_sepset: Callable[[ss.Inference], Any],
    call_pgmpy: Callable[[Any], Any],
    extract_numbers: Callable[[Any], Any],
    tolerance: float = 1e-3,
) -> Comparison:
    def build_sepset() -> Implementation:
        inference = ss.infer(model)
        return Implementation(lambda _: call_sepset(inference), extract_numbers)

    def build_pgmpy() -> Implementation:
        network = _to_pgmpy_network(model)
        return Implementation(lambda _: call_pgmpy(network), extract_numbers)

    return Comparison([None], build_sepset, {"pgmpy": [build_pgmpy]}, tolerance)


def compare_gaussian_predictions(name: str) -> Comparison:
    model = workloads.load_continuous_network(name)
    target = model.variables[0]
    frame = ss.infer(model).sample(_ROW_COUNT, seed=0).drop(columns=target)
    return _compare_gaussian_calls(
        model, lambda inference: inference.predict(frame, target), lambda network: network.predict(frame), np.ravel
    )


def compare_gaussian_likelihoods(name: str) -> Comparison:
    model = workloads.load_continuous_network(name)
    frame = ss.infer(model).sample(_ROW_COUNT, seed=0)
    return _compare_gaussian_calls(
        model,
        lambda inference: inference.log_likelihood(frame),
        lambda network: network.log_likelihood(frame),
        lambda log_likelihoods: np.sum(log_likelihoods) / _ROW_COUNT,
    )


def compare_gaussian_sampling(name: str) -> Comparison:
    model = workloads.load_continuous_network(name)
    variable = model.variables[0]
    reference_sd = ss.infer(model).sample(_ROW_COUNT, seed=0)[variable].std()
    return _compare_gaussian_calls(
        model,
        lambda inference: inference.sample(_ROW_COUNT),
        lambda network: network.simulate(_ROW_COUNT),
        lambda draws: draws[variable].std() / reference_sd,
        tolerance=0.05,
    )


def compare_hmm_smoothing(state_count: str) -> Comparison:
    tables = workloads.generate_hmm_tables(int(state_count))
    symbols = np.random.default_rng(0).integers(16, size=_STEP_COUNT)

    def compute_hmmlearn_marginals(_: Any) -> Any:
        from hmmlearn.hmm import CategoricalHMM

        model = CategoricalHMM(int(state_count), n_features=16, implementation="scaling")
        model.startprob_, model.transmat_, model.emissionprob_ = tables
        return model.predict_proba(symbols[:, None])

    def compute_sepset_marginals(_: Any) -> Any:
        model = workloads.generate_hmm(*tables, _STEP_COUNT)
        return ss.infer(model).marginals({"Symbol": symbols})["State"].values

    peer_factories = {"hmmlearn": [partial(Implementation, compute_hmmlearn_marginals, np.asarray)]}
    return Comparison([None], partial(Implementation, compute_sepset_marginals, np.asarray), peer_factories)


def _build_hybrid_plate(size: int) -> ss.BayesianNetwork:
    conditionals = [
        ss.CPT("Component", range(3), [0.2, 0.3, 0.5]),
        ss.Gaussian("Level", ["Component"], intercept=[0, 1, 2]),
        ss.Gaussian("Reading", ["Level"], weights=[1]),
    ]
    return ss.BayesianNetwork([ss.Plate("i", size, conditionals)])


def _report_compact_model(title: str, model: ss.BayesianNetwork, evidence: Any = None, variables: Any = None) -> None:
    tracemalloc.start()
    ss.infer(model).marginals(evidence, variables)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    build_seconds, model_copy = measure_call(partial(ss.BayesianNetwork, model.declarations))
    query_seconds, _ = measure_call(lambda: ss.infer(model_copy).marginals(evidence, variables))
    print_row(title, f"{build_seconds:.2f}", f"{query_seconds:.2f}", f"{peak_bytes / 1e6:.0f}")


def report_compact_models() -> None:
    print_header("model", "build (s)", "marginals (s)", "MB")
    sparse_evidence = dict.fromkeys(range(9, 10_000, 10), 1.0)
    banded_model = workloads.generate_sparse_gaussian(10_000, 20)
    _report_compact_model(
        "10,000 Gaussians, 3 parents among the last 20, a tenth observed", banded_model, sparse_evidence
    )
    unbanded_model = workloads.generate_sparse_gaussian(10_000, 10_000)
    _report_compact_model("the same with parents anywhere, nothing observed", unbanded_model)
    _report_compact_model("the same, a tenth observed", unbanded_model, sparse_evidence)
    _report_compact_model("mehra, nothing observed", workloads.load_continuous_network("mehra-complete"))
    diagnosis_model, findings = workloads.generate_diagnosis_network()
    causes = diagnosis_model.variables[:500]
    _report_compact_model("noisy-OR diagnosis: 500 causes, 4,000 findings", diagnosis_model, findings, causes)
    _report_compact_model("the same, for all 4,500 variables", diagnosis_model, findings)
    readings = {"Reading": np.random.default_rng(0).normal(size=10_000)}
    title = "a plate of 10,000 discrete variables, each with a hidden and an observed Gaussian"
    _report_compact_model(title, _build_hybrid_plate(10_000), readings)


BENCHMARKS = {
    "factor_algebra": ComparisonJob(
        "The product of two factors, summed over half of its variables, by the larger one's axes of length 3",
        compare_factor_algebra,
        sizes=("2", "6", "12"),
    ),
    "d_separation": ComparisonJob(
        "Whether two random variables are d-separated, given a tenth of the others",
        compare_d_separation,
        networks=_GRAPH_NETWORKS,
    ),
    "markov_equivalence": ComparisonJob(
        "Whether a network is Markov equivalent to its graph with the covered edges reversed",
        compare_markov_equivalence,
        networks=_GRAPH_NETWORKS,
    ),
    "gaussian_marginals": ComparisonJob(
        "All means and sds of a Gaussian network, given a random fifth of its variables",
        compare_gaussian_marginals,
        _GAUSSIAN_NETWORKS,
    ),
    "gaussian_first": ComparisonJob(
        "All means and sds of a Gaussian network, as the model's first query",
        partial(compare_gaussian_marginals, is_prepared=False),
        _GAUSSIAN_NETWORKS,
    ),
    "gaussian_rows": ComparisonJob(
        "One variable's mean in 10,000 rows of the others", compare_gaussian_predictions, _GAUSSIAN_NETWORKS
    ),
    "gaussian_scores": ComparisonJob(
        "The log density of 10,000 complete rows", compare_gaussian_likelihoods, _GAUSSIAN_NETWORKS
    ),
    "gaussian_draws": ComparisonJob("10,000 draws into a DataFrame", compare_gaussian_sampling, _GAUSSIAN_NETWORKS),
    "hidden_markov": ComparisonJob(
        "From the tables of a hidden Markov model with 16 symbols to all marginals of 100,000 steps, by its states",
        compare_hmm_smoothing,
        sizes=("4", "32"),
    ),
    "compact_models": ReportJob(
        "Models that no peer takes: seconds to build and to answer, and the peak memory allocated for the answer",
        report_compact_models,
    ),
}
