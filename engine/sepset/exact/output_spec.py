"""The outputs that a contraction program must compute for each type of query."""

from typing import Any, NamedTuple

from sepset import queries


class OutputSpec(NamedTuple):
    """The outputs of a contraction program. By default it computes only the partition function.

    Parameters
    ----------
    retained_variables : tuple of int, default ()
        The indices of variables that are not eliminated, so that the result is a table over them.
    maximized_variables : tuple of int, default ()
        The indices of variables that are maximized after the others are summed.
    needs_marginals : bool, default False
        Whether the posterior of each target is read after a downward pass.
    needs_counts : bool, default False
        Whether the posterior of each factor is read after a downward pass.
    needs_traceback : bool, default False
        Whether assignments are traced back through the tables.
    """

    retained_variables: tuple[int, ...] = ()
    maximized_variables: tuple[int, ...] = ()
    needs_marginals: bool = False
    needs_counts: bool = False
    needs_traceback: bool = False

    @property
    def needs_downward_pass(self) -> bool:
        """Whether the program computes adjoints."""
        return self.needs_marginals or self.needs_counts


_FIXED_OUTPUT_SPECS: dict[type, OutputSpec] = {
    queries.Marginals: OutputSpec(needs_marginals=True),
    queries.LogPartition: OutputSpec(),
    queries.RowLogPartition: OutputSpec(),
    queries.ExpectedCounts: OutputSpec(needs_counts=True),
    queries.RowCounts: OutputSpec(needs_counts=True),
    queries.MPE: OutputSpec(needs_traceback=True),
    queries.Top: OutputSpec(needs_traceback=True),
    queries.Sample: OutputSpec(needs_traceback=True),
}


def get_output_spec(query: queries.Query[Any]) -> OutputSpec | None:
    """Return the outputs that a contraction program needs to answer a query.

    Parameters
    ----------
    query : Query
        A query that has been checked against its model.

    Returns
    -------
    OutputSpec or None
        None if the query's type is not supported. That includes subclasses of the built-in types, whose meaning may
        differ.
    """
    query_type = type(query)
    if query_type in _FIXED_OUTPUT_SPECS:
        return _FIXED_OUTPUT_SPECS[query_type]
    if query_type is queries.MarginalMAP:
        return OutputSpec(maximized_variables=query.targets, needs_traceback=True)
    if query_type in (queries.Joint, queries.PredictProba):
        return OutputSpec(retained_variables=query.targets)
    return None


def get_query_variables(query: queries.Query[Any], output_spec: OutputSpec) -> tuple[int, ...] | None:
    """Return the variables that pruning must preserve for a query.

    Parameters
    ----------
    query : Query
        A query that has been checked against its model.
    output_spec : OutputSpec
        The result of `get_output_spec` for that query.

    Returns
    -------
    tuple of int or None
        The indices of the variables, or None if the query concerns all of them.
    """
    if query.targets:
        return query.targets
    return None if output_spec.needs_downward_pass or output_spec.needs_traceback else ()
