"""The default prior of Gaussian fits: small cells, ties, resolution, and the structure scores that agree with it."""

import math

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import sepset as ss
from benchmarks import workloads
from sepset.classify import NaiveBayes, TreeAugmented
from tests.learning.test_structure import build_scorer
from tests.support.models import sample_frame

EDGES = [("group", "age")]
UNIFORM_SD = 1 / math.sqrt(12)


def make_ages(rare_ages=(50, 50), seed=0):
    common_ages = np.random.default_rng(seed).normal(50, 10, 100).round()
    return pd.DataFrame({"group": ["common"] * 100 + ["rare"] * len(rare_ages), "age": [*common_ages, *rare_ages]})


def make_ill_conditioned_frame(seed, row_count):
    """Return rows with rare groups and nearly collinear parents, and by the seed, rounding, censoring or a scale."""
    rng = np.random.default_rng(seed)
    group = pd.Categorical(rng.choice(list("abcd"), row_count, p=[0.6, 0.3, 0.07, 0.03]), list("abcd"))
    x = rng.normal(size=row_count)
    continuous_frame = pd.DataFrame({"x": x, "z": x + rng.normal(0, 1e-3, row_count)})
    continuous_frame["y"] = 2 * x + 3 * (group == "b") + rng.normal(size=row_count)
    frame_variants = [
        continuous_frame,
        continuous_frame.round(),
        continuous_frame.assign(y=continuous_frame.y.clip(2)),
        continuous_frame * 1e-20,
    ]
    return frame_variants[seed % 4].assign(group=group)


def get_sds(model, name):
    return np.ravel(model.conditionals[name].sd)


def flatten_tables(model):
    return np.concatenate(model.tables, None)


def compute_held_out_score(graph, training_frame, held_out_frame, **options):
    return float(ss.infer(ss.fit(graph, training_frame, **options)).log_likelihood(held_out_frame).mean())


def assert_rare_group_stays_plausible(model):
    for age in (50, 51):
        assert 0.002 < ss.infer(model).marginals({"age": age})["group"]["rare"] < 0.2


@pytest.mark.parametrize("rare_ages", [(50,), (50, 50), (50, 50.001), (50, 50, 50), (50, 50.01, 50.02), (50, 50, 51)])
def test_fit_shrinks_small_cell(rare_ages):
    frame = make_ages(rare_ages)
    model = ss.fit(EDGES, frame, continuous=["age"])
    assert_rare_group_stays_plausible(model)
    assert get_sds(model, "age")[0] == pytest.approx(frame.age[:100].std(ddof=0))
    assert not ss.learn_structure(frame, continuous=["age"]).edges


def test_fit_shrinks_small_cell_with_missing_values():
    frame = make_ages()
    frame.loc[:9, "group"] = None
    frame.loc[10:19, "age"] = np.nan
    frame = pd.concat([frame, pd.DataFrame({"group": ["rare"] * 3, "age": np.nan})], ignore_index=True)
    model = ss.fit(EDGES, frame, continuous=["age"])
    assert model.fit_info.method == "EM"
    assert_rare_group_stays_plausible(model)


@pytest.mark.parametrize("classifier_type", [NaiveBayes, TreeAugmented])
def test_classifier_shrinks_small_class(classifier_type):
    frame = make_ages()
    assert_rare_group_stays_plausible(classifier_type().fit(frame[["age"]], frame.group).model_)


def test_fit_shrinks_small_cell_in_plate():
    frame = make_ages()
    conditionals = [ss.CPT("group", ["common", "rare"], [0.5, 0.5]), ss.Gaussian("age", ["group"])]
    model = ss.fit(ss.BayesianNetwork([ss.Plate("i", len(frame), conditionals)]), frame.to_dict("list"))
    np.testing.assert_allclose(flatten_tables(model), flatten_tables(ss.fit(EDGES, frame, continuous=["age"])))


def test_fit_prior_sets_strength():
    frame = make_ages((49, 51))
    priors = [0, 0.1, 1, {"age": 10}]
    sds = [get_sds(ss.fit(EDGES, frame, prior, continuous=["age"]), "age")[1] for prior in priors]
    assert sds[0] == pytest.approx(1)
    assert np.all(np.diff([*sds, frame.age.std()]) > 0)
    assert get_sds(ss.fit(EDGES, make_ages(), 0, continuous=["age"]), "age")[1] < 1e-8


