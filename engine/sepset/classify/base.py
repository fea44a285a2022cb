"""The base class of the classifiers: the scikit-learn protocol, input validation, and column encoding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from sepset.classify import serialization
from sepset.classify.dask_input import DaskTrainingInput
from sepset.classify.numeric_input import (
    NumericReader,
    as_numeric_array,
    convert_integer_labels,
    infer_integer_labels,
    normalize_array,
)
from sepset.classify.prediction_input import encode_prediction_rows
from sepset.classify.sparse import iterate_dense_batches, to_canonical_csr, to_dense
from sepset.classify.targets import encode_classes
from sepset.data.cases import drop_frame_attrs, validate_row_weights
from sepset.data.column_types import ColumnInspector, collect_declared_labels
from sepset.data.dask_frames import compute_partition_results, is_partitioned, materialize_frame
from sepset.data.domain import Domain
from sepset.data.frame_libraries import to_pandas_frame
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import EvidenceError, ModelError
from sepset.inference.devices import require_devices
from sepset.learning.base_estimator import SepsetEstimator
from sepset.runtime.job_threads import share_threads
from sepset.runtime.options import Options
from sepset.utils.label_types import unwrap_scalar
from sepset.utils.names import IntegerNameMatcher, NameMatcher, as_names
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Floats, Indices, Labels, Name

_MAX_INTEGER_LABEL_COUNT = 20  # an integer column with more distinct values is continuous
_PLACEHOLDER_LABELS = ("unknown",)  # for a column without observed values


class BaseClassifier(ClassifierMixin, SepsetEstimator):  # type: ignore[misc]
    """A classifier whose model has a variable for each column, by name or by index, and then one for the class."""

    _infers_integer_labels: ClassVar[bool]
    """Whether a numeric column with few distinct integers is categorical."""
    _inferred_indices: set[int]
    """The columns whose type was inferred, because neither `states` nor `continuous` declares it."""
    _integer_label_indices: set[int]
    """The numeric columns that were inferred to be categorical."""
    states: Any
    continuous: Any
    threads: int | None = None
    device: str = "cpu"
    n_iter_: int
    target_: Name

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier. If the fit fails or is interrupted, the classifier keeps its previous state.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (rows, columns)
            The training rows, which may have missing values. A frame may be of pandas, polars, PyArrow or Dask.
            The rows of a Dask frame stay on its workers.
        y : array-like of shape (rows,)
            The class of each row. `classes_` and `predict` keep the type of the labels.
        sample_weight : array-like of shape (rows,) or float, optional
            A weight for each row, or one weight for all rows.

        Returns
        -------
        self
            The fitted classifier.

        Raises
        ------
        EvidenceError
            If `y` has a missing value, or `X` is empty or has an invalid value.
        TooCostly
            If the fit needs a dense copy of a sparse `X`, or all rows of a Dask frame, beyond the memory limit.
        """
        require_devices(None, self.device)
        options = self._build_fit_options(seed=0, threads=self.threads, device=self.device)
        previous_state = vars(self).copy()
        try:
            with share_threads(options.threads):
                has_converged = self._fit_input(X, y, sample_weight, options)
        except BaseException:  # do not combine the new classes and columns with the old parameters
            self.__dict__ = previous_state
            raise
        if not has_converged:
            self._warn_nonconvergence(self.max_iter)
        return self

    def predict(self, X: Any) -> Any:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (rows, columns)
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (rows,)
            Labels from `classes_`.
        """
        class_indices = self._compute_scores(X).argmax(axis=0)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> Floats:
        """Compute the probability of each class for each row.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (rows, columns)
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (rows, classes)
            The probabilities, in the order of `classes_`.
        """
        scores = self._compute_scores(X)
        scores -= scores.max(axis=0)
        probabilities: Floats = np.exp(scores, out=scores)
        probabilities /= probabilities.sum(axis=0)
        return probabilities.T

    def predict_log_proba(self, X: Any) -> Floats:
        """Compute the log probability of each class for each row, without underflow.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (rows, columns)
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (rows, classes)
            The log probabilities, in the order of `classes_`.
        """
        scores = self._compute_scores(X)
        scores -= scores.max(axis=0)
        log_normalizers = np.log(np.exp(scores).sum(axis=0))
        return (scores - log_normalizers).T

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of the predictions for `X`.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (rows, columns)
            Rows with the training columns.
        y : array-like of shape (rows,)
            The true classes.
        sample_weight : array-like of shape (rows,) or float, optional
            A weight for each row, or one weight for all rows.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        # Dask's rows and labels are computed together, because a shuffle may order them differently each time.
        X, (y, sample_weight) = materialize_frame(X, self._build_fit_options(), y, sample_weight)
        classes, codes = encode_classes(normalize_array(y))
        predicted_codes = self._compute_scores(X).argmax(axis=0)
        check_consistent_length(predicted_codes, codes)
        # scikit-learn's metrics reject intervals, dates and other objects, so compare the labels' indices.
        matcher = NameMatcher(self._get_class_labels())
        matches = [matcher.find_matches(unwrap_scalar(label)) for label in classes]
        class_indices = np.array([indices[0] if len(indices) == 1 else -1 for indices in matches])
        weights = _expand_weights(sample_weight, codes.size)
        return float(accuracy_score(class_indices[codes], predicted_codes, sample_weight=weights))

    def to_data(self) -> dict[str, Any]:
        """Serialize the fitted classifier to built-in types, as `ss.write` stores it.

        Returns
        -------
        dict
            The data from which `ss.from_data` rebuilds the classifier exactly.
        """
        check_is_fitted(self, "n_iter_")
        parameters = self._get_stored_parameters()
        return {
            "type": type(self).__name__,
            "options": {name: serialization.serialize_option(name, value) for name, value in parameters.items()},
            "classes": serialization.serialize_classes(self.classes_),
            "target": self.target_,
            "iterations": self.n_iter_,
            "has_names": hasattr(self, "feature_names_in_"),
            "columns": list(self._column_domain.variables),
            "labels": list(map(list, self._column_domain.labels)),
            "inferred": sorted(self._inferred_indices),
            "counts": sorted(self._integer_label_indices),
            **self._serialize_parameters(),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a fitted classifier from its serialized form.

        Parameters
        ----------
        data : mapping
            The result of `to_data`.

        Returns
        -------
        classifier
            The fitted classifier.

        Raises
        ------
        ModelError
            If the stored parameters do not match the stored columns and classes.
        """
        classifier = cls(**serialization.deserialize_options(data["options"]))
        names = as_names(data["columns"], "The columns")
        column_labels = (as_names(labels, "The labels of a column") for labels in data["labels"])
        classifier._column_domain = Domain(dict(zip(names, column_labels, strict=True)))
        classifier.n_features_in_ = len(names)
        classifier.classes_ = serialization.deserialize_classes(data["classes"])
        classifier.n_iter_ = int(data["iterations"])
        classifier.target_ = str(data["target"])
        classifier._inferred_indices = set(data["inferred"])
        classifier._integer_label_indices = set(data["counts"])
        if data["has_names"]:
            classifier.feature_names_in_ = np.array(names, object)
        if not names or classifier.target_ in names or not classifier._restore_parameters(data):
            raise ModelError("The classifier's stored parameters do not fit its columns and classes.")
        return classifier

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags

    def _fit_parameters(self, data: ShardedData) -> bool:
        """Set the fitted attributes from rows whose last variable is the class. Return whether the fit converged."""
        raise NotImplementedError

    def _score_encoded_rows(self, data: TrainingData) -> Floats:
        """Return the (classes, rows) log probabilities, up to a constant for each row."""
        raise NotImplementedError

    def _serialize_parameters(self) -> dict[str, Any]:
        """Return the attributes that `_fit_parameters` sets, as built-in types."""
        raise NotImplementedError

    def _restore_parameters(self, data: Mapping[str, Any]) -> bool:
        """Invert `_serialize_parameters`, and return whether the result matches the columns and classes.

        Kernels do not check bounds, so they rely on this validation.
        """
        raise NotImplementedError

    def _fit_input(self, X: Any, y: Any, sample_weight: Any, options: Options) -> bool:
        """Validate and encode the arguments of `fit`, fit the parameters, and return whether the fit converged."""
        for cached_attribute in ("_numeric_reader", "_class_tables", "model_"):
            self.__dict__.pop(cached_attribute, None)
        if is_partitioned(X):
            return self._fit_parameters(self._encode_dask_input(X, y, sample_weight, options))
        X, (y, sample_weight) = materialize_frame(X, options, y, sample_weight)
        table = self._validate_table(X, y)
        self.classes_, class_codes = encode_classes(normalize_array(y))
        if table.shape[0] != class_codes.size:
            check_consistent_length(table, class_codes)
        if sample_weight is not None:
            sample_weight = _expand_weights(sample_weight, class_codes.size)
            if isinstance(X, pd.DataFrame):  # only a pandas frame has an index that the weights must match
                sample_weight = validate_row_weights(sample_weight, X)
            else:
                sample_weight = validate_row_weights(np.asarray(sample_weight), class_codes)
            class_codes = class_codes[sample_weight > 0]
        self.target_ = self._choose_target_name(y)
        if issparse(table):
            return self._fit_sparse_matrix(table, class_codes, sample_weight, options)
        rows = self._encode_training_rows(table, sample_weight)
        return self._fit_parameters(self._append_classes(rows, class_codes, options))

    def _encode_dask_input(self, X: Any, y: Any, weights: Any, options: Options) -> ShardedData:
        """Set the attributes that describe the columns and the classes, and return the rows on their workers."""
        sample_frame = self._validate_table(X._meta_nonempty, y)
        self.target_ = self._choose_target_name(y)
        dask_input = DaskTrainingInput(X, y, weights, self._column_names, options)
        self.classes_ = dask_input.classes
        labels = self._infer_labels(self._collect_declared_labels(), sample_frame.dtypes, dask_input.inspect_columns)
        if as_numeric_array(sample_frame) is not None:
            labels = convert_integer_labels(labels, self._inferred_indices)
        self._set_column_labels(labels, sample_frame.dtypes)
        return dask_input.encode_rows(self._column_domain, self.target_, self._inferred_indices)

    def _choose_target_name(self, y: Any) -> Name:
        """Return the name of `y`, or "class", with underscores appended until it matches no column."""
        name = getattr(y, "name", None)
        target_name = name if isinstance(name, str) and name else "class"
        has_names = hasattr(self, "feature_names_in_")
        matcher = NameMatcher(list(self._column_names)) if has_names else IntegerNameMatcher(self.n_features_in_)
        while matcher.find_matches(target_name):
            target_name = f"{target_name}_"
        return target_name

    def _fit_sparse_matrix(self, matrix: Any, class_codes: Indices, weights: Floats | None, options: Options) -> bool:
        """Fit a CSR matrix, and return whether the fit converged. `class_codes` omits the rows of weight 0."""
        data = self._encode_training_rows(to_dense(matrix, options.memory_limit), weights)
        return self._fit_parameters(self._append_classes(data, class_codes, options))

    def _append_classes(self, data: TrainingData, class_codes: Indices, options: Options) -> ShardedData:
        """Return the rows with the class as their last variable."""
        code_dtype = get_code_dtype(np.append(self._column_domain.sizes, self.classes_.size))
        codes = np.vstack([data.codes, class_codes.astype(code_dtype)])
        return ShardedData.from_rows(
            data._replace(codes=codes, value_indices=np.append(data.value_indices, -1)), options
        )

    def _build_model_domain(self) -> Domain:
        states = dict(zip(self._column_domain.variables, self._column_domain.labels, strict=True))
        return Domain(states | {self.target_: self._get_class_labels()})

    def _get_class_labels(self) -> Labels:
        return tuple(map(unwrap_scalar, self.classes_))

    def _validate_table(self, X: Any, *y: Any) -> Any:
        """Return `X` as a pandas frame, an array or a CSR matrix. With `y`, record its columns for later calls."""
        X = normalize_array(to_pandas_frame(X))
        table = X
        names = getattr(self, "feature_names_in_", None)
        has_training_columns = False
        if isinstance(X, pd.DataFrame):
            if not X.size:
                raise EvidenceError(f"X must have at least one row and one column, but has shape {X.shape}.")
            has_training_columns = not y and names is not None and X.columns.tolist() == names.tolist()
        elif as_numeric_array(X) is not None:
            has_training_columns = not y and names is None and X.shape[1] == self.n_features_in_
        elif issparse(X):
            table = to_canonical_csr(check_array(X, accept_sparse="csr", ensure_all_finite=False, estimator=self))
        else:
            # In a list that has strings, NumPy would convert the missing values to strings too.
            is_list_with_strings = isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US"
            input_array = np.array(X, object) if is_list_with_strings else X
            table = check_array(input_array, dtype=None, ensure_all_finite=False, estimator=self)
            if not hasattr(X, "columns"):
                X = table
        if not has_training_columns:  # scikit-learn's validation takes longer than a prediction
            validate_data(self, X, *y, reset=bool(y), skip_check_array=True)
        return table

    def _as_frame(self, table: Any) -> pd.DataFrame:
        """Return `table` as a pandas frame with the training column names."""
        frame = drop_frame_attrs(table) if isinstance(table, pd.DataFrame) else pd.DataFrame(table, copy=False)
        names = list(self._column_names)
        return frame if frame.columns.tolist() == names else frame.set_axis(names, axis=1)

    @cached_property
    def _numeric_reader(self) -> NumericReader | None:
        return NumericReader.from_domain(self._column_domain)

    @property
    def _column_names(self) -> Sequence[Name]:
        return getattr(self, "feature_names_in_", range(self.n_features_in_))

    def _encode_training_rows(self, table: Any, weights: Any) -> TrainingData:
        """Determine the labels of each column from `table`, set `_column_domain`, and encode the rows."""
        input_array = as_numeric_array(table)
        declared_labels = self._collect_declared_labels()
        frame = None
        labels = None
        if input_array is not None:
            max_label_count = _MAX_INTEGER_LABEL_COUNT if self._infers_integer_labels else 0
            labels = infer_integer_labels(input_array, declared_labels, max_label_count)
            dtypes = [input_array.dtype] * input_array.shape[1]
        if labels is None:
            inspector = ColumnInspector(self._as_frame(table))
            dtypes = [series.dtype for series in inspector.series]
            labels = self._infer_labels(declared_labels, dtypes, lambda _: inspector)
            frame = inspector.frame
        self._set_column_labels(labels, dtypes)

        if weights is None and self._numeric_reader and input_array is not None:
            data = self._numeric_reader.encode_rows(input_array, getattr(table, "index", None))
            if data is not None:
                return data
        if frame is None:
            frame = self._as_frame(table)
        return TrainingData.from_input(self._column_domain, frame, weights, self._inferred_indices)

    def _collect_declared_labels(self) -> dict[int, Labels]:
        """Return the labels that `states` and `continuous` declare, by column index, and set `_inferred_indices`."""
        names = self._column_names
        declared_labels = collect_declared_labels(Domain(dict.fromkeys(names, ())), self.states, self.continuous)
        self._inferred_indices = set(range(len(names))) - set(declared_labels)
        return declared_labels

    def _infer_labels(
        self,
        declared_labels: Mapping[int, Labels],
        dtypes: Iterable[Any],
        inspect_columns: Callable[[list[int]], ColumnInspector],
    ) -> list[Labels]:
        """Return the labels of each column. `inspect_columns` returns an inspector of the columns at some indices."""
        is_numeric = [dtype.kind in "iuf" for dtype in dtypes]
        indices = sorted(self._inferred_indices)
        if not self._infers_integer_labels:
            indices = [index for index in indices if not is_numeric[index]]
        column_labels = [declared_labels.get(index, ()) for index in range(len(is_numeric))]
        for index, labels in inspect_columns(indices).infer_labels(indices, _MAX_INTEGER_LABEL_COUNT).items():
            column_labels[index] = _PLACEHOLDER_LABELS if labels is None else labels
        return column_labels

    def _set_column_labels(self, labels: list[Labels], dtypes: Iterable[Any]) -> None:
        self._column_domain = Domain(dict(zip(self._column_names, labels, strict=True)))
        self._integer_label_indices = {
            index
            for index, dtype in enumerate(dtypes)
            if labels[index] not in ((), _PLACEHOLDER_LABELS)
            and index in self._inferred_indices
            and dtype.kind in "iuf"
        }

    def _compute_scores(self, X: Any) -> Floats:
        """Validate `X`, and return its (classes, rows) log probabilities, up to a constant for each row."""
        if not hasattr(self, "n_iter_"):
            check_is_fitted(self, "n_iter_")
        if is_partitioned(X):
            options = self._build_fit_options()
            partition_scores = compute_partition_results(self, BaseClassifier._compute_scores, X, options)
            return np.hstack([np.empty((self.classes_.size, 0)), *partition_scores])
        table = self._validate_table(X)
        return self._score_sparse_matrix(table) if issparse(table) else self._score_dense_table(table)

    def _score_sparse_matrix(self, matrix: Any) -> Floats:
        batches = (pd.DataFrame(input_array, rows, copy=False) for rows, input_array in iterate_dense_batches(matrix))
        return np.hstack([self._score_dense_table(batch) for batch in batches])

    def _score_dense_table(self, table: Any) -> Floats:
        input_array = as_numeric_array(table) if self._numeric_reader else None
        if input_array is not None:
            scores = self._score_numeric_array(input_array, getattr(table, "index", None))
            if scores is not None:
                return scores
        frame = self._as_frame(table)
        rows = encode_prediction_rows(self._column_domain, frame, self._inferred_indices, self._integer_label_indices)
        return self._score_encoded_rows(rows)

    def _score_numeric_array(self, input_array: np.ndarray, row_labels: Any) -> Floats | None:
        """Return the scores of a (rows, columns) array, or None if it must be encoded as a frame."""
        data = self._numeric_reader.encode_rows(input_array, row_labels) if self._numeric_reader else None
        return None if data is None else self._score_encoded_rows(data)


def _expand_weights(weights: Any, row_count: int) -> Any:
    """Repeat a scalar weight for each row, and return any other value unchanged."""
    return np.full(row_count, weights) if isinstance(weights, Real) else weights
