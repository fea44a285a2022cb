"""Abstract asv benchmarks, each of which times plugins of one kind on the workloads that they accept."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

from sepset import queries
from sepset.benchmarking.workloads import FIT_WORKLOADS, QUERY_WORKLOADS, STRUCTURE_WORKLOADS, Workload
from sepset.errors import InvalidArgument, NotConverged, TooCostly, Unsupported
from sepset.inference.api import infer
from sepset.learning.api import fit
from sepset.learning.structure.api import learn_structure
from sepset.registry import backends, get_registry
from sepset.runtime.options import RESOURCE_OPTIONS
from sepset.sampling.checked_samplers import SamplerOutputError
from sepset.utils.names import format_values

_MAX_EXACT_OPERATIONS = 1e10
_DEFAULT_STOPPING_OPTIONS = {"samples": 3200, "iterations": 50, "tolerance": 0.05}
"""A backend gets the first of these that it accepts."""
_STOPPING_OPTIONS = (*_DEFAULT_STOPPING_OPTIONS, "time_limit")
_SEARCH_QUERY_TYPES = (queries.MPE, queries.Top, queries.MarginalMAP)  # `samples` does not limit a search


class _PluginBenchmark(ABC):
    """A benchmark whose asv parameters are each of `names` and each of `workloads`.

    asv ignores abstract classes, so only a subclass that defines `names` is discovered.
    """

    workloads: ClassVar[Mapping[str, Workload]]
    options: ClassVar[Mapping[str, Any]] = {}
    params: ClassVar[tuple[list[str | None], list[str]]]
    param_names: ClassVar[tuple[str, str]]
    rounds = 1
    repeat = (3, 10, 1.0)
    timeout = 300.0  # seconds, including the compilation of kernels

    _job: Callable[[], Any] | None = None
    _job_key: tuple[str | None, str] | None = None

    @property
    @abstractmethod
    def names(self) -> Iterable[str | None]:
        """The names of the plugins to time. None stands for Sepset's default."""

    def __init_subclass__(cls) -> None:
        names: Any = cls.names
        if isinstance(names, str):
            raise InvalidArgument(f"{cls.__name__}.names must be a list of names, such as [{names!r}].")
        if not isinstance(names, property):
            cls.params = (list(names), list(cls.workloads))

    def setup(self, name: str | None, workload: str) -> None:
        """Build the workload, and run it once so that compilation is not timed.

        Parameters
        ----------
        name : str or None
            The name of the plugin.
        workload : str
            A key of `workloads`.

        Raises
        ------
        NotImplementedError
            If the plugin declines the workload. asv then skips the benchmark.
        InvalidArgument
            If no plugin has this name.
        """
        if self._job_key == (name, workload):  # asv calls `setup` before each sample
            return
        self._require_registered_name(name)
        selected_workload = self.workloads[workload]
        inputs = selected_workload.inputs
        options = {**self.options, **selected_workload.options}
        try:
            self._job = self._create_job(name, inputs, options)
            self.run_job()
        except (TooCostly, Unsupported) as error:
            if not self._is_refusal(error):
                raise
            raise NotImplementedError(str(error)) from error
        self._job_key = (name, workload)

    def run_job(self) -> Any:
        """Run the job that `setup` has prepared. A subclass calls this in its own `peakmem_` or `track_` methods.

        Returns
        -------
        object
            The result of the query, the fit or the search, whether or not it has converged.
        """
        assert self._job is not None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not converged", UserWarning)
            try:
                return self._job()
            except NotConverged as error:
                if error.partial is None:
                    raise Unsupported(str(error)) from error
                return error.partial

    @abstractmethod
    def _create_job(self, name: str | None, inputs: Any, options: dict[str, Any]) -> Callable[[], Any]:
        """Return the function to time."""

    def _is_refusal(self, error: Exception) -> bool:
        """Return whether `error` means that the plugin does not accept the workload."""
        return True

    def _require_registered_name(self, name: str | None) -> None:
        kind = self.param_names[0]
        valid_names = list(backends().summaries_by_kind[kind])
        if name is not None and name not in valid_names:
            raise InvalidArgument(
                f"There is no {kind} {name!r}. Install its package, or use one of {format_values(valid_names)}."
                f"{get_registry().format_load_failures()}"
            )


