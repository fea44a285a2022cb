"""Loopy belief propagation, mean field and TRW-S. Each call starts from the arrays of a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.scaling import ScalingJob, ThreadedCall

_NEVER_CONVERGING_TOLERANCE = 1e-300
_DAMPED_BP_OPTIONS = {"damping": 0.5, "tolerance": _NEVER_CONVERGING_TOLERANCE}

type _ModelFactory = Callable[[], ss.Model]


def _prepare_full_table_grid(label_count: int) -> _ModelFactory:
    model = workloads.generate_pairwise_grid(512, label_count)
    return partial(ss.PairwiseMRF.grid, model.unary_energy.reshape(*model.shape, label_count), model.pair_energy)


def _prepare_random_graph(variable_count: int, label_count: int) -> _ModelFactory:
    """Return a factory of a model whose variables have four neighbors on average, chosen uniformly."""
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort(rng.integers(variable_count, size=(2 * variable_count, 2))), axis=0)
    edges = rng.permutation(edges[edges[:, 0] != edges[:, 1]])
    unary_energy = rng.normal(size=(variable_count, label_count))
    return partial(ss.PairwiseMRF, unary_energy, edges, rng.normal(size=(len(edges), label_count, label_count)))


def _prepare_smooth_labeling() -> _ModelFactory:
    """Return a factory of a grid with the size, the labels and the truncated linear penalty of a stereo problem."""
    labels = np.arange(48)
    pair_energy = np.minimum(np.abs(labels - labels[:, None]), 3.0)
    return partial(ss.PairwiseMRF.grid, np.random.default_rng(0).uniform(0, 12, (375, 450, labels.size)), pair_energy)


def _build_call(create_model: _ModelFactory, backend: str, query: str, **options: Any) -> ThreadedCall:
    def run_query(thread_count: int) -> Any:
        inference = ss.infer(create_model(), backend, threads=thread_count, **options)
        return inference.mpe().to_array() if query == "mpe" else inference.marginals().flat

    return run_query


def build_grid_bp(label_count: int) -> ThreadedCall:
    create_model = _prepare_full_table_grid(label_count)
    return _build_call(create_model, "loopy-bp", "marginals", iterations=200, **_DAMPED_BP_OPTIONS)


def build_random_graph_bp() -> ThreadedCall:
    create_model = _prepare_random_graph(200_000, 2)
    return _build_call(create_model, "loopy-bp", "marginals", iterations=200, **_DAMPED_BP_OPTIONS)


def build_network_bp(name: str) -> ThreadedCall:
    model = workloads.load_network(name)
    return _build_call(lambda: model, "loopy-bp", "marginals", iterations=1000, **_DAMPED_BP_OPTIONS)


def build_grid_max_product() -> ThreadedCall:
    return _build_call(_prepare_full_table_grid(2), "loopy-bp", "mpe", iterations=100, **_DAMPED_BP_OPTIONS)


def build_grid_mean_field() -> ThreadedCall:
    create_model = _prepare_full_table_grid(2)
    return _build_call(create_model, "mean-field", "marginals", iterations=30, tolerance=_NEVER_CONVERGING_TOLERANCE)


def build_grid_trws() -> ThreadedCall:
    return _build_call(_prepare_full_table_grid(2), "trws", "mpe", iterations=20)


def build_random_graph_trws() -> ThreadedCall:
    return _build_call(_prepare_random_graph(50_000, 6), "trws", "mpe", iterations=20)


def build_banded_trws() -> ThreadedCall:
    return _build_call(_prepare_smooth_labeling(), "trws", "mpe", iterations=15)


JOBS: dict[str, ScalingJob] = {
    "loopy-bp, 512² grid, 2 labels": partial(build_grid_bp, 2),
    "mean-field, 512² grid": build_grid_mean_field,
    "trws, random graph": build_random_graph_trws,
    "trws, banded": build_banded_trws,
}

ADDITIONAL_JOBS: dict[str, ScalingJob] = {
    "loopy-bp, 512² grid, 8 labels": partial(build_grid_bp, 8),
    "loopy-bp, random graph": build_random_graph_bp,
    "loopy-bp, munin4": partial(build_network_bp, "munin4"),
    "max-product, 512² grid": build_grid_max_product,
    "trws, 512² grid": build_grid_trws,
}
"""Jobs that only the comparison `message_passing_scaling` runs."""
