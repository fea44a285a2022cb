"""The discriminative classifier: multinomial logistic regression on numeric and categorical columns."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from sepset.classify.base import BaseClassifier
from sepset.classify.design_matrix import TermLayout, build_sparse_terms, center_columns, compute_median_shifts
from sepset.classify.equivalent_models import build_log_linear_model, build_naive_bayes_network
from sepset.classify.outliers import find_extreme_outliers
from sepset.classify.softmax import SoftmaxLikelihood
from sepset.classify.sparse import compute_column_moments, find_dense_columns, to_dense
from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import EvidenceError
from sepset.learning.optimize.convergence import DEFAULT_MAX_ITERATIONS, DEFAULT_TOLERANCE, OptimizationRun
from sepset.learning.optimize.lbfgs import CONVERGENCE_WINDOW_ITERATIONS
from sepset.models.base import Model
from sepset.models.table_validation import serialize_array
from sepset.runtime.options import Options, validate_non_negative
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE
from sepset.utils.typing import Flags, Floats, Indices

_MAX_CANCELED_SCORE = 1e4  # log odds; if the column means contribute more, uncentered scores lose precision
_MAX_COLUMN_SD = 1e20  # the optimizer's history is in single precision


class Logistic(BaseClassifier):
    """Multinomial logistic regression, with a weight for each numeric column and for each label of the others.

    A column with missing values in training gets an indicator for them, and a missing number is replaced by the mean of
    its column. The penalty on each weight w, except the bias, is `l1 * |w| + l2 * w**2 / 2`.

    Parameters
    ----------
    l2 : float, default 1.0
        The strength of the L2 penalty. It is the `alpha` of scikit-learn's `LogisticRegression`.
    l1 : float, default 0.0
        The strength of the L1 penalty.
    states : mapping, optional
        The labels of some categorical columns, by column name or index.
    continuous : iterable, default ()
        The names or indices of columns to treat as numeric.
    max_iter : int, default 20000
        The maximum number of iterations of L-BFGS and Newton's method.
    tol : float, default 1e-9
        The convergence tolerance, as `tolerance` in `ss.fit`.
    threads : int, optional
        The number of threads of a fit, by default one for each core. The result does not depend on it.
    executor : executor, optional
        The executor that computes the partitions of a Dask frame, or the gradient of a very large `X` in memory.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The sorted class labels.
    target_ : str
        The name of the class variable in `model_`.
    n_features_in_ : int
        The number of training columns.
    feature_names_in_ : ndarray of shape (columns,)
        The column names, if the training frame has string names.
    n_iter_ : int
        The number of iterations of the fit.

    Examples
    --------
    >>> from sepset.classify import Logistic
    >>> classifier = Logistic().fit([[0.5], [1.5], [4.5], [5.5]], ["low", "low", "high", "high"])
    >>> classifier.predict([[5.0]]).tolist()
    ['high']
    """

    _infers_integer_labels = False
    _weights: Floats
    """(terms, classes): the bias at the column means, the weights of the numeric columns, and those of indicators."""
    _means: Floats
    _sds: Floats

    def __init__(
        self,
        l2: float = 1.0,
        *,
        l1: float = 0.0,
        states: Mapping[Any, Any] | None = None,
        continuous: Any = (),
        max_iter: int = DEFAULT_MAX_ITERATIONS,
        tol: float = DEFAULT_TOLERANCE,
        threads: int | None = None,
        executor: Any = None,
    ) -> None:
        self.l2 = l2
        self.l1 = l1
        self.states = states
        self.continuous = continuous
        self.max_iter = max_iter
        self.tol = tol
        self.threads = threads
        self.executor = executor

    @property
    def weights_(self) -> pd.DataFrame:
        """The log odds that each term adds to each class, as a frame indexed by column and feature.

        The terms are the bias, one unit of each numeric column, each label, and each missing-value indicator, whose
        feature is `"(gap)"`. With two classes, the weights of the first are 0.
        """
        check_is_fitted(self, "n_iter_")
        domain = self._column_domain
        terms: list[tuple[Any, Any]] = [("", "bias")]
        for name, labels in zip(domain.variables, domain.labels, strict=True):
            if not labels:
                terms.append((name, "per unit"))
        for name, labels, has_missing in zip(domain.variables, domain.labels, self._has_missing, strict=True):
            terms += [(name, label) for label in labels]
            if has_missing:
                terms.append((name, "(gap)"))
        weights = self._weights.copy()
        weights[0] = self._compute_uncentered_bias()
        return pd.DataFrame(weights, pd.MultiIndex.from_tuples(terms, names=["column", "feature"]), self.classes_)

    @property
    def coef_(self) -> Floats:
        """The coefficients, of shape (classes, columns), or (1, columns) for two classes, as in scikit-learn.

        It exists if all columns are numeric or boolean. `weights_` also has the weights of labels and missing values.
        """
        return self._compute_linear_model()[0]

    @property
    def intercept_(self) -> Floats:
        """The constant term that corresponds to `coef_`, of shape (classes,), or (1,) for two classes."""
        return self._compute_linear_model()[1]

    @property
    def feature_importances_(self) -> Floats:
        """Each column's change in log odds per unit, or its maximum between two labels, summed over the classes.

        scikit-learn's feature selectors use it if categorical columns make `coef_` unavailable.
        """
        check_is_fitted(self, "n_iter_")
        importances = np.zeros(len(self._column_domain))
        importances[self._column_domain.sizes == 0] = np.abs(self._get_numeric_weights()).sum(axis=1)
        for index in np.flatnonzero(self._column_domain.sizes).tolist():
            importances[index] = np.ptp(self._get_label_weights(index), axis=0).sum()
        return importances

    @property
    def penalty(self) -> str | None:
        """The penalty's name in scikit-learn. With "l1", `SelectFromModel` keeps every column of nonzero weight."""
        if self.l1:
            return "elasticnet" if self.l2 else "l1"
        return "l2" if self.l2 else None

    def decision_function(self, X: Any) -> Floats:
        """Compute the linear score of each class for each row.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (rows, columns)
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (rows, classes) or (rows,)
            The scores. For two classes, the log odds of the second.
        """
        scores = self._compute_scores(X)
        return scores[1] - scores[0] if len(scores) == 2 else scores.T - self._compute_uncentered_bias().mean()

    @cached_property
    def model_(self) -> Model:
        """A graphical model with the same class probabilities for every row without missing values.

        It is a `LogLinear` model if all columns are categorical, and otherwise a `BayesianNetwork`.
        """
        check_is_fitted(self, "n_iter_")
        domain = self._build_model_domain()
        categorical_indices = np.flatnonzero(self._column_domain.sizes).tolist()
        label_weights = {index: self._get_label_weights(index).T for index in categorical_indices}
        bias = self._weights[0]
        if not self._means.size:
            return build_log_linear_model(domain, bias, label_weights)
        return build_naive_bayes_network(
            domain, bias, label_weights, self._get_numeric_weights(), self._means, self._sds
        )

    def _get_numeric_weights(self) -> Floats:
        """Return the (numeric columns, classes) weights."""
        return self._weights[1 : 1 + self._means.size]

    def _get_label_weights(self, column_index: int) -> Floats:
        """Return the (labels, classes) weights of a categorical column."""
        start = 1 + self._means.size + self._indicator_starts[column_index]
        return self._weights[start : start + self._column_domain.sizes[column_index]]

    def _compute_uncentered_bias(self) -> Floats:
        """Return each class's score where all numeric columns are 0 and no indicator is set."""
        bias: Floats = self._weights[0] - self._means @ self._get_numeric_weights()
        return bias

    def _compute_linear_model(self) -> tuple[Floats, Floats]:
        """Return `coef_` and `intercept_`, or raise `AttributeError` if a column has labels other than bools."""
        check_is_fitted(self, "n_iter_")
        domain = self._column_domain
        coefficients = np.zeros((len(domain), self.classes_.size))
        coefficients[domain.sizes == 0] = self._get_numeric_weights()
        intercepts = self._compute_uncentered_bias()
        intercepts -= intercepts.mean()
        for index in np.flatnonzero(domain.sizes).tolist():
            labels = domain.labels[index]
            if not all(isinstance(label, bool) for label in labels):
                raise AttributeError(
                    f"coef_ and intercept_ need numeric or boolean columns, but {domain.variables[index]!r} is "
                    "categorical. Read weights_, which has a row for each label, or feature_importances_."
                )
            weights_by_label = dict(zip(labels, self._get_label_weights(index), strict=True))
            coefficients[index] = weights_by_label.get(True, 0) - weights_by_label.get(False, 0)
            intercepts += weights_by_label.get(False, 0)
        if self.classes_.size == 2:
            return np.diff(coefficients, axis=1).T, np.diff(intercepts)
        return coefficients.T, intercepts

    def _fit_sparse_matrix(self, matrix: Any, class_codes: Indices, weights: Floats | None, options: Options) -> bool:
        """Fit with the dense columns as `_column_domain` and the others as sparse terms, then merge their weights."""
        if self.states:
            return super()._fit_sparse_matrix(matrix, class_codes, weights, options)
        full_domain = Domain(dict.fromkeys(range(matrix.shape[1]), ()))
        full_domain.get_indices(self.continuous)  # raises for an unknown column
        is_dense = find_dense_columns(matrix)
        dense_indices = np.flatnonzero(is_dense)
        self._column_domain = Domain(dict.fromkeys(dense_indices.tolist(), ()))
        frame = pd.DataFrame(to_dense(matrix[:, is_dense], options.memory_limit), columns=dense_indices, copy=False)
        data = TrainingData.from_input(self._column_domain, frame, weights)
        sparse_columns = matrix[:, ~is_dense]
        if weights is not None:
            sparse_columns = sparse_columns[weights > 0]
        has_converged = self._fit_parameters(self._append_classes(data, class_codes, options), sparse_columns)

        column_order = np.argsort(np.append(dense_indices, np.flatnonzero(~is_dense)))
        split_indices = [1, 1 + dense_indices.size, len(self._weights) - sparse_columns.shape[1]]
        bias, dense_coefficients, indicator_weights, sparse_coefficients = np.split(self._weights, split_indices)
        sparse_means, sparse_sds = compute_column_moments(sparse_columns, data.weights)
        numeric_weights = np.vstack([dense_coefficients, sparse_coefficients])[column_order]
        self._weights = np.vstack([bias + sparse_means @ sparse_coefficients, numeric_weights, indicator_weights])
        self._means = np.append(self._means, sparse_means)[column_order]
        self._sds = np.append(self._sds, sparse_sds)[column_order]
        self._column_domain = full_domain
        self._inferred_indices = set(range(len(full_domain)))
        self._integer_label_indices = set()
        self._set_indicator_layout(np.append(self._has_missing, np.zeros(sparse_means.size, np.bool_))[column_order])
        return has_converged

    def _fit_parameters(self, data: ShardedData, sparse_columns: Any = None) -> bool:
        """Fit the weights. `sparse_columns` is a CSR matrix of additional numeric columns, whose weights come last."""
        data = data.persist()
        class_count = np.count_nonzero(data.sum(_count_classes, self.classes_.size, operations_per_row=1))
        if class_count < 2:
            raise EvidenceError("y has only one class in the rows of nonzero weight, but Logistic needs at least two.")
        self._set_indicator_layout(data.summary.is_incomplete[:-1])
        l1 = validate_non_negative("l1", self.l1)
        l2 = validate_non_negative("l2", self.l2)
        outliers_by_column = find_extreme_outliers(data, self._column_domain, bool(l1 or l2))
        if not outliers_by_column:
            return self._optimize_weights(data, sparse_columns, l1, l2)

        # Fit without the outlier rows. That is the optimum for all rows if it classifies those rows with certainty.
        rows = data.collect("A fit with extreme outliers")
        inlier_indices = np.flatnonzero(~np.any([outliers.row_mask for outliers in outliers_by_column], axis=0))
        inliers = rows.select_rows(inlier_indices)
        if np.unique(inliers.codes[-1]).size < class_count:
            raise outliers_by_column[0].create_error()
        inlier_columns = None if sparse_columns is None else sparse_columns[inlier_indices]
        has_converged = self._optimize_weights(ShardedData.from_rows(inliers, data.options), inlier_columns, l1, l2)
        scores = self._score_encoded_rows(rows, sparse_columns)
        for outliers in outliers_by_column:
            if not outliers.are_classified_with_certainty(scores, rows.codes[-1]):
                raise outliers.create_error()
        return has_converged

    def _optimize_weights(self, data: ShardedData, sparse_columns: Any, l1: float, l2: float) -> bool:
        """Maximize the penalized likelihood, set the fitted attributes, and return whether the optimizer converged."""
        options = data.options
        sizes = self._column_domain.sizes
        _, self._means, self._sds = data.compute_column_statistics(np.arange(np.count_nonzero(sizes == 0)))
        total_weight = data.summary.total_weight
        # Only extreme columns are rescaled. That does not move the optimum: the penalty is either negligible or 0.
        sds = np.where(self._sds > 0, self._sds, 1)
        min_sd = 0 if l1 or l2 else 1 / _MAX_COLUMN_SD
        scales = sds.clip(min_sd, _MAX_COLUMN_SD) / sds
        shifts = compute_median_shifts(data, self._means)
        layout = TermLayout(self._means, shifts, scales, sizes, self._indicator_starts)
        likelihood = SoftmaxLikelihood(data, layout, self.classes_.size, sparse_columns)
        iterates = likelihood.generate_iterates(l1, l2, options.get("tolerance", DEFAULT_TOLERANCE) * total_weight)
        run = OptimizationRun(iterates, CONVERGENCE_WINDOW_ITERATIONS, total_weight, options)
        self._weights = likelihood.to_class_weights(run.run_to_convergence().current_iterate.state)
        self._weights[1 : 1 + scales.size] *= scales[:, None]
        self._weights[0] -= shifts @ self._weights[1 : 1 + scales.size]
        self.n_iter_ = run.build_fit_info("likelihood").iterations
        return run.converged

    def _set_indicator_layout(self, has_missing: Flags) -> None:
        """Assign each column an indicator for each of its labels, and then one more if it has missing values."""
        self._has_missing = has_missing
        self._indicator_starts = np.cumsum([0, *(self._column_domain.sizes + has_missing)])

    def _serialize_parameters(self) -> dict[str, Any]:
        arrays = {"gappy": self._has_missing, "means": self._means, "sds": self._sds, "weights": self._weights}
        return {name: serialize_array(array) for name, array in arrays.items()}

    def _restore_parameters(self, data: Mapping[str, Any]) -> bool:
        self._set_indicator_layout(np.array(data["gappy"], np.bool_).reshape(len(self._column_domain)))
        arrays = [np.array(data[key], float) for key in ("means", "sds", "weights")]
        self._means, self._sds, self._weights = arrays
        numeric_count = np.count_nonzero(self._column_domain.sizes == 0)
        term_count = 1 + numeric_count + self._indicator_starts[-1]
        expected_shapes = [(numeric_count,), (numeric_count,), (term_count, self.classes_.size)]
        if [array.shape for array in arrays] != expected_shapes:
            return False
        return all(np.isfinite(array).all() for array in arrays)

    def _score_encoded_rows(self, data: TrainingData, sparse_columns: Any = None) -> Floats:
        bias, numeric_weights, sparse_weights = np.split(self._weights, [1, 1 + self._means.size])
        scores: Floats = numeric_weights.T @ center_columns(data, self._means) + bias.T
        if sparse_weights.size:
            sparse_terms = build_sparse_terms(data, self._column_domain.sizes, self._indicator_starts, sparse_columns)
            scores += (sparse_terms @ sparse_weights).T
        return scores

    def _score_sparse_matrix(self, matrix: Any) -> Floats:
        if self._can_skip_centering() and np.all(np.abs(matrix.data) <= MAX_GAUSSIAN_MAGNITUDE):
            scores: Floats = matrix @ self._get_numeric_weights() + self._compute_uncentered_bias()
            return scores.T
        return super()._score_sparse_matrix(matrix)

    def _can_skip_centering(self) -> bool:
        """Return whether all columns are numeric, with means so small that uncentered scores lose no precision."""
        if self._means.size < len(self._column_domain):
            return False
        return bool((np.abs(self._means) @ np.abs(self._get_numeric_weights())).max() < _MAX_CANCELED_SCORE)

    def _score_numeric_array(self, input_array: np.ndarray, row_labels: Any) -> Floats | None:
        """Score complete rows by one matrix product, whose last row sums the cells to detect NaN and extreme values."""
        if self._can_skip_centering():
            numeric_weights = self._get_numeric_weights()
            ones = np.ones(len(numeric_weights))
            input_array = input_array.astype(np.float64, copy=False)
            with np.errstate(all="ignore"):
                if numeric_weights.shape[1] == 2:  # matrix-vector products avoid the packing step of a matrix product
                    scores: Floats = np.stack(
                        [np.zeros(len(input_array)), input_array @ (numeric_weights @ [-1, 1]), input_array @ ones]
                    )
                else:
                    scores = np.vstack([numeric_weights.T, ones]) @ input_array.T
            if np.abs(scores[-1]).max() <= MAX_GAUSSIAN_MAGNITUDE:
                scores[:-1] += self._compute_uncentered_bias()[:, None]
                return scores[:-1]
        return super()._score_numeric_array(input_array, row_labels)


def _count_classes(rows: TrainingData, class_count: int) -> Indices:
    return np.bincount(rows.codes[-1], minlength=class_count)
