"""Fitting a plugin's conditionals, against scikit-learn, closed forms and direct maximization of the likelihood."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import sepset as ss
from tests.support.densities import Exponential, NoisyCopy, Poisson, Softmax, build_clinic_network, build_poisson_hmm

pytestmark = pytest.mark.once

CLINIC = build_clinic_network()
CLASSES = {"Visits": Poisson, "Outcome": Softmax}
UNIFORM_CLASS = ss.CPT("Class", [0, 1], [0.5, 0.5])


@pytest.fixture(scope="module")
def clinic_frame():
    return ss.infer(CLINIC).sample(600, seed=0)


def remove_values(frame, names, fraction):
    masks = np.random.default_rng(0).random((len(names), len(frame))) < fraction
    return frame.assign(**{name: frame[name].mask(mask) for name, mask in zip(names, masks, strict=True)})


def assert_reports_its_likelihood(model, frame, weights=None):
    log_likelihoods = ss.infer(model).log_likelihood(frame).to_numpy()
    expected = log_likelihoods.sum() if weights is None else log_likelihoods @ weights
    assert model.fit_info.log_likelihood == pytest.approx(expected, rel=1e-9)


def test_fit_graph_with_classes_matches_scikit_learn(clinic_frame):
    frame = clinic_frame
    weights = np.random.default_rng(0).uniform(0.2, 3, len(frame))
    model = ss.fit(CLINIC.graph, frame, weights=weights, conditionals=CLASSES)
    assert (model.fit_info.method, model.fit_info.exact) == ("counting", True)
    assert_reports_its_likelihood(model, frame, weights)
    assert model.parameter_count().free == 1 + 4 + 4 + 7 + 8 + 3 + 6

    cells = pd.get_dummies(frame["Sex"].astype(str) + frame["Group"].astype(str))
    design = np.column_stack([cells, frame["Age"]]).astype(float)
    regression = PoissonRegressor(alpha=0, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    regression.fit(design, frame["Visits"], weights)
    inputs = frame[["Sex", "Group", "Age"]]
    assert_allclose(ss.infer(model).predict(inputs, "Visits"), regression.predict(design), rtol=1e-6)

    design = np.column_stack([frame["Sex"] == "m", frame["Age"], frame["Visits"]])
    classifier = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
    classifier.fit(design, frame["Outcome"].cat.codes, weights)
    probabilities = ss.infer(model).predict_proba(frame[["Sex", "Age", "Visits"]], "Outcome")
    assert_allclose(probabilities[list(CLINIC.states["Outcome"])], classifier.predict_proba(design), atol=1e-6)


def test_missing_leaf_is_skipped_and_other_families_keep_exact_em(clinic_frame):
    edges = [("Sex", "Age"), ("Age", "Cost"), ("Sex", "Visits")]
    frame = remove_values(clinic_frame, ["Age", "Visits"], 0.3)
    model = ss.fit(edges, frame, conditionals={"Visits": Poisson})
    expected = ss.fit(edges[:2], frame)
    assert (model.fit_info.method, model.fit_info.exact) == ("EM", True)
    assert_allclose(model.conditionals["Cost"].tabulate([()]), expected.conditionals["Cost"].tabulate([()]), rtol=1e-3)
    assert_allclose(np.exp(model.conditionals["Visits"].intercept), frame.groupby("Sex")["Visits"].mean())
    assert_reports_its_likelihood(model, frame)


def test_missing_discrete_parents_get_an_exact_e_step(clinic_frame):
    frame = remove_values(clinic_frame[:300], ["Sex", "Group", "Outcome", "Test", "Cost"], 0.25)
    weights = np.tile([1.0, 2.0, 0.5], 100)
    model = ss.fit(CLINIC, frame, prior=0, weights=weights, tolerance=1e-7)
    assert (model.fit_info.method, model.fit_info.exact) == ("EM", True)
    assert np.all(np.diff(model.fit_info.log_likelihoods) > -1e-9)
    assert_reports_its_likelihood(model, frame, weights)
    visits = model.conditionals["Visits"]
    for shift in (-0.02, 0.02):
        neighbor = model.do({"Visits": Poisson("Visits", visits.parents, visits.intercept + shift, visits.weights)})
        assert ss.infer(neighbor).log_likelihood(frame) @ weights < model.fit_info.log_likelihood


@pytest.mark.parametrize("has_model", [True, False])
def test_poisson_mixture_from_symmetric_start_reaches_the_maximum(has_model):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.where(rng.random(2000) < 0.3, 2, 9))
    frame = pd.DataFrame({"Count": counts})
    if has_model:
        model = ss.fit(ss.BayesianNetwork([UNIFORM_CLASS, Poisson("Count", ["Class"])]), frame, prior=0)
    else:
        model = ss.fit([("Class", "Count")], frame, 0, states={"Class": [0, 1]}, conditionals={"Count": Poisson})

    def compute_loss(point):
        return -np.log(stats.poisson.pmf(counts[:, None], np.exp(point[1:])) @ special.softmax([0, point[0]])).sum()

    optimum = optimize.minimize(compute_loss, [1.0, 0.7, 2.2])
    assert model.fit_info.log_likelihood == pytest.approx(-optimum.fun, abs=1e-4)
    assert_allclose(np.sort(model.conditionals["Count"].intercept), optimum.x[1:], atol=1e-3)
    assert (model.fit_info.hidden, len(model.fit_info.starts)) == (("Class",), 9)


def test_poisson_hmm_recovers_its_parameters():
    truth = build_poisson_hmm(400, rates=(1000, 1500), stay=0.85)
    frame = ss.infer(truth).sample(2, seed=0, variables=["Count"]).astype(float)
    frame.iloc[0, 10:20] = np.nan
    model = ss.fit(build_poisson_hmm(400, rates=(1, 1), stay=0.5), frame, weights=[1, 2.5], restarts=1)
    transition, emission = model.declarations[0].conditionals
    assert_allclose(np.sort(np.exp(emission.intercept)), [1000, 1500], rtol=0.01)
    assert_allclose(np.diagonal(transition.tabulate([(0, 1)])), 0.85, atol=0.06)
    assert_reports_its_likelihood(model, frame, [1, 2.5])


def test_tabulated_conditional_keeps_its_class_beside_a_noisy_or():
    truth = ss.BayesianNetwork(
        [
            ss.CPT("A", [0, 1], [0.6, 0.4]),
            NoisyCopy("B", ("A",), 0.1),
            ss.NoisyOr("C", [0, 1], ["A", "B"], [0.7, 0.5], leak=0.1),
        ]
    )
    frame = ss.infer(truth).sample(2000, seed=0)
    model = ss.fit(truth, frame)
    assert model.conditionals["B"] == NoisyCopy("B", ("A",), pytest.approx((frame["A"] != frame["B"]).mean()))
    frame = remove_values(frame, ["A", "B"], 0.3)
    model = ss.fit(truth.do({"B": NoisyCopy("B", ("A",), 0.4)}), frame, prior=0, tolerance=1e-7)
    assert model.conditionals["B"].flip_probability == pytest.approx(0.1, abs=0.025)
    assert type(model.conditionals["C"]) is ss.NoisyOr
    assert model.fit_info.log_likelihood > ss.infer(truth).log_likelihood(frame).sum()
    assert_reports_its_likelihood(model, frame)


def test_monte_carlo_em_matches_quadrature():
    rng = np.random.default_rng(0)
    ages = rng.normal(50, 10, 300)
    counts = rng.poisson(np.exp(0.06 * ages - 2))
    is_missing = (counts > 2) & (rng.random(300) < 0.7)  # dropping these rows would bias every parameter
    frame = pd.DataFrame({"Age": np.where(is_missing, np.nan, ages), "Visits": counts})
    fit_frame = partial(ss.fit, [("Age", "Visits")], frame, 0, conditionals={"Visits": Poisson})
    model = fit_frame()
    nodes, node_weights = special.roots_hermitenorm(40)

    def compute_log_likelihood(mean, sd, intercept, weight):
        observed = stats.norm.logpdf(ages, mean, sd) + stats.poisson.logpmf(counts, np.exp(intercept + weight * ages))
        rates = np.exp(intercept + weight * (mean + sd * nodes))
        missing = np.log(stats.poisson.pmf(counts[:, None], rates) @ node_weights / node_weights.sum())
        return np.where(is_missing, missing, observed).sum()

    scales = np.array([1, 1, 0.1, 0.002])
    optimum = optimize.minimize(lambda point: -compute_log_likelihood(*point * scales), [50, 10, -20, 30])
    age, visits = model.declarations
    log_likelihood = compute_log_likelihood(float(age.intercept), float(age.sd), *visits.intercept, *visits.weights)
    assert (model.fit_info.method, model.fit_info.exact) == ("Monte Carlo EM", False)
    assert log_likelihood == pytest.approx(-optimum.fun, abs=0.2)
    assert model.fit_info.log_likelihood == pytest.approx(log_likelihood, abs=1.0)
    assert fit_frame(threads=1).to_data() == model.to_data()


def test_monte_carlo_em_breaks_the_symmetry_of_a_hidden_number():
    rng = np.random.default_rng(0)
    levels = rng.normal(size=80)
    frame = pd.DataFrame({"Up": rng.poisson(np.exp(1 + 0.7 * levels)), "Down": rng.poisson(np.exp(1 - 0.7 * levels))})
    start = ss.BayesianNetwork([ss.Gaussian("Level"), Poisson("Up", ["Level"]), Poisson("Down", ["Level"])])
    _, up, down = ss.fit(start, frame, fixed=["Level"], restarts=1).declarations
    assert up.weights.item() * down.weights.item() == pytest.approx(-0.49, abs=0.2)


def test_monte_carlo_em_completes_overdispersed_counts():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 100, 60)
    frame = pd.DataFrame({"Count": counts, "Reading": rng.normal(counts)}).astype(float)
    frame.loc[::3, "Count"] = np.nan
    start = ss.BayesianNetwork([Poisson("Count"), ss.Gaussian("Reading", ["Count"], weights=[1], sd=1)])
    model = ss.fit(start, frame, fixed=["Reading"])
    rate = np.exp(model.conditionals["Count"].intercept.item())
    assert rate == pytest.approx(counts.mean(), abs=0.3)
    grid = np.arange(120)[:, None]
    joint = stats.poisson.pmf(grid, rate) * stats.norm.pdf(frame["Reading"], grid)
    is_consistent = frame["Count"].isna().to_numpy() | (grid == counts)
    assert model.fit_info.log_likelihood == pytest.approx(np.log(joint.sum(axis=0, where=is_consistent)).sum(), abs=0.5)


def test_monte_carlo_em_rejects_degenerate_weights(monkeypatch):
    monkeypatch.setattr("sepset_plugins.em.conditionals.monte_carlo._MAX_PASS_COUNT", 3)  # shortens the test
    chain = [ss.Gaussian("Level", ["Level[t-1]"], weights=[0.9]), Poisson("Count", ["Level"], 3, [1])]
    model = ss.BayesianNetwork([ss.Plate("t", 18, chain, [ss.Gaussian("Level")])])
    with pytest.raises(ss.TooCostly, match="Monte Carlo E-step cannot complete row 0"):
        ss.fit(model, {"Count": [3, 90, 8, 200, 1, 50] * 3}, restarts=0, fixed=["Level", "Count"], iterations=2)


def test_fixed_density_is_kept_and_informs_its_parent():
    wait = Exponential("Wait", ("Class",), (1.0, 20.0))
    truth = ss.BayesianNetwork([ss.CPT("Class", [0, 1], [0.8, 0.2]), wait])
    frame = ss.infer(truth).sample(1000, seed=0, variables=["Wait"])
    model = ss.fit(ss.BayesianNetwork([UNIFORM_CLASS, wait]), frame, fixed=["Wait"], restarts=0)
    assert model.conditionals["Wait"] is wait
    assert model.conditionals["Class"].tabulate([])[0, 1] == pytest.approx(0.2, abs=0.04)
    assert_reports_its_likelihood(model, frame)
    with pytest.raises(ss.ImpossibleEvidence, match="Row 1 "):
        ss.fit(model, pd.DataFrame({"Wait": [2.0, -1.0, 3.0]}), fixed=["Wait"])


class TableSubclass(ss.CPT):
    pass


class ForgetfulCopy(NoisyCopy):
    def fit_parameters(self, values, parents, weights):
        return replace(self, parents=())


@pytest.mark.parametrize(
    ("child", "options", "error_type", "message"),
    [
        (Exponential("Y", ("Class",), (1, 1)), {}, ss.Unsupported, "'Y' is a Exponential.*fixed=.*fit_parameters"),
        (TableSubclass("Y", [0, 1], np.eye(2), ["Class"]), {}, ss.Unsupported, "'Y' is a TableSubclass"),
        (ForgetfulCopy("Y", ("Class",)), {}, ss.ModelError, "fit_parameters of the ForgetfulCopy of 'Y' must return"),
        (Poisson("Y", ["Class"]), {"prior": {"Y": 2}}, ss.InvalidArgument, "prior= applies only to built-in"),
        (Poisson("Y", ["Class"]), {"backend": "elimination"}, ss.InvalidArgument, "Omit backend="),
        (Poisson("Y", ["Class"]), {"conditionals": {"Y": Poisson}}, ss.InvalidArgument, "model.graph"),
        (NoisyCopy("Y", ("Class",)), {"given": ["Class"]}, ss.Unsupported, "CPT"),
    ],
)
def test_fit_rejects_what_it_cannot_honor(child, options, error_type, message):
    frame = pd.DataFrame({"Class": [0, 1, None], "Y": [0, 1, 1]})
    with pytest.raises(error_type, match=message):
        ss.fit(ss.BayesianNetwork([UNIFORM_CLASS, child]), frame, **options)


@pytest.mark.parametrize(
    ("conditionals", "error_type", "message"),
    [
        ({"Y": Poisson("Y")}, ss.InvalidArgument, "dict from variables to classes"),
        ({"Z": Poisson}, ss.EvidenceError, "'Z'"),
        ({"Y": ss.CPT}, ss.InvalidArgument, "functools.partial"),
        ({"X": Softmax}, ss.InvalidArgument, "takes states"),
        ({"X": Poisson}, ss.EvidenceError, r"'X' is a count.*0\.5"),
    ],
)
def test_fit_rejects_invalid_classes(conditionals, error_type, message):
    with pytest.raises(error_type, match=message):
        ss.fit([("Y", "X")], pd.DataFrame({"X": [0.5, 1.7, 2.1], "Y": [0, 1, 1]}), conditionals=conditionals)


def test_update_is_an_error():
    frame = pd.DataFrame({"Class": [0, 1, 1], "Y": [0, 4, 1]})
    model = ss.fit([("Class", "Y")], frame, conditionals={"Y": Poisson})
    with pytest.raises(ss.InvalidArgument, match=r"update=True.*Fit all rows together"):
        ss.fit(model, frame, update=True)
