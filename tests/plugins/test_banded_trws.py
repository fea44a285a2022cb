"""TRW-S on large pairwise models, against the general factor-graph implementation."""

import numpy as np
import pytest

import sepset as ss
from tests.plugins.grid_energies import build_random_grid, build_truncated_table


@pytest.mark.parametrize(("neighbor_count", "label_count", "radius"), [(4, 3, 0), (8, 11, 2), (4, 9, 8)])
def test_banded_trws_matches_factor_graph(neighbor_count, label_count, radius):
    rng = np.random.default_rng(0)
    table = np.where(
        build_truncated_table(label_count, label_count) <= radius, rng.random((label_count, label_count)), 1.5
    ) * (1 - np.eye(label_count))
    model = build_random_grid(rng, (33, 32), neighbor_count, table)
    per_edge_model = ss.PairwiseMRF(model.unary_energy, model.edges, [table] * model.weights.size, model.weights)
    reversed_model = ss.PairwiseMRF(model.unary_energy, model.edges[:, ::-1], table.T, model.weights)
    results = [
        ss.infer(model_variant, "trws", iterations=3).mpe() for model_variant in (model, reversed_model, per_edge_model)
    ]
    assert [mpe.info.upper for mpe in results] == pytest.approx([results[-1].info.upper] * 3, abs=1e-8)
    assert model.energy(results[0]) == pytest.approx(-results[0].log_score)
    assert results[0].log_score == pytest.approx(results[1].log_score) == pytest.approx(results[2].log_score, rel=0.1)
    assert ss.infer(model, "trws", iterations=2).mpe({5: 2})[5] == 2
    with pytest.raises(ss.ImpossibleEvidence):
        ss.infer(model, "trws").mpe({5: ss.OneOf([])})


@pytest.mark.parametrize(("label_count", "power", "asymmetry"), [(19, 2, 1), (41, 1, 1), (32, 2, 3)])
def test_banded_trws_matches_factor_graph_under_convex_table(label_count, power, asymmetry):
    steps = np.subtract.outer(np.arange(label_count), np.arange(label_count)) / label_count * 4
    table = np.maximum(steps, -asymmetry * steps) ** power
    model = build_random_grid(np.random.default_rng(0), (33, 32), 4, table)
    per_edge_model = ss.PairwiseMRF(model.unary_energy, model.edges, [table] * model.weights.size, model.weights)
    result, expected = (
        ss.infer(model_variant, "trws", iterations=2).mpe().info.upper for model_variant in (model, per_edge_model)
    )
    assert result == pytest.approx(expected, abs=1e-8)
    mpe = ss.infer(model, "trws", iterations=2).mpe({5: label_count - 1, 90: ss.OneOf([0, 9])})
    assert mpe[5] == label_count - 1
    assert mpe[90] in (0, 9)
    assert mpe.log_score <= mpe.info.upper < np.inf


@pytest.mark.parametrize("power", [1, 2])
def test_trws_portfolio_bounds_large_smooth_energy(power):
    model = build_random_grid(np.random.default_rng(0), (64, 64), 4, build_truncated_table(5, 2, power), 0.5)
    mpe = ss.infer(model, approximate=True).mpe({7: 3})
    assert mpe[7] == 3
    assert mpe.log_score == pytest.approx(-model.energy(mpe))
    assert 0 <= mpe.info.upper - mpe.log_score < 0.01 * abs(mpe.log_score)


def test_trws_portfolio_solves_per_edge_tables():
    shared_model = build_random_grid(np.random.default_rng(0), (64, 64), 4, build_truncated_table(4, 2, 2), 0.2)
    per_edge_model = ss.PairwiseMRF(
        shared_model.unary_energy, shared_model.edges, shared_model.weights[:, None, None] * shared_model.pair_energy
    )
    mpe = ss.infer(per_edge_model, approximate=True, seed=0).mpe()
    assert mpe.info.exact
    assert mpe.log_score == pytest.approx(ss.infer(shared_model, approximate=True).mpe().log_score)
