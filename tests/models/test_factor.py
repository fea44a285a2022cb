"""Constructing factors, merging their labels in a Markov network, and the factor algebra."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss


@pytest.mark.parametrize(
    ("build_factor", "message"),
    [
        (lambda: ss.Factor(["A", "B"], [1, 2]), "one axis for each variable"),
        (lambda: ss.Factor(["A", "A"], np.eye(2)), "distinct"),
        (lambda: ss.Factor(["A"], [1, np.inf]), "finite"),
        (lambda: ss.Factor.from_energy(["A"], [0, -np.inf]), "within 1e.09 of 0, or .inf"),
        (lambda: ss.Factor.from_energy(["A"], [0, 1e20]), "or .inf for an impossible assignment"),
        (lambda: ss.Factor(["A", "B"], pd.DataFrame(np.eye(2), index=[1, 0])), "labeled"),
        (lambda: ss.Factor.from_energy(["A"], [0, np.nan]), "nan"),
        (lambda: ss.Factor(["A"], [1, 2], {"A": "xy"}), "must be a list"),
        (lambda: ss.Factor(["A"], [1, 2], {"A": [1, 2, 3]}), "3 states, but its axis"),
        (lambda: ss.Factor(["Ab"], [1, 2], {"ab": [1, 2]}), "Did you mean 'Ab'"),
        (lambda: ss.MarkovNetwork([ss.Factor(["A"], [1, 2]), ss.Factor(["A"], [1, 2, 3])]), "3 states .* 2 elsewhere"),
        (lambda: ss.MarkovNetwork([ss.Factor(["A"], [1, 2], {"A": [1, 0]})], {"A": [0, 1]}), "same order"),
        (lambda: ss.Factor(["A"], [0, 0]).normalize(), "zero"),
        (lambda: ss.from_data({"type": "Facter"}), "Did you mean 'Factor'"),
    ],
)
def test_factor_rejects_invalid_input(build_factor, message):
    with pytest.raises(ss.ModelError, match=message):
        build_factor()


def test_markov_network_shares_labels_among_factors():
    model = ss.MarkovNetwork([ss.Factor(["A", "B"], np.eye(2)), ss.Factor(["B"], [1, 3], {"B": ["off", "on"]})])
    assert model.factors[0].states == {"A": (0, 1), "B": ("off", "on")}


@pytest.mark.parametrize("seed", range(5))
def test_factor_algebra_matches_einsum(seed):
    rng = np.random.default_rng(seed)
    left_table = rng.random((2, 1, 3))
    right_table = rng.random((4, 3, 2)) * (rng.random((4, 3, 2)) < 0.8)
    product = ss.Factor(list("ABC"), left_table) * ss.Factor(list("DCA"), right_table)
    expected = np.einsum("abc,dca->abcd", left_table, right_table)
    assert product.variables == tuple("ABCD")
    assert_allclose(product.values, expected)
    assert_allclose(product.sum_out(["C", "A"]).values, expected.sum((0, 2)))
    assert_allclose(product.sum_out(list("ABCD")).values, expected.sum())
    assert_allclose(product.max_out("D").values, expected.max(3))
    assert_allclose(product.reduce({"C": 2, "B": 0}).values, expected[:, 0, 2])
    assert_allclose(product.reduce({"A": ss.Likelihood([2, 0])}).values, expected * [[[[2]]], [[[0]]]])
    assert_allclose(product.normalize().values, expected / expected.sum())


def test_factor_algebra_preserves_labels_and_extreme_weights():
    factor = ss.Factor.from_energy(["A", "B"], [[5000, 5001], [math.inf, 5000]], {"A": ["x", "y"]})
    marginal = (factor * factor).sum_out("B")
    assert marginal.states == {"A": ("x", "y")}
    assert_allclose(marginal.log_values, [-10_000 + math.log1p(math.exp(-2)), -10_000], rtol=1e-15)
    assert_array_equal(factor.reduce({"A": "y"}).normalize().values, [0, 1])
    assert "log weight" in repr(marginal)


def test_factor_algebra_switches_to_log_space_on_overflow_and_underflow():
    tiny_factor = ss.Factor(["A"], [1e-200, 0.5])
    huge_factor = ss.Factor(["A"], [1e308, 1e308])
    assert_allclose((tiny_factor * tiny_factor).log_values, 2 * tiny_factor.log_values)
    assert_allclose((huge_factor * huge_factor).log_values, 2 * huge_factor.log_values)
    assert_allclose(huge_factor.sum_out("A").log_values, np.log(1e308) + np.log(2))
    assert_allclose(huge_factor.normalize().values, 0.5)
    assert_allclose(ss.Factor(["A"], [1e-300, 1e300]).normalize().log_values, [-600 * np.log(10), 0], atol=1e-12)


@pytest.mark.parametrize("axis_length", [2, 200])
def test_factor_product_matches_einsum_for_small_and_large_tables(axis_length):
    rng = np.random.default_rng(0)
    left_table = rng.random((3, 1, axis_length, 4))
    right_table = rng.random((5, 4, 1, 3, 1))
    product = ss.Factor(list("ABCD"), left_table) * ss.Factor(list("EDBAF"), right_table)
    assert_allclose(product.values, np.einsum("abcd,edbaf->abcdef", left_table, right_table))
    log_space_product = ss.Factor.from_energy(list("ABCD"), -np.log(left_table)) * ss.Factor(list("EDBAF"), right_table)
    assert_allclose(log_space_product.values, product.values)


@pytest.mark.parametrize("axis_length", [20, 200])
@pytest.mark.parametrize("eliminated_names", ["", "A", "C", "E", "BD", "EAC", "ABCDE"])
def test_factor_reduction_matches_numpy(eliminated_names, axis_length):
    table = np.random.default_rng(0).random((3, axis_length, 1, 4, 5))
    factor = ss.Factor(list("ABCDE"), table)
    axes = tuple(map("ABCDE".index, eliminated_names))
    assert_allclose(factor.sum_out(list(eliminated_names)).values, table.sum(axes))
    assert_allclose(factor.max_out(list(eliminated_names)).values, table.max(axes))
