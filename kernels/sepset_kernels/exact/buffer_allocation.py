"""The offset of each table in the buffer of a contraction program, and the order in which the steps run."""

from sepset_kernels.jit import Indices, Records, kernel


@kernel(interpretable=True)
def allocate_tables(
    nodes: Records, steps: Indices, include_values: bool, include_adjoints: bool
) -> tuple[int, int, int]:
    """Allocate permanent storage for the leaves, and optionally for the values and the adjoints of the steps.

    Returns the size of the buffer, the size of the offset table, and the maximum width of a step.

    nodes: (node_count,); their three offsets are written.
    steps: (leaf_count - 1,), written: the node indices of the steps, in order of creation.
    """
    leaf_count = steps.size + 1
    buffer_size = offset_count = max_width = 0
    for node_index in range(nodes.size):
        node = nodes[node_index]
        is_leaf = node_index < leaf_count
        node.list_offset = offset_count
        node.value_offset = buffer_size
        buffer_size += node.size * (include_values | is_leaf)
        node.adjoint_offset = buffer_size
        buffer_size += node.size * (node.needs_adjoint & (include_adjoints | is_leaf))
        if is_leaf:
            offset_count += node.size // node.lane_count + 2 * node.clamp_count
        else:
            offset_count += 2 * node.block_count + node.outer_size + node.width
            max_width = node.width if node.width > max_width else max_width
            steps[node_index - leaf_count] = node_index
    return buffer_size, offset_count, max_width


@kernel(interpretable=True)
def allocate_stacked_tables(
    nodes: Records, steps: Indices, pending_steps: Indices, buffer_start: int, stack_values: bool
) -> int:
    """Reorder the steps depth first, and let their values or their adjoints share storage from `buffer_start` on.

    Such a table is needed only until its neighbor in the tree has run. So there are two stacks: a step is on one and
    its operands are on the other. `stack_values` selects the values instead of the adjoints. Returns the buffer size.

    nodes: (node_count,); the offsets of the steps are written. steps: (leaf_count - 1,), written.
    pending_steps: (leaf_count,), scratch.
    """
    leaf_count = steps.size + 1
    root = nodes[nodes.size - 1]
    root.adjoint_offset = root.stack_top = root.has_odd_depth = 0
    even_stack_size = root.size
    odd_stack_size = 0
    pending_steps[0] = nodes.size - 1
    pending_count = 1
    for position in range(steps.size - 1, -1, -1):
        pending_count -= 1
        steps[position] = pending_steps[pending_count]
        step = nodes[steps[position]]
        stack_top = step.stack_top
        # The larger subtree is computed first, so that only small tables are held while it runs.
        is_a_larger = nodes[step.operand_a].subtree_size > nodes[step.operand_b].subtree_size
        larger_operand = step.operand_a if is_a_larger else step.operand_b
        smaller_operand = step.operand_a + step.operand_b - larger_operand
        for operand_index in (larger_operand, smaller_operand):
            if operand_index >= leaf_count:
                node = nodes[operand_index]
                node.adjoint_offset = stack_top
                node.stack_top = step.adjoint_offset
                node.has_odd_depth = not step.has_odd_depth
                stack_top += node.size * (node.needs_adjoint | stack_values)
                pending_steps[pending_count] = operand_index
                pending_count += 1
        if step.has_odd_depth:
            even_stack_size = stack_top if stack_top > even_stack_size else even_stack_size
        else:
            odd_stack_size = stack_top if stack_top > odd_stack_size else odd_stack_size
    for node_index in range(leaf_count, nodes.size):
        node = nodes[node_index]
        node.adjoint_offset += buffer_start + even_stack_size * node.has_odd_depth
        node.value_offset = node.adjoint_offset if stack_values else node.value_offset
    return buffer_start + even_stack_size + odd_stack_size  # type: ignore[no-any-return]
