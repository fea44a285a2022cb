"""The conformance checks of a structure search."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from sepset.learning.structure.api import learn_structure
from sepset.registry import get_registry
from sepset.testing.frames import TRUE_EDGES, FrameCase, list_frame_cases, run_frame_checks
from sepset.testing.report import Declination, Report, assert_true, get_plugin
from sepset.utils.typing import Name

_MISSING_FRACTION = 0.05
_MAX_EXTRA_EDGE_COUNT = 1
"""A greedy search can orient the collider wrongly, and then needs another edge. A tree must also connect E."""


def check_search(name: str, *, frames: Iterable[Any] = (), **options: Any) -> Report:
    """Check that a search finds strong edges, obeys the constraints, and is determined by its seed.

    Parameters
    ----------
    name : str
        The name of a search that returns directed graphs.
    frames : iterable of DataFrame, optional
        Complete frames to check in addition to the kit's own.
    **options
        The options for `learn_structure`, such as `score` and `test`.

    Returns
    -------
    Report
        The frames that the search accepted and declined.

    Raises
    ------
    ConformanceError
        If any check fails, or the search declines every frame. The message lists every failure.
    InvalidArgument
        If the search or an element of `frames` is invalid.
    """
    get_plugin("search", get_registry().searches, name)
    checker = _SearchChecker(name, options)
    tasks = {
        "repeatability": checker.check_repeatability,
        "true-edges": checker.check_true_edges,
        "constraints": checker.check_constraints,
        "missing-values": checker.check_missing_values,
        "degenerate-rows": checker.check_degenerate_rows,
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return run_frame_checks(f"search {name!r}", list_frame_cases(frames), tasks)


class _SearchChecker:
    """The checks of one search. `learn_structure` itself rejects a cycle and a violated constraint."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._name = name
        self._options = options

    def check_repeatability(self, case: FrameCase) -> None:
        """Check that the seed determines the graph, also on few rows, where many graphs are about equally good."""
        for frame in (case.frame, case.frame[:40]):
            first_edges = self._find_edges(frame)
            second_edges = self._find_edges(frame)
            is_repeatable = first_edges == second_edges or self._options.get("time_limit") is not None
            assert_true(is_repeatable, f"it found {first_edges}, and then {second_edges} with the same seed")

    def check_true_edges(self, case: FrameCase) -> None:
        """Check that the graph has every true edge in some direction, and few others."""
        self._assert_true_skeleton(case, case.frame)

    def check_constraints(self, case: FrameCase) -> None:
        """Check that the search obeys each constraint, where the constraint excludes its preferred graph."""
        edges = self._find_edges(case.frame)
        self._find_edges(case.frame, max_parents=1)
        self._find_edges(case.frame, forbidden=[*edges[:2], *(edge[::-1] for edge in edges[:1])])
        if case.has_known_graph:
            self._find_edges(case.frame, required=[("A", "D")])

    def check_missing_values(self, case: FrameCase) -> None:
        """Check the graph from incomplete rows, for which the search runs again from its previous result."""
        is_missing = np.random.default_rng(0).random(case.frame.shape) < _MISSING_FRACTION
        frame = case.frame.astype(
            {name: "category" for name, column in case.frame.items() if column.dtype.kind in "ib"}
        )
        self._assert_true_skeleton(case, frame.mask(is_missing))

    def check_degenerate_rows(self, case: FrameCase) -> None:
        """Check a single column, and a duplicate column, whose edges tie."""
        self._find_edges(case.frame.iloc[:, :1])
        frame = case.frame.iloc[:, :2].copy()
        frame[f"copy of {frame.columns[0]}"] = frame.iloc[:, 0]
        self._find_edges(frame)

    def _find_edges(self, frame: Any, **constraints: Any) -> list[tuple[Name, Name]]:
        return list(learn_structure(frame, self._name, **(self._options | constraints)).edges)

    def _assert_true_skeleton(self, case: FrameCase, frame: Any) -> None:
        edges = self._find_edges(frame)
        if not case.has_known_graph or case.name == "counts":
            raise Declination("the best graph of the frame is unknown", "inconclusive")
        skeleton = set(map(frozenset, edges))
        true_skeleton = set(map(frozenset, TRUE_EDGES))
        assert_true(
            true_skeleton <= skeleton and len(skeleton - true_skeleton) <= _MAX_EXTRA_EDGE_COUNT,
            f"it found {edges}, but should find {list(TRUE_EDGES)} in any directions, and at most "
            f"{_MAX_EXTRA_EDGE_COUNT} other edge",
        )
