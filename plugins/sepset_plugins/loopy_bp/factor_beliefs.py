"""The beliefs of a model's factors, from those of the factor graph into which they are merged."""

import numpy as np

from sepset import toolkit
from sepset_kernels.jit import Floats, Indices


def compute_factor_beliefs(message_state: toolkit.MessagePassingState, variable_beliefs: Floats) -> Floats:
    """Return the concatenated joint beliefs of the model's factors, given the normalized beliefs of the free variables.

    A factor's belief is a marginal of its source: the factor of the graph that contains its free variables, or its only
    free variable, or the constant 1 if it has none.
    """
    graph = message_state.graph
    form = graph.form
    arrays = graph.arrays
    source_beliefs = np.concatenate([_compute_graph_factor_beliefs(message_state), variable_beliefs, [1.0]])
    source_sizes = np.concatenate([arrays.factors["entry_count"], arrays.sizes, [1]])
    source_starts = toolkit.compute_start_offsets(source_sizes)

    model_graph = toolkit.build_graph_from_form(form)
    slot_factors = toolkit.compute_slot_factors(model_graph)
    free_indices = np.full(form.sizes.size, -1)
    free_indices[graph.free_variables] = np.arange(len(graph))
    free_slots = np.flatnonzero(free_indices[form.scope_variables] >= 0)
    free_slot_factors = slot_factors[free_slots]
    free_slot_variables = free_indices[form.scope_variables[free_slots]]
    sources = np.full(form.factor_count, source_sizes.size - 1)
    sources[free_slot_factors] = arrays.factors.size + free_slot_variables
    sources = np.where(graph.containing_factors >= 0, graph.containing_factors, sources)

    # One term for each entry of each factor's source. Its target starts at the entry of the fixed variables' states.
    fixed_codes = graph.to_model_codes(np.zeros(len(graph), np.int32))
    fixed_offsets = np.zeros(form.factor_count, np.int64)
    np.add.at(fixed_offsets, slot_factors, fixed_codes[form.scope_variables] * model_graph.slot_strides)
    cell_starts = form.cell_starts()
    term_counts = source_sizes[sources]
    target_indices = (cell_starts[:-1] + fixed_offsets).repeat(term_counts)

    # Each free variable of a factor adds its state in the source's entry, times its stride in the factor.
    repeat_counts = term_counts[free_slot_factors]
    source_entries = toolkit.concatenate_ranges(0, repeat_counts)
    source_strides = _find_source_strides(graph, sources[free_slot_factors], free_slot_variables)
    states = source_entries // source_strides.repeat(repeat_counts)
    states %= arrays.sizes[free_slot_variables].repeat(repeat_counts)
    term_indices = source_entries + toolkit.compute_start_offsets(term_counts)[free_slot_factors].repeat(repeat_counts)
    np.add.at(target_indices, term_indices, states * model_graph.slot_strides[free_slots].repeat(repeat_counts))

    terms = source_beliefs[toolkit.concatenate_ranges(source_starts[sources], term_counts)]
    return np.bincount(target_indices, terms, cell_starts[-1]).astype(np.float64)


def _compute_graph_factor_beliefs(message_state: toolkit.MessagePassingState) -> Floats:
    """Return each factor of the graph times the messages from its variables, normalized."""
    arrays = message_state.reparameterize_graph()
    starts = arrays.factors["offset"]
    entry_counts = arrays.factors["entry_count"]
    beliefs = np.exp(arrays.log_tables - np.maximum.reduceat(arrays.log_tables, starts).repeat(entry_counts))
    return beliefs / np.add.reduceat(beliefs, starts).repeat(entry_counts)


def _find_source_strides(graph: toolkit.FactorGraph, sources: Indices, variables: Indices) -> Indices:
    """Return the stride of each free variable in its source, which is 1 if that is the variable itself."""
    arrays = graph.arrays
    slot_keys = toolkit.compute_slot_factors(arrays) * len(graph) + arrays.slot_variables
    order = np.argsort(slot_keys)
    is_in_factor = sources < arrays.factors.size
    keys = sources[is_in_factor] * len(graph) + variables[is_in_factor]
    strides = np.ones(sources.size, np.int64)
    strides[is_in_factor] = arrays.slot_strides[order[slot_keys.searchsorted(keys, sorter=order)]]
    return strides
