"""Small workloads that together call every kernel, so that all kernels are compiled and cached."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import sepset as ss
from sepset.data.cell_dictionary import compile_string_lookup
from sepset.data.label_encoding import factorize_strings
from sepset.registry import get_registry
from sepset.testing import scenarios
from sepset_kernels.approximate.coloring import color_greedily, group_indices
from sepset_kernels.learning.group_moments import merge_votes
from sepset_kernels.learning.resolution import merge_grids

_SHORT_RUN_OPTIONS: dict[str, Any] = {"seed": 0, "iterations": 3, "samples": 64, "tolerance": 0.5}
_SAMPLE_ROW_COUNT = 60
_LONG_FRAME_ROW_COUNT = 1 << 16


def _run_all_queries(model: ss.Model, evidence: Any, backend: str, **options: Any) -> None:
    """Run every type of query that `backend` supports."""
    supported_options = getattr(get_registry().backends.get(backend), "options", ("seed",))
    short_run_options = {name: _SHORT_RUN_OPTIONS[name] for name in supported_options if name in _SHORT_RUN_OPTIONS}
    inference = ss.infer(model, backend, **short_run_options, **options)
    for query in scenarios.generate_queries(model, evidence):
        with suppress(ss.Unsupported, ss.NotConverged, ss.ImpossibleEvidence, ss.TooCostly):
            inference.run(query)


def _build_potts_grid(side_length: int, label_count: int) -> ss.PairwiseMRF:
    unary_energy = np.random.default_rng(0).normal(size=(side_length, side_length, label_count))
    return ss.PairwiseMRF.grid(unary_energy, 1 - np.eye(label_count))


def _build_hmm(emission: ss.CPT, self_transition: float = 0.8, step_count: int = 40) -> ss.BayesianNetwork:
    initial_distribution = ss.CPT("S", [0, 1], [0.5, 0.5])
    transition = ss.CPT("S", [0, 1], [[self_transition, 1 - self_transition], [0.4, 0.6]], parents=["S[t-1]"])
    return ss.BayesianNetwork([ss.Plate("t", step_count, [transition, emission], first=[initial_distribution])])


def _sample_frame(model: ss.Model, missing_fraction: float = 0.0) -> Any:
    frame = ss.infer(model).sample(_SAMPLE_ROW_COUNT, seed=0)
    return frame.mask(np.random.default_rng(0).random(frame.shape) < missing_fraction)


def _sample_mixed_frame() -> Any:
    """Return a sample of the Asia network, with an additional continuous column."""
    return _sample_frame(ss.examples.asia()).assign(age=np.arange(_SAMPLE_ROW_COUNT) / 7)


def _compile_exact_inference() -> None:
    asia = ss.examples.asia()
    problems = [(asia, {"xray": "yes"}), (_build_potts_grid(4, 3), {0: 1}), *scenarios.generate_extreme_scenarios()]
    for model, evidence in problems:
        for backend in ("junction-tree", "elimination"):
            _run_all_queries(model, evidence, backend)
    asia.independent("asia", "smoke")
    asia.energy(_sample_frame(asia))


def _compile_large_exact_jobs() -> None:
    import pandas as pd

    grid = _build_potts_grid(18, 2)  # its order is annealed, and threads share its passes
    ss.infer(grid).log_partition()
    ss.infer(grid).mpe()
    frustrated_clique = ss.PairwiseMRF(np.zeros((22, 2)), np.argwhere(np.tri(22, k=-1)), np.eye(2), 1000.0)
    ss.infer(frustrated_clique).log_partition()  # in log space

    model = ss.BayesianNetwork([ss.CPT(name, [1, 0], [0.5, 0.5]) for name in "AB"])
    values = np.arange(_LONG_FRAME_ROW_COUNT) % 2
    ss.infer(model).log_likelihood(pd.DataFrame({"A": values, "B": pd.Categorical(values)}))
    # A frame reaches this kernel only if pyarrow is installed.
    compile_string_lookup()


def _compile_approximate_inference() -> None:
    problems: list[tuple[ss.Model, Any]] = [
        (ss.examples.asia(), {"xray": "yes"}),
        (_build_potts_grid(3, 2), {}),
        (_build_potts_grid(3, 3), {0: 1}),
    ]
    for model, evidence in problems:
        for backend in ("ancestral", "gibbs", "loopy-bp", "mean-field", "mini-bucket", "trws"):
            _run_all_queries(model, evidence, backend)
        _run_all_queries(model, evidence, "gibbs", blocks=True, tempering=True)
    high_treewidth_grid = ss.PairwiseMRF.grid(np.zeros((8, 8, 3)), np.random.default_rng(0).normal(size=(112, 3, 3)))
    for backend in ("mini-bucket", "gibbs"):
        _run_all_queries(high_treewidth_grid, {}, backend, memory_limit=2e5)
    for backend in ("loopy-bp", "mean-field"):  # a large pairwise model has other kernels
        _run_all_queries(_build_potts_grid(65, 2), {}, backend)
    ss.infer(_build_potts_grid(3, 3), "portfolio", seed=0).top(2)
    ss.infer(_build_potts_grid(16, 3), "gibbs", seed=0, blocks=True, iterations=3).marginals()
    ss.infer(_build_potts_grid(256, 2), "gibbs", seed=0, iterations=1).marginals()  # large enough for tiles
    ss.infer(_build_potts_grid(64, 3), "gibbs", seed=0, blocks=True, iterations=1).marginals()
    # Single-site updates do not mix on this model, so the sampler escalates to cluster moves.
    strongly_coupled_pair = ss.PairwiseMRF(np.zeros((2, 2)), [[0, 1]], 1 - np.eye(2), 11.0)
    ss.infer(strongly_coupled_pair, "gibbs", seed=0).marginals()
    high_cardinality_model = ss.BayesianNetwork([ss.CPT("Many", range(200), np.full(200, 1 / 200))])
    ss.infer(high_cardinality_model).sample(1)


def _compile_coloring() -> None:
    """Compile the kernels that run on the CPU for the GPU backends."""
    neighbors = np.array([1, 0], np.int32)
    group_starts = np.zeros(3, np.int64)
    group_indices(neighbors, group_starts, np.empty(2, np.int32))
    color_greedily(group_starts, neighbors, np.full(3, -1, np.int32), np.empty(2, np.int32))


def _compile_gaussians_and_chains() -> None:
    for model, evidence in scenarios.generate_hybrid_scenarios():
        ss.infer(model).marginals(evidence)
        ss.infer(model).log_likelihood(_sample_frame(model, 0.2))
    for self_transition in (0.8, 1e-300):  # The second value requires the log-space passes.
        emission = ss.CPT("O", [0, 1], [[1, 1e-300], [0.2, 0.8]], parents=["S"])
        inference = ss.infer(_build_hmm(emission, self_transition), "forward-backward")
        evidence = {"O": np.arange(40) % 2}
        inference.marginals(evidence)
        inference.mpe(evidence)
        inference.sample(2, evidence)


def _compile_learning() -> None:
    asia = ss.examples.asia()
    grid = _build_potts_grid(3, 2)
    hybrid_network = scenarios.build_random_hybrid_network(0)
    for model in (asia, grid, hybrid_network):
        for missing_fraction in (0.0, 0.2):
            ss.fit(model, _sample_frame(model, missing_fraction), iterations=2, restarts=0)
    ss.fit(grid, _sample_frame(grid, 0.2), method="pseudo-likelihood", iterations=2, restarts=0)
    hmm = _build_hmm(ss.CPT("O", [0, 1], [[0.9, 0.1], [0.2, 0.8]], parents=["S"]), step_count=400)
    ss.fit(hmm, ss.infer(hmm).sample(1, seed=0).filter(like="O"), iterations=2, restarts=0)
    ss.fit([("Kind", "age")], _sample_mixed_frame(), states={"Kind": [0, 1]}, iterations=2)
    ss.learn_structure(_sample_frame(hybrid_network, 0.2))
    merge_grids(np.empty((0, 5)), np.empty((0, 5)))  # only a long frame has several blocks of rows
    merge_votes(np.zeros((1, 2)), np.ones((1, 2)))
    # A frame reaches this kernel only if pyarrow is installed.
    factorize_strings(b"any text", np.array([0, 3, 8]), np.zeros(0, np.bool_))


def _compile_classifiers() -> None:
    from sepset.classify import Logistic, NaiveBayes, TreeAugmented

    frame = _sample_mixed_frame()
    X = frame.drop(columns="smoke")
    y = frame["smoke"]
    for classifier_type in (NaiveBayes, TreeAugmented, Logistic):
        classifier_type().fit(X, y).predict_proba(X)
    NaiveBayes().fit(np.eye(2), [0, 1])
    Logistic(l1=0.1).fit(X, y)


def _compile_taggers() -> None:
    from sepset.crf import SequenceCRF

    X = [["Ada", "met", "Bo", "and", "Ada"]] * 6
    y = [["B-X", "O", "B-X", "O", "B-X"]] * 6
    for skip_edges in (False, True):
        tagger = SequenceCRF(0.1, max_iter=3, skip_edges=skip_edges).fit(X, y)
        tagger.predict(X)
        tagger.predict_proba(X)
        tagger.log_probability(X, y)
        tagger.top(X[0], 2)
    dict_X = [[{"a": 1.0}, {"a": 1.0}], [{"b": 1.0}, {"c": 1.0}]]
    dict_y = [["O", "O"], ["B-X", "I-X"]]
    dict_tagger = SequenceCRF(max_iter=3, warm_start=True).fit(dict_X, dict_y)
    dict_X[0] = [{"a": 1e6}, {"c": 1e6}]  # these values favor a forbidden transition, which needs log space
    dict_tagger.fit(dict_X, dict_y).predict(dict_X)


def _compile_vision() -> None:
    from sepset.crf import PixelCRF
    from sepset.vision import denoise, unmix

    grid = _build_potts_grid(64, 3)
    ss.infer(grid, approximate=True).mpe()
    ss.infer(_build_potts_grid(3, 2).to_markov(), "graph-cut").mpe()
    image = grid.unary_energy[:64].reshape(8, 8, 3)
    denoise(image)
    denoise(image, smoothness=100)
    PixelCRF(max_iter=2).fit([image], [image.argmax(axis=-1)]).predict([image])
    with suppress(ss.NotConverged):
        unmix(np.abs(image[:2, :2]), np.eye(3)[:2] + 0.1, seed=0)


def _compile_csv_reader() -> None:
    from sepset.io.csv.tokenizer import encode_columns

    content = "".join(f"{index},item{index}\n" for index in range(100)).encode()
    encode_columns(content, 0, ",", [{""}, {""}], ".")


WORKLOADS = {
    "exact inference": _compile_exact_inference,
    "large exact jobs": _compile_large_exact_jobs,
    "approximate inference": _compile_approximate_inference,
    "graph coloring": _compile_coloring,
    "gaussians and chains": _compile_gaussians_and_chains,
    "learning": _compile_learning,
    "classifiers": _compile_classifiers,
    "taggers": _compile_taggers,
    "images": _compile_vision,
    "CSV files": _compile_csv_reader,
}
"""Each workload, keyed by the name that `sepset warm` prints."""


def run_workload(workload: Callable[[], None]) -> None:
    """Run a workload and ignore its warnings, because its iterative methods are too short to converge."""
    with warnings.catch_warnings(action="ignore"):
        workload()
