"""Imputation by predictive mean matching, which suits a score whose conditional distributions are unknown.

Each variable is regressed on its Markov blanket. A missing value is then copied from an observed row with a similar
prediction, so a count stays a count, and a positive value stays positive.
"""

import numpy as np
from scipy.spatial import KDTree

from sepset.data.training_data import TrainingData
from sepset.learning.structure.constraints import ParentSet
from sepset.plugin import StructureData
from sepset.utils.typing import Flags, Floats, Indices

_SWEEPS_PER_ROUND = 2
_DONOR_COUNT = 8
_MAX_INDICATOR_COUNT = 16  # only the most frequent labels of a variable get a feature
_MAX_MATCHED_DIMENSIONS = 3
_MIN_ROWS_PER_FEATURE = 20  # with fewer, the regression omits the products of features
_MAX_PRODUCT_COUNT = 120
_RIDGE_PENALTY = 1e-6
_TIE_BREAKING_SD = 1e-9


class MatchingImputer:
    """Resamples the missing values of `data` in place. Its rows are copies of those of `observed_data`, in order."""

    def __init__(
        self, data: TrainingData, is_missing: Flags, observed_data: StructureData, rng: np.random.Generator
    ) -> None:
        self._data = data
        self._is_missing = is_missing
        self._observed_data = observed_data
        self._rng = rng

    def resample_missing_values(self, parent_sets: list[ParentSet]) -> None:
        """Resample each incomplete variable given its Markov blanket in the graph with these parents."""
        blankets: list[set[int]] = [set() for _ in parent_sets]
        for child, parents in enumerate(parent_sets):
            for variable in (*parents, child):
                blankets[variable].update(parents, [child])
        has_donors_and_recipients = self._is_missing.any(axis=1) & ~self._is_missing.all(axis=1)
        for _ in range(_SWEEPS_PER_ROUND):
            for variable in np.flatnonzero(has_donors_and_recipients).tolist():
                self._resample_variable(variable, sorted(blankets[variable] - {variable}))

    def _resample_variable(self, variable: int, blanket: list[int]) -> None:
        data = self._data
        recipient_rows = np.flatnonzero(self._is_missing[variable])
        donor_rows = np.flatnonzero(~self._is_missing[variable, : self._observed_data.weights.size])
        predictions = self._predict_variable(variable, blanket, donor_rows, recipient_rows)
        predictions += self._rng.normal(scale=_TIE_BREAKING_SD, size=predictions.shape)
        tree = KDTree(predictions[: donor_rows.size])
        neighbor_ranks = list(range(1, min(_DONOR_COUNT, donor_rows.size) + 1))
        candidate_rows = donor_rows[tree.query(predictions[donor_rows.size :], neighbor_ranks)[1]]
        # The first arrival of exponential clocks selects a candidate in proportion to its weight.
        arrival_times = self._rng.exponential(size=candidate_rows.shape) / data.weights[candidate_rows]
        source_rows = candidate_rows[np.arange(recipient_rows.size), arrival_times.argmin(axis=1)]
        value_index = data.value_indices[variable]
        column = data.codes[variable] if value_index < 0 else data.values[value_index]
        column[recipient_rows] = column[source_rows]

    def _predict_variable(
        self, variable: int, blanket: list[int], donor_rows: Indices, recipient_rows: Indices
    ) -> Floats:
        """Return the (row_count, dimension_count) predictions for the donors, followed by those for the recipients."""
        rows = np.concatenate([donor_rows, recipient_rows])
        features = np.vstack([np.ones(rows.size), *(self._encode_variable(member, rows) for member in blanket)])
        product_count = len(features) * (len(features) + 1) // 2
        if product_count <= min(donor_rows.size / _MIN_ROWS_PER_FEATURE, _MAX_PRODUCT_COUNT):
            left_indices, right_indices = np.triu_indices(len(features))
            features = features[left_indices] * features[right_indices]
        donor_features = features[:, : donor_rows.size]
        donor_weights = self._data.weights[donor_rows]
        weighted_features = donor_features * (donor_weights / donor_weights.sum())
        gram_matrix = weighted_features @ donor_features.T + _RIDGE_PENALTY * np.eye(len(features))
        targets = self._encode_variable(variable, donor_rows)
        predictions: Floats = features.T @ np.linalg.solve(gram_matrix, weighted_features @ targets.T)
        if len(targets) > _MAX_MATCHED_DIMENSIONS:
            principal_axes = np.linalg.eigh(np.cov(predictions.T))[1]
            predictions = predictions @ principal_axes[:, -_MAX_MATCHED_DIMENSIONS:]
        return predictions

    def _encode_variable(self, variable: int, rows: Indices) -> Floats:
        """Return the (feature_count, row_count) features: a standardized number, or indicators of labels."""
        data = self._data
        if data.value_indices[variable] >= 0:
            numbers = data.values[data.value_indices[variable], rows]
        elif self._observed_data.is_numeric(variable):
            numbers = self._observed_data.compute_once(_get_label_numbers, variable)[data.codes[variable, rows]]
        else:
            codes = data.codes[variable, rows]
            frequent_codes = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_INDICATOR_COUNT]
            return (codes == frequent_codes[:, None]).astype(np.float64)  # type: ignore[no-any-return]
        deviations: Floats = numbers - numbers.mean()
        return deviations[None] / (deviations.std() or 1.0)


def _get_label_numbers(data: StructureData, variable: int) -> Floats:
    """Return the number of each label that is observed, and 0 for the others."""
    codes = data.training_data.codes[variable]
    is_observed = codes >= 0
    label_numbers = np.zeros(data.sizes[variable])
    label_numbers[codes[is_observed]] = data.get_numbers(variable)[is_observed]
    return label_numbers
