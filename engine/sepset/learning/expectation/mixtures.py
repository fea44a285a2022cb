"""The E-step for mixture models, in which all rows lack the same few discrete variables. It is vectorized over rows."""

import math
from typing import NamedTuple

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.expectation.counting import compute_incident_factor_mask
from sepset.learning.expectation.regression import RegressionLayout
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.mixtures import (
    MIXTURE_BLOCK_ROWS,
    TERM_RANGE_DTYPE,
    MixtureArrays,
    MixtureStatistics,
    accumulate_mixture_statistics,
)
from sepset_kernels.learning.regression_moments import RegressionArrays
from sepset_kernels.simd import LANE_COUNT

_MAX_JOINT_COMPONENTS = 64  # the joint assignments of several latent variables are enumerated
_MAX_FACTORS = 2000  # the factors are listed in a Python loop


class _MixtureFactor(NamedTuple):
    """A factor that has a latent variable."""

    variables: Indices
    """(other_count,): its other variables."""
    strides: Indices
    """(other_count,)."""
    component_offsets: Indices
    """(component_count,): the offset of its slice for each component."""


def find_mixture_variables(
    discrete_graph: GraphArrays, gaussian_graph: GraphArrays, data: ShardedData
) -> Indices | None:
    """Return the latent variables if `MixturePlan` supports the data, and otherwise None.

    The latent variables must be discrete and hidden, any other missing value must be that of a leaf, and no Gaussian
    may have both a latent and an observed discrete parent.
    """
    is_hidden = data.summary.is_hidden
    has_children = np.diff(discrete_graph.incidence_starts + gaussian_graph.incidence_starts) > 1
    is_latent: Flags = is_hidden | (data.summary.is_incomplete & has_children)
    latent_sizes = discrete_graph.sizes[is_latent].tolist()
    is_discrete = data.value_indices < 0
    if not latent_sizes or data.summary.row_count < LANE_COUNT or (is_latent & ~(is_hidden & is_discrete)).any():
        return None
    if math.prod(latent_sizes) > max(_MAX_JOINT_COMPONENTS, *latent_sizes):
        return None
    if discrete_graph.factors.size + gaussian_graph.factors.size > _MAX_FACTORS:
        return None
    has_latent_parent = compute_incident_factor_mask(gaussian_graph, is_latent)
    has_observed_parent = compute_incident_factor_mask(gaussian_graph, is_discrete & ~is_latent)
    if (has_latent_parent & has_observed_parent).any():
        return None
    return np.flatnonzero(is_latent)


class MixturePlan:
    """A plan whose mixture components are the assignments of `latent_variables`.

    Any other missing value is that of a leaf, whose factor is omitted in that row.
    """

    def __init__(
        self,
        discrete_graph: GraphArrays,
        gaussian_graph: GraphArrays,
        regressions: RegressionLayout,
        latent_variables: Indices,
        data: TrainingData,
        _memory_limit: float,
    ) -> None:
        self._regressions = regressions
        self._latent_variables = latent_variables
        latent_shape = tuple(discrete_graph.sizes[latent_variables])
        self._latent_states = np.indices(latent_shape).reshape(latent_variables.size, -1)
        row_count = data.weights.size

        discrete_factors = self._collect_factors(discrete_graph)
        prior_factors = [factor for factor in discrete_factors if not factor.variables.size]
        self._prior_indices = self._stack_component_offsets(prior_factors)
        tables = [factor for factor in discrete_factors if factor.variables.size]
        entry_offsets = np.empty((len(tables), row_count), np.int32)
        for table_index, table in enumerate(tables):
            codes = data.codes[table.variables]
            entry_offsets[table_index] = np.where(codes.min(axis=0) < 0, -1, table.strides @ codes)

        gaussians = self._collect_factors(gaussian_graph)
        term_bounds = np.cumsum([0, *(gaussian.variables.size for gaussian in gaussians)])
        term_ranges = np.empty(len(gaussians), TERM_RANGE_DTYPE)
        term_ranges["scope_start"] = term_bounds[:-1]
        term_ranges["scope_stop"] = term_bounds[1:]
        term_variables = np.concatenate([np.empty(0, np.int64), *(gaussian.variables for gaussian in gaussians)])
        children = term_variables[term_ranges["scope_stop"] - 1]

        self._arrays = MixtureArrays(
            weights=np.pad(data.weights, (0, -row_count % LANE_COUNT)),
            values=_pad_rows(data.values),
            is_observed=_pad_rows(1.0 + data.codes[children]),
            term_ranges=term_ranges,
            terms=data.value_indices[term_variables],
            regression_starts=self._stack_component_offsets(gaussians),
            entry_offsets=_pad_rows(entry_offsets),
            table_starts=self._stack_component_offsets(tables),
        )
        operations_per_component = 8 + 4 * len(tables) + np.square(np.diff(term_bounds) + 1).sum()
        self.operations = float(row_count * self._latent_states.shape[1] * operations_per_component)
        self.retained_bytes = float(sum(array.nbytes for array in self._arrays))

    def compute_expectations(self, log_tables: Floats, arrays: RegressionArrays) -> tuple[float, Floats, Floats]:
        """Return the weighted log-likelihood, counts and moment sums of the factors that have a latent variable."""
        regressions = self._regressions
        log_priors = log_tables[self._prior_indices].sum(axis=0)
        out = MixtureStatistics(
            np.zeros(log_priors.size), np.zeros(log_tables.size), np.zeros(regressions.moment_count)
        )
        responsibilities = np.empty((log_priors.size, MIXTURE_BLOCK_ROWS))
        term_values = np.empty((regressions.max_width + 1, MIXTURE_BLOCK_ROWS))
        log_normalizers = regressions.compute_log_normalizers(arrays.parameters)
        log_likelihood = accumulate_mixture_statistics(
            self._arrays, log_priors, log_tables, arrays, log_normalizers, responsibilities, term_values, out
        )
        for entry_indices in self._prior_indices:
            np.add.at(out.counts, entry_indices, out.component_weights)
        return log_likelihood, out.counts, out.moment_sums

    def _collect_factors(self, graph: GraphArrays) -> list[_MixtureFactor]:
        """Return the factors of `graph` that have a latent variable."""
        is_latent = np.isin(np.arange(graph.sizes.size), self._latent_variables)
        mixture_factors = []
        for factor in graph.factors[compute_incident_factor_mask(graph, is_latent)]:
            slots = slice(factor["scope_start"], factor["scope_stop"])
            variables = graph.slot_variables[slots]
            strides = graph.slot_strides[slots]
            is_latent_slot = is_latent[variables]
            latent_states = self._latent_states[self._latent_variables.searchsorted(variables[is_latent_slot])]
            offsets = factor["offset"] + strides[is_latent_slot] @ latent_states
            mixture_factors.append(_MixtureFactor(variables[~is_latent_slot], strides[~is_latent_slot], offsets))
        return mixture_factors

    def _stack_component_offsets(self, factors: list[_MixtureFactor]) -> Indices:
        """Return the factors' offsets as an array of shape (factor_count, component_count)."""
        offsets = np.array([factor.component_offsets for factor in factors], np.int64)
        return offsets.reshape(-1, self._latent_states.shape[1])


def _pad_rows(array: np.ndarray) -> np.ndarray:
    """Pad the last axis to a multiple of `LANE_COUNT` by repeating the last row, which adds no impossible row."""
    row_count = array.shape[1]
    return array.take(np.arange(row_count + -row_count % LANE_COUNT), axis=1, mode="clip")
