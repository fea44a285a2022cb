"""The offset table of a contraction program: the lists through which leaves are gathered and steps are scattered."""

from sepset_kernels.jit import Indices, Record, Records, get_pointer, helper, kernel, numba_inline


@kernel(interpretable=True)
def fill_offset_table(
    scope_starts: Indices,
    scope_variables: Indices,
    variables: Records,
    feasible_states: Indices,
    nodes: Records,
    axes: Indices,
    offset_table: Indices,
) -> None:
    """Write the offset lists of each node.

    A leaf has the offset of each entry in its source table, then (column, stride) for each clamped variable.
    A step has the offsets in `c` of each block, each `j` and each `w`, then the offset in `b` of each block.

    scope_starts: (factor_count + 1,). scope_variables: (slot_count,). feasible_states: (state_count,).
    variables, nodes, axes, offset_table: as described in `program`. The last and the variables' `stride` are written.
    """
    for node in nodes:
        out = get_pointer(offset_table, node.list_offset)
        is_leaf = node.operand_a < 0
        if is_leaf:
            slot_start = scope_starts[node.source] if node.is_factor else 0
            slot_stop = scope_starts[node.source + 1] if node.is_factor else node.source >= 0
            clamp_offset = node.size // node.lane_count
            base_offset = 0
            stride = 1
            for slot in range(slot_stop - 1, slot_start - 1, -1):
                variable_index = scope_variables[slot] if node.is_factor else node.source
                variable = variables[variable_index]
                if variable.is_clamped:
                    out[clamp_offset] = variable.column
                    out[clamp_offset + 1] = stride
                    clamp_offset += 2
                elif variable.size == 1:
                    base_offset += feasible_states[variable.start] * stride
                variable.stride = stride
                stride *= variable.full_size
            out[0] = base_offset
            leaf_rank = node.rank - (node.lane_count > 1)
            _enumerate_offsets(out, get_pointer(axes, node.axis_start), leaf_rank, variables, feasible_states, is_leaf)
            continue
        a = nodes[node.operand_a]
        b = nodes[node.operand_b]
        inner_rank = a.rank - node.block_rank - node.summed_rank
        outer_start = b.axis_start + b.rank - inner_rank * node.is_elementwise - node.summed_rank - node.outer_rank
        axis_groups = (
            (a.axis_start, node.block_rank),
            (outer_start, node.outer_rank),
            (a.axis_start + a.rank - inner_rank, inner_rank),
            (a.axis_start, node.block_rank),
        )
        for group_index in range(4):
            if group_index == 0 or group_index == 3:
                _set_strides(b if group_index else node, a, variables, axes)
            group_start, group_rank = axis_groups[group_index]
            group_axes = get_pointer(axes, group_start)
            out[0] = 0
            offset_count = _enumerate_offsets(out, group_axes, group_rank, variables, feasible_states, is_leaf)
            out = get_pointer(out, offset_count)


@numba_inline
def _set_strides(table: Record, broadcast_table: Record, variables: Records, axes: Indices) -> None:
    """Set each variable's `stride` to that in `table`, or to 0 if only `broadcast_table` contains the variable."""
    for axis in range(broadcast_table.axis_start, broadcast_table.axis_start + broadcast_table.rank):
        variables[axes[axis]].stride = 0
    stride = 1
    for axis in range(table.axis_start + table.rank - 1, table.axis_start - 1, -1):
        variables[axes[axis]].stride = stride
        stride *= variables[axes[axis]].size


@helper
def _enumerate_offsets(
    out: Indices, axes: Indices, rank: int, variables: Records, feasible_states: Indices, has_all_states: bool
) -> int:
    """Extend the base offset `out[0]` to the offset of every assignment of `axes`, and return their number.

    `has_all_states` is set if the addressed table has entries for infeasible states too.

    out: (the product of the axes' sizes,), written. axes: (rank,). The others are as in `fill_offset_table`.
    """
    offset_count = 1
    for axis in range(rank - 1, -1, -1):
        variable = variables[axes[axis]]
        for code in range(variable.size - 1, -1, -1):
            shift = variable.stride * (feasible_states[variable.start + code] if has_all_states else code)
            shifted_offsets = get_pointer(out, code * offset_count)
            for entry in range(offset_count):
                shifted_offsets[entry] = out[entry] + shift
        offset_count *= variable.size
    return offset_count
