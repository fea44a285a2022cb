"""The named models on which plugins are checked, grouped by the property that they test."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import numpy as np

from sepset.data.evidence import Likelihood, OneOf
from sepset.errors import InvalidArgument
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.markov import MarkovNetwork
from sepset.models.pairwise import PairwiseMRF
from sepset.testing import model_builders as builders
from sepset.testing.cases import Case, Observations
from sepset.testing.density_models import build_density_network
from sepset.testing.model_builders import FOREST_EDGES, LOOPY_EDGES, LOOPY_FAMILIES, TREE_EDGES, UNARY_SCOPES
from sepset.testing.scenarios import build_random_hybrid_network, build_range_scenarios, random_model
from sepset.utils.names import suggestion

type _ModelBuilder = Callable[[], Model]

_BINARY = (2,) * 6
_MIXED = (2, 3, 2, 4, 3, 2)
_TRIPLES: builders.Scopes = [(2, 0, 1), (3, 1), (5, 3, 4), (0, 5), (4, 2)]
_WEAK_COUPLING = 0.2
_STRONG_COUPLING = 3.0


def _pairwise(*arguments: object, **options: object) -> _ModelBuilder:
    return partial(builders.build_pairwise_model, *arguments, **options)  # type: ignore[arg-type]


def _build_copy_network() -> BayesianNetwork:
    """Build a network in which pruning for the first or the last variable would remove a contradiction."""
    isolated_cpt = CPT("Apart", [0, 1], [0.5, 0.5])
    root_cpt = CPT("A", [0, 1], [0.5, 0.5])
    copy_cpt = CPT("B", [0, 1], np.eye(2), ["A"])
    noisy_cpt = CPT("C", [0, 1], [[0.9, 0.1], [0.2, 0.8]], ["B"])
    return BayesianNetwork([isolated_cpt, root_cpt, copy_cpt, noisy_cpt])


def _build_uncolorable_triangle() -> MarkovNetwork:
    """Build a triangle that has no two-coloring, although each constraint is satisfiable."""
    triangle_factors = [Factor(pair, 1 - np.eye(2)) for pair in pairwise("ABCA")]
    return MarkovNetwork([Factor(["First"], [1, 2]), *triangle_factors, Factor(["Last"], [1, 2])])


def _build_forbidden_label_grid() -> PairwiseMRF:
    """Build a ferromagnetic grid whose first variable cannot take the label 1."""
    unary_energy = np.random.default_rng(0).normal(size=(2, 2, 2))
    unary_energy[0, 0, 1] = np.inf
    return PairwiseMRF.grid(unary_energy, 1 - np.eye(2))


def _build_range_model(name: str) -> Model:
    model, _ = build_range_scenarios()[name]
    return model


_BUILDERS_BY_GROUP: dict[str, dict[str, _ModelBuilder]] = {
    "ordinary": {
        "markov": partial(random_model, 1),
        "bayesian": partial(random_model, 2, directed=True),
        "markov-binary": partial(builders.build_markov_network, 0, _TRIPLES, _BINARY),
        "markov-pairwise": partial(builders.build_markov_network, 1, LOOPY_EDGES, _MIXED),
        "markov-tree": partial(builders.build_markov_network, 2, TREE_EDGES, _MIXED),
        "markov-independent": partial(builders.build_markov_network, 3, [(1,), (4,)], _MIXED),
        "bayesian-binary": partial(builders.build_bayesian_network, 4, LOOPY_FAMILIES, _BINARY),
        "bayesian-polytree": partial(builders.build_bayesian_network, 5, builders.POLYTREE_FAMILIES, _MIXED),
        "bayesian-independent": partial(builders.build_bayesian_network, 6, UNARY_SCOPES, _BINARY),
        "noisy-or": partial(builders.build_compact_network, 7, has_only_noisy_or=True),
        "compact-conditionals": partial(builders.build_compact_network, 8),
        "log-linear": partial(builders.build_log_linear_model, 9),
        "chain-graph": partial(builders.build_chain_graph, 10),
    },
    "pairwise": {
        "ising-grid": _pairwise(0, (3, 3), "ising"),
        "potts-graph": _pairwise(1, LOOPY_EDGES, "potts", 3),
        "full-grid": _pairwise(2, (2, 3), "full", 3),
        "ising-graph": _pairwise(3, LOOPY_EDGES, "ising"),
        "ising-tree": _pairwise(4, TREE_EDGES, "ising"),
        "ising-grid-without-field": _pairwise(5, (3, 3), "uniform-ising", field_sd=0),
        "ising-cube": _pairwise(6, (2, 2, 2), "uniform-ising"),
        "potts-grid": _pairwise(7, (3, 2), "uniform-potts", 3),
        "potts-diagonal-grid": _pairwise(8, (2, 3), "uniform-potts", neighbours=8),
        "spin-glass-grid": _pairwise(9, (2, 4), "spin-glass"),
        "attractive-graph": _pairwise(10, LOOPY_EDGES, "attractive"),
        "truncated-grid": _pairwise(11, (2, 2), "truncated", 5),
        "shared-table-graph": _pairwise(12, [*LOOPY_EDGES, (1, 3)], "shared", 3),
        "full-tree": _pairwise(13, TREE_EDGES, "full"),
    },
    "weak-couplings": {
        "weak-ising-grid": _pairwise(20, (3, 3), "uniform-ising", coupling=_WEAK_COUPLING),
        "weak-potts-graph": _pairwise(21, LOOPY_EDGES, "potts", 3, _WEAK_COUPLING),
        "weak-full-grid": _pairwise(22, (2, 3), "full", coupling=_WEAK_COUPLING),
        "weak-markov": partial(builders.build_markov_network, 23, _TRIPLES, _MIXED, spread=0.07),
        "weak-bayesian": partial(builders.build_bayesian_network, 24, builders.TREE_FAMILIES, _BINARY, spread=0.3),
        "weak-log-linear": partial(builders.build_log_linear_model, 25, scale=0.15),
    },
    "strong-couplings": {
        "strong-ising-grid": _pairwise(30, (3, 3), "ising", coupling=_STRONG_COUPLING, field_sd=0.3),
        "strong-potts-graph": _pairwise(31, LOOPY_EDGES, "potts", 3, _STRONG_COUPLING, field_sd=0.3),
        "strong-spin-glass": _pairwise(32, LOOPY_EDGES, "spin-glass", coupling=_STRONG_COUPLING),
        "strong-bayesian": partial(builders.build_bayesian_network, 33, LOOPY_FAMILIES, _MIXED, spread=3),
    },
    "zeros": {
        "markov-with-zeros": partial(random_model, 3, zeros=0.35),
        "bayesian-with-zeros": partial(random_model, 4, directed=True, zeros=0.35),
        "binary-with-zeros": partial(builders.build_markov_network, 40, _TRIPLES, _BINARY, zeros=0.25),
        "tree-with-zeros": partial(builders.build_markov_network, 41, TREE_EDGES, _MIXED, zeros=0.35),
        "independent-with-zeros": partial(builders.build_markov_network, 42, UNARY_SCOPES, _MIXED, zeros=0.35),
        "coloring-grid": _pairwise(43, (2, 3), "coloring", 3),
    },
    "disconnected": {
        "disconnected-markov": partial(random_model, 5, variables=7, parts=3),
        "disconnected-bayesian": partial(random_model, 0, directed=True, variables=7, parts=3),
        "potts-forest": _pairwise(50, FOREST_EDGES, "potts"),
        "unused-variable": partial(builders.build_model_with_unused_variable, 51),
    },
    "extreme-weights": {
        "extreme-bayesian": partial(random_model, 2, directed=True, spread=300),
        "extreme-markov": partial(random_model, 3, spread=300),
        "extreme-ising-grid": _pairwise(60, (2, 3), "ising", coupling=400, field_sd=600),
        **{name: partial(_build_range_model, name) for name in ("underflow", "overflow", "cancellation", "rare-state")},
    },
    "impossible-evidence": {
        "bayesian-copy": _build_copy_network,
        "markov-copy": lambda: _build_copy_network().to_markov(),
        "uncolorable-triangle": _build_uncolorable_triangle,
        "forbidden-label-grid": _build_forbidden_label_grid,
    },
    "plates": {
        "hidden-markov": partial(builders.build_hidden_markov_model, 0),
        "long-hidden-markov": partial(builders.build_hidden_markov_model, 1, step_count=4),
        "crossed-plates": partial(builders.build_crossed_plates, 2),
    },
    "continuous": {
        "gaussian": partial(build_random_hybrid_network, 0, discrete_count=0),
        "hybrid": partial(build_random_hybrid_network, 1),
        "small-hybrid": partial(build_random_hybrid_network, 3, discrete_count=2, continuous_count=4),
        "gaussian-hidden-markov": partial(builders.build_hidden_markov_model, 4, has_gaussian_output=True),
        "density-leaves": partial(build_density_network, 5, has_numeric_parents=False),
        "density-chain": partial(build_density_network, 6, has_numeric_parents=True),
    },
    "large": {
        "large-ising-grid": _pairwise(70, (4, 17), "uniform-ising", coupling=0.5),
        "many-states": partial(builders.build_markov_network, 71, [(0, 1)], (2, 300)),
    },
}


def _list_fixed_evidence() -> dict[str, list[Observations]]:
    """Return the evidence of the models for which it is not drawn at random."""
    evidence_by_name = {name: [evidence] for name, (_, evidence) in build_range_scenarios().items()}
    evidence_by_name["bayesian-copy"] = [{"A": 0, "B": 1}, {"A": OneOf([0]), "B": Likelihood([0, 2])}]
    evidence_by_name["markov-copy"] = [{"A": 1, "B": 0}]
    evidence_by_name["uncolorable-triangle"] = [{}]
    evidence_by_name["forbidden-label-grid"] = [{0: 1}]
    return evidence_by_name


GROUP_NAMES = tuple(_BUILDERS_BY_GROUP)


_NAMING_BUILDERS: dict[str, _ModelBuilder] = {
    "unsorted-labels": partial(builders.build_named_network, ["Z", "B", "M"], ["yes", "maybe", "no"]),
    "integer-names": partial(builders.build_named_network, [10, 2, 0], [2, 0, 1]),
    "names-with-spaces": partial(builders.build_named_network, ["Blood type", "x-ray", "2nd"], ["<5", "5 to 9", "9+"]),
    "non-ascii-names": partial(builders.build_named_network, ["Größe", "年齢", "é"], ["très", "β", "ñ"]),
    "punctuated-names": partial(builders.build_named_network, ["a,b", "c;d", "(e)"], ["&<x>", "it's", "# {y}"]),
    "quoted-names": partial(builders.build_named_network, ['"a"', "b\\", "c//"], ['say "no"', "\\n", "%"]),
    "keyword-names": partial(builders.build_named_network, ["table", "node", "None"], ["default", "nan", "true"]),
}


@cache
def list_cases() -> tuple[Case, ...]:
    """Return a case for each model on which backends are checked. The cases cache their reference results."""
    fixed_evidence = _list_fixed_evidence()
    cases: list[Case] = []
    for group, builders_by_name in _BUILDERS_BY_GROUP.items():
        for name, builder in builders_by_name.items():
            cases.append(Case(name, group, _format_source(name), builder, len(cases), fixed_evidence.get(name)))
    return tuple(cases)


def list_naming_cases() -> list[Case]:
    """Return cases whose names and labels a file format must quote or order with care."""
    return [Case(name, "names", _format_source(name), builder, 0) for name, builder in _NAMING_BUILDERS.items()]


def _format_source(name: str) -> str:
    return f"sepset.testing.build_model({name!r})"


def build_model(name: str) -> Model:
    """Build one of the kit's models, to reproduce a failure.

    Parameters
    ----------
    name : str
        The name that a failure message or a report gives.

    Returns
    -------
    Model
        A new copy of the model.

    Raises
    ------
    InvalidArgument
        If the kit has no model of this name.

    Examples
    --------
    >>> from sepset.testing import build_model
    >>> build_model("ising-grid").shape
    (3, 3)
    """
    cases_by_name = {case.name: case for case in (*list_cases(), *list_naming_cases())}
    if not isinstance(name, str) or name not in cases_by_name:
        hint = suggestion(name, list(cases_by_name))
        raise InvalidArgument(f"name must be one of {', '.join(cases_by_name)}, but got {name!r}.{hint}")
    return cases_by_name[name].build_model()
