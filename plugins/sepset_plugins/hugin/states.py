"""The subtypes of Hugin's discrete nodes: the values of their states in a formula, and the state of a result."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset.toolkit import LabelValue, as_number, parse_floats

Floats = NDArray[np.float64]

_RELATIVE_MATCH_TOLERANCE = 1e-12  # With this, 0.1 + 0.2 matches the state 0.3.
_RELATIVE_ENDPOINT_OFFSET = 1e-9  # The sample of an unbounded interval is this far from its finite endpoint.


class NodeStates(NamedTuple):
    """The states of a node. `values` has shape (state_count,), or (state_count + 1,) for the endpoints of intervals."""

    labels: Sequence[str]
    subtype: str = "label"
    values: Floats = np.empty(0)

    def compute_samples(self, name: str, sample_count: int) -> LabelValue | Floats:
        """Return the values of the states in a child's formula: labels, or numbers of shape (states, samples).

        An interval is represented by the midpoints of `sample_count` equal subintervals. One that is unbounded on one
        side is represented by a single value next to its endpoint.
        """
        if self.subtype == "label":
            return LabelValue(np.array(self.labels, object), None, self.labels, f"the labeled node {name!r}")
        if self.subtype != "interval":
            return self.values[:, None]
        fractions = (np.arange(sample_count) + 0.5) / sample_count
        samples = np.empty((len(self.labels), sample_count))
        for index, (low, high) in enumerate(pairwise(self.values.tolist())):
            if low == -np.inf and high == np.inf:
                raise ValueError(f"the interval of {name!r} is unbounded on both sides, so it has no value.")
            if low == -np.inf:
                samples[index] = high - _RELATIVE_ENDPOINT_OFFSET * max(1.0, abs(high))
            elif high == np.inf:
                samples[index] = low + _RELATIVE_ENDPOINT_OFFSET * max(1.0, abs(low))
            else:
                samples[index] = low + fractions * (high - low)
        return samples

    def compute_right_closed_mask(self) -> NDArray[np.bool_]:
        """Return whether each endpoint belongs to the interval on its left: the last one, or one of zero width."""
        is_closed = np.append(False, self.values[1:] == self.values[:-1])
        is_closed[-1] = True
        return is_closed

    def find_codes(self, value: Any) -> NDArray[np.intp]:
        """Return the index of the state that equals a deterministic result at each point, or raise ValueError."""
        if isinstance(value, LabelValue):
            results = np.ravel(np.array(value.text, object))
            code_by_label = {label: index for index, label in enumerate(self.labels)}
            codes = np.array([code_by_label.get(text, -1) for text in results.tolist()])
        else:
            results = np.ravel(as_number(value))
            codes = (
                self._find_interval_indices(results)
                if self.subtype == "interval"
                else self._find_value_indices(results)
            )
        if codes.min() < 0:
            raise ValueError(f"its formula gives {results.item(codes.argmin())!r}, which is none of its states.")
        return codes

    def _find_value_indices(self, numbers: Floats) -> NDArray[np.intp]:
        """Return the index of each number in `values`, or -1."""
        if not self.values.size:
            return np.full(numbers.shape, -1)
        order = np.argsort(self.values)
        values = self.values[order]
        nearest_indices = order[np.searchsorted(values[:-1] / 2 + values[1:] / 2, numbers)]
        return np.where(
            np.isclose(numbers, self.values[nearest_indices], rtol=_RELATIVE_MATCH_TOLERANCE, atol=0),
            nearest_indices,
            -1,
        )

    def _find_interval_indices(self, numbers: Floats) -> NDArray[np.intp]:
        """Return the index of the interval that holds each number, or -1."""
        margins = _RELATIVE_MATCH_TOLERANCE * np.where(np.isfinite(self.values), np.abs(self.values), 0.0)
        with np.errstate(over="ignore"):
            thresholds = np.where(
                self.compute_right_closed_mask(), np.nextafter(self.values + margins, np.inf), self.values - margins
            )
        codes = np.searchsorted(thresholds, numbers, side="right") - 1
        return np.where(codes < len(self.labels), codes, -1)


def parse_states(labels: list[str], attributes: Mapping[str, str]) -> NodeStates:
    """Apply a node's `subtype` and `state_values` to its `labels`, which Hugin may leave empty, or raise ValueError."""
    subtype = attributes.get("subtype", "label").strip().lower()
    tokens = attributes.get("state_values", "").replace("(", " ").replace(")", " ").split()
    values = np.empty(0)
    if subtype == "label":
        default_labels = list(map(str, range(len(labels))))
    elif subtype == "boolean":
        default_labels = ["false", "true"]
        values = np.array([0.0, 1.0])
    elif subtype == "number":
        default_labels = tokens
        values = _parse_values(tokens)
    elif subtype == "interval":
        default_labels = [f"{low} - {high}" for low, high in pairwise(tokens)]
        values = _parse_values(tokens)
        if (values[1:] < values[:-1]).any():
            raise ValueError("has state_values that decrease.")
    else:
        raise ValueError(f"has the subtype {subtype[:40]!r}, which is not label, boolean, number or interval.")
    if labels and len(labels) != len(default_labels):
        raise ValueError(f"has {len(labels)} states, but its subtype and values give {len(default_labels)}.")
    return NodeStates(labels if any(labels) else default_labels, subtype, values)


def _parse_values(tokens: Sequence[str]) -> Floats:
    values = parse_floats(tokens)
    if np.isnan(values).any():
        raise ValueError("has state_values that are not numbers.")
    return values
