"""The engines of the backend that `fit(backend=...)` names: their creation, and validation of their results."""

import math
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from sepset.errors import SepsetError, TooCostly, Unsupported
from sepset.inference.devices import find_backends, get_device
from sepset.learning.count_checksums import CountChecksums
from sepset.models.array_form import ArrayForm
from sepset.models.fit_info import FitInfo
from sepset.plugin import Declined, ExpectationEngine, FitSettings
from sepset.registry import get_registry
from sepset.runtime.options import RESOURCE_OPTIONS, Options
from sepset.utils.typing import Codes, Floats

_NEGATIVE_COUNT_TOLERANCE = 1e-9  # of the total weight; allows for rounding


class BackendEngine:
    """The engine of the backend that the settings name, whose results are validated.

    It is the one that the backend supplies, or else one that queries the backend.
    """

    def __init__(self, form: ArrayForm, codes: Codes, weights: Floats, settings: FitSettings) -> None:
        assert settings.backend is not None
        self._name = settings.backend
        self._total_weight = float(weights.sum())
        self._row_count = weights.size
        self._entry_count = form.log_tables.size
        self._checksums = settings.options.cache.get_entry(CountChecksums)
        self._engine: Any = _create_unchecked_engine(form, codes, weights, settings)
        if isinstance(self._engine, Declined):
            error_class = TooCostly if self._engine.too_costly else Unsupported
            raise error_class(
                f"backend={self._name!r} cannot compute the expected counts of this fit, because "
                f"{self._engine.reason}. Omit it, or name another."
            )
        operations = getattr(self._engine, "operations", None)
        if not hasattr(self._engine, "compute_counts") or not isinstance(operations, Real) or math.isnan(operations):
            raise self._build_error(f"must have compute_counts and a number of operations, but is {self._engine!r}")
        self.operations = float(operations)
        if self.operations == math.inf:
            raise TooCostly(
                f"backend={self._name!r} has no plan for the expected counts within memory_limit. "
                "Raise it, or omit backend."
            )
        settings.options.cache.get_entry(EngineLog).engines.append(self)

    @property
    def exact(self) -> bool:
        """Whether the results are exact."""
        return bool(getattr(self._engine, "exact", True))

    @property
    def converged(self) -> bool:
        """Whether the last call reached the backend's tolerance."""
        return bool(getattr(self._engine, "converged", True))

    @property
    def has_row_methods(self) -> bool:
        """Whether the engine implements `compute_log_partitions` and `compute_weighted_counts`."""
        return hasattr(self._engine, "compute_log_partitions") and hasattr(self._engine, "compute_weighted_counts")

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        """Return the weighted sum of the rows' log Z, and the expected counts."""
        result = self._engine.compute_counts(log_tables.copy())
        if not isinstance(result, tuple) or len(result) != 2 or np.ndim(result[0]) != 0:
            raise self._build_error("must return a tuple of log Z, which is one number, and an array of counts")
        log_partition = float(self._validate_log_partitions(result[0], ()))
        if log_partition == -math.inf:
            return log_partition, np.zeros(self._entry_count)
        return log_partition, self._validate_counts(result[1], self._total_weight)

    def compute_log_partitions(self, log_tables: Floats) -> Floats:
        """Return log Z with each row as evidence."""
        log_partitions = self._engine.compute_log_partitions(log_tables.copy())
        return self._validate_log_partitions(log_partitions, (self._row_count,))

    def compute_weighted_counts(self, log_tables: Floats, weights: Floats) -> Floats:
        """Return the expected counts, with `weights` replacing the rows' weights."""
        counts = self._engine.compute_weighted_counts(log_tables.copy(), weights.copy())
        return self._validate_counts(counts, float(weights.sum()))

    def _validate_log_partitions(self, values: Any, shape: tuple[int, ...]) -> Floats:
        """Return `values` as an array. NaN is valid from an approximate engine, which may have no estimate."""
        log_partitions = self._convert_array(values, "log Z", shape)
        if np.isposinf(log_partitions).any() or (self.exact and np.isnan(log_partitions).any()):
            raise self._build_error(f"returned a log Z of {log_partitions.max()}")
        return log_partitions

    def _validate_counts(self, values: Any, total_weight: float) -> Floats:
        counts = self._convert_array(values, "counts", (self._entry_count,))
        if not np.isfinite(counts).all() or counts.min(initial=0) < -_NEGATIVE_COUNT_TOLERANCE * total_weight:
            raise self._build_error("returned counts that are negative, infinite or NaN")
        self._checksums[self] = hash(counts.tobytes())
        return np.maximum(counts, 0)

    def _convert_array(self, values: Any, description: str, shape: tuple[int, ...]) -> Floats:
        try:
            array = np.asarray(values, np.float64)
        except TypeError, ValueError:
            raise self._build_error(f"returned {description} of the type {type(values).__name__}") from None
        if array.shape != shape:
            raise self._build_error(f"returned {description} of shape {array.shape}, but the shape must be {shape}")
        return array

    def _build_error(self, defect: str) -> SepsetError:
        return SepsetError(f"The expectation engine of the backend {self._name!r} {defect}.")


