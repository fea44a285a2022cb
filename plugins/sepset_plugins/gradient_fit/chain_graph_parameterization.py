"""The parameterization of a chain graph: its factors, followed by the normalizers 1/Z that they imply."""

from typing import Any, NamedTuple

import numpy as np

from sepset import CPT, ChainGraph, Component, TooCostly
from sepset.plugin import FitSettings
from sepset.toolkit import (
    RowPartitions,
    ShardedData,
    assign_table_priors,
    build_factor_from_log_values,
    build_graph_from_form,
    build_table_graph,
    compute_slot_factors,
    compute_start_offsets,
    concatenate_ranges,
    count_entries,
    get_code_dtype,
    log_allowing_zero,
    log_sum_exp,
    reshape_prior,
    to_array_form,
)
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.gradient_fit.parameterization import Parameterization, build_identity_jacobian

_MIN_INITIAL_LOG_VALUE = -30.0  # replaces a zero of a CPT, so that it can be learned


class _ComponentNormalizer(NamedTuple):
    """The normalizer of one connected set of variables of a `Component`."""

    partitions: RowPartitions
    """Has one row for each assignment of the variables' parents."""
    entry_indices: Indices
    """The entries of their factors in the log tables."""
    normalizer_slice: slice
    """The entries of the normalizer in the log tables."""


