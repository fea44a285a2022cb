"""The entry point `learn_structure`: validation of its arguments, and selection of the search, score and test."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sepset.data.states import States
from sepset.runtime.options import validate_integer
from sepset.utils.typing import Name

if TYPE_CHECKING:
    import networkx as nx

_DEFAULT_SCORE = "bic"


def learn_structure(
    frame: Any,
    method: str = "tabu",
    *,
    score: str = _DEFAULT_SCORE,
    test: str | None = None,
    sample_size: float = 10.0,
    required: Iterable[Iterable[Name]] = (),
    forbidden: Iterable[Iterable[Name]] = (),
    max_parents: int | None = None,
    weights: Any = None,
    states: States | None = None,
    continuous: Iterable[Name] = (),
    seed: int | None = 0,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    threads: int | None = None,
    executor: Any = None,
    **options: Any,
) -> nx.DiGraph[Name]:
    """Learn a directed acyclic graph over all columns of a frame.

    The columns may be discrete or continuous, and may have missing values, which structural EM imputes. Data alone do
    not identify the directions of all edges, so do not interpret them as causal.

    Parameters
    ----------
    frame : DataFrame
        The data, as a pandas or Dask DataFrame with from 1 to 10,000 columns. With the built-in scores and
        searches, the rows of a Dask frame stay on its workers.
    method : str, default "tabu"
        The name of a registered search. "tabu" searches for the graph of highest `score`, and "chow-liu" finds the tree
        of maximum likelihood.
    score : str, default "bic"
        The name of a registered score, such as "bic" or "bdeu". BDeu requires discrete columns.
    test : str, optional
        The name of a registered independence test, for a search that uses one. The default is as for
        `check_independence`.
    sample_size : float, default 10.0
        The equivalent sample size of BDeu.
    required : iterable of (parent, child), optional
        The edges that the graph must have.
    forbidden : iterable of (parent, child), optional
        The edges that the graph must not have.
    max_parents : int, optional
        The maximum number of parents of a variable. By default, a table may have up to 2^22 entries.
    weights : array_like, optional
        One nonnegative weight for each row. A weight of 3 counts as three rows.
    states : dict, optional
        The labels of discrete variables, by name. Those of the other variables are inferred from their columns.
    continuous : iterable of names, optional
        Variables to treat as continuous, such as measurements that are recorded as integers.
    seed : int or None, default 0
        The seed for imputing missing values.
    time_limit : float, optional
        A limit in seconds, after which the best graph so far is returned.
    memory_limit : float, optional
        The bytes that the rows of a Dask frame may take in this process, if a plugin needs all of them. The default is
        half of the usable memory.
    threads : int, optional
        The number of threads, as for `infer`. The graph does not depend on it.
    executor : concurrent.futures.Executor or Dask client, optional
        The executor that computes the partitions of a Dask frame, or counts the rows of a very large frame in memory.
    **options
        The options that the search, the score or the test declares, such as `penalty` for "bic".

    Returns
    -------
    networkx.DiGraph
        The graph, with one node for each column. Pass it to `fit` to estimate its parameters.

    Raises
    ------
    EvidenceError
        If the frame has no rows or columns, the type of a column is ambiguous, or the weights are invalid.
    ModelError
        If the required edges form a cycle, conflict with another constraint, or are invalid under the score, as is a
        continuous parent of a discrete variable under "bic"; or if a plugin returns an invalid result.
    TooCostly
        If the frame has too many columns, the required edges make a table too large, or a plugin needs
        the rows of a Dask frame, and they exceed `memory_limit`.
    InvalidArgument
        If a name or an option is invalid, or the score or test does not apply to the columns.

    Examples
    --------
    >>> import pandas as pd
    >>> import sepset as ss
    >>> frame = pd.DataFrame({"Rain": ["no", "yes"] * 20, "Grass": ["dry", "wet"] * 20})
    >>> list(ss.learn_structure(frame, "chow-liu").edges)
    [('Rain', 'Grass')]
    """
    from sepset.data.training_input import encode_sharded_input
    from sepset.learning.structure.constraints import GraphConstraints, to_mixed_graph
    from sepset.learning.structure.search_runner import SearchRunner
    from sepset.learning.structure.selection import create_options, get_registered_object, require_declared_options
    from sepset.runtime.job_threads import share_threads

    selected_search = get_registered_object("method", method)
    selected_score = get_registered_object("score", score)
    selected_test = None if test is None else get_registered_object("test", test)
    require_declared_options(options, [selected_search, selected_score, selected_test], learn_structure)
    options |= {"sample_size": sample_size, "seed": seed, "time_limit": time_limit}
    options |= {"memory_limit": memory_limit, "threads": threads, "executor": executor}
    search_options = create_options(selected_search, options)
    with search_options.create_budget(), share_threads(search_options.threads):
        domain, data = encode_sharded_input(frame, weights, search_options, None, states, continuous)
        parent_limit = len(domain) if max_parents is None else validate_integer("max_parents", max_parents, 0)
        constraints = GraphConstraints.from_input(domain, required, forbidden, parent_limit)
        runner = SearchRunner(selected_search, selected_score, selected_test, domain, data, constraints, search_options)
        parent_sets = runner.run_search()
    if test is not None and not runner.has_used_test:
        warnings.warn(f"test={test!r} had no effect, since the search {method!r} ran no test.", stacklevel=2)
    if score != _DEFAULT_SCORE and not runner.has_used_score:
        warnings.warn(f"score={score!r} had no effect, since the search {method!r} scored no family.", stacklevel=2)
    graph: nx.DiGraph[Name] = to_mixed_graph(parent_sets).to_networkx(domain.variables, directed=True)
    return graph
