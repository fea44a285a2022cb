"""Encoding of the target `y` of a classifier, preserving the type of its labels."""

import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from sepset.errors import EvidenceError
from sepset.utils.label_types import is_label, unwrap_scalar
from sepset.utils.typing import Indices


def encode_classes(y: Any, row_labels: Any = None) -> tuple[np.ndarray, Indices]:
    """Find the classes of `y`.

    Parameters
    ----------
    y
        A sequence of labels, or a column of any DataFrame library.
    row_labels
        The index by which an error names a row. By default, it gives the position.

    Returns
    -------
    classes : ndarray
        The sorted distinct labels. Types that NumPy lacks, such as intervals, are held as objects.
    codes : ndarray
        Each row's index in `classes`.
    """
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        column_or_1d(np.empty((1, 1)), warn=True)  # scikit-learn's warning, without its conversion of the dtype
        y = y.iloc[:, 0]
    is_pandas = isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)
    if not is_pandas and not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU"):
        y = column_or_1d(y, warn=True)
    codes, distinct_labels = pd.factorize(y)
    if codes.min(initial=0) < 0:
        index = int(codes.argmin())
        row_label = index if row_labels is None else row_labels[index : index + 1].tolist()[0]
        raise EvidenceError(f"y is NaN or missing at index {row_label!r}. ss.fit can learn from such rows.")
    classes = _to_numpy(distinct_labels) if is_pandas else distinct_labels.astype(y.dtype)
    if classes.dtype == object and all(isinstance(label, int | float | np.number | np.bool_) for label in classes):
        classes = np.array(classes.tolist())
    if classes.dtype.kind in "OU":
        classes, codes = _merge_unicode_forms(classes, codes)
    is_categorical = is_pandas and isinstance(y.dtype, pd.CategoricalDtype)
    if classes.dtype.kind in "fc" and not is_categorical:
        assert_all_finite(classes, input_name="y")
        check_classification_targets(np.tile(classes, 3))  # it warns of labels that are mostly unique
    order = _sort_classes(classes)
    return classes[order], order.argsort()[codes]


def _merge_unicode_forms(classes: np.ndarray, codes: Indices) -> tuple[np.ndarray, Indices]:
    """Merge the text classes that differ only in Unicode normalization form. The first spelling is kept."""
    keys = np.array(classes, object)
    for index, label in enumerate(keys):
        if isinstance(label, str):
            keys[index] = unicodedata.normalize("NFC", label)
    merged_codes, distinct_keys = pd.factorize(keys)
    if len(distinct_keys) == len(classes):
        return classes, codes
    _, first_indices = np.unique(merged_codes, return_index=True)
    return classes[first_indices], merged_codes[codes]


def _to_numpy(labels: Any) -> np.ndarray:
    """Convert pandas labels, of which none is missing, without turning bools or integers into floats."""
    if isinstance(labels.dtype, pd.CategoricalDtype):
        labels = labels.astype(labels.dtype.categories.dtype)
    return np.asarray(labels.to_numpy())


def _sort_classes(classes: np.ndarray) -> Indices:
    """Return the indices that sort `classes`, which must be labels of comparable types."""
    if classes.dtype != object:
        return classes.argsort()
    type_names = ", ".join(sorted({type(label).__name__ for label in classes}))
    error = EvidenceError(f"Unknown label type: y holds values of type {type_names}. Convert them all to str.")
    if not all(is_label(unwrap_scalar(label)) for label in classes):
        raise error
    try:
        return classes.argsort()
    except TypeError:
        raise error from None
