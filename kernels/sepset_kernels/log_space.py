"""Normalization of short arrays in log space."""

import math

from sepset_kernels.jit import Floats, helper, kernel


@helper
def normalize_log_values(log_values: Floats, count: int, maximize: bool) -> float:
    """Subtract the log-sum-exp from `log_values`, or the maximum if `maximize` is set, and return that constant.

    log_values: (at least count,), updated in place. It is left unchanged if all its values are -inf.
    """
    maximum = -math.inf
    total = 0.0
    for i in range(count):
        maximum = max(maximum, log_values[i])
    if maximum == -math.inf:
        return maximum
    for i in range(0 if maximize else count):
        total += math.exp(log_values[i] - maximum)
    log_total = 0.0 if maximize else math.log(total)
    for i in range(count):
        log_values[i] = log_values[i] - maximum - log_total
    return maximum + log_total


@kernel(interpretable=True)
def subtract_row_maxima(log_values: Floats, row_maxima: Floats) -> None:
    """Subtract each row's maximum from that row, unless it is -inf.

    log_values: (row_count, state_count), updated in place. row_maxima: (row_count,), written.
    """
    for row in range(row_maxima.size):
        maximum = -math.inf
        for state in range(log_values.shape[1]):
            maximum = log_values[row, state] if log_values[row, state] > maximum else maximum
        for state in range(log_values.shape[1] if maximum > -math.inf else 0):
            log_values[row, state] -= maximum
        row_maxima[row] = maximum