@pytest.mark.parametrize("untied_values", [[], [0.01], [0.1, 0.01]])
def test_fit_shrinks_large_tied_cell(untied_values):
    rng = np.random.default_rng(0)
    column_values = [*rng.normal(0, 10, 200), *[math.pi] * 200, *np.add(math.pi, untied_values)]
    frame = pd.DataFrame({"group": np.minimum(np.arange(len(column_values)) // 200, 1), "amount": column_values})
    # One pseudo-case among 200 differs by the sd of the untied values.
    expected = 10 / math.sqrt(200)
    assert get_sds(ss.fit([("group", "amount")], frame), "amount")[1] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(("step", "offset"), [(1, 0), (5, 0), (0.01, 1e5), (0.25, 0), (1 / 3, math.pi), (1e-30, 0)])
def test_fit_keeps_sd_above_resolution(step, offset):
    x = np.random.default_rng(0).integers(200, size=300)
    frame = pd.DataFrame({"x": x, "y": offset + step * x})
    model = ss.fit([("x", "y")], frame, continuous=["x", "y"])
    assert get_sds(model, "y") / step == pytest.approx(UNIFORM_SD, rel=1e-4)
    assert model.conditionals["y"].weights[0] / step == pytest.approx(1)


@pytest.mark.parametrize(("dtype", "max_price"), [(np.float32, 100), (np.float64, 1e8)])
def test_fit_finds_decimal_resolution(dtype, max_price):
    prices = np.random.default_rng(0).uniform(0, max_price, 300).round(2).astype(dtype)
    model = ss.fit([("price", "copy")], pd.DataFrame({"price": prices, "copy": prices}), min_sd=0)
    assert get_sds(model, "copy") == pytest.approx(0.01 * UNIFORM_SD, rel=1e-3)


@pytest.mark.parametrize(("value", "step"), [(0, 1), (50, 1), (0.5, 0.1), (math.pi, math.pi / 1000)])
def test_fit_makes_constant_column_independent_of_parent(value, step):
    frame = make_ages().assign(age=value)
    model = ss.fit(EDGES, frame, states={"group": ["common", "rare", "absent"]}, continuous=["age"])
    assert get_sds(model, "age") == pytest.approx([step * UNIFORM_SD] * 3)
    assert not ss.learn_structure(frame, continuous=["age"]).edges


def test_fit_keeps_precise_cell_beside_noisy_one():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"group": [0, 1] * 60, "x": rng.normal(size=120)})
    frame["y"] = 3 * frame.x + rng.normal(size=120) * np.where(frame.group, 10, 1e-7)
    default_model, unregularized_model = (ss.fit([("group", "y"), ("x", "y")], frame, prior) for prior in (1, 0))
    np.testing.assert_allclose(flatten_tables(default_model), flatten_tables(unregularized_model), rtol=1e-9)
    assert get_sds(default_model, "y")[0] == pytest.approx(1e-7, rel=0.3)


def test_fit_large_cell_below_min_sd_is_not_tied():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"group": [0, 1] * 200, "y": rng.normal(0, [1e-4, 100] * 200)})
    model = ss.fit([("group", "y")], frame, min_sd=1e-3)
    assert get_sds(model, "y")[0] == pytest.approx(1e-3 * frame.y.std(ddof=0))


def test_classifier_separates_small_classes_of_different_scales():
    rng = np.random.default_rng(0)
    species = np.arange(345) % 3
    kilograms = np.array([0.02, 0.3, 4000])[species, None] * rng.normal(1, 0.15, (345, 1))
    assert NaiveBayes().fit(kilograms[:45], species[:45]).score(kilograms[45:], species[45:]) > 0.99


@pytest.mark.parametrize("seed", range(4))
def test_fit_hidden_component_does_not_collapse_on_ties(seed):
    rng = np.random.default_rng(seed)
    values = np.append(rng.normal(0, 3, 150), [1.2345678] * 50)
    frame = pd.DataFrame({"x": values.round() if seed % 2 else values})
    model = ss.fit([("k", "x")], frame, states={"k": range(3)}, continuous=["x"], restarts=2)
    assert get_sds(model, "x").min() > 0.2
    assert np.all(np.diff(model.fit_info.objectives) >= 0)
    assert model.fit_info.log_likelihood == pytest.approx(ss.infer(model).log_likelihood(frame).sum())


@pytest.mark.parametrize("seed", range(24))
def test_fit_small_cells_predict_held_out_rows(seed):
    frame = make_ill_conditioned_frame(seed, 540)
    training_frame = frame[:40].mask(np.random.default_rng(seed).random((40, 4)) < 0.15 * (seed % 3 == 0))
    options = {"continuous": list("xyz")}
    baseline_score = compute_held_out_score(
        nx.empty_graph(frame.columns, nx.DiGraph), training_frame, frame[40:], **options
    )
    edges = [("group", "y"), ("x", "y"), ("z", "y"), ("x", "z")]
    assert compute_held_out_score(edges, training_frame, frame[40:], **options) > baseline_score


