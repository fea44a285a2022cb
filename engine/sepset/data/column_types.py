"""Inference of variable types and labels from the columns of a frame, where no model declares them."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sepset.data.cases import drop_frame_attrs, match_columns, require_frame
from sepset.data.column_summaries import ColumnSummary
from sepset.data.continuous_columns import LOCALIZED_NUMBER_ADVICE, LOCALIZED_NUMBER_PATTERN, are_text_measurements
from sepset.data.domain import Domain
from sepset.data.label_encoding import MAX_LABELS, factorize_column, get_label_sort_key, standardize_column
from sepset.data.states import States, validate_states
from sepset.errors import EvidenceError, ModelError
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.label_types import OrderedLabels, build_label_index, is_label, unwrap_scalar
from sepset.utils.names import format_values, normalize_text, to_canonical_form
from sepset.utils.typing import Label, Labels, Name

_MAX_UNREPEATED_LABELS = 200
"""The maximum number of labels of a column in which most rows have different values."""
_IDENTIFIER_DISTINCT_FRACTION = 0.75  # an identifier may have some duplicates
_IDENTIFIER_MIN_ROWS = 20  # below this row count, distinct values do not indicate an identifier
_FRACTION_REGEX = r"\d[\d,]*[.,]\d+"
_NEGATIVE_FRACTION_PATTERN = re.compile(rf"\({_FRACTION_REGEX}\)|{_FRACTION_REGEX}-|[\u2212\u2013]{_FRACTION_REGEX}")
"""A negative number with parentheses, a trailing hyphen, or a Unicode minus sign or en dash."""
_FRACTION_WITH_UNIT_PATTERN = re.compile(
    rf"[+-]?(?:[$€£¥] ?[+-]?{_FRACTION_REGEX}|{_FRACTION_REGEX} ?(?:[%$€£¥]|°?[^\W\d]{{1,3}}))"
)
_MAX_LABELS_WITH_UNIT = 20
"""Up to this many distinct values with a unit, such as "2.5 mg", are labels. More are measurements."""
_PROBE_ROWS = 1 << 15  # these are factorized first, so that an identifier column is rejected early
_MIN_CACHED_ENCODING_ROWS = 1 << 13  # encoding a shorter column again is cheaper than storing its codes
_MIN_THREADED_ROWS = 1 << 17  # the Python code for a shorter column outweighs its factorization
_FRACTION_PROBE_ROWS = 100  # most continuous columns have a fraction among these


class _IdentifierColumnError(Exception):
    """A column has too many distinct values to be discrete. `ColumnInspector.infer_labels` collects these errors."""


def infer_domain(
    variables: Sequence[Name], frame: Any, states: States | None, continuous: Iterable[Name]
) -> tuple[Domain, Any]:
    """Return the domain of `variables`, with declared or inferred labels, and a frame that is faster to encode."""
    require_frame(frame)
    inspector = ColumnInspector(frame)
    domain = build_column_domain(variables, frame.columns.tolist(), states, continuous, inspector.infer_labels)
    return domain, inspector.frame


def build_column_domain(
    variables: Sequence[Name],
    column_names: list[Any],
    states: States | None,
    continuous: Iterable[Name],
    infer_labels: Callable[[list[int]], dict[int, Labels | None]],
) -> Domain:
    """Return the domain of `variables`. `infer_labels` receives the indices of the columns that are not declared."""
    name_domain = Domain(dict.fromkeys(variables, ()))
    labels_by_variable = collect_declared_labels(name_domain, states, continuous)
    column_by_variable = match_columns(name_domain, column_names)
    undeclared_indices = [index for index in range(len(variables)) if index not in labels_by_variable]
    column_indices = [column_by_variable[index] for index in undeclared_indices if index in column_by_variable]
    labels_by_column = infer_labels(column_indices)
    for index in undeclared_indices:
        has_column = index in column_by_variable
        labels = labels_by_column[column_by_variable[index]] if has_column else None
        if labels is None:
            raise EvidenceError(
                f"The frame has no {'value' if has_column else 'column'} for {variables[index]!r}. Omit the variable; "
                "or if it is hidden, list its labels in states=, or list it in continuous=."
            )
        labels_by_variable[index] = labels
    return Domain({name: labels_by_variable[index] for index, name in enumerate(variables)})


def collect_declared_labels(
    name_domain: Domain, states: States | None, continuous: Iterable[Name]
) -> dict[int, Labels]:
    """Return the labels that `states` and `continuous` declare, by variable index. A continuous variable has none."""
    validated_states = validate_states({} if states is None else states)
    labels_by_variable = {name_domain.get_index(name): labels for name, labels in validated_states.items()}
    for index in name_domain.get_indices(continuous):
        if labels_by_variable.get(index):
            raise ModelError(
                f"{name_domain.variables[index]!r} is in both states= and continuous=. Remove it from one."
            )
        labels_by_variable[index] = ()
    return labels_by_variable


class ColumnInspector:
    """The inference of labels from a frame's columns.

    That requires factorizing each column. `frame` is a shallow copy that stores long ones as categoricals, for reuse.
    """

    def __init__(self, frame: Any) -> None:
        self.frame = drop_frame_attrs(frame).copy(deep=False)
        self.series: Any = [column for _, column in self.frame.items()]
        self._observed_counts: dict[int, int] = {}

    @classmethod
    def from_summaries(cls, summaries: Mapping[int, ColumnSummary]) -> ColumnInspector:
        """Return an inspector of the columns that have a summary, by their index. Its `frame` is None."""
        inspector = cls.__new__(cls)
        inspector.frame = None
        inspector.series = {index: summary.cells for index, summary in summaries.items()}
        inspector._observed_counts = {index: summary.observed_count for index, summary in summaries.items()}
        return inspector

    def infer_labels(
        self, column_indices: Iterable[int], max_integer_labels: int = sys.maxsize
    ) -> dict[int, Labels | None]:
        """Return the labels of each of these columns, in the type of its cells, or None if all its values are missing.

        A column is continuous, and has no labels, if it holds fractions or over `max_integer_labels` distinct integers.
        One `EvidenceError` names all the columns that hold identifiers.
        """

        def inspect_column(column_index: int) -> tuple[int, Any]:
            try:
                return column_index, self._infer_column_labels(column_index, max_integer_labels)
            except _IdentifierColumnError as error:
                return column_index, error

        labels: dict[int, Labels | None] = {}
        messages = []
        is_long = self.frame is not None and len(self.frame) >= _MIN_THREADED_ROWS
        with create_job_pool(1, None if is_long else 1) as pool:
            results = list(pool.map(inspect_column, column_indices))
        for column_index, result in results:
            if isinstance(result, _IdentifierColumnError):
                messages.append(f"The column {self.series[column_index].name!r} has {result}.")
                continue
            labels[column_index], categorical = result
            if categorical is not None:
                self.frame.isetitem(column_index, categorical)
        if messages:
            subject = "it" if len(messages) == 1 else "a column"
            raise EvidenceError(
                f"{' '.join(messages)} If {subject} is an identifier, drop it. If it is a measurement, list it in "
                "continuous=. If these are its labels, list them in states=."
            )
        return labels

    def _infer_column_labels(self, column_index: int, max_integer_labels: int) -> tuple[Labels | None, Any]:
        """Return the labels of one column, and the categorical that replaces it in `frame`, or None."""
        import pandas as pd

        series = standardize_column(self.series[column_index])
        observed_count = self._observed_counts.get(column_index)
        cells = series.array
        if hasattr(cells, "categories"):
            return _infer_category_labels(series, max_integer_labels, observed_count), None
        if _has_fractions(series):
            return (), None
        codes, values = factorize_column(cells[:_PROBE_ROWS], series.name)
        if len(cells) > _PROBE_ROWS and len(values) <= MAX_LABELS:
            codes, values = factorize_column(cells, series.name)
        if not len(values):
            return None, None
        if cells.dtype.kind in "iuf" and len(values) > max_integer_labels:
            return (), None
        labels = _sort_labels(_infer_labels(series, values, False, max_integer_labels, observed_count))
        if labels and self.frame is not None and len(cells) > _MIN_CACHED_ENCODING_ROWS:
            categories = build_label_index(values.tolist())
            return labels, pd.Categorical.from_codes(codes, categories, validate=False)
        return labels, None


def _infer_category_labels(series: Any, max_integer_labels: int, observed_count: int | None) -> Labels | None:
    """Return the labels of a categorical column, in the order of its categories."""
    categories = series.array.categories
    if not len(categories):
        return None
    is_discrete = series.array.ordered or categories.dtype.kind == "f"
    is_declared = is_discrete or categories.dtype.kind in "iu"
    label_limit = sys.maxsize if is_declared else max_integer_labels
    labels = _infer_labels(series, categories, is_discrete, label_limit, observed_count)
    return OrderedLabels(labels) if series.array.ordered else labels


def _infer_labels(
    series: Any, values: Any, is_discrete: bool, max_integer_labels: int, observed_count: int | None
) -> Labels:
    """Return the labels for the distinct `values` of `series`. With `is_discrete`, they are never measurements."""
    values_to_inspect = values[: MAX_LABELS + 1]
    if not is_discrete and are_text_measurements(values_to_inspect):
        return ()
    cells = values_to_inspect.tolist()
    canonical_forms = list(map(to_canonical_form, cells))
    if "" in canonical_forms:
        raise EvidenceError(
            f"The column {series.name!r} has blank text. Replace it with None, or read the file with ss.read_cases."
        )
    if not is_discrete and _are_measurements(series, cells, canonical_forms):
        return ()
    are_integers = all(map(_is_integer_value, cells, canonical_forms, strict=True))
    if are_integers and len(set(canonical_forms)) > max_integer_labels:
        return ()
    _require_no_identifiers(series, len(values), observed_count)
    labels = _merge_integer_labels(cells, canonical_forms) if are_integers else _merge_equivalent_labels(cells)
    if not is_discrete:
        _require_distinct_labels(series, labels)
    return tuple(labels)


def _require_no_identifiers(series: Any, value_count: int, observed_count: int | None) -> None:
    """Raise `_IdentifierColumnError` if the column has too many distinct values.

    `value_count` includes unused categories, such as those that remain after slicing a frame. `observed_count` is
    the number of values in the column if `series` has only its distinct cells.
    """
    if value_count > MAX_LABELS:
        raise _IdentifierColumnError(f"over {MAX_LABELS:,} different values")
    if value_count <= _MAX_UNREPEATED_LABELS:
        return
    row_count = int(series.count()) if observed_count is None else observed_count
    if row_count < _IDENTIFIER_MIN_ROWS or value_count < _IDENTIFIER_DISTINCT_FRACTION * row_count:
        return
    used_count = series.nunique()
    # The categories of an ordered categorical are declared labels.
    if getattr(series.array, "ordered", False) and used_count <= _MAX_UNREPEATED_LABELS:
        return
    if used_count == row_count:
        raise _IdentifierColumnError("another value in every row")
    if used_count >= _IDENTIFIER_DISTINCT_FRACTION * row_count:
        raise _IdentifierColumnError(f"{used_count:,} different values in {row_count:,} rows")


def _has_fractions(series: Any) -> bool:
    if series.dtype.kind != "f":
        return False
    values = series.to_numpy(float, na_value=np.nan)
    return any((sample > np.floor(sample)).any() for sample in (values[:_FRACTION_PROBE_ROWS], values))


def _are_measurements(series: Any, values: list[Any], canonical_forms: list[Any]) -> bool:
    """Return whether the distinct `values` are numbers with a fraction, or raise `EvidenceError` if ambiguous."""
    nonnumeric_values = [
        value for value, canonical_form in zip(values, canonical_forms, strict=True) if isinstance(canonical_form, str)
    ]
    fraction_count = sum(map(_is_fraction, canonical_forms))
    localized_numbers = [value for value in nonnumeric_values if LOCALIZED_NUMBER_PATTERN.fullmatch(str(value).strip())]
    if localized_numbers and fraction_count + len(localized_numbers) > 2 * (
        len(nonnumeric_values) - len(localized_numbers)
    ):
        raise EvidenceError(
            f"The column {series.name!r} has cells such as {localized_numbers[0]!r}, which may be numbers with a "
            f"comma or with thousands separators. {LOCALIZED_NUMBER_ADVICE} If they are labels, list them in states=."
        )
    _require_no_formatted_numbers(series, nonnumeric_values)
    if fraction_count > 2 * len(nonnumeric_values) > 0:
        row_labels = series.index[series.isin(nonnumeric_values[:1])].tolist()[:1]
        location = f" in row {row_labels[0]!r}" if row_labels else ""
        raise EvidenceError(
            f"The column {series.name!r} holds fractions, and also {nonnumeric_values[0]!r}{location}. If that "
            "marks a missing value, pass missing= to ss.read_cases. If all are labels, list them in states=."
        )
    return bool(fraction_count) and not nonnumeric_values


def _require_no_formatted_numbers(series: Any, nonnumeric_values: list[Any]) -> None:
    """Raise if most of the `nonnumeric_values` are fractions that would silently become labels."""
    texts = [value.strip() for value in nonnumeric_values if isinstance(value, str)]
    formatted_numbers = list(filter(_NEGATIVE_FRACTION_PATTERN.fullmatch, texts))
    if len(texts) > _MAX_LABELS_WITH_UNIT:
        formatted_numbers += filter(_FRACTION_WITH_UNIT_PATTERN.fullmatch, texts)
    if 2 * len(formatted_numbers) > len(nonnumeric_values):
        raise EvidenceError(
            f"The column {series.name!r} has cells such as {formatted_numbers[0]!r}, which may be numbers with a unit "
            "or an unusual negative sign. Write them as decimal numbers, such as -1.5. If they are labels, list them "
            "in states=."
        )


def _is_fraction(canonical_form: Any) -> bool:
    return isinstance(canonical_form, float) and not canonical_form.is_integer()


def _is_integer_value(cell: Any, canonical_form: Any) -> bool:
    """Return whether `cell` is an integer, or text that represents one without leading zeros or an exponent."""
    if isinstance(canonical_form, str) or not isinstance(cell, str | int | float | np.number):
        return False
    if isinstance(cell, str):
        return cell.strip() in (str(int(canonical_form)), f"{int(canonical_form)}.0")
    return not _is_fraction(canonical_form)


def _merge_integer_labels(cells: list[Any], canonical_forms: list[Any]) -> list[Label]:
    """Return one label for each number. Text stays text and floats stay floats; a mixture of types gives ints."""
    if all(isinstance(cell, float | np.floating) for cell in cells):
        return [float(cell) + 0.0 for cell in cells]  # the addition turns -0.0 into 0.0
    if not all(isinstance(cell, str) for cell in cells):
        return list(dict.fromkeys(map(int, canonical_forms)))
    text_by_number: dict[float, str] = {}
    for cell, canonical_form in zip(cells, canonical_forms, strict=True):
        text = cell.strip()
        text_by_number[canonical_form] = min(text_by_number.get(canonical_form, text), text, key=len)
    return list(text_by_number.values())


def _merge_equivalent_labels(cells: list[Any]) -> list[Label]:
    """Return one label for cells that differ only in outer spaces or Unicode form. Other types become text."""
    labels: dict[Any, Label] = {}
    for cell in map(unwrap_scalar, cells):
        if is_label(cell) and not isinstance(cell, str):
            labels[cell] = cell
            continue
        normalized_text = normalize_text(cell)
        text = str(cell).strip()
        if normalized_text not in labels or text == normalized_text:
            labels[normalized_text] = text
    return list(labels.values())


def _sort_labels(labels: Labels) -> Labels:
    """Sort by value, or by `get_label_sort_key` if there is text or the types cannot be compared."""
    if not any(isinstance(label, str) for label in labels):
        with contextlib.suppress(TypeError):
            return tuple(sorted(labels))
    return tuple(sorted(labels, key=get_label_sort_key))


def _require_distinct_labels(series: Any, labels: list[Label]) -> None:
    """Raise `EvidenceError` if two labels have the same canonical form, as do those that differ only in case."""
    label_by_form: dict[Any, Label] = {}
    for label in labels:
        first_label = label_by_form.setdefault(to_canonical_form(label), label)
        if first_label != label:
            raise EvidenceError(
                f"The column {series.name!r} has both {format_values([first_label, label])}. If they are the same "
                "label, write them identically. If not, list its labels in states=, or make it an ordered categorical."
            )
