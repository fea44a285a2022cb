"""Seeded builders of small models of each built-in class."""

from itertools import pairwise
from typing import Any

import numpy as np

from sepset.chain_graph import ChainGraph, Component
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.compact_conditionals import Deterministic, NoisyMax, NoisyOr
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.features import Feature
from sepset.models.gaussian import Gaussian
from sepset.models.loglinear import LogLinear
from sepset.models.markov import MarkovNetwork
from sepset.models.pairwise import PairwiseMRF
from sepset.models.plates import Plate
from sepset.utils.typing import Floats

type Scopes = list[tuple[int, ...]]

# The edges are unsorted and point in both directions, so that a backend cannot rely on an order.
LOOPY_EDGES: Scopes = [(3, 1), (0, 1), (2, 0), (1, 2), (4, 5), (2, 3), (4, 3), (5, 0), (1, 4)]
TREE_EDGES: Scopes = [(3, 1), (0, 1), (4, 5), (1, 2), (4, 3)]
FOREST_EDGES: Scopes = [(3, 1), (0, 4), (5, 1)]
# In a Bayesian network, each scope is the parents and then the child.
LOOPY_FAMILIES: Scopes = [(0,), (0, 1), (0, 2), (2, 1, 3), (3, 0, 4), (2, 4, 5)]
POLYTREE_FAMILIES: Scopes = [(0,), (1,), (1, 0, 2), (2, 3), (2, 4), (4, 5)]
TREE_FAMILIES: Scopes = [(0,), (0, 1), (0, 2), (2, 3), (2, 4), (4, 5)]
UNARY_SCOPES: Scopes = [(index,) for index in range(6)]


def build_pairwise_model(
    seed: int,
    layout: tuple[int, ...] | Scopes,
    table_type: str,
    label_count: int = 2,
    coupling: float = 0.8,
    field_sd: float = 0.7,
    **grid_options: Any,
) -> PairwiseMRF:
    """Build a `PairwiseMRF` on a grid of the shape `layout`, or on six variables with the edges `layout`.

    `coupling` is the typical range of an edge's energies, and `field_sd` the standard deviation of a unary energy.
    """
    rng = np.random.default_rng(seed)
    shape = layout if isinstance(layout, tuple) else (6,)
    unary_energy = rng.normal(0, field_sd, (*shape, label_count))
    if not isinstance(layout, tuple):
        pair_energy, weights = _draw_pair_terms(rng, table_type, label_count, len(layout))
        edges = np.array(layout, np.int64).reshape(-1, 2)
        return PairwiseMRF(unary_energy, edges, pair_energy, coupling * weights)
    edges = PairwiseMRF.grid(unary_energy, np.eye(label_count), **grid_options).edges
    pair_energy, weights = _draw_pair_terms(rng, table_type, label_count, len(edges))
    if np.ndim(weights) == 0 or grid_options:
        return PairwiseMRF.grid(unary_energy, pair_energy, coupling, **grid_options)
    axis_shapes = np.array(shape) - np.eye(len(shape), dtype=int)
    axis_weights = np.split(coupling * weights, np.cumsum(axis_shapes.prod(axis=1))[:-1])
    return PairwiseMRF.grid(unary_energy, pair_energy, list(map(np.reshape, axis_weights, axis_shapes, strict=True)))


def _draw_pair_terms(
    rng: np.random.Generator, table_type: str, label_count: int, edge_count: int
) -> tuple[Floats, Any]:
    """Return the pair energies of a type of table, and their weights: a number, or one for each edge."""
    potts_table = 1 - np.eye(label_count)
    positive_weights = rng.uniform(0.6, 1.4, edge_count)
    distances = np.abs(np.subtract.outer(range(label_count), range(label_count)))
    random_tables = rng.normal(0, 0.7, (edge_count, label_count, label_count))
    terms_by_type: dict[str, tuple[Floats, Any]] = {
        "ising": (potts_table - 0.5, positive_weights),
        "uniform-ising": (potts_table - 0.5, 1.0),
        "spin-glass": (potts_table - 0.5, positive_weights * rng.choice([-1, 1], edge_count)),
        "potts": (potts_table, positive_weights),
        "uniform-potts": (potts_table, 1.0),
        "truncated": (np.minimum(distances, 2) / 2, positive_weights),
        "attractive": (potts_table * rng.uniform(0.1, 1.9, random_tables.shape), 1.0),
        "shared": (random_tables.sum(axis=0) / np.sqrt(max(edge_count, 1)), positive_weights),
        "full": (random_tables, 1.0),
        "coloring": (np.where(distances == 0, np.inf, distances / 2), positive_weights),
    }
    return terms_by_type[table_type]


def build_markov_network(
    seed: int, scopes: Scopes, sizes: tuple[int, ...], spread: float = 0.8, zeros: float = 0
) -> MarkovNetwork:
    """Build a network with a unary factor for each variable and a factor for each scope.

    The log weights of the scopes' factors have the standard deviation `spread`. A fraction `zeros` of them is -inf.
    """
    rng = np.random.default_rng(seed)
    factors = [Factor.from_energy([f"v{index}"], rng.normal(0, 0.7, size)) for index, size in enumerate(sizes)]
    for scope in scopes:
        energies = rng.normal(0, spread, [sizes[index] for index in scope])
        energies[rng.random(energies.shape) < zeros] = np.inf
        energies.flat[-1] = 0  # keeps one assignment possible
        factors.append(Factor.from_energy([f"v{index}" for index in scope], energies))
    return MarkovNetwork(factors)


