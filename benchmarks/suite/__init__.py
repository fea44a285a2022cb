"""The asv suite: time, peak memory and start-up, in a module for each topic."""

from benchmarks import workloads
from sepset_kernels.dispatch import require_compilation

require_compilation()  # so that a warm-up call loads the kernels, however small it is

NETWORKS = [name for name in ("alarm", "andes") if name in workloads.list_network_names()]
"""A small network and a larger one. Without the data directory they are generated."""
if not NETWORKS:
    NETWORKS = list(workloads.GENERATED_NETWORKS)[:2]


class ShortBenchmark:
    """Settings that take a few samples in one process for each benchmark, so that the whole suite takes minutes."""

    rounds = 1
    repeat = (3, 10, 1.0)
