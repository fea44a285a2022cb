"""Evidence and assertions that the tests of the Gaussian backends share."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.testing.gaussian_reference import compute_dense_posterior

ROOT_GAUSSIAN = ss.Gaussian("X", intercept=1)
ROOT_CPT = ss.CPT("C", ["a", "b"], [0.3, 0.7])


def draw_evidence(model, seed, observed_fraction=0.35, always_observed=()):
    """Return a random subset of one sample from `model`."""
    row = ss.infer(model).sample(1, seed=seed).to_dict("records")[0]
    observed_mask = np.random.default_rng(seed).random(len(row)) < observed_fraction
    return {
        name: value
        for (name, value), is_observed in zip(row.items(), observed_mask, strict=True)
        if is_observed or name in always_observed
    }


def assert_matches_dense_posterior(model, evidence, tolerance=1e-8):
    """Compare the marginals, the joint and the log density with a computation on dense matrices."""
    inference = ss.infer(model)
    expected = compute_dense_posterior(model, evidence)
    names = model.continuous
    marginals = inference.marginals(evidence)
    joint = inference.joint(names, evidence)
    is_observed = [name in evidence for name in names]
    scales = np.sqrt(np.abs(np.diag(expected.cov))) + 1e-3 * np.abs(expected.mean) + is_observed + 1e-6
    means = [marginals[name].mean for name in names]
    sds = [marginals[name].sd for name in names]
    assert_allclose(means / scales, expected.mean / scales, atol=tolerance)
    assert_allclose(np.square(sds / scales), np.diag(expected.cov) / scales**2, atol=tolerance)
    assert_allclose(joint.cov / np.outer(scales, scales), expected.cov / np.outer(scales, scales), atol=tolerance)
    assert inference.log_evidence(evidence) == pytest.approx(expected.log_density, abs=tolerance, rel=tolerance)
    for name, probabilities in expected.discrete_marginals.items():
        assert_allclose(marginals[name].values, probabilities, atol=tolerance)
    for name in names[::3]:
        assert inference.marginals(evidence, [name])[name].sd == pytest.approx(marginals[name].sd)
    assert marginals.info.exact
