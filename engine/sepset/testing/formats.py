"""The conformance checks of a file format."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sepset.errors import FormatError, InvalidArgument, ModelError, TooCostly, Unsupported
from sepset.io.model_files import find_format, read
from sepset.models.base import Model
from sepset.registry import get_registry
from sepset.testing.cases import Case, CustomModels, build_custom_cases
from sepset.testing.catalog import list_cases, list_naming_cases
from sepset.testing.model_equivalence import assert_same_distribution
from sepset.testing.report import Declination, Report, assert_true, get_plugin, run_checks, run_task
from sepset.utils.files import FilePath

_CORRUPTED_FILE_COUNT = 3
_EDIT_COUNT = 12
"""The number of positions in a file at which each type of edit is made."""
_REPLACEMENT_TOKENS = (b"", b"x", b"-1", b"7", b"nan")
_TOKEN_PATTERN = re.compile(rb"[\w.+-]+|\S")


def check_format(name: str, *, models: CustomModels = (), files: Mapping[FilePath, Model] | None = None) -> Report:
    """Check that a format restores the probabilities of every model that it writes, and rejects malformed content.

    Parameters
    ----------
    name : str
        The name of the format.
    models : iterable of Model, optional
        Models to write and read in addition to the kit's own.
    files : mapping, optional
        The model that each of some files must give, by path. This checks files that other programs wrote, and is
        required for a format that only reads.

    Returns
    -------
    Report
        The models that the format stored and refused.

    Raises
    ------
    ConformanceError
        If any check fails, or the format stores no model. The message lists every failure.
    InvalidArgument
        If the format, an element of `models` or a value of `files` is invalid.

    Examples
    --------
    >>> from sepset.testing import check_format
    >>> check_format("uai").failures
    {}
    """
    file_format = get_plugin("format", get_registry().formats, name)
    if not isinstance(files, Mapping | None) or not all(isinstance(model, Model) for model in (files or {}).values()):
        raise InvalidArgument(f"files must be a dict from each path to the model that it holds, but got {files!r}.")
    cases = [*build_custom_cases(models), *list_cases(), *list_naming_cases()]
    with TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore", category=UserWarning):
        checker = _FormatChecker(file_format, Path(directory) / "model")
        checks = {
            "suffixes": checker.check_suffixes,
            "round-trip": lambda: checker.check_round_trips(cases),
            "files": lambda: checker.check_files(files or {}),
            "accepts-something": checker.check_some_model_is_stored,
            "malformed-content": checker.check_malformed_content,
        }
        return run_checks(checker.report, checks)


class _FormatChecker:
    """The checks of one format, and the valid contents that they have seen."""

    def __init__(self, file_format: Any, scratch_path: Path) -> None:
        self._format = file_format
        self._scratch_path = scratch_path
        self._valid_contents: list[tuple[str, type, bytes]] = []
        self.report = Report(f"format {file_format.name!r}")

    def check_suffixes(self) -> None:
        """Check that each suffix is well formed, and selects this format."""
        suffixes = self._format.suffixes
        assert_true(not isinstance(suffixes, str), f"suffixes must be a tuple, such as ({suffixes!r},), not a string")
        for suffix in suffixes:
            is_valid = suffix == suffix.lower() and suffix.rfind(".") == 0
            assert_true(is_valid, f"a suffix must be in lowercase, with one leading dot, but got {suffix!r}")
            selected_name = find_format(f"model{suffix}").name
            assert_true(
                selected_name == self._format.name, f"the suffix {suffix!r} selects the format {selected_name!r}"
            )

    def check_round_trips(self, cases: list[Case]) -> None:
        """Check that each model is either refused with `FormatError`, or read back with the same probabilities."""
        for case in cases:
            context = f"ss.write({case.source}, path, {self._format.name!r}), and then ss.read"
            check_case = partial(self._check_round_trip, case)
            run_task(self.report, case.name, type(case.model).__name__, "round trip", context, check_case)

    def check_files(self, files: Mapping[FilePath, Model]) -> None:
        """Check that each of the author's files gives its model."""
        for path, model in files.items():
            context = f"ss.read({str(path)!r}, {self._format.name!r})"
            check_content = partial(self._check_content, str(path), Path(path).read_bytes(), model)
            run_task(self.report, str(path), type(model).__name__, "file", context, check_content)

    def check_some_model_is_stored(self) -> None:
        """Fail for a format that refuses every model, which would pass all other checks."""
        assert_true(
            self._valid_contents or self.report.failures,
            "it refused every model. Pass models=[...] that it writes, or files={path: model} if it only reads.",
        )

    def check_malformed_content(self) -> None:
        """Check that a truncated or edited file gives a model or a `FormatError`, and no other exception."""
        contents_by_class = {model_class: (name, content) for name, model_class, content in self._valid_contents[::-1]}
        for model_class, (name, content) in list(contents_by_class.items())[-_CORRUPTED_FILE_COUNT:]:
            for description, edited_content in _generate_edits(content):
                context = f"reading the file of {name} {description} must raise FormatError"
                check_content = partial(self._check_edited_content, edited_content)
                run_task(self.report, name, model_class.__name__, "malformed content", context, check_content)

    def _check_round_trip(self, case: Case) -> None:
        model = case.build_model()
        try:
            content = self._format.write(model)
        except (FormatError, ModelError, TooCostly, Unsupported) as error:
            raise Declination(str(error)) from None
        assert_true(isinstance(content, bytes), f"write must return bytes, but returned a {type(content).__name__}")
        assert_true(self._format.write(model) == content, "writing the model again gives other bytes")
        self._check_content(case.name, content, case.model)

    def _check_content(self, name: str, content: bytes, expected_model: Model) -> None:
        assert_same_distribution(self._read_content(content), expected_model)
        self._valid_contents.append((name, type(expected_model), content))

    def _check_edited_content(self, content: bytes) -> None:
        with suppress(FormatError):
            self._read_content(content)

    def _read_content(self, content: bytes) -> Model:
        self._scratch_path.write_bytes(content)
        model = read(self._scratch_path, self._format.name)
        if not isinstance(model, Model):
            raise AssertionError(f"read must return a model, but returned {model!r}")
        return model


def _generate_edits(content: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield a description and the result of each corruption of a file."""
    yield "with invalid UTF-8 in front", b"\xff\xc0" + content
    for length in np.unique(np.linspace(0, len(content) - 1, _EDIT_COUNT, dtype=int).clip(0)):
        yield f"cut to {length} bytes", content[:length]
    spans = [match.span() for match in _TOKEN_PATTERN.finditer(content)]
    rng = np.random.default_rng(0)
    for replacement in _REPLACEMENT_TOKENS:
        for span_index in rng.permutation(len(spans))[:_EDIT_COUNT]:
            start, stop = spans[span_index]
            description = f"with {content[start:stop]!r} at byte {start} replaced by {replacement!r}"
            yield description, content[:start] + replacement + content[stop:]
