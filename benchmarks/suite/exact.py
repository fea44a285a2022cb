"""Benchmarks of exact queries, with automatic backend selection."""

import sepset as ss
from benchmarks import workloads
from benchmarks.suite import NETWORKS, ShortBenchmark


class Queries(ShortBenchmark):
    """Ten sets of evidence on a prepared model."""

    params = NETWORKS
    param_names = ("network",)

    def setup(self, network: str) -> None:
        model = workloads.load_network(network)
        self.evidence_sets = workloads.sample_leaf_evidence(model, 10)
        self.inference = ss.infer(model)
        self.targets = [model.variables[0], model.variables[-1]]

    def time_marginals(self, _: str) -> None:
        for evidence in self.evidence_sets:
            self.inference.marginals(evidence)

    def time_joint(self, _: str) -> None:
        for evidence in self.evidence_sets:
            self.inference.joint(self.targets, evidence)

    def time_log_evidence(self, _: str) -> None:
        for evidence in self.evidence_sets:
            self.inference.log_evidence(evidence)

    def time_mpe(self, _: str) -> None:
        for evidence in self.evidence_sets:
            self.inference.mpe(evidence)

    def time_marginal_map(self, _: str) -> None:
        for evidence in self.evidence_sets:
            self.inference.marginal_map(self.targets, evidence)

    def time_top_100(self, _: str) -> None:
        self.inference.top(100, self.evidence_sets[0])

    def time_sample_10000(self, _: str) -> None:
        self.inference.sample(10_000, self.evidence_sets[0], seed=0)


class FirstAnswer(ShortBenchmark):
    params = NETWORKS
    param_names = ("network",)

    def setup(self, network: str) -> None:
        self.model = workloads.load_network(network)
        [self.evidence] = workloads.sample_leaf_evidence(self.model, 1)

    def time_all_marginals(self, _: str) -> None:
        ss.infer(workloads.copy_network(self.model)).marginals(self.evidence)

    def time_one_marginal(self, _: str) -> None:
        ss.infer(workloads.copy_network(self.model)).marginals(self.evidence, self.model.variables[0])


class Frames(ShortBenchmark):
    params = (100, 50_000)
    param_names = ("row_count",)

    def setup(self, row_count: int) -> None:
        model = workloads.load_network(NETWORKS[0])
        self.inference = ss.infer(model)
        self.target = model.variables[0]
        self.frame = workloads.sample_cases(model, row_count, missing_fraction=0.3)

    def time_predict_proba(self, _: int) -> None:
        self.inference.predict_proba(self.frame, self.target)

    def time_log_likelihood(self, _: int) -> None:
        self.inference.log_likelihood(self.frame)

    def time_expected_counts(self, _: int) -> None:
        self.inference.expected_counts(self.frame)

    def peakmem_predict_proba(self, _: int) -> None:
        self.inference.predict_proba(self.frame, self.target)


class LargeTrees(ShortBenchmark):
    """The time to construct a tree and compute all its marginals."""

    params = (2000, 20_000)
    param_names = ("variable_count",)

    def time_marginals(self, variable_count: int) -> None:
        ss.infer(workloads.generate_tree(variable_count)).marginals({variable_count - 1: 1})

    def peakmem_marginals(self, variable_count: int) -> None:
        self.time_marginals(variable_count)


class HighTreewidthGrid(ShortBenchmark):
    """A multithreaded plan, which is sliced under the lower `memory_limit`."""

    params = (4e9, 16e6)
    param_names = ("memory_limit",)

    def setup(self, memory_limit: float) -> None:
        self.model = workloads.generate_markov_grid(16)

    def time_marginals(self, memory_limit: float) -> None:
        ss.infer(self.model, memory_limit=memory_limit).marginals()

    def peakmem_marginals(self, memory_limit: float) -> None:
        self.time_marginals(memory_limit)
