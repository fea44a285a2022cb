"""The report that every conformance function returns, and the error that carries it."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sepset.errors import InvalidArgument
from sepset.registry import get_registry
from sepset.utils.formatting import format_text_table
from sepset.utils.names import format_values, suggestion

type Status = Literal["passed", "inconclusive", "declined", "failed"]

_STATUSES: tuple[Status, ...] = ("passed", "inconclusive", "declined", "failed")
_MAX_PRINTED_REASON_COUNT = 8


class Record(NamedTuple):
    """The status of one task, such as a query, on one model or data set."""

    case: str
    category: str
    task: str
    status: Status
    reason: str = ""


@dataclass(repr=False)
class Report:
    """What a conformance run covered. It prints as tables.

    Attributes
    ----------
    subject : str
        The kind and the name of the plugin.
    records : list of tuple
        A named tuple for each task, with the fields `case` (the name of the model or data set), `category` (its
        class), `task`, `status` ("passed", "inconclusive", "declined" or "failed") and `reason`.
    notes : list of str
        Further findings, such as the wrong answers that the results rule out.
    failures : dict
        The message of each check that failed, by the name of the check.
    """

    subject: str
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        verdict = f"fails {format_values(list(self.failures))}" if self.failures else "passes"
        sections = [f"The {self.subject} {verdict}.", self._format_counts("category"), self._format_counts("task")]
        sections += [self._format_reasons("declined"), self._format_reasons("inconclusive"), "\n".join(self.notes)]
        return "\n\n".join(filter(None, sections))

    def _format_counts(self, field_name: str) -> str:
        """Tabulate the statuses of the records, grouped by one of their fields."""
        statuses = [status for status in _STATUSES if any(record.status == status for record in self.records)]
        counts: dict[str, Counter[Status]] = {}
        for record in self.records:
            counts.setdefault(getattr(record, field_name), Counter())[record.status] += 1
        rows = [[key, *(counter[status] for status in statuses)] for key, counter in counts.items()]
        return format_text_table([field_name, *statuses], rows) if rows else ""

    def _format_reasons(self, status: Status) -> str:
        """List the most frequent reasons for a status."""
        counts = Counter(record.reason for record in self.records if record.status == status)
        lines = [f"{count:6}  {reason}" for reason, count in counts.most_common(_MAX_PRINTED_REASON_COUNT)]
        if len(counts) > len(lines):
            lines.append(f"        and {len(counts) - len(lines)} other reasons, which are in .records")
        return "\n".join([f"Reasons for {status}:", *lines]) if lines else ""


class ConformanceError(AssertionError):
    """A plugin failed a conformance check.

    Parameters
    ----------
    message : str
        The message of every failed check.
    report : Report, optional
        The report of the run.

    Attributes
    ----------
    report : Report or None
        The report of the run.
    """

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def run_checks(report: Report, checks: Mapping[str, Callable[[], object]]) -> Report:
    """Run every check and return `report`, or raise a `ConformanceError` that lists the failed checks."""
    errors = []
    for name, check in checks.items():
        try:
            check()
        except AssertionError as error:
            report.failures[name] = str(error)
            errors.append(error)
    if errors:
        summary = f"The {report.subject} fails {len(errors)} of {len(checks)} checks."
        details = "".join(f"\n{name}: {message}" for name, message in report.failures.items())
        raise ConformanceError(summary + details, report) from errors[0].__cause__
    return report


def assert_true(condition: Any, message: str) -> None:
    """Raise `AssertionError` unless `condition` is true, even under `python -O`."""
    if not condition:
        raise AssertionError(message)


class Declination(Exception):
    """The signal that ends a task which does not apply to the plugin, or whose result shows nothing."""

    def __init__(self, reason: str, status: Status = "declined") -> None:
        super().__init__(reason)
        self.status: Status = status


def run_task(report: Report, case: str, category: str, task: str, context: str, function: Callable[[], object]) -> None:
    """Call `function` and record its status. Any exception becomes an `AssertionError` that starts with `context`.

    `InvalidArgument` passes through, since it reports a mistake of the kit's caller.
    """
    try:
        function()
    except Declination as declination:
        report.records.append(Record(case, category, task, declination.status, str(declination)))
    except InvalidArgument:
        raise
    except Exception as error:
        report.records.append(Record(case, category, task, "failed"))
        if isinstance(error, AssertionError):
            raise AssertionError(f"{context}: {error}.") from error.__cause__
        raise AssertionError(f"{context}: it raised {error!r}") from error
    else:
        report.records.append(Record(case, category, task, "passed"))


def get_plugin(kind: str, plugins_by_name: Mapping[str, Any], name: str) -> Any:
    """Return the registered plugin of this kind and name, or raise `InvalidArgument`."""
    if not isinstance(name, str) or name not in plugins_by_name:
        names = list(plugins_by_name)
        raise InvalidArgument(
            f"There is no {kind} {name!r}. The names are {format_values(names)}.{suggestion(name, names)} "
            f"Register a plugin that is not installed with plugged_in.{get_registry().format_load_failures()}"
        )
    return plugins_by_name[name]
