"""Validation of names and labels, inexact matching of user input against them, and spelling suggestions."""

import contextlib
import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, override

import numpy as np

from sepset.errors import ModelError
from sepset.utils.label_types import LABEL_TYPE_NAMES, OrderedLabels, is_label, unwrap_scalar
from sepset.utils.typing import Label, Name

_MAX_FORMATTED_VALUE_COUNT = 12
"""The number of values that a message lists before it counts the remainder."""
_SEQUENCE_TYPES = (list, tuple)
_NAME_TYPES = {str, int}
_INTERVAL_PATTERN = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
_DURATION_PATTERN = re.compile(r"(?:(-?\d{1,9}) days?,? ?\+?)?(?:(\d\d?):(\d\d)(?::(\d\d)(?:\.(\d+))?)?)?")
"""Days, hours, minutes, seconds and their fraction, as pandas or the standard library formats a duration or a time."""
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_NO_BREAK_SPACE_PATTERN = re.compile("[\u00a0\u2007\u202f]")
_NANOSECOND_DIGITS_PATTERN = re.compile(r"\.\d{6}(\d*)")


def as_name(value: object, description: str) -> Name:
    """Return `value` as a built-in str or int. `description` identifies it in a `ModelError`."""
    if type(value) in _NAME_TYPES:
        return value  # type: ignore[return-value]
    name = value.item() if isinstance(value, np.generic) else value
    if not isinstance(name, str | int):
        raise ModelError(f"{description} must be str or int, but {value!r} is a {type(value).__name__}.")
    return name


def require_names(values: Sequence[object], description: str) -> None:
    """Raise `ModelError` unless each of `values` is a str or an int."""
    if not _NAME_TYPES.issuperset(map(type, values)):
        for value in values:
            as_name(value, description)


def as_label(value: object, description: str) -> Label:
    """Return `value` as a label, with a NumPy scalar unwrapped. `description` identifies it in a `ModelError`."""
    if type(value) in _NAME_TYPES:
        return value
    label = unwrap_scalar(value)
    if not is_label(label):
        raise ModelError(f"{description} must be {LABEL_TYPE_NAMES}, and not missing, but got {value!r}.")
    return label


def as_names(values: Iterable[Label], description: str, variable: Name | None = None) -> tuple[Label, ...]:
    """Return `values` as a tuple of distinct labels or names.

    Every label type is accepted. `Domain` restricts the names of variables to str and int. `description`, followed
    by `variable` if it is given, identifies the values in a `ModelError`.
    """
    if type(values) in _SEQUENCE_TYPES and _NAME_TYPES.issuperset(map(type, values)):
        names = tuple(values)
        if len(set(names)) == len(names):
            return names
    if variable is not None:
        description = f"{description} {variable!r}"
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise ModelError(f"{description} must be a list, in order, but got {values!r}.")
    names = tuple([as_label(name, description) for name in values])
    if len(set(names)) < len(names):
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        raise ModelError(f"{description} must be distinct, but {format_values(duplicates)} occurs more than once.")
    return OrderedLabels(names) if isinstance(values, OrderedLabels) else names


def format_values(values: Sequence[object]) -> str:
    """Format the reprs of the first few `values` for a message, followed by the number of omitted values."""
    text = ", ".join(repr(value) for value in values[:_MAX_FORMATTED_VALUE_COUNT])
    if len(values) <= _MAX_FORMATTED_VALUE_COUNT:
        return text
    return f"{text} and {len(values) - _MAX_FORMATTED_VALUE_COUNT:,} more"


def find_closest_name(value: object, names: Iterable[Label], cutoff: float = 0.6) -> Label | None:
    """Return the name most similar to `value`, or None if no `difflib` similarity ratio reaches `cutoff`."""
    from difflib import get_close_matches

    names_by_text = {normalize_text(name).casefold(): name for name in names}
    close_matches = get_close_matches(normalize_text(value).casefold(), names_by_text, n=1, cutoff=cutoff)
    return names_by_text[close_matches[0]] if close_matches else None


def suggestion(value: object, names: Iterable[Name]) -> str:
    """Build a sentence that suggests the valid name closest to a misspelled value.

    Parameters
    ----------
    value : object
        The invalid value.
    names : iterable of str or int
        The valid names.

    Returns
    -------
    str
        A sentence with a leading space, to append to an error message. It is empty if no name is similar.

    Examples
    --------
    >>> from sepset.plugin import suggestion
    >>> suggestion("gibs", ["gibbs", "loopy-bp"])
    " Did you mean 'gibbs'?"
    """
    name = find_closest_name(value, names)
    return "" if name is None else f" Did you mean {name!r}?"


def normalize_text(value: object) -> str:
    """Return `value` as text in Unicode form NFC, with ordinary spaces for no-break ones, and no outer whitespace."""
    text = str(value)
    if not text.isascii():
        text = _NO_BREAK_SPACE_PATTERN.sub(" ", unicodedata.normalize("NFC", text))
    return text.strip()


