"""Construction of the binary contraction tree from an elimination order, by bucket elimination.

Each bucket is a linked list of tables. The buckets are processed in order: one for each leaf, one for each variable of
the elimination order, and a last one for the remaining tables. A variable is summed by the step that joins the last
two tables that contain it. The arrays `variables`, `nodes` and `axes` are described in `program`.

A bucket can be *merged* into the next: its last two tables, a large and a small one, move there without being joined.
The small tables of both buckets are then joined first, so one pass over the large table sums several variables. That
takes more products, but less memory traffic.
"""

import math

from sepset_kernels.exact.program import MAXIMIZED, RETAINED, SUMMED
from sepset_kernels.jit import Flags, Indices, Record, Records, helper, kernel, numba_inline

_PAIR_CANDIDATE_COUNT = 12  # tables of a bucket among which the best pair is selected, in quadratic time
_OPERAND_SIZE_WEIGHT = 0.01  # breaks ties between products of equal size in favor of small operands
_MIN_CLIQUE_RATIO = 8  # above this ratio of clique size to factor size, the indicator joins the factor first

_MIN_MERGED_TABLE_SIZE = 1 << 14  # a smaller table stays in the cache
_MIN_MERGED_SIZE_RATIO = 64  # of the large table to the small one
_MAX_MERGED_SUMMED_SIZE = 8  # the joint states of the variables whose sum is postponed
_TERMS_PER_ENTRY = 3.3  # the products that take as long as writing an entry and reading it again


@kernel(interpretable=True)
def create_leaves(
    scope_starts: Indices,
    scope_variables: Indices,
    factor_mask: Flags,
    needs_counts: bool,
    variables: Records,
    nodes: Records,
    axes: Indices,
) -> int:
    """Create a leaf for each included factor and then for each indicator, and return the number of leaves.

    With `needs_counts`, each factor has an adjoint for every row. A leaf's `next_node` is set to its first bucket.

    scope_starts: (factor_count + 1,). scope_variables: (slot_count,). factor_mask: (factor_count,).
    variables: (variable_count + 1,); `table_count` and `link` are written.
    nodes: (more than leaf_count,), zeros, written. axes: (axis_capacity,), written.
    """
    row_variable = variables.size - 1
    leaf_count = axis_count = 0
    for variable in variables:
        variable.table_count = variable.phase == RETAINED
        variable.link = -1
    # After the factors, each variable has three candidates: its indicator, and two padding tables of ones, in case
    # fewer than two tables contain it. Those of the row variable ensure that the root has two operands.
    for candidate in range(factor_mask.size + 3 * variables.size):
        factor = candidate if candidate < factor_mask.size else -1
        variable_index, padding_index = divmod(candidate - factor_mask.size, 3)
        leaf = nodes[leaf_count]
        leaf.source = factor
        leaf.is_factor = factor >= 0
        leaf.next_node = leaf_count
        if factor >= 0:
            slot_start = scope_starts[factor]
            slot_stop = scope_starts[factor + 1]
            is_needed = factor_mask[factor]
            leaf.needs_adjoint = has_row_axis = needs_counts
        else:
            source_variable = variables[variable_index]
            slot_start = 0
            slot_stop = variable_index < row_variable
            if not padding_index:
                is_needed = source_variable.is_included and (
                    source_variable.has_indicator or source_variable.needs_marginal
                )
            elif variable_index < row_variable:
                is_needed = source_variable.is_included and source_variable.size > 1 and source_variable.table_count < 2
            else:
                is_needed = leaf_count < 2
            leaf.source = -1 if padding_index else variable_index
            leaf.column = source_variable.column
            leaf.needs_adjoint = source_variable.needs_marginal and not padding_index
            has_row_axis = not padding_index
        if not is_needed:
            continue
        leaf.operand_a = -1
        leaf.axis_start = axis_count
        leaf.size = 1
        leaf.lane_count = 1
        for slot in range(slot_start, slot_stop):
            scope_variable = scope_variables[slot] if factor >= 0 else variable_index
            leaf.clamp_count += variables[scope_variable].is_clamped
            if variables[scope_variable].size > 1:
                variables[scope_variable].table_count += 1
                axis_count = _append_axis(leaf, scope_variable, variables, axes)
        if (has_row_axis or leaf.clamp_count) and variables[row_variable].size > 1:
            leaf.lane_count = variables[row_variable].size
            axis_count = _append_axis(leaf, row_variable, variables, axes)
        leaf.is_varying = factor < 0 or leaf.clamp_count > 0
        _choose_first_bucket(leaf_count, variables, nodes, axes)
        leaf_count += 1
    return leaf_count


