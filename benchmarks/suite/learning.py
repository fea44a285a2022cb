"""Benchmarks of parameter learning and structure learning."""

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.suite import NETWORKS, ShortBenchmark


class DiscreteNetworks(ShortBenchmark):
    """Parameter and structure learning from 10,000 rows."""

    def setup(self) -> None:
        self.model = workloads.load_network(NETWORKS[0])
        self.complete_frame = workloads.sample_cases(self.model, 10_000, 0)
        self.incomplete_frame = workloads.sample_cases(self.model, 10_000, 0.2)

    def time_counting(self) -> None:
        ss.fit(self.model.graph, self.complete_frame)

    def time_em(self) -> None:
        ss.fit(self.model.graph, self.incomplete_frame)

    def time_tabu(self) -> None:
        ss.learn_structure(self.complete_frame)

    def time_tabu_with_missing_values(self) -> None:
        ss.learn_structure(self.incomplete_frame[:2000])

    def time_chow_liu(self) -> None:
        ss.learn_structure(self.complete_frame, "chow-liu")

    def peakmem_em(self) -> None:
        self.time_em()


class OtherModels(ShortBenchmark):
    """Markov networks, Gaussians with missing values, and a hidden Markov model."""

    def setup(self) -> None:
        self.markov_network = workloads.generate_markov_grid(8)
        self.gaussian_network = workloads.generate_sparse_gaussian(50, 10)
        self.discrete_frame = workloads.sample_cases(self.markov_network, 2000, 0)
        continuous_frame = ss.infer(self.gaussian_network).sample(2000, seed=0)
        self.continuous_frame = continuous_frame.mask(np.random.default_rng(0).random(continuous_frame.shape) < 0.2)

    def time_likelihood(self) -> None:
        ss.fit(self.markov_network, self.discrete_frame)

    def time_conditional(self) -> None:
        ss.fit(self.markov_network, self.discrete_frame, given=range(0, 64, 2))

    def time_pseudo_likelihood(self) -> None:
        ss.fit(self.markov_network, self.discrete_frame, method="pseudo-likelihood")

    def time_gaussian_em(self) -> None:
        ss.fit(self.gaussian_network.graph, self.continuous_frame)

    def time_gaussian_graph(self) -> None:
        ss.learn_structure(self.continuous_frame.fillna(0))

    def time_baum_welch(self) -> None:
        model = workloads.generate_hmm(*workloads.generate_hmm_tables(8), 5000)
        ss.fit(model, {"Symbol": np.arange(5000) % 16}, iterations=10, restarts=0)
