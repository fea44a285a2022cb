"""The `infer` entry point, and the `Inference` object that validates, dispatches and labels queries."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset import queries
from sepset.data.dask_frames import is_partitioned, map_partitions_lazily, materialize_frame
from sepset.errors import InvalidArgument, ModelError, NotConverged, TooCostly
from sepset.inference.auxiliary_model import AuxiliaryModelSelector
from sepset.inference.backend_selection import BackendSelector
from sepset.inference.conditional_queries import condition_likelihood, require_conditioning_variables
from sepset.inference.devices import CPU, find_backends, require_devices
from sepset.inference.explanation import Explanation
from sepset.models.base import Model
from sepset.plugin import Backend
from sepset.queries.base import Derived, Query
from sepset.queries.rows import OnImpossible, average_feature_counts, require_features
from sepset.registry import get_registry
from sepset.results import Assignment, Counts, Distribution, Info, Marginals, Number, Ranking, Traces
from sepset.runtime.budget import Budget, limit_time_fraction
from sepset.runtime.options import RESOURCE_OPTIONS, Options
from sepset.runtime.resources import get_usable_memory
from sepset.utils.formatting import format_byte_size
from sepset.utils.names import format_values, suggestion
from sepset.utils.typing import Name

if TYPE_CHECKING:
    import pandas as pd

type RawEvidence = Mapping[Any, Any] | None
type Variables = Name | Iterable[Name]

_PER_ROW_QUERY_TYPES = (queries.PredictProba, queries.Predict, queries.LogLikelihood)
_MIN_SOLVER_TIME_FRACTION = 0.1
"""The fraction of `time_limit` that the solver gets even if labeling the result is expected to take longer."""
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))


def infer(model: Model, backend: str | None = None, *, approximate: bool = False, **options: Any) -> Inference:
    """Create an object that answers queries about a model.

    Parameters
    ----------
    model : Model
        The model to query.
    backend : str, optional
        The name of the backend for all queries, which may be approximate. By default, each query goes to the exact
        backend with the lowest estimated cost. `backends` lists the names.
    approximate : bool, default False
        Whether a query may go to an approximate backend if its exact answer would take over about a second, or over
        40% of `time_limit`.
    **options
        The options below, and any that a specific backend defines, such as `chains`, `damping` or `start`.

    Other Parameters
    ----------------
    memory_limit : float, optional
        The bytes that one query may allocate, excluding its input and result. By default, half of the usable memory.
    threads : int, optional
        The number of threads, which does not affect results. By default, the number of usable cores.
    device : str, default "cpu"
        "cuda" lets a GPU answer the queries that it can, and that are large enough to gain from it.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Other processes or machines for frames, samplers and sliced plans.
    seed : int, optional
        The seed of samplers and searches, and the default seed of `Inference.sample`.
    time_limit : float, optional
        The seconds that each query may take.
    samples, iterations : int, optional
        The number of draws or iterations of an approximate backend.
    tolerance : float, optional
        The convergence threshold of an approximate backend. For a sampler, it is the largest standard error of a
        probability, by default 0.005.

    Returns
    -------
    Inference
        An object with a method for each query. It caches plans, so reuse it for further queries.

    Raises
    ------
    ModelError
        If `model` is not a `Model`.
    InvalidArgument
        If `backend` is unknown, an option is invalid, or no candidate backend accepts an option.
    Unsupported
        If `device` is not available.

    Examples
    --------
    >>> import sepset as ss
    >>> inference = ss.infer(ss.examples.student())
    >>> posterior = inference.marginals({"L": "l0", "S": "s1"})
    >>> round(posterior["I"]["i1"], 4)
    0.7226
    >>> inference.mpe({"L": "l0", "S": "s1"})["I"]
    'i1'
    """
    return Inference(model, backend, approximate, options)


class Inference:
    """An object that answers queries about one model. Create it with `infer`.

    It caches plans and backend selections. It is thread-safe, and remains usable after `fork`.

    Evidence maps each observed variable to a label, a `OneOf` or a `Likelihood`; a continuous variable to a number;
    and a plate variable to an array. None and NaN mean that the variable is unobserved.

    Parameters
    ----------
    model : Model
        The model to query.
    backend : str or None
        The name of the backend, or None to select one for each query.
    approximate : bool
        Whether a costly query may go to an approximate backend.
    options : dict
        The keyword options of `infer`.

    Attributes
    ----------
    model : Model
        The queried model.

    Notes
    -----
    Every query method can raise these exceptions:

    - `EvidenceError`, if a name, a label or a frame is invalid for the model;
    - `ImpossibleEvidence`, if a posterior is requested under evidence of probability zero;
    - `TooCostly`, if no plan satisfies the memory and time limits;
    - `Unsupported`, if no backend supports the query or an argument is invalid;
    - `NotConverged`, if an estimate does not reach its tolerance. If `samples`, `iterations` or `time_limit` is set,
      the estimate is returned with a warning instead.
    """

    def __init__(self, model: Model, backend: str | None, approximate: bool, options: dict[str, Any]) -> None:
        if not isinstance(model, Model):
            raise ModelError(f"model must be a Model, but got a {type(model).__name__}. Load a file with ss.read.")
        candidates = _get_candidate_backends(backend, options.get("device"))
        if options:
            _require_known_options(options, candidates)
        self._constructor_arguments = (model, backend, approximate, options)
        selector_class = BackendSelector if model.auxiliary_model is None else AuxiliaryModelSelector
        self._set_selector(selector_class(model, Options(options, backend, approximate), candidates))

    def marginals(self, evidence: RawEvidence = None, variables: Variables | None = None) -> Marginals:
        """Compute the posterior marginal distribution of each variable.

        Parameters
        ----------
        evidence : mapping, optional
            The observations, by variable name.
        variables : name or iterable of names, optional
            The query variables. By default, all variables.

        Returns
        -------
        Marginals
            A mapping from each variable to its distribution.
        """
        return self._answer_query(queries.Marginals(evidence, variables))

    def joint(self, variables: Variables, evidence: RawEvidence = None) -> Distribution:
        """Compute the joint posterior distribution of several variables.

        Parameters
        ----------
        variables : name or iterable of names
            The query variables, which must be all discrete or all continuous.
        evidence : mapping, optional
            The observations, by variable name.

        Returns
        -------
        Distribution or JointDensity
            The distribution, with its axes in the order of `variables`.
        """
        return self._answer_query(queries.Joint(variables, evidence))

    def log_evidence(self, evidence: RawEvidence = None) -> Number:
        """Compute the log probability of the evidence.

        Parameters
        ----------
        evidence : mapping, optional
            The observations, by variable name.

        Returns
        -------
        Number
            The natural logarithm, which is -inf for impossible evidence.
        """
        return self._answer_query(queries.LogEvidence(evidence))

    def log_partition(self, evidence: RawEvidence = None) -> Number:
        """Compute log Z, the log of the factor product summed over all assignments and weighted by the evidence.

        Parameters
        ----------
        evidence : mapping, optional
            The observations, by variable name.

        Returns
        -------
        Number
            The natural logarithm, which is -inf for impossible evidence.
        """
        return self._answer_query(queries.LogPartition(evidence))

    def mpe(self, evidence: RawEvidence = None) -> Assignment:
        """Find the most probable explanation, which is the most probable assignment of all variables.

        Parameters
        ----------
        evidence : mapping, optional
            The observations, by variable name.

        Returns
        -------
        Assignment
            A mapping from each variable to its label. Ties are broken arbitrarily but deterministically.
        """
        return self._answer_query(queries.MPE(evidence))

    def top(self, count: int, evidence: RawEvidence = None) -> Ranking:
        """Find the most probable assignments of all variables.

        Parameters
        ----------
        count : int
            The number of assignments.
        evidence : mapping, optional
            The observations, by variable name.

        Returns
        -------
        Ranking
            The assignments, best first. There are fewer than `count` if fewer have nonzero probability.
        """
        return self._answer_query(queries.Top(count, evidence))

    def marginal_map(self, variables: Variables, evidence: RawEvidence = None) -> Assignment:
        """Find the most probable assignment of some variables, with the others summed out.

        Parameters
        ----------
        variables : name or iterable of names
            The variables to maximize over.
        evidence : mapping, optional
            The observations, by variable name.

        Returns
        -------
        Assignment
            A mapping from each of `variables` to its label.
        """
        return self._answer_query(queries.MarginalMAP(variables, evidence))

    def sample(
        self, count: int, evidence: RawEvidence = None, *, variables: Variables | None = None, seed: int | None = None
    ) -> pd.DataFrame:
        """Draw equally weighted samples from the posterior.

        Parameters
        ----------
        count : int
            The number of draws.
        evidence : mapping, optional
            The observations, by variable name.
        variables : name or iterable of names, optional
            The variables to return. By default, all variables.
        seed : int, optional
            The seed of the random number generator. By default, the `seed` option of `infer`.

        Returns
        -------
        pandas.DataFrame
            A row for each draw. The columns of discrete variables are categorical.
        """
        return self._answer_query(queries.Sample(count, evidence, self._resolve_seed(seed), variables))

    def trace(
        self, count: int, evidence: RawEvidence = None, *, variables: Variables | None = None, seed: int | None = None
    ) -> Traces:
        """Record successive states of each Markov chain, after its warm-up.

        Parameters
        ----------
        count : int
            The number of states of each chain.
        evidence : mapping, optional
            The observations, by variable name.
        variables : name or iterable of names, optional
            The variables to return. By default, all variables.
        seed : int, optional
            The seed of the random number generator. By default, the `seed` option of `infer`.

        Returns
        -------
        Traces
            The state indices of each variable, with shape (chain_count, count). `to_arviz` converts them for ArviZ.
        """
        return self._answer_query(queries.Trace(count, evidence, self._resolve_seed(seed), variables))

    def predict_proba(self, frame: pd.DataFrame, target: Name, *, impossible: OnImpossible = "raise") -> pd.DataFrame:
        """Compute the posterior of one variable given each row of a frame.

        Parameters
        ----------
        frame : DataFrame
            A pandas, Dask, polars or PyArrow frame. Each row is a set of evidence, and may have missing values.
        target : str or int
            The variable to predict. Its own column is not used as evidence.
        impossible : {"raise", "nan"}, default "raise"
            Whether a row with probability zero raises `ImpossibleEvidence` or gives a missing value.

        Returns
        -------
        DataFrame
            A frame from the same library, with a column for each label. For a continuous target, the columns are
            `mean` and `sd`.
        """
        return self.run(queries.PredictProba(frame, target, impossible))

    def predict(self, frame: pd.DataFrame, target: Name, *, impossible: OnImpossible = "raise") -> pd.Series[Any]:
        """Predict one variable from each row of a frame.

        Parameters
        ----------
        frame : DataFrame
            A pandas, Dask, polars or PyArrow frame. Each row is a set of evidence, and may have missing values.
        target : str or int
            The variable to predict. Its own column is not used as evidence.
        impossible : {"raise", "nan"}, default "raise"
            Whether a row with probability zero raises `ImpossibleEvidence` or gives a missing value.

        Returns
        -------
        Series
            The most probable label for each row, or the posterior mean of a continuous target. If `frame` has a column
            of the target, the labels have its dtype where that is lossless.
        """
        return self.run(queries.Predict(frame, target, impossible))

    def log_likelihood(self, frame: pd.DataFrame) -> pd.Series[float]:
        """Compute the log probability of each row of a frame.

        Parameters
        ----------
        frame : DataFrame
            A pandas, Dask, polars or PyArrow frame. Each row is a set of evidence, and may have missing values.

        Returns
        -------
        Series
            The natural logarithms, with -inf for rows that have probability zero.
        """
        return self.run(queries.LogLikelihood(frame))

    def expected_counts(self, evidence: RawEvidence | pd.DataFrame = None, weights: Any = None) -> Counts:
        """Compute the joint posterior of each factor's variables, or its weighted sum over the rows of a frame.

        Parameters
        ----------
        evidence : mapping or DataFrame, optional
            One set of evidence, or a frame with a set of evidence in each row.
        weights : array_like of shape (row_count,), optional
            The finite, non-negative weight of each row of a frame, by default 1.

        Returns
        -------
        Counts
            A sequence with a factor of expected counts for each of `model.factors`.
        """
        if is_partitioned(evidence):
            return self._count_partitions(evidence, weights)[0]
        return self._answer_query(self._build_counts_query(evidence, weights).basis())

    def feature_counts(self, evidence: RawEvidence | pd.DataFrame = None, weights: Any = None) -> pd.Series[float]:
        """Compute the posterior expectation of each feature of a `LogLinear` model.

        Parameters
        ----------
        evidence : mapping or DataFrame, optional
            One set of evidence, or a frame with a set of evidence in each row.
        weights : array_like of shape (row_count,), optional
            The finite, non-negative weight of each row of a frame, by default 1.

        Returns
        -------
        pandas.Series
            The expectation of each feature. For a frame, it is the weighted mean over the rows.

        Raises
        ------
        Unsupported
            If the model is not a `LogLinear` model.
        """
        if is_partitioned(evidence):
            model = require_features(self.model)
            return average_feature_counts(model, *self._count_partitions(evidence, weights))
        return self._answer_query(self._build_counts_query(evidence, weights))

    def run[Result](self, query: Query[Result]) -> Result:
        """Answer a query object.

        Parameters
        ----------
        query : Query
            A query from `sepset.queries` or from a plugin. It is not modified.

        Returns
        -------
        object
            The result of the query. Per-row results for a Dask DataFrame are lazy.
        """
        if isinstance(query, _PER_ROW_QUERY_TYPES) and is_partitioned(query.frame):
            answer_partition = partial(_answer_partition, query.replace(frame=None))
            lazy_result: Result = map_partitions_lazily(
                self._selector, answer_partition, query.frame, self.model.domain
            )
            return lazy_result
        return self._answer_query(query if isinstance(query, Derived) else _copy_query(query))

    def explain(self, query: Query[Any] | None = None) -> Explanation:
        """Report which backend would answer a query, without answering it.

        Parameters
        ----------
        query : Query, optional
            The query. By default, the marginals of all variables.

        Returns
        -------
        Explanation
            An object that prints as a table. It has the selected `backend`, its `cost`, and `verdicts`, which states
            for each backend why it is or is not selected.
        """
        backend_query: Query[Any]
        if query is None:
            backend_query = queries.Marginals()
        elif isinstance(query, Derived):
            backend_query = query.basis()
        else:
            backend_query = _copy_query(query)
        backend_query.check(self.model)
        return self._selector.explain(backend_query)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the constructor's arguments without the executor, which belongs to this process."""
        model, backend, approximate, options = self._constructor_arguments
        return Inference, (model, backend, approximate, options | {"executor": None})

    def __repr__(self) -> str:
        return f"<Inference on {self.model!r}>"

    def _set_selector(self, selector: BackendSelector | AuxiliaryModelSelector) -> None:
        self.model = selector.model
        self._selector = selector
        self._has_time_limit = selector.options.get("time_limit") is not None
        self._is_conditional = self.model.fit_info is not None and bool(self.model.fit_info.given)

    def _resolve_seed(self, seed: int | None) -> int | None:
        return self._selector.options.get("seed") if seed is None else seed

    def _build_counts_query(self, evidence: Any, weights: Any) -> queries.FeatureCounts:
        local_data = materialize_frame(evidence, self._selector.options, weights)
        return queries.FeatureCounts(local_data.frame, *local_data.companion_values)

    def _count_partitions(self, frame: Any, weights: Any) -> tuple[Counts, float]:
        """Return the expected counts of a Dask frame and its total weight, and report a failure to converge."""
        from sepset.inference.partitioned_counts import count_partitions

        solve_query = partial(_solve_partition_query, self._selector)
        counts, total_weight = count_partitions(self.model, solve_query, frame, weights, self._selector.options)
        if not counts.info.converged:
            self._report_nonconvergence(counts, counts.info)
        return counts, total_weight

    def _start_time_limit(self) -> AbstractContextManager[object]:
        """Return a new budget if there is a time limit and none is active. It covers selection and all subqueries."""
        if self._has_time_limit and Budget.get_current() is None:
            return self._selector.options.create_budget()
        return nullcontext()

    def _answer_query[Result](self, query: Query[Result]) -> Result:
        """Answer an unchecked query, which may be modified, and report a failure to converge."""
        result, info = self._derive_result(query) if isinstance(query, Derived) else self._solve_query(query)
        if not info.converged:
            self._report_nonconvergence(result, info)
        return result

    def _derive_result[Result](self, query: Derived[Result]) -> tuple[Result, Info]:
        """Compute a derived query from its subqueries.

        A subquery that has not converged raises no error, so that `NotConverged.partial` is the requested result.
        """
        subquery_infos: list[Info] = []
        if self._is_conditional:
            query = condition_likelihood(query)

        def run_subquery(subquery: Query[Any]) -> Any:
            if isinstance(subquery, Derived):
                subquery_result, subquery_info = self._derive_result(subquery)
            else:
                subquery_result, subquery_info = self._solve_query(_copy_query(subquery))
            subquery_infos.append(subquery_info)
            return subquery_result

        with self._start_time_limit():
            result = query.derive(self.model, run_subquery)
        info = result.attrs.get("info") if hasattr(result, "attrs") else getattr(result, "info", None)
        if isinstance(info, Info):
            return result, info
        # The result has no metadata, so report the first unconverged subquery, if there is one.
        return result, min(subquery_infos, key=attrgetter("converged"), default=Info("", True))

    def _solve_query[Result](self, query: Query[Result]) -> tuple[Result, Info]:
        """Check `query` in place, answer it with the selected backend, and label the value."""
        model = self.model
        query.check(model)
        if self._is_conditional:
            require_conditioning_variables(model, query)
        result_bytes = query.estimate_result_bytes(model)
        if result_bytes and result_bytes > get_usable_memory() / 2:
            raise TooCostly(
                f"The result would take {format_byte_size(result_bytes)}, over half of the memory. "
                "Split the query into smaller ones."
            )
        if self._has_time_limit:
            labeling_fraction = query.estimate_labeling_seconds(model) / self._selector.options.get("time_limit")
            solver_fraction = max(1 - labeling_fraction, _MIN_SOLVER_TIME_FRACTION)
            with self._start_time_limit(), limit_time_fraction(solver_fraction):
                value, info = self._selector.solve(query)
        else:
            value, info = self._selector.solve(query)
        return query.label(model, value, info), info

    def _report_nonconvergence(self, result: Any, info: Info) -> None:
        """Warn if the user has set a budget, and otherwise raise `NotConverged`."""
        diagnostics = _format_diagnostics(info)
        if not self._selector.options.has_budget:
            raise NotConverged(
                f"The estimate of {info.backend!r} has not converged{diagnostics}; it is in this error's .partial. "
                "Set samples, iterations or time_limit to increase the budget, or to accept the estimate.",
                result,
            )
        warnings.warn(
            f"The estimate of {info.backend!r} has not converged within the budget{diagnostics}.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )


def _answer_partition[Result](
    query: Query[Result], selector: BackendSelector | AuxiliaryModelSelector, partition: Any
) -> Result:
    """Answer `query` for one Dask partition. A deserialized `selector` has its backends, and uses one thread."""
    inference = Inference.__new__(Inference)
    inference._set_selector(selector)
    return inference.run(query.replace(frame=partition))


def _solve_partition_query[Result](
    selector: BackendSelector | AuxiliaryModelSelector, query: Query[Result]
) -> tuple[Result, Info]:
    """Answer `query`, whose frame is one Dask partition, whether or not it converges."""
    inference = Inference.__new__(Inference)
    inference._set_selector(selector)
    return inference._solve_query(query)


def _format_diagnostics(info: Info) -> str:
    """Format the reason or the statistics of an unconverged estimate, as a suffix for a message."""
    if info.reason is not None:
        return f", because {info.reason}"
    max_stderr = None if info.stderr is None or not np.size(info.stderr) else np.max(info.stderr)
    statistics = {"standard error": max_stderr, "effective sample size": info.ess, "R-hat": info.rhat}
    descriptions = []
    for name, value in statistics.items():
        if value is not None:
            decimal_count = 0 if value >= 100 else 3
            descriptions.append(f"{name} {value:,.{decimal_count}f}")
    return f" ({', '.join(descriptions)})" if descriptions else ""


def _copy_query[Result](query: Query[Result]) -> Query[Result]:
    if not isinstance(query, Query):
        raise InvalidArgument(f"Expected a query, such as ss.queries.Marginals(evidence), but got {query!r}.")
    return query.replace()


def _get_candidate_backends(backend_name: str | None, device: Any) -> dict[str, Backend]:
    """Validate `backend_name` and `device`, and return the backends that may answer."""
    registry = get_registry()
    if backend_name is not None and (not isinstance(backend_name, str) or backend_name not in registry.backends):
        valid_names = list(registry.backends)
        raise InvalidArgument(
            f"There is no backend {backend_name!r}. The backends are {format_values(valid_names)}."
            f"{suggestion(backend_name, valid_names)}{registry.format_load_failures()}"
        )
    require_devices(backend_name, device)
    return find_backends(backend_name, device or CPU)


def _require_known_options(options: Mapping[str, Any], candidates: Mapping[str, Backend]) -> None:
    """Raise `Unsupported` for an option that none of `candidates` accepts."""
    accepted_names = set(RESOURCE_OPTIONS)
    for backend in candidates.values():
        accepted_names.update(getattr(backend, "options", ()))
    for name in options:
        if name not in accepted_names:
            valid_names = sorted(accepted_names)
            hint = suggestion(name, [*valid_names, "approximate", "backend"])
            raise InvalidArgument(
                f"None of the backends {format_values(list(candidates))} takes the option {name!r}. "
                f"They take {format_values(valid_names)}.{hint}"
            )
