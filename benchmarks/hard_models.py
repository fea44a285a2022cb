"""Seeded models on which samplers mix slowly, each with its exact marginals."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import multivariate_normal, norm

import sepset as ss


class HardModel(NamedTuple):
    """A model with its evidence and its exact results.

    `probabilities` is laid out as `Marginals.flat`, with NaN where it is unknown. `means` maps the name of each
    continuous variable to its posterior mean and standard deviation.
    """

    model: ss.Model
    evidence: dict[Any, Any]
    probabilities: np.ndarray
    log_partition: float | None = None
    means: dict[str, tuple[float, float]] | None = None
    memory_limit: float | None = None
    """A limit under which `approximate=True` cannot answer exactly, if the model is too small for the default one."""


def compute_log_binomials(size):
    counts = np.arange(size + 1)
    return gammaln(size + 1) - gammaln(counts + 1) - gammaln(size - counts + 1)


def create_block_ising(group_sizes, couplings, fields, rng):
    """Create an Ising model of exchangeable groups with random spin signs, solved by summing over magnetizations."""
    group_sizes = np.array(group_sizes)
    counts = np.indices(group_sizes + 1).reshape(len(group_sizes), -1).T
    magnetizations = 2 * counts - group_sizes
    log_weights = magnetizations @ fields + 0.5 * ((magnetizations @ couplings) * magnetizations).sum(axis=1)
    log_weights -= 0.5 * np.diag(couplings) @ group_sizes
    for group, size in enumerate(group_sizes):
        log_weights += compute_log_binomials(size)[counts[:, group]]
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    mean_spins = (softmax(log_weights) @ magnetizations / group_sizes)[groups]
    signs = rng.choice([-1, 1], groups.size)
    edges = np.array(list(itertools.combinations(range(groups.size), 2)))
    weights = couplings[groups[edges[:, 0]], groups[edges[:, 1]]] * signs[edges].prod(axis=1)
    unary = np.outer(fields[groups] * signs, [1, -1])
    model = ss.PairwiseMRF(unary, edges[weights != 0], [[-1, 1], [1, -1]], weights[weights != 0])
    probabilities = (1 + np.outer(mean_spins * signs, [-1, 1])) / 2
    return HardModel(model, {}, probabilities.ravel(), float(logsumexp(log_weights)))


def create_curie_weiss(rng):
    """Create a Curie-Weiss model with two opposite phases of similar probability."""
    size = int(rng.integers(32, 64))
    coupling = rng.uniform(1.1, 2.5) / size
    return create_block_ising([size], np.array([[coupling]]), rng.normal(0, 0.7 / size, 1), rng)


def create_hopfield(rng):
    """Create a Hopfield network whose modes are three patterns of unequal strength, and their negations."""
    group_sizes = rng.integers(8, 13, 4)
    patterns = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1]])
    strengths = rng.uniform(1.4, 2.4) * rng.uniform(0.93, 1.07, 3) / group_sizes.sum()
    return create_block_ising(group_sizes, patterns.T * strengths @ patterns, rng.normal(0, 0.02, 4), rng)


def create_weakly_coupled_cliques(rng):
    """Create one large clique with one phase, weakly coupled to three small cliques with two phases each."""
    group_sizes = np.array([34, *rng.integers(5, 12, 3)])
    couplings = rng.normal(0, 0.002, (4, 4))
    couplings = (couplings + couplings.T) / 2
    np.fill_diagonal(couplings, np.array([0.4, *rng.uniform(1.5, 6, 3)]) / group_sizes)
    return create_block_ising(group_sizes, couplings, rng.normal(0, 0.5 / group_sizes), rng)


def solve_mean_field_potts(size, couplings, fields):
    """Return log Z and each label's probability, where equal labels k of any two variables add `couplings[k]`."""
    counts = np.arange(size + 1)
    terms = np.outer(couplings, counts * (counts - 1) / 2) + np.outer(fields, counts) - gammaln(counts + 1)

    def sum_over_compositions(label_terms):
        totals = label_terms[0]
        for term in label_terms[1:]:
            totals = np.array([logsumexp(totals[: count + 1] + term[count::-1]) for count in counts])
        return totals[size] + gammaln(size + 1)

    log_partition = sum_over_compositions(terms)
    log_fractions = np.append(-np.inf, np.log(counts[1:] / size))
    probabilities = []
    for label in range(len(couplings)):
        weighted_terms = terms.copy()
        weighted_terms[label] += log_fractions
        probabilities.append(math.exp(sum_over_compositions(weighted_terms) - log_partition))
    return log_partition, np.array(probabilities)


