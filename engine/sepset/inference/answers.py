"""Conversion between a solver's `Answer` and the pair of a value and its `Info`, and merging of subquery answers."""

from collections.abc import Collection
from typing import Any

from sepset.plugin import Answer
from sepset.results import Info


def unpack_answer(answer: Any, default_info: Info) -> tuple[Any, Info]:
    """Split a solver's return value into the value and its metadata, with defaults from `default_info`."""
    if not isinstance(answer, Answer):
        return answer, default_info
    info = Info(
        answer.backend or default_info.backend,
        default_info.exact if answer.exact is None else answer.exact,
        answer.converged,
        answer.stderr,
        answer.lower,
        answer.upper,
        answer.ess,
        answer.rhat,
        answer.reason,
    )
    return answer.value, info


def pack_answer(value: Any, info: Info) -> Answer:
    """Combine a value and its metadata into an `Answer`. This is the inverse of `unpack_answer`."""
    return Answer(value, **info._asdict())


def build_combined_answer(value: Any, subquery_infos: Collection[Info], stderr: Any = None) -> Answer:
    """Build the answer for a `value` that is assembled from subqueries.

    It names every backend that contributed, and is exact or converged only if every subquery is.
    """
    backend_names = set()
    for info in subquery_infos:
        backend_names.update(info.backend.split(", "))
    return Answer(
        value,
        converged=all(info.converged for info in subquery_infos),
        stderr=stderr,
        backend=", ".join(sorted(backend_names)),
        exact=all(info.exact for info in subquery_infos),
    )
