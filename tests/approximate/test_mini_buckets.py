"""Weighted mini-bucket bounds, and how they bracket the exact value together with the other bounds."""

import numpy as np
import pytest

import sepset as ss
from tests.support.models import build_random_grid, generate_loopy_scenarios


@pytest.mark.parametrize("model_options", [{}, {"zeros": 0.2}, {"spread": 200}], ids=str)
def test_bounds_bracket_exact_values(model_options, monkeypatch):
    monkeypatch.setattr("sepset.approximate.mini_buckets._BUCKET_ENTRY_LIMITS", [4.0])
    loose_bound_count = 0
    for model, evidence in generate_loopy_scenarios(30, **model_options):
        reference = ss.infer(model)
        inference = ss.infer(model, "mini-bucket")
        log_partition = reference.log_partition(evidence)
        best_score = reference.mpe(evidence).log_score
        lower_bound = ss.infer(model, "mean-field").log_partition(evidence)
        upper_bound = inference.log_partition(evidence)
        assert -np.inf < lower_bound.info.lower <= log_partition + 1e-8 <= upper_bound.info.upper + 2e-8
        loose_bound_count += upper_bound > log_partition + 1e-3
        for mpe in (inference.mpe(evidence), ss.infer(model, "trws").mpe(evidence)):
            assert mpe.log_score - 1e-8 <= best_score <= mpe.info.upper + 1e-8
            assert not mpe.info.exact or mpe.log_score == pytest.approx(best_score)
    assert loose_bound_count >= 5


def test_mini_bucket_bound_tightens_with_memory():
    model = build_random_grid(13)
    bounds = [ss.infer(model, "mini-bucket", memory_limit=limit).log_partition() for limit in (2e5, 1e6, 1e8)]
    assert bounds[0] > bounds[1] > bounds[2] == pytest.approx(ss.infer(model).log_partition())
    assert [bound.info.exact for bound in bounds] == [False, False, True]


def test_mini_bucket_importance_estimate_is_below_its_bound():
    model = build_random_grid(13)
    estimate = ss.infer(model, "mini-bucket", memory_limit=3e5, tolerance=0.01, seed=0).log_partition()
    assert abs(estimate - ss.infer(model).log_partition()) <= 4 * estimate.info.stderr
    assert estimate < estimate.info.upper
