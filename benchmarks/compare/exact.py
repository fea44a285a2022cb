"""Comparisons of exact inference with pyAgrum and compiled-knowledge, through the public API of every library."""

import math
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare import peers
from benchmarks.compare.harness import Comparison, ComparisonJob, Implementation, ImplementationFactory

_EVIDENCE_SET_COUNT = 20
_THREAD_COUNTS = (2, 1)
_PYAGRUM_ENGINES = ("LazyPropagation", "ShaferShenoyInference")
_COMPILER_NAMES = ("FE_BEST_JOINTREE", "VE_MIN_FILL")  # the first is compiled-knowledge's default
_PEER_ROW_COUNT = 500


def _concatenate_tensors(tensors: list[Any]) -> Any:
    return np.concatenate([tensor.toarray() for tensor in tensors])


def _build_pyagrum_marginals(
    model: ss.BayesianNetwork, engine_name: str, thread_count: int, is_prepared: bool
) -> Implementation:
    network = peers.to_pyagrum_network(model)
    create_engine = partial(getattr(peers.import_pyagrum(thread_count), engine_name), network)
    prepared_engine = create_engine() if is_prepared else None

    def compute_marginals(evidence: dict[Any, int]) -> Any:
        engine = prepared_engine if is_prepared else create_engine()
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(name) for name in model.variables]

    return Implementation(compute_marginals, _concatenate_tensors, partial(peers.encode_evidence, model))


def _list_pyagrum_factories(model: ss.BayesianNetwork, is_prepared: bool) -> list[ImplementationFactory]:
    return [
        partial(_build_pyagrum_marginals, model, engine_name, thread_count, is_prepared)
        for engine_name in _PYAGRUM_ENGINES
        for thread_count in _THREAD_COUNTS
    ]


def _build_compiled_marginals(model: ss.BayesianNetwork, compiler_name: str) -> Implementation:
    program, variables = peers.compile_marginals_program(model, compiler_name)

    def list_indicators(evidence: dict[Any, Any]) -> list[Any]:
        return [variables[name][state] for name, state in peers.encode_evidence(model, evidence).items()]

    def normalize_marginals(total: float) -> Any:
        return np.concatenate(program.result_marginals) / (total or np.nan)

    # Its fastest public call leaves the marginals unnormalized. Normalization is not timed.
    return Implementation(lambda indicators: program.wmc(*indicators), normalize_marginals, list_indicators)


def compare_prepared_marginals(name: str) -> Comparison:
    model = workloads.load_network(name)
    peer_factories = {"pyAgrum": _list_pyagrum_factories(model, is_prepared=True)}
    if peers.HAS_COMPILED_KNOWLEDGE:
        peer_factories["compiled-knowledge"] = [
            partial(_build_compiled_marginals, model, compiler_name) for compiler_name in _COMPILER_NAMES
        ]
    evidence_sets = workloads.sample_leaf_evidence(model, _EVIDENCE_SET_COUNT)
    return Comparison(
        evidence_sets, lambda: Implementation(ss.infer(model).marginals, attrgetter("flat")), peer_factories
    )


def compare_first_marginals(name: str) -> Comparison:
    model = workloads.load_network(name)

    def compute_marginals(arguments: tuple[ss.Model, dict[Any, Any]]) -> Any:
        model_copy, evidence = arguments
        return ss.infer(model_copy).marginals(evidence)

    implementation = Implementation(
        compute_marginals, attrgetter("flat"), lambda evidence: (workloads.copy_network(model), evidence)
    )
    evidence_sets = workloads.sample_leaf_evidence(model, _EVIDENCE_SET_COUNT)
    peer_factories = {"pyAgrum": _list_pyagrum_factories(model, is_prepared=False)}
    return Comparison(evidence_sets, lambda: implementation, peer_factories)


