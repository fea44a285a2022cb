"""The standard inputs of the benchmarks of backends, learners, scores and searches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from sepset import queries
from sepset.benchmarking import generators
from sepset.models.base import Model
from sepset.models.pairwise import PairwiseMRF

type _ModelAndQuery = tuple[Model, queries.Query[Any]]


@dataclass(frozen=True)
class Workload:
    """The input of a benchmark, which is built on first use and is not timed.

    Parameters
    ----------
    build : callable
        A function without arguments. For a backend, it returns a model and a query. For a learner, it returns the first
        two arguments of `fit`. For a score or a search, it returns a frame.
    options : mapping, optional
        Keyword arguments for `infer`, `fit` or `learn_structure`. They override those of the benchmark class.
    """

    build: Callable[[], Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def inputs(self) -> Any:
        """The result of `build`."""
        return self.build()


def _build_network_marginals() -> _ModelAndQuery:
    return generators.generate_network(200, 8), queries.Marginals({"v197": "s0", "v198": "s1", "v199": "s0"})


def _build_network_frame() -> _ModelAndQuery:
    model = generators.generate_network(30, 4)
    return model, queries.PredictProba(generators.sample_cases(model, 20, 0.3), "v0")


def _build_hmm_marginals() -> _ModelAndQuery:
    model = generators.generate_hmm(*generators.generate_hmm_tables(8), 1000)
    return model, queries.Marginals({"Symbol": np.arange(1000) % 16})


def _build_gaussian_marginals() -> _ModelAndQuery:
    return generators.generate_sparse_gaussian(500, 20), queries.Marginals(dict.fromkeys(range(9, 500, 10), 1.0))


def _build_grid_query(side_length: int, label_count: int, query_type: Callable[[], Any]) -> _ModelAndQuery:
    return generators.generate_pairwise_grid(side_length, label_count), query_type()


def _build_ising_marginals() -> _ModelAndQuery:
    return generators.generate_ising_grid(64, 0.35, 0.1), queries.Marginals()


def _build_potts_mpe() -> _ModelAndQuery:
    unary_energy = np.random.default_rng(0).normal(size=(64, 64, 4))
    return PairwiseMRF.grid(unary_energy, 1 - np.eye(4)), queries.MPE()


QUERY_WORKLOADS = {
    "tiny-grid-marginals": Workload(partial(_build_grid_query, 3, 2, queries.Marginals)),
    "tiny-grid-mpe": Workload(partial(_build_grid_query, 3, 2, queries.MPE)),
    "network-marginals": Workload(_build_network_marginals),
    "network-frame": Workload(_build_network_frame),
    "hmm-marginals": Workload(_build_hmm_marginals),
    "gaussian-marginals": Workload(_build_gaussian_marginals),
    "grid-log-partition": Workload(partial(_build_grid_query, 8, 3, queries.LogPartition)),
    "ising-marginals": Workload(_build_ising_marginals),
    "potts-mpe": Workload(_build_potts_mpe),
}


def _build_training_input(generate_model: Callable[[], Model], row_count: int, missing_fraction: float) -> Any:
    model = generate_model()
    return model, generators.sample_cases(model, row_count, missing_fraction)


_generate_discrete_network = partial(generators.generate_network, 30, 4)
_generate_gaussian_network = partial(generators.generate_sparse_gaussian, 30, 10)

FIT_WORKLOADS = {
    "network": Workload(partial(_build_training_input, _generate_discrete_network, 10_000, 0)),
    "network-missing": Workload(partial(_build_training_input, _generate_discrete_network, 2000, 0.2)),
    "gaussian": Workload(partial(_build_training_input, _generate_gaussian_network, 10_000, 0)),
    "gaussian-missing": Workload(partial(_build_training_input, _generate_gaussian_network, 2000, 0.2)),
    "markov-grid": Workload(partial(_build_training_input, partial(generators.generate_markov_grid, 6), 2000, 0)),
}


def _build_count_frame() -> Any:
    """Return 12 Poisson columns, in which the log rate is linear in `log1p` of up to two earlier columns."""
    import pandas as pd

    rng = np.random.default_rng(0)
    counts = np.zeros((12, 1000), np.int64)
    for child in range(len(counts)):
        parents = rng.choice(child, min(child, 2), replace=False)
        counts[child] = rng.poisson(np.exp(0.5 + 0.4 * np.log1p(counts[parents]).sum(axis=0)))
    return pd.DataFrame(counts.T).add_prefix("v")


STRUCTURE_WORKLOADS = {
    "discrete": Workload(lambda: generators.sample_cases(_generate_discrete_network(), 5000, 0)),
    "gaussian": Workload(lambda: generators.sample_cases(_generate_gaussian_network(), 2000, 0)),
    "counts": Workload(_build_count_frame),
}
