"""Scores of complete assignments, and fusion moves that merge two assignments.

A score is the log of the factor product. A violation is a factor whose entry is zero at an assignment.
"""

import math

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, Record, get_pointer, helper, kernel
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, gather_vector, load_vector, select_lanes, store_vector
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task


@kernel(interpretable=True)
def score_rows(
    sizes: Indices,
    scope_starts: Indices,
    scope_variables: Indices,
    table_starts: Indices,
    log_tables: Floats,
    multipliers: Floats,
    codes: Codes,
    entry_indices: Indices,
    out: Floats,
) -> None:
    """Add to `out` the log factor product of an array form at each column of `codes`.

    sizes: (variable_count,). scope_starts: (factor_count + 1,). scope_variables: (slot_count,).
    table_starts, multipliers: (factor_count,). log_tables: (entry_count,).
    codes: (variable_count, row_count). entry_indices: (row_count,), scratch. out: (row_count,).
    """
    for factor in range(table_starts.size):
        for row in range(out.size):
            entry_indices[row] = 0
        for slot in range(scope_starts[factor], scope_starts[factor + 1]):
            state_count = sizes[scope_variables[slot]]
            states = get_pointer(codes, scope_variables[slot] * out.size)
            for row in range(out.size):
                entry_indices[row] = entry_indices[row] * state_count + states[row]
        table = get_pointer(log_tables, table_starts[factor])
        multiplier = multipliers[factor]
        for row in range(out.size):
            log_value = table[entry_indices[row]]
            out[row] += log_value * multiplier if log_value > -math.inf else log_value


@kernel
def score_chains(queue: TaskQueue, thread_index: int, graph: GraphArrays, states: Codes, out: Floats) -> None:
    """Compute each chain's score, with each violated factor at its `min_log_value`, and its violation count.

    states: (replica_count, variable_count, LANE_COUNT).
    out: (task_count, 2, replica_count, LANE_COUNT), written: both sums over each task's variables and factors.
    """
    task_count = len(out)
    replica_count = len(states)
    variable_count = graph.sizes.size
    factor_count = graph.factors.size
    while claim_task(queue, thread_index, task_count):
        task = get_claimed_task(queue, thread_index)
        for replica in range(replica_count):
            codes = get_pointer(states, replica * variable_count * LANE_COUNT)
            score = broadcast_scalar(0.0)
            violation_count = broadcast_scalar(0.0)
            for variable in range(task * variable_count // task_count, (task + 1) * variable_count // task_count):
                log_unary = get_pointer(graph.log_unaries, graph.state_starts[variable])
                score += gather_vector(log_unary, load_vector(codes, variable * LANE_COUNT))
            for factor_index in range(task * factor_count // task_count, (task + 1) * factor_count // task_count):
                factor = graph.factors[factor_index]
                entry_index = broadcast_scalar(0)
                for slot in range(factor.scope_start, factor.scope_stop):
                    slot_states = load_vector(codes, graph.slot_variables[slot] * LANE_COUNT)
                    entry_index += slot_states * graph.slot_strides[slot]
                log_value = gather_vector(get_pointer(graph.log_tables, factor.offset), entry_index)
                score += select_lanes(log_value > -math.inf, log_value * factor.multiplier, factor.min_log_value)
                violation_count += select_lanes(log_value > -math.inf, 0.0, 1.0)
            store_vector(out, (2 * task * replica_count + replica) * LANE_COUNT, score)
            store_vector(out, ((2 * task + 1) * replica_count + replica) * LANE_COUNT, violation_count)


@kernel
def fuse_assignments(
    graph: GraphArrays, incumbent: Codes, candidate: Codes, penalty: float, region: Indices, is_visited: Codes
) -> float:
    """Copy `candidate` into `incumbent` in each connected region where they differ and it scores higher.

    No factor touches two such regions, so each is compared independently. Return the gain in score, in which each
    violation costs `penalty`.

    incumbent: (variable_count,), updated. candidate: (variable_count,). region: (variable_count,), scratch.
    is_visited: (variable_count + factor_count,), scratch that starts zeroed.
    """
    variable_count = graph.sizes.size
    total_gain = 0.0
    for root in range(variable_count):
        if is_visited[root] or incumbent[root] == candidate[root]:
            continue
        region[0] = root
        is_visited[root] = 1
        expanded_count = 0
        region_size = 1
        gain = 0.0
        while expanded_count < region_size:
            variable = region[expanded_count]
            expanded_count += 1
            log_unary = get_pointer(graph.log_unaries, graph.state_starts[variable])
            gain += log_unary[candidate[variable]] - log_unary[incumbent[variable]]
            for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
                factor_index = graph.incident_factors[incidence_index]
                if not is_visited[variable_count + factor_index]:
                    factor = graph.factors[factor_index]
                    is_visited[variable_count + factor_index] = 1
                    candidate_score = _score_factor(graph, factor, candidate, penalty)
                    gain += candidate_score - _score_factor(graph, factor, incumbent, penalty)
                    for slot in range(factor.scope_start, factor.scope_stop):
                        neighbor = graph.slot_variables[slot]
                        if not is_visited[neighbor] and incumbent[neighbor] != candidate[neighbor]:
                            region[region_size] = neighbor
                            is_visited[neighbor] = 1
                            region_size += 1
        if gain > 0:
            for i in range(region_size):
                incumbent[region[i]] = candidate[region[i]]
        total_gain += max(gain, 0.0)
    return total_gain


@helper
def _score_factor(graph: GraphArrays, factor: Record, codes: Codes, penalty: float) -> float:
    """Return a factor's log value at `codes`, or its `min_log_value` minus `penalty` if it is violated.

    codes: (variable_count,).
    """
    entry_index = factor.offset
    for slot in range(factor.scope_start, factor.scope_stop):
        entry_index += codes[graph.slot_variables[slot]] * graph.slot_strides[slot]
    log_value: float = max(graph.log_tables[entry_index] * factor.multiplier, factor.min_log_value - penalty)
    return log_value
