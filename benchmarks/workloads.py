"""Models, evidence and frames for the benchmarks. Without the data directory, the networks are generated."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import sepset as ss
from sepset import benchmarking
from sepset.benchmarking import generate_hmm as generate_hmm
from sepset.benchmarking import generate_hmm_tables as generate_hmm_tables
from sepset.benchmarking import generate_markov_grid as generate_markov_grid
from sepset.benchmarking import generate_network as generate_network
from sepset.benchmarking import generate_pairwise_grid as generate_pairwise_grid
from sepset.benchmarking import generate_sparse_gaussian as generate_sparse_gaussian
from sepset.plugin import unpacked

DATA_DIRECTORY = Path(os.environ.get("SEPSET_DATA", Path(__file__).parents[2] / "shared" / "data"))
GENERATED_NETWORKS = {"generated-small": (30, 4), "generated-medium": (200, 8), "generated-large": (800, 12)}
"""The arguments of `generate_network` for each name."""
STUDENT_SCRIPT = "import sepset as ss; ss.infer(ss.examples.student()).marginals({'L': 'l0', 'S': 's1'})['I']['i1']"


def list_network_names() -> list[str]:
    paths = (DATA_DIRECTORY / "bn" / "discrete").glob("*.bif.gz")
    published_names = sorted(path.name.split(".")[0] for path in paths)
    return published_names or list(GENERATED_NETWORKS)


def find_network_path(name: str) -> Path:
    return next((DATA_DIRECTORY / "bn").glob(f"*/{name}.bif.gz"))


@cache
def load_network(name: str) -> ss.BayesianNetwork:
    if name in GENERATED_NETWORKS:
        return generate_network(*GENERATED_NETWORKS[name])
    model = ss.read(find_network_path(name))
    assert isinstance(model, ss.BayesianNetwork)
    return model


def copy_network(model: ss.BayesianNetwork) -> ss.BayesianNetwork:
    """Return a copy that has not been lowered to arrays yet."""
    return ss.BayesianNetwork(model.conditionals.values())


def generate_chain(variable_count: int) -> ss.BayesianNetwork:
    return _build_tree(list(range(variable_count - 1)))


def generate_binary_tree(variable_count: int) -> ss.BayesianNetwork:
    return _build_tree([child // 2 for child in range(variable_count - 1)])


def generate_tree(variable_count: int) -> ss.BayesianNetwork:
    """Return a tree in which each variable's parent is a random earlier variable."""
    return _build_tree(np.random.default_rng(0).integers(np.arange(1, variable_count)).tolist())


def _build_tree(parents: list[int]) -> ss.BayesianNetwork:
    table = [[0.9, 0.1], [0.2, 0.8]]
    children = (ss.CPT(child, [0, 1], table, [parent]) for child, parent in enumerate(parents, 1))
    return ss.BayesianNetwork([ss.CPT(0, [0, 1], [0.5, 0.5]), *children])


