"""Benchmarks of graph drawing and of the explorer."""

import sepset as ss
from benchmarks import workloads
from benchmarks.suite import NETWORKS, ShortBenchmark


class Drawing(ShortBenchmark):
    params = NETWORKS
    param_names = ("network",)

    def setup(self, network: str) -> None:
        self.model = workloads.load_network(network)
        self.marginals = ss.infer(self.model).marginals()

    def time_draw(self, _: str) -> None:
        self.model.draw()

    def time_draw_marginals(self, _: str) -> None:
        self.model.draw(marginals=self.marginals)

    def time_draw_factors(self, _: str) -> None:
        self.model.draw(factors=True)

    def time_explore(self, _: str) -> None:
        from sepset.explore.session import ExplorerSession

        ExplorerSession(self.model, "model", time_limit=5).query_posteriors([])
