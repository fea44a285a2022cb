"""Comparison of the draws of a conditional with its density, for one assignment of its parents."""

from collections.abc import Callable

import numpy as np

from sepset.testing.comparisons import MAX_STANDARD_ERRORS
from sepset.testing.report import Declination, assert_true
from sepset.utils.typing import Floats

type _LogDensity = Callable[[Floats], Floats]

_TAIL_FRACTION = 0.002
_INTERVAL_COUNT = 120
_QUADRATURE_ORDERS = (16, 31)
"""The orders of two Gauss-Legendre rules, whose difference estimates the error of integration."""
_MAX_INTEGER_RANGE = 200_000


def assert_draws_match_density(draws: Floats, compute_log_density: _LogDensity) -> None:
    """Raise `AssertionError` unless the density gives each range of values the probability that the draws show.

    The ranges start at a low quantile of the draws and end at any higher one, so the largest tests the normalization.
    """
    is_outside_support = compute_log_density(draws) == -np.inf
    assert_true(not is_outside_support.any(), f"it drew {draws[is_outside_support.argmax()]:g}, whose density is 0")
    levels = np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, _INTERVAL_COUNT + 1)
    bounds = np.quantile(draws, levels, method="lower")
    if np.all(draws == np.floor(draws)):
        upper_bounds = np.unique(bounds)
        expected, integration_errors = _sum_probabilities(upper_bounds, compute_log_density), 0.0
    elif np.unique(bounds).size == bounds.size:
        upper_bounds = bounds[1:]
        coarse, expected = (_integrate_density(bounds, order, compute_log_density) for order in _QUADRATURE_ORDERS)
        integration_errors = 3 * np.abs(expected - coarse).max()
    else:
        neighbor = draws[:1] + 1e-6 * (1 + np.abs(draws[:1]))
        is_valid_point_mass = np.ptp(draws) > 0 or compute_log_density(neighbor)[0] == -np.inf
        assert_true(is_valid_point_mass, f"every row got the draw {draws[0]:g}, but the rows must be independent")
        raise Declination("the distribution has a point mass", "inconclusive")

    sorted_draws = np.sort(draws)
    actual = (sorted_draws.searchsorted(upper_bounds, "right") - sorted_draws.searchsorted(bounds[0])) / draws.size
    tolerances = MAX_STANDARD_ERRORS * (np.sqrt(actual * (1 - actual) / draws.size) + 2 / draws.size)
    index = int(np.argmax(np.abs(actual - expected) - tolerances))
    assert_true(
        abs(actual[index] - expected[index]) <= tolerances[index] + integration_errors,
        f"a fraction {actual[index]:.4g} of the draws is from {bounds[0]:g} to {upper_bounds[index]:g}, but the "
        f"density gives that range the probability {expected[index]:.4g}",
    )


def _sum_probabilities(bounds: Floats, compute_log_density: _LogDensity) -> Floats:
    """Return the probability of the integers from the first bound to each bound."""
    if bounds[-1] - bounds[0] > _MAX_INTEGER_RANGE:
        raise Declination("the draws span too many integers to sum over", "inconclusive")
    probabilities = np.exp(compute_log_density(np.arange(bounds[0], bounds[-1] + 1)))
    return np.asarray(probabilities.cumsum()[(bounds - bounds[0]).astype(np.int64)])


def _integrate_density(bounds: Floats, order: int, compute_log_density: _LogDensity) -> Floats:
    """Return the integral of the density from the first bound to each later bound."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half_widths = np.diff(bounds) / 2
    points = bounds[:-1, None] + half_widths[:, None] * (nodes + 1)
    densities = np.exp(compute_log_density(points.ravel())).reshape(points.shape)
    return np.cumsum(half_widths * (densities @ weights))
