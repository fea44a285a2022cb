"""Conversion of predicted labels to the dtype and the representation of the caller's column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sepset.data.label_encoding import factorize_column, standardize_column
from sepset.errors import EvidenceError
from sepset.results.assignments import build_categorical
from sepset.utils.label_types import OrderedLabels, build_label_index
from sepset.utils.names import NameMatcher, to_canonical_form
from sepset.utils.typing import Codes, Floats, Labels

_MAX_COMPARED_STATE_COUNT = 8  # for longer rows, `argmax` is faster than a comparison of whole columns
_BATCH_ROW_COUNT = 1 << 13  # such a batch stays in the cache


def find_most_probable_codes(posteriors: Floats) -> Codes:
    """Return the index of the first maximum in each row of `posteriors`, or -1 for a row of NaN."""
    row_count, state_count = posteriors.shape
    if state_count > _MAX_COMPARED_STATE_COUNT:
        return np.where(np.isnan(posteriors[:, 0]), -1, posteriors.argmax(axis=1))
    codes: Codes = np.empty(row_count, np.int8)
    for start in range(0, row_count, _BATCH_ROW_COUNT):
        columns = posteriors[start : start + _BATCH_ROW_COUNT].T.copy()
        batch_codes = codes[start : start + _BATCH_ROW_COUNT]
        maxima = columns[0]
        np.negative(np.isnan(maxima).view(np.int8), out=batch_codes)
        for state in range(1, state_count):
            batch_codes += (columns[state] > maxima) * (state - batch_codes)
            np.maximum(maxima, columns[state], out=maxima)
    return codes


def build_predictions(codes: Codes, matcher: NameMatcher, column: Any = None) -> Any:
    """Return a pandas array of the labels at `codes`, which can be compared with `column`.

    Parameters
    ----------
    codes : ndarray of shape (row_count,)
        The index of each row's label, or -1 for a missing value.
    matcher : NameMatcher
        The labels of the predicted variable.
    column : pandas.Series, optional
        The frame's column of that variable. Only its dtype and its representation of each label are used.
    """
    import pandas as pd

    label_array = _build_label_array(matcher.names) if column is None else _convert_labels(matcher, column)
    has_missing = codes.min(initial=0) < 0
    if has_missing and isinstance(label_array, pd.arrays.NumpyExtensionArray) and label_array.dtype.kind in "biu":
        label_array = pd.array(label_array.to_numpy())  # a nullable dtype, since NaN would turn integers into floats
    return label_array.take(codes, allow_fill=has_missing)


def _build_label_array(labels: Sequence[Any]) -> Any:
    """Return the labels as a pandas array, which is categorical only if it must keep their order.

    pandas cannot compare categoricals whose categories differ, as they do for a file that lacks one label.
    """
    if isinstance(labels, OrderedLabels):
        return build_categorical(np.arange(len(labels)), labels)
    return build_label_index(labels).array


def _convert_labels(matcher: NameMatcher, column: Any) -> Any:
    """Return a pandas array with one value for each label, in the dtype of `column` if that can hold them all."""
    import pandas as pd

    labels = tuple(matcher.names)
    cells = standardize_column(column).array
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    cell_values = _find_cell_values(matcher, cells)
    # A placeholder, such as None, NaN or "?", does not determine the type. Dask's metadata has only a dtype.
    if not cell_values and (column.dtype == object or column.dtype == np.float64 or column.count()):
        return _build_label_array(matcher.names)
    value_dtype = cells.categories.dtype if is_categorical else cells.dtype
    values = [cell_values.get(code, _convert_label(label, value_dtype)) for code, label in enumerate(labels)]
    if len(set(values)) < len(values):  # the column's type cannot distinguish two labels, such as 1 and "01"
        return build_label_index(labels).array
    if is_categorical and len(cell_values) == len(labels):
        category_codes = {category: code for code, category in enumerate(cells.categories.tolist())}
        return pd.Categorical.from_codes([category_codes[value] for value in values], dtype=cells.dtype)
    # pandas cannot compare categoricals whose categories differ, so further labels need a non-categorical dtype.
    return _cast_labels_if_lossless(tuple(values), value_dtype if is_categorical else column.dtype)


def _find_cell_values(matcher: NameMatcher, cells: Any) -> dict[int, Any]:
    """Map the index of each label that occurs in `cells` to its value there. An exact match takes precedence."""
    try:
        distinct_values = cells.categories if hasattr(cells, "categories") else factorize_column(cells, None)[1]
    except EvidenceError:  # unhashable cells are allowed in a column that is not evidence
        return {}
    cell_values: dict[int, Any] = {}
    for value in distinct_values.tolist():
        matches = matcher.find_matches(value)
        if len(matches) == 1 and (matches[0] not in cell_values or value in matcher.exact_indices):
            cell_values[matches[0]] = value
    return cell_values


def _convert_label(label: Any, dtype: Any) -> Any:
    """Convert `label` to text for a text dtype, or parse it for a numeric or Boolean dtype if that is possible."""
    import pandas as pd

    if isinstance(dtype, pd.StringDtype) or dtype.kind == "U":
        return str(label)
    canonical_form = to_canonical_form(label)
    if isinstance(label, str) and dtype.kind in "iuf" and not isinstance(canonical_form, str):
        return canonical_form
    if isinstance(label, str) and dtype.kind == "b" and canonical_form in ("false", "true"):
        return canonical_form == "true"
    return label


def _cast_labels_if_lossless(values: Labels, dtype: Any) -> Any:
    import pandas as pd

    inferred_values = build_label_index(values).array
    try:
        converted_values = pd.Series(list(values), dtype=dtype)
    except TypeError, ValueError, OverflowError, NotImplementedError:
        return inferred_values
    is_lossless = not converted_values.hasnans and converted_values.tolist() == list(values)
    return converted_values.array if is_lossless else inferred_values
