"""Weighted counts of table entries in fully observed rows, and the factor graphs that describe the tables."""

import numpy as np

from sepset.approximate.factor_graph import build_graph_structure
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.models.array_form import ArrayForm
from sepset.runtime.options import Options
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.counting import COUNTING_BLOCK_ROWS, count_rows

_OPERATIONS_PER_FACTOR = 1.0  # in each row


def build_table_graph(
    sizes: Indices, arities: Indices, scope_variables: Indices, table_starts: Indices, entry_count: int
) -> GraphArrays:
    """Build a factor graph whose tables, which factors may share, lie in one array of `entry_count` zeros.

    Parameters
    ----------
    sizes : ndarray of shape (variable_count,)
        The number of states of each variable.
    arities : ndarray of shape (factor_count,)
        The number of variables of each factor.
    scope_variables : ndarray of shape (slot_count,)
        The concatenated scopes.
    table_starts : ndarray of shape (factor_count,)
        The offset of each factor's table.
    entry_count : int
        The total size of the distinct tables.

    Returns
    -------
    GraphArrays
        The graph.
    """
    graph = build_graph_structure(sizes, arities, scope_variables)
    graph.factors["offset"] = table_starts
    return graph._replace(log_tables=np.zeros(entry_count))


def build_graph_from_form(form: ArrayForm) -> GraphArrays:
    """Build a factor graph with the scopes and the table layout of `form`, ignoring its values and multipliers.

    Parameters
    ----------
    form : ArrayForm
        The factors.

    Returns
    -------
    GraphArrays
        The graph, whose log tables are zeros.
    """
    arities = np.diff(form.scope_starts)
    return build_table_graph(form.sizes, arities, form.scope_variables, form.table_starts, form.log_tables.size)


def select_factors(graph: GraphArrays, factor_indices: Indices) -> GraphArrays:
    """Return a graph with the same variables and table layout, and only the factors at `factor_indices`."""
    if np.array_equal(factor_indices, np.arange(graph.factors.size)):
        return graph
    factors = graph.factors[factor_indices]
    arities = factors["scope_stop"] - factors["scope_start"]
    scope_variables = graph.slot_variables[concatenate_ranges(factors["scope_start"], arities)]
    return build_table_graph(graph.sizes, arities, scope_variables, factors["offset"], graph.log_tables.size)


def compute_slot_factors(graph: GraphArrays) -> Indices:
    """Find the factor to which each slot belongs. A slot is one position in one factor's scope.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.

    Returns
    -------
    ndarray of shape (slot_count,)
        The index of each slot's factor.
    """
    arities = graph.factors["scope_stop"] - graph.factors["scope_start"]
    return np.arange(graph.factors.size).repeat(arities)


def compute_incident_factor_mask(graph: GraphArrays, variable_mask: Flags) -> Flags:
    """Find the factors that have a selected variable.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.
    variable_mask : ndarray of bool, of shape (variable_count,)
        The selected variables.

    Returns
    -------
    ndarray of bool, of shape (factor_count,)
        True for each such factor.
    """
    return np.bincount(compute_slot_factors(graph), variable_mask[graph.slot_variables], graph.factors.size) > 0


def compute_start_offsets(lengths: Indices) -> Indices:
    """Compute the offset of each segment in their concatenation.

    Parameters
    ----------
    lengths : ndarray of shape (segment_count,)
        The length of each segment.

    Returns
    -------
    ndarray of shape (segment_count,)
        The offsets, from 0.
    """
    return lengths.cumsum() - lengths


def concatenate_ranges(starts: Indices | int, lengths: Indices) -> Indices:
    """Concatenate `range(start, start + length)` for each start and length.

    Parameters
    ----------
    starts : int or ndarray of shape (range_count,)
        The first integer of each range.
    lengths : ndarray of shape (range_count,)
        The length of each range.

    Returns
    -------
    ndarray of shape (lengths.sum(),)
        The integers.
    """
    return np.arange(lengths.sum()) + np.repeat(starts - compute_start_offsets(lengths), lengths)


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return the ceiling of `dividend / divisor`, in integer arithmetic."""
    return -(-dividend // divisor)


def count_observed_entries(graph: GraphArrays, codes: Codes, weights: Floats, thread_count: int) -> Floats:
    """Count each table entry, over the rows in which all its factor's variables are observed.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.
    codes : ndarray of shape (variable_count, row_count)
        The states, with -1 for a missing value.
    weights : ndarray of shape (row_count,)
        The weight of each row.
    thread_count : int
        The number of threads.

    Returns
    -------
    ndarray of shape (entry_count,)
        The weighted counts.
    """
    rows = TrainingData.from_codes(codes, weights)
    return count_entries(graph, ShardedData.from_rows(rows, Options({"threads": thread_count})))


def count_entries(graph: GraphArrays, data: ShardedData) -> Floats:
    """Count each table entry, over the rows in which all its factor's variables are observed.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.
    data : ShardedData
        The rows.

    Returns
    -------
    ndarray of shape (entry_count,)
        The weighted counts.
    """
    counts: Floats = data.sum(
        _count_weighted_rows,
        graph,
        operations_per_row=_OPERATIONS_PER_FACTOR * graph.factors.size,
        result_size=graph.log_tables.size,
    )
    return counts


def count_block_entries(graph: GraphArrays, codes: Codes, weights: Floats) -> Floats:
    """Compute the result of `count_observed_entries` for one block of rows, on this thread.

    Parameters
    ----------
    graph, codes, weights
        As for `count_observed_entries`.

    Returns
    -------
    ndarray of shape (entry_count,)
        The weighted counts.
    """
    counts = np.zeros(graph.log_tables.size)
    entry_indices = np.empty(COUNTING_BLOCK_ROWS, np.int32)
    scratch = np.empty(COUNTING_BLOCK_ROWS + 4)
    count_rows(graph, codes, weights, 0, weights.size, entry_indices, scratch, counts)
    return counts


def _count_weighted_rows(rows: TrainingData, graph: GraphArrays) -> Floats:
    return count_block_entries(graph, rows.codes, rows.weights)


def compute_log_score(counts: Floats, log_values: Floats) -> float:
    """Compute `sum(counts * log_values)`, with the convention that 0 log 0 is 0.

    Parameters
    ----------
    counts, log_values : ndarray of shape (entry_count,)
        The counts, and the logarithms that they multiply.

    Returns
    -------
    float
        The sum.
    """
    return float(counts @ np.where(counts != 0, log_values, 0))
