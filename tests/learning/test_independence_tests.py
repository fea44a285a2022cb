"""Independence tests on data, against SciPy and their null distributions."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import sepset as ss
from sepset.data.domain import Domain
from sepset.data.training_data import TrainingData
from sepset.plugin import Options, StructureData
from sepset.registry import get_registry
from sepset_plugins.independence_tests.contingency import _compute_permutation_variances, _Tables

pytestmark = pytest.mark.once


def generate_columns(types, row_count, seed, effect=0.0):
    """Return x, y and two common causes, z and s. Each letter of `types` makes one discrete (d) or continuous (c)."""
    rng = np.random.default_rng(seed)

    def draw_column(column_type, mean):
        if column_type == "c":
            return mean + rng.normal(size=row_count)
        return (np.outer(mean, [0, 1, -1]) + rng.gumbel(size=(row_count, 3))).argmax(axis=1)

    z_values, s_values = (draw_column(column_type, np.zeros(row_count)) for column_type in types[2:])
    x_values = draw_column(types[0], (z_values - s_values) / 2)
    return [x_values, draw_column(types[1], (z_values - s_values) / 2 + effect * x_values), z_values, s_values]


def generate_frame(*arguments):
    return pd.DataFrame(dict(zip("xyzs", generate_columns(*arguments), strict=True)))


def encode_columns(columns):
    """Return the columns as `StructureData`, without the cost of a frame."""
    is_continuous = np.array([column.dtype.kind == "f" for column in columns])
    domain = Domain({index: () if is_continuous[index] else (0, 1, 2) for index in range(len(columns))})
    values = np.array(columns, float)
    codes = np.where(is_continuous[:, None], 0, values).astype(np.int8)
    value_indices = np.where(is_continuous, is_continuous.cumsum() - 1, -1)
    weights = np.ones(values.shape[1])
    rows = TrainingData(codes, values[is_continuous], value_indices, weights, weights, np.arange(weights.size))
    return StructureData(domain, rows, Options({}))


def compute_p_value(test, columns):
    given = list(range(2, len(columns)))
    return get_registry().independence_tests[test].run_test(encode_columns(columns), 0, 1, given).p_value


@pytest.mark.parametrize(("test", "options", "power"), [("g-test", {}, 0), ("chi-square", {"correction": False}, 1)])
def test_contingency_tests_agree_with_scipy_on_sparse_strata(test, options, power):
    frame = generate_frame("dddd", 60, 0, 0.5)
    tables = [pd.crosstab(stratum["x"], stratum["y"]) for _, stratum in frame.groupby(["z", "s"])]
    references = [stats.chi2_contingency(table, correction=False, lambda_=power) for table in tables]
    result = ss.check_independence(frame, "x", "y", ["z", "s"], test=test, **options)
    assert result.statistic == pytest.approx(sum(reference.statistic for reference in references))
    assert result.degrees_of_freedom == sum(reference.dof for reference in references) < 36
    assert result.p_value == pytest.approx(stats.chi2.sf(result.statistic, result.degrees_of_freedom))


def test_permutation_variance_agrees_with_enumeration():
    x_values = np.array([0, 0, 0, 1, 1, 2, 2])
    y_values = np.array([0, 0, 0, 0, 0, 1, 2])
    expected_counts = np.outer(np.bincount(x_values), np.bincount(y_values)).ravel() / 7
    tables = [np.bincount(3 * x_values + order, minlength=9) for order in set(permutations(y_values))]
    statistics = (np.square(tables - expected_counts) / expected_counts).sum(axis=1)
    variances = _compute_permutation_variances(_Tables(encode_columns([x_values, y_values]), 0, 1, []))
    assert variances == pytest.approx([statistics.var()])


def test_fisher_z_agrees_with_correlation_of_residuals():
    frame = generate_frame("cccc", 50, 0, 0.3)
    design = frame[["z", "s"]].assign(constant=1).to_numpy()
    residuals = [frame[name] - design @ np.linalg.lstsq(design, frame[name])[0] for name in "xy"]
    expected = np.arctanh(stats.pearsonr(*residuals).statistic) * np.sqrt(45)
    frame = frame.assign(x=frame["x"] * 1e-8, y=frame["y"] + 1e6, total=frame["z"] + frame["s"])
    result = ss.check_independence(frame, "x", "y", ["z", "s", "total"])
    assert (result.test, result.statistic) == ("fisher-z", pytest.approx(expected))
    assert result.p_value == pytest.approx(2 * stats.norm.sf(abs(expected)))
    assert ss.check_independence(frame, "total", "y", ["z", "s"]).degrees_of_freedom == 0


def test_likelihood_ratio_agrees_with_anova():
    frame = generate_frame("dcdd", 90, 0, 0.3)
    result = ss.check_independence(frame, "x", "y")
    assert (result.test, result.degrees_of_freedom) == ("likelihood-ratio", 2)
    expected = stats.f_oneway(*(group["y"] for _, group in frame.groupby("x"))).pvalue
    assert result.p_value == pytest.approx(expected)


def test_likelihood_ratio_agrees_with_direct_maximization():
    frame = generate_frame("ddcc", 300, 0, 0.5)
    frame["y"] %= 2
    x_values, y_values, z_values = (frame[name].to_numpy() for name in "xyz")

    def compute_loss(parameters, has_interaction):
        intercepts, slopes = parameters[:10].reshape(2, 5, 1)
        single_logits = intercepts + slopes * z_values
        logits = single_logits[:3, None] + single_logits[3:] + has_interaction * parameters[10:].reshape(3, 2, 1)
        return -special.log_softmax(logits, axis=(0, 1))[x_values, y_values, np.arange(300)].sum()

    null_loss, full_loss = (optimize.minimize(compute_loss, np.zeros(16), (flag,)).fun for flag in (0, 1))
    result = ss.check_independence(frame, "x", "y", "z")
    assert result.degrees_of_freedom == 2
    assert result.statistic == pytest.approx(2 * (null_loss - full_loss) * (300 - 8) / 300, rel=1e-5)


@pytest.mark.parametrize(
    ("test", "types"),
    [
        ("chi-square", "dddd"),
        ("g-test", "dddd"),
        ("fisher-z", "cccc"),
        *(("likelihood-ratio", types) for types in ("cccd", "dccd", "ddcc")),
    ],
)
def test_p_values_are_uniform_under_null_and_small_otherwise(test, types):
    row_count = 2000 if test == "g-test" else 400
    p_values = [compute_p_value(test, generate_columns(types, row_count, seed)) for seed in range(100)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert compute_p_value(test, generate_columns(types, row_count, 0, 1.0)) < 1e-4


@pytest.mark.parametrize(("probabilities", "given_count"), [([0.6, 0.3, 0.1], 5), ([0.96, 0.03, 0.01], 2)])
def test_chi_square_keeps_its_level_on_sparse_tables(probabilities, given_count):
    rng = np.random.default_rng(0)
    samples = (
        [*rng.choice(3, (2, 1000), p=probabilities), *rng.integers(3, size=(given_count, 1000))] for _ in range(200)
    )
    assert np.mean([compute_p_value("chi-square", columns) < 0.05 for columns in samples]) < 0.09


@pytest.mark.parametrize("types", ["dddd", "cccc", "cccd", "cdcd", "ddcc"])
def test_check_independence_repeats_weighted_rows_and_omits_incomplete_ones(types):
    frame = generate_frame(types, 150, 0, 0.3)
    weights = np.arange(150) % 3
    incomplete_frame = frame.assign(z=frame["z"].mask(frame.index < 20), unused=np.nan)
    result = ss.check_independence(incomplete_frame, "y", "x", ["s", "z"], weights=weights)
    expected = ss.check_independence(frame.loc[frame.index[20:].repeat(weights[20:])], "x", "y", ["z", "s"])
    assert 0 < result.p_value < 1
    assert result.to_pandas().tolist() == pytest.approx(expected.to_pandas().tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"given": "x"}, "different columns"),
        ({"given": "q"}, "'q' is not a variable of the frame"),
        ({"test": "gtest"}, "Did you mean 'g-test'"),
        ({"test": "g-test", "given": "z"}, "'z' is continuous"),
        ({"test": "fisher-z", "given": "text"}, "'text' has the label 'a'"),
        ({"test": "chi-square", "corection": False}, "Did you mean 'correction'"),
        ({"test": "chi-square", "correction": "no"}, "True or False"),
        ({"weights": np.full(20, 0.05)}, "too few for a test"),
        ({"given": "empty", "continuous": ["empty", "z"]}, "No row has values"),
    ],
)
def test_check_independence_rejects_invalid_arguments(arguments, message):
    frame = generate_frame("ddcd", 20, 0).assign(text="a", empty=np.nan)
    with pytest.raises(ss.SepsetError, match=message):
        ss.check_independence(frame, "x", "y", **arguments)


def test_result_explains_constant_column_and_has_no_truth_value():
    result = ss.check_independence(generate_frame("dddd", 20, 0).assign(x=1), "x", "y")
    assert result.p_value == 1
    assert "cannot show a dependence" in repr(result)
    assert "(x ⟂ y)" in result._repr_html_()
    with pytest.raises(TypeError, match="p_value"):
        bool(result)
