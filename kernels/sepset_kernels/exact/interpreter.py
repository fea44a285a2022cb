"""The interpreter of contraction programs.

One call can load the evidence, run both passes and read the posteriors, because for a small query the overhead of a
call exceeds the arithmetic.
"""

from sepset_kernels.exact.contraction import WHOLE_STEP, StepPart, backpropagate_adjoints, contract_operands, fill_array
from sepset_kernels.exact.leaf_tables import add_posteriors, load_indicators
from sepset_kernels.exact.rescaling import is_product_in_range, propagate_bounds, rescale_table
from sepset_kernels.jit import Codes, Floats, Indices, Records, get_pointer, helper, kernel
from sepset_kernels.semirings import Semiring, get_zero

# Bit flags of `actions`. The first five are performed in this order.
LOAD_EVIDENCE = 1
UPWARD_PASS = 2
SEED_ADJOINT = 4
DOWNWARD_PASS = 8
READ_POSTERIORS = 16
HAS_SOFT_EVIDENCE = 32  # the indicators already hold soft evidence, which hard evidence only masks

# The rows of `lane_values`. A scale is the log of the constant by which tables have been divided.
TOTAL_SCALE = 0
CONSTANT_SCALE = 1  # of the leaves that are loaded once
VARYING_SCALE = 2  # of the leaves that depend on the evidence
ADJOINT_SCALE = 3  # never read, because posteriors are normalized
ROW_WEIGHT = 4


@kernel(interpretable=True)
def run_program(
    nodes: Records,
    steps: Indices,
    offset_table: Indices,
    codes: Codes,
    buffer: Floats,
    table_bounds: Records,
    lane_values: Floats,
    scratch: Floats,
    output_starts: Indices,
    out: Floats,
    actions: int,
    semiring: Semiring,
) -> bool:
    """Perform `actions`. Return False if linear space could underflow or overflow.

    nodes, offset_table, buffer, table_bounds: as described in `program`. The last two are updated.
    steps: (step_count,), node indices in upward order. codes: (column_count, lane_count), the hard evidence.
    lane_values: (ROW_WEIGHT + 1, lane_count), updated. scratch: (max_width,).
    output_starts, out: as in `add_posteriors`.
    """
    if actions & LOAD_EVIDENCE:
        reset_total_scales(lane_values)
        load_indicators(nodes, offset_table, codes, actions & HAS_SOFT_EVIDENCE > 0, buffer, table_bounds, semiring)
    if actions & UPWARD_PASS and not run_upward_steps(
        nodes, steps, offset_table, buffer, table_bounds, lane_values[TOTAL_SCALE], scratch, WHOLE_STEP, True, semiring
    ):
        return False
    if actions & SEED_ADJOINT:
        seed_root_adjoint(nodes, buffer, table_bounds, semiring)
    if actions & DOWNWARD_PASS and not run_downward_steps(
        nodes,
        steps,
        offset_table,
        buffer,
        table_bounds,
        lane_values[ADJOINT_SCALE],
        scratch,
        WHOLE_STEP,
        True,
        out[:0],
        semiring,
    ):
        return False
    if actions & READ_POSTERIORS:
        return add_posteriors(
            nodes, output_starts, offset_table, codes, buffer, table_bounds, lane_values[ROW_WEIGHT], out, semiring
        )
    return True


@helper
def reset_total_scales(lane_values: Floats) -> None:
    """Start a run with the scales of its leaves. lane_values: (ROW_WEIGHT + 1, lane_count)."""
    for lane in range(lane_values.shape[1]):
        lane_values[TOTAL_SCALE, lane] = lane_values[CONSTANT_SCALE, lane] + lane_values[VARYING_SCALE, lane]
        lane_values[VARYING_SCALE, lane] = 0


