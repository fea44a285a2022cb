"""Queries on networks with density conditionals, against enumeration, quadrature and closed forms."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sepset as ss
from sepset.drawing.node_summaries import compute_profile
from tests.support.densities import (
    CLINIC_GRIDS,
    Exponential,
    Poisson,
    Softmax,
    build_clinic_network,
    build_poisson_hmm,
    enumerate_posterior,
)

pytestmark = pytest.mark.once

CLINIC = build_clinic_network()
CLASS_PRIOR = ss.CPT("Class", [0, 1], [0.3, 0.7])
MIXTURE = ss.BayesianNetwork([CLASS_PRIOR, Poisson("Count", ["Class"], np.log([2, 9]))])
WAITING = ss.BayesianNetwork([CLASS_PRIOR, Exponential("Wait", ("Class",), (1.0, 4.0))])


def compute_reference(evidence, model=CLINIC):
    """Return the log evidence, and for each variable its probabilities, or its mean and sd."""
    columns, weights = enumerate_posterior(model, evidence, CLINIC_GRIDS)
    probabilities = weights / weights.sum()
    posteriors = {}
    for name, column in columns.items():
        if name in model.states:
            posteriors[name] = np.bincount(column.astype(int), probabilities, len(model.states[name]))
        else:
            mean = probabilities @ column
            posteriors[name] = np.array([mean, np.sqrt(probabilities @ np.square(column - mean))])
    return np.log(weights.sum()), posteriors


def get_summary(posterior):
    return posterior.values if hasattr(posterior, "values") else [posterior.mean, posterior.sd]


@pytest.mark.parametrize(
    ("evidence", "targets"),
    [
        ({"Age": 0.7, "Visits": 3}, None),
        ({"Age": -1.0, "Visits": 0, "Cost": 2.5, "Group": "b"}, None),
        ({"Age": 0.2, "Visits": 6, "Test": "positive", "Sex": "m"}, ["Cost", "Outcome", "Visits", "Group"]),
        ({"Age": 1.5, "Group": "a"}, ["Visits", "Sex"]),
        ({"Age": 1.5, "Group": "a", "Sex": "f"}, ["Visits"]),
        ({"Group": "c"}, ["Age", "Sex"]),
    ],
)
def test_exact_queries_match_enumeration(evidence, targets):
    needs_descendants = "Visits" in evidence
    model = CLINIC if needs_descendants else ss.BayesianNetwork(CLINIC.declarations[:4])
    log_evidence, expected = compute_reference(evidence, model)
    inference = ss.infer(CLINIC)
    marginals = inference.marginals(evidence, targets)
    assert marginals.info.exact
    for name in targets or CLINIC.variables:
        assert_allclose(get_summary(marginals[name]), expected[name], rtol=1e-5, atol=1e-9)
        assert_allclose(np.ravel(get_summary(inference.joint([name], evidence))), expected[name], rtol=1e-5, atol=1e-9)
    assert inference.log_evidence(evidence) == pytest.approx(log_evidence, abs=1e-6)


def test_exact_joint_and_marginal_map_with_soft_evidence():
    evidence = {"Age": 0.7, "Visits": 3, "Cost": 3.0}
    columns, weights = enumerate_posterior(CLINIC, evidence, {})
    weights *= np.array([1, 0.2, 3])[columns["Group"].astype(int)]
    expected = np.bincount((2 * columns["Outcome"] + columns["Sex"]).astype(int), weights).reshape(3, 2)
    evidence["Group"] = ss.Likelihood([1, 0.2, 3])
    inference = ss.infer(CLINIC)
    assert_allclose(inference.joint(["Outcome", "Sex"], evidence).values, expected / expected.sum())
    assignment = inference.marginal_map(["Outcome", "Sex"], evidence)
    assert assignment.log_score == pytest.approx(np.log(expected.max()))
    estimate = ss.infer(CLINIC, "likelihood-weighting", seed=0).joint(["Outcome", "Sex"], evidence)
    assert_allclose(estimate.values, expected / expected.sum(), atol=0.02)


def test_count_posterior_is_exact():
    posterior = ss.infer(MIXTURE).marginals()["Count"]
    counts = np.arange(30)
    probabilities = 0.3 * stats.poisson.pmf(counts, 2) + 0.7 * stats.poisson.pmf(counts, 9)
    assert_allclose(posterior.pdf(counts), probabilities)
    assert_allclose(posterior.cdf(counts), probabilities.cumsum())
    assert posterior.pdf(2.5) == 0
    assert (
        posterior.quantile([0.1, 0.5, 0.99]).tolist() == probabilities.cumsum().searchsorted([0.1, 0.5, 0.99]).tolist()
    )
    large = ss.infer(ss.BayesianNetwork([Poisson("Count", intercept=np.log(1e6))])).marginals()["Count"]
    assert_allclose([large.mean, large.sd, large.quantile(0.9)], [1e6, 1e3, stats.poisson.ppf(0.9, 1e6)])


def test_tiny_likelihoods_do_not_underflow():
    model = ss.BayesianNetwork([*MIXTURE.declarations, ss.CPT("Flag", [0, 1], [[0, 1], [1, 0]], ["Class"])])
    expected = np.log(0.3) + stats.poisson.logpmf(5000, 2)
    assert ss.infer(model).log_evidence({"Count": 5000, "Flag": 1}) == pytest.approx(expected, rel=1e-12)
    assert ss.infer(model).marginals({"Count": 5000, "Flag": 1})["Class"][0] == 1


@pytest.mark.parametrize("backend", [None, "likelihood-weighting"])
def test_invalid_and_impossible_evidence(backend):
    with pytest.raises(ss.EvidenceError, match=r"'Count' is a count.*2\.5"):
        ss.infer(MIXTURE, backend).marginals({"Count": 2.5})
    inference = ss.infer(WAITING, backend)
    assert inference.log_evidence({"Wait": -1.0, "Class": 0}) == -np.inf
    with pytest.raises(ss.ImpossibleEvidence, match="Wait"):
        inference.marginals({"Wait": -1.0, "Class": 0})
    with pytest.raises(ss.ImpossibleEvidence, match="Wait"):
        ss.infer(WAITING).sample(3, {"Wait": -1.0})
    frame = pd.DataFrame({"Wait": [1.0, -1.0]})
    assert inference.predict_proba(frame, "Class", impossible="nan").isna().any(axis=1).tolist() == [False, True]


def test_poisson_hmm_matches_forward_algorithm():
    model = build_poisson_hmm(300)
    counts = model.by_index(ss.infer(model).sample(1, seed=0), "Count")[0].astype(float)
    counts[[5, 6, 299]] = np.nan
    log_emissions = np.nan_to_num(stats.poisson.logpmf(counts[:, None], [1, 8]))
    log_forward = np.log(0.5) + log_emissions[0]
    for row in log_emissions[1:]:
        log_forward = special.logsumexp(log_forward[:, None] + np.log([[0.9, 0.1], [0.1, 0.9]]), axis=0) + row
    inference = ss.infer(model)
    assert inference.log_evidence({"Count": counts}) == pytest.approx(special.logsumexp(log_forward))
    marginals = inference.marginals({"Count": counts})
    assert_allclose(marginals["State"].values[-1], special.softmax(log_forward))
    assert_allclose(marginals["Count"].mean[[0, 299]], [counts[0], special.softmax(log_forward) @ [1, 8]])
    frame = pd.DataFrame({f"Count[{step}]": [count] for step, count in enumerate(counts)})
    assert inference.log_likelihood(frame).item() == pytest.approx(special.logsumexp(log_forward))


def test_plates_with_lagged_counts_and_interventions_match_enumeration():
    transition = ss.CPT("State", [0, 1], [[0.8, 0.2], [0.3, 0.7]], ["State[t-1]"])
    emission = Poisson("Count", ["State", "State[t-1]", "Count[t-1]"], np.log([1, 2, 3, 5]), [0.1])
    first = [ss.CPT("State", [0, 1], [0.5, 0.5]), Poisson("Count", ["State"], [0, 1])]
    model = ss.BayesianNetwork([ss.Plate("t", 4, [transition, emission], first)])
    evidence = {"Count[0]": 1, "Count[1]": 4, "Count[2]": 2, "Count[3]": 7}
    for network in (model, model.do({"Count[1]": ss.Gaussian("Count[1]", intercept=3.0), "State[2]": 1})):
        log_evidence, expected = compute_reference(evidence, network)
        assert ss.infer(network).log_evidence(evidence) == pytest.approx(log_evidence)
        assert_allclose(ss.infer(network).marginals(evidence)["State"][1].values, expected["State[1]"])


@pytest.mark.parametrize("evidence", [{}, {"Age": 0.5, "Visits": 4, "Test": "positive"}])
def test_samples_are_exact(evidence):
    sample = ss.infer(CLINIC).sample(20_000, evidence, seed=1)
    assert sample.attrs["info"].exact
    assert sample["Visits"].dtype == np.int64
    pd.testing.assert_frame_equal(sample, ss.infer(CLINIC, threads=1).sample(20_000, evidence, seed=1))
    _, expected = compute_reference(evidence, ss.BayesianNetwork(CLINIC.declarations[:-1]))
    assert_allclose(sample["Outcome"].value_counts(normalize=True, sort=False), expected["Outcome"], atol=0.015)
    assert_allclose([sample["Visits"].mean(), sample["Visits"].std()], expected["Visits"], atol=0.06)
    assert ss.infer(CLINIC).sample(0, evidence).shape == (0, 7)


def test_exact_mode_names_the_obstacle_and_the_remedy():
    with pytest.raises(ss.TooCostly, match=r"(?s)'Age', an unobserved numeric parent of 'Visits'.*approximate=True"):
        ss.infer(CLINIC).marginals({"Visits": 3})
    with pytest.raises(ss.TooCostly, match=r"(?s)compute_moments.*approximate=True"):
        ss.infer(WAITING).marginals()
    with pytest.raises(ss.TooCostly, match=r"Row 'second'.*'Age'.*approximate=True"):
        ss.infer(CLINIC).log_likelihood(pd.DataFrame({"Age": [0, None], "Visits": [1, 2]}, ["first", "second"]))
    for backend in ("gaussian", "forward-backward", "gibbs"):
        with pytest.raises(ss.Unsupported, match="'likelihood-weighting'"):
            ss.infer(build_poisson_hmm(5), backend).marginals()


def test_likelihood_weighting_matches_quadrature():
    evidence = {"Test": "positive", "Cost": 4.0}
    log_evidence, expected = compute_reference(evidence)
    inference = ss.infer(CLINIC, approximate=True, seed=0)
    marginals = inference.marginals(evidence)
    assert marginals.info.backend == "likelihood-weighting"
    assert marginals.info.converged
    assert not marginals.info.exact
    for name in ("Sex", "Group", "Outcome"):
        assert np.all(np.abs(marginals[name].values - expected[name]) < 4 * marginals[name].info.stderr)
    for name in ("Age", "Visits"):
        assert abs(marginals[name].mean - expected[name][0]) < 4 * marginals[name].info.stderr
        assert marginals[name].sd == pytest.approx(expected[name][1], rel=0.03)
    estimate = inference.log_evidence(evidence)
    assert abs(estimate - log_evidence) < 4 * estimate.info.stderr < 0.021
    joint = inference.joint(["Visits", "Cost", "Age"], evidence)
    assert_allclose(joint.mean, [expected["Visits"][0], 4, expected["Age"][0]], atol=0.05)
    sample = inference.sample(2000, evidence)
    assert sample["Visits"].mean() == pytest.approx(expected["Visits"][0], abs=0.15)
    with ThreadPoolExecutor(2) as executor:
        repeated = ss.infer(CLINIC, approximate=True, seed=0, threads=1, executor=executor).marginals(evidence)
    assert repeated["Age"].mean == marginals["Age"].mean


def test_sampled_density_has_quantiles_and_pdf():
    posterior = ss.infer(WAITING, approximate=True, seed=0).marginals({"Class": 1})["Wait"]
    assert_allclose(posterior.quantile([0.1, 0.5, 0.9]), stats.expon.ppf([0.1, 0.5, 0.9], scale=4), rtol=0.1)
    assert_allclose(posterior.pdf([2.0, 5.0]), stats.expon.pdf([2.0, 5.0], scale=4), rtol=0.1)
    assert posterior.plot().get_xlabel() == "Wait"


def test_likelihood_weighting_separates_independent_blocks():
    plate = ss.Plate("i", 6, [ss.Gaussian("Age"), Poisson("Visits", ["Age"], 1.0, [1.0])])
    single = ss.BayesianNetwork(plate.conditionals)
    log_evidence, expected = compute_reference({"Visits": 8}, single)
    inference = ss.infer(ss.BayesianNetwork([plate]), approximate=True, seed=0, tolerance=0.02)
    assert_allclose(inference.marginals({"Visits": [8] * 6})["Age"].mean, expected["Age"][0], atol=0.04)
    assert inference.log_evidence({"Visits": [8] * 6}) == pytest.approx(6 * log_evidence, abs=0.08)


def test_thinned_draws_keep_their_estimate():
    _, expected = compute_reference({"Visits": 5, "Cost": 0.0})
    inference = ss.infer(CLINIC, approximate=True, seed=0, samples=60_000, tolerance=0.03, memory_limit=4e5)
    age = inference.marginals({"Visits": 5, "Cost": 0.0}, ["Age"])["Age"]
    assert age.weights.size < 7000
    assert abs(age.mean - expected["Age"][0]) < 4 * age.info.stderr


def test_rare_state_that_explains_the_evidence_is_not_missed():
    model = ss.BayesianNetwork([ss.CPT("Class", [0, 1], [1 - 1e-9, 1e-9]), Exponential("Wait", ("Class",), (1, 50))])
    expected = ss.infer(model).marginals({"Wait": 28.0}, ["Class"])["Class"][1]
    estimate = ss.infer(model, "likelihood-weighting", seed=0).marginals({"Wait": 28.0})["Class"][1]
    assert expected > 0.9
    assert estimate == pytest.approx(expected, abs=0.02)


def test_degenerate_weights_do_not_converge():
    chain = [ss.Gaussian("Level", ["Level[t-1]"], weights=[0.9]), Poisson("Count", ["Level"], 3, [1])]
    model = ss.BayesianNetwork([ss.Plate("t", 18, chain, [ss.Gaussian("Level")])])
    with pytest.warns(UserWarning, match="not converged"):
        marginals = ss.infer(model, approximate=True, seed=0, samples=5000).marginals({"Count": [3, 90, 8] * 6})
    assert not marginals.info.converged


@pytest.mark.parametrize(("log_rate", "observation"), [(3.0, -3.0), (0.5, 40.0)])
def test_counts_far_from_their_prior_match_enumeration(log_rate, observation):
    counts = [Poisson("A", [], log_rate), Poisson("B", ["A"], 1, [0.1])]
    model = ss.BayesianNetwork([*counts, ss.Gaussian("Sum", ["A", "B"], weights=[1, 1], sd=1)])
    a, b = np.indices((80, 80))
    log_joint = stats.poisson.logpmf(a, np.exp(log_rate)) + stats.poisson.logpmf(b, np.exp(1 + 0.1 * a))
    log_joint += stats.norm.logpdf(observation, a + b)
    inference = ss.infer(model, approximate=True, seed=0, samples=20_000, tolerance=0.02)
    posterior = inference.marginals({"Sum": observation})["A"]
    assert posterior.mean == pytest.approx((special.softmax(log_joint) * a).sum(), abs=4 * posterior.info.stderr)
    assert inference.log_evidence({"Sum": observation}) == pytest.approx(special.logsumexp(log_joint), abs=0.05)


@pytest.mark.parametrize("observation", [-0.5, 60.0])
def test_real_far_from_its_prior_matches_quadrature(observation):
    copy = ss.Gaussian("Copy", ["Wait"], weights=[1], sd=0)
    model = ss.BayesianNetwork([*WAITING.declarations, copy, ss.Gaussian("Reading", ["Copy"], weights=[1], sd=0.1)])
    waits = np.arange(0.0005, 70, 0.001)
    log_joint = np.log(0.3 * np.exp(-waits) + 0.7 * np.exp(-waits / 4) / 4) + stats.norm.logpdf(observation, waits, 0.1)
    inference = ss.infer(model, approximate=True, seed=0, samples=20_000, tolerance=0.02)
    posterior = inference.marginals({"Reading": observation})["Wait"]
    assert posterior.mean == pytest.approx(special.softmax(log_joint) @ waits, abs=4 * posterior.info.stderr)
    expected = special.logsumexp(log_joint) + np.log(0.001)
    assert inference.log_evidence({"Reading": observation}) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_proposal_is_not_fitted_to_one_of_two_modes(seed):
    class Square:
        variable, states, parents = "Square", (), ("Root",)

        def compute_log_density(self, values, parents):
            return stats.norm.logpdf(values, parents.values[:, 0] ** 2, 0.5)

        def draw_values(self, parents, rng):
            return rng.normal(parents.values[:, 0] ** 2, 0.5)

    model = ss.BayesianNetwork([ss.Gaussian("Root", intercept=0.1), Square()])
    with pytest.warns(UserWarning, match="not converged"):
        ss.infer(model, approximate=True, seed=seed, samples=10_000, tolerance=0.05).marginals({"Square": 25})


def test_unnormalized_count_density_is_rejected():
    class UnnormalizedPoisson(Poisson):
        def compute_log_density(self, values, parents):
            return super().compute_log_density(values, parents) + 1

    with pytest.raises(ss.ModelError, match=r"compute_log_density of 'Count' sum to 2\.718"):
        ss.infer(ss.BayesianNetwork([UnnormalizedPoisson("Count")])).marginals()


@pytest.mark.parametrize("rate", [3, 60, 1000])
def test_drawn_profile_of_a_count_is_unimodal(rate):
    posterior = ss.infer(ss.BayesianNetwork([Poisson("Count", [], np.log(rate))])).marginals()["Count"]
    heights = compute_profile(posterior)
    slopes = np.diff(heights)
    assert slopes[: heights.argmax()].min() > -1e-9
    assert slopes[heights.argmax() :].max() < 1e-9


@pytest.mark.parametrize("target", [None, "Outcome", "Sex", "Cost"])
def test_frames_match_single_queries(target):
    frame = ss.infer(CLINIC).sample(12, seed=0)
    discrete_names = list(CLINIC.states)
    frame[discrete_names] = frame[discrete_names].mask(np.random.default_rng(0).random((12, 4)) < 0.5)
    frame.loc[::3, "Cost"] = np.nan
    inference = ss.infer(CLINIC)
    rows = [row.drop(target or []).dropna().to_dict() for _, row in frame.iterrows()]
    if target is None:
        assert_allclose(inference.log_likelihood(frame), list(map(inference.log_evidence, rows)))
    else:
        expected = [get_summary(inference.marginals(row, [target])[target]) for row in rows]
        assert_allclose(inference.predict_proba(frame, target), expected)


def test_frames_sample_only_the_rows_that_need_it():
    frame = pd.DataFrame({"Age": [0.5, np.nan], "Group": ["a", "b"]})
    predictions = ss.infer(CLINIC, approximate=True, seed=0).predict_proba(frame, "Visits")
    info = predictions.attrs["info"]
    assert (info.exact, info.stderr[0]) == (False, [0, 0])
    model = ss.BayesianNetwork(CLINIC.declarations[:4])
    assert_allclose(predictions.iloc[0], compute_reference({"Age": 0.5, "Group": "a"}, model)[1]["Visits"])
    assert (
        abs(predictions.iloc[1, 0] - compute_reference({"Group": "b"}, model)[1]["Visits"][0]) < 4 * info.stderr[1][0]
    )


def test_softmax_of_discrete_parents_is_a_table():
    node = Softmax("Label", ("x", "y"), ("Class",), np.log([[1, 3], [1, 1]]))
    model = ss.BayesianNetwork([CLASS_PRIOR, node])
    assert model.conditionals["Label"] is node
    assert ss.infer(model, "junction-tree").marginals()["Label"]["y"] == pytest.approx(0.3 * 0.75 + 0.7 * 0.5)


def test_density_beside_compact_conditional():
    alarm = ss.NoisyOr("Alarm", [0, 1], ["Class", "Label"], [0.6, 0.5], leak=0.1)
    label = Softmax("Label", (0, 1), ("Count",), np.array([[0, -2], [0, 0.4]]))
    model = ss.BayesianNetwork([*MIXTURE.declarations, label, alarm])
    log_evidence, expected = compute_reference({"Count": 4, "Alarm": 1}, model)
    assert_allclose(ss.infer(model).marginals({"Count": 4, "Alarm": 1})["Label"].values, expected["Label"])
    assert ss.infer(model).log_likelihood(pd.DataFrame({"Count": [4], "Alarm": [1]})).item() == pytest.approx(
        log_evidence
    )


@pytest.mark.parametrize(
    ("method_name", "result", "message"),
    [
        ("compute_log_density", lambda values, parents: values[:, None], r"shape \(\d+, 1\)"),
        ("compute_log_density", lambda values, parents: values * np.nan, "returned nan"),
        ("compute_log_density", lambda values, parents: values.sort(), "read-only"),
        ("draw_values", lambda parents, rng: 1.0, r"shape \(\)"),
        ("draw_values", lambda parents, rng: np.full(len(parents), np.inf), "returned inf"),
    ],
)
def test_invalid_plugin_results_name_the_plugin(method_name, result, message):
    broken_class = type("Broken", (Exponential,), {method_name: staticmethod(result)})
    inference = ss.infer(ss.BayesianNetwork([CLASS_PRIOR, broken_class("Wait", ("Class",), (1, 2))]))
    with pytest.raises(ss.ModelError, match=f"{method_name} of the Broken of 'Wait'.*{message}"):
        inference.sample(4, {"Wait": 1.0} if method_name == "compute_log_density" else None)


def test_interventions_replace_density_conditionals():
    with pytest.raises(ss.EvidenceError, match="is a count"):
        CLINIC.do({"Visits": 2.5})
    assert ss.infer(CLINIC.do({"Visits": 2, "Age": 0.0})).sample(5, seed=0)["Visits"].tolist() == [2] * 5
    model = WAITING.do({"Wait": replace(WAITING.conditionals["Wait"], parents=(), means=(3.0,))})
    assert ss.infer(model).log_evidence({"Wait": 1.0}) == pytest.approx(stats.expon.logpdf(1, scale=3))
    evidence = {"Visits": 2, "Test": "positive", "Sex": "f"}
    expected = ss.infer(CLINIC).marginals({"Age": 1.0, **evidence})["Outcome"].values
    inference = ss.infer(CLINIC.do({"Age": 1.0}))
    assert_allclose(inference.marginals(evidence)["Outcome"].values, expected)
    assert_allclose(inference.predict_proba(pd.DataFrame([evidence]), "Outcome").iloc[0], expected)
