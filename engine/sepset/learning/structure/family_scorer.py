"""The cached and validated calls to a score, under the user's constraints."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from sepset.errors import InvalidArgument, ModelError
from sepset.learning.structure.constraints import GraphConstraints, ParentSet
from sepset.plugin import Score, StructureData
from sepset.utils.names import format_values
from sepset.utils.typing import Flags, Floats, Indices

_MAX_CACHED_GAINS = 1 << 24
_MAX_CACHED_SCORES = 1 << 20


class FamilyScorer:
    """The scores of families on one set of complete rows. A family that violates `constraints` scores -inf.

    `poll_timeout` is called between the evaluations of one family's neighbors. If it returns true, the remaining
    neighbors are skipped, and their gains are -inf.
    """

    def __init__(
        self, score: Score, data: StructureData, constraints: GraphConstraints, poll_timeout: Callable[[], bool]
    ) -> None:
        self._score = score
        self._score_neighbors = getattr(score, "score_neighbors", None)
        self._score_batch_neighbors = getattr(score, "score_batch_neighbors", None)
        self._data = data
        self._constraints = constraints
        self._poll_timeout = poll_timeout
        self._scores: dict[tuple[int, ParentSet], float] = {}
        self.cached_gains: dict[tuple[int, ParentSet], tuple[float, Floats]] = {}
        """The recent results of `compute_gains`, by its arguments."""
        for child, parents in enumerate(constraints.required_parents):
            if parents:
                self.score_family(child, parents)

    def score_family(self, child: int, parents: ParentSet) -> float:
        """Return the score of a family."""
        family_score = self._scores.get((child, parents))
        if family_score is not None:
            return family_score
        if not self._constraints.allows_family(child, parents):
            return -math.inf
        if len(self._scores) >= _MAX_CACHED_SCORES:
            self._scores.clear()
        family_score = self._validate_score(self._score.score_family(self._data, child, list(parents)), child, parents)
        self._scores[child, parents] = family_score
        return family_score

    def compute_gains(self, child: int, parents: ParentSet) -> tuple[float, Floats]:
        """Return the score of a family, and the gain of adding or removing each variable."""
        result = self.cached_gains.get((child, parents))
        if result is not None:
            return result
        variable_count = self._data.sizes.size
        if len(self.cached_gains) * variable_count > _MAX_CACHED_GAINS:
            self.cached_gains.clear()
        is_parent = np.zeros((1, variable_count), np.bool_)
        is_parent[0, list(parents)] = True
        scores, gains = self.compute_batch_gains(np.array([child], np.int64), is_parent)
        result = float(scores[0]), gains[0]
        self.cached_gains[child, parents] = result
        return result

    def compute_batch_gains(self, children: Indices, is_parent: Flags) -> tuple[Floats, Floats]:
        """Return the score of each family, and the gain of adding or removing each variable."""
        if not self._constraints.has_constraints:
            return self._evaluate_gains(children, is_parent, None)
        is_allowed, is_changeable = self._constraints.find_allowed_changes(children, is_parent)
        scores = np.full(children.size, -np.inf)
        gains = np.full(is_parent.shape, -np.inf)
        if is_allowed.any():
            scores[is_allowed], gains[is_allowed] = self._evaluate_gains(
                children[is_allowed], is_parent[is_allowed], is_changeable[is_allowed]
            )
        gains[~is_changeable] = -np.inf
        return scores, gains

    def _evaluate_gains(
        self, children: Indices, is_parent: Flags, is_changeable: Flags | None
    ) -> tuple[Floats, Floats]:
        """Return the result of `compute_batch_gains` for allowed families, but without masking the gains."""
        if self._score_batch_neighbors is not None:
            gains = self._validate_batch(self._score_batch_neighbors(self._data, children, is_parent), is_parent.shape)
        else:
            gains = np.empty(is_parent.shape)
            for index, child in enumerate(children.tolist()):
                candidates = self._constraints.is_allowed[child] if is_changeable is None else is_changeable[index]
                gains[index] = self._score_one_neighborhood(child, _list_parents(is_parent[index]), candidates)
        child_entries = np.arange(0, gains.size, gains.shape[1]) + children
        scores = gains.take(child_entries)
        offsets = scores
        if not all(map(math.isfinite, scores.tolist())):
            for index in np.flatnonzero(~np.isfinite(scores)).tolist():
                self._validate_score(float(scores[index]), int(children[index]), _list_parents(is_parent[index]))
                gains[index] = -np.inf
            offsets = np.where(scores > -np.inf, scores, 0)
        gains -= offsets[:, None]
        gains.put(child_entries, -np.inf)
        index, variable = divmod(int(gains.argmax()), gains.shape[1])  # those of the first NaN, if there is one
        if not gains[index, variable] < math.inf:
            parents = tuple(sorted({*_list_parents(is_parent[index])} ^ {variable}))
            self._reject_score(float(gains[index, variable]), int(children[index]), parents)
        return scores, gains

    def _score_one_neighborhood(self, child: int, parents: ParentSet, candidates: Flags) -> Floats:
        """Return one row of `score_batch_neighbors`, for a score that lacks that method."""
        scores = np.full(self._data.sizes.size, -np.inf)
        if self._score_neighbors is not None:
            raw_score, scores[:] = self._validate_pair(self._score_neighbors(self._data, child, list(parents)))
            scores[child] = self._validate_score(raw_score, child, parents)
            return scores
        scores[child] = self.score_family(child, parents)
        parent_set = set(parents)
        for variable in np.flatnonzero(candidates).tolist():
            if scores[child] == -math.inf or self._poll_timeout():
                break
            scores[variable] = self.score_family(child, tuple(sorted(parent_set ^ {variable})))
        return scores

    def _validate_batch(self, result: Any, shape: tuple[int, ...]) -> Floats:
        """Check the type and the shape of a result of `score_batch_neighbors`."""
        if isinstance(result, np.ndarray) and result.shape == shape and result.dtype.char == "d":
            return result
        raise ModelError(
            f"score_batch_neighbors of the score {self._score.name!r} must return a float64 array of shape {shape}, "
            f"but returned {result!r:.120}."
        )

    def _validate_pair(self, result: Any) -> tuple[Any, Floats]:
        """Check the types and the shape of a result of `score_neighbors`."""
        shape = self._data.sizes.shape
        if isinstance(result, tuple) and len(result) == 2:
            scores = result[1]
            if isinstance(scores, np.ndarray) and scores.shape == shape and scores.dtype.char == "d":
                return result
        raise ModelError(
            f"score_neighbors of the score {self._score.name!r} must return a float and a float64 array of shape "
            f"{shape}, but returned {result!r:.120}."
        )

    def _validate_score(self, value: Any, child: int, parents: ParentSet) -> float:
        if type(value) is float and math.isfinite(value):
            return value
        if not (isinstance(value, Real) and float(value) < math.inf):
            self._reject_score(value, child, parents)
        if value == -math.inf and parents == self._constraints.required_parents[child]:
            self._reject_required_family(child, parents)
        return float(value)

    def _reject_score(self, value: Any, child: int, parents: ParentSet) -> NoReturn:
        raise ModelError(
            f"The score {self._score.name!r} returned {value!r:.80} for {self._describe_family(child, parents)}. "
            "It must return a finite float, or -inf for an invalid family."
        )

    def _reject_required_family(self, child: int, parents: ParentSet) -> NoReturn:
        if hasattr(self._score, "check_family"):
            self._score.check_family(self._data, child, list(parents))
        reason = f"The score {self._score.name!r} does not allow {self._describe_family(child, parents)}"
        if parents:
            raise ModelError(f"{reason}. Require fewer edges, or select another score.")
        raise InvalidArgument(
            f"{reason}, so it does not apply to that column. Correct its values, drop it, or select another score."
        )

    def _describe_family(self, child: int, parents: ParentSet) -> str:
        names = self._data.variables
        if not parents:
            return f"{names[child]!r} without parents"
        return f"{names[child]!r} with the parents {format_values([names[parent] for parent in parents])}"


def _list_parents(is_parent: Flags) -> ParentSet:
    return tuple(np.flatnonzero(is_parent).tolist())
