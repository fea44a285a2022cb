"""The kit detects each defect that is planted in a score, an independence test or a search, and passes the twins."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import chdtrc, xlogy

import sepset as ss
from sepset.testing import ConformanceError, check_independence_test, check_score, check_search
from tests.testing.registration import register_object

pytestmark = pytest.mark.once


def compute_entropy_term(data, variables, weights):
    """Return the sum of n log n over the cells of a contingency table."""
    if not data.sizes[list(variables)].all():
        raise ss.InvalidArgument("It needs discrete columns.")
    counts = np.bincount(data.group_rows(variables)[0], weights)
    return xlogy(counts, counts).sum()


class TableBIC:
    name = "planted"

    def score_family(self, data, child, parents):
        weights = self.get_weights(data)
        log_likelihood = compute_entropy_term(data, [*parents, child], weights) - compute_entropy_term(
            data, parents, weights
        )
        parameter_count = data.sizes[parents].prod() * (data.sizes[child] - 1)
        return log_likelihood - parameter_count * math.log(self.get_sample_size(data)) / 2

    def score_neighbors(self, data, child, parents):
        families = [self.change_parent(parents, index) for index in range(data.sizes.size)]
        scores = [self.score_family(data, child, family) if child not in family else 0 for family in families]
        return self.score_family(data, child, parents), np.array(scores)

    def change_parent(self, parents, index):
        return sorted(set(parents) ^ {index})

    def get_weights(self, data):
        return data.weights

    def get_sample_size(self, data):
        return data.weights.sum()


class RowCountBIC(TableBIC):
    def get_sample_size(self, data):
        return data.weights.size


class NegatedBIC(TableBIC):
    def score_family(self, data, child, parents):
        return -super().score_family(data, child, parents)


class AddOnlyBIC(TableBIC):
    def change_parent(self, parents, index):
        return sorted(set(parents) | {index})


class StaleCacheBIC(TableBIC):
    def __init__(self):
        self.cache = {}

    def score_family(self, data, child, parents):
        return self.cache.setdefault((child, *parents), super().score_family(data, child, parents))


class EmptyCellBIC(TableBIC):
    """It computes 0 log 0 as NaN."""

    def score_family(self, data, child, parents):
        has_empty_cell = data.group_rows([child])[1] < data.sizes[child]
        return math.nan if has_empty_cell else super().score_family(data, child, parents)


class GTest:
    name = "planted"

    def run_test(self, data, first, second, given):
        terms = [
            compute_entropy_term(data, [*variables, *given], self.get_weights(data))
            for variables in ([first, second], [first], [second], [])
        ]
        statistic = max(2 * (terms[0] - terms[1] - terms[2] + terms[3]), 0)
        degrees_of_freedom = (data.sizes[first] - 1) * (data.sizes[second] - 1) * self.count_strata(data, given)
        return chdtrc(degrees_of_freedom, statistic)

    def get_weights(self, data):
        return data.weights

    def count_strata(self, data, given):
        return data.sizes[given].prod()


class UnweightedGTest(GTest):
    def get_weights(self, data):
        return None


class UnstratifiedGTest(GTest):
    def count_strata(self, data, given):
        return 1


class MarginalGTest(GTest):
    def run_test(self, data, first, second, given):
        return super().run_test(data, first, second, [])


class LowerTailGTest(GTest):
    def run_test(self, data, first, second, given):
        return 1 - super().run_test(data, first, second, given)


class OrderedSearch:
    """The best set of up to two parents among the earlier columns."""

    name = "planted"

    def find_graph(self, problem):
        for child in range(len(problem.variables)):
            candidates = self.list_candidates(child)
            families = [parents for count in range(4) for parents in combinations(candidates, count)]
            best_parents = max(families, key=lambda parents, child=child: self.score_family(problem, child, parents))
            yield from ((parent, child) for parent in best_parents)

    def list_candidates(self, child):
        return range(child)

    def score_family(self, problem, child, parents):
        return problem.score_family(child, parents)


class OffByOneSearch(OrderedSearch):
    def list_candidates(self, child):
        return range(child - 1)


class UnconstrainedSearch(OrderedSearch):
    def score_family(self, problem, child, parents):
        return TableBIC().score_family(problem.data, child, list(parents))


class UnseededSearch(OrderedSearch):
    def score_family(self, problem, child, parents):
        return problem.score_family(child, parents) + np.random.default_rng().gumbel(0, 3)


KINDS = {
    TableBIC: ("sepset_scores", check_score),
    GTest: ("sepset_independence_tests", check_independence_test),
    OrderedSearch: ("sepset_searches", check_search),
}


def check_planted_class(plugin_class, **options):
    [(hook_name, check_plugin)] = [kind for base, kind in KINDS.items() if issubclass(plugin_class, base)]
    with register_object(hook_name, plugin_class()):
        return check_plugin("planted", **options)


@pytest.mark.parametrize("plugin_class", KINDS)
def test_correct_plugin_passes_on_built_in_and_custom_frames(plugin_class):
    report = check_planted_class(plugin_class, frames=[ss.infer(ss.examples.student()).sample(300, seed=0)])
    assert {"frames[0]", "categorical"} <= {record.case for record in report.records if record.status == "passed"}


@pytest.mark.parametrize(
    ("plugin_class", "check_name", "message"),
    [
        (RowCountBIC, "weights", "if weights replace repeated rows"),
        (NegatedBIC, "true-parents", "A higher score must be better"),
        (AddOnlyBIC, "neighbors", "but score_family gives"),
        (StaleCacheBIC, "order", "reversed"),
        (EmptyCellBIC, "degenerate-rows", "scores nan"),
        (UnweightedGTest, "weights", "if weights replace repeated rows"),
        (UnstratifiedGTest, "level", "are independent, but"),
        (MarginalGTest, "power", "'A' and 'B' given ['C'] are strongly dependent"),
        (LowerTailGTest, "power", "strongly dependent"),
        (OffByOneSearch, "true-edges", "but should find"),
        (UnconstrainedSearch, "constraints", "ModelError"),
        (UnseededSearch, "repeatability", "with the same seed"),
    ],
)
def test_check_detects_defect_of_structure_plugin(plugin_class, check_name, message):
    with pytest.raises(ConformanceError) as error_info:
        check_planted_class(plugin_class)
    assert message in error_info.value.report.failures[check_name]


def test_check_rejects_score_that_declines_every_frame():
    with pytest.raises(ConformanceError, match=r"declined every frame.*penalty.*Pass frames="):
        check_score("bic", penalty=-1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": pd.DataFrame({"A": [0], "B": [1]})}, r"Write frames=\[frame\]"),
        ({"frames": [pd.DataFrame({"A": [0], "B": [None]})]}, "no missing values"),
        ({"penality": 2}, "Did you mean 'penalty'"),
    ],
)
def test_check_score_rejects_invalid_argument(options, message):
    with pytest.raises(ss.InvalidArgument, match=message):
        check_score("bic", **options)