def test_fit_does_not_infer_exact_relation_from_duplicated_rows():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(3, 3)), columns=list("xzy"))
    assert get_sds(ss.fit([("x", "y"), ("z", "y")], pd.concat([frame] * 3)), "y") > 0.05 * frame.y.std()


@pytest.mark.parametrize("seed", range(8))
def test_fit_is_invariant_to_updates_weights_and_units(seed, tmp_path):
    frame = make_ill_conditioned_frame(seed, 60)
    edges = [("group", "y"), ("x", "y")]
    options = {"continuous": ["x", "y"]}
    expected = ss.fit(edges, pd.concat([frame, frame[:20]]), **options)
    ss.write(ss.fit(edges, frame, **options), tmp_path / "model.sepset")
    updated_model = ss.fit(ss.read(tmp_path / "model.sepset"), frame[:20], update=True)
    weighted_model = ss.fit(edges, frame, weights=[2] * 20 + [1] * 40, **options)
    for model in (updated_model, weighted_model):
        np.testing.assert_allclose(get_sds(model, "y"), get_sds(expected, "y"), rtol=1e-6)
    rescaled_model = ss.fit(edges, pd.concat([frame, frame[:20]]).assign(y=lambda rows: rows.y / 7), **options)
    np.testing.assert_allclose(7 * get_sds(rescaled_model, "y"), get_sds(expected, "y"), rtol=1e-6)


def test_fit_em_maximizes_objective_with_prior():
    frame = make_ill_conditioned_frame(0, 60)
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.1)
    edges = [("group", "y"), ("x", "y")]
    graph_fit = ss.fit(edges, frame, tolerance=1e-14)
    conditionals = [
        ss.CPT("group", list("abcd"), [0.25] * 4),
        ss.Gaussian("y", ["group", "x"], weights=[3.0], sd=5),
        ss.Gaussian("x"),
    ]
    model_fit = ss.fit(ss.BayesianNetwork(conditionals), frame, tolerance=1e-14)
    assert model_fit.fit_info.objectives[-1] == pytest.approx(graph_fit.fit_info.objectives[-1], abs=1e-6)


@pytest.mark.parametrize("rare_ages", [(50, 50), (50,) * 9 + (58,), (20, 21, 23), (50,) * 200])
def test_scores_agree_with_default_fit(rare_ages):
    frame = make_ages(rare_ages)
    frame["age"] += 0.5
    gain = build_scorer(frame, penalty=0)(1, ())[1][0]
    graphs = [EDGES, nx.empty_graph(frame.columns, nx.DiGraph)]
    edge_log_likelihood, empty_log_likelihood = (ss.fit(graph, frame).fit_info.log_likelihood for graph in graphs)
    assert gain == pytest.approx(edge_log_likelihood - empty_log_likelihood)


def test_fit_maximum_likelihood_escapes_plateau():
    model = workloads.generate_network(5, 3)
    frame = sample_frame(model, 10, 0.2, 463)
    reference_info = ss.fit(model, frame, prior=0, tolerance=1e-16, iterations=1000).fit_info
    info = ss.fit(model, frame, prior=0).fit_info
    assert info.log_likelihood > reference_info.log_likelihood - 1e-4
    assert np.all(np.diff(info.objectives) >= 0)


SEOUL_DISCRETE_COLUMNS = ["Season", "Holiday", "FunctioningDay"]


@pytest.mark.parametrize(
    ("path", "discrete_columns"),
    [
        ("causal/abalone.tsv.gz", ["Sex"]),
        ("causal/auto-mpg.tsv", ["cylinders", "modelyear", "origin"]),
        ("causal/pima-diabetes.tsv", ["Pregnancies", "Outcome"]),
        ("series/hungary-chickenpox.tsv", []),
        ("series/seoul-bike.tsv.gz", SEOUL_DISCRETE_COLUMNS),
        ("series/seoul-bike.tsv.gz", ["Hour", *SEOUL_DISCRETE_COLUMNS]),
    ],
)
def test_learned_network_outscores_empty_graph_on_held_out_rows(data, path, discrete_columns):
    frame = pd.read_csv(data / path, sep="\t")
    options = {
        "states": {name: sorted(frame[name].unique()) for name in discrete_columns},
        "continuous": frame.columns.difference(discrete_columns).tolist(),
    }
    empty_graph = nx.empty_graph(frame.columns, nx.DiGraph)
    gains = []
    for training_rows, held_out_rows in KFold(5, shuffle=True, random_state=1).split(frame):
        training_frame = frame.iloc[training_rows]
        held_out_frame = frame.iloc[held_out_rows]
        graph = ss.learn_structure(training_frame, **options)
        baseline_score = compute_held_out_score(empty_graph, training_frame, held_out_frame, **options)
        gains.append(compute_held_out_score(graph, training_frame, held_out_frame, **options) - baseline_score)
    assert 0 < np.mean(gains) < math.inf
