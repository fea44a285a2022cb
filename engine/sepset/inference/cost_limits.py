"""The rule that admits or rejects a backend's cost, for both backend selection and delegation."""

from sepset.approximate.cost_estimates import APPROXIMATION_NOT_REQUESTED
from sepset.plugin import Assessment, Cost, Declined
from sepset.runtime.budget import OPERATIONS_PER_SECOND
from sepset.utils.formatting import format_byte_size


class CostLimits:
    """The limits that the cost of a backend must satisfy.

    `max_exact_operations` applies only to an exact backend, since an approximate one can stop early.
    """

    def __init__(self, memory_limit: float, max_exact_operations: float, allow_approximate: bool) -> None:
        self._memory_limit = memory_limit
        self._max_exact_operations = max_exact_operations
        self._allow_approximate = allow_approximate

    def filter_assessment(self, assessment: Assessment) -> Assessment:
        """Return `Declined` for a cost that violates a limit, and any other assessment unchanged."""
        if not isinstance(assessment, Cost):
            return assessment
        if not assessment.exact and not self._allow_approximate:
            return APPROXIMATION_NOT_REQUESTED
        if assessment.memory > self._memory_limit:
            required_size = format_byte_size(assessment.memory)
            allowed_size = format_byte_size(self._memory_limit)
            return Declined(f"it needs {required_size}, and memory_limit is {allowed_size}", too_costly=True)
        if assessment.exact and assessment.operations > self._max_exact_operations:
            seconds = assessment.operations / OPERATIONS_PER_SECOND
            return Declined(f"it would take about {seconds:.2g} s, which is over time_limit", too_costly=True)
        return assessment