def create_mean_field_potts(size, couplings, fields, rng):
    """Create a fully connected Potts model with permuted labels, so that no ordered phase has a uniform labeling."""
    log_partition, probabilities = solve_mean_field_potts(size, couplings, fields)
    permutations = rng.permuted(np.tile(np.arange(len(couplings)), (size, 1)), axis=1)
    edges = np.array(list(itertools.combinations(range(size), 2)))
    tables = -np.diag(couplings)[permutations[edges[:, 0], :, None], permutations[edges[:, 1], None, :]]
    model = ss.PairwiseMRF(-fields[permutations], edges, tables)
    return HardModel(model, {}, probabilities[permutations].ravel(), float(log_partition))


def create_potts_at_transition(rng):
    """Create a Potts model in which an ordered phase for each label coexists with the disordered phase."""
    size = int(rng.integers(20, 32))
    label_count = int(rng.integers(3, 7))
    critical_coupling = 2 * (label_count - 1) * math.log(label_count - 1) / (label_count - 2) / size
    couplings = np.full(label_count, critical_coupling * rng.uniform(0.95, 1.4))
    return create_mean_field_potts(size, couplings, rng.normal(0, 0.5 / size, label_count), rng)


def create_narrow_mode(rng, size=None):
    """Create a Potts model whose ordered phase opposes the fields, and is probable but has a small basin."""
    size = size or int(rng.integers(20, 32))
    label_count = int(rng.integers(3, 6))
    fields = np.zeros(label_count)
    fields[0] = -rng.uniform(0, 4)
    couplings = np.zeros(label_count)
    log_odds = rng.normal(0, 1)
    couplings[0] = 2 * (logsumexp(fields) - fields[0] + log_odds / size) / (size - 1)
    return create_mean_field_potts(size, couplings, fields, rng)


def create_entropic_mode(rng):
    """Create a model whose ordered phase of three equivalent labels is not reached from random states or the MPE."""
    size = int(rng.integers(20, 32))
    # Label 0 is ordered. Label 1 has the MPE, and label 2 represents many labels that attract random states.
    fields = np.array([-rng.uniform(3, 8), 0, -3])
    couplings = np.zeros(3)
    couplings[0] = 2 * (logsumexp(fields) - fields[0] + rng.normal(0, 1) / size) / (size - 1)
    log_partition, probabilities = solve_mean_field_potts(size, couplings, fields)
    label_classes = np.repeat(np.arange(3), [3, 1, 8])
    multiplicities = np.bincount(label_classes)[label_classes]
    permutations = rng.permuted(np.tile(np.arange(label_classes.size), (size, 1)), axis=1)
    classes = label_classes[permutations]
    edges = np.array(list(itertools.combinations(range(size), 2)))
    tables = -np.diag(couplings)[classes[edges[:, 0], :, None], classes[edges[:, 1], None, :]]
    model = ss.PairwiseMRF(np.log(multiplicities[permutations]) - fields[classes], edges, tables)
    return HardModel(model, {}, (probabilities[classes] / multiplicities[permutations]).ravel(), float(log_partition))


def embed_in_grid(submodel, rng):
    """Add a weakly coupled grid that is symmetric in its labels, so that one edge to it changes no marginal."""
    submodel_size, label_count = submodel.model.unary_energy.shape
    potts_table = 1 - np.eye(label_count)
    grid_edges = ss.PairwiseMRF.grid(np.zeros((28, 28, label_count)), potts_table).edges + submodel_size
    is_attached = rng.random() < 0.7
    if is_attached:
        grid_edges = np.concatenate([grid_edges, [[0, submodel_size + 400]]])
    submodel_shape = (len(submodel.model.edges), label_count, label_count)
    submodel_tables = np.broadcast_to(
        submodel.model.pair_energy * submodel.model.weights[:, None, None], submodel_shape
    )
    tables = np.concatenate(
        [submodel_tables, np.broadcast_to(0.3 * potts_table, (len(grid_edges), *potts_table.shape))]
    )
    unary = np.concatenate([submodel.model.unary_energy, np.zeros((28 * 28, label_count))])
    model = ss.PairwiseMRF(unary, np.concatenate([submodel.model.edges, grid_edges]), tables)
    grid_probabilities = np.full(28 * 28 * label_count, np.nan if is_attached else 1 / label_count)
    return HardModel(model, {}, np.concatenate([submodel.probabilities, grid_probabilities]))


