"""Selection of a registered learner for a fit, and validation of its result. This module names no learner."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sepset.data.plate_variables import PlatedDomain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import InvalidArgument, SepsetError, TooCostly, Unsupported
from sepset.learning.expectation.backend_engines import EngineLog
from sepset.models.base import Model
from sepset.models.fit_info import FitInfo
from sepset.models.sufficient_statistics import CountStatistics, NetworkStatistics
from sepset.plugin import Declined, FitSettings, Learner
from sepset.registry import get_registry
from sepset.utils.names import format_values, suggestion


def get_learner(method: Any) -> Learner:
    """Return the registered learner of this name, or raise `InvalidArgument`."""
    registry = get_registry()
    if not isinstance(method, str) or method not in registry.learners:
        valid_names = list(registry.learners)
        raise InvalidArgument(
            f"method must be one of {format_values([None, *valid_names])}, but got {method!r}."
            f"{suggestion(method, valid_names)}{registry.format_load_failures()}"
        )
    return registry.learners[method]


def run_learner(model: Model, data: TrainingData | ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
    """Fit a model with the learner that `settings.method` names, or else with the first automatic one that accepts.

    A learner calls this function to delegate a fit.

    Parameters
    ----------
    model : Model
        The model to fit.
    data : TrainingData or ShardedData
        The encoded rows.
    settings : FitSettings
        The settings that the learner receives.

    Returns
    -------
    model : Model
        The fitted model, without a `fit_info`.
    info : FitInfo
        The learner's report, whether or not it converged.

    Raises
    ------
    Unsupported
        If the named learner declines, or no automatic learner accepts.
    TooCostly
        If the fit exceeds a resource limit.
    """
    data = ShardedData.from_rows(data, settings.options)
    if settings.method is None:
        return _run_automatic_learner(model, data, settings)
    learner = get_learner(settings.method)
    rejection = _assess_learner(learner, model, data, settings)
    if rejection is not None:
        error_class = TooCostly if rejection.too_costly else InvalidArgument
        raise error_class(f"method={learner.name!r} cannot be used, because {rejection.reason}.")
    result = learner.fit(model, get_learner_data(learner, data), settings)
    return _complete_result(learner, model, settings, result)


def get_learner_data(learner: Learner, data: ShardedData) -> Any:
    """Return `data` if `learner` accepts shards, and otherwise all its rows, or raise `TooCostly`."""
    return data if getattr(learner, "sharded", False) else data.collect(f"The learner {learner.name!r}")


def iter_automatic_learners(model: Model, data: ShardedData, settings: FitSettings) -> Iterator[Learner]:
    """Yield the automatic learners that accept a fit, in the order of registration: the built-in ones are first."""
    for learner in get_registry().learners.values():
        if getattr(learner, "automatic", False) and _assess_learner(learner, model, data, settings) is None:
            yield learner


def _run_automatic_learner(model: Model, data: ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
    """Return the result of the first automatic learner that accepts the fit, and does not find it too costly."""
    cost_error = None
    for learner in iter_automatic_learners(model, data, settings):
        try:
            result = learner.fit(model, get_learner_data(learner, data), settings)
        except TooCostly as error:
            cost_error = cost_error or error
            continue
        return _complete_result(learner, model, settings, result)
    raise cost_error or _build_selection_error(model, data, settings)


def _assess_learner(learner: Learner, model: Model, data: ShardedData, settings: FitSettings) -> Declined | None:
    """Return the reason why `learner` cannot run this fit, or None if it accepts."""
    for name in settings.requested_options:
        if name not in getattr(learner, "options", ()):
            return Declined(f"it does not take {name}=")
    if model.domain.has_continuous and not getattr(learner, "continuous", False):
        return Declined("it needs discrete variables")
    try:
        learner_data = get_learner_data(learner, data)
    except TooCostly as error:
        return Declined(f"it does not accept partitions. {error}".removesuffix("."), too_costly=True)
    assessment: object = learner.assess(model, learner_data, settings)
    if assessment is None or isinstance(assessment, Declined):
        return assessment
    raise SepsetError(
        f"The assess method of the learner {learner.name!r} must return None or Declined, but returned {assessment!r}."
    )


def _build_selection_error(model: Model, data: ShardedData, settings: FitSettings) -> SepsetError:
    """Build the error for a fit that no automatic learner accepts, with the reason of every learner."""
    message = f"No learner accepts this fit of a {type(model).__name__}.{get_registry().format_load_failures()}"
    is_too_costly = False
    for learner in get_registry().learners.values():
        rejection = _assess_learner(learner, model, data, settings)
        if rejection is None:
            rejection = Declined(f"it runs only with method={learner.name!r}")
        is_too_costly |= rejection.too_costly
        message += f"\n  {learner.name}: {rejection.reason}"
    if is_too_costly:
        return TooCostly(message)
    return InvalidArgument(message) if settings.requested_options else Unsupported(message)


def _complete_result(learner: Learner, model: Model, settings: FitSettings, result: Any) -> tuple[Model, FitInfo]:
    """Return the model and the completed report in `result`, or raise an error that names the learner."""
    defect = _find_result_defect(model, result)
    if defect is None:
        fitted_model, info = result
        info = settings.options.cache.get_entry(EngineLog).amend_report(info, settings.backend)
        defect = _find_report_defect(info)
    if defect is not None:
        raise SepsetError(f"The learner {learner.name!r} returned {defect}.")
    log_likelihoods = tuple(map(float, info.log_likelihoods))
    objectives = tuple(map(float, info.objectives)) or log_likelihoods
    starts = tuple(map(float, info.starts)) or objectives[-1:]
    return fitted_model, replace(
        info,
        converged=bool(info.converged),
        exact=bool(info.exact),
        log_likelihoods=log_likelihoods,
        objectives=objectives,
        starts=starts,
    )


def _find_result_defect(model: Model, result: Any) -> str | None:
    """Describe what is invalid in the `result` of fitting `model`, or return None."""
    if not isinstance(result, tuple) or len(result) != 2:
        return f"a {type(result).__name__}, but must return a tuple of a Model and a FitInfo"
    fitted_model, info = result
    if not isinstance(fitted_model, Model) or not isinstance(info, FitInfo):
        return f"a {type(fitted_model).__name__} and a {type(info).__name__}, but must return a Model and a FitInfo"
    if fitted_model is model:
        return "the model that it received, but must build a new one, since models are immutable"
    if not _has_same_variables(fitted_model, model):
        return "a model whose variables or labels differ from those of the model that it received, or are reordered"
    return None


def _has_same_variables(fitted_model: Model, model: Model) -> bool:
    """Return whether the models have equal names and labels, in the same order."""
    fitted_domain = fitted_model.domain
    domain = model.domain
    if isinstance(fitted_domain, PlatedDomain) and isinstance(domain, PlatedDomain):
        return fitted_domain.variables_by_name == domain.variables_by_name
    return tuple(fitted_domain.variables) == tuple(domain.variables) and tuple(fitted_domain.labels) == tuple(
        domain.labels
    )


def _find_report_defect(info: FitInfo) -> str | None:
    """Describe what is invalid in a learner's report, or return None."""
    if not isinstance(info.method, str):
        return f"a FitInfo whose method is {info.method!r}, but must be a string"
    for field_name in ("log_likelihoods", "objectives", "starts"):
        values = getattr(info, field_name)
        try:
            has_nan = any(map(math.isnan, values))
        except TypeError:
            return f"a FitInfo whose {field_name} are {values!r}, but must be a sequence of numbers"
        if has_nan and info.exact:
            return f"a FitInfo whose {field_name} include NaN"
    if not isinstance(info.statistics, NetworkStatistics | CountStatistics | None):
        return f"a FitInfo whose statistics are a {type(info.statistics).__name__}, which cannot be saved"
    if not len(info.log_likelihoods):
        return "a FitInfo whose log_likelihoods are empty, but must end with that of the fitted model"
    if len(info.objectives) not in (0, len(info.log_likelihoods)):
        return f"a FitInfo with {len(info.objectives)} objectives for {len(info.log_likelihoods)} log_likelihoods"
    return None
