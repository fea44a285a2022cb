"""The memory that planning takes before any table is allocated, which counts against `memory_limit`."""

from sepset.plugin import Declined
from sepset.utils.formatting import format_byte_size

UNCOUNTED_BYTES = 4e6
"""Planning may take this much under any limit, so that a small model can be sliced under a very low limit."""
REDUCTION_BYTES_PER_VARIABLE = 400.0
"""The memory for each variable in the array form and in the records that pruning uses."""
_PLAN_BYTES_PER_VARIABLE = 220.0
_PLAN_BYTES_PER_LEAF = 430.0


def estimate_plan_bytes(variable_count: int, leaf_count: int) -> float:
    """Return the peak bytes of one elimination order and its contraction tree, without their tables."""
    return _PLAN_BYTES_PER_VARIABLE * variable_count + _PLAN_BYTES_PER_LEAF * leaf_count


def check_planning_memory(planning_bytes: float, memory_limit: float) -> Declined | None:
    """Check whether planning fits in the memory limit. Up to 4 MB are accepted under any limit.

    Parameters
    ----------
    planning_bytes : float
        The estimated peak memory of planning.
    memory_limit : float
        The limit, in bytes.

    Returns
    -------
    Declined or None
        The reason to decline the query, or None if planning fits.
    """
    if planning_bytes <= max(memory_limit, UNCOUNTED_BYTES):
        return None
    reason = (
        f"planning needs about {format_byte_size(planning_bytes)}, and memory_limit is {format_byte_size(memory_limit)}"
    )
    return Declined(reason, too_costly=True)