def create_clique_in_grid(rng):
    """Create a small clique with two phases, either disconnected from a large grid or attached to it."""
    size = int(rng.integers(5, 12))
    coupling = rng.uniform(1.5, 6) / size
    return embed_in_grid(create_block_ising([size], np.array([[coupling]]), rng.normal(0, 0.5 / size, 1), rng), rng)


def create_narrow_mode_in_grid(rng):
    """Create a small model with a narrow mode, either disconnected from a large grid or attached to it."""
    return embed_in_grid(create_narrow_mode(rng, int(rng.integers(6, 14))), rng)


def solve_exactly(model, evidence, memory_limit):
    inference = ss.infer(model)
    probabilities = inference.marginals(evidence).flat
    return HardModel(model, evidence, probabilities, inference.log_partition(evidence), memory_limit=memory_limit)


def create_spin_glass(rng):
    """Create a low-temperature grid with couplings of both signs and weak fields."""
    grid = ss.PairwiseMRF.grid(np.zeros((16, 16, 2)), 1 - np.eye(2))
    weights = rng.normal(0, rng.uniform(1, 4), len(grid.edges))
    return solve_exactly(ss.PairwiseMRF(rng.normal(0, 0.1, (256, 2)), grid.edges, 1 - np.eye(2), weights), {}, 6e5)


def create_diagnostic_network(rng):
    """Create a noisy-OR network in which rare causes explain away the same findings."""
    cause_count = 22
    priors = 10 ** rng.uniform(-5, -1.5, cause_count)
    conditionals = [ss.CPT(f"cause{index}", [0, 1], [1 - prior, prior]) for index, prior in enumerate(priors)]
    evidence = {}
    for index in range(36):
        parents = [f"cause{parent}" for parent in rng.choice(cause_count, 6, replace=False)]
        negative_probabilities = 0.999 * np.prod(np.where(np.indices((2,) * 6).T, rng.uniform(0.2, 0.8, 6), 1), axis=-1)
        conditionals.append(
            ss.CPT(
                f"finding{index}",
                [0, 1],
                np.stack([negative_probabilities, 1 - negative_probabilities], axis=-1),
                parents,
            )
        )
        evidence[f"finding{index}"] = int(rng.random() < 0.3)
    return solve_exactly(ss.BayesianNetwork(conditionals), evidence, 2e5)


def create_mixture_model(prior_means, prior_sd, point_count):
    """Create a mixture with unknown means Mu0, Mu1, ..., and a plate of points Y with uniform cluster indices Z."""
    cluster_count = len(prior_means)
    names = [f"Mu{cluster}" for cluster in range(cluster_count)]
    means = [ss.Gaussian(name, intercept=mean, sd=prior_sd) for name, mean in zip(names, prior_means, strict=True)]
    cluster = ss.CPT("Z", range(cluster_count), np.full(cluster_count, 1 / cluster_count))
    point = ss.Gaussian("Y", ["Z", *names], weights=np.eye(cluster_count), sd=1)
    return ss.BayesianNetwork([*means, ss.Plate("i", point_count, [cluster, point])])