def compare_one_marginal(name: str) -> Comparison:
    model = workloads.load_network(name)
    evidence_sets = workloads.sample_leaf_evidence(model, _EVIDENCE_SET_COUNT)

    def build_pyagrum(thread_count: int) -> Implementation:
        network = peers.to_pyagrum_network(model)
        gum = peers.import_pyagrum(thread_count)

        def compute_posterior(query: tuple[dict[Any, int], str]) -> Any:
            evidence, target = query
            engine = gum.VariableElimination(network)
            engine.setEvidence(evidence)
            engine.addTarget(target)
            return engine.posterior(target).toarray()

        return Implementation(
            compute_posterior, np.asarray, lambda query: (peers.encode_evidence(model, query[0]), query[1])
        )

    def compute_marginal(arguments: tuple[ss.Model, dict[Any, Any], str]) -> Any:
        model_copy, evidence, target = arguments
        return ss.infer(model_copy).marginals(evidence, [target])[target].values

    implementation = Implementation(compute_marginal, np.asarray, lambda query: (workloads.copy_network(model), *query))
    queries = list(zip(evidence_sets, workloads.choose_targets(model, evidence_sets), strict=True))
    peer_factories = {"pyAgrum": [partial(build_pyagrum, thread_count) for thread_count in _THREAD_COUNTS]}
    return Comparison(queries, lambda: implementation, peer_factories)


def compare_mpe(name: str) -> Comparison:
    model = workloads.load_network(name)

    def compute_log_score(codes: Any) -> float:
        return math.fsum(
            factor.log_values[tuple(codes[variable] for variable in factor.variables)] for factor in model.factors
        )

    def score_assignment(assignment: Any) -> float:
        return compute_log_score(peers.encode_evidence(model, dict(assignment)))

    def build_pyagrum(thread_count: int) -> Implementation:
        network = peers.to_pyagrum_network(model)
        engine = peers.import_pyagrum(thread_count).LazyPropagation(network)
        engine.setNumberOfThreads(thread_count)
        engine.network = network  # the engine does not keep it alive

        def find_mpe(evidence: dict[Any, int]) -> Any:
            engine.setEvidence(evidence)
            return engine.mpe()

        return Implementation(find_mpe, compute_log_score, partial(peers.encode_evidence, model))

    return Comparison(
        workloads.sample_leaf_evidence(model, _EVIDENCE_SET_COUNT),
        lambda: Implementation(ss.infer(model).mpe, score_assignment),
        {"pyAgrum": [partial(build_pyagrum, thread_count) for thread_count in _THREAD_COUNTS]},
    )


def compare_predict_proba(name: str) -> Comparison:
    model = workloads.load_network(name)
    frame = workloads.sample_cases(model, 100_000, missing_fraction=0.3)
    target = model.variables[len(model.variables) // 2]
    peer_frame = frame.drop(columns=target).head(_PEER_ROW_COUNT)
    peer_rows = [peers.encode_evidence(model, row.dropna().to_dict()) for _, row in peer_frame.iterrows()]

    def build_pyagrum(engine_name: str) -> Implementation:
        network = peers.to_pyagrum_network(model)
        engine = getattr(peers.import_pyagrum(), engine_name)(network)
        engine.network = network  # the engine does not keep it alive
        engine.addTarget(target)

        def compute_posteriors(_: Any) -> Any:
            posteriors = []
            for row in peer_rows:
                engine.setEvidence(row)
                posteriors.append(engine.posterior(target).toarray())
            return posteriors

        return Implementation(compute_posteriors, np.array, scale=len(frame) / _PEER_ROW_COUNT)

    implementation = Implementation(
        lambda _: ss.infer(model).predict_proba(frame, target), lambda posteriors: posteriors.head(_PEER_ROW_COUNT)
    )
    factories = [partial(build_pyagrum, engine_name) for engine_name in (*_PYAGRUM_ENGINES, "VariableElimination")]
    return Comparison([None], lambda: implementation, {"pyAgrum": factories})


BENCHMARKS = {
    "prepared_marginals": ComparisonJob("All marginals, new evidence on a prepared model", compare_prepared_marginals),
    "first_marginals": ComparisonJob("From a model in memory to its first marginals", compare_first_marginals),
    "one_marginal": ComparisonJob("One marginal, one-off", compare_one_marginal),
    "mpe": ComparisonJob("The most probable explanation, new evidence on a prepared model", compare_mpe),
    "predict_proba": ComparisonJob(
        "predict_proba on 100,000 rows with 30% of the cells missing; the peer's loop is timed on 500 and scaled",
        compare_predict_proba,
        networks=("alarm", "hepar2", "generated-small"),
    ),
}
