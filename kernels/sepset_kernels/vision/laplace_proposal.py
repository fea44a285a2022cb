"""A truncated Laplace proposal for the density exp(gradient t - curvature t² / 2) on an interval.

Unlike a truncated normal distribution, it can be sampled and normalized in closed form, however flat the density is
and however far outside the interval its unconstrained mode lies.
"""

import math
from typing import NamedTuple

from sepset_kernels.jit import helper, llvm_inline


class LaplaceProposal(NamedTuple):
    """The unnormalized density exp(-rate |t - mode|), truncated to an interval."""

    mode: float
    rate: float
    left_area: float
    """The integral below the mode, times `rate`."""
    right_area: float
    """The integral above the mode, times `rate`."""
    gradient: float
    """The derivative of the target's log density at the mode."""
    curvature: float
    """The negative second derivative of the target's log density."""


@helper
def build_proposal(gradient: float, curvature: float, lower_bound: float, upper_bound: float) -> LaplaceProposal:
    """Return the proposal for a target whose log density has the derivative `gradient` at t = 0."""
    mode = min(max(gradient / curvature, lower_bound), upper_bound)
    mode_gradient = gradient - curvature * mode
    rate = abs(mode_gradient) + math.sqrt(curvature)
    left_area = -math.expm1(rate * (lower_bound - mode))
    right_area = -math.expm1(rate * (mode - upper_bound))
    return LaplaceProposal(mode, rate, left_area, right_area, mode_gradient, curvature)


@llvm_inline
def sample_proposal(proposal: LaplaceProposal, uniform_variate: float) -> float:
    """Return the quantile of `proposal` at `uniform_variate`."""
    signed_area = uniform_variate * (proposal.left_area + proposal.right_area) - proposal.left_area
    return proposal.mode - math.copysign(1.0, signed_area) * math.log(1.0 - abs(signed_area)) / proposal.rate


@llvm_inline
def compute_log_weight(proposal: LaplaceProposal, t: float) -> float:
    """Return the log ratio of the target density to the proposal density at `t`, normalized to 0 at the mode."""
    deviation = t - proposal.mode
    return deviation * (proposal.gradient - proposal.curvature * deviation / 2) + proposal.rate * abs(deviation)
