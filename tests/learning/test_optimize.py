"""The numerical optimizers."""

import math

import numpy as np
import pytest

from sepset.learning.optimize.lbfgs import Penalties, maximize_lbfgs
from sepset.learning.optimize.lbfgs_history import CorrectionHistory
from sepset.learning.optimize.line_search import RejectedStep, search_by_backtracking
from sepset.runtime.thread_pool import ThreadPool
from sepset_kernels.learning.optimizer_steps import PenalizedLoss


def test_lbfgs_solves_ill_conditioned_lasso():
    from sklearn.linear_model import Lasso

    rng = np.random.default_rng(0)
    design_matrix = (rng.normal(size=(80, 30)) + rng.normal(size=(80, 1))) * np.logspace(-1, 1, 30)
    targets = design_matrix[:, 20:23].sum(axis=1) + rng.normal(size=80)

    def evaluate_objective(weights):
        residuals = targets - design_matrix @ weights
        return -residuals @ residuals / 2, 0.0, residuals @ design_matrix

    *_, final_iterate = maximize_lbfgs(
        evaluate_objective,
        np.zeros(30),
        Penalties(l1=8.0),
        lambda gradient: gradient / np.square(design_matrix).sum(axis=0),
    )
    expected = Lasso(0.1, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(design_matrix, targets).coef_
    np.testing.assert_allclose(final_iterate.state, expected, atol=1e-6)
    assert np.array_equal(final_iterate.state == 0, expected == 0)


@pytest.mark.parametrize("is_callable", [False, True])
def test_lbfgs_direction_matches_dense_bfgs_updates(is_callable, monkeypatch):
    monkeypatch.setattr("sepset.learning.optimize.lbfgs_history._MAX_TASK_PARAMETERS", 5)
    rng = np.random.default_rng(0)
    size = 12
    history_size = 3
    diagonal = rng.uniform(0.5, 2, size)
    loss = PenalizedLoss(0.0, 0.0, np.ones(size, bool), np.zeros(size), np.zeros(size))
    preconditioner = diagonal.__mul__ if is_callable else diagonal
    history = CorrectionHistory(loss, history_size, preconditioner, np.full(size, 0.5), ThreadPool(1, 0))
    pairs = []
    for curvature_sign in (1, 1, -1, 1, 1, 1, -1, 1, 1):
        step = rng.normal(size=size)
        change = curvature_sign * step * rng.uniform(0.5, 2, size)
        history.add_step(np.zeros(size), step, -(loss.gradient + change))
        pairs = pairs[1 - history_size :]
        if curvature_sign > 0:
            pairs.append((step, change))
        last_step, last_change = pairs[-1]
        inverse_hessian = np.diag(diagonal) * (last_step @ last_change) / (diagonal @ last_change**2)
        for step, change in pairs:
            projection = np.eye(size) - np.outer(step, change) / (step @ change)
            inverse_hessian = projection @ inverse_hessian @ projection.T + np.outer(step, step) / (step @ change)
        direction, max_step_ratio = history.compute_direction()
        np.testing.assert_allclose(direction, -inverse_hessian @ loss.gradient, atol=1e-5)
        assert max_step_ratio == 2 * np.abs(direction).max()


@pytest.mark.parametrize(
    ("loss_change", "use_interpolation", "expected_factor"),
    [(1.0, True, 0.25), (1e9, True, 0.1), (-0.4, True, 0.5), (math.inf, True, 0.2), (1.0, False, 0.5)],
)
def test_line_search_shortens_rejected_step(loss_change, use_interpolation, expected_factor):
    def try_step(step_length):
        return RejectedStep(-1.0, loss_change) if step_length == 2 else step_length

    assert search_by_backtracking(try_step, 2.0, 2, use_interpolation) == 2 * expected_factor


@pytest.mark.parametrize(("outcome", "expected_trial_count"), [(None, 1), (RejectedStep(-1.0, 1.0), 3)])
def test_line_search_returns_none_when_abandoned_or_exhausted(outcome, expected_trial_count):
    step_lengths = []

    def try_step(step_length):
        step_lengths.append(step_length)
        return outcome

    assert search_by_backtracking(try_step, 1.0, 3) is None
    assert len(step_lengths) == expected_trial_count
