"""Queries on a model that was fitted with given=."""

import pickle

import numpy as np
import pytest

import sepset as ss

STUDENT = ss.examples.student()
ROWS = ss.infer(STUDENT).sample(500, seed=0)
CONDITIONS = {"I": "i1", "D": "d0"}


@pytest.fixture(scope="module", params=["directed", "undirected"])
def model(request):
    return ss.fit(STUDENT if request.param == "directed" else STUDENT.to_markov(), ROWS, given=["I", "D"])


@pytest.mark.parametrize(
    "query",
    [
        ss.queries.Marginals(),
        ss.queries.Joint(["G"], {"L": "l0"}),
        ss.queries.MPE(),
        ss.queries.Top(2),
        ss.queries.MarginalMAP(["G"]),
        ss.queries.Sample(5),
        ss.queries.LogEvidence({"G": "g1"}),
        ss.queries.LogPartition(),
        ss.queries.ExpectedCounts(),
        ss.queries.Predict(ROWS[["S", "L"]], "G"),
        ss.queries.LogLikelihood(ROWS[["G"]]),
    ],
    ids=lambda query: type(query).__name__,
)
def test_query_names_unobserved_conditioning_variables(model, query):
    with pytest.raises(ss.EvidenceError, match="no distribution of 'D', 'I'"):
        ss.infer(model).run(query)


def test_query_rejects_partly_observed_conditioning_variable(model):
    inference = ss.infer(model)
    with pytest.raises(ss.EvidenceError, match=r"of 'D'\."):
        inference.marginals({"I": "i1", "D": ss.Likelihood([1, 2])})
    with pytest.raises(ss.EvidenceError, match=r"of 'I'\..*every row"):
        inference.predict_proba(ROWS.assign(I=ROWS["I"].mask(ROWS.index == 7)), "G")
    with pytest.raises(ss.EvidenceError, match=r"of 'D'\."):
        inference.predict_proba(ROWS, "D")


def test_deserialized_model_requires_conditioning_variables(model, tmp_path):
    ss.write(model, tmp_path / "model.sepset")
    for restored_model in (ss.read(tmp_path / "model.sepset"), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ss.EvidenceError, match="given="):
            ss.infer(restored_model).marginals()


def test_likelihood_queries_condition_on_given_variables(model):
    inference = ss.infer(model)
    probability = inference.marginals(CONDITIONS)["G"]["g1"]
    assert inference.log_evidence(CONDITIONS | {"G": "g1"}) == pytest.approx(np.log(probability))
    assert inference.log_evidence(CONDITIONS) == pytest.approx(0)
    assert inference.log_likelihood(ROWS).sum() == pytest.approx(model.fit_info.log_likelihood)
