"""The statistical distributions of Hugin's table generator, and their probabilities over a node's states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sepset.toolkit import as_number
from sepset_plugins.hugin.states import Floats, NodeStates

_MAX_UNCOVERED_PROBABILITY = 1e-9
_UNBOUNDED_COUNT_FAMILIES = ("poisson", "nbinom")
_COUNT_FAMILIES = ("binom", *_UNBOUNDED_COUNT_FAMILIES)


class CategoricalDistribution(NamedTuple):
    """An unnormalized weight for each state, of shape (state_count,) or (point_count, state_count)."""

    weights: Floats

    def compute_rows(self, states: NodeStates) -> Floats:
        """Return the normalized weights, or raise ValueError."""
        if self.weights.shape[-1] != len(states.labels):
            raise ValueError(f"its formula must give a number for each of its {len(states.labels)} states.")
        totals = self.weights.sum(axis=-1, keepdims=True)
        if not (self.weights.min() >= 0 and totals.min() > 0):
            raise ValueError("its formula gives weights that are negative, or all zero.")
        return self.weights / totals


class ParametricDistribution(NamedTuple):
    """A family of `scipy.stats` with its arguments, truncated to the range from `lower_bound` to `upper_bound`."""

    family: str
    arguments: tuple[Any, ...]
    lower_bound: Any = -np.inf
    upper_bound: Any = np.inf

    def compute_rows(self, states: NodeStates) -> Floats:
        """Return the probability of each state at each point, or raise ValueError."""
        if states.subtype != "interval" and not (states.subtype == "number" and self.family in _COUNT_FAMILIES):
            subtypes = "number or interval" if self.family in _COUNT_FAMILIES else "interval"
            raise ValueError(f"its formula gives a distribution that needs the subtype {subtypes}.")
        lower_bound = np.reshape(self.lower_bound, (-1, 1))
        upper_bound = np.reshape(self.upper_bound, (-1, 1))
        starts, stops = self._find_ranges(states)
        with np.errstate(all="ignore"):
            probabilities = self._compute_probabilities(
                np.clip(starts, lower_bound, upper_bound), np.clip(stops, lower_bound, upper_bound)
            )
            totals = probabilities.sum(axis=1, keepdims=True)
            coverage = totals / self._compute_probabilities(lower_bound, upper_bound)
        if not np.isfinite(coverage).all() or (lower_bound >= upper_bound).any():
            raise ValueError("its formula gives a distribution whose parameters are out of range.")
        if np.abs(coverage - 1).max() > _MAX_UNCOVERED_PROBABILITY:
            raise ValueError(
                f"its states cover only {coverage.min():.9g} of the distribution that its formula gives. "
                "Add states, or truncate the distribution."
            )
        return probabilities / totals

    def _find_ranges(self, states: NodeStates) -> tuple[Floats, Floats]:
        """Return the range of each state, as an exclusive start and an inclusive stop."""
        if states.subtype == "number":
            stops = states.values.copy()
            if self.family in _UNBOUNDED_COUNT_FAMILIES:
                stops[stops.argmax()] = np.inf  # The largest state includes the upper tail.
            return np.ceil(states.values) - 1, stops
        edges = states.values
        if self.family in _COUNT_FAMILIES:
            edges = np.where(states.compute_right_closed_mask(), np.floor(edges), np.ceil(edges) - 1)
        return edges[:-1], edges[1:]

    def _compute_probabilities(self, starts: Floats, stops: Floats) -> Floats:
        """Return the probability of each range. In the upper tail, the survival function avoids loss of precision."""
        import scipy.stats

        family = getattr(scipy.stats, self.family)
        arguments = [np.reshape(argument, (-1, 1)) for argument in self.arguments]
        start_cdf = family.cdf(starts, *arguments)
        lower_tail = family.cdf(stops, *arguments) - start_cdf
        upper_tail = family.sf(starts, *arguments) - family.sf(stops, *arguments)
        return np.maximum(np.where(start_cdf < 0.5, lower_tail, upper_tail), 0.0)  # type: ignore[no-any-return]


def _define_family(
    family: str, convert_parameters: Callable[..., tuple[Any, ...]]
) -> Callable[..., ParametricDistribution]:
    """Return a constructor for `family`. `convert_parameters` maps Hugin's parameters to SciPy's."""

    def build_distribution(*arguments: Any) -> ParametricDistribution:
        return ParametricDistribution(family, convert_parameters(*map(as_number, arguments)))

    return build_distribution


def _convert_pert_parameters(low: Any, mode: Any, high: Any, shape: Any = 4.0) -> tuple[Any, ...]:
    if np.any((mode < low) | (mode > high)):
        raise ValueError("the mode of PERT must be between its minimum and its maximum.")
    fraction = (mode - low) / (high - low)
    return 1 + shape * fraction, 1 + shape * (1 - fraction), low, high - low


def _convert_beta_parameters(alpha: Any, beta: Any, *bounds: Any) -> tuple[Any, ...]:
    if len(bounds) not in (0, 2):
        raise TypeError
    low, high = bounds or (0.0, 1.0)
    return alpha, beta, low, high - low


def _truncate_distribution(distribution: Any, lower_bound: Any, upper_bound: Any = np.inf) -> ParametricDistribution:
    if not isinstance(distribution, ParametricDistribution) or distribution.family in _COUNT_FAMILIES:
        raise ValueError("the first argument of truncate must be a continuous distribution.")
    return distribution._replace(
        lower_bound=np.maximum(distribution.lower_bound, as_number(lower_bound)),
        upper_bound=np.minimum(distribution.upper_bound, as_number(upper_bound)),
    )


def _build_categorical(first_weight: Any, *other_weights: Any) -> CategoricalDistribution:
    return CategoricalDistribution(
        np.stack(np.broadcast_arrays(*map(as_number, (first_weight, *other_weights))), axis=-1)
    )


def _build_noisy_or(*arguments: Any) -> CategoricalDistribution:
    """Return a noisy-OR distribution, given each cause followed by the probability that it is inhibited."""
    if len(arguments) % 2:
        raise ValueError("NoisyOR needs an inhibitor after each cause.")
    false_probability: Any = 1.0
    for cause, inhibitor in zip(map(as_number, arguments[::2]), map(as_number, arguments[1::2]), strict=True):
        if np.any((inhibitor < 0) | (inhibitor > 1)):
            raise ValueError("the inhibitors of NoisyOR must be from 0 to 1.")
        false_probability = false_probability * np.where(cause, inhibitor, 1.0)
    return _build_categorical(false_probability, 1 - false_probability)


DISTRIBUTIONS: dict[str, Callable[..., Any]] = {
    "distribution": _build_categorical,
    "noisyor": _build_noisy_or,
    "binomial": _define_family("binom", lambda count, probability: (count, probability)),
    "poisson": _define_family("poisson", lambda mean: (mean,)),
    "negativebinomial": _define_family("nbinom", lambda count, probability: (count, probability)),
    "geometric": _define_family("nbinom", lambda probability: (1, probability)),
    "normal": _define_family("norm", lambda mean, variance: (mean, np.sqrt(variance))),
    "lognormal": _define_family(
        "lognorm", lambda mean, variance, location=0.0: (np.sqrt(variance), location, np.exp(mean))
    ),
    "beta": _define_family("beta", _convert_beta_parameters),
    "gamma": _define_family("gamma", lambda shape, scale, location=0.0: (shape, location, scale)),
    "exponential": _define_family("expon", lambda rate, location=0.0: (location, 1 / rate)),
    "weibull": _define_family("weibull_min", lambda shape, scale, location=0.0: (shape, location, scale)),
    "uniform": _define_family("uniform", lambda low, high: (low, high - low)),
    "triangular": _define_family("triang", lambda low, mode, high: ((mode - low) / (high - low), low, high - low)),
    "pert": _define_family("beta", _convert_pert_parameters),
    "truncate": _truncate_distribution,
}