class ChainGraphParameterization(Parameterization):
    """Log tables that are normalized for each CPT and component of a chain graph.

    The parameters of a CPT are the logarithms of its unnormalized rows. They have a Dirichlet prior and no penalty.
    """

    def __init__(self, model: ChainGraph, data: ShardedData, settings: FitSettings) -> None:
        self._model = model
        self.graph = build_graph_from_form(model.arrays)
        model_values = model.arrays.log_tables.copy()
        self._normalizers: list[_ComponentNormalizer] = []
        self._cpt_layouts: list[tuple[slice, int]] = []
        self.pseudo_counts = np.zeros(model_values.size)
        default_values = np.zeros(model_values.size)
        is_penalized = model_values > -np.inf
        counts = count_entries(self.graph, data)
        variable_count = len(model.domain)
        priors = assign_table_priors(settings.prior, model.domain, np.arange(variable_count), variable_count)
        given_variables = set(settings.given)
        has_closed_form = not (data.summary.is_incomplete.any() or settings.given or settings.previous_fit)
        for conditional, factor_range in zip(model.parts, model.factor_ranges, strict=True):
            if isinstance(conditional, Component):
                self._add_normalizers(conditional, factor_range, settings)
            else:
                entries = self._get_table_slice(factor_range.start)
                shape = list(model.factors[factor_range.start].shape)
                prior = priors[model.domain.get_index(conditional.variable)]
                prior = reshape_prior(prior, conditional.variable, shape)
                self.pseudo_counts[entries].reshape(-1, shape[-1])[:] = prior
                row_counts = (counts[entries] + self.pseudo_counts[entries]).reshape(-1, shape[-1])
                smoothing = ~row_counts.any(axis=1, keepdims=True) if has_closed_form else 1
                default_values[entries] = log_allowing_zero(row_counts + smoothing).ravel()
                finite_values = np.maximum(model_values[entries], _MIN_INITIAL_LOG_VALUE)
                model_values[entries] = np.where(default_values[entries] > -np.inf, finite_values, -np.inf)
                is_penalized[entries] = False
                self._cpt_layouts.append((entries, shape[-1]))
            # A conditional over conditioning variables alone cancels from the objective. Fit it to their counts.
            scope = self._get_children(conditional) + model.domain.get_indices(conditional.parents)
            if given_variables.issuperset(scope):
                for entries in map(self._get_table_slice, factor_range):
                    self.pseudo_counts[entries] += counts[entries]
        for normalizer in self._normalizers:
            model_values[normalizer.normalizer_slice] = -np.inf  # so that they are not parameters
        super().__init__(self.graph, model_values, build_identity_jacobian(model_values.size), self._build_chain_graph)
        self._default_parameters = default_values[self._is_free]
        self.is_penalized = is_penalized[self._is_free]

        factor_conditionals = np.repeat(np.arange(len(model.parts)), list(map(len, model.factor_ranges)))
        variable_conditionals = np.empty(variable_count, np.int64)
        for conditional_index, conditional in enumerate(model.parts):
            variable_conditionals[list(self._get_children(conditional))] = conditional_index
        slot_conditionals = factor_conditionals[compute_slot_factors(self.graph)]
        self.is_child_slot = variable_conditionals[self.graph.slot_variables] == slot_conditionals

    def get_default_parameters(self) -> Floats:
        """Return the log counts for CPTs, and zeros for components."""
        return self._default_parameters

    def compute_log_tables(self, parameters: Floats) -> Floats:
        """Return the log tables, with each CPT normalized and the components' normalizers filled in."""
        log_tables = super().compute_log_tables(parameters)
        for entries, state_count in self._cpt_layouts:
            table_rows = log_tables[entries].reshape(-1, state_count)
            table_rows -= log_sum_exp(table_rows, axis=1)[:, None]
        for partitions, entry_indices, normalizer_slice in self._normalizers:
            log_tables[normalizer_slice] = -partitions.compute_log_partitions(log_tables[entry_indices])
        return log_tables

    def compute_gradient(self, counts: Floats, log_tables: Floats) -> Floats:
        """Return the gradient of `sum(counts * log_tables)`, differentiating through the normalization."""
        gradient = counts.copy()
        for entries, state_count in self._cpt_layouts:
            row_totals = counts[entries].reshape(-1, state_count).sum(axis=1)
            gradient[entries] -= np.exp(log_tables[entries]) * row_totals.repeat(state_count)
        for partitions, entry_indices, normalizer_slice in self._normalizers:
            gradient[entry_indices] -= partitions.compute_weighted_counts(
                log_tables[entry_indices], counts[normalizer_slice]
            )
        return super().compute_gradient(gradient, log_tables)

    def _build_chain_graph(self, model_values: Floats) -> ChainGraph:
        log_tables = self.compute_log_tables(model_values[self._is_free])
        model = self._model
        conditionals: list[Any] = []
        for conditional, factor_range in zip(model.parts, model.factor_ranges, strict=True):
            factors = [
                build_factor_from_log_values(model.factors[index].states, log_tables[self._get_table_slice(index)])
                for index in factor_range
            ]
            if isinstance(conditional, Component):
                conditionals.append(Component(conditional.variables, factors[: len(conditional.factors)]))
            else:
                table = factors[0].values.reshape(-1, len(conditional.states))
                conditionals.append(CPT(conditional.variable, conditional.states, table, conditional.parents))
        return ChainGraph(conditionals, model.states)

    def _get_children(self, conditional: Any) -> tuple[int, ...]:
        """Return the indices of the variables whose distribution a CPT or a component defines."""
        names = conditional.variables if isinstance(conditional, Component) else [conditional.variable]
        return self._model.domain.get_indices(names)

    def _get_table_slice(self, factor_index: int) -> slice:
        offset, entry_count = self.graph.factors[factor_index][["offset", "entry_count"]]
        return slice(offset, offset + entry_count)

    def _add_normalizers(self, component: Component, factor_range: range, settings: FitSettings) -> None:
        """Plan the normalizer of each connected set of variables of `component`."""
        form = self._model.arrays
        component_ids = self._model.mixed_graph.component_ids
        children = self._get_children(component)
        factor_indices = np.array(factor_range[: len(component.factors)], np.int64)
        first_children = [
            next(variable for variable in form.scope(factor_index).tolist() if variable in children)
            for factor_index in factor_indices
        ]
        factor_component_ids = component_ids[first_children]
        distinct_ids = dict.fromkeys(component_ids[list(children)].tolist())
        for component_id, normalizer_index in zip(distinct_ids, factor_range[factor_indices.size :], strict=True):
            factors = self.graph.factors[factor_indices[factor_component_ids == component_id]]
            parents = form.scope(normalizer_index)
            variables = np.append(parents, np.flatnonzero(component_ids == component_id))
            arities = factors["scope_stop"] - factors["scope_start"]
            scope_variables = form.scope_variables[concatenate_ranges(factors["scope_start"], arities)]
            order = np.argsort(variables)
            local_scope_variables = order[variables.searchsorted(scope_variables, sorter=order)]
            sizes = form.sizes[variables]
            table_sizes = np.array(factors["entry_count"])
            graph = build_table_graph(
                sizes, arities, local_scope_variables, compute_start_offsets(table_sizes), table_sizes.sum()
            )
            parent_codes = _enumerate_parent_assignments(sizes, parents.size)
            try:
                partitions = RowPartitions(to_array_form(graph), parent_codes, settings)
            except TooCostly as error:
                raise TooCostly(f"{component!r} cannot be fitted. {error} Fit a MarkovNetwork with given=.") from None
            self.is_exact &= partitions.exact
            entry_indices = concatenate_ranges(factors["offset"], table_sizes)
            self._normalizers.append(
                _ComponentNormalizer(partitions, entry_indices, self._get_table_slice(normalizer_index))
            )


def _enumerate_parent_assignments(sizes: Indices, parent_count: int) -> np.ndarray:
    """Return one row for each assignment of the first `parent_count` variables, with the other variables missing."""
    codes = np.full((sizes.size, sizes[:parent_count].prod()), -1, get_code_dtype(sizes))
    quotients = np.arange(codes.shape[1])
    for parent in reversed(range(parent_count)):
        quotients, codes[parent] = np.divmod(quotients, sizes[parent])
    return codes
