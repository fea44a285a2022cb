"""An expectation engine for any backend that answers `RowCounts` or `ExpectedCounts`."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from sepset.data.encoded_cases import EncodedCases
from sepset.data.evidence import Evidence
from sepset.errors import ImpossibleEvidence, SepsetError, TooCostly, Unsupported
from sepset.inference.backend_selection import BackendSelector
from sepset.learning.expectation.counting import concatenate_ranges
from sepset.learning.expectation.equivalent_models import EquivalentModel, list_model_builders
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.plugin import Backend, Cost, Declined, Deferred
from sepset.queries import ExpectedCounts, Query, RowCounts
from sepset.runtime.budget import DEFAULT_MAX_OPERATIONS, Budget
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar
from sepset.utils.typing import Codes, Floats

_OVERHEAD_OPERATIONS_PER_QUERY = 1e5
_MAX_ROW_TOLERANCE = 0.05  # with fewer draws, the bias of a sampler may exceed the error of the mean


class QueryEngine:
    """An engine that builds a model from the tables of each call, and asks a backend for its expected counts.

    The model is a Markov network, or else a Bayesian network or a pairwise MRF if the backend accepts only those.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        rng: np.random.Generator,
        form: ArrayForm,
        codes: Codes,
        weights: Floats,
    ) -> None:
        self._backend = backend
        self._codes = codes
        self._weights = weights
        self._options = _relax_sampler_tolerance(backend, options, weights)
        self._cases = EncodedCases.from_codes(codes)
        self._rng = rng
        self._entry_indices = concatenate_ranges(form.table_starts, np.diff(form.cell_starts()))
        self._build_model, self._accepts_frames, cost = self._select_model_class(form)
        self.exact = cost.exact
        self.converged = True
        query_count = 1 if self._accepts_frames else weights.size
        self.operations = query_count * (cost.operations + _OVERHEAD_OPERATIONS_PER_QUERY)

    def copy_with_rows(self, codes: Codes, weights: Floats) -> Self:
        """Return an engine for the same number of other rows."""
        engine = copy.copy(self)
        vars(engine).update(_codes=codes, _weights=weights, _cases=EncodedCases.from_codes(codes))
        return engine

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        """Return the weighted sum of the rows' log Z, and the expected counts."""
        counts, log_partitions = self._solve_rows(log_tables, self._weights)
        return float(self._weights @ log_partitions), counts

    def compute_log_partitions(self, log_tables: Floats) -> Floats:
        """Return log Z with each row as evidence."""
        return self._solve_rows(log_tables, self._weights)[1]

    def compute_weighted_counts(self, log_tables: Floats, weights: Floats) -> Floats:
        """Return the expected counts, with `weights` replacing the rows' weights."""
        return self._solve_rows(log_tables, weights)[0]

    def _select_model_class(self, form: ArrayForm) -> tuple[Callable[[Floats], EquivalentModel], bool, Cost]:
        """Return the first model builder that the backend accepts, whether it takes all rows at once, and its cost."""
        rejections: dict[str, Declined] = {}
        sparsest_row_index = int(np.count_nonzero(self._codes < 0, axis=0).argmax())
        for build_model in list_model_builders(form):
            model = build_model(form.log_tables).model
            assessment = self._assess_query(model, self._build_frame_query(self._weights))
            if isinstance(assessment, Cost):
                return build_model, True, assessment
            assessment = self._assess_query(model, self._build_row_query(model, sparsest_row_index))
            if isinstance(assessment, Cost):
                return build_model, False, assessment
            rejections[type(model).__name__] = assessment
        raise _build_rejection_error(self._backend.name, rejections)

    def _assess_query(self, model: Model, query: Query[Any]) -> Cost | Declined:
        with self._create_query_budget(math.inf):
            assessment = self._backend.assess(model, query, self._options.copy_without_cache())
            while isinstance(assessment, Deferred):
                assessment = assessment.assess()
        return assessment

    def _build_frame_query(self, weights: Floats) -> RowCounts:
        return RowCounts(None, weights).replace(cases=self._cases)

    def _build_row_query(self, model: Model, row_index: int) -> ExpectedCounts:
        evidence = Evidence(model.domain)
        evidence.codes[:] = self._codes[:, row_index]
        return ExpectedCounts(evidence)

    def _solve_rows(self, log_tables: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the weighted counts of each table entry, and log Z with each row as evidence."""
        model, entry_indices, log_offset = self._build_model(log_tables.copy())
        query = self._build_frame_query(weights)
        entry_count = int(model.arrays.cell_starts()[-1])
        self.converged = True
        if self._accepts_frames:
            value = self._solve_query(self._create_selector(model), query, 1)
            factor_counts, log_partitions = self._validate_value(value, entry_count, weights.shape)
        else:
            factor_counts, log_partitions = query.combine_row_values(
                model, self._generate_row_values(model, entry_count)
            )
        factor_counts = factor_counts[entry_indices]
        counts = np.bincount(self._entry_indices, factor_counts, log_tables.size).astype(np.float64)
        return counts, log_partitions + log_offset

    def _generate_row_values(self, model: Model, entry_count: int) -> Iterator[tuple[Any, Any] | None]:
        """Yield the counts and log Z of each row, or None for a row of probability zero."""
        row_count = self._weights.size
        selector = self._create_selector(model)
        with ProgressBar(row_count) as progress:
            for row_index in range(row_count):
                if row_index and not self.exact:
                    # With a seed for each row, the errors of a sampler are independent, and cancel in the sum.
                    selector = self._create_selector(model)
                try:
                    value = self._solve_query(selector, self._build_row_query(model, row_index), row_count - row_index)
                except ImpossibleEvidence:
                    yield None
                else:
                    yield self._validate_value(value, entry_count, ())
                progress.advance(1)

    def _create_selector(self, model: Model) -> BackendSelector:
        name = self._backend.name
        options = self._options.copy_for_backend(name, seed=int(self._rng.integers(2**63)))
        return BackendSelector(model, options, {name: self._backend})

    def _solve_query(self, selector: BackendSelector, query: Query[Any], remaining_query_count: int) -> Any:
        """Answer a query. An estimate gets its share of the fit's remaining time.

        An exact query has no partial result, so it runs to its end, and the fit stops after that iteration.
        """
        fit_budget = Budget.get_current()
        max_seconds = math.inf
        if fit_budget is not None and not self.exact:
            max_seconds = fit_budget.remaining_seconds / remaining_query_count
        with self._create_query_budget(max_seconds):
            value, info = selector.solve(query)
        self.exact = self.exact and info.exact
        self.converged = self.converged and info.converged
        return value

    def _create_query_budget(self, max_seconds: float) -> Budget:
        """Return the budget that the backend's options give one query, limited to `max_seconds`."""
        time_limit = self._options.get("time_limit", math.inf)
        return Budget(min(time_limit, max_seconds), DEFAULT_MAX_OPERATIONS if time_limit == math.inf else math.inf)

    def _validate_value(self, value: Any, entry_count: int, log_partition_shape: tuple[int, ...]) -> tuple[Any, Any]:
        """Return the counts and the log partition functions in a solver's value, if their shapes are correct."""
        expected_shapes = [(entry_count,), log_partition_shape]
        shapes = list(map(np.shape, value)) if isinstance(value, tuple | list) else type(value).__name__
        if shapes != expected_shapes:
            raise SepsetError(
                f"The backend {self._backend.name!r} must return counts and log Z with the shapes {expected_shapes}, "
                f"but returned {shapes}."
            )
        return np.asarray(value[0], np.float64), np.asarray(value[1], np.float64)


def _relax_sampler_tolerance(backend: Backend, options: Options, weights: Floats) -> Options:
    """Return options whose default tolerance applies to the mean over the rows, if the backend is a sampler."""
    if "samples" not in getattr(backend, "options", ()) or options.get("tolerance") is not None:
        return options
    effective_row_count = weights.sum() ** 2 / (weights @ weights)
    tolerance = min(options.tolerance * math.sqrt(effective_row_count), _MAX_ROW_TOLERANCE)
    return options.copy_for_backend(backend.name, tolerance=tolerance)


def _build_rejection_error(backend_name: str, rejections: Mapping[str, Declined]) -> SepsetError:
    """Build the error for a backend that declines every class of model, whose names are the keys of `rejections`."""
    class_names_by_reason: dict[str, list[str]] = {}
    for class_name, rejection in rejections.items():
        class_names_by_reason.setdefault(rejection.reason, []).append(class_name)
    message = f"backend={backend_name!r} cannot compute the expected counts of this fit. Omit it, or name another."
    for reason, class_names in class_names_by_reason.items():
        message += f"\n  It declines ExpectedCounts on a {' or '.join(class_names)}, because {reason}."
    is_too_costly = any(rejection.too_costly for rejection in rejections.values())
    return TooCostly(message) if is_too_costly else Unsupported(message)
