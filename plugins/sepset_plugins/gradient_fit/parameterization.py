"""Undirected models as linear maps from a parameter vector to log tables, for gradient-based fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sepset import InvalidArgument, LogLinear, MarkovNetwork, Model, PairwiseMRF
from sepset.plugin import FitSettings
from sepset.toolkit import MAX_ENERGY, build_factor_from_log_values, build_graph_from_form
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Flags, Floats, Indices


class JacobianEntries(NamedTuple):
    """The derivatives of the log tables with respect to a model's values, in coordinate format."""

    derivatives: Floats
    """(nonzero_count,)."""
    value_indices: Indices
    """(nonzero_count,)."""
    entry_indices: Indices
    """(nonzero_count,): indices in the graph's log tables."""


class Parameterization:
    """Log tables that are linear in the parameters.

    The parameters are the finite elements of `model_values`. The infinite ones are hard constraints, and stay fixed.
    `rebuild_model` maps a new array of all the values to a model.
    """

    is_penalized: Flags | bool = True
    """(parameter_count,), or one bool for all parameters: whether the L1 and L2 penalties apply."""
    is_child_slot: Flags | bool = True
    """For each slot, or for all: whether the factor belongs to the variable's distribution and not to a child's."""
    pseudo_counts: Floats | None = None
    """(table_entry_count,): the Dirichlet pseudo-counts, or None without a prior."""
    is_exact = True
    """Whether the log tables and the gradient are exact, which an approximate backend's normalizers are not."""

    def __init__(
        self,
        graph: GraphArrays,
        model_values: Floats,
        jacobian_entries: JacobianEntries,
        rebuild_model: Callable[[Floats], Model],
    ) -> None:
        from scipy.sparse import csr_array

        self.graph = graph
        self._model_values = model_values
        self._is_free = np.isfinite(model_values)
        self._rebuild_model = rebuild_model
        self.model_parameters = model_values[self._is_free]
        derivatives, value_indices, entry_indices = jacobian_entries
        shape = model_values.size, graph.log_tables.size
        self.feature_matrix: Any = csr_array((derivatives, (value_indices, entry_indices)), shape)[self._is_free]
        """(parameter_count, table_entry_count): the transposed Jacobian of the log tables."""
        self._jacobian = self.feature_matrix.T.tocsr()
        self._constraint_log_values = np.zeros(graph.log_tables.size)
        self._constraint_log_values[entry_indices[~self._is_free[value_indices]]] = -np.inf

    def get_default_parameters(self) -> Floats:
        """Return a starting point that does not depend on the model's values."""
        return np.zeros(self.model_parameters.size)

    def compute_log_tables(self, parameters: Floats) -> Floats:
        """Return the graph's log tables under `parameters`."""
        return self._jacobian @ parameters + self._constraint_log_values  # type: ignore[no-any-return]

    def compute_gradient(self, counts: Floats, log_tables: Floats) -> Floats:
        """Return the gradient of `sum(counts * log_tables)` with respect to the parameters."""
        return self.feature_matrix @ counts  # type: ignore[no-any-return]

    def sum_squared_features(self, counts: Floats) -> Floats:
        """Return the sum of each parameter's squared feature values, weighted by `counts`."""
        return self.feature_matrix.power(2) @ counts  # type: ignore[no-any-return]

    def build_model(self, parameters: Floats) -> Model:
        """Return the model that has these `parameters`, clipped to the valid range of energies."""
        model_values = self._model_values.copy()
        model_values[self._is_free] = np.clip(parameters, -MAX_ENERGY, MAX_ENERGY)
        return self._rebuild_model(model_values)


def parameterize_model(model: Model, settings: FitSettings) -> Parameterization:
    """Return the parameterization of a Markov network, a pairwise MRF or a log-linear model."""
    if isinstance(settings.prior, dict):
        raise InvalidArgument("A dict as prior= requires conditional tables. An undirected model takes l1= and l2=.")
    if isinstance(model, MarkovNetwork):
        return _parameterize_markov_network(model)
    if isinstance(model, PairwiseMRF):
        return _parameterize_pairwise_mrf(model)
    assert isinstance(model, LogLinear)
    weights = np.array(list(model.weights.values()), np.float64)
    entries = model.feature_entries
    jacobian_entries = JacobianEntries(-entries.values, entries.feature_indices, entries.entry_indices)
    return Parameterization(build_graph_from_form(model.arrays), weights, jacobian_entries, model.with_weights)


def build_identity_jacobian(entry_count: int) -> JacobianEntries:
    """Return the Jacobian of a model whose values are the entries of its log tables."""
    return JacobianEntries(np.ones(entry_count), np.arange(entry_count), np.arange(entry_count))


def _parameterize_markov_network(model: MarkovNetwork) -> Parameterization:
    form = model.arrays

    def rebuild_model(log_tables: Floats) -> MarkovNetwork:
        tables = np.split(log_tables, form.table_starts)[1:]
        factors = [
            build_factor_from_log_values(factor.states, table)
            for factor, table in zip(model.factors, tables, strict=True)
        ]
        return MarkovNetwork(factors, model.states)

    jacobian_entries = build_identity_jacobian(form.log_tables.size)
    return Parameterization(build_graph_from_form(form), form.log_tables, jacobian_entries, rebuild_model)


def _parameterize_pairwise_mrf(model: PairwiseMRF) -> Parameterization:
    """Parameterize the energies. Edge weights are fixed, so each distinct weight gets a scaled copy of its table."""
    form = model.arrays
    variable_count = len(model.domain)
    pair_table_size = model.unary_energy.shape[1] ** 2
    unary_entry_count = model.unary_energy.size
    # A complex number packs an edge's table offset and its weight into one sortable key.
    distinct_keys, edge_tables = np.unique(form.table_starts[variable_count:] + 1j * model.weights, return_inverse=True)
    pair_value_indices = distinct_keys.real.astype(np.int64)[:, None] + np.arange(pair_table_size)
    value_indices = np.append(np.arange(unary_entry_count), pair_value_indices)
    derivatives = -np.append(np.ones(unary_entry_count), distinct_keys.imag.repeat(pair_table_size))
    table_starts = np.append(form.table_starts[:variable_count], unary_entry_count + pair_table_size * edge_tables)
    graph = build_graph_from_form(form._replace(table_starts=table_starts, log_tables=derivatives))

    def rebuild_model(energies: Floats) -> PairwiseMRF:
        return model.copy_with_energies(*np.split(energies, [unary_entry_count]))

    jacobian_entries = JacobianEntries(derivatives, value_indices, np.arange(derivatives.size))
    return Parameterization(graph, 0.0 - form.log_tables, jacobian_entries, rebuild_model)
