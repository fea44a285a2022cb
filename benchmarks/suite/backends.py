"""Benchmarks of each built-in backend, on a fixed workload that is typical for it."""

from functools import cache

import numpy as np

import sepset as ss
from benchmarks import images, workloads
from benchmarks.suite import NETWORKS, ShortBenchmark


def _build_network_job():
    model = workloads.load_network(NETWORKS[-1])
    return model, ss.queries.Marginals(workloads.sample_three_leaves(model))


def _build_hmm_job():
    model = workloads.generate_hmm(*workloads.generate_hmm_tables(32), 20_000)
    return model, ss.queries.Marginals({"Symbol": np.arange(20_000) % 16})


def _build_gaussian_job():
    return workloads.generate_sparse_gaussian(2000, 20), ss.queries.Marginals(dict.fromkeys(range(9, 2000, 10), 1.0))


def _build_outlier_job():
    reading = ss.Gaussian("Reading", ["Faulty", "Mean"], weights=[1], sd=[1, 10])
    plate = ss.Plate("i", 40, [ss.CPT("Faulty", [0, 1], [0.9, 0.1]), reading])
    readings = np.random.default_rng(0).standard_t(2, 40)
    model = ss.BayesianNetwork([ss.Gaussian("Mean", sd=10), plate])
    return model, ss.queries.Marginals({"Reading": readings}, ["Mean"])


def _build_denoising_job():
    unary_energy, weights = images.generate_binary_energy(256, "flips")
    return ss.PairwiseMRF.grid(unary_energy, 1 - np.eye(2), weights), ss.queries.MPE()


def _make_grid_job_factory(query_type, side_length=64, label_count=4):
    return lambda: (workloads.generate_pairwise_grid(side_length, label_count), query_type())


JOBS = {
    "ancestral": (_build_network_job, {"samples": 50_000, "seed": 0}),
    "elimination": (_build_network_job, {}),
    "enumeration": (_make_grid_job_factory(ss.queries.Marginals, 4, 2), {}),
    "forward-backward": (_build_hmm_job, {}),
    "gaussian": (_build_gaussian_job, {}),
    "gaussian-sampling": (_build_outlier_job, {"samples": 2000, "seed": 0}),
    "gibbs": (_make_grid_job_factory(ss.queries.Marginals), {"iterations": 50, "blocks": False, "seed": 0}),
    "graph-cut": (_build_denoising_job, {}),
    "junction-tree": (_build_network_job, {}),
    "loopy-bp": (_make_grid_job_factory(ss.queries.Marginals), {"iterations": 50, "damping": 0.5, "tolerance": 1e-300}),
    "mean-field": (_make_grid_job_factory(ss.queries.LogPartition), {"iterations": 10}),
    "mini-bucket": (_make_grid_job_factory(ss.queries.LogPartition), {"memory_limit": 2e7}),
    "portfolio": (_make_grid_job_factory(ss.queries.Marginals, 24, 2), {"tolerance": 0.02, "seed": 0}),
    "trws": (_make_grid_job_factory(ss.queries.MPE), {"iterations": 10}),
}
"""For each backend, the function that builds its model and query, and its options."""


class Backends(ShortBenchmark):
    """The time from a model to the result of its first query."""

    params = tuple(JOBS)
    param_names = ("backend",)

    def setup(self, backend: str) -> None:
        self.model, self.query = _get_job(backend)

    def time_answer(self, backend: str) -> None:
        ss.infer(self.model, backend, **JOBS[backend][1]).run(self.query)


class BackendVariants(ShortBenchmark):
    """The code paths of the backends that `JOBS` does not exercise."""

    def setup(self) -> None:
        self.grid = workloads.generate_pairwise_grid(64, 2)
        self.network = workloads.load_network(NETWORKS[-1])
        self.potts_model = ss.PairwiseMRF.grid(np.random.default_rng(0).normal(size=(96, 96, 8)), 1 - np.eye(8))

    def time_ancestral_rows(self) -> None:
        ss.infer(self.network).sample(50_000, seed=0)

    def time_gibbs_blocks(self) -> None:
        ss.infer(self.network, "gibbs", iterations=20, blocks=True, seed=0).marginals()

    def time_annealing(self) -> None:
        ss.infer(self.grid, "gibbs", iterations=50, seed=0).mpe()

    def time_binary_messages(self) -> None:
        ss.infer(self.grid, "loopy-bp", iterations=50, damping=0.5, tolerance=1e-300).marginals()

    def time_expansions(self) -> None:
        ss.infer(self.potts_model, "graph-cut").mpe()

    def time_banded_messages(self) -> None:
        ss.infer(self.potts_model, "trws", iterations=10).mpe()

    def peakmem_gibbs(self) -> None:
        ss.infer(workloads.generate_pairwise_grid(128, 8), "gibbs", iterations=10, blocks=False, seed=0).marginals()


@cache
def _get_job(backend: str):
    return JOBS[backend][0]()