@helper
def seed_root_adjoint(nodes: Records, buffer: Floats, table_bounds: Records, semiring: Semiring) -> None:
    """Set the root's adjoint to one, if it has any. The arrays are as in `run_program`."""
    root = nodes[nodes.size - 1]
    bounds = table_bounds[2 * nodes.size - 1]
    bounds.lower = 1.0
    bounds.upper = 1.0
    unit_value = 1.0 if get_zero(semiring) == 0 else 0.0
    fill_array(get_pointer(buffer, root.adjoint_offset), root.size * root.needs_adjoint, unit_value)


@helper
def run_upward_steps(
    nodes: Records,
    steps: Indices,
    offset_table: Indices,
    buffer: Floats,
    table_bounds: Records,
    log_scales: Floats,
    scratch: Floats,
    part: StepPart,
    is_whole: bool,
    semiring: Semiring,
) -> bool:
    """Compute `part` of each step, and rescale the result if it `is_whole`.

    log_scales: (lane_count,), accumulated. The other arrays and the result are as in `run_program`.
    """
    for position in range(steps.size):
        step = nodes[steps[position]]
        a_bounds = table_bounds[step.operand_a]
        b_bounds = table_bounds[step.operand_b]
        if get_zero(semiring) == 0 and not is_product_in_range(a_bounds, b_bounds, step.summed_size):
            return False
        contract_operands(step, nodes, offset_table, buffer, scratch, part, semiring)
        bounds = table_bounds[steps[position]]
        if is_whole and propagate_bounds(bounds, a_bounds, b_bounds, step.summed_size, semiring):
            rescale_table(step, get_pointer(buffer, step.value_offset), bounds, log_scales, semiring)
    return True


@helper
def run_downward_steps(
    nodes: Records,
    steps: Indices,
    offset_table: Indices,
    buffer: Floats,
    table_bounds: Records,
    log_scales: Floats,
    scratch: Floats,
    part: StepPart,
    is_whole: bool,
    accumulator: Floats,
    semiring: Semiring,
) -> bool:
    """Compute the adjoints of the operands of each step, from the last to the first.

    accumulator: (0,), or an array that receives the adjoint of `b` in place of `buffer`. The other arguments and the
    result are as in `run_upward_steps`.
    """
    for position in range(steps.size - 1, -1, -1):
        step = nodes[steps[position]]
        if not step.needs_adjoint:
            continue
        a = nodes[step.operand_a]
        b = nodes[step.operand_b]
        adjoint_bounds = table_bounds[nodes.size + steps[position]]
        if get_zero(semiring) == 0 and not (
            is_product_in_range(adjoint_bounds, table_bounds[step.operand_a], a.size)
            & is_product_in_range(adjoint_bounds, table_bounds[step.operand_b], b.size)
        ):
            return False
        b_adjoint = get_pointer(accumulator, 0) if accumulator.size else get_pointer(buffer, b.adjoint_offset)
        backpropagate_adjoints(step, a, b, offset_table, buffer, b_adjoint, scratch, part, semiring)
        for operand_position in range(2 if is_whole else 0):
            operand_index = step.operand_b if operand_position else step.operand_a
            if propagate_adjoint_bounds(nodes, steps[position], operand_index, table_bounds, semiring):
                operand = nodes[operand_index]
                adjoint = get_pointer(buffer, operand.adjoint_offset)
                rescale_table(operand, adjoint, table_bounds[nodes.size + operand_index], log_scales, semiring)
    return True


@helper
def propagate_adjoint_bounds(
    nodes: Records, step_index: int, operand_index: int, table_bounds: Records, semiring: Semiring
) -> bool:
    """Derive the bounds of an operand's adjoint, if it has one, and return whether it must be rescaled."""
    if not nodes[operand_index].needs_adjoint:
        return False
    sibling_index = nodes[step_index].operand_a + nodes[step_index].operand_b - operand_index
    return propagate_bounds(
        table_bounds[nodes.size + operand_index],
        table_bounds[nodes.size + step_index],
        table_bounds[sibling_index],
        nodes[sibling_index].size,
        semiring,
    )
