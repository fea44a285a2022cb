"""The conformance checks of a conditional independence test."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from sepset.learning.structure.selection import require_declared_options
from sepset.plugin import StructureData
from sepset.registry import get_registry
from sepset.runtime.options import Options
from sepset.testing.frames import FrameCase, build_frame, encode_frame, list_frame_cases, run_frame_checks, select_rows
from sepset.testing.report import Declination, Report, assert_true, get_plugin
from sepset.utils.typing import Name

# A statement is two variables, followed by the conditioning variables.
_TRUE_STATEMENTS = (("A", "B"), ("A", "D", "C"), ("B", "D", "C", "E"))
_FALSE_STATEMENTS = (("A", "C"), ("A", "B", "C"), ("C", "D", "A", "B"))
_ROW_COUNT = 400
_REPLICATE_COUNT = 100
_LEVELS = (0.05, 0.5)
_MAX_REJECTION_COUNTS = (18, 73)
"""For each level, a count of `_REPLICATE_COUNT` that a valid test exceeds with a probability of about 1e-6."""
_MAX_DEPENDENT_P_VALUE = 0.01
_P_VALUE_TOLERANCE = 0.05
"""The acceptable change in a p-value under an irrelevant change of the data, which allows for a permutation test."""


def check_independence_test(name: str, *, frames: Iterable[Any] = (), **options: Any) -> Report:
    """Check that a test keeps its level, detects strong dependence, and depends only on the weighted rows.

    Parameters
    ----------
    name : str
        The name of the test.
    frames : iterable of DataFrame, optional
        Complete frames to check in addition to the kit's own. Their first four columns are tested.
    **options
        The options of the test.

    Returns
    -------
    Report
        The frames that the test accepted and declined.

    Raises
    ------
    ConformanceError
        If any check fails, or the test declines every frame. The message lists every failure.
    InvalidArgument
        If the test, the name of an option or an element of `frames` is invalid.
    """
    test = get_plugin("independence test", get_registry().independence_tests, name)
    require_declared_options(options, [test], check_independence_test)
    checker = _TestChecker(test, Options({"seed": 0} | options))
    tasks = {
        "order": checker.check_order,
        "weights": checker.check_weights,
        "power": checker.check_power,
        "level": checker.check_level,
        "degenerate-rows": checker.check_degenerate_rows,
    }
    return run_frame_checks(f"independence test {name!r}", list_frame_cases(frames), tasks)


class _TestChecker:
    """The checks of one independence test."""

    def __init__(self, test: Any, options: Options) -> None:
        self._test = test
        self._options = options

    def check_order(self, case: FrameCase) -> None:
        """Check that the order of the rows and of the columns is irrelevant, so that the test is symmetric."""
        frame = case.frame[:_ROW_COUNT]
        data = encode_frame(frame, self._options)
        reversed_data = encode_frame(frame.iloc[::-1, ::-1], self._options, like=data)
        self._assert_same_p_values(case, reversed_data, data, "with the rows and columns reversed")

    def check_weights(self, case: FrameCase) -> None:
        """Check that a weight counts as that many rows."""
        frame = case.frame[:_ROW_COUNT]
        data = encode_frame(frame, self._options)
        weights = np.random.default_rng(0).integers(1, 4, len(frame))
        repeated_data = encode_frame(frame.iloc[np.arange(len(frame)).repeat(weights)], self._options, like=data)
        weighted_data = encode_frame(frame, self._options, weights, like=data)
        self._assert_same_p_values(case, weighted_data, repeated_data, "if weights replace repeated rows")

    def check_power(self, case: FrameCase) -> None:
        """Check that strong dependences are detected, including one that conditioning on a collider creates."""
        if not case.has_known_graph:
            raise Declination("the true graph of the frame is unknown", "inconclusive")
        data = encode_frame(case.frame, self._options)
        for statement in _FALSE_STATEMENTS:
            p_value = self._compute_p_value(data, statement)
            assert_true(
                p_value <= _MAX_DEPENDENT_P_VALUE,
                f"{_format_statement(statement)} are strongly dependent, so the p-value must be at most "
                f"{_MAX_DEPENDENT_P_VALUE}, but is {p_value:.3g}",
            )

    def check_level(self, case: FrameCase) -> None:
        """Check that true statements are rejected no more often than the level allows."""
        if not case.has_known_graph or case.name == "counts":
            raise Declination("the null distribution of the frame is unknown, or its tables are sparse", "inconclusive")
        data = encode_frame(build_frame(case.name, _REPLICATE_COUNT * _ROW_COUNT), self._options)
        replicates = [select_rows(data, rows) for rows in np.arange(data.weights.size).reshape(_REPLICATE_COUNT, -1)]
        for statement in _TRUE_STATEMENTS:
            p_values = np.array([self._compute_p_value(replicate, statement) for replicate in replicates])
            for level, max_count in zip(_LEVELS, _MAX_REJECTION_COUNTS, strict=True):
                rejection_count = np.count_nonzero(p_values < level)
                assert_true(
                    rejection_count <= max_count,
                    f"{_format_statement(statement)} are independent, but the p-value is below {level} in "
                    f"{rejection_count} of {_REPLICATE_COUNT} samples of {_ROW_COUNT} rows, instead of about "
                    f"{level * _REPLICATE_COUNT:g}",
                )

    def check_degenerate_rows(self, case: FrameCase) -> None:
        """Check that one row and three rows, which leave cells empty and variances zero, give valid p-values."""
        data = encode_frame(case.frame[:_ROW_COUNT], self._options)
        for row_count in (1, 3):
            for statement in _list_statements(case):
                self._compute_p_value(select_rows(data, np.arange(row_count)), statement)

    def _compute_p_value(self, data: StructureData, statement: Sequence[Name]) -> float:
        indices = [list(data.variables).index(name) for name in statement]
        outcome = self._test.run_test(data, *sorted(indices[:2]), sorted(indices[2:]))
        p_value = float(getattr(outcome, "p_value", outcome))
        assert_true(
            0 <= p_value <= 1,
            f"the p-value of {_format_statement(statement)} on {data.weights.size} rows is {p_value}, but must be "
            "from 0 to 1",
        )
        return p_value

    def _assert_same_p_values(
        self, case: FrameCase, data: StructureData, expected_data: StructureData, condition: str
    ) -> None:
        for statement in _list_statements(case):
            expected = self._compute_p_value(expected_data, statement)
            actual = self._compute_p_value(data, statement)
            assert_true(
                abs(actual - expected) <= _P_VALUE_TOLERANCE,
                f"the p-value of {_format_statement(statement)} is {expected:.4g}, but {actual:.4g} {condition}",
            )


def _list_statements(case: FrameCase) -> Sequence[Sequence[Name]]:
    """Return the true statements of a known graph, or else statements about each pair of the first columns."""
    if case.has_known_graph:
        return _TRUE_STATEMENTS
    names = list(case.frame.columns[:4])
    pairs = list(combinations(names, 2))
    return [*pairs, *((*pair, *(name for name in names if name not in pair)) for pair in pairs)]


def _format_statement(statement: Sequence[Name]) -> str:
    first, second, *given = statement
    return f"{first!r} and {second!r}" + (f" given {given}" if given else "")
