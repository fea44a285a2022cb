"""The backtracking line search of L-BFGS, Newton's method and accelerated EM."""

import math
from collections.abc import Callable
from typing import NamedTuple

ARMIJO_FRACTION = 1e-4
"""The fraction of its predicted gain that a step must achieve."""
# The factors by which a rejected step is shortened. The bounds safeguard the interpolation.
_MIN_SHRINK_FACTOR = 0.1
_MAX_SHRINK_FACTOR = 0.5
_INFEASIBLE_SHRINK_FACTOR = 0.2


class RejectedStep(NamedTuple):
    """A trial step that a line search must shorten.

    Attributes
    ----------
    predicted_change : float
        The first-order prediction of the change of the loss.
    loss_change : float
        The actual change.
    """

    predicted_change: float
    loss_change: float


def search_by_backtracking[Result](
    try_step: Callable[[float], Result | RejectedStep | None],
    step_length: float,
    max_trials: int,
    use_interpolation: bool = True,
) -> Result | None:
    """Shorten a step until `try_step` accepts it.

    Parameters
    ----------
    try_step : callable
        Maps a step length to a result if the step is acceptable, to a `RejectedStep` to try a shorter one, or to None
        to abandon the search.
    step_length : float
        The length of the first trial.
    max_trials : int
        The maximum number of calls of `try_step`.
    use_interpolation : bool, default True
        Whether to shorten a step to the minimum of the interpolating parabola. Otherwise the step is halved.

    Returns
    -------
    Result or None
        The result of the accepted step, or None if there is none.
    """
    for _ in range(max_trials):
        outcome = try_step(step_length)
        if not isinstance(outcome, RejectedStep):
            return outcome
        step_length *= _interpolate_shrink_factor(*outcome) if use_interpolation else _MAX_SHRINK_FACTOR
    return None


def _interpolate_shrink_factor(predicted_change: float, loss_change: float) -> float:
    """Return the fraction of a rejected step at which the parabola through its loss has its minimum, within bounds."""
    if not loss_change < math.inf:
        return _INFEASIBLE_SHRINK_FACTOR
    minimizer = -predicted_change / (2 * (loss_change - predicted_change))
    return min(max(minimizer, _MIN_SHRINK_FACTOR), _MAX_SHRINK_FACTOR)
