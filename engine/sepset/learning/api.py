"""The entry point `fit`: validation of its arguments, and dispatch to a learner."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.states import States
from sepset.errors import EvidenceError, InvalidArgument, ModelError, NotConverged
from sepset.graphs.structure import Structure
from sepset.inference.api import Inference
from sepset.inference.devices import require_devices
from sepset.learning.expectation.backend_engines import EngineLog, build_backend_options
from sepset.learning.parameters.selection import get_learner, run_learner
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.table_validation import as_table, require_valid_weights
from sepset.plugin import FitSettings
from sepset.registry import get_registry
from sepset.runtime.job_threads import share_threads
from sepset.runtime.options import Options, validate_integer, validate_non_negative
from sepset.utils.names import suggestion
from sepset.utils.typing import Flags, Name

if TYPE_CHECKING:
    from sepset.data.training_data import TrainingData

_DEFAULT_L2_PER_PRIOR = 0.1  # a weak penalty, which keeps undirected parameters finite


def fit(
    structure: Any,
    frame: Any,
    prior: float | Mapping[Any, Any] = 1.0,
    *,
    weights: Any = None,
    states: States | None = None,
    continuous: Iterable[Name] = (),
    conditionals: Mapping[Name, Callable[..., Any]] | None = None,
    fixed: Iterable[Name] = (),
    update: bool = False,
    given: Iterable[Name] = (),
    l1: float | None = None,
    l2: float | None = None,
    method: str | None = None,
    backend: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    restarts: int = 8,
    min_sd: float = 1e-10,
    seed: int | None = 0,
    iterations: int | None = None,
    tolerance: float | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    threads: int | None = None,
    device: str | None = None,
    executor: Any = None,
    **learner_options: Any,
) -> Any:
    """Estimate the parameters of a model or a graph from data.

    Missing values and hidden variables are marginalized, and no row is dropped. A Bayesian network is fitted by
    counting or by EM. Undirected models, chain graphs and conditional fits use L-BFGS.

    Parameters
    ----------
    structure : Model, networkx graph, Structure or list of edges
        The form of the result. The parameters of a model are only a starting point.
    frame : DataFrame, dict or ndarray
        The data: a pandas or Dask DataFrame, the evidence on a model with plates, or an array of labelings of a
        `PairwiseMRF`. The rows of a Dask DataFrame stay on its workers.
    prior : float or dict, default 1.0
        A pseudo-count for each table entry; 0 gives maximum likelihood. For a Gaussian, it is the number of pseudo-rows
        that shrink a small or tied cell toward the pooled variance. A dict maps variables to a number, a row or a
        table, with 1 for the other variables.
    weights : array_like, optional
        One nonnegative weight for each row. A weight of 3 counts as three rows.
    states : dict, optional
        For a graph, the labels of discrete variables, by name. The others are inferred from their columns.
    continuous : iterable of names, optional
        For a graph, the variables to treat as continuous, such as measurements that are recorded as integers.
    conditionals : dict, optional
        For a directed graph, the class of some variables' conditionals, such as a plugin's. Each is called as
        `cls(variable, parents=...)`, and also with `states=` if it has that parameter.
    fixed : iterable of names, optional
        The variables of a `BayesianNetwork` whose conditionals are not changed.
    update : bool, default False
        Whether to include the sufficient statistics of the model's previous fits.
    given : iterable of names, optional
        The conditioning variables. The fit then maximizes the conditional likelihood of the other variables.
    l1 : float, optional
        The coefficient of the penalty `|w|` on each undirected parameter w. The default is 0.
    l2 : float, optional
        The coefficient of the penalty w^2 / 2. The default is `prior` / 10, or 0 if `l1` is given.
    method : str, optional
        The name of a learner: "em", "likelihood", "pseudo-likelihood", or one from a plugin. By default, the fit
        maximizes the likelihood, or the pseudo-likelihood of an undirected model if the likelihood is not affordable.
    backend : str, optional
        The name of the backend that computes expected counts, which may be approximate. By default, they are exact.
    backend_options : dict, optional
        The options of that backend, as for `infer`. Its limits and its seed default to those of the fit.
    restarts : int, default 8
        The number of additional random starts if a variable is hidden.
    min_sd : float, default 1e-10
        The minimum sd of a Gaussian, as a fraction of the sd of its column.
    seed : int or None, default 0
        The seed for random starts and for imputation.
    iterations : int, optional
        The maximum number of iterations. A fit that reaches it returns with a warning.
    tolerance : float, optional
        The gain per observed value below which the fit has converged. The default is 1e-9.
    time_limit : float, optional
        A limit in seconds. A fit that reaches it returns with a warning.
    memory_limit : float, optional
        A limit in bytes, as for `infer`.
    threads : int, optional
        The number of threads, as for `infer`.
    device : str, default "cpu"
        "cuda" lets a GPU compute the expected counts of discrete variables, if it is faster than the CPU.
    executor : concurrent.futures.Executor or Dask client, optional
        The executor that reads a Dask DataFrame, and on which long passes over other data run.
    **learner_options
        The options that a plugin's learner declares.

    Returns
    -------
    Model
        A new model, whose `fit_info` reports the method, the convergence and the log-likelihood. A directed graph
        gives a `BayesianNetwork`, an undirected graph a `MarkovNetwork`, and a mixed graph a `ChainGraph`.

    Raises
    ------
    ModelError
        If the structure or the prior is invalid.
    EvidenceError
        If the data are empty, have an unknown label, or have a column whose type is ambiguous.
    ImpossibleEvidence
        If a row has probability zero under fixed conditionals or hard constraints.
    TooCostly
        If a table is too large, or marginalizing the missing values exceeds the limits on memory or operations.
    NotConverged
        If the fit does not converge, and neither `iterations` nor `time_limit` is set.
    Unsupported
        If an option is invalid, no learner accepts the fit, or the backend cannot compute expected counts.

    Examples
    --------
    >>> import pandas as pd
    >>> import sepset as ss
    >>> frame = pd.DataFrame({"Rain": ["no", "no", "no", "yes"], "Grass": ["dry", "dry", "wet", "wet"]})
    >>> model = ss.fit([("Rain", "Grass")], frame, prior=0)
    >>> model.tables[0].tolist()
    [[0.75, 0.25]]
    >>> model.fit_info.method
    'counting'
    """
    resource_options = {
        "time_limit": time_limit,
        "memory_limit": memory_limit,
        "threads": threads,
        "executor": executor,
        "device": device,
    }
    _require_known_learner_options(learner_options, backend)
    options = Options(
        {"seed": seed, "iterations": iterations, "tolerance": tolerance, **resource_options, **learner_options}
    )
    with options.create_budget(), share_threads(options.threads):
        model, data = _prepare_model_and_data(structure, frame, weights, states, continuous, conditionals, options)
        if update and model.fit_info is None:
            raise InvalidArgument(
                "update=True needs a model that ss.fit has returned. To give weight to other parameters, use prior=."
            )
        _validate_backend(model, backend, backend_options)
        require_devices(backend, device)
        optional_arguments = {"l1": l1, "l2": l2, "backend": backend, **learner_options}
        prior = _validate_prior(prior)
        if l2 is None:
            prior_strength = 1.0 if isinstance(prior, dict) else prior
            l2 = _DEFAULT_L2_PER_PRIOR * prior_strength if l1 is None else 0.0
        settings = FitSettings(
            options=options,
            prior=prior,
            l1=validate_non_negative("l1", l1 or 0.0),
            l2=validate_non_negative("l2", l2),
            given=tuple(model.domain.get_indices(given)),
            fixed=tuple(model.domain.get_indices(fixed)),
            method=None if method is None else get_learner(method).name,
            restarts=validate_integer("restarts", restarts, 0),
            min_sd=validate_non_negative("min_sd", min_sd),
            previous_fit=model.fit_info if update else None,
            has_initial_parameters=model is structure,
            backend=backend,
            backend_options=backend_options,
        )
        optional_arguments |= {
            "given": settings.given or None,
            "fixed": settings.fixed or None,
            "update": update or None,
        }
        requested_options = tuple(name for name, value in optional_arguments.items() if value is not None)
        fitted_model = fit_training_data(model, data, settings._replace(requested_options=requested_options))
    _report_nonconvergence(fitted_model, settings)
    return fitted_model


def fit_training_data(model: Model, data: TrainingData | ShardedData, settings: FitSettings) -> Any:
    """Return a copy of `model` that is fitted to encoded data and has a `fit_info`, whether or not it converged."""
    is_given = np.zeros(len(model.domain), np.bool_)
    is_given[list(settings.given)] = True
    if is_given.all():
        raise InvalidArgument("given= lists every variable, so there is nothing to fit. Omit those to be predicted.")
    data = ShardedData.from_rows(data, settings.options)
    is_hidden = data.summary.is_hidden
    if is_hidden.all():
        raise EvidenceError("Every value is missing, so there is nothing to learn from.")
    supports_fixed = isinstance(model, BayesianNetwork) and settings.has_initial_parameters and not settings.given
    if settings.fixed and not supports_fixed:
        raise InvalidArgument("fixed= requires a BayesianNetwork as the structure, and a fit without given=.")
    previous_fit = settings.previous_fit
    if previous_fit and (previous_fit.statistics is None or settings.given):
        raise InvalidArgument(
            "update=True needs sufficient statistics, which conditional and pseudo-likelihood fits and those of some "
            "plugins do not have. Fit all rows together."
        )
    fitted_model, info = run_learner(model, data, settings)
    previous_weight = previous_fit.rows if previous_fit else 0
    vars(fitted_model)["fit_info"] = replace(
        info,
        rows=data.summary.total_weight + previous_weight,
        exact=info.exact and (previous_fit is None or previous_fit.exact),
        hidden=_select_variable_names(model, is_hidden),
        given=_select_variable_names(model, is_given),
    )
    return fitted_model


def _report_nonconvergence(fitted_model: Model, settings: FitSettings) -> None:
    """If the fit has not converged, warn if the caller set a budget, and otherwise raise `NotConverged`."""
    info = fitted_model.fit_info
    assert info is not None
    if info.converged:
        return
    has_budget = settings.options.has_budget
    if settings.options.cache.get_entry(EngineLog).converged:
        message = f"The fit has not converged in {info.iterations:,} iterations."
        remedy = "Set iterations or time_limit"
    else:
        message = f"The fit has not converged, because the estimates of {info.backend!r} did not reach their tolerance."
        remedy = "Set samples, iterations or time_limit in backend_options"
        has_budget |= build_backend_options(settings).has_budget
    if not has_budget:
        raise NotConverged(
            f"{message} The model is in this error's .partial. {remedy} to run longer, or to accept an unconverged "
            "result.",
            fitted_model,
        )
    warnings.warn(message, stacklevel=3)


def _require_known_learner_options(learner_options: Mapping[str, Any], backend: Any) -> None:
    """Raise `InvalidArgument` for a keyword argument of `fit` that no registered learner declares."""
    registry = get_registry()
    for name in learner_options:
        declared_names = {
            option for learner in registry.learners.values() for option in getattr(learner, "options", ())
        }
        if name in declared_names:
            continue
        if name in getattr(registry.backends.get(str(backend)), "options", ()):
            hint = f" Pass it to the backend as backend_options={{{name!r}: {learner_options[name]!r}}}."
        else:
            hint = suggestion(name, sorted({*declared_names, *inspect.signature(fit).parameters} - {"learner_options"}))
        raise InvalidArgument(
            f"Neither fit nor any learner takes the option {name!r}.{hint}{registry.format_load_failures()}"
        )


def _validate_backend(model: Model, backend: Any, backend_options: Any) -> None:
    """Raise `InvalidArgument` unless `backend` is None or a registered name, and it accepts `backend_options`."""
    if not isinstance(backend_options, Mapping | None):
        raise InvalidArgument(f"backend_options must be a dict, but got {backend_options!r}.")
    if backend is not None:
        Inference(model, backend, False, dict(backend_options or {}))
    elif backend_options:
        raise InvalidArgument(f"backend_options={backend_options!r} needs backend=, the name of the backend.")


def _prepare_model_and_data(
    structure: Any,
    frame: Any,
    weights: Any,
    states: States | None,
    continuous: Iterable[Name],
    conditionals: Any,
    options: Options,
) -> tuple[Model, ShardedData]:
    """Return the model to fit and the encoded rows. For a graph, the columns determine the variables' labels."""
    from sepset.data.training_input import encode_sharded_input
    from sepset.learning.conditional_classes import add_implied_declarations, validate_conditional_classes
    from sepset.learning.default_model import build_default_model

    if hasattr(structure, "columns"):
        raise ModelError("fit takes the structure first, and then the frame. ss.learn_structure(frame) finds one.")
    if isinstance(structure, Model):
        domain = structure.domain
        if states or conditionals or set(domain.get_indices(continuous)) - set(np.flatnonzero(domain.sizes == 0)):
            raise InvalidArgument(
                "A model declares its own variables, which states=, continuous= and conditionals= cannot change. "
                "Fit model.graph instead."
            )
        _, data = encode_sharded_input(frame, weights, options, domain)
        return structure, data
    graph = structure if isinstance(structure, Structure) else Structure(structure)
    is_directed = structure.is_directed() if hasattr(structure, "is_directed") else True
    classes = None
    if conditionals is not None:
        classes = validate_conditional_classes(conditionals, graph.variables)
        states, continuous = add_implied_declarations(classes, states, continuous)
    domain, data = encode_sharded_input(frame, weights, options, graph.variables, states, continuous)
    return build_default_model(domain, graph.mixed_graph, is_directed, classes), data


def _validate_prior(prior: Any) -> Any:
    """Return `prior` as a nonnegative number, or as a dict of nonnegative arrays."""
    if not isinstance(prior, Mapping):
        return validate_non_negative("prior", prior)
    tables = {name: as_table(value, f"the prior of {name!r}") for name, value in prior.items()}
    for name, table in tables.items():
        require_valid_weights(table, f"the prior of {name!r}")
    return tables


def _select_variable_names(model: Model, variable_mask: Flags) -> tuple[Name, ...]:
    """Return the names that `variable_mask` selects. A plate's variable is listed if all its members are selected."""
    plate_variables = getattr(model.domain, "variables_by_name", None)
    if plate_variables is None:
        return tuple(model.domain.variables[index] for index in np.flatnonzero(variable_mask).tolist())
    return tuple(
        name for name, variable in plate_variables.items() if variable_mask[variable.start : variable.stop].all()
    )
