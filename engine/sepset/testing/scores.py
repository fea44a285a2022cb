"""The conformance checks of a structure score."""

import math
from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np

from sepset.learning.structure.selection import require_declared_options
from sepset.plugin import StructureData
from sepset.registry import get_registry
from sepset.runtime.options import Options
from sepset.testing.frames import TRUE_EDGES, FrameCase, encode_frame, list_frame_cases, run_frame_checks
from sepset.testing.report import Declination, Report, assert_true, get_plugin
from sepset.utils.typing import Name

type _Family = tuple[Name, tuple[Name, ...]]

_MAX_VARIABLE_COUNT = 5
_ROW_COUNT = 300
_TOLERANCE = 1e-6


def check_score(name: str, *, frames: Iterable[Any] = (), **options: Any) -> Report:
    """Check that a score prefers true parents, and depends only on the weighted rows.

    Parameters
    ----------
    name : str
        The name of the score.
    frames : iterable of DataFrame, optional
        Complete frames to check in addition to the kit's own. Their first five columns are scored.
    **options
        The options of the score.

    Returns
    -------
    Report
        The frames that the score accepted and declined.

    Raises
    ------
    ConformanceError
        If any check fails, or the score declines every frame. The message lists every failure.
    InvalidArgument
        If the score, the name of an option or an element of `frames` is invalid.
    """
    score = get_plugin("score", get_registry().scores, name)
    require_declared_options(options, [score], check_score)
    checker = _ScoreChecker(score, Options({"seed": 0} | options))
    tasks = {
        "order": checker.check_order,
        "weights": checker.check_weights,
        "neighbors": checker.check_neighbors,
        "true-parents": checker.check_true_parents,
        "degenerate-rows": checker.check_degenerate_rows,
    }
    return run_frame_checks(f"score {name!r}", list_frame_cases(frames), tasks)


