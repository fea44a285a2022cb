"""Comparison of the distributions of two models, whose names may have become strings or indices in a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sepset.inference.api import infer
from sepset.models.base import Model
from sepset.testing.comparisons import list_log_factors
from sepset.testing.report import assert_true
from sepset.utils.typing import Floats

_MAX_ASSIGNMENT_COUNT = 4096
_CONTINUOUS_ROW_COUNT = 50
_TOLERANCE = 1e-9


def assert_same_distribution(actual: Model, expected: Model) -> None:
    """Raise `AssertionError` unless the models give the same probabilities to corresponding assignments."""
    counts = f"it has {len(actual.variables)} variables, but should have {len(expected.variables)}"
    assert_true(len(actual.variables) == len(expected.variables), counts)
    try:
        _compare_models(actual, expected, prefers_indices=False)
    except AssertionError as error:
        # Names such as (1, 0) are either preserved, or replaced by the indices (0, 1).
        try:
            _compare_models(actual, expected, prefers_indices=True)
        except AssertionError:
            raise error from None


def enumerate_codes(sizes: Sequence[int]) -> Any:
    """Return all assignments of variables with these state counts, with shape (variable_count, assignment_count)."""
    return np.indices(sizes).reshape(len(sizes), -1)


def compute_log_weights(model: Model, codes: Any) -> Floats:
    """Return the log of the factor product for each column of `codes`."""
    log_weights = np.zeros(codes.shape[1])
    for scope, log_table in list_log_factors(model):
        log_weights += log_table[tuple(codes[scope])]
    return log_weights


def _match_names(actual_names: Sequence[Any], expected_names: Sequence[Any], prefers_indices: bool) -> list[int]:
    """Return the index in `actual_names` of each expected name: by its text if possible, and otherwise by order."""
    indices_by_text = {str(name): index for index, name in enumerate(actual_names)}
    indices = list(range(len(expected_names)))
    is_index_list = list(actual_names) == indices
    if (prefers_indices and is_index_list) or len(indices_by_text) < len(indices):
        return indices
    if indices_by_text.keys() != set(map(str, expected_names)):
        return indices
    return [indices_by_text[str(name)] for name in expected_names]


def _compare_models(actual: Model, expected: Model, prefers_indices: bool) -> None:
    variable_indices = _match_names(actual.variables, expected.variables, prefers_indices)
    code_maps = []
    for name, labels, index in zip(expected.variables, expected.domain.labels, variable_indices, strict=True):
        actual_labels = actual.domain.labels[index]
        assert_true(len(actual_labels) == len(labels), f"{name!r} has the labels {actual_labels}, but had {labels}")
        code_maps.append(np.array(_match_names(actual_labels, labels, prefers_indices), np.int64))
    compare = _compare_densities if expected.continuous else _compare_weights
    compare(actual, expected, variable_indices, code_maps)


def _compare_weights(actual: Model, expected: Model, variable_indices: list[int], code_maps: list[Any]) -> None:
    """Compare the log weights of all assignments, or of random ones, relative to the best of them."""
    sizes = expected.domain.sizes
    if np.log2(sizes).sum() <= np.log2(_MAX_ASSIGNMENT_COUNT):
        codes = enumerate_codes(sizes.tolist())
    else:
        codes = np.random.default_rng(0).integers(sizes[:, None], size=(sizes.size, _MAX_ASSIGNMENT_COUNT))
    actual_codes = np.empty_like(codes)
    actual_codes[variable_indices] = [code_map[row] for code_map, row in zip(code_maps, codes, strict=True)]
    expected_weights = compute_log_weights(expected, codes)
    actual_weights = compute_log_weights(actual, actual_codes)
    best_index = expected_weights.argmax()
    if np.isfinite(expected_weights[best_index]) and np.isfinite(actual_weights[best_index]):
        actual_weights += expected_weights[best_index] - actual_weights[best_index]
    is_close = np.isclose(actual_weights, expected_weights, _TOLERANCE, _TOLERANCE)
    if not is_close.all():
        index = is_close.argmin()
        labeled_codes = zip(expected.states.items(), codes[:, index], strict=True)
        assignment = {name: labels[code] for (name, labels), code in labeled_codes}
        raise AssertionError(
            f"the log weight of {assignment} is {actual_weights[index]}, but should be {expected_weights[index]}"
        )


def _compare_densities(actual: Model, expected: Model, variable_indices: list[int], code_maps: list[Any]) -> None:
    """Compare the log densities of rows that are drawn from the expected model."""
    import pandas as pd

    frame = infer(expected).sample(_CONTINUOUS_ROW_COUNT, seed=0)
    columns: dict[Any, Any] = {}
    for name, index, code_map in zip(expected.variables, variable_indices, code_maps, strict=True):
        labels = actual.domain.labels[index]
        values = [labels[code] for code in code_map[frame[name].cat.codes]] if labels else frame[name]
        columns[actual.variables[index]] = values
    expected_densities = infer(expected).log_likelihood(frame).to_numpy()
    actual_densities = infer(actual).log_likelihood(pd.DataFrame(columns)).to_numpy()
    is_close = np.isclose(actual_densities, expected_densities, _TOLERANCE, _TOLERANCE)
    index = int(is_close.argmin())
    assert_true(
        is_close[index],
        f"the log density of {frame.iloc[index].to_dict()} is {actual_densities[index]}, but should be "
        f"{expected_densities[index]}",
    )