def sample_leaf_evidence(model: ss.BayesianNetwork, row_count: int) -> list[dict[Any, Any]]:
    """Draw rows from `model`, and observe each on random leaves: all of them, or a fifth of the variables."""
    rng = np.random.default_rng(0)
    parents = {parent for conditional in model.conditionals.values() for parent in conditional.parents}
    leaves = [name for name in model.variables if name not in parents]
    observed_count = max(min(len(leaves), len(model.variables) // 5), 1)
    evidence_sets = []
    for row in ss.infer(model, "junction-tree").sample(row_count, seed=0).to_dict("records"):
        observed_leaves = [leaves[index] for index in rng.permutation(len(leaves))[:observed_count]]
        evidence_sets.append({leaf: row[leaf] for leaf in observed_leaves})
    return evidence_sets


def sample_three_leaves(model: ss.BayesianNetwork) -> dict[Any, Any]:
    """Return evidence on three leaves, which is likely enough for likelihood weighting."""
    [evidence] = sample_leaf_evidence(model, 1)
    return dict(list(evidence.items())[:3])


def choose_targets(model: ss.BayesianNetwork, evidence_sets: list[dict[Any, Any]]) -> list[Any]:
    """Return a random unobserved variable for each set of evidence."""
    rng = np.random.default_rng(1)
    targets = []
    for evidence in evidence_sets:
        unobserved_names = [name for name in model.variables if name not in evidence]
        targets.append(unobserved_names[rng.integers(len(unobserved_names))])
    return targets


def sample_cases(model: ss.BayesianNetwork, row_count: int, missing_fraction: float) -> Any:
    """Draw a frame from `model`, in which each cell is missing with probability `missing_fraction`."""
    return benchmarking.sample_cases(model, row_count, missing_fraction, "junction-tree")


def generate_spin_glass(side_length: int) -> ss.PairwiseMRF:
    """Return a grid with couplings of +1 or -1, and weak fields. State 0 is the spin -1."""
    rng = np.random.default_rng(side_length)
    edge_shapes = ((side_length - 1, side_length), (side_length, side_length - 1))
    couplings = [rng.choice([-1.0, 1.0], shape) for shape in edge_shapes]
    unary_energy = 0.1 * rng.normal(size=(side_length, side_length, 1)) * [-1, 1]
    return ss.PairwiseMRF.grid(unary_energy, [[1, -1], [-1, 1]], couplings)


def load_continuous_network(name: str) -> ss.BayesianNetwork:
    """Load a Gaussian or conditional Gaussian network of the Bayesian Network Repository."""
    path = next((DATA_DIRECTORY / "bn").glob(f"*/{name}.json*"))
    content = json.loads(unpacked(path))
    if "cpds" in content:
        return ss.BayesianNetwork(_parse_gaussian(variable, node) for variable, node in content["cpds"].items())
    return ss.BayesianNetwork(_parse_hybrid_node(variable, node) for variable, node in content["nodes"].items())


def _parse_gaussian(variable: str, node: dict[str, Any]) -> ss.Gaussian:
    coefficients = node["coefficients"]
    weights = [coefficients[parent][0] for parent in node["parents"]]
    sd = node["variance"][0] ** 0.5
    return ss.Gaussian(variable, node["parents"], intercept=coefficients["(Intercept)"][0], weights=weights, sd=sd)


def _parse_hybrid_node(variable: str, node: dict[str, Any]) -> ss.CPT | ss.Gaussian:
    if node["type"] == "discrete":
        return ss.CPT(variable, node["states"], node["table"], node["parents"])
    parents = node["discrete_parents"] + node["continuous_parents"]
    return ss.Gaussian(variable, parents, intercept=node["intercept"], weights=node["coefficients"], sd=node["sd"])


def generate_diagnosis_network(
    cause_count: int = 500, finding_count: int = 4000, positive_count: int = 10, negative_count: int = 200
) -> tuple[ss.BayesianNetwork, Any]:
    """Return noisy-OR findings of about ten causes each, and evidence whose positive findings share causes."""
    rng = np.random.default_rng(cause_count)
    states = ["no", "yes"]
    priors = rng.uniform(0.001, 0.05, cause_count)
    causes = [ss.CPT(f"c{index}", states, [1 - prior, prior]) for index, prior in enumerate(priors)]
    findings = []
    for index in range(finding_count):
        parents = [f"c{cause}" for cause in rng.choice(cause_count, rng.integers(7, 14), replace=False)]
        findings.append(ss.NoisyOr(f"f{index}", states, parents, rng.uniform(0.1, 0.9, len(parents)), leak=0.01))
    ranked_findings = sorted(findings, key=lambda finding: -len({"c0", "c1"}.intersection(finding.parents)))
    evidence = {finding.variable: "yes" for finding in ranked_findings[:positive_count]}
    evidence |= {finding.variable: "no" for finding in ranked_findings[-negative_count:]}
    return ss.BayesianNetwork(causes + findings), evidence
