"""The asv benchmarks of the example plugin."""

from typing import ClassVar

import sepset as ss
from sepset import benchmarking
from sepset.benchmarking import Workload
from sepset_example import Poisson


def build_cold_grid():
    """Return an Ising grid below its critical temperature, with weak fields, and a query for its marginals."""
    return benchmarking.generate_ising_grid(32, coupling=0.6, field_sd=0.02), ss.queries.Marginals()


def build_visit_network():
    """Return a network in which a count depends on a label and on a number."""
    return ss.BayesianNetwork(
        [
            ss.CPT("Ill", ["no", "yes"], [0.8, 0.2]),
            ss.Gaussian("Age", intercept=50, sd=10),
            Poisson("Visits", ["Ill", "Age"], intercept=[-0.5, 0.7], weights=0.02),
        ]
    )


def build_visit_query():
    """Return the network and a query that needs the density of its count."""
    return build_visit_network(), ss.queries.Marginals({"Visits": 5, "Age": 60.0}, ["Ill"])


def build_visit_fit():
    """Return the network and 10,000 rows from it."""
    model = build_visit_network()
    return model, benchmarking.sample_cases(model, 10_000, missing_fraction=0)


class Backends(benchmarking.BackendBenchmark):
    """The plugin's backend and sampler, on the standard workloads."""

    names = ("branch-and-bound", "swendsen-wang")


class ColdGrid(benchmarking.BackendBenchmark):
    """The time and the mixing of two samplers, for the same number of sweeps."""

    names = ("swendsen-wang", "gibbs")
    workloads: ClassVar = {"cold-grid": Workload(build_cold_grid, {"iterations": 200})}

    def track_rhat(self, name, workload):
        """Return the largest split R-hat."""
        return self.run_job().info.rhat


class PoissonQueries(benchmarking.BackendBenchmark):
    """A query on a network with a Poisson node, with automatic backend selection."""

    names = (None,)
    workloads: ClassVar = {"visits": Workload(build_visit_query)}


class PoissonFits(benchmarking.LearnerBenchmark):
    """The fit of a network with a Poisson node."""

    names = (None,)
    workloads: ClassVar = {"visits": Workload(build_visit_fit)}
