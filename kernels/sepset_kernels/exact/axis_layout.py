"""The loop structure of each contraction step, which determines the axis order of its operands."""

from sepset_kernels.jit import Indices, Record, Records, kernel, numba_inline

# A variable's `tag` records which operands of the current step contain it.
_IN_A = 1
_IN_B = 2
_IN_BOTH = 3

# A variable's `role` is its axis group, from the outermost to the innermost.
_BLOCK_ROLE = 0
_OUTER_ROLE = 1
_SUMMED_ROLE = 2
_INNER_ROLE = 3
_ROLE_COUNT = 4

_MIN_WIDTH = 4  # below this, a scalar loop is faster than a vectorized one
_EFFICIENT_WIDTH = 16  # up to this, a longer inner loop matters more than the cache
_ALWAYS_VECTORIZED_WIDTH = 32
_MAX_WIDTH = 256
_MAX_BLOCK_ENTRIES = 1 << 15  # entries of `a` that a block reuses, which should stay in the cache
_MAX_BLOCK_TERMS = 1 << 26  # work can only be interrupted between blocks
_MIN_SHARED_STEP_TERMS = 1 << 18  # threads share a step of this size, block by block
_MIN_MERGED_BLOCK_COUNT = 64  # with fewer blocks, the inner loop of such a step takes no further variable


@kernel(interpretable=True)
def order_axes(variables: Records, nodes: Records, axes: Indices, step_variables: Indices) -> tuple[float, float]:
    """Choose the loops of every step from the root down, and return the numbers of products and of result entries.

    variables: (variable_count + 1,); its scratch fields are overwritten.
    nodes: (node_count,); the loop fields of the steps are written.
    axes: (axis_count,), in which the root's axes are already ordered. Those of the other nodes are reordered.
    step_variables: (variable_count + 1,), scratch.
    """
    for variable in variables:
        variable.tag = 0
    term_count = entry_count = 0.0
    for node_index in range(nodes.size - 1, nodes.size // 2, -1):
        step = nodes[node_index]
        a_tag, shared_size = _classify_variables(step, variables, nodes, axes, step_variables)
        a = nodes[step.operand_a]
        b = nodes[step.operand_b]
        _choose_inner_variables(step, a, b, variables, step_variables, a_tag, shared_size)
        _order_operand_axes(step, a, b, variables, axes, step_variables, a_tag)
        term_count += 1.0 * step.size * step.summed_size
        entry_count += step.size
    return term_count, entry_count


@numba_inline
def _classify_variables(
    step: Record, variables: Records, nodes: Records, axes: Indices, step_variables: Indices
) -> tuple[int, int]:
    """Tag each variable of `step` with the operands that contain it, and make `a` the larger operand.

    Returns the tag of the variables that only `a` has, and the joint size of those that all three tables have.

    step_variables: (variable_count + 1,), written: the result's variables, then the summed ones. The other arrays are
    as in `order_axes`.
    """
    a = nodes[step.operand_a]
    b = nodes[step.operand_b]
    for axis in range(a.axis_start, a.axis_start + a.rank):
        variables[axes[axis]].tag = _IN_A
        variables[axes[axis]].role = _SUMMED_ROLE
    for axis in range(b.axis_start, b.axis_start + b.rank):
        variables[axes[axis]].tag += _IN_B
    shared_size = 1
    for axis in range(step.rank):
        step_variables[axis] = axes[step.axis_start + axis]
        variable = variables[step_variables[axis]]
        variable.role = _BLOCK_ROLE
        shared_size *= variable.size if variable.tag == _IN_BOTH else 1
    variable_count = step.rank
    step.summed_size = 1
    for axis in range(a.axis_start, a.axis_start + a.rank):
        if variables[axes[axis]].role == _SUMMED_ROLE:
            step_variables[variable_count] = axes[axis]
            step.summed_size *= variables[axes[axis]].size
            variable_count += 1
    step.summed_rank = variable_count - step.rank
    if (b.lane_count > a.lane_count) | (b.lane_count == a.lane_count) & (b.size > a.size):
        step.operand_a, step.operand_b = step.operand_b, step.operand_a
        return _IN_B, shared_size
    return _IN_A, shared_size


@numba_inline
def _choose_inner_variables(
    step: Record, a: Record, b: Record, variables: Records, step_variables: Indices, a_tag: int, shared_size: int
) -> None:
    """Choose the variables of the contiguous loop among the innermost ones of the result, and set all roles.

    The arrays are as in `_classify_variables`.
    """
    a_only_size = a.size // (shared_size * step.summed_size)
    step.outer_size = b.size // (shared_size * step.summed_size)
    has_row_axis = step.lane_count > 1
    if has_row_axis:
        step.is_elementwise = b.lane_count > 1
    else:
        step.is_elementwise = (a_only_size < _EFFICIENT_WIDTH) & (shared_size > 2 * a_only_size)
    available_width = shared_size if step.is_elementwise else a_only_size
    is_vectorized = (
        has_row_axis
        | (available_width >= _ALWAYS_VECTORIZED_WIDTH)
        | (available_width >= _MIN_WIDTH) & (2 * available_width > step.summed_size)
    )
    step.width = 1
    step.is_contiguous = True
    has_skipped_axis = False
    for position in range(step.rank - 1, -1, -1):
        variable = variables[step_variables[position]]
        block_size = step.width * variable.size * step.summed_size
        is_within_limits = (block_size <= _MAX_BLOCK_ENTRIES) & (step.width * variable.size <= _MAX_WIDTH)
        if (step.width >= _ALWAYS_VECTORIZED_WIDTH) & (1.0 * step.size * step.summed_size >= _MIN_SHARED_STEP_TERMS):
            is_within_limits &= a.size >= _MIN_MERGED_BLOCK_COUNT * step.summed_size * step.width
        if step.width < (2 if has_row_axis else _EFFICIENT_WIDTH):
            is_within_limits = has_row_axis | (block_size * step.outer_size <= _MAX_BLOCK_TERMS)
        if is_vectorized & is_within_limits & (variable.tag == (_IN_BOTH if step.is_elementwise else a_tag)):
            variable.role = _INNER_ROLE
            step.width *= variable.size
            step.is_contiguous &= not has_skipped_axis
            continue
        has_skipped_axis = True
        if variable.tag & a_tag:
            step.block_rank += 1
        else:
            variable.role = _OUTER_ROLE
            step.outer_rank += 1


@numba_inline
def _order_operand_axes(
    step: Record, a: Record, b: Record, variables: Records, axes: Indices, step_variables: Indices, a_tag: int
) -> None:
    """Order the operands' axes by role, and within a role as in the result, and clear the tags.

    The arrays are as in `_classify_variables`. The operands' ranges of `axes` are written.
    """
    step.block_count = a.size // (step.summed_size * step.width)
    next_a_axis = a.axis_start
    next_b_axis = b.axis_start
    for role in range(_ROLE_COUNT):
        for position in range(step.rank + step.summed_rank):
            variable = variables[step_variables[position]]
            if variable.role == role:
                if variable.tag & a_tag:
                    axes[next_a_axis] = step_variables[position]
                    next_a_axis += 1
                if variable.tag != a_tag:
                    axes[next_b_axis] = step_variables[position]
                    next_b_axis += 1
                variable.tag = 0
