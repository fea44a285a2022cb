"""The protocols of structure learning: scores, independence tests and searches."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from sepset.plugin.structure_data import StructureData
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Flags, Floats, Indices, Name

__all__ = ["IndependenceStatistic", "IndependenceTest", "Score", "Search", "SearchProblem", "StructureData"]


class Score(Protocol):
    """A decomposable structure score: a graph's score is the sum of its families' scores, and higher is better.

    Attributes
    ----------
    name : str
        The value of `score=` that selects it.

    Notes
    -----
    These members are optional:

    `options`
        The names of the keyword options that the score reads from `data.options`.
    `score_neighbors(data, child, parents)`
        Return the family's score, and a new float array of shape (variable_count,) whose entry `v` is the score with
        `v` added to `parents`, or removed if it is one of them. The entry of `child` is ignored. Sepset otherwise calls
        `score_family` for each entry.
    `score_batch_neighbors(data, children, is_parent)`
        Return a new float array of shape (family_count, variable_count), whose rows are the arrays of `score_neighbors`
        for the families of `SearchProblem.compute_batch_gains`. The entry of a child is the score of its family itself.
    `check_family(data, child, parents)`
        Raise an error that says why the family is invalid. It is called if the user's required parents score -inf.
    `assumes_default_conditionals`
        True if the score models a discrete variable by a table and a continuous one by a linear Gaussian. Missing
        values are then always drawn from such a network. Otherwise each imputed value is one that its column can hold:
        a label, or a number that was observed.
    """

    name: str

    def score_family(self, data: StructureData, child: int, parents: list[int]) -> float:
        """Score one variable given its parents.

        Parameters
        ----------
        data : StructureData
            The rows, which have no missing values.
        child : int
            The index of the variable.
        parents : list of int
            The indices of its parents, in increasing order.

        Returns
        -------
        float
            The score, or -inf if `child` cannot have these parents. It may omit a term that depends only on `child`.
        """
        ...


class IndependenceStatistic(NamedTuple):
    """The outcome of an independence test.

    Attributes
    ----------
    p_value : float
        The probability, under independence, of a statistic at least as extreme.
    statistic : float, default nan
        The test statistic.
    degrees_of_freedom : float or None, default None
        Those of the statistic, if it has any. 0 means that the rows cannot show a dependence.
    """

    p_value: float
    statistic: float = math.nan
    degrees_of_freedom: float | None = None


class IndependenceTest(Protocol):
    """A test of the null hypothesis that two variables are independent given some others.

    Attributes
    ----------
    name : str
        The value of `test=` that selects it.

    Notes
    -----
    The optional attribute `options` names the keyword options that the test reads from `data.options`.
    """

    name: str

    def run_test(self, data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic | float:
        """Test one statement, or raise `InvalidArgument` if the test does not apply to the types of its variables.

        Parameters
        ----------
        data : StructureData
            At least one row. The variables of the statement have no missing values; other variables may.
        first, second : int
            The indices in `data` of two different variables.
        given : list of int
            The indices in `data` of the conditioning variables.

        Returns
        -------
        IndependenceStatistic or float
            The outcome, or only its p-value.
        """
        ...


class SearchProblem(Protocol):
    """The input of a search: the variables, the constraints, and the user's score and test. Sepset creates it.

    Its methods take variable indices, and must be called from one thread at a time.

    Attributes
    ----------
    variables : sequence of str or int
        The name of each variable.
    sizes : ndarray of shape (variable_count,)
        The number of states of each variable, or 0 if it is continuous.
    options : Options
        `seed`, and the options that the search declares.
    is_allowed : ndarray of shape (variable_count, variable_count)
        Whether the edge [parent, child] may be in the graph. It is read-only.
    required_parents : sequence of tuple of int
        The parents that each variable must have.
    max_parents : int
        The maximum number of parents of a variable.
    start_parents : sequence of tuple of int
        The parents of each variable in an acyclic graph that satisfies the constraints, from which to start.
    thread_pool : ThreadPool
        The threads of the call.
    """

    variables: Sequence[Name]
    sizes: Indices
    options: Options
    is_allowed: Flags
    required_parents: Sequence[tuple[int, ...]]
    max_parents: int
    start_parents: Sequence[tuple[int, ...]]
    thread_pool: ThreadPool

    @property
    def data(self) -> StructureData:
        """The rows that the score sees, in which missing values are imputed."""
        ...

    @property
    def is_expired(self) -> bool:
        """Whether `time_limit` has passed."""
        ...

    def score_family(self, child: int, parents: Iterable[int]) -> float:
        """Return the cached score of a family.

        Parameters
        ----------
        child : int
            The variable.
        parents : iterable of int
            Its parents, in any order.

        Returns
        -------
        float
            The score, or -inf if the family violates a constraint or the score does not allow it.
        """
        ...

    def compute_gains(self, child: int, parents: Iterable[int]) -> tuple[float, Floats]:
        """Return the cached score of a family, and the gains of all changes of one parent.

        Parameters
        ----------
        child : int
            The variable.
        parents : iterable of int
            Its parents, in any order.

        Returns
        -------
        score : float
            As for `score_family`, up to rounding error. If it is -inf, so are all the gains.
        gains : ndarray of shape (variable_count,)
            The change in the score if each variable is added to `parents`, or removed if it is one of them. It is -inf
            if the new family is invalid; cycles are not considered. The array must not be modified.
        """
        ...

    def compute_batch_gains(self, children: Indices, is_parent: Flags) -> tuple[Floats, Floats]:
        """Return the results of `compute_gains` for many families, which the built-in scores count in one pass.

        That pass uses all threads, and is one round trip to the workers of a cluster. Its results are not cached.

        Parameters
        ----------
        children : ndarray of int, of shape (family_count,)
            The child of each family.
        is_parent : ndarray of bool, of shape (family_count, variable_count)
            Whether each variable is a parent in each family.

        Returns
        -------
        scores : ndarray of shape (family_count,)
            The score of each family.
        gains : ndarray of shape (family_count, variable_count)
            The gains of each family.
        """
        ...

    def run_test(self, first: int, second: int, given: Iterable[int] = ()) -> IndependenceStatistic:
        """Test an independence statement on the rows in which all its variables are observed. The result is cached.

        Parameters
        ----------
        first, second : int
            Two different variables.
        given : iterable of int, optional
            The conditioning variables.

        Returns
        -------
        IndependenceStatistic
            The outcome. Without any such row, the p-value is 1 and the degrees of freedom are 0.
        """
        ...

    def report_progress(self, fraction: float, edges: Iterable[tuple[int, int]] | None = None) -> None:
        """Advance the progress bar, and record the best graph so far.

        Parameters
        ----------
        fraction : float
            The completed fraction of the search, from 0 to 1.
        edges : iterable of (parent, child), optional
            The graph that the user gets if `time_limit` stops the search.
        """
        ...


class Search(Protocol):
    """A structure search, which may use a score, an independence test, or both.

    Attributes
    ----------
    name : str
        The value of `method=` that selects it.

    Notes
    -----
    After `time_limit`, the next request for a score or a test raises an exception that ends the search. If values are
    missing and the search uses the score or `problem.data`, it is run again after each round of imputation, with its
    previous result as `start_parents`.

    These attributes are optional:

    `options`
        The names of the keyword options that the search reads from `problem.options`.
    `option_defaults`
        A dict of values for options that the user has not set, including those of the score.
    `handles_time_limit`
        True if the search is never to be ended by that exception, because it reads `problem.is_expired` itself.
    """

    name: str

    def find_graph(self, problem: SearchProblem) -> Iterable[tuple[int, int] | tuple[int, int, str]]:
        """Search for a graph.

        Parameters
        ----------
        problem : SearchProblem
            The variables, the constraints, the score and the test.

        Returns
        -------
        iterable of tuple
            The edges of an acyclic graph within the constraints, as (parent, child) indices. An edge that is not
            directed has its marks as a third item, such as "---" or "o->"; `learn_structure` accepts no such edge.
        """
        ...
