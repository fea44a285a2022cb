"""Base classes for asv benchmarks of plugins, with standard workloads and the generators of their models."""

from sepset.benchmarking.benchmarks import BackendBenchmark, LearnerBenchmark, ScoreBenchmark, SearchBenchmark
from sepset.benchmarking.generators import (
    generate_hmm,
    generate_hmm_tables,
    generate_ising_grid,
    generate_markov_grid,
    generate_network,
    generate_pairwise_grid,
    generate_sparse_gaussian,
    sample_cases,
)
from sepset.benchmarking.workloads import Workload

__all__ = [
    "BackendBenchmark",
    "LearnerBenchmark",
    "ScoreBenchmark",
    "SearchBenchmark",
    "Workload",
    "generate_hmm",
    "generate_hmm_tables",
    "generate_ising_grid",
    "generate_markov_grid",
    "generate_network",
    "generate_pairwise_grid",
    "generate_sparse_gaussian",
    "sample_cases",
]
