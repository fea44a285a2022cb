"""SIMD functions and random variates, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kstest

from sepset.toolkit import create_generator_state
from sepset_kernels.exact.sparse_qr import fill_standard_normal
from sepset_kernels.jit import kernel
from sepset_kernels.simd import LANE_COUNT, load_vector, store_vector
from sepset_kernels.simd_math import exp, generate_uniform_vector, log


@kernel
def evaluate_vector_functions(x, exponentials, logarithms, uniforms, generator_state):
    """Write exp(x), log(exp(x)) and uniform variates to arrays of the same shape as `x`."""
    for offset in range(0, x.size, LANE_COUNT):
        store_vector(exponentials, offset, exp(load_vector(x, offset)))
        store_vector(logarithms, offset, log(load_vector(exponentials, offset)))
        store_vector(uniforms, offset, generate_uniform_vector(generator_state))


def compute_max_lane_correlation(variates):
    """Return the largest correlation between the lanes of two consecutive vectors."""
    correlations = np.corrcoef(variates.reshape(-1, 2 * LANE_COUNT).T)
    return np.abs(correlations - np.eye(2 * LANE_COUNT)).max()


def test_exp_and_log_match_numpy_and_uniforms_are_uncorrelated():
    x = np.append([-np.inf, -1e300, -709, 0], np.linspace(-707, 709, 79_996))
    exponentials, logarithms, uniforms = np.empty((3, x.size))
    evaluate_vector_functions(x, exponentials, logarithms, uniforms, create_generator_state(np.random.default_rng(0)))
    assert list(exponentials[:4]) == [0, 0, 0, 1]
    assert list(logarithms[:4]) == [-np.inf, -np.inf, -np.inf, 0]
    assert_allclose(exponentials[4:], np.exp(x[4:]), rtol=2e-14)
    assert_allclose(logarithms[4:], x[4:], atol=2e-13)
    assert 0 <= uniforms.min() < uniforms.max() < 1
    assert np.histogram(uniforms, 10, (0, 1))[0] == pytest.approx(8000, abs=400)
    assert compute_max_lane_correlation(uniforms) < 0.06


def test_fill_standard_normal_gives_uncorrelated_normal_variates():
    variates = np.empty(1_600_000)
    fill_standard_normal(create_generator_state(np.random.default_rng(0)), variates)
    assert kstest(variates, "norm").pvalue > 0.01
    assert np.count_nonzero(np.abs(variates) > 4) == pytest.approx(101, abs=35)
    assert compute_max_lane_correlation(variates) < 0.015
    assert compute_max_lane_correlation(variates**2) < 0.015
