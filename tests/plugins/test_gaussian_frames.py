"""Queries of the `gaussian` backend about frames."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.testing.scenarios import build_random_hybrid_network
from tests.support.gaussian_networks import ROOT_GAUSSIAN


@pytest.mark.parametrize("is_row_by_row", [False, True])
@pytest.mark.parametrize(("seed", "discrete_count"), [(0, 0), (1, 0), (2, 3), (3, 3), (4, 3)])
def test_frame_queries_match_single_queries(seed, discrete_count, is_row_by_row, monkeypatch):
    monkeypatch.setattr("sepset_plugins.gaussian.row_queries._MAX_COMPONENT_COUNT", 0 if is_row_by_row else 100)
    model = build_random_hybrid_network(seed, discrete_count)
    inference = ss.infer(model)
    frame = ss.infer(model).sample(30, seed=0).iloc[:, 1:]
    frame = frame.mask((np.random.default_rng(0).random(frame.shape) < 0.4) & (np.arange(frame.shape[1]) % 3 > 0))
    rows = frame.to_dict("records")
    assert_allclose(inference.log_likelihood(frame), [inference.log_evidence(row) for row in rows])
    for name in model.variables:
        marginals = [inference.marginals(row | {name: None})[name] for row in rows]
        expected = [marginal.values if name in model.states else (marginal.mean, marginal.sd) for marginal in marginals]
        assert_allclose(inference.predict_proba(frame, name), expected, atol=1e-10)
    assert_allclose(inference.predict(frame, "x3"), inference.predict_proba(frame, "x3")["mean"])
    assert inference.predict(frame.iloc[:0], "x3").empty


def test_predict_matches_single_queries_on_a_long_frame_without_missing_values():
    model = build_random_hybrid_network(0, 0)
    inference = ss.infer(model)
    frame = ss.infer(model).sample(20_000, seed=0).drop(columns="x1")
    expected = [inference.marginals(row | {"x2": None})["x2"].mean for row in frame[::1999].to_dict("records")]
    assert_allclose(inference.predict(frame, "x2")[::1999], expected)


def test_frame_queries_read_any_column_dtype_without_modifying_the_frame(monkeypatch):
    monkeypatch.setattr("sepset.data.continuous_columns._BATCH_CELL_COUNT", 0)
    monkeypatch.setattr("sepset_plugins.gaussian.row_queries._MAX_BATCH_ROW_COUNT", 700)
    inference = ss.infer(build_random_hybrid_network(0, discrete_count=0))
    float_frame = inference.sample(2500, seed=0).round().mask(lambda frame: (frame == 0) & (frame.columns > "x3"))
    dtypes = {"x0": int, "x1": str, "x2": "float32", "x4": "Float64"}
    mixed_frame = float_frame.astype(dtypes).assign(note="text").iloc[:, ::-1]
    original_frame = mixed_frame.copy()
    assert_allclose(inference.log_likelihood(mixed_frame), inference.log_likelihood(float_frame))
    last_prediction = inference.predict(mixed_frame, "x3").iloc[-1]
    assert_allclose(last_prediction, inference.marginals(dict(float_frame.iloc[-1], x3=None))["x3"].mean)
    pd.testing.assert_frame_equal(mixed_frame, original_frame)
    float_frame.loc[2400, "x5"] = -np.inf
    with pytest.raises(ss.EvidenceError, match="row 2400 of the column 'x5'"):
        inference.predict(float_frame, "x0")


def test_predict_gives_nan_for_a_row_that_violates_an_unrelated_deterministic_equation():
    model = ss.BayesianNetwork([ROOT_GAUSSIAN, ss.Gaussian("Y", ["X"], weights=[2], sd=0), ss.Gaussian("Z")])
    predictions = ss.infer(model).predict(pd.DataFrame({"X": [1.0, 1.0], "Y": [2.0, 3.0]}), "Z", impossible="nan")
    assert_allclose(predictions, [0, np.nan])