def build_bayesian_network(seed: int, families: Scopes, sizes: tuple[int, ...], spread: float = 1) -> BayesianNetwork:
    """Build a network in which the parents change a log probability with the standard deviation `spread`."""
    rng = np.random.default_rng(seed)
    conditionals = []
    for family in families:
        *parents, child = [f"v{index}" for index in family]
        shape = [sizes[index] for index in family]
        weights = np.exp(rng.normal(0, 0.7, shape[-1]) + rng.normal(0, spread, shape))
        conditionals.append(CPT(child, range(shape[-1]), weights / weights.sum(axis=-1, keepdims=True), parents))
    return BayesianNetwork(conditionals[index] for index in rng.permutation(len(conditionals)))


def build_log_linear_model(seed: int, scale: float = 1) -> LogLinear:
    """Build a model with loops, whose features share their tables among scopes and have weights of both signs."""
    rng = np.random.default_rng(seed)
    edges = list(pairwise("ABCDA"))
    features = [
        Feature.equality(edges, weight=-0.8 * scale, name="agree"),
        Feature.indicator(edges[:3], [1, 0], weight=0.6 * scale, name="falls"),
        Feature(["E", "C", "A"], rng.normal(size=(3, 2, 2)), weight=0.5 * scale, name="triple"),
        Feature([["A"], ["D"]], [0, 1], weight=-0.7, name="bias"),
        Feature(["E"], rng.normal(size=3), name="prior"),
    ]
    return LogLinear(features, states={name: range(3 if name == "E" else 2) for name in "ABCDE"})


def build_compact_network(seed: int, has_only_noisy_or: bool = False) -> BayesianNetwork:
    """Build a network of noisy-OR conditionals with shared causes, and optionally a noisy-MAX and a function."""
    rng = np.random.default_rng(seed)
    binary = ["no", "yes"]
    causes = ["Flu", "Cold", "Allergy", "Smoke"]
    conditionals: list[Any] = [CPT(name, binary, rng.dirichlet([6, 4])) for name in causes]
    conditionals.append(NoisyOr("Fever", binary, causes, rng.uniform(0.2, 0.8, 4).tolist(), leak=0.05))
    conditionals.append(NoisyOr("Sneeze", binary, causes[2::-1], rng.uniform(0.2, 0.8, 3).tolist(), leak=0.1))
    if not has_only_noisy_or:
        effects = [{"yes": rng.dirichlet([3, 3, 3]).tolist()} for _ in range(2)]
        conditionals.append(NoisyMax("Cough", ["none", "mild", "bad"], ["Smoke", "Flu"], effects))
        conditionals.append(Deterministic("Ill", binary, max, ["Fever", "Sneeze"]))
    return BayesianNetwork(conditionals)


def build_chain_graph(seed: int) -> ChainGraph:
    """Build a chain graph with two parents, a component that has a loop, and a child."""
    rng = np.random.default_rng(seed)
    sizes = {"A": 2, "B": 3, "C": 2, "D": 3, "E": 2}
    factors = [
        Factor([first, second], rng.uniform(0.2, 2, (sizes[first], sizes[second])))
        for first, second in map(tuple, ["AC", "DB", "CD", "DE", "EC"])
    ]
    roots = [CPT(name, range(sizes[name]), rng.dirichlet([3] * sizes[name])) for name in "AB"]
    child = CPT("F", range(2), rng.dirichlet([2, 2], (2, 2)), ["E", "A"])
    return ChainGraph([*roots, Component(["C", "D", "E"], factors), child])


def build_hidden_markov_model(seed: int, step_count: int = 3, has_gaussian_output: bool = False) -> BayesianNetwork:
    """Build a hidden Markov model with three states, whose time steps share their tables."""
    rng = np.random.default_rng(seed)
    initial_probabilities, *transition_rows = rng.dirichlet([1, 1, 1], 4)
    transition = CPT("State", list("abc"), transition_rows, ["State[t-1]"])
    emission: Any = CPT("Sign", list("xy"), rng.dirichlet([1, 1], 3), ["State"])
    if has_gaussian_output:
        emission = Gaussian("Level", ["State"], intercept=rng.normal(0, 1.5, 3), sd=rng.uniform(0.5, 1.5, 3))
    initial_distribution = CPT("State", list("abc"), initial_probabilities)
    return BayesianNetwork([Plate("t", step_count, [transition, emission], first=[initial_distribution])])


def build_crossed_plates(seed: int) -> BayesianNetwork:
    """Build a network with a grade for each pair of a student and a course, which has a loop."""
    rng = np.random.default_rng(seed)
    ability = CPT("Ability", ["low", "high"], rng.dirichlet([4, 4]))
    difficulty = CPT("Difficulty", ["easy", "hard"], rng.dirichlet([4, 4]))
    grade = CPT("Grade", ["fail", "pass"], rng.dirichlet([2, 2], (2, 2)), ["Ability", "Difficulty"])
    return BayesianNetwork([Plate("s", 2, [ability, Plate("c", 2, [grade])]), Plate("c", 2, [difficulty])])


def build_model_with_unused_variable(seed: int) -> Model:
    """Build a network with a variable that is in no factor, one with a single state, and a repeated factor."""
    rng = np.random.default_rng(seed)
    repeated_factor = Factor(["B", "A"], rng.uniform(0.2, 2, (3, 2)))
    factors = [repeated_factor, Factor(["A", "Constant"], [[1], [3]]), repeated_factor]
    return MarkovNetwork(factors, states={"Unused": ["x", "y", "z"]})


def build_named_network(names: list[Any], labels: list[Any]) -> BayesianNetwork:
    """Build a triangle of three variables with these names, each of which has these labels."""
    rng = np.random.default_rng(0)
    conditionals = []
    for index, name in enumerate(names):
        table = rng.dirichlet([2] * len(labels), [len(labels)] * index)
        conditionals.append(CPT(name, labels, table, names[:index][::-1]))
    return BayesianNetwork(conditionals)
