"""The kit detects each defect that is planted in a file format, and passes the format without it."""

import json

import numpy as np
import pytest

import sepset as ss
from sepset.testing import ConformanceError, check_format
from tests.testing.registration import register_object

pytestmark = pytest.mark.once


class JsonFormat:
    """A list of the tables of a discrete Bayesian network."""

    name = "tables"
    suffixes = (".tables",)
    parsing_errors = (ValueError, TypeError, KeyError)

    def write(self, model):
        if not isinstance(model, ss.BayesianNetwork) or model.continuous:
            raise ss.FormatError("it holds only discrete Bayesian networks.")
        nodes = []
        for factor in model.factors:
            *parents, name = factor.variables
            labels = self.format_labels(model.states[name])
            nodes.append([name, labels, self.format_table(factor.values), self.format_parents(parents)])
        return json.dumps(nodes).encode()

    def read(self, content):
        try:
            return ss.BayesianNetwork([ss.CPT(*node) for node in json.loads(content)])
        except self.parsing_errors as error:
            raise ss.FormatError(str(error)) from None

    def format_labels(self, labels):
        return list(labels)

    def format_table(self, table):
        return table.reshape(-1, table.shape[-1]).tolist()

    def format_parents(self, parents):
        return parents


class RoundingFormat(JsonFormat):
    def format_table(self, table):
        return super().format_table(np.round(table, 15))


class ReversedParentsFormat(JsonFormat):
    def format_parents(self, parents):
        return parents[::-1]


class SortedLabelsFormat(JsonFormat):
    def format_labels(self, labels):
        return sorted(labels)


class UncheckedFormat(JsonFormat):
    parsing_errors = (json.JSONDecodeError,)


class UndottedFormat(JsonFormat):
    suffixes = ("tables",)


class ReadOnlyFormat(JsonFormat):
    def write(self, model):
        raise ss.FormatError("it only reads.")


def test_correct_format_passes():
    with register_object("sepset_formats", JsonFormat()):
        report = check_format("tables")
    assert "it holds only discrete Bayesian networks." in str(report)


@pytest.mark.parametrize(
    ("format_class", "check_name", "message"),
    [
        (RoundingFormat, "round-trip", "the log weight of"),
        (ReversedParentsFormat, "round-trip", "the log weight of"),
        (SortedLabelsFormat, "round-trip", "the log weight of"),
        (UncheckedFormat, "malformed-content", "must raise FormatError: it raised UnicodeDecodeError"),
        (UndottedFormat, "suffixes", "leading dot"),
        (ReadOnlyFormat, "accepts-something", "files={path: model}"),
    ],
)
def test_check_detects_defect_of_format(format_class, check_name, message):
    with register_object("sepset_formats", format_class()), pytest.raises(ConformanceError) as error_info:
        check_format("tables")
    assert list(error_info.value.report.failures) == [check_name]
    assert message in str(error_info.value)


def test_format_that_only_reads_is_checked_on_given_files(tmp_path):
    path = tmp_path / "student.tables"
    path.write_bytes(JsonFormat().write(ss.examples.student()))
    with register_object("sepset_formats", ReadOnlyFormat()):
        check_format("tables", files={path: ss.examples.student()})
        with pytest.raises(ConformanceError, match="5 variables, but should have 8"):
            check_format("tables", files={path: ss.examples.asia()})
