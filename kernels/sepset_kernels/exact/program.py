"""The records of a contraction program: a binary tree of tables, in which each step multiplies two tables and sums.

The leaves are factors and evidence indicators. A step computes the batched matrix product

    c[block, j, w] = sum over k of a[block, k, w] * b[block, j, k]

Each index ranges over the joint states of a group of variables: `block` over the batch variables, of which `b` may
lack some, `j` over the outer variables, which only `b` has, `k` over the summed variables and `w` over the inner ones.
In an elementwise step `b` has the axis `w` too. Every table is read by one step only, so it is stored in that step's
axis order, with `w` contiguous, and the step that writes it scatters its results through lists of offsets.

The rows of a frame are one more variable, the last, which is never summed and is always innermost. Its states are
called lanes.

The kernels of this package share these arrays:

- variables: (variable_count + 1,) of `VARIABLE_DTYPE`. The last record is the row variable.
- nodes: (2 * leaf_count - 1,) of `NODE_DTYPE`: the leaves, then the steps. The last is the root.
- axes: (at least the sum of the nodes' ranks,), the concatenated variable indices of the tables.
- offset_table: (offset_count,), the concatenated offset lists of the nodes. See `offset_tables`.
- buffer: (buffer_size,), the values and adjoints of all tables.
- table_bounds: (2 * node_count,) of `BOUNDS_DTYPE`, for the values of each node and then for their adjoints.
"""

import numpy as np

from sepset_kernels.jit import create_record_dtype

# Elimination phases. Summed variables are eliminated before maximized ones, and retained ones are never eliminated.
SUMMED = 0
MAXIMIZED = 1
RETAINED = 2

VARIABLE_DTYPE = create_record_dtype(
    size=np.int64,  # the number of feasible states; 1 if it is clamped
    full_size=np.int64,  # the number of states in the model
    start=np.int64,  # its offset in arrays with an entry for every state
    column=np.int64,  # the index of its evidence along the first axis of the codes
    phase=np.int64,
    is_included=np.bool_,  # it is part of the reduced model
    is_clamped=np.bool_,  # its only state is read from the evidence at each run
    has_indicator=np.bool_,  # it has an evidence indicator leaf
    needs_marginal=np.bool_,
    # Scratch fields of the planning kernels.
    bucket=np.int64,  # the bucket in which it is eliminated
    clique_size=np.float64,  # the number of entries of its elimination clique
    table_count=np.int64,  # the number of unconsumed tables that contain it
    link=np.int64,  # the index of a related factor, leaf, slot or variable, as each kernel describes
    tag=np.int64,  # a temporary value, as each kernel describes
    role=np.int64,  # its axis group in the current step
    stride=np.int64,
)

NODE_DTYPE = create_record_dtype(
    axis_start=np.int64,  # the table's variables are axes[axis_start : axis_start + rank]
    rank=np.int64,
    size=np.int64,
    lane_count=np.int64,  # the length of its row axis, or 1 if it has none
    value_offset=np.int64,  # in the buffer
    adjoint_offset=np.int64,  # in the buffer, of the derivative of the partition function by its values
    list_offset=np.int64,  # of its lists in the offset table
    needs_adjoint=np.bool_,
    # Fields of leaves. The factors precede the other leaves.
    source=np.int64,  # the index of its factor or of its indicator's variable, or -1 for a table of ones
    column=np.int64,  # the evidence column of an indicator's variable
    is_factor=np.bool_,
    is_varying=np.bool_,  # it depends on the evidence
    clamp_count=np.int64,  # the number of clamped variables in its scope
    # Fields of steps.
    operand_a=np.int64,  # a node index, or -1 in a leaf
    operand_b=np.int64,
    block_count=np.int64,  # the range of `block`
    outer_size=np.int64,  # the range of `j`
    summed_size=np.int64,  # the range of `k`
    width=np.int64,  # the range of `w`
    block_rank=np.int64,
    outer_rank=np.int64,
    summed_rank=np.int64,
    is_elementwise=np.bool_,  # `b` has the axis `w`
    is_contiguous=np.bool_,  # `w` is contiguous in `c` too
    is_maximized=np.bool_,
    # Scratch fields of the planning kernels.
    next_node=np.int64,  # in the linked list of a bucket
    subtree_size=np.int64,  # the number of entries that the steps of its subtree write
    stack_top=np.int64,  # the first free offset in the stack of its operands
    has_odd_depth=np.bool_,
)

BOUNDS_DTYPE = create_record_dtype(lower=np.float64, upper=np.float64)
"""Bounds on the nonzero entries of a table in linear space."""
