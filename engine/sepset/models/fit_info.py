"""The report of a fit, which a fitted model holds as `fit_info`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sepset.models.sufficient_statistics import deserialize_statistics, serialize_statistics
from sepset.utils.typing import Name

_FLOAT_SEQUENCE_FIELDS = ("log_likelihoods", "objectives", "starts")


@dataclass(frozen=True)
class FitInfo:
    """The method, the convergence and the objective values of a fit.

    If `method` is "pseudo-likelihood", each log-likelihood is a log pseudo-likelihood.

    Attributes
    ----------
    method : str
        One of "counting", "EM", "likelihood" and "pseudo-likelihood", or the method that another learner reports.
    converged : bool
        Whether the fit met its convergence test.
    log_likelihoods : tuple of float
        The weighted log-likelihood of the rows, at the start and after each iteration.
    objectives : tuple of float
        The same, plus the log prior or minus the penalties, and including the rows of previous fits. A learner may
        omit them if they equal the log-likelihoods.
    starts : tuple of float
        The objective that each start reached. A learner may omit them if there is one start.
    rows : float
        The total weight of the rows, including those of previous fits.
    hidden : tuple of names
        The variables that are missing in every row.
    given : tuple of names
        The conditioning variables of a conditional fit.
    statistics : object or None
        The sufficient statistics that `update=True` needs.
    untraced_iterations : int
        The number of iterations before the last revision of the Gaussians' prior, which restarts the traces.
    backend : str or None
        The backend that computed expected counts, if the caller named one and the fit needed it.
    exact : bool
        Whether the expected counts of this fit and of previous fits were exact. If not, the log-likelihoods and the
        objectives are estimates, or NaN if the backend has no estimate of log Z.
    """

    method: str
    converged: bool
    log_likelihoods: tuple[float, ...]
    objectives: tuple[float, ...] = ()
    starts: tuple[float, ...] = ()
    rows: float = 0.0
    hidden: tuple[Name, ...] = ()
    given: tuple[Name, ...] = ()
    statistics: Any = field(default=None, compare=False)
    untraced_iterations: int = 0
    backend: str | None = None
    exact: bool = True

    @property
    def log_likelihood(self) -> float:
        """The final weighted log-likelihood of the rows."""
        return self.log_likelihoods[-1]

    @property
    def iterations(self) -> int:
        """The total number of iterations."""
        return self.untraced_iterations + len(self.objectives) - 1

    def to_data(self) -> dict[str, Any]:
        """Convert the report to built-in types.

        Returns
        -------
        dict
            The fields, from which `from_data` rebuilds the report.
        """
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        for name in _FLOAT_SEQUENCE_FIELDS:
            data[name] = list(map(float, data[name]))
        data["converged"] = bool(self.converged)
        data["rows"] = float(self.rows)
        if self.statistics is not None:
            data["statistics"] = serialize_statistics(self.statistics)
        if not self.untraced_iterations:
            data.pop("untraced_iterations", None)
        if self.backend is None:
            data.pop("backend", None)
        if self.exact:
            data.pop("exact", None)
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> FitInfo:
        """Rebuild a report from its serialized form.

        Parameters
        ----------
        data : dict
            The result of `to_data`.

        Returns
        -------
        FitInfo
            The report.

        Raises
        ------
        ModelError
            If the stored statistics are damaged.
        """
        return cls(
            method=str(data["method"]),
            converged=bool(data["converged"]),
            log_likelihoods=tuple(map(float, data["log_likelihoods"])),
            objectives=tuple(map(float, data["objectives"])),
            starts=tuple(map(float, data["starts"])),
            rows=float(data["rows"]),
            hidden=tuple(data["hidden"]),
            given=tuple(data["given"]),
            statistics=deserialize_statistics(data["statistics"]) if data["statistics"] else None,
            untraced_iterations=int(data.get("untraced_iterations", 0)),
            backend=data.get("backend"),
            exact=bool(data.get("exact", True)),
        )

    def __repr__(self) -> str:
        method_text = self.method
        if self.backend is not None:
            method_text += f" with {self.backend}"
        if self.iterations or not self.converged:
            method_text += f" in {self.iterations:,} iterations"
        objective_name = "log-pseudo-likelihood" if self.method == "pseudo-likelihood" else "log-likelihood"
        if self.given:
            objective_name = f"conditional {objective_name}"
        if not self.exact:
            objective_name = f"approximate {objective_name}"
        suffix = "" if self.converged else "; not converged"
        return f"<fit to {self.rows:,.10g} rows by {method_text}: {objective_name} {self.log_likelihood:.8g}{suffix}>"
