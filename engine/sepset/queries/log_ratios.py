"""Error propagation for a log probability that is the difference of two log partition functions."""

from typing import Any

import numpy as np

from sepset.results import Info

_MAX_EXCESS_STANDARD_ERRORS = 4
"""The number of standard errors by which a plausible estimate may exceed its maximum."""
_MAX_EXCESS_WITHOUT_STDERR = 0.1
"""The difference, in log units, by which an estimate without a standard error may exceed its maximum."""
_ROUNDING_TOLERANCE = 1e-9


def compute_log_ratio(
    log_numerator: Any, numerator_info: Info, log_denominator: Any, denominator_info: Info, max_log_ratio: float = 0
) -> tuple[Any, Info]:
    """Return `log_numerator - log_denominator` and its accuracy.

    The terms are floats or arrays. An estimate is clipped to `max_log_ratio`. If it exceeds that limit by more than
    its error allows, one of the terms is wrong, and it is reported as not converged.
    """
    log_ratio = log_numerator - log_denominator
    if numerator_info.exact and denominator_info.exact:
        return log_ratio, Info(numerator_info.backend, exact=True)
    numerator_stderr = 0.0 if numerator_info.exact else numerator_info.stderr
    denominator_stderr = 0.0 if denominator_info.exact else denominator_info.stderr
    max_excess: Any
    if numerator_stderr is None or denominator_stderr is None:
        stderr = None
        max_excess = _MAX_EXCESS_WITHOUT_STDERR
    else:
        # The two estimates may share a seed. The sum of their standard errors is a bound for any correlation.
        stderr = np.add(numerator_stderr, denominator_stderr).tolist()
        max_excess = _MAX_EXCESS_STANDARD_ERRORS * np.array(stderr) + _ROUNDING_TOLERANCE
    is_plausible = np.all(log_ratio <= max_log_ratio + max_excess)
    is_converged = bool(numerator_info.converged and denominator_info.converged and is_plausible)
    backend_name = denominator_info.backend if numerator_info.exact else numerator_info.backend
    sample_sizes = [info.ess for info in (numerator_info, denominator_info) if info.ess is not None]
    ratio_info = Info(backend_name, False, is_converged, stderr, ess=min(sample_sizes, default=None))
    return np.minimum(log_ratio, max_log_ratio), ratio_info
