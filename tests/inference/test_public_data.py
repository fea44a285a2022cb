"""Published networks against pyAgrum, and competition instances against their published answers."""

import gzip
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from benchmarks.workloads import DATA_DIRECTORY, sample_leaf_evidence
from sepset_plugins.uai import read_evidence

PYAGRUM_UNSUPPORTED_NETWORKS = {"child", "link", "munin1"}
"""pyAgrum cannot read the first network, and needs too many resources for the others."""
TRACTABLE_MAP_INSTANCES = """CSP_12 DBN_11 Grids_30 Pedigree_11 Promedas_69 Promedas_70 ProteinFolding_11
Segmentation_12 Segmentation_13 linkage_16 pdb1ajj pdb1fxd pdb1hoe"""
# Three more Promedas instances fit in memory, but take too long for a test.
TRACTABLE_MMAP_INSTANCES = (
    "Promedas_69 Promedas_70 ProteinFolding_11 Segmentation_12 Segmentation_13 Segmentation_16 Segmentation_19"
)


def list_instance_names(pattern):
    """Return the names of the matching data files, or a placeholder that makes the test skip if there are none."""
    instance_names = [path.name.split(".uai")[0].split(".bif")[0] for path in DATA_DIRECTORY.glob(pattern)]
    return sorted(instance_names) or ["absent"]


def load_instance(data, task, name):
    base_path = data / "uai" / task / f"{name}.uai"
    evidence_path = base_path.with_suffix(".uai.evid")
    inference = ss.infer(ss.read(f"{base_path}.gz"), memory_limit=4e9)
    evidence = read_evidence(evidence_path) if evidence_path.exists() else {}
    return inference, evidence, base_path


def read_companion_tokens(base_path, suffix):
    return base_path.with_suffix(f".uai.{suffix}").read_text().split()[1:]


def read_reference_value(data, task, name, column):
    return pd.read_csv(data / "uai" / task / "reference.csv", index_col="name").loc[name, column]


@pytest.mark.parametrize("name", list_instance_names("bn/*/*.bif.gz"))
def test_marginals_match_pyagrum_on_repository_networks(data, name, tmp_path):
    path = next(data.glob(f"bn/*/{name}.bif.gz"))
    model = ss.read(path)
    [evidence] = sample_leaf_evidence(model, 1)
    marginals = ss.infer(model, "junction-tree", memory_limit=2e9).marginals(evidence)
    assert_allclose(ss.infer(model, "elimination").marginals(evidence).flat, marginals.flat, rtol=1e-9, atol=1e-290)
    if name in PYAGRUM_UNSUPPORTED_NETWORKS:
        return
    pyagrum = pytest.importorskip("pyagrum")
    (tmp_path / "network.bif").write_bytes(gzip.decompress(path.read_bytes()))
    network = pyagrum.loadBN(str(tmp_path / "network.bif"))
    for variable in model.variables:
        network.cpt(variable).normalizeAsCPT()
    pyagrum_inference = pyagrum.LazyPropagation(network)
    pyagrum_inference.setEvidence(
        {variable: model.states[variable].index(label) for variable, label in evidence.items()}
    )
    assert_allclose(
        marginals.flat,
        np.concatenate([pyagrum_inference.posterior(variable).toarray() for variable in model.variables]),
        atol=1e-6,
        rtol=0,
    )


def test_sliced_plan_matches_unsliced_plan_on_munin1(data):
    model = ss.read(data / "bn/discrete/munin1.bif.gz")
    [evidence] = sample_leaf_evidence(model, 1)
    unsliced_inference = ss.infer(model, "junction-tree")
    sliced_inference = ss.infer(model, "junction-tree", memory_limit=64e6)
    assert sliced_inference.explain().cost.memory < 64e6 < unsliced_inference.explain().cost.memory
    assert_allclose(
        sliced_inference.marginals(evidence).flat, unsliced_inference.marginals(evidence).flat, rtol=1e-9, atol=1e-290
    )


@pytest.mark.parametrize("name", list_instance_names("uai/PR/*.gz"))
def test_log_partition_matches_uai_solutions(data, name):
    inference, evidence, base_path = load_instance(data, "PR", name)
    assert inference.log_partition(evidence) / math.log(10) == pytest.approx(
        float(read_companion_tokens(base_path, "PR")[-1]), rel=5e-6
    )


@pytest.mark.parametrize("name", list_instance_names("uai/MAR/*.gz"))
def test_marginals_match_uai_solutions(data, name):
    inference, evidence, base_path = load_instance(data, "MAR", name)
    solution_values = []
    for marginal in inference.marginals(evidence).values():
        solution_values += [len(marginal), *marginal.values]
    assert_allclose(solution_values, np.array(read_companion_tokens(base_path, "MAR")[1:], float), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", TRACTABLE_MAP_INSTANCES.split())
def test_mpe_reaches_best_known_uai_score(data, name):
    inference, evidence, _ = load_instance(data, "MAP", name)
    assignment = inference.mpe(evidence)
    assert (
        assignment.log_score / math.log(10) >= read_reference_value(data, "MAP", name, "best_known_log10_score") - 1e-9
    )
    assert assignment.log_score == pytest.approx(inference.log_partition(assignment), abs=1e-8)


@pytest.mark.parametrize("name", TRACTABLE_MMAP_INSTANCES.split())
def test_marginal_map_reaches_best_known_uai_score(data, name):
    inference, evidence, base_path = load_instance(data, "MMAP", name)
    assignment = inference.marginal_map(map(int, read_companion_tokens(base_path, "query")), evidence)
    assert (
        assignment.log_score / math.log(10) >= read_reference_value(data, "MMAP", name, "best_known_log10_value") - 1e-9
    )
    assert assignment.log_score == pytest.approx(inference.log_partition(evidence | dict(assignment)), abs=1e-8)
