"""Cost-based backend selection."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.plugin import Cost, Declined, Deferred, hookimpl
from sepset.testing import plugged_in
from tests.support.models import build_conflicting_evidence_scenario, build_random_grid


class UniformWeightBackend:
    """A backend with a fixed assessment, which is correct only for models whose weights are all 1."""

    name = "flat"
    options = ("color",)

    def __init__(self, assessment):
        self.assessment = assessment
        self.assess_count = 0
        self.prepare_count = 0

    def assess(self, model, query, options):
        self.assess_count += 1
        if not isinstance(query, ss.queries.LogPartition | StateCountQuery):
            return Declined("it only computes partition functions")
        if query.evidence.log_weights is not None:
            return Declined("it takes no soft evidence")
        return self.assessment

    def prepare(self, model, options):
        self.prepare_count = self.prepare_count + 1
        self.color = options.get("color")
        return self

    def answer(self, query):
        sizes = query.evidence.domain.sizes[query.evidence.codes < 0]
        return sizes.prod() if isinstance(query, StateCountQuery) else np.log(sizes).sum()

    @hookimpl
    def sepset_backends(self):
        return [self]


@dataclass
class StateCountQuery(ss.queries.Query):
    evidence: object = None


UNIFORM_MODEL = ss.MarkovNetwork([ss.Factor(["A", "B"], np.ones((2, 3)))])


def test_selector_uses_cheapest_backend_and_caches_selection():
    backend = UniformWeightBackend(Cost(1, 1, exact=True))
    with plugged_in(backend):
        inference = ss.infer(UNIFORM_MODEL, color="red")
        assert inference.log_partition().info.backend == "flat"
        initial_assess_count = backend.assess_count
        assert inference.log_partition() == pytest.approx(np.log(6))
        assert backend.assess_count == initial_assess_count
        assert inference.log_evidence({"A": 0}) == pytest.approx(np.log(0.5))
        assert inference.log_partition({"A": ss.OneOf([0])}).info.backend != "flat"
        assert inference.marginals().info.backend != "flat"
        assert (backend.prepare_count, backend.color) == (1, "red")
    assert "flat" not in ss.backends()


def test_explain_reports_selection_and_every_verdict():
    with plugged_in(UniformWeightBackend(Cost(1, 1, exact=True))):
        explanation = ss.infer(UNIFORM_MODEL).explain()
    assert explanation.backend == ss.infer(UNIFORM_MODEL).marginals().info.backend == "junction-tree"
    assert explanation.cost.memory > 0
    assert "only computes partition functions" in explanation.verdicts["flat"]
    assert "chosen: exact" in repr(explanation)
    assert ss.infer(build_random_grid(9), "enumeration").explain().backend is None


def test_selector_skips_deferred_cost_above_cheapest():
    with plugged_in(UniformWeightBackend(Deferred(1e12, lambda: 1 / 0))):
        assert ss.infer(UNIFORM_MODEL).log_partition().info.backend != "flat"


def test_selector_reports_why_named_backend_declines():
    with plugged_in(UniformWeightBackend(Cost(1, 1e9, exact=True))):
        with pytest.raises(ss.Unsupported, match="flat: it only computes partition functions"):
            ss.infer(UNIFORM_MODEL, "flat").marginals()
        with pytest.raises(ss.TooCostly, match="needs 1 GB, and memory_limit is 1 MB"):
            ss.infer(UNIFORM_MODEL, "flat", memory_limit=1e6).log_partition()


def test_plugin_backend_answers_custom_query_and_frames():
    with pytest.raises(ss.Unsupported, match="No backend answers StateCountQuery"):
        ss.infer(UNIFORM_MODEL).run(StateCountQuery())
    with plugged_in(UniformWeightBackend(Cost(1, 1, exact=True))):
        assert ss.infer(UNIFORM_MODEL).run(StateCountQuery({"A": 1})) == 3
        log_likelihoods = ss.infer(UNIFORM_MODEL, "flat").log_likelihood(pd.DataFrame({"B": [0, None]}))
    assert_allclose(np.exp(log_likelihoods), [1 / 3, 1])
    assert log_likelihoods.attrs["info"].backend == "flat"


def test_selector_prunes_small_query_on_large_network():
    inference = ss.infer(build_conflicting_evidence_scenario()[0])
    assert inference.marginals({0: 1}, ["class"]).info.backend == "elimination"
    assert inference.marginals({0: 1}).info.backend == "junction-tree"


def test_selector_uses_evidence_to_reduce_treewidth():
    inference = ss.infer(build_random_grid(40))
    separator_evidence = dict.fromkeys(range(80, 120), 0)
    corner_marginals = inference.marginals(separator_evidence, [0])
    all_marginals = inference.marginals(
        separator_evidence | {variable: 1 for variable in range(120, 1600) if variable // 40 % 3 == 0}
    )
    assert_allclose(corner_marginals[0].values, all_marginals[0].values)
