"""`top` under approximate=True, where good assignments lie far apart."""

import numpy as np
import pytest

import sepset as ss
from tests.support.models import build_spin_glass

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def reduce_budget(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 3e9)


def create_potts_grid(label_count, side_length=30):
    unary_energy = np.random.default_rng(0).normal(0, 0.002, (side_length, side_length, label_count))
    return ss.PairwiseMRF.grid(unary_energy, 1 - np.eye(label_count))


@pytest.mark.parametrize("label_count", [2, 3])
def test_top_of_a_potts_grid_is_its_uniform_labelings(label_count):
    model = create_potts_grid(label_count)
    ranking = ss.infer(model, approximate=True, seed=0).top(label_count)
    expected_labels = np.argsort(model.unary_energy.sum(axis=0))
    assert [np.unique(assignment.to_array()).tolist() for assignment in ranking] == expected_labels[:, None].tolist()


def test_top_changes_large_weakly_coupled_regions_separately():
    """Each variable's labels are permuted at random, so that no uniform labeling is good."""
    rng = np.random.default_rng(0)
    grid = create_potts_grid(2, side_length=36)
    region_ids = np.arange(36 * 36) // (18 * 36)
    label_flips = rng.integers(2, size=36 * 36)
    strengths = np.where(np.ptp(region_ids[grid.edges], axis=1), 0.001, 1.0)
    weights = strengths * (-1.0) ** label_flips[grid.edges].sum(axis=1)
    model = ss.PairwiseMRF(grid.unary_energy, grid.edges, 1 - np.eye(2), weights)
    candidates = [label_flips ^ np.array(region_flips)[region_ids] for region_flips in np.ndindex(2, 2)]
    ranking = ss.infer(model, approximate=True, seed=0).top(4)
    expected = [codes.tolist() for codes in sorted(candidates, key=model.energy)]
    assert [assignment.to_array().tolist() for assignment in ranking] == expected


@pytest.mark.once
@pytest.mark.parametrize("seed", [0, 2])
def test_top_of_a_nearly_symmetric_spin_glass_is_the_exact_ranking(seed):
    grid = build_spin_glass(14, 2.0, seed)
    unary_energy = np.random.default_rng(seed).normal(0, 0.01, (196, 2))
    model = ss.PairwiseMRF(unary_energy, grid.edges, grid.pair_energy, grid.weights)
    ranking = ss.infer(model, "portfolio", seed=seed, memory_limit=4.5e5).top(20)
    expected = ss.infer(model).top(20)
    expected_scores = [assignment.log_score for assignment in expected]
    assert [assignment.log_score for assignment in ranking] == pytest.approx(expected_scores)


def test_top_has_not_converged_if_the_budget_ends_the_search(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 3e7)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(create_potts_grid(2), approximate=True, seed=0).top(2)
    assert len(error_info.value.partial) == 2