@numba_inline
def _choose_first_bucket(leaf_index: int, variables: Records, nodes: Records, axes: Indices) -> None:
    """Put an indicator in the bucket of its variable's smallest factor, if that saves a pass over a large table.

    Each variable's `link` tracks its smallest factor. The arrays are as in `create_leaves`.
    """
    leaf = nodes[leaf_index]
    for axis in range(leaf.axis_start, leaf.axis_start + leaf.rank - (leaf.lane_count > 1)):
        variable = variables[axes[axis]]
        if leaf.is_factor:
            if variable.link < 0 or leaf.size < nodes[variable.link].size:
                variable.link = leaf_index
        elif (
            variable.link >= 0
            and variable.phase == SUMMED
            and variable.clique_size > _MIN_CLIQUE_RATIO * nodes[variable.link].size
        ):
            leaf.next_node = variable.link


@helper
def _append_axis(node: Record, variable_index: int, variables: Records, axes: Indices) -> int:
    """Append an axis to the newest `node`, and return the number of entries of `axes` in use."""
    axes[node.axis_start + node.rank] = variable_index
    node.rank += 1
    node.size *= variables[variable_index].size
    return node.axis_start + node.rank  # type: ignore[no-any-return]


@kernel(interpretable=True)
def build_tree(
    leaf_count: int,
    order: Indices,
    merges_buckets: bool,
    variables: Records,
    nodes: Records,
    axes: Indices,
    bucket_heads: Indices,
) -> None:
    """Join the leaves by the steps `nodes[leaf_count:]`, of which the last is the root.

    order: (eliminated_count,), variable indices. variables: (variable_count + 1,); its scratch fields are overwritten.
    nodes: (2 * leaf_count - 1,) and axes: (axis_capacity,), written for the steps.
    bucket_heads: (leaf_count + variable_count + 1,), scratch.
    """
    last_bucket = leaf_count + order.size
    for variable in variables:
        variable.bucket = last_bucket
        variable.tag = -1
        variable.table_count += leaf_count * (variable.phase == RETAINED)  # so that no step sums it
    for position in range(order.size):
        if variables[order[position]].size > 1:
            variables[order[position]].bucket = leaf_count + position
    for bucket in range(last_bucket + 1):
        bucket_heads[bucket] = -1
    for leaf_index in range(leaf_count):
        bucket = nodes[leaf_index].next_node
        nodes[leaf_index].next_node = bucket_heads[bucket]
        bucket_heads[bucket] = leaf_index
    node_count = leaf_count
    for bucket in range(last_bucket + 1):
        head = bucket_heads[bucket]
        if head < 0:
            continue
        next_bucket = -1
        while nodes[head].next_node >= 0:
            if merges_buckets and bucket >= leaf_count and nodes[nodes[head].next_node].next_node < 0:
                next_bucket = _find_merging_bucket(head, leaf_count, order, variables, nodes, axes)
                if next_bucket >= 0:
                    break
            step = nodes[node_count]
            step.operand_a, step.operand_b, step.next_node = _pop_smallest_pair(head, variables, nodes, axes)
            step.axis_start = nodes[node_count - 1].axis_start + nodes[node_count - 1].rank
            step.is_maximized = (
                leaf_count <= bucket < last_bucket and variables[order[bucket - leaf_count]].phase == MAXIMIZED
            )
            _join_operands(step, variables, nodes, axes)
            head = node_count
            node_count += 1
        if next_bucket >= 0:
            nodes[nodes[head].next_node].next_node = bucket_heads[next_bucket]
            bucket_heads[next_bucket] = head
            continue
        next_bucket = last_bucket
        for axis in range(nodes[head].axis_start, nodes[head].axis_start + nodes[head].rank):
            variable_bucket = variables[axes[axis]].bucket
            next_bucket = variable_bucket if variable_bucket < next_bucket else next_bucket
        nodes[head].next_node = bucket_heads[next_bucket]
        bucket_heads[next_bucket] = head