class EngineLog:
    """The backend's engines of one fit, so that its report is accurate whatever the learner writes in it."""

    def __init__(self) -> None:
        self.engines: list[BackendEngine] = []
        self.device_backend: str | None = None
        """The backend that the option `device` has selected, if any."""

    @property
    def converged(self) -> bool:
        """Whether the last call of every engine reached the backend's tolerance."""
        return all(engine.converged for engine in self.engines)

    def amend_report(self, info: FitInfo, backend: str | None) -> FitInfo:
        """Return `info` with the name of the backend if it was used, and with its accuracy."""
        if not self.engines:
            return info if self.device_backend is None else replace(info, backend=self.device_backend)
        is_exact = info.exact and all(engine.exact for engine in self.engines)
        return replace(info, backend=backend, exact=is_exact, converged=info.converged and self.converged)


def create_device_engine(
    form: ArrayForm, codes: Codes, weights: Floats, options: Options, max_operations: float
) -> ExpectationEngine | None:
    """Return the first exact engine of a backend on the requested device that costs at most `max_operations`."""
    for name, backend in find_backends(None, options.device).items():
        if get_device(backend) != options.device or not hasattr(backend, "create_expectation_engine"):
            continue
        engine: ExpectationEngine | Declined = backend.create_expectation_engine(form, codes, weights, options)
        if not isinstance(engine, Declined) and getattr(engine, "exact", True) and engine.operations <= max_operations:
            options.cache.get_entry(EngineLog).device_backend = name
            return engine
    return None


def build_backend_options(settings: FitSettings) -> Options:
    """Return the options of the backend: the fit's resource limits and seed, overridden by `backend_options`."""
    options = settings.options
    values = {name: options.get(name) for name in (*RESOURCE_OPTIONS, "seed")}
    values["memory_limit"] = options.memory_limit
    values["threads"] = options.threads
    return Options(values | dict(settings.backend_options or {}), settings.backend)


def _create_unchecked_engine(form: ArrayForm, codes: Codes, weights: Floats, settings: FitSettings) -> Any:
    """Return the result of the backend's own method, or else an engine that queries the backend."""
    # These modules load the kernels.
    from sepset.learning.expectation.query_engine import QueryEngine
    from sepset.learning.expectation.stacked_rows import StackedRowEngine

    assert settings.backend is not None
    backend = get_registry().backends[settings.backend]
    options = build_backend_options(settings)
    create_engine = getattr(backend, "create_expectation_engine", None)
    if create_engine is not None:
        return create_engine(form, codes, weights, options)
    # Each engine of a fit gets its own random stream.
    engine_index = len(settings.options.cache.get_entry(EngineLog).engines)
    rng = np.random.default_rng(np.random.SeedSequence(options.get("seed"), spawn_key=[engine_index]))
    create_engine = partial(QueryEngine, backend, options, rng)
    if getattr(backend, "stacks_rows", False):
        return StackedRowEngine(create_engine, form, codes, weights)
    return create_engine(form, codes, weights)
