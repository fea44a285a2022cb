"""One step of a contraction program, and its reverse-mode derivative.

Both process a `StepPart`, so that a large step can be divided among threads and interrupted. The indices `block`,
`j`, `k` and `w`, and the arrays `nodes`, `offset_table` and `buffer`, are described in `program`.
"""

from sepset_kernels.jit import Floats, Indices, Record, Records, get_pointer, helper, numba_inline
from sepset_kernels.semirings import Semiring, add_values, define_operation, get_zero, multiply_values
from sepset_kernels.simd import LANE_COUNT, load_vector
from sepset_kernels.simd_math import reduce_sum

type StepPart = tuple[int, int, int, int]
"""The start and stop of a range of blocks, and of a range of offsets in `b`. Either can exceed the step's size.

The downward pass skips the blocks that read `b` outside the second range. So parts whose second ranges are disjoint
never write the same entry of its adjoint.
"""
WHOLE_STEP = (0, 1 << 62, 0, 1 << 62)


@numba_inline
def contract_operands(
    step: Record,
    nodes: Records,
    offset_table: Indices,
    buffer: Floats,
    scratch: Floats,
    part: StepPart,
    semiring: Semiring,
) -> None:
    """Compute c[block, j, w] = sum over k of a[block, k, w] * b[block, j, k].

    buffer: (buffer_size,); the step's values are written. scratch: (at least step.width,).
    """
    start_block, stop_block, _, _ = part
    block_count = step.block_count
    outer_size = step.outer_size
    summed_size = step.summed_size
    width = step.width
    is_elementwise = step.is_elementwise
    block_offsets, outer_offsets, inner_offsets, b_offsets = _get_offset_lists(step, offset_table)
    a = get_pointer(buffer, nodes[step.operand_a].value_offset)
    b = get_pointer(buffer, nodes[step.operand_b].value_offset)
    c = get_pointer(buffer, step.value_offset)
    for block in range(start_block, stop_block if stop_block < block_count else block_count):
        a_block = get_pointer(a, block * summed_size * width)
        for j in range(outer_size):
            b_block = get_pointer(b, b_offsets[block] + j * summed_size * (width if is_elementwise else 1))
            out = get_pointer(c, block_offsets[block] + outer_offsets[j])
            if width == 1:
                out[0] = compute_dot_product(semiring, a_block, b_block, summed_size)
                continue
            c_row = out if step.is_contiguous else get_pointer(scratch, 0)
            fill_array(c_row, width, get_zero(semiring))
            for k in range(summed_size):
                a_row = get_pointer(a_block, k * width)
                if is_elementwise:
                    _add_product(c_row, a_row, get_pointer(b_block, k * width), width, semiring)
                elif b_block[k] != get_zero(semiring):
                    _add_multiple(c_row, a_row, b_block[k], width, semiring)
            for w in range(0 if step.is_contiguous else width):
                out[inner_offsets[w]] = c_row[w]


