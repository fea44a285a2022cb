"""The maximization of a linear-chain CRF's log-likelihood by L-BFGS, or by OWL-QN under an L1 penalty."""

import numpy as np

from sepset.crf.likelihood import ChainLikelihood
from sepset.crf.parameter_layout import ParameterLayout
from sepset.crf.weights import ChainWeights, TransitionConstraints
from sepset.learning.optimize.convergence import OptimizationRun
from sepset.learning.optimize.lbfgs import CONVERGENCE_WINDOW_ITERATIONS, Penalties, maximize_lbfgs
from sepset.models.fit_info import FitInfo
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool

_LBFGS_HISTORY_SIZE = 6  # as in CRFsuite
_MAX_SCORE_STEP = 3.0  # the change in a score that one iteration may cause through one feature of typical value
_MIN_FEATURE_SCALE = 1e-30  # so that its square is a valid divisor
_CURVATURE_EXPONENT = 0.35  # of a feature's frequency; below 1, since most of its tokens have nearly certain labels
_MIN_CURVATURE = 0.1  # bounds the preconditioner for a feature that never occurs with its label


def train_chain_weights(
    layout: ParameterLayout,
    constraints: TransitionConstraints,
    initial_weights: ChainWeights | None,
    c1: float,
    c2: float,
    options: Options,
) -> tuple[ChainWeights, FitInfo]:
    """Maximize the log-likelihood minus `c1 * |w| + c2 * w**2` for each weight w, with a diagonal preconditioner."""
    scales = np.maximum(layout.feature_scales, _MIN_FEATURE_SCALE)
    # One expression, so that no additional array with an entry for each parameter stays allocated.
    preconditioner = 1 / (
        (layout.feature_frequencies**_CURVATURE_EXPONENT / 2 + _MIN_CURVATURE) * scales * scales + 2 * c2
    )
    parameters = np.zeros(preconditioner.size) if initial_weights is None else layout.to_parameters(initial_weights)
    with ThreadPool(options.threads, 0) as pool:
        iterates = maximize_lbfgs(
            ChainLikelihood(layout, constraints, pool, options.cluster).evaluate_likelihood,
            parameters,
            Penalties(c1, 2 * c2),
            preconditioner,
            _LBFGS_HISTORY_SIZE,
            _MAX_SCORE_STEP / scales,
            pool,
        )
        run = OptimizationRun(iterates, CONVERGENCE_WINDOW_ITERATIONS, None, options).run_to_convergence()
    return layout.to_weights(run.current_iterate.state), run.build_fit_info("likelihood")
