"""Models, frames and assertions that several test modules share."""

import json
import pickle
from itertools import pairwise

import numpy as np

import sepset as ss
from sepset.testing import random_evidence, random_model
from sepset.testing.comparisons import assert_matches_reference

EXACT_BACKENDS = ["enumeration", "elimination", "junction-tree"]
COMPILED_BACKENDS = EXACT_BACKENDS[1:]


def build_copy_model():
    """Build a chain of a uniform binary variable A, its deterministic copy B, and a noisy child C."""
    return ss.BayesianNetwork(
        [
            ss.CPT("A", [0, 1], [0.5, 0.5]),
            ss.CPT("B", [0, 1], np.eye(2), ["A"]),
            ss.CPT("C", [0, 1], [[0.9, 0.1], [0.2, 0.8]], ["B"]),
        ]
    )


def build_conflicting_evidence_scenario():
    """Build a naive Bayes model with 1,000 children, and evidence whose two halves favor opposite classes."""
    children = [ss.CPT(child, [0, 1], [[0.9, 0.1], [0.1, 0.9]], ["class"]) for child in range(1000)]
    model = ss.BayesianNetwork([ss.CPT("class", [0, 1], [0.3, 0.7]), *children])
    return model, {child: child // 500 for child in range(1000)}


def build_long_chain():
    """Build a chain of 1,000 binary variables, whose partition function overflows a float."""
    return ss.MarkovNetwork([ss.Factor(pair, [[2, 1], [1, 2]]) for pair in pairwise(range(1000))])


def build_random_grid(side, state_count=2, energy_sd=1.0):
    """Build a square Markov network with normally distributed pairwise energies."""
    rng = np.random.default_rng(side)
    variable_grid = np.arange(side * side).reshape(side, side)
    factors = []
    for row_or_column in (*variable_grid, *variable_grid.T):
        for edge in pairwise(row_or_column):
            factors.append(ss.Factor.from_energy(edge, rng.normal(0, energy_sd, (state_count, state_count))))
    return ss.MarkovNetwork(factors)


def build_ising_model(side, coupling, field=0.0):
    """Build a ferromagnetic Ising model on a square grid."""
    return ss.PairwiseMRF.grid(np.full((side, side, 2), [0, -field]), [[-coupling, coupling], [coupling, -coupling]])


def build_spin_glass(side, max_coupling, seed=0):
    """Build an Ising model on a square grid, with couplings uniform between -`max_coupling` and `max_coupling`."""
    rng = np.random.default_rng(seed)
    couplings = [rng.uniform(-max_coupling, max_coupling, shape) for shape in ((side - 1, side), (side, side - 1))]
    unary_energies = rng.uniform(-0.5, 0.5, (side, side, 1)) * [1, -1]
    return ss.PairwiseMRF.grid(unary_energies, [[1, -1], [-1, 1]], couplings)


def build_xor_model():
    """Build a network of a uniform binary variable, two copies of it, and their XOR."""
    copy_cpts = [ss.CPT(name, [0, 1], np.eye(2), ["coin"]) for name in "ab"]
    xor_cpt = ss.CPT("xor", [0, 1], [[1, 0], [0, 1], [0, 1], [1, 0]], ["a", "b"])
    return ss.BayesianNetwork([ss.CPT("coin", [0, 1], [0.5, 0.5]), *copy_cpts, xor_cpt])


def generate_loopy_scenarios(scenario_count, variable_count=14, **model_options):
    """Yield random models whose treewidth exceeds the smallest mini-buckets, with evidence of nonzero probability."""
    for seed in range(scenario_count):
        model = random_model(seed, directed=seed % 2 == 0, variables=variable_count, **model_options)
        evidence = random_evidence(model, seed, share=0.2)
        is_possible = ss.infer(model).log_partition(evidence) > -np.inf
        yield model, evidence if is_possible else {}


def build_random_chain_graph(seed, join_probability, variable_count=6):
    """Build a chain graph in which each variable joins its predecessor's component with `join_probability`."""
    rng = np.random.default_rng(seed)
    conditionals = []
    component_ids = np.cumsum(rng.random(variable_count) >= join_probability)
    sizes = rng.integers(2, 4, variable_count)
    for component_id in np.unique(component_ids):
        members = np.flatnonzero(component_ids == component_id).tolist()
        edges = []
        for member in members:
            edges += [(predecessor, member) for predecessor in range(member) if rng.random() < 0.4]
        if join_probability:
            scopes = [*edges, *([member] for member in members)]
            factors = [ss.Factor(scope, rng.uniform(0.1, 2, sizes[list(scope)])) for scope in scopes]
            conditionals.append(ss.Component(members, factors))
        else:
            child = members[0]
            parents = [parent for parent, _ in edges]
            table = rng.dirichlet([2] * sizes[child], sizes[parents])
            conditionals.append(ss.CPT(child, range(sizes[child]), table, parents))
    return ss.ChainGraph(conditionals)


def build_serialized_copies(model):
    """Return copies of `model` after round trips through pickle and through JSON."""
    return [pickle.loads(pickle.dumps(model)), ss.from_data(json.loads(json.dumps(model.to_data())))]


def assert_same_answers(model, reference, evidence=None, **options):
    """Assert that every exact query on `model` matches enumeration on the model `reference`."""
    inference = ss.infer(model, **options)
    reference_inference = ss.infer(reference, "enumeration")
    names = list(model.variables)
    queries = [
        ss.queries.Marginals(evidence),
        ss.queries.Marginals(evidence, names[::-2]),
        ss.queries.LogEvidence(evidence),
        ss.queries.Joint(names[-2:], evidence),
        ss.queries.MPE(evidence),
        ss.queries.Top(3, evidence),
        ss.queries.MarginalMAP(names[:2], evidence),
        ss.queries.Sample(3000, evidence, 0),
    ]
    for query in queries:
        assert_matches_reference(query, inference.run(query), reference_inference)


def sample_frame(model, row_count, missing_fraction=0.0, seed=0):
    """Sample rows from `model`, and replace each cell by a missing value with probability `missing_fraction`."""
    frame = ss.infer(model).sample(row_count, seed=seed)
    if not missing_fraction:
        return frame
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < missing_fraction)


def compute_total_log_likelihood(model, frame, weights=1):
    """Compute the weighted log-likelihood by inference, which shares no code with the E-step of a fit."""
    return float(np.sum(weights * ss.infer(model).log_likelihood(frame).to_numpy()))
