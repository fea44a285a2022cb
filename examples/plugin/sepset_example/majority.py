"""An example conditional distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

import sepset as ss


@dataclass(frozen=True)
class Majority:
    """A variable that takes the most frequent label of its parents. Ties are broken uniformly at random."""

    variable: str
    states: tuple[str, ...]
    parents: tuple[str, ...]

    def tabulate(self, parent_states: Sequence[Sequence[Any]]) -> Any:
        """Return the probabilities of the states, with a row for each assignment of the parents."""
        if not all(set(labels) <= set(self.states) for labels in parent_states):
            raise ss.ModelError(f"The parents of {self.variable!r} must have its labels: {self.states}.")
        vote_counts = np.array([[labels.count(state) for state in self.states] for labels in product(*parent_states)])
        is_majority = vote_counts == vote_counts.max(axis=1, keepdims=True)
        return is_majority / is_majority.sum(axis=1, keepdims=True)

    def to_data(self) -> dict[str, Any]:
        """Convert the distribution to JSON-compatible data."""
        return {"type": "Majority", "variable": self.variable, "states": [*self.states], "parents": [*self.parents]}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Majority:
        """Rebuild the distribution from the result of `to_data`."""
        return cls(data["variable"], tuple(data["states"]), tuple(data["parents"]))
