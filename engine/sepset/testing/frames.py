"""Frames from one known graph, on which scores, independence tests and searches are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sepset.data.domain import Domain
from sepset.data.training_input import encode_sharded_input
from sepset.errors import InvalidArgument
from sepset.plugin import StructureData
from sepset.runtime.options import Options, validate_choice, validate_integer
from sepset.testing.report import Declination, Report, assert_true, run_checks, run_task

if TYPE_CHECKING:
    import pandas as pd

TRUE_EDGES = (("A", "C"), ("B", "C"), ("C", "D"))
FRAME_NAMES = ("categorical", "binary", "gaussian", "mixed", "counts")
_DEFAULT_ROW_COUNT = 4000
_MAX_COUNT = 3
"""The cap on a count, with which a table of counts has enough rows for each cell."""


class FrameCase(NamedTuple):
    """A frame on which a plugin is checked."""

    name: str
    source: str
    """A Python expression for the frame."""
    frame: Any

    @property
    def has_known_graph(self) -> bool:
        """Whether the frame is one of the kit's, whose graph has `TRUE_EDGES`."""
        return self.name in FRAME_NAMES


def build_frame(name: str, row_count: int = _DEFAULT_ROW_COUNT) -> pd.DataFrame:
    """Build one of the kit's frames, to reproduce a failure.

    Its columns A to E are drawn from a network with the edges A -> C, B -> C and C -> D.

    Parameters
    ----------
    name : {"categorical", "binary", "gaussian", "mixed", "counts"}
        The type of the columns. In "mixed", A and E are categorical and the others Gaussian.
    row_count : int, default 4000
        The number of rows.

    Returns
    -------
    pandas.DataFrame
        The same rows in every call.

    Raises
    ------
    InvalidArgument
        If `name` or `row_count` is invalid.
    """
    import pandas as pd

    validate_choice("name", name, FRAME_NAMES)
    row_count = validate_integer("row_count", row_count, 1)
    rng = np.random.default_rng(FRAME_NAMES.index(name))

    def draw_column(column_name: str, effect: Any) -> Any:
        """Return the numbers of a column whose distribution increases with `effect`, which is centered."""
        if name == "gaussian" or (name == "mixed" and column_name in "BCD"):
            return effect + rng.normal(size=row_count)
        if name == "counts":
            return rng.poisson(np.exp(np.tanh(effect)), row_count).clip(max=_MAX_COUNT)
        thresholds = [0.0] if name == "binary" or column_name == "B" else [-0.6, 0.5]
        return np.digitize(effect + rng.normal(size=row_count), thresholds)

    columns: dict[str, Any] = {}
    for column_name in "ABCDE":
        parents = [columns[parent] for parent, child in TRUE_EDGES if child == column_name]
        effect = sum(0.7 * (parent - parent.mean()) / (parent.std() or 1) for parent in parents)
        columns[column_name] = draw_column(column_name, effect)
    for column_name, column in columns.items():
        if column.dtype.kind == "i" and name in ("categorical", "mixed"):
            columns[column_name] = pd.Categorical.from_codes(
                column, pd.Index(["u", "v", "w"])
            ).remove_unused_categories()
    return pd.DataFrame(columns)


def list_frame_cases(frames: Iterable[Any]) -> list[FrameCase]:
    """Validate the argument `frames`, and return its cases followed by the kit's."""
    if not isinstance(frames, Iterable) or hasattr(frames, "columns"):
        raise InvalidArgument(
            f"frames must be a list of frames, but got a {type(frames).__name__}. Write frames=[frame]."
        )
    cases = []
    for index, frame in enumerate(frames):
        if not hasattr(frame, "iloc") or frame.ndim != 2 or frame.shape[1] < 2 or frame.isna().any(axis=None):
            raise InvalidArgument(
                f"frames[{index}] must be a pandas DataFrame with two columns or more, and no missing values."
            )
        cases.append(FrameCase(f"frames[{index}]", f"frames[{index}]", frame))
    return cases + [FrameCase(name, f"sepset.testing.build_frame({name!r})", build_frame(name)) for name in FRAME_NAMES]


def encode_frame(frame: Any, options: Options, weights: Any = None, like: StructureData | None = None) -> StructureData:
    """Encode a frame as a score or a test receives it, optionally with the variable types and the labels of `like`."""
    labels_by_name = {} if like is None else dict(zip(like.variables, like.labels, strict=True))
    states = {name: labels for name, labels in labels_by_name.items() if labels}
    continuous = [name for name, labels in labels_by_name.items() if not labels]
    domain, data = encode_sharded_input(frame, weights, options, None, states, continuous)
    return StructureData(domain, data.collect("A check"), options)


def select_rows(data: StructureData, row_indices: Any) -> StructureData:
    """Return some rows of `data`."""
    domain = Domain(dict(zip(data.variables, data.labels, strict=True)))
    return StructureData(domain, data.training_data.select_rows(row_indices), data.options)


def run_frame_checks(subject: str, cases: list[FrameCase], tasks: Mapping[str, Callable[[FrameCase], None]]) -> Report:
    """Run each task on each frame. `InvalidArgument` declines a frame, and the first task must pass on some frame."""
    report = Report(subject)

    def run_function(function: Callable[[FrameCase], None], case: FrameCase) -> None:
        try:
            function(case)
        except InvalidArgument as error:
            raise Declination(str(error)) from None

    def check_frames(task: str) -> None:
        for case in cases:
            run_task(report, case.name, case.name, task, f"on {case.source}", partial(run_function, tasks[task], case))

    def check_some_frame_is_accepted() -> None:
        records = [record for record in report.records if record.task == next(iter(tasks))]
        assert_true(
            any(record.status != "declined" for record in records),
            f"it declined every frame, the last because: {records[-1].reason} Pass frames=[...] that it accepts.",
        )

    checks = {task: partial(check_frames, task) for task in tasks}
    return run_checks(report, {**checks, "accepts-something": check_some_frame_is_accepted})