class _ScoreChecker:
    """The checks of one score. They compare gains over the empty family, since a score may omit a constant."""

    def __init__(self, score: Any, options: Options) -> None:
        self._score = score
        self._options = options

    def check_order(self, case: FrameCase) -> None:
        """Check that the order of the rows and of the columns is irrelevant, which detects a stale cache too."""
        frame, data = self._prepare_data(case)
        reversed_data = encode_frame(frame.iloc[::-1, ::-1], self._options, like=data)
        self._assert_same_gains(reversed_data, data, "with the rows and columns reversed")

    def check_weights(self, case: FrameCase) -> None:
        """Check that a weight counts as that many rows."""
        frame, data = self._prepare_data(case)
        weights = np.random.default_rng(0).integers(1, 5, len(frame))
        repeated_data = encode_frame(frame.iloc[np.arange(len(frame)).repeat(weights)], self._options, like=data)
        weighted_data = encode_frame(frame, self._options, weights, like=data)
        self._assert_same_gains(weighted_data, repeated_data, "if weights replace repeated rows")

    def check_neighbors(self, case: FrameCase) -> None:
        """Check `score_neighbors` against `score_family`."""
        if not hasattr(self._score, "score_neighbors"):
            raise Declination("it has no score_neighbors")
        _, data = self._prepare_data(case)
        for child, parents in _list_families(data):
            expected_score = self._score_family(data, child, parents)
            if expected_score == -math.inf:
                continue
            child_index, *parent_indices = map(list(data.variables).index, (child, *parents))
            actual_score, neighbor_scores = self._score.score_neighbors(data, child_index, sorted(parent_indices))
            comparisons = [(parents, actual_score)]
            for name, neighbor_score in zip(data.variables, neighbor_scores, strict=True):
                if name != child:
                    comparisons.append(
                        (
                            tuple(other for other in data.variables if (other in parents) != (other == name)),
                            neighbor_score,
                        )
                    )
            for neighbor_parents, actual in comparisons:
                expected = self._score_family(data, child, neighbor_parents)
                assert_true(
                    math.isclose(actual, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE),
                    f"score_neighbors of {child!r} given {list(parents)} scores the parents {list(neighbor_parents)} "
                    f"as {actual}, but score_family gives {expected}",
                )

    def check_true_parents(self, case: FrameCase) -> None:
        """Check that each true parent improves the score, and by more than the independent variable E does."""
        if not case.has_known_graph:
            raise Declination("the true graph of the frame is unknown", "inconclusive")
        data = encode_frame(case.frame, self._options)
        for parent, child in TRUE_EDGES:
            parents = tuple(other for other, other_child in TRUE_EDGES if other_child == child)
            other_parents = tuple(other for other in parents if other != parent)
            true_score = self._score_family(data, child, parents)
            if true_score == -math.inf:
                raise Declination("it scores a true family as -inf")
            for wrong_parents in (other_parents, (*other_parents, "E")):
                wrong_score = self._score_family(data, child, wrong_parents)
                assert_true(
                    true_score > wrong_score,
                    f"{child!r} scores {true_score} with its true parents {list(parents)}, but {wrong_score} with "
                    f"{list(wrong_parents)}. A higher score must be better",
                )

    def check_degenerate_rows(self, case: FrameCase) -> None:
        """Check that few rows, which leave cells empty, and a constant and a duplicate column give valid scores."""
        frame, data = self._prepare_data(case)
        self._compute_gains(encode_frame(frame[:3], self._options, like=data))
        first_name, second_name, *_ = frame.columns
        degenerate_frame = frame.iloc[:, :2].copy()
        degenerate_frame[second_name] = frame[second_name].iloc[0]
        degenerate_frame[f"copy of {first_name}"] = frame[first_name]
        self._compute_gains(encode_frame(degenerate_frame, self._options))

    def _prepare_data(self, case: FrameCase) -> tuple[Any, StructureData]:
        """Return the part of the frame that is scored, or decline it if the score allows no parent."""
        frame = case.frame.iloc[:_ROW_COUNT, :_MAX_VARIABLE_COUNT]
        data = encode_frame(frame, self._options)
        if not any(self._score_family(data, *family) > -math.inf for family in _list_families(data) if family[1]):
            raise Declination("it scores every family with parents as -inf.")
        return frame, data

    def _score_family(self, data: StructureData, child: Name, parents: tuple[Name, ...]) -> float:
        child_index, *parent_indices = map(list(data.variables).index, (child, *parents))
        score = float(self._score.score_family(data, child_index, sorted(parent_indices)))
        assert_true(
            score < math.inf,
            f"{child!r} given {list(parents)} scores {score} on {data.weights.size} rows. A score must be finite, or "
            "-inf for an invalid family",
        )
        return score

    def _compute_gains(self, data: StructureData) -> dict[tuple[Name, frozenset[Name]], float]:
        """Return the score of each family, minus that of its child without parents if that is finite."""
        scores = {
            (child, frozenset(parents)): self._score_family(data, child, parents)
            for child, parents in _list_families(data)
        }
        base_scores = {
            child: score if score > -math.inf else 0 for (child, parents), score in scores.items() if not parents
        }
        return {family: score - base_scores[family[0]] for family, score in scores.items()}

    def _assert_same_gains(self, data: StructureData, expected_data: StructureData, condition: str) -> None:
        expected_gains = self._compute_gains(expected_data)
        for (child, parents), actual in self._compute_gains(data).items():
            expected = expected_gains[child, parents]
            assert_true(
                math.isclose(actual, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE * data.weights.sum()),
                f"the parents {sorted(parents, key=str)} change the score of {child!r} by {expected}, but by {actual} "
                f"{condition}",
            )


def _list_families(data: StructureData) -> list[_Family]:
    """Return every family with up to two parents."""
    families = []
    for child in data.variables:
        candidates = [name for name in data.variables if name != child]
        families += [(child, parents) for count in range(3) for parents in combinations(candidates, count)]
    return families