def to_canonical_form(value: object) -> str | float:
    """Return a form of `value` that does not depend on case, Unicode normalization form, outer spaces or type."""
    text = normalize_text(value).casefold()
    # Underscores are excluded because Python would parse the range 1_2 as twelve.
    if (text[-1:].isdigit() or text[-1:] == ".") and "_" not in text:
        with contextlib.suppress(ValueError):
            return int(text)
        with contextlib.suppress(ValueError):
            number = float(text)
            return number if math.isfinite(number) else text
    return text


def _compute_match_key(value: object) -> Hashable:
    """Return the canonical form of `value`, extended so that equal dates, durations and intervals have equal keys."""
    canonical_form = to_canonical_form(value)
    if not isinstance(canonical_form, str):
        return canonical_form
    interval_match = _INTERVAL_PATTERN.fullmatch(canonical_form)
    if interval_match:
        left_bracket, left_endpoint, right_endpoint, right_bracket = interval_match.groups()
        return left_bracket, _compute_match_key(left_endpoint), _compute_match_key(right_endpoint), right_bracket
    if _ISO_DATE_PATTERN.match(canonical_form):
        with contextlib.suppress(ValueError):
            # fromisoformat discards the digits beyond microseconds.
            nanosecond_match = _NANOSECOND_DIGITS_PATTERN.search(canonical_form)
            nanosecond_digits = nanosecond_match[1].rstrip("0") if nanosecond_match else ""
            return datetime.datetime.fromisoformat(canonical_form.upper()), nanosecond_digits
    duration_match = _DURATION_PATTERN.fullmatch(canonical_form)
    if duration_match and canonical_form:
        *integer_fields, fraction_digits = duration_match.groups("0")
        return *map(int, integer_fields), fraction_digits.rstrip("0")
    return canonical_form


class NameMatcher:
    """An index of names or labels that finds a value exactly, or else by its canonical form.

    Attributes
    ----------
    names : sequence
        The names or labels.
    exact_indices : mapping
        The index of each of `names`.
    """

    def __init__(self, names: Sequence[Label]) -> None:
        self.names = names
        self.exact_indices: Mapping[Any, int] = dict(zip(names, range(len(names)), strict=True))

    def find_matches(self, value: object) -> list[int]:
        """Return the indices of the names that match `value` at the strictest level at which any name does."""
        try:
            return [self.exact_indices[value]]
        except KeyError, TypeError:
            candidate_indices = self._indices_by_match_key.get(_compute_match_key(value), [])
        if len(candidate_indices) < 2:
            return candidate_indices
        if isinstance(value, str):
            text = unicodedata.normalize("NFC", value)
            equivalent_indices = [
                index for index in candidate_indices if unicodedata.normalize("NFC", str(self.names[index])) == text
            ]
            if equivalent_indices:
                return equivalent_indices
        canonical_form = to_canonical_form(value)
        canonical_indices = [
            index for index in candidate_indices if to_canonical_form(self.names[index]) == canonical_form
        ]
        return canonical_indices or candidate_indices

    def describe_mismatch(self, value: object, noun: str, container: str) -> str:
        """Return a message that explains why `value` matches no unique `noun`, such as "state", of `container`."""
        displayed_value = unwrap_scalar(value)
        matching_names = [self.names[index] for index in self.find_matches(value)]
        if matching_names:
            return (
                f"{displayed_value!r} could be more than one {noun} of {container}: {format_values(matching_names)}. "
                "Pass the exact value."
            )
        return (
            f"{displayed_value!r} is not a {noun} of {container}. Its {noun}s are {format_values(self.names)}."
            f"{suggestion(value, self.names)}"
        )

    @cached_property
    def _indices_by_match_key(self) -> dict[Hashable, list[int]]:
        indices_by_key: dict[Hashable, list[int]] = {}
        for index, name in enumerate(self.names):
            indices_by_key.setdefault(_compute_match_key(name), []).append(index)
        return indices_by_key


class IntegerNameMatcher(NameMatcher):
    """A matcher for the names 0 to `name_count` - 1 that uses constant memory."""

    def __init__(self, name_count: int) -> None:
        self.names = range(name_count)
        self.exact_indices = _IdentityMapping(name_count)

    @override
    def find_matches(self, value: object) -> list[int]:
        for candidate in (value, to_canonical_form(value)):
            if candidate in self.exact_indices:
                return [self.exact_indices[candidate]]
        return []

    @override
    def describe_mismatch(self, value: object, noun: str, container: str) -> str:
        return (
            f"{unwrap_scalar(value)!r} is not a {noun} of {container}. "
            f"Its {noun}s are numbered 0 to {len(self.names) - 1}, row by row."
        )


class _IdentityMapping(Mapping[Any, int]):
    """The mapping from each number equal to an integer in `range(length)` to that integer."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __getitem__(self, name: Any) -> int:
        if isinstance(name, int | float | np.integer | np.floating) and 0 <= name < self._length and name == int(name):
            return int(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._length))

    def __len__(self) -> int:
        return self._length
