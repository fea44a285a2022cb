"""The protocol of parameter learners, and the values that they receive and return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sepset.data.training_data import TrainingData
from sepset.models.fit_info import FitInfo
from sepset.plugin.assessment import Declined
from sepset.plugin.backends import ExpectationEngine
from sepset.runtime.options import Options

if TYPE_CHECKING:
    from collections.abc import Mapping

    from sepset.models.base import Model

__all__ = ["ExpectationEngine", "FitInfo", "FitSettings", "Learner", "TrainingData"]


class FitSettings(NamedTuple):
    """The validated arguments of `fit`. Variables are given by their indices in the model's domain.

    Attributes
    ----------
    options : Options
        The resource limits, `seed`, `iterations`, `tolerance`, and the learner's own options. Read them with `get`.
    prior : float or dict, default 1.0
        The pseudo-count of each table entry, or an array of pseudo-counts for each of some variable names.
    l1, l2 : float, default 0.0
        The coefficients of the penalties on undirected parameters.
    given : tuple of int, default ()
        The conditioning variables.
    fixed : tuple of int, default ()
        The variables whose conditionals must not change.
    method : str, optional
        The name of the learner that the caller requested.
    restarts : int, default 0
        The number of additional random starts if a variable is hidden.
    min_sd : float, default 0.0
        The minimum sd of a Gaussian, as a fraction of the sd of its column.
    previous_fit : FitInfo, optional
        The report of the fit that this one updates.
    has_initial_parameters : bool, default False
        Whether the caller passed a model, whose parameters are a starting point, and not only a graph.
    backend : str, optional
        The name of the backend that must compute the expected counts.
    backend_options : mapping, optional
        The options of that backend.
    requested_options : tuple of str, default ()
        The names of the arguments that the caller set, and that a learner must list in its `options`.
    """

    options: Options
    prior: Any = 1.0
    l1: float = 0.0
    l2: float = 0.0
    given: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()
    method: str | None = None
    restarts: int = 0
    min_sd: float = 0.0
    previous_fit: FitInfo | None = None
    has_initial_parameters: bool = False
    backend: str | None = None
    backend_options: Mapping[str, Any] | None = None
    requested_options: tuple[str, ...] = ()


class Learner(Protocol):
    """An algorithm that estimates the parameters of a model. It is called from several threads concurrently.

    Attributes
    ----------
    name : str
        The value of `method` that selects the learner in `fit`.
    options : tuple of str, optional
        The names of the learner's own options, and those of "given", "fixed", "update", "l1", "l2" and "backend" that
        it implements. The learner does not receive a fit that sets any other.
    continuous : bool, optional
        Whether the learner supports continuous variables. Without it, the learner receives only discrete models.
    automatic : bool, optional
        Whether the learner is a candidate if `fit` has no `method`. The built-in learners are tried first.
    sharded : bool, optional
        Whether the methods take a `toolkit.ShardedData` as `data`, which leaves the rows of a Dask frame on its
        workers. Without it, the rows are collected in the calling process, as far as `memory_limit` allows.
    fit_tied_tables : callable, optional
        The method `fit_tied_tables(tables, data, settings)`, which fits a `TiedTables` to complete rows, and returns
        its `probabilities` and `gaussian_parameters`. Structural EM prefers it to `fit`, since it builds no model.
    """

    name: str

    def assess(self, model: Model, data: Any, settings: FitSettings) -> Declined | None:
        """Decide whether the learner supports a fit. This must be fast.

        Parameters
        ----------
        model : Model
            The model to fit. For a graph, it has uniform tables and standard normals.
        data : TrainingData
            The encoded rows, which may have weights and missing values.
        settings : FitSettings
            The other arguments of `fit`.

        Returns
        -------
        Declined or None
            The reason for declining, or None to accept.
        """

    def fit(self, model: Model, data: Any, settings: FitSettings) -> tuple[Model, FitInfo]:
        """Estimate the parameters, in a fit that `assess` has accepted. No argument may be modified.

        Parameters
        ----------
        model : Model
            The model to fit.
        data : TrainingData
            The encoded rows.
        settings : FitSettings
            The other arguments of `fit`.

        Returns
        -------
        model : Model
            A new model with the same variables and labels, in the same order.
        info : FitInfo
            The report. The engine sets its `rows`, `hidden`, `given` and `backend`, and reports a failure to converge.

        Raises
        ------
        TooCostly
            If the fit exceeds a resource limit. Without `method`, the next automatic learner is then tried.
        """
