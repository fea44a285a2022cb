"""Rescaling that keeps linear-space tables within the range of floats.

Every table has bounds on its nonzero entries. They are propagated in constant time, and are tightened only when they
become extreme. A run stops before it multiplies two tables whose product could leave the range, so no entry ever
underflows or overflows.
"""

import math

from sepset_kernels.jit import Floats, Record, helper
from sepset_kernels.semirings import Semiring, define_operation, get_zero

MIN_LINEAR_VALUE = 1e-300
"""The smallest nonzero entry in linear space, which is above the subnormal floats. Its inverse is the largest."""
_RESCALING_THRESHOLD = 1e-75  # a table is rescaled if its bounds pass this value or its inverse

_is_maximizing = define_operation(lambda semiring: False, lambda semiring: False, lambda semiring: True)


@helper
def is_product_in_range(a_bounds: Record, b_bounds: Record, term_count: int) -> bool:
    """Return whether every nonzero sum of `term_count` products of two tables' entries is a normal float."""
    return (  # type: ignore[no-any-return]
        a_bounds.lower * b_bounds.lower > MIN_LINEAR_VALUE
        and a_bounds.upper * b_bounds.upper * term_count < 1 / MIN_LINEAR_VALUE
    )


@helper
def propagate_bounds(bounds: Record, a_bounds: Record, b_bounds: Record, term_count: int, semiring: Semiring) -> bool:
    """Derive the `bounds` of sums of `term_count` products, and return whether each lane must now be rescaled.

    In log space that is always so, in order that a large total causes no loss of precision in the differences.
    """
    if get_zero(semiring) != 0:
        return not _is_maximizing(semiring)
    bounds.lower = a_bounds.lower * b_bounds.lower
    bounds.upper = a_bounds.upper * b_bounds.upper * term_count
    if bounds.lower > _RESCALING_THRESHOLD and bounds.upper < 1 / _RESCALING_THRESHOLD:
        return False
    bounds.lower = 1.0
    bounds.upper = 1.0
    return True


@helper
def rescale_table(node: Record, table: Floats, bounds: Record, log_scales: Floats, semiring: Semiring) -> None:
    """Rescale each lane of a table, and tighten its `bounds`.

    table: (node.size,), updated. log_scales: (lane_count,), accumulated.
    """
    for lane in range(node.lane_count):
        minimum, maximum = find_extremes(table, lane, node.size, node.lane_count, semiring)
        divide_entries(table, lane, node.size, node.lane_count, minimum, maximum, semiring)
        record_scale(node, lane, minimum, maximum, bounds, log_scales, semiring)


@helper
def find_extremes(table: Floats, start: int, stop: int, stride: int, semiring: Semiring) -> tuple[float, float]:
    """Return the smallest nonzero entry and the largest entry of `table[start:stop:stride]`."""
    minimum = math.inf
    maximum = get_zero(semiring)
    for entry in range(start, stop, stride):
        value = table[entry]
        minimum = value if get_zero(semiring) < value < minimum else minimum
        maximum = value if value > maximum else maximum
    return minimum, maximum


@helper
def divide_entries(
    table: Floats, start: int, stop: int, stride: int, minimum: float, maximum: float, semiring: Semiring
) -> None:
    """Center the lane that has these extremes on 1, or in log space subtract its maximum, in a range of entries."""
    if maximum > get_zero(semiring):
        center = _compute_center(minimum, maximum) if get_zero(semiring) == 0 else maximum
        for entry in range(start, stop, stride):
            table[entry] = table[entry] / center if get_zero(semiring) == 0 else table[entry] - center


@helper
def record_scale(
    node: Record, lane: int, minimum: float, maximum: float, bounds: Record, log_scales: Floats, semiring: Semiring
) -> None:
    """Account for `divide_entries` on a lane, in `bounds` and in `log_scales`: (lane_count,).

    A table without a row axis scales every lane.
    """
    if maximum > get_zero(semiring):
        log_scale = maximum
        if get_zero(semiring) == 0:
            center = _compute_center(minimum, maximum)
            log_scale = math.log(center)
            if maximum / center > bounds.upper:
                bounds.upper = maximum / center
                bounds.lower = 1 / bounds.upper
        for scaled_lane in range(lane, lane + 1 if node.lane_count > 1 else log_scales.size):
            log_scales[scaled_lane] += log_scale


@helper
def _compute_center(minimum: float, maximum: float) -> float:
    """Return the geometric mean, without a product that could leave the range of floats."""
    return math.sqrt(minimum) * math.sqrt(maximum)
