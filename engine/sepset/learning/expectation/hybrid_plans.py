"""Selection of the E-step for a network that has Gaussian variables."""

from functools import partial

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.expectation.gaussian_missing import GaussianPlan
from sepset.learning.expectation.mixtures import MixturePlan, find_mixture_variables
from sepset.learning.expectation.regression import RegressionLayout
from sepset.learning.expectation.sharded_plans import PlanFactory, ShardedPlan
from sepset.runtime.options import Options
from sepset.runtime.shards.base import Shards
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.regression_moments import RegressionArrays


class HybridEStep:
    """The E-step for the factors that have missing values, in a network with Gaussian variables.

    Parameters
    ----------
    discrete_graph, gaussian_graph : GraphArrays
        The factors of the discrete variables, and those of the continuous ones.
    regressions : RegressionLayout
        The layout of the Gaussians' parameters and moments.
    is_leaf : ndarray of shape (variable_count,)
        The variables without children whose missing values are skipped.
    data : ShardedData
        The rows, of which at least one has a missing value.
    """

    def __init__(
        self,
        discrete_graph: GraphArrays,
        gaussian_graph: GraphArrays,
        regressions: RegressionLayout,
        is_leaf: Flags,
        data: ShardedData,
    ) -> None:
        latent_variables = find_mixture_variables(discrete_graph, gaussian_graph, data)
        build_plan: PlanFactory
        if latent_variables is None:
            build_plan = partial(GaussianPlan, discrete_graph, gaussian_graph, regressions, is_leaf)
        else:
            build_plan = partial(MixturePlan, discrete_graph, gaussian_graph, regressions, latent_variables)
        shards = data.select_incomplete_shards()
        self._plans: Shards[ShardedPlan] = shards.prepare(
            _plan_rows, build_plan, discrete_graph.sizes, data.options, shards.storage_fraction
        )

    def compute_expectations(self, log_tables: Floats, arrays: RegressionArrays) -> tuple[float, Floats, Floats]:
        """Sum out the missing values of every row.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The logarithms of the discrete tables.
        arrays : RegressionArrays
            The parameters of the Gaussians.

        Returns
        -------
        tuple
            The weighted log-likelihood, the expected counts and the expected moments.
        """
        log_likelihood, counts, moment_sums = self._plans.sum(ShardedPlan.compute_expectations, log_tables, arrays)
        return log_likelihood, counts, moment_sums


def _plan_rows(
    rows: TrainingData, build_plan: PlanFactory, sizes: Indices, options: Options, cache_fraction: float
) -> ShardedPlan:
    # The plans need no labels, and selecting rows of an index would hold the GIL.
    rows = rows._replace(row_labels=np.broadcast_to(np.int8(0), rows.weights.size))
    return ShardedPlan(build_plan, rows, sizes, options, cache_fraction)
