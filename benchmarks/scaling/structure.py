"""Structure search on long, wide, mixed and incomplete frames."""

from functools import partial
from typing import Any

import sepset as ss
from benchmarks import workloads
from benchmarks.scaling import ThreadedCall
from sepset.testing.scenarios import build_random_hybrid_network


def _build_search(frame: Any) -> ThreadedCall:
    def list_edges(thread_count: int) -> Any:
        return list(ss.learn_structure(frame, threads=thread_count).edges)

    return list_edges


def build_discrete_search(network_name: str, row_count: int, missing_fraction: float = 0) -> ThreadedCall:
    return _build_search(workloads.sample_cases(workloads.load_network(network_name), row_count, missing_fraction))


def build_mixed_search(row_count: int) -> ThreadedCall:
    return _build_search(ss.infer(build_random_hybrid_network(0, 8, 12)).sample(row_count, seed=0))


JOBS = {
    "structure_long": partial(build_discrete_search, "alarm", 1_000_000),
    "structure_wide": partial(build_discrete_search, "andes", 20_000),
    "structure_mixed": partial(build_mixed_search, 100_000),
    "structure_missing": partial(build_discrete_search, "alarm", 50_000, 0.1),
}
