"""The protocols of inference backends."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sepset.plugin.assessment import Assessment
from sepset.runtime.options import Options

if TYPE_CHECKING:
    from sepset.models.base import Model
    from sepset.queries import Query
    from sepset.utils.typing import Floats

_OPTIMALITY_RELATIVE_TOLERANCE = 1e-11
_OPTIMALITY_ABSOLUTE_TOLERANCE = 1e-10
"""The rounding error by which a log score may fall short of its upper bound and still count as optimal."""


class Answer(NamedTuple):
    """A solver's value together with its accuracy. An exact solver can return the value alone.

    Attributes
    ----------
    value : object
        The unlabeled value, in the form that the docstring of the query describes.
    converged : bool, default True
        Whether the method reached its tolerance.
    stderr : float or ndarray, optional
        The standard errors, in the layout of the value.
    lower, upper : float, optional
        Bounds on the log partition function, or on the log score of the best assignment.
    backend : str, optional
        The backend that computed the value, if the solver delegated the query.
    exact : bool, optional
        Whether the value is exact. By default, the `exact` field of the backend's `Cost` applies.
    ess : float, optional
        The effective sample size.
    rhat : float, optional
        The largest split R-hat.
    reason : str, optional
        Why the method has not converged, if the other fields do not show it.
    """

    value: Any
    converged: bool = True
    stderr: Any = None
    lower: float | None = None
    upper: float | None = None
    backend: str | None = None
    exact: bool | None = None
    ess: float | None = None
    rhat: float | None = None
    reason: str | None = None

    @property
    def is_proved(self) -> bool:
        """Whether the log score of an MPE answer reaches `upper` up to rounding, which proves it optimal."""
        log_score = self.value[1]
        if self.upper is None or not log_score > -math.inf:
            return False
        tolerance = _OPTIMALITY_RELATIVE_TOLERANCE * abs(log_score) + _OPTIMALITY_ABSOLUTE_TOLERANCE
        return self.upper - log_score <= tolerance  # type: ignore[no-any-return]


class Solver(Protocol):
    """A backend's state for one model. It is called from several threads concurrently."""

    def answer(self, query: Any) -> Any:
        """Answer a query that the backend has accepted.

        Parameters
        ----------
        query : Query
            The checked query.

        Returns
        -------
        object or Answer
            The unlabeled value that the docstring of the query describes, alone or in an `Answer`. The solver must
            not reuse its arrays.
        """


class Backend(Protocol):
    """An inference algorithm.

    Attributes
    ----------
    name : str
        The name that selects the backend in `infer`.
    options : tuple of str, optional
        The names of the options that the backend accepts.
    continuous : bool, optional
        Whether the backend supports continuous variables. Without it, the backend receives only discrete models.
    densities : bool, optional
        Whether the backend supports density conditionals. Without it, the backend receives no network that has one.
    sampling : bool, optional
        Whether `approximate=True` runs a pilot of the backend, as it does for every sampler.
    device : str, optional
        The device that it runs on, such as "cuda". It is then a candidate only if it is named, or if the option
        `device` has that value.
    accelerates : tuple of str, optional
        The names of the CPU backends in whose place it is tried, if its device is requested.
    require_device : callable, optional
        A method without arguments that raises `Unsupported` if the device is not available.
    create_expectation_engine : callable, optional
        The method `create_expectation_engine(form, codes, weights, options)`, which returns an `ExpectationEngine` for
        `fit(backend=name)`, or `Declined`. `form` is an `ArrayForm` whose multipliers are 1 and whose table values are
        placeholders. `codes` has shape (variable_count, row_count), with -1 for a missing value, and `weights` has
        shape (row_count,). Without this method, `fit` asks the backend for `RowCounts` or `ExpectedCounts`.
    stacks_rows : bool, optional
        Whether `fit` may combine many rows in one `ExpectedCounts` query, about a model with a disjoint copy for each.
        It suits a backend whose accuracy on one connected component does not depend on the others.
    """

    name: str

    def assess(self, model: Model, query: Query[Any], options: Options) -> Assessment:
        """Estimate the cost of a query. This must be fast, and must not allocate the tables.

        Parameters
        ----------
        model : Model
            The model.
        query : Query
            The checked query.
        options : Options
            The options of the `Inference` object.

        Returns
        -------
        Cost, Declined or Deferred
            The cost, the reason for declining, or a lower bound on the cost.
        """

    def prepare(self, model: Model, options: Options) -> Solver:
        """Create the solver for a model. Each `Inference` object keeps one solver for all its queries.

        Parameters
        ----------
        model : Model
            The model.
        options : Options
            The options of the `Inference` object.

        Returns
        -------
        Solver
            The object that answers queries.
        """


class ExpectationEngine(Protocol):
    """The expected counts of fixed, weighted rows under changing tables. One thread calls it in each iteration.

    Attributes
    ----------
    exact : bool, optional
        Whether the results are exact, which is the default. If not, the learner uses a stopping rule that tolerates
        noise, and `fit_info.exact` is False.
    converged : bool, optional
        Whether the last call reached the tolerance of an approximate engine. The default is True.
    compute_log_partitions, compute_weighted_counts : callable, optional
        The methods `compute_log_partitions(log_tables)`, which returns log Z for each row, and
        `compute_weighted_counts(log_tables, weights)`, which returns the counts under other row weights. The
        normalizers of a chain graph use them. Without them, each row of a normalizer gets an engine of its own.
    """

    @property
    def operations(self) -> float:
        """The estimated cost of one call of `compute_counts`, in the units of `Cost`."""

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        """Sum out the missing values of every row.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the `log_tables` of the engine's array form. They may include -inf.

        Returns
        -------
        log_partition : float
            The weighted sum over the rows of log Z with the row as evidence. It is -inf if a row is impossible. An
            approximate engine that has no estimate returns NaN.
        counts : ndarray of shape (entry_count,)
            The weighted expected count of each table entry, which is the gradient of `log_partition`. Factors that
            share a table add their counts.
        """
