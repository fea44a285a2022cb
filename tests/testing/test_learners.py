"""The kit detects each defect that is planted in a learner, and passes the learner without it."""

import numpy as np
import pytest

import sepset as ss
from sepset.plugin import Declined, FitInfo
from sepset.testing import ConformanceError, check_learner
from tests.testing.registration import register_object

pytestmark = pytest.mark.once


class CountingLearner:
    """Smoothed counts, for a network of tables and complete rows."""

    name = "counts"
    options = ("fixed",)

    def assess(self, model, data, settings):
        if not isinstance(model, ss.BayesianNetwork) or any(type(part) is not ss.CPT for part in model.declarations):
            return Declined("it needs a network of tables")
        return self.assess_rows(data)

    def assess_rows(self, data):
        return Declined("it needs complete rows") if (data.codes < 0).any() else None

    def fit(self, model, data, settings):
        conditionals = []
        log_likelihood = 0.0
        for index, name in enumerate(model.variables):
            conditional = model.conditionals[name]
            scope = [model.variables.index(member) for member in (*conditional.parents, name)]
            counts = self.count_rows(data, scope, model.domain.sizes[scope], settings)
            table = (counts + settings.prior) / (counts + settings.prior).sum(axis=-1, keepdims=True)
            if self.is_fixed(index, settings):
                conditionals.append(conditional)
                table = model.factors[index].values
            else:
                conditionals.append(ss.CPT(name, conditional.states, table, conditional.parents))
            log_likelihood += self.compute_log_likelihood(counts, table)
        return ss.BayesianNetwork(conditionals), FitInfo("counts", True, (log_likelihood,))

    def count_rows(self, data, scope, shape, settings):
        counts = np.zeros(shape)
        np.add.at(counts, tuple(data.codes[scope]), data.weights)
        return counts

    def is_fixed(self, index, settings):
        return index in settings.fixed

    def compute_log_likelihood(self, counts, table):
        return float(np.sum(counts * np.log(table)))


class UnweightedLearner(CountingLearner):
    def count_rows(self, data, scope, shape, settings):
        return super().count_rows(data._replace(weights=np.ones_like(data.weights)), scope, shape, settings)


class CompleteCaseLearner(CountingLearner):
    def assess_rows(self, data):
        return None

    def fit(self, model, data, settings):
        return super().fit(model, data.select_rows(np.flatnonzero(data.codes.min(axis=0) >= 0)), settings)


class NegativeIndexLearner(CountingLearner):
    """The code -1 of a missing value counts as the last label."""

    def assess_rows(self, data):
        return None


class ReversedParentsLearner(CountingLearner):
    def count_rows(self, data, scope, shape, settings):
        order = [*range(len(scope) - 1)[::-1], len(scope) - 1]
        return super().count_rows(data, scope, shape, settings).transpose(order).reshape(shape)


class NeverFixedLearner(CountingLearner):
    def is_fixed(self, index, settings):
        return False


class AlwaysFixedLearner(CountingLearner):
    def is_fixed(self, index, settings):
        return True


class PenalizedReportLearner(CountingLearner):
    def compute_log_likelihood(self, counts, table):
        return super().compute_log_likelihood(counts + 1, table)


class ShardedLearner(CountingLearner):
    """It drops the rows that remain after dividing them equally among the threads."""

    def fit(self, model, data, settings):
        row_count = data.weights.size - data.weights.size % settings.options.threads
        return super().fit(model, data.select_rows(np.arange(row_count)), settings)


class DecliningLearner(CountingLearner):
    def assess_rows(self, data):
        return Declined("it needs a million rows")


def test_correct_learner_passes_on_built_in_and_custom_models():
    with register_object("sepset_learners", CountingLearner()):
        report = check_learner("counts", models=[ss.examples.student()])
    assert ("models[0]", "BayesianNetwork", "weights", "passed", "") in report.records
    assert "it needs complete rows" in str(report)


@pytest.mark.parametrize(
    ("learner_class", "check_name", "message"),
    [
        (UnweightedLearner, "weights", "the weights undo the duplication"),
        (CompleteCaseLearner, "missing-values", "missing at random"),
        (NegativeIndexLearner, "missing-values", "missing at random"),
        (ReversedParentsLearner, "complete-rows", "the mean log-likelihood of new rows"),
        (NeverFixedLearner, "fixed", "with fixed="),
        (AlwaysFixedLearner, "complete-rows", "left the initial parameters unchanged"),
        (PenalizedReportLearner, "complete-rows", "fit_info.log_likelihood is"),
        (ShardedLearner, "repeatability", "threads=3"),
        (DecliningLearner, "accepts-something", "Pass models="),
    ],
)
def test_check_detects_defect_of_learner(learner_class, check_name, message):
    with register_object("sepset_learners", learner_class()), pytest.raises(ConformanceError) as error_info:
        check_learner("counts")
    assert message in error_info.value.report.failures[check_name]