@numba_inline
def backpropagate_adjoints(
    step: Record,
    a: Record,
    b: Record,
    offset_table: Indices,
    buffer: Floats,
    b_adjoint: Floats,
    scratch: Floats,
    part: StepPart,
    semiring: Semiring,
) -> None:
    """Compute da[block, k, w] = sum over j of dc[block, j, w] * b[block, j, k], and db likewise.

    da, db and dc are the adjoints. One that is not needed is skipped, by multiplying its offsets and lengths by a
    flag. Entries whose value is zero may be skipped too, because no posterior depends on their adjoints.

    buffer: (buffer_size,); the adjoint of `a` is written. b_adjoint: (b.size,), written in the range of `part`.
    scratch: (at least step.width,).
    """
    start_block, stop_block, start_b_offset, stop_b_offset = part
    block_count = step.block_count
    outer_size = step.outer_size
    summed_size = step.summed_size
    width = step.width
    is_elementwise = step.is_elementwise
    block_offsets, outer_offsets, inner_offsets, b_offsets = _get_offset_lists(step, offset_table)
    needs_da = a.needs_adjoint
    needs_db = b.needs_adjoint
    cleared_count = (stop_b_offset if stop_b_offset < b.size else b.size) - start_b_offset
    fill_array(get_pointer(b_adjoint, start_b_offset * needs_db), cleared_count * needs_db, get_zero(semiring))
    for block in range(start_block, stop_block if stop_block < block_count else block_count):
        if not start_b_offset <= b_offsets[block] < stop_b_offset:
            continue
        a_block = get_pointer(buffer, a.value_offset + block * summed_size * width)
        da_block = get_pointer(buffer, a.adjoint_offset + block * summed_size * width * needs_da)
        fill_array(da_block, summed_size * width * needs_da, get_zero(semiring))
        for j in range(outer_size):
            b_start = b_offsets[block] + j * summed_size * (width if is_elementwise else 1)
            b_block = get_pointer(buffer, b.value_offset + b_start)
            db_block = get_pointer(b_adjoint, b_start * needs_db)
            dc = get_pointer(buffer, step.adjoint_offset + block_offsets[block] + outer_offsets[j])
            if width == 1:
                _add_multiple(da_block, b_block, dc[0], summed_size * needs_da, semiring)
                _add_multiple(db_block, a_block, dc[0], summed_size * needs_db, semiring)
                continue
            dc_row = dc if step.is_contiguous else get_pointer(scratch, 0)
            for w in range(0 if step.is_contiguous else width):
                dc_row[w] = dc[inner_offsets[w]]
            for k in range(summed_size):
                a_row = get_pointer(a_block, k * width)
                da_row = get_pointer(da_block, k * width * needs_da)
                if is_elementwise:
                    _add_product(da_row, dc_row, get_pointer(b_block, k * width), width * needs_da, semiring)
                    _add_product(get_pointer(db_block, k * width * needs_db), dc_row, a_row, width * needs_db, semiring)
                elif b_block[k] != get_zero(semiring):
                    _add_multiple(da_row, dc_row, b_block[k], width * needs_da, semiring)
                    if needs_db:
                        total = compute_dot_product(semiring, dc_row, a_row, width)
                        db_block[k] = add_values(semiring, db_block[k], total)


@helper
def _get_offset_lists(step: Record, offset_table: Indices) -> tuple[Indices, Indices, Indices, Indices]:
    """Return the offsets in `c` of each block, each `j` and each `w`, and the offset in `b` of each block."""
    outer_start = step.list_offset + step.block_count
    return (
        get_pointer(offset_table, step.list_offset),
        get_pointer(offset_table, outer_start),
        get_pointer(offset_table, outer_start + step.outer_size),
        get_pointer(offset_table, outer_start + step.outer_size + step.width),
    )


@helper
def fill_array(out: Floats, count: int, value: float) -> None:
    """Set `out[:count]` to `value`."""
    for i in range(count):
        out[i] = value


@helper
def _add_multiple(out: Floats, x: Floats, multiplier: float, count: int, semiring: Semiring) -> None:
    """Compute `out[:count] += x[:count] * multiplier` in the semiring."""
    for i in range(count):
        out[i] = add_values(semiring, out[i], multiply_values(semiring, x[i], multiplier))


@helper
def _add_product(out: Floats, x: Floats, y: Floats, count: int, semiring: Semiring) -> None:
    """Compute `out[:count] += x[:count] * y[:count]` in the semiring."""
    for i in range(count):
        out[i] = add_values(semiring, out[i], multiply_values(semiring, x[i], y[i]))


def _compute_vectorized_dot_product(semiring: Semiring, x: Floats, y: Floats, count: int) -> float:
    """Add the products in a fixed order, so that the result does not depend on the compiler's vectorization."""
    total = 0.0
    vectorized_count = count - count % LANE_COUNT
    if vectorized_count:
        totals = load_vector(x, 0) * load_vector(y, 0)
        for start in range(LANE_COUNT, vectorized_count, LANE_COUNT):
            totals += load_vector(x, start) * load_vector(y, start)
        total = reduce_sum(totals)
    for i in range(vectorized_count, count):
        total += x[i] * y[i]
    return total


def _compute_scalar_dot_product(semiring: Semiring, x: Floats, y: Floats, count: int) -> float:
    total: float = get_zero(semiring)
    for i in range(count):
        total = add_values(semiring, total, multiply_values(semiring, x[i], y[i]))
    return total


compute_dot_product = define_operation(
    _compute_vectorized_dot_product, _compute_scalar_dot_product, _compute_scalar_dot_product
)
"""Return the sum of `x[:count] * y[:count]` in the semiring."""
