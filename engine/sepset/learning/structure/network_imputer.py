"""Imputation by Gibbs sampling in a network of tables and linear Gaussians, which is refitted after each sweep."""

from typing import NamedTuple

import numpy as np

from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.default_model import build_default_model
from sepset.learning.expectation.counting import count_observed_entries
from sepset.learning.expectation.full_conditionals import FullConditionals
from sepset.learning.expectation.resolution import measure_grids
from sepset.learning.parameters.completed_data import fit_completed_data
from sepset.learning.parameters.tied_tables import TiedTables
from sepset.learning.structure.constraints import ParentSet, to_mixed_graph
from sepset.learning.structure.imputed_blocks import ImputedBlock, draw_key, get_block_rows
from sepset.models.bayesian import BayesianNetwork
from sepset.plugin import FitSettings
from sepset.runtime.shards.base import Shards
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays

_GIBBS_SWEEPS_PER_ROUND = 4
# The imputation model is lightly regularized, so that no state is impossible and no sd is 0.
_IMPUTATION_PSEUDO_COUNT = 0.1
_IMPUTATION_MIN_SD = 1e-6
_MIN_UNIFORM = 2.0**-54  # 0 would give an infinite normal variate
_NO_LOG_WEIGHTS = np.empty((0, 0))


class _Network(NamedTuple):
    """The fitted network under which a sweep draws."""

    discrete_graph: GraphArrays
    log_tables: Floats
    gaussian_graph: GraphArrays
    gaussian_parameters: Floats


class NetworkImputer:
    """Resamples the missing values of `observed_data`, which also supplies the resolution of its columns."""

    def __init__(self, domain: Domain, observed_data: ShardedData, rng: np.random.Generator) -> None:
        self._domain = domain
        self._observed_data = observed_data
        self._grids = measure_grids(observed_data) if domain.has_continuous else None
        self._settings = FitSettings(observed_data.options, _IMPUTATION_PSEUDO_COUNT, min_sd=_IMPUTATION_MIN_SD)
        self._rng = rng

    def resample_blocks(self, blocks: Shards[ImputedBlock], parent_sets: list[ParentSet]) -> Shards[ImputedBlock]:
        """Alternate between fitting the network with these parents and a Gibbs sweep over the missing values."""
        model = build_default_model(self._domain, to_mixed_graph(parent_sets), is_directed=True)
        assert isinstance(model, BayesianNetwork)
        tables = TiedTables(model, self._settings)
        for _ in range(_GIBBS_SWEEPS_PER_ROUND):
            probabilities, parameters = self._fit_parameters(tables, blocks)
            network = _Network(
                tables.discrete_graph, log_allowing_zero(probabilities), tables.gaussian_graph, parameters
            )
            blocks = blocks.derive(_resample_block, network, draw_key(self._rng), draw_key(self._rng)).persist()
        return blocks

    def _fit_parameters(self, tables: TiedTables, blocks: Shards[ImputedBlock]) -> tuple[Floats, Floats]:
        """Return the probabilities and the Gaussian parameters. Tables alone are counted, without a learner's setup."""
        if self._grids is not None:
            observed_data = self._observed_data
            data = ShardedData(blocks.derive(get_block_rows), observed_data.value_indices, observed_data.options)
            return fit_completed_data(tables, data, self._settings, self._grids)
        counts = blocks.sum(_count_block, tables.discrete_graph)
        return tables.normalize_rows(counts + tables.pseudo_counts), tables.gaussian_parameters


def _count_block(block: ImputedBlock, graph: GraphArrays) -> Floats:
    return count_observed_entries(graph, block.rows.codes, block.rows.weights, 1)


def _resample_block(block: ImputedBlock, network: _Network, state_key: int, value_key: int) -> ImputedBlock:
    """Return a block after one Gibbs sweep. The keys determine the draws of discrete and of continuous values."""
    block = block.copy_rows()
    data = block.rows
    graph = network.gaussian_graph
    conditionals = FullConditionals(network.discrete_graph, data.codes, block.is_missing, 1)

    def resample_states(variables: range, log_weights: Floats = _NO_LOG_WEIGHTS) -> None:
        rng = np.random.default_rng(state_key)
        conditionals.resample_missing_values(network.log_tables, variables, rng, log_weights, block.first_row)

    if not len(data.values):
        resample_states(range(len(data.codes)))
        return block
    for variable in np.flatnonzero(block.is_missing.any(axis=1)).tolist():
        row_indices = np.flatnonzero(block.is_missing[variable])
        incidence_start, incidence_stop = graph.incidence_starts[variable : variable + 2]
        factor_indices = graph.incident_factors[incidence_start:incidence_stop]
        if data.value_indices[variable] >= 0:
            uniforms = block.draw_uniforms(value_key, variable, row_indices)
            _resample_continuous(data, network, variable, row_indices, factor_indices, uniforms)
        elif factor_indices.size:
            log_weights = _score_states(data, network, variable, row_indices, factor_indices)
            resample_states(range(variable, variable + 1), log_weights)
        else:
            resample_states(range(variable, variable + 1))
    return block


def _resample_continuous(
    data: TrainingData,
    network: _Network,
    variable: int,
    row_indices: Indices,
    factor_indices: Indices,
    uniforms: Floats,
) -> None:
    """Draw a continuous variable from its normal full conditional in the given rows, by inverting `uniforms`."""
    from scipy.special import ndtri

    precisions = np.zeros(row_indices.size)
    gradients = np.zeros(row_indices.size)
    for factor_index in factor_indices.tolist():
        residuals, sds, derivatives = _compute_residuals(data, network, factor_index, row_indices, variable)
        precisions += np.square(derivatives / sds)
        gradients -= derivatives / sds * residuals / sds
    noise = ndtri(np.maximum(uniforms, _MIN_UNIFORM)) / np.sqrt(precisions)
    data.values[data.value_indices[variable], row_indices] += gradients / precisions + noise


def _score_states(
    data: TrainingData, network: _Network, variable: int, row_indices: Indices, factor_indices: Indices
) -> Floats:
    """Return the log density of the Gaussian children of a discrete variable, for each state and row."""
    log_densities = np.zeros((network.gaussian_graph.sizes[variable], data.weights.size))
    for state in range(len(log_densities)):
        data.codes[variable, row_indices] = state
        for factor_index in factor_indices.tolist():
            residuals, sds, _ = _compute_residuals(data, network, factor_index, row_indices, variable)
            log_densities[state, row_indices] -= np.square(residuals / sds) / 2 + np.log(sds)
    return log_densities


def _compute_residuals(
    data: TrainingData, network: _Network, factor_index: int, row_indices: Indices, variable: int
) -> tuple[Floats, Floats, Floats]:
    """Return a Gaussian's residuals in the given rows, its sds, and the residuals' derivatives by `variable`."""
    graph = network.gaussian_graph
    parameters = network.gaussian_parameters
    factor = graph.factors[factor_index]
    slots = slice(factor["scope_start"], factor["scope_stop"])
    scope = graph.slot_variables[slots]
    offsets = factor["offset"] + graph.slot_strides[slots] @ data.codes[np.ix_(scope, row_indices)]
    continuous_variables = scope[data.value_indices[scope] >= 0]
    weights = parameters[offsets + np.arange(2, continuous_variables.size + 1)[:, None]]
    coefficients = np.vstack([-weights, np.ones(row_indices.size)])
    values = data.values[np.ix_(data.value_indices[continuous_variables], row_indices)]
    residuals = (coefficients * values).sum(axis=0) - parameters[offsets]
    return residuals, parameters[offsets + 1], coefficients[continuous_variables == variable].sum(axis=0)
