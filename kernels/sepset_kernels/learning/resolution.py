"""Incremental estimation of the resolution of measured values.

A column's state has the fields below. It tracks two grids: the greatest common divisor of the differences
between values, which is robust to a change of units, and the last decimal digit, which is robust to a wide range.
"""

import numpy as np

from sepset_kernels.jit import Codes, Floats, Indices, helper, kernel, llvm_inline

GRID_ORIGIN = 0
"""The first value."""
GRID_ORIGIN_ERROR = 1
"""The rounding error of the first value, or -1 before the first value."""
GRID_STEP = 2
"""The common divisor: 0 while all values are equal, and `NO_GRID` once they have none."""
GRID_STEP_ERROR = 3
"""A bound on the error of the common divisor."""
GRID_DECIMAL_SCALE = 4
"""The smallest power of ten that makes every value an integer, or `NO_GRID`."""
NO_GRID = -1.0
INITIAL_GRID_STATE = (0.0, -1.0, 0.0, 0.0, 1.0)

_FLOAT64_RELATIVE_ERROR = 1e-15
_FLOAT32_RELATIVE_ERROR = 1.2e-7
_DIFFERENCE_RELATIVE_ERROR = 1e-13  # centering and scaling a column add relative errors to its differences
_MAX_ERROR_PER_STEP = 1e-2
_MAX_DECIMAL_SCALE = 1e22  # higher powers of ten are not exact
_MAX_EXACT_INTEGER = 2.0**53


@kernel
def update_grids(values: Floats, codes: Codes, variables: Indices, state_indices: Indices, states: Floats) -> None:
    """Refine `states` with the observed values of each column.

    values: (column_count, row_count). codes: (variable_count, row_count), negative where a value is missing.
    variables, state_indices: (column_count,), each column's row of `codes` and of `states`. states: (column_count, 5).
    """
    for column in range(len(values)):
        state_index = state_indices[column]
        for row in range(values.shape[1]):
            if states[state_index, GRID_STEP] == NO_GRID and states[state_index, GRID_DECIMAL_SCALE] == NO_GRID:
                break
            if codes[variables[column], row] < 0:
                continue
            value = values[column, row]
            error = _bound_rounding_error(value)
            states[state_index, GRID_DECIMAL_SCALE] = _refine_decimal_scale(
                states[state_index, GRID_DECIMAL_SCALE], value, error
            )
            if states[state_index, GRID_ORIGIN_ERROR] < 0:
                states[state_index, GRID_ORIGIN] = value
                states[state_index, GRID_ORIGIN_ERROR] = error
            else:
                _add_point(states, state_index, value, error)


@kernel
def merge_grids(states: Floats, other_states: Floats) -> None:
    """Refine states: (column_count, 5) with the values that `other_states`, of the same shape, summarize."""
    for index in range(len(states)):
        if other_states[index, GRID_ORIGIN_ERROR] < 0:
            continue
        if states[index, GRID_ORIGIN_ERROR] < 0:
            for field in range(states.shape[1]):
                states[index, field] = other_states[index, field]
            continue
        scale = states[index, GRID_DECIMAL_SCALE]
        other_scale = other_states[index, GRID_DECIMAL_SCALE]
        states[index, GRID_DECIMAL_SCALE] = NO_GRID if min(scale, other_scale) == NO_GRID else max(scale, other_scale)
        other_step = other_states[index, GRID_STEP]
        if other_step == NO_GRID:
            states[index, GRID_STEP] = NO_GRID
            states[index, GRID_STEP_ERROR] = 0.0
        _add_distance(states, index, other_step, other_states[index, GRID_STEP_ERROR])
        _add_point(states, index, other_states[index, GRID_ORIGIN], other_states[index, GRID_ORIGIN_ERROR])


@llvm_inline
def _add_point(states: Floats, index: int, value: float, value_error: float) -> None:
    """Refine the step of one row of states: (column_count, 5) with the distance of `value` from its origin."""
    distance = abs(value - states[index, GRID_ORIGIN])
    error = value_error + states[index, GRID_ORIGIN_ERROR]
    if error > 0:
        error += _DIFFERENCE_RELATIVE_ERROR * distance
    _add_distance(states, index, distance, error)


@llvm_inline
def _add_distance(states: Floats, index: int, distance: float, error: float) -> None:
    """Refine the step of one row of states: (column_count, 5) so that it divides `distance`."""
    if states[index, GRID_STEP] != NO_GRID:
        step, step_error = _refine_step(states[index, GRID_STEP], states[index, GRID_STEP_ERROR], distance, error)
        states[index, GRID_STEP] = step
        states[index, GRID_STEP_ERROR] = step_error


@llvm_inline
def _bound_rounding_error(value: float) -> float:
    """Bound the rounding error of `value`. One that uses all digits of a float32 is assumed to have been one."""
    magnitude = abs(value)
    if magnitude < _MAX_EXACT_INTEGER and value == np.rint(value):
        return 0.0
    if np.float32(value) == value and 1024 * value != np.rint(1024 * value):
        return _FLOAT32_RELATIVE_ERROR * magnitude
    return _FLOAT64_RELATIVE_ERROR * magnitude


@llvm_inline
def _refine_decimal_scale(scale: float, value: float, error: float) -> float:
    """Return the smallest power of ten from `scale` up that makes `value` an integer, or `NO_GRID`."""
    while scale != NO_GRID and abs(value * scale - np.rint(value * scale)) > error * scale:
        scale *= 10
        if error * scale > _MAX_ERROR_PER_STEP or scale > _MAX_DECIMAL_SCALE:
            scale = NO_GRID
    return scale


@helper
def _refine_step(step: float, step_error: float, distance: float, distance_error: float) -> tuple[float, float]:
    """Return the greatest common divisor of `step` and `distance`, and its error, by Euclid's algorithm."""
    if distance <= distance_error:
        return step, step_error
    if step == 0:
        return distance, distance_error
    dividend = distance
    dividend_error = distance_error
    while True:
        quotient = np.rint(dividend / step)
        remainder = abs(dividend - quotient * step)
        remainder_error = dividend_error + quotient * step_error
        if remainder_error > _MAX_ERROR_PER_STEP * step:
            return NO_GRID, 0.0
        if remainder <= remainder_error:
            break
        dividend = step
        dividend_error = step_error
        step = remainder
        step_error = remainder_error
    # A distance of many steps measures the step more precisely than the remainders do.
    step_count = np.rint(distance / step)
    if distance_error < step_count * step_error < 0.1 * step:
        step = distance / step_count
        return step, distance_error / step_count + _bound_rounding_error(step)
    return step, step_error
