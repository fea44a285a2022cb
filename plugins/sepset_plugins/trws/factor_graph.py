"""TRW-S on a factor graph, whose decoded assignments are merged region by region."""

from sepset import toolkit
from sepset.plugin import Options

_OPERATIONS_PER_ENTRY = 1.5


class FactorGraphTRWS(toolkit.Incumbent):
    """The messages, and the best assignment that merges the decoded ones."""

    def __init__(self, graph: toolkit.FactorGraph, pool: toolkit.ThreadPool, options: Options) -> None:
        super().__init__(toolkit.MCMCContext(graph, options.memory_limit))
        self._message_state = toolkit.MessagePassingState(graph, _OPERATIONS_PER_ENTRY, pool)
        self.operations = self._message_state.operations
        """The cost of one sweep."""

    def run_sweep(self, direction: int, is_first: bool = False) -> float:
        """Run a forward (1) or backward (-1) sweep, and return its upper bound on the log score."""
        return self._message_state.run_trws_sweep(direction, recompute_all=is_first)

    def decode_candidate(self) -> None:
        """Decode an assignment after a backward sweep, and adopt it where it scores higher."""
        self.add_candidate(self._message_state.decode_assignment())