@helper
def _find_merging_bucket(
    head: int, leaf_count: int, order: Indices, variables: Records, nodes: Records, axes: Indices
) -> int:
    """Return the bucket into which the last two tables of a bucket should move, or -1 if they should be joined.

    Their summed variables are assigned to that bucket. The arrays are as in `build_tree`.
    """
    large_index = head if nodes[head].size > nodes[nodes[head].next_node].size else nodes[head].next_node
    large = nodes[large_index]
    small = nodes[head + nodes[head].next_node - large_index]
    if large.size < _MIN_MERGED_TABLE_SIZE or large.size < _MIN_MERGED_SIZE_RATIO * small.size:
        return -1
    small_axes = axes[small.axis_start : small.axis_start + small.rank]
    large_axes = axes[large.axis_start : large.axis_start + large.rank]
    term_count = 1.0 * large.size
    summed_size = 1
    next_bucket = leaf_count + order.size
    for variable_index in large_axes:
        variables[variable_index].tag = large_index
    for variable_index in small_axes:
        variable = variables[variable_index]
        if variable.tag != large_index:
            term_count *= variable.size
            next_bucket = variable.bucket if variable.bucket < next_bucket else next_bucket
        elif variable.table_count == 2:
            summed_size *= variable.size
            variable.tag = -1
    for variable_index in large_axes:
        variable = variables[variable_index]
        if variable.tag == large_index and variable.bucket < next_bucket:
            next_bucket = variable.bucket
    if next_bucket == leaf_count + order.size or summed_size > _MAX_MERGED_SUMMED_SIZE:
        return -1
    next_variable = variables[order[next_bucket - leaf_count]]
    added_term_count = next_variable.clique_size * (summed_size - 1) - term_count
    if next_variable.phase != SUMMED or added_term_count >= _TERMS_PER_ENTRY * term_count / summed_size:
        return -1
    for variable_index in large_axes:
        if variables[variable_index].tag < 0:
            variables[variable_index].bucket = next_bucket
    return next_bucket


@numba_inline
def _pop_smallest_pair(head: int, variables: Records, nodes: Records, axes: Indices) -> tuple[int, int, int]:
    """Unlink the two tables near the `head` of a bucket whose product is smallest, and return them and the new head.

    A variable's `tag` is the latest candidate that contains it. The arrays are as in `build_tree`.
    """
    min_cost = math.inf
    operand_a = head
    operand_b = head
    candidate_a = head
    for position in range(_PAIR_CANDIDATE_COUNT):
        if candidate_a < 0:
            break
        for axis in range(nodes[candidate_a].axis_start, nodes[candidate_a].axis_start + nodes[candidate_a].rank):
            variables[axes[axis]].tag = candidate_a
        candidate_b = head
        for _ in range(position):
            cost = 1.0 * nodes[candidate_a].size
            for axis in range(nodes[candidate_b].axis_start, nodes[candidate_b].axis_start + nodes[candidate_b].rank):
                if variables[axes[axis]].tag != candidate_a:
                    cost *= variables[axes[axis]].size
            cost += _OPERAND_SIZE_WEIGHT * (nodes[candidate_a].size + nodes[candidate_b].size)
            if cost < min_cost:
                min_cost = cost
                operand_a = candidate_a
                operand_b = candidate_b
            candidate_b = nodes[candidate_b].next_node
        candidate_a = nodes[candidate_a].next_node
    new_head = nodes[operand_a].next_node
    while head != operand_a:
        next_node = nodes[head].next_node
        if head != operand_b:
            nodes[head].next_node = new_head
            new_head = head
        head = next_node
    return operand_a, operand_b, new_head


@numba_inline
def _join_operands(step: Record, variables: Records, nodes: Records, axes: Indices) -> None:
    """Give `step` the variables of its operands that another table contains too. The arrays are as in `build_tree`."""
    a = nodes[step.operand_a]
    b = nodes[step.operand_b]
    step.size = 1
    step.lane_count = a.lane_count if a.lane_count > 1 else b.lane_count
    step.needs_adjoint = a.needs_adjoint | b.needs_adjoint
    step.is_maximized |= a.is_maximized | b.is_maximized
    for axis in range(a.axis_start, a.axis_start + a.rank):
        variables[axes[axis]].tag = step.operand_a
    for axis in range(b.axis_start, b.axis_start + b.rank):
        if variables[axes[axis]].tag == step.operand_a:
            variables[axes[axis]].table_count -= 1
        else:
            _append_axis(step, axes[axis], variables, axes)
    for axis in range(a.axis_start, a.axis_start + a.rank):
        if variables[axes[axis]].table_count > 1:
            _append_axis(step, axes[axis], variables, axes)
    step.subtree_size = a.subtree_size + b.subtree_size + step.size
