"""Labeled results. They wrap a backend's arrays, and resolve names and labels lazily."""

from sepset.results.assignments import Assignment, Ranking, Traces, build_categorical
from sepset.results.counts import Counts
from sepset.results.distributions import Distribution, Marginals
from sepset.results.info import Info, Number, attach_info

__all__ = [
    "Assignment",
    "Counts",
    "Distribution",
    "Info",
    "Marginals",
    "Number",
    "Ranking",
    "Traces",
    "attach_info",
    "build_categorical",
]
