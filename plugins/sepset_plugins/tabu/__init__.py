"""The `tabu` search for the graph of highest score."""

from sepset.plugin import Search, SearchProblem, hookimpl


class TabuSearch:
    """Adds, removes and reverses edges to maximize the score, with a tabu list."""

    name = "tabu"
    handles_time_limit = True

    def find_graph(self, problem: SearchProblem) -> list[tuple[int, int]]:
        """Return the edges of the best graph found."""
        from sepset_plugins.tabu.search import TabuRun  # loads the kernels

        return TabuRun(problem).find_best_graph()


@hookimpl
def sepset_searches() -> list[Search]:
    """Register the search."""
    return [TabuSearch()]
