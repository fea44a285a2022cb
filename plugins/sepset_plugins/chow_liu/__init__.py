"""The `chow-liu` search for the best tree."""

from types import MappingProxyType

from sepset.plugin import Search, SearchProblem, hookimpl


class ChowLiuSearch:
    """Finds the tree of maximum likelihood.

    That is the tree of highest score under `penalty=0`. The variables in the option `common_parents` are outside the
    tree, and are parents of all its variables.
    """

    name = "chow-liu"
    options = ("common_parents",)
    option_defaults = MappingProxyType({"penalty": 0})
    handles_time_limit = True  # one pass over the variables has no intermediate result, so it always completes

    def find_graph(self, problem: SearchProblem) -> list[tuple[int, int]]:
        """Return the edges of the best tree, or of a forest if the constraints or the score allow no tree."""
        from sepset_plugins.chow_liu.search import find_best_tree

        return find_best_tree(problem)


@hookimpl
def sepset_searches() -> list[Search]:
    """Register the search."""
    return [ChowLiuSearch()]
