"""The entry point `check_independence`, and its result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sepset.data.domain import Domain
from sepset.data.states import States
from sepset.errors import EvidenceError, InvalidArgument
from sepset.graphs.independence_results import Independence
from sepset.plugin import IndependenceStatistic, StructureData
from sepset.results.base import TabularResult
from sepset.results.info import Info
from sepset.runtime.options import Options
from sepset.utils.formatting import DisplayTable
from sepset.utils.names import format_values
from sepset.utils.typing import Name

if TYPE_CHECKING:
    import pandas as pd


class IndependenceResult(TabularResult):
    """The result of `check_independence`.

    Parameters
    ----------
    statement : Independence
        The null hypothesis, with the names `first`, `second` and `given`.
    test : str
        The name of the test.
    outcome : IndependenceStatistic
        What the test returned.
    row_count : float
        The total weight of the rows in which all the variables are observed.

    Attributes
    ----------
    statement, test, row_count
        As above.
    p_value : float
        A small value is evidence of a dependence. A large one is no proof of independence.
    statistic : float
        The test statistic.
    degrees_of_freedom : float or None
        Those of the statistic, if it has any. 0 means that the rows cannot show a dependence.
    info : Info
        Its `backend` is the name of the test.
    """

    def __init__(self, statement: Independence, test: str, outcome: IndependenceStatistic, row_count: float) -> None:
        self.statement = statement
        self.test = test
        self.p_value = outcome.p_value
        self.statistic = outcome.statistic
        self.degrees_of_freedom = outcome.degrees_of_freedom
        self.row_count = row_count
        self.info = Info(test, exact=False)

    def __bool__(self) -> bool:
        raise TypeError("A test has no truth value. Compare its p_value with a significance level, such as 0.05.")

    def to_pandas(self) -> pd.Series[Any]:
        """Convert the result to a pandas Series.

        Returns
        -------
        pandas.Series
            The test, the statistic, the degrees of freedom, the p-value and the row count, named by the statement.
        """
        import pandas as pd

        return pd.Series(self._get_fields(), name=repr(self.statement))

    def _get_fields(self) -> dict[str, Any]:
        names = ("test", "statistic", "degrees_of_freedom", "p_value", "row_count")
        return {name: getattr(self, name) for name in names}

    def _build_table(self) -> DisplayTable:
        fields = self._get_fields() | {"row_count": f"{self.row_count:.10g}"}
        note = "These rows cannot show a dependence." if self.degrees_of_freedom == 0 else ""
        return DisplayTable(["statement", *fields], [(self.statement, *fields.values())], 1, note)

    def _repr_html_(self) -> str:
        return self._build_table().to_html()


def check_independence(
    frame: Any,
    first: Name,
    second: Name,
    given: Name | Iterable[Name] = (),
    *,
    test: str | None = None,
    weights: Any = None,
    states: States | None = None,
    continuous: Iterable[Name] = (),
    **options: Any,
) -> IndependenceResult:
    """Test the null hypothesis that two columns are independent given some others.

    Rows in which one of these columns is missing are omitted. The other columns are not read.

    Parameters
    ----------
    frame : DataFrame
        The data, as for `fit`.
    first, second : str or int
        The names of the two columns.
    given : name or iterable of names, optional
        The conditioning columns.
    test : str, optional
        The name of a registered test, such as "g-test". The default is "chi-square" if all these columns are discrete,
        "fisher-z" if all are continuous, and otherwise "likelihood-ratio".
    weights : array_like, optional
        One nonnegative weight for each row. A weight of 3 counts as three rows.
    states : dict, optional
        The labels of discrete columns, by name. Those of the other columns are inferred.
    continuous : iterable of names, optional
        Columns to treat as continuous, such as measurements that are recorded as integers.
    **options
        The options that the test declares.

    Returns
    -------
    IndependenceResult
        The `p_value`, the `statistic`, its `degrees_of_freedom`, and the `row_count` that the test used.

    Raises
    ------
    EvidenceError
        If a name is not a column, the type of a column is ambiguous, the weights are invalid, or no row has all the
        values.
    InvalidArgument
        If a column is named twice, the test or an option is unknown, or the test does not apply to the columns.

    Examples
    --------
    >>> import pandas as pd
    >>> import sepset as ss
    >>> frame = pd.DataFrame({"Rain": ["no", "yes"] * 20, "Grass": ["dry", "wet"] * 20})
    >>> ss.check_independence(frame, "Rain", "Grass")
    statement       test        statistic  degrees_of_freedom  p_value      row_count
    (Rain ⟂ Grass)  chi-square  40         1                   4.23806e-10  40
    """
    from sepset.data.column_types import collect_declared_labels
    from sepset.data.frame_libraries import to_pandas_frame
    from sepset.data.training_input import encode_sharded_input
    from sepset.learning.structure.independence_tester import IndependenceTester, select_complete_rows
    from sepset.learning.structure.selection import get_registered_object, require_declared_options, require_sample_size

    selected_test = None if test is None else get_registered_object("test", test)
    require_declared_options(options, [selected_test], check_independence)
    frame = to_pandas_frame(frame)
    columns = _get_column_domain(frame)
    names = _get_statement_names(columns, first, second, given)
    # A declaration may name any column, so that one list serves many tests.
    declarations = collect_declared_labels(columns, states, continuous).items()
    labels = {columns.variables[index]: value for index, value in declarations if columns.variables[index] in names}
    used_states = {name: value for name, value in labels.items() if value}
    test_options = Options(options)
    domain, rows = encode_sharded_input(
        frame, weights, test_options, names, used_states, [name for name in labels if name not in used_states]
    )
    observed_data = StructureData(domain, rows, test_options)
    require_sample_size(observed_data, "a test")
    variables = list(range(len(names)))
    data = select_complete_rows(observed_data, variables)
    if not data.weights.size:
        raise EvidenceError(f"No row has values for all of {format_values(names)}. Condition on fewer columns.")
    tester = IndependenceTester(selected_test, data)
    statement = Independence((names[0],), (names[1],), tuple(names[2:]))
    outcome = tester.run_test(0, 1, variables[2:])
    return IndependenceResult(statement, tester.select_test(variables).name, outcome, float(data.weights.sum()))


def _get_column_domain(frame: Any) -> Domain:
    """Return the names of the columns of a pandas or Dask frame."""
    from sepset.data.cases import require_frame
    from sepset.data.dask_frames import is_partitioned

    if not is_partitioned(frame):
        require_frame(frame)
    return Domain(dict.fromkeys([name for name in frame.columns.tolist() if isinstance(name, str | int)], ()))


def _get_statement_names(columns: Domain, first: Any, second: Any, given: Any) -> list[Name]:
    """Return the names of the pair and of the conditioning variables, as the frame spells them."""
    pair_indices = [columns.get_index(name, "the frame") for name in (first, second)]
    given_indices = columns.get_indices(() if given is None else given, "the frame")
    names = [columns.variables[index] for index in (*pair_indices, *given_indices)]
    if len(set(names)) < len(names):
        raise InvalidArgument(f"first, second and given must name different columns, but got {format_values(names)}.")
    return names
