"""The three semirings in which a contraction program runs: sum-product, log-sum-exp and max-plus.

A semiring is represented by a scalar whose type identifies it. So numba compiles a kernel once for each semiring, with
the operations inlined, and dispatching among those versions adds almost nothing to a call.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sepset_kernels.definitions import Overloaded

type Semiring = np.int8 | np.int16 | np.int32

LINEAR = np.int8(0)
"""Sum-product in linear space, which is fast but limited to the range of floats."""
LOG = np.int16(1)
"""Sum-product in log space, which is slower but has no such limit."""
MAX = np.int32(2)
"""Max-product in log space."""

_NEGLIGIBLE_LOG_RATIO = 40  # exp(-40) is below the machine epsilon


def define_operation(
    linear_version: Callable[..., Any],
    log_version: Callable[..., Any],
    max_version: Callable[..., Any],
    *,
    allow_reassociation: bool = True,
) -> Any:
    """Return a function for kernels that dispatches on its first argument, the semiring, at compile time."""
    return Overloaded({LINEAR: linear_version, LOG: log_version, MAX: max_version}, allow_reassociation)


def _add_in_log_space(semiring: Semiring, x: float, y: float) -> float:
    maximum, minimum = (x, y) if x > y else (y, x)
    return maximum + math.log1p(math.exp(minimum - maximum)) if minimum > maximum - _NEGLIGIBLE_LOG_RATIO else maximum


get_zero = define_operation(lambda semiring: 0.0, lambda semiring: -math.inf, lambda semiring: -math.inf)
"""Return the additive identity of the semiring."""

add_values = define_operation(lambda semiring, x, y: x + y, _add_in_log_space, lambda semiring, x, y: x if x > y else y)
"""Return the sum of `x` and `y` in the semiring."""

multiply_values = define_operation(
    lambda semiring, x, y: x * y, lambda semiring, x, y: x + y, lambda semiring, x, y: x + y
)
"""Return the product of `x` and `y` in the semiring."""

compute_ratio = define_operation(
    lambda semiring, x, y: x / y, lambda semiring, x, y: math.exp(x - y), lambda semiring, x, y: math.exp(x - y)
)
"""Return the quotient of `x` and `y` in the semiring, converted to linear space."""