class BackendBenchmark(_PluginBenchmark):
    """The time of backends and samplers from a model to the result of its first query.

    Unless the options say when to stop, a sampler makes 3,200 draws or sweeps, and another iterative backend 50
    iterations. A workload is skipped if the backend declines it, or estimates over 1e10 operations for an exact answer.

    Attributes
    ----------
    names : iterable of str or None
        The backends, which a subclass must define. None stands for automatic selection.
    workloads : mapping
        The `Workload` of each name, which builds a model and a query.
    options : mapping
        Keyword arguments for `infer`. Each backend gets those that it accepts.
    """

    workloads = QUERY_WORKLOADS
    param_names = ("backend", "workload")

    def time_answer(self, name: str | None, workload: str) -> None:
        """Answer the query.

        Parameters
        ----------
        name, workload : str
            The arguments of `setup`.
        """
        self.run_job()

    def _create_job(self, name: str | None, inputs: Any, options: dict[str, Any]) -> Callable[[], Any]:
        model, query = inputs
        infer(model, **options)  # this raises for an option that no backend accepts
        create_inference = partial(infer, model, name, **_select_backend_options(name, query, options))
        explanation = create_inference().explain(query)
        cost = explanation.cost
        if cost is None:
            raise Unsupported(f"No backend accepts the query: {dict(explanation.verdicts)}")
        if cost.exact and cost.operations > _MAX_EXACT_OPERATIONS:
            raise TooCostly(f"The query would take {cost.operations:.2g} operations.")
        return lambda: create_inference().run(query)

    def _is_refusal(self, error: Exception) -> bool:
        return not isinstance(error, InvalidArgument | SamplerOutputError)


def _select_backend_options(name: str | None, query: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `options` that a backend accepts, with a seed, its device and a stopping rule as defaults."""
    if name is None:
        return {"seed": 0} | options
    backend = get_registry().backends[name]
    accepted_names = {*RESOURCE_OPTIONS, *getattr(backend, "options", ())}
    values = {"seed": 0, "device": getattr(backend, "device", None)} | options
    values = {key: value for key, value in values.items() if key in accepted_names and value is not None}
    if isinstance(query, _SEARCH_QUERY_TYPES):
        accepted_names.discard("samples")
    default_keys = [key for key in _DEFAULT_STOPPING_OPTIONS if key in accepted_names]
    if default_keys and not any(key in values for key in _STOPPING_OPTIONS):
        values[default_keys[0]] = _DEFAULT_STOPPING_OPTIONS[default_keys[0]]
    return values


class LearnerBenchmark(_PluginBenchmark):
    """The time of `fit` with each parameter learner.

    Attributes
    ----------
    names : iterable of str or None
        The values of `method`, which a subclass must define. None stands for automatic selection.
    workloads : mapping
        The `Workload` of each name, which builds a structure and a frame.
    options : mapping
        Keyword arguments for `fit`.
    """

    workloads = FIT_WORKLOADS
    param_names = ("learner", "workload")

    def time_fit(self, name: str | None, workload: str) -> None:
        """Fit the parameters.

        Parameters
        ----------
        name, workload : str
            The arguments of `setup`.
        """
        self.run_job()

    def _create_job(self, name: str | None, inputs: Any, options: dict[str, Any]) -> Callable[[], Any]:
        return partial(fit, *inputs, method=name, **options)


class _StructureBenchmark(_PluginBenchmark):
    """A benchmark that passes each name to `learn_structure`, as the argument `_keyword`."""

    workloads = STRUCTURE_WORKLOADS
    _keyword: ClassVar[str]

    def time_learn_structure(self, name: str | None, workload: str) -> None:
        """Learn the graph.

        Parameters
        ----------
        name, workload : str
            The arguments of `setup`.
        """
        self.run_job()

    def _create_job(self, name: str | None, inputs: Any, options: dict[str, Any]) -> Callable[[], Any]:
        if name is not None:
            options[self._keyword] = name
        return partial(learn_structure, inputs, **options)


class ScoreBenchmark(_StructureBenchmark):
    """The time of `learn_structure` with each structure score.

    Attributes
    ----------
    names : iterable of str or None
        The values of `score`, which a subclass must define. None stands for the default.
    workloads : mapping
        The `Workload` of each name, which builds a frame.
    options : mapping
        Keyword arguments for `learn_structure`.
    """

    param_names = ("score", "workload")
    _keyword = "score"


class SearchBenchmark(_StructureBenchmark):
    """The time of `learn_structure` with each structure search.

    Attributes
    ----------
    names : iterable of str or None
        The values of `method`, which a subclass must define. None stands for the default.
    workloads : mapping
        The `Workload` of each name, which builds a frame.
    options : mapping
        Keyword arguments for `learn_structure`.
    """

    param_names = ("search", "workload")
    _keyword = "method"
