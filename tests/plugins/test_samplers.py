"""Behavior that the built-in samplers share: correct answers, calibrated errors, seeds and option validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.testing import random_model
from tests.sampling.sampler_helpers import limit_bucket_sizes
from tests.support.models import build_conflicting_evidence_scenario, build_copy_model, generate_loopy_scenarios

SAMPLERS = ["ancestral", "gibbs", "mini-bucket"]
APPROXIMATE_BACKENDS = [*SAMPLERS, "loopy-bp", "mean-field", "trws", "portfolio"]


@pytest.mark.parametrize("backend", [None, *SAMPLERS, "portfolio"])
def test_sample_conditions_ancestors_on_evidence(backend):
    rows = ss.infer(build_copy_model(), backend).sample(20_000, {"C": 1}, seed=0)
    assert (rows["A"] == 1).mean() == pytest.approx(8 / 9, abs=0.01)
    assert rows["A"].equals(rows["B"])
    assert (rows["C"] == 1).all()


@pytest.mark.parametrize("backend", APPROXIMATE_BACKENDS)
def test_approximate_backend_detects_impossible_evidence(backend):
    inference = ss.infer(build_copy_model(), backend)
    evidence = {"A": 0, "B": 1}
    if backend == "trws":
        with pytest.raises(ss.ImpossibleEvidence):
            inference.mpe(evidence)
    else:
        with pytest.raises(ss.ImpossibleEvidence):
            inference.marginals(evidence, "C")
        assert inference.log_evidence(evidence) == -np.inf


@pytest.mark.parametrize("backend", [*SAMPLERS, "loopy-bp"])
def test_approximate_backend_handles_evidence_whose_probability_underflows(backend):
    model, evidence = build_conflicting_evidence_scenario()
    options = {"seed": 0} if backend in SAMPLERS else {}
    inference = ss.infer(model, backend, **options)
    assert inference.marginals(evidence, "class").flat == pytest.approx([0.3, 0.7], abs=0.02)
    assert inference.log_evidence(evidence) == pytest.approx(-1203.972804, abs=0.1)


@pytest.mark.parametrize("backend", [None, "elimination", "junction-tree", "enumeration", *SAMPLERS])
@pytest.mark.parametrize("evidence", [{}, {"S": "s1"}])
def test_sample_of_selected_variables_matches_their_joint(backend, evidence):
    model = ss.examples.student()
    rows = ss.infer(model, backend).sample(20_000, evidence, variables=["G", "D"], seed=1)
    assert list(rows) == ["G", "D"]
    frequencies = rows.value_counts(normalize=True).sort_index()
    assert_allclose(frequencies, ss.infer(model).joint(["G", "D"], evidence).values.ravel(), atol=0.015)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("ancestral", {}),
        ("mini-bucket", {}),
        ("gibbs", {}),
        ("gibbs", {"blocks": True}),
        ("gibbs", {"tempering": True}),
    ],
    ids=["ancestral", "mini-bucket", "gibbs", "blocks", "tempering"],
)
def test_confidence_intervals_have_nominal_coverage(backend, options, monkeypatch):
    limit_bucket_sizes(monkeypatch)
    marginal_coverage = []
    log_partition_coverage = []
    scenarios = [*generate_loopy_scenarios(12), *generate_loopy_scenarios(12, zeros=0.1)]
    for seed, (model, evidence) in enumerate(scenarios * 2):
        if backend == "ancestral" and not model.normalized:
            continue
        reference = ss.infer(model)
        inference = ss.infer(model, backend, seed=seed, tolerance=0.03, **options)
        marginals = inference.marginals(evidence)
        expected = reference.marginals(evidence).flat
        is_uncertain = (expected > 0.01) & (expected < 0.99)  # the other states are covered too easily
        is_covered = np.abs(marginals.flat - expected) <= 1.96 * marginals.info.stderr
        marginal_coverage.extend(is_covered[is_uncertain])
        if options:
            continue
        log_partition = inference.log_partition(evidence)
        if log_partition.info.stderr:
            error = abs(log_partition - reference.log_partition(evidence))
            log_partition_coverage.append(error <= 1.96 * log_partition.info.stderr)
    assert 0.92 <= np.mean(marginal_coverage) <= 0.99
    assert options or np.mean(log_partition_coverage) >= 0.85


@pytest.mark.parametrize("backend", [*SAMPLERS, "portfolio"])
def test_seeded_result_does_not_depend_on_thread_count(backend, monkeypatch):
    limit_bucket_sizes(monkeypatch)
    model = random_model(4, directed=True, variables=25)
    evidence = {"v24": "s0"}
    serial_inference = ss.infer(model, backend, seed=7, threads=1, tolerance=0.03)
    parallel_inference = ss.infer(model, backend, seed=7, threads=2, tolerance=0.03)
    assert serial_inference.sample(20_000, evidence).equals(parallel_inference.sample(20_000, evidence))
    assert_array_equal(serial_inference.marginals(evidence).flat, parallel_inference.marginals(evidence).flat)
    assert serial_inference.log_evidence(evidence) == parallel_inference.log_evidence(evidence)
    assert backend == "ancestral" or serial_inference.mpe(evidence) == parallel_inference.mpe(evidence)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("gibbs", {"blocks": np.ones(2)}),
        ("gibbs", {"tolerance": 0}),
        ("loopy-bp", {"damping": 1}),
        ("trws", {"samples": 9}),
        (None, {"damping": "half", "approximate": True}),
        (None, {"tempering": 2, "approximate": True}),
    ],
)
def test_invalid_option_error_names_the_option(backend, options):
    with pytest.raises(ss.Unsupported, match=next(iter(options))):
        ss.infer(build_copy_model(), backend, **options).mpe()
