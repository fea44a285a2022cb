"""EM with an approximate E-step. Its objective is an estimate, so no step is extrapolated or rejected."""

from collections.abc import Iterator

import numpy as np

from sepset.plugin import Options
from sepset.toolkit import EstimatedStep, Iterate, StationaryRun
from sepset_kernels.jit import Floats
from sepset_plugins.em.steps import EMSteps


def start_approximate_run(steps: EMSteps, start: Iterate, observed_weight: float, options: Options) -> StationaryRun:
    """Return the run of plain EM steps from `start`, for a network whose parameters are all in tables."""

    def evaluate_mean(square_roots: Floats) -> Iterate:
        probabilities = steps.tables.normalize_rows(np.square(square_roots).mean(axis=0))
        return steps.run_e_step(start.state.parameters._replace(probabilities=probabilities))

    return StationaryRun(_generate_steps(steps, start), evaluate_mean, observed_weight, options)


def _generate_steps(steps: EMSteps, iterate: Iterate) -> Iterator[EstimatedStep]:
    """Yield the iterates of EM. The coordinates are the square roots of the probabilities."""
    tables = steps.tables
    while True:
        statistics = iterate.state.statistics
        next_parameters = steps.run_m_step(statistics)
        square_roots = np.sqrt(iterate.state.parameters.probabilities)
        curvatures = 4 * tables.compute_row_totals(statistics.counts + tables.pseudo_counts)
        predicted_gain = curvatures @ np.square(np.sqrt(next_parameters.probabilities) - square_roots) / 2
        yield EstimatedStep(iterate, square_roots, curvatures, float(predicted_gain))
        iterate = steps.run_e_step(next_parameters)
