"""The `ancestral` sampler."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset import toolkit
from sepset.testing import random_model
from sepset_plugins.ancestral.forward import ForwardSampleGenerator
from tests.support.models import build_conflicting_evidence_scenario, build_copy_model


def test_sample_without_evidence_is_ancestral_and_exact():
    model = random_model(0, directed=True, zeros=0.3)
    rows = ss.infer(model).sample(50_001, seed=0)
    assert rows.attrs["info"].backend == "ancestral"
    assert rows.attrs["info"].exact is True
    joint = ss.infer(model).joint(model.variables).values
    counts = np.zeros(joint.shape)
    np.add.at(counts, tuple(rows[name].cat.codes for name in model.variables), 1)
    expected_counts = len(rows) * joint
    assert np.all(np.abs(counts - expected_counts) <= 5 * np.sqrt(expected_counts) + (joint > 0))


def test_ancestral_samples_variable_with_hundreds_of_states():
    weights = np.random.default_rng(0).dirichlet(np.ones(301)) * (np.arange(301) % 3 != 0)
    probabilities = weights / weights.sum()
    model = ss.BayesianNetwork([ss.CPT("X", range(301), probabilities)])
    frequencies = ss.infer(model).sample(200_000, seed=0)["X"].value_counts(normalize=True, sort=False)
    assert_allclose(frequencies, probabilities, atol=0.002)
    assert not frequencies.to_numpy()[::3].any()


def test_forward_drawer_draws_only_ancestors_of_targets():
    model = ss.examples.student()
    drawer = ForwardSampleGenerator(model.arrays, toolkit.Evidence(model.domain), model.domain.get_indices(["S"]), 1e9)
    assert drawer._steps.records.size == 2


def test_rejection_sampling_is_marked_exact():
    assert ss.infer(build_copy_model(), "ancestral").sample(100, {"C": 1}, seed=0).attrs["info"].exact


def test_importance_resampling_is_marked_inexact():
    model, evidence = build_conflicting_evidence_scenario()
    rows = ss.infer(model, "ancestral").sample(3000, evidence, variables="class", seed=0)
    assert not rows.attrs["info"].exact
    assert (rows["class"] == 1).mean() == pytest.approx(0.7, abs=0.035)
