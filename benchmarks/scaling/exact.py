"""Exact queries: a grid and a frame with their planning, and all marginals of prepared networks."""

from functools import cache, partial

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.scaling import ThreadedCall

_FRAME_ROW_COUNT = 1_000_000


def build_grid_log_partition() -> ThreadedCall:
    model = workloads.generate_pairwise_grid(24, 2)
    return lambda thread_count: ss.infer(model, threads=thread_count).log_partition()


def build_frame_prediction() -> ThreadedCall:
    network = workloads.load_network("hepar2")
    frame = workloads.sample_cases(network, _FRAME_ROW_COUNT, 0.3)
    return lambda thread_count: ss.infer(network, threads=thread_count).predict_proba(frame, "Cirrhosis").to_numpy()


def build_prepared_marginals(network_names: tuple[str, ...], query_count: int) -> ThreadedCall:
    """Each number of threads has its own `Inference` objects, which keep their plans between calls."""
    networks = [workloads.load_network(name) for name in network_names]

    @cache
    def prepare_inferences(thread_count: int) -> list[ss.Inference]:
        inferences = [ss.infer(network, threads=thread_count) for network in networks]
        for inference in inferences:
            inference.marginals()
        return inferences

    def compute_marginals(thread_count: int) -> np.ndarray:
        inferences = prepare_inferences(thread_count)
        return np.concatenate([inference.marginals().flat for inference in inferences for _ in range(query_count)])

    prepare_inferences(1)  # the serial share is measured in the first call with one thread
    return compute_marginals


JOBS = {
    "exact_grid": build_grid_log_partition,
    "exact_frame": build_frame_prediction,
    "exact_munin4": partial(build_prepared_marginals, ("munin4",), 25),
    "exact_munin1_link_barley": partial(build_prepared_marginals, ("munin1", "link", "barley"), 4),
}
