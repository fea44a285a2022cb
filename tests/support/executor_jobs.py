"""A small job of each type that an executor runs. Each returns arrays that must not depend on the executor."""

import warnings

import numpy as np

import sepset as ss
from benchmarks import corpora
from benchmarks.images import generate_scenes
from benchmarks.workloads import generate_hmm, generate_hmm_tables, generate_network, generate_sparse_gaussian
from sepset.classify import TreeAugmented
from sepset.crf import PixelCRF, SequenceCRF
from tests.support.models import build_random_grid, build_spin_glass, sample_frame

NETWORK = generate_network(30, 4)


def query_frame(model=NETWORK, row_count=3000, backend=None, **options):
    frame = sample_frame(model, row_count, 0.3)
    inference = ss.infer(model, backend, **options)
    results = [inference.predict_proba(frame, model.variables[2]), inference.log_likelihood(frame)]
    infos = [result.attrs["info"] for result in results]
    results += [info.stderr for info in infos if not info.exact]
    if not model.domain.has_continuous:
        counts = inference.expected_counts(frame, np.arange(row_count) % 3)
        results += [counts.flat, [] if counts.info.exact else counts.info.stderr]
    info_checksums = [len(info.backend) + info.exact + info.converged for info in infos]
    return [*results, info_checksums]


def query_gaussian_frame(**options):
    return query_frame(generate_sparse_gaussian(12, 4), 400, **options)


def query_noisy_or_frame(**options):
    causes = [ss.CPT(cause, [0, 1], [0.8, 0.2]) for cause in range(14)]
    effect = ss.NoisyOr("effect", [0, 1], range(14), [0.3] * 14, leak=0.01)
    return query_frame(ss.BayesianNetwork([*causes, effect]), 300, **options)


def query_frame_by_sampling(**options):
    return query_frame(ss.examples.student(), 12, "ancestral", samples=60_000, seed=1, **options)


def run_sliced_plans(**options):
    inference = ss.infer(build_random_grid(14), memory_limit=1.2e6, **options)
    evidence = {5: 1, 70: ss.Likelihood([1, 3])}
    assignments = [inference.mpe(evidence), *inference.top(3, evidence)]
    return [
        inference.marginals(evidence).to_pandas()["probability"],
        inference.joint([0, 99], evidence).values,
        inference.log_partition(evidence),
        inference.sample(300, evidence, seed=0),
        inference.expected_counts().flat,
        [[assignment.log_score, *assignment.values()] for assignment in assignments],
    ]


def run_gibbs_chains(model=None, **options):
    if model is None:
        model = build_spin_glass(6, 0.5)
    inference = ss.infer(model, "gibbs", seed=3, tolerance=0.02, **options)
    evidence = {0: 1}
    marginals = inference.marginals(evidence)
    return [
        marginals.to_array(),
        marginals.info.stderr,
        inference.joint([3, 4], evidence).values,
        inference.sample(200, evidence),
        inference.trace(20, evidence)[7],
    ]


def run_tempered_chains(**options):
    model = build_spin_glass(4, 0.5)
    return run_gibbs_chains(model, tempering=True, blocks=True, iterations=400, chains=48, **options)


def run_likelihood_weighting(**options):
    inference = ss.infer(NETWORK, "ancestral", seed=2, samples=200_000, **options)
    evidence = {"v29": "s1"}
    return [inference.marginals(evidence, ["v20"])["v20"].values, inference.log_evidence(evidence)]


def run_annealed_importance_sampling(**options):
    inference = ss.infer(build_spin_glass(8, 0.5), "gibbs", seed=0, samples=20_000, tolerance=0.1, **options)
    return [inference.log_partition()]


def fit_parameters(model, frame, **options):
    """Run six iterations of a fit, and return its objectives and its tables."""
    with warnings.catch_warnings(action="ignore"):
        fitted_model = ss.fit(model, frame, iterations=6, **options)
    tables = fitted_model.tables if hasattr(fitted_model, "tables") else [fitted_model.arrays.log_tables]
    return [fitted_model.fit_info.objectives, *tables]


def fit_discrete_network(**options):
    return fit_parameters(NETWORK, sample_frame(NETWORK, 20_000, 0.3), **options)


def fit_hmm(**options):
    model = generate_hmm(*generate_hmm_tables(3, 4), 300)
    frame = sample_frame(model, 500)
    return fit_parameters(model, frame[list(model.variables[300:])], restarts=0, **options)


def fit_gaussian_network(**options):
    model = generate_sparse_gaussian(40, 4)
    return fit_parameters(model, sample_frame(model, 8000, 0.05), **options)


def fit_markov_network(**options):
    model = build_random_grid(5)
    return fit_parameters(model, sample_frame(model, 20_000, 0.3), **options)


def fit_pixel_crf(**options):
    return [PixelCRF(tol=0.3, sweeps=2, **options).fit(*generate_scenes(3, 32, seed=0)).fit_info_.objectives]


def fit_sequence_crf(**options):
    corpus = corpora.generate_corpus(20_000)
    return [SequenceCRF(tol=0.1, **options).fit(*corpus[:2]).fit_info_.objectives]


def fit_tree_augmented_classifier(**options):
    frame = sample_frame(NETWORK, 10_000)
    X = frame.drop(columns="v0").mask(np.random.default_rng(0).random((len(frame), 29)) < 0.2)
    return [TreeAugmented(tol=1e-4, **options).fit(X, frame["v0"]).predict_proba(X[:500])]


FRAME_JOBS = [query_frame, query_gaussian_frame, query_noisy_or_frame, query_frame_by_sampling]
ALL_JOBS = [
    *FRAME_JOBS,
    run_sliced_plans,
    run_gibbs_chains,
    run_tempered_chains,
    run_likelihood_weighting,
    run_annealed_importance_sampling,
    fit_discrete_network,
    fit_hmm,
    fit_gaussian_network,
    fit_markov_network,
    fit_pixel_crf,
    fit_sequence_crf,
    fit_tree_augmented_classifier,
]
