"""The accuracy metadata of a result, and its attachment to floats and pandas objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


class Info(NamedTuple):
    """The backend and the accuracy of a result.

    Attributes
    ----------
    backend : str
        The name of the backend that computed the result, or several names separated by commas.
    exact : bool
        Whether the result is exact.
    converged : bool, default True
        Whether an approximate method reached its tolerance.
    stderr : float or array_like, optional
        The standard errors, in the layout of the result's values.
    lower, upper : float, optional
        Bounds on the log partition function, or on the log score of the best assignment.
    ess : float, optional
        The effective sample size. For Markov chains, the minimum over all states.
    rhat : float, optional
        The maximum split R-hat over all states.
    reason : str, optional
        Why the method has not converged, if the other fields do not show it.
    """

    backend: str
    exact: bool
    converged: bool = True
    stderr: Any = None
    lower: float | None = None
    upper: float | None = None
    ess: float | None = None
    rhat: float | None = None
    reason: str | None = None

    @property
    def caption(self) -> str:
        """The text shown beside an estimate in tables and plots. It is empty for an exact result."""
        return "" if self.exact else self.describe_accuracy()

    def describe_accuracy(self) -> str:
        """Describe the backend and the accuracy of the result.

        Returns
        -------
        str
            One sentence, and a second one if the result has not converged.
        """
        if self.exact:
            return f"Exact, by {self.backend}."
        max_stderr = 0 if self.stderr is None else np.max(self.stderr, initial=0)
        if max_stderr:
            accuracy = f"with standard errors of up to {max_stderr:.2g}"
        elif self.upper is not None:
            accuracy = f"with the bound {self.upper:.8g}"
        elif self.ess is not None:
            accuracy = f"with an effective sample size of {self.ess:,.0f}"
        else:
            accuracy = "with no measure of its error"
        description = f"An estimate by {self.backend}, {accuracy}."
        if not self.converged:
            description += " It has not converged."
        return description


class Number(float):
    """A float that is the result of a query.

    Attributes
    ----------
    info : Info
        The backend and the accuracy.
    """

    info: Info

    @classmethod
    def from_value(cls, value: float, info: Info) -> Number:
        """Create a float with an `info` attribute.

        Parameters
        ----------
        value : float
            The value.
        info : Info
            The backend and the accuracy.

        Returns
        -------
        Number
            The result.
        """
        number = cls(value)
        number.info = info
        return number


def attach_info[Table: (pd.DataFrame, pd.Series[Any])](table: Table, info: Info) -> Table:
    """Store accuracy metadata in `attrs["info"]` of a pandas object.

    The standard errors are converted to lists, since pandas compares `attrs` and serializes them as JSON.

    Parameters
    ----------
    table : pandas.DataFrame or pandas.Series
        The result, which is modified in place.
    info : Info
        The backend and the accuracy.

    Returns
    -------
    pandas.DataFrame or pandas.Series
        `table` itself.
    """
    if info.stderr is not None:
        info = info._replace(stderr=np.asarray(info.stderr).tolist())
    table.attrs["info"] = info
    return table
