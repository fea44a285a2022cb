"""Gibbs sampling of large grids, from the model's arrays to its marginals."""

import warnings
from functools import partial
from typing import Any

import sepset as ss
from benchmarks import workloads
from benchmarks.scaling import ScalingJob, ThreadedCall


def build_gibbs_call(side_length: int, label_count: int, **options: Any) -> ThreadedCall:
    """Return a call that samples a spin glass if `label_count` is 2, and otherwise a grid with full tables."""
    if label_count == 2:
        model = workloads.generate_spin_glass(side_length)
    else:
        model = workloads.generate_pairwise_grid(side_length, label_count)
    unary_energy = model.unary_energy.reshape(*model.shape, label_count)
    weights = model.lattice.split_edge_values(model.weights)

    def estimate_marginals(thread_count: int) -> Any:
        grid = ss.PairwiseMRF.grid(unary_energy, model.pair_energy, weights)
        with warnings.catch_warnings(action="ignore"):  # the run is too short to converge
            return ss.infer(grid, "gibbs", seed=0, threads=thread_count, **options).marginals().flat

    return estimate_marginals


JOBS: dict[str, ScalingJob] = {
    "gibbs-spin-glass": partial(build_gibbs_call, 512, 2, chains=16, iterations=1000),  # as in the GPU comparison
    "gibbs-one-batch": partial(build_gibbs_call, 256, 2, chains=8, iterations=1200),
    "gibbs-four-labels": partial(build_gibbs_call, 128, 4, chains=8, iterations=300),
    "gibbs-blocks": partial(build_gibbs_call, 96, 3, chains=8, iterations=10, blocks=True),
}