def create_separated_mixture(prior_means, prior_sd, centers, points_per_cluster, rng):
    """Create a mixture of distant clusters, whose posterior is a sum over the assignments of clusters to labels."""
    cluster_count = len(centers)
    points = np.array(centers)[:, None] + np.clip(rng.normal(size=(cluster_count, points_per_cluster)), -2, 2)
    covariance = np.eye(points_per_cluster) + prior_sd**2
    log_likelihoods = np.array([multivariate_normal.logpdf(points - mean, cov=covariance) for mean in prior_means])
    variance = 1 / (prior_sd**-2 + points_per_cluster)
    posterior_means = variance * (np.array(prior_means)[:, None] / prior_sd**2 + points.sum(axis=1))
    assignments = np.eye(cluster_count)[list(itertools.permutations(range(cluster_count)))]
    log_weights = (assignments * log_likelihoods).sum(axis=(1, 2))
    memberships = np.tensordot(softmax(log_weights), assignments, 1)  # (labels, clusters)
    means = (memberships * posterior_means).sum(axis=1)
    sds = np.sqrt((memberships * (posterior_means - means[:, None]) ** 2).sum(axis=1) + variance)
    return HardModel(
        create_mixture_model(prior_means, prior_sd, points.size),
        {"Y": points.ravel()},
        memberships.T.repeat(points_per_cluster, axis=0).ravel(),
        float(logsumexp(log_weights) - points.size * math.log(cluster_count)),
        {f"Mu{label}": (means[label], sds[label]) for label in range(cluster_count)},
    )


def create_label_switching_mixture(rng):
    """Create a mixture of two to four clusters whose labels are exchangeable, or nearly so."""
    cluster_count = int(rng.integers(2, 5))
    offsets = np.arange(cluster_count) - (cluster_count - 1) / 2
    prior_means = offsets * rng.choice([0, 1, 5])
    return create_separated_mixture(prior_means, rng.uniform(5, 12), 10 * offsets, 30 // cluster_count, rng)


def create_overlapping_mixture(rng):
    """Create a two-component mixture for three overlapping groups of points, solved by quadrature over both means."""
    prior_means = rng.normal(0, 1, 2)
    points = rng.normal(np.repeat(np.array([-1, 0, 1]) * rng.uniform(1, 5), rng.integers(9, 13, 3)))
    grid = np.stack(np.meshgrid(*[np.linspace(-14, 14, 281)] * 2), axis=-1).reshape(-1, 2)
    component_log_densities = norm.logpdf(points[:, None, None], grid) - math.log(2)
    point_log_densities = logsumexp(component_log_densities, axis=2)
    log_weights = point_log_densities.sum(axis=0) + norm.logpdf(grid, prior_means, 3).sum(axis=1)
    weights = softmax(log_weights)
    means = weights @ grid
    sds = np.sqrt(weights @ (grid - means) ** 2)
    return HardModel(
        create_mixture_model(prior_means, 3, points.size),
        {"Y": points},
        (weights @ np.exp(component_log_densities - point_log_densities[..., None])).ravel(),
        float(logsumexp(log_weights) + 2 * math.log(0.1)),
        {f"Mu{label}": (means[label], sds[label]) for label in range(2)},
    )


FAMILIES = {
    function.__name__.removeprefix("create_"): function
    for function in (
        create_curie_weiss,
        create_hopfield,
        create_weakly_coupled_cliques,
        create_potts_at_transition,
        create_narrow_mode,
        create_entropic_mode,
        create_clique_in_grid,
        create_narrow_mode_in_grid,
        create_spin_glass,
        create_diagnostic_network,
        create_label_switching_mixture,
        create_overlapping_mixture,
    )
}


def create_hard_model(family, seed):
    return FAMILIES[family](np.random.default_rng(seed))


def measure_error(hard_model, query_name, backend=None, seed=0, tolerance=0.005, **options):
    """Return the maximum ratio of an error to its bound, or None if the result has not converged.

    The bound is 5 standard errors or twice `tolerance`, whichever is larger. The tolerance of a continuous
    variable's mean is relative to its standard deviation.
    """
    inference = ss.infer(
        hard_model.model,
        backend,
        approximate=True,
        seed=seed,
        tolerance=tolerance,
        memory_limit=hard_model.memory_limit,
        **options,
    )
    try:
        result = getattr(inference, query_name)(hard_model.evidence)
    except ss.NotConverged:
        return None

    def scale_errors(estimates, expected, stderr, scale=1.0):
        bound = np.maximum(5 * np.asarray(0 if stderr is None else stderr), 2 * tolerance * scale)
        return float(np.nanmax(np.abs(estimates - expected) / bound))

    if query_name == "log_partition":
        return scale_errors(result, hard_model.log_partition, result.info.stderr)
    errors = [scale_errors(result.flat, hard_model.probabilities, result.info.stderr)]
    for name, (mean, sd) in (hard_model.means or {}).items():
        errors.append(scale_errors(result[name].mean, mean, result[name].info.stderr, sd))
    return max(errors)
