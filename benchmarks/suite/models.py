"""Benchmarks of model construction, conversion, formatting and graph queries."""

import pickle

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.suite import NETWORKS, ShortBenchmark


class NetworkOperations(ShortBenchmark):
    def setup(self) -> None:
        self.model = workloads.load_network(NETWORKS[-1])
        self.marginals = ss.infer(self.model).marginals()

    def time_build(self) -> None:
        workloads.generate_chain(2000)

    def time_data(self) -> None:
        ss.from_data(self.model.to_data())

    def time_pickle(self) -> None:
        pickle.loads(pickle.dumps(self.model))

    def time_intervene(self) -> None:
        name = self.model.variables[-1]
        self.model.do({name: self.model.states[name][0]})

    def time_separation(self) -> None:
        names = self.model.variables
        self.model.independent(names[0], names[-1], names[5:-5:10])

    def time_print_marginals(self) -> None:
        repr(self.marginals)
        self.marginals.to_pandas()


class ModelTypes(ShortBenchmark):
    """The time to construct a model of each type and compute its marginals."""

    def time_noisy_or(self) -> None:
        model, evidence = workloads.generate_diagnosis_network(50, 200, positive_count=8, negative_count=100)
        ss.infer(model).marginals(evidence, model.variables[:50])

    def time_log_linear(self) -> None:
        features = [
            ss.Feature.equality([(index, index + offset) for index in range(500 - offset)], -0.2)
            for offset in (1, 2, 3)
        ]
        ss.infer(ss.LogLinear(features, dict.fromkeys(range(500), range(3)))).feature_counts()

    def time_chain_graph(self) -> None:
        attractive_table = 1 + np.eye(2)
        components = [
            ss.Component(
                [index, index + 1],
                [ss.Factor([index - 1, index], attractive_table), ss.Factor([index, index + 1], attractive_table)],
            )
            for index in range(1, 100, 2)
        ]
        ss.infer(ss.ChainGraph([ss.CPT(0, [0, 1], [0.9, 0.1]), *components])).marginals()

    def time_plate(self) -> None:
        toss = ss.CPT("Toss", [0, 1], [[0.5, 0.5], [0.9, 0.1]], ["Coin"])
        model = ss.BayesianNetwork([ss.CPT("Coin", [0, 1], [0.9, 0.1]), ss.Plate("i", 20_000, [toss])])
        ss.infer(model).marginals({"Toss": np.arange(20_000) % 2}, "Coin")
