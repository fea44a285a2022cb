"""Counting the free parameters of a model."""

import math
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from sepset.utils.typing import Indices

_MAX_EXACTLY_DISPLAYED_COUNT = 10**18
"""A count from this size on is displayed as a power of ten, since it can have thousands of digits."""


class ParameterCount(NamedTuple):
    """The number of free parameters of a model, and that of an unrestricted distribution of its variables."""

    free: int
    full_joint: int

    def __repr__(self) -> str:
        if self.full_joint < _MAX_EXACTLY_DISPLAYED_COUNT:
            joint_text = f"{self.full_joint:,}"
        else:
            joint_text = f"about 1e{math.log10(self.full_joint):.0f}"
        return f"<{self.free:,} free parameters; the full joint has {joint_text}>"


def count_full_joint_parameters(sizes: Indices) -> int:
    """Return the number of free parameters of an unrestricted conditional Gaussian over variables of these `sizes`.

    Each assignment of the discrete variables has a probability, and a mean and a covariance of the continuous ones.
    """
    continuous_count, *counts_by_size = np.bincount(sizes).tolist()
    assignment_count: int = math.prod(size**variable_count for size, variable_count in enumerate(counts_by_size, 1))
    gaussian_parameter_count = continuous_count * (continuous_count + 3) // 2
    return int(assignment_count * (1 + gaussian_parameter_count) - 1)


def count_scope_parameters(
    sizes: Indices, scopes: Iterable[Iterable[int]], child_indices: set[int] | None = None
) -> int:
    """Return the dimension of the hierarchical log-linear model that factors over `scopes` generate.

    Each nonempty subset of a scope is an interaction with prod(size - 1) parameters. With `child_indices`, the factors
    are normalized over those variables, which cancels the interactions that contain none of them.
    """
    degrees_of_freedom = (sizes - 1).tolist()
    distinct_scopes = {tuple(sorted(index for index in scope if degrees_of_freedom[index])) for scope in scopes}
    interactions: set[tuple[int, ...]] = set()
    for scope in distinct_scopes:
        for subset_size in range(1, len(scope) + 1):
            interactions.update(combinations(scope, subset_size))
    parameter_count = 0
    for interaction in interactions:
        if child_indices is None or not child_indices.isdisjoint(interaction):
            parameter_count += math.prod([degrees_of_freedom[index] for index in interaction])
    return parameter_count
