"""Small seeded models, evidence and queries that expose common defects of inference code."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from sepset import queries
from sepset.data.evidence import Likelihood, OneOf
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.gaussian import Gaussian
from sepset.models.markov import MarkovNetwork
from sepset.utils.typing import Floats, Name

Scenario = tuple[Model, dict[Name, Any]]
"""A model and a set of evidence."""

SAMPLE_DRAW_COUNT = 2000
"""The size of the samples whose frequencies are compared with the reference."""
_MIN_POSITIVE_WEIGHT = 1e-300
"""The floor of a positive CPT entry before normalization, which prevents underflow to zero."""


def random_model(
    seed: int, directed: bool = False, variables: int = 6, zeros: float = 0, spread: float = 1, parts: int = 1
) -> Model:
    """Generate a small discrete model with loops.

    The variables are named "v0", "v1" and so on. Each has one to four states, named "s0", "s1" and so on.

    Parameters
    ----------
    seed : int
        The seed of the random number generator.
    directed : bool, default False
        Whether to generate a Bayesian network instead of a Markov network.
    variables : int, default 6
        The number of variables.
    zeros : float, default 0
        The approximate fraction of table entries that are zero. At least one assignment has nonzero probability.
    spread : float, default 1
        The standard deviation of the log weights.
    parts : int, default 1
        The number of groups of variables. No factor connects two groups.

    Returns
    -------
    BayesianNetwork or MarkovNetwork
        The model.

    Examples
    --------
    >>> from sepset.testing import random_model
    >>> sorted(random_model(0, directed=True, variables=3).variables)
    ['v0', 'v1', 'v2']
    """
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 4], variables, p=[0.1, 0.45, 0.3, 0.15])
    feasible_codes = rng.integers(sizes)
    states: dict[Name, list[str]] = {}
    for variable_index, size in enumerate(sizes):
        states[f"v{variable_index}"] = [f"s{code}" for code in range(size)]
    names = list(states)
    # Each factor ends with its anchor, which in a Bayesian network is the child.
    anchor_indices = range(variables) if directed else rng.integers(variables, size=variables + 3)
    max_arity = 4 if directed else 3
    log_factors = []
    for anchor_index in anchor_indices:
        candidate_indices = [
            index
            for index in range(anchor_index if directed else variables)
            if index != anchor_index and index % parts == anchor_index % parts
        ]
        shuffled_indices = rng.permutation(candidate_indices)
        scope = [*shuffled_indices[: rng.integers(max_arity)].astype(int), anchor_index]
        log_weights = spread * rng.standard_normal(sizes[scope])
        zero_mask = rng.random(log_weights.shape) < zeros
        if directed:
            zero_mask[..., feasible_codes[anchor_index]] = False
        else:
            zero_mask[tuple(feasible_codes[scope])] = False
        log_factors.append(([names[index] for index in scope], np.where(zero_mask, -np.inf, log_weights)))
    if not directed:
        factors = [Factor.from_energy(scope_names, -log_table) for scope_names, log_table in log_factors]
        return MarkovNetwork(factors, states)
    conditionals = []
    for (*parents, child), log_table in log_factors:
        conditionals.append(CPT(child, states[child], _normalize_rows(log_table), parents))
    return BayesianNetwork([conditionals[index] for index in rng.permutation(variables)])


def build_random_hybrid_network(seed: int, discrete_count: int = 3, continuous_count: int = 7) -> BayesianNetwork:
    """Generate a network of Gaussian variables x0, x1, ..., some of which have discrete parents among d0, d1, ...."""
    rng = np.random.default_rng(seed)
    conditionals: list[Any] = []
    sizes = {f"d{index}": int(rng.integers(2, 4)) for index in range(discrete_count)}
    for variable_index, (name, size) in enumerate(sizes.items()):
        parents = [candidate for candidate in list(sizes)[:variable_index] if rng.random() < 0.5]
        table = rng.dirichlet([2] * size, [sizes[parent] for parent in parents])
        conditionals.append(CPT(name, range(size), table, parents))
    for variable_index in range(continuous_count):
        parents = [f"x{index}" for index in range(variable_index) if rng.random() < 0.35]
        continuous_parent_count = len(parents)
        parents += [candidate for candidate in sizes if rng.random() < 0.25]
        rng.shuffle(parents)
        table_shape = [sizes[parent] for parent in parents if parent in sizes]
        intercept = rng.normal(size=table_shape)
        weights = rng.normal(size=(continuous_parent_count, *table_shape))
        sd = rng.uniform(0.3, 2, table_shape)
        conditionals.append(Gaussian(f"x{variable_index}", parents, sd=sd, intercept=intercept, weights=weights))
    return BayesianNetwork(conditionals[index] for index in rng.permutation(len(conditionals)))


def random_evidence(model: Model, seed: int, share: float = 0.35) -> dict[Name, Any]:
    """Generate evidence that consists of labels, `OneOf` sets and `Likelihood` weights.

    Parameters
    ----------
    model : Model
        The model whose discrete variables are observed.
    seed : int
        The seed of the random number generator.
    share : float, default 0.35
        The probability that each variable gets evidence.

    Returns
    -------
    dict
        The evidence, which may have probability zero.
    """
    rng = np.random.default_rng(seed)
    evidence: dict[Name, Any] = {}
    for name, labels in model.states.items():
        sampled_labels = [labels[code] for code in rng.integers(len(labels), size=2)]
        likelihood = Likelihood(3 * rng.random(len(labels)))
        # A single label is listed twice, so that half of the evidence is hard.
        candidate_values = [sampled_labels[0], sampled_labels[0], OneOf(sampled_labels), likelihood]
        if rng.random() < share:
            evidence[name] = candidate_values[rng.integers(len(candidate_values))]
    return evidence


def generate_hybrid_scenarios() -> Iterator[tuple[BayesianNetwork, dict[Name, Any]]]:
    """Yield Gaussian networks, alternately without and with discrete parents."""
    for seed in range(4):
        model = build_random_hybrid_network(seed, discrete_count=3 * (seed % 2))
        evidence: dict[Name, Any] = {"x6": 0.5, "x2": -1.0}
        if seed == 3:
            evidence["d0"] = 1
        yield model, evidence


def generate_extreme_scenarios() -> Iterator[Scenario]:
    """Yield models whose weights, or the ratios within an intermediate product, exceed the range of floats."""
    for seed in range(4):
        model = random_model(seed, directed=seed % 2 == 0, spread=300)
        evidence = random_evidence(model, seed, share=0 if seed < 2 else 0.35)
        yield model, {name: value for name, value in evidence.items() if isinstance(value, str)}
    yield from build_range_scenarios().values()


def build_range_scenarios() -> dict[str, Scenario]:
    """Return a minimal model for each way in which a computation can leave the range of floats."""
    overflowing_factors = [Factor.from_energy(pair, [[-900, -899], [-899, -900]]) for pair in pairwise("ABC")]
    # The first four factors make the second state underflow, and the last four cancel them.
    canceling_weights = [[1, 1e-200]] * 4 + [[0.3, 0.7]] + [[1e-200, 1]] * 4
    canceling_factors = [Factor(["A"], weights) for weights in canceling_weights]
    return {
        "underflow": (MarkovNetwork([Factor.from_energy(["A"], [5000, 5001])]), {}),
        "overflow": (MarkovNetwork(overflowing_factors), {"A": 0}),
        "cancellation": (MarkovNetwork([*canceling_factors, Factor(["A", "B"], [[1, 2], [3, 4]])]), {}),
        "rare-state": (MarkovNetwork([*canceling_factors[:4], Factor(["A", "B"], np.eye(2))]), {"B": 1}),
    }


def generate_queries(model: Model, evidence: dict[Name, Any]) -> Iterator[queries.Query[Any]]:
    """Yield the built-in queries that enumeration can answer, about the first and the last variable of `model`."""
    yield from generate_single_queries(model, evidence)
    yield from generate_frame_queries(model, evidence)


def generate_single_queries(model: Model, evidence: dict[Name, Any]) -> Iterator[queries.Query[Any]]:
    """Yield the queries with one set of evidence."""
    last_name = model.variables[-1]
    target_names = list(dict.fromkeys([last_name, model.variables[0]]))
    yield queries.Marginals(evidence)
    yield queries.Marginals(evidence, [last_name])
    yield queries.Marginals(evidence, target_names)
    yield queries.Joint(target_names, evidence)
    yield queries.LogPartition(evidence)
    yield queries.LogEvidence(evidence)
    yield queries.MPE(evidence)
    yield queries.Top(5, evidence)
    yield queries.MarginalMAP(target_names, evidence)
    yield queries.Sample(SAMPLE_DRAW_COUNT, evidence, seed=0)
    yield queries.ExpectedCounts(evidence)


def generate_frame_queries(model: Model, evidence: dict[Name, Any]) -> Iterator[queries.Query[Any]]:
    """Yield the queries about a frame with repeated rows, one of which has the labels of the evidence."""
    import pandas as pd

    hard_evidence = {name: value for name, value in evidence.items() if isinstance(value, str | int)}
    first_name = model.variables[0]
    rows = [hard_evidence, {}, {first_name: model.states[first_name][0]}]
    frame = pd.DataFrame(rows * 2, dtype=object)
    yield queries.PredictProba(frame, model.variables[-1], "nan")
    yield queries.LogLikelihood(frame)
    yield queries.RowCounts(frame, [1, 2, 0, 0.5, 1, 0])


def _normalize_rows(log_table: Floats) -> Floats:
    """Convert log weights to probabilities along the last axis, without underflow of a positive weight."""
    weights = np.exp(log_table - log_table.max(axis=-1, keepdims=True))
    weights[(weights < _MIN_POSITIVE_WEIGHT) & (log_table > -np.inf)] = _MIN_POSITIVE_WEIGHT
    return weights / weights.sum(axis=-1, keepdims=True)
