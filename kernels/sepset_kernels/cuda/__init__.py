"""Kernels for NVIDIA GPUs. They need the extra `cuda`.

A kernel is the code of one thread. None uses shared memory or barriers, so threads may run in any order, and the
tests can run the same source on the CPU by replacing `runtime`, the only module that imports the compiler.

Belief propagation and Gibbs sampling share the layout of a pairwise model. Each edge e has two arcs: 2e points to its
first variable, and 2e + 1 to its second. Arrays over states are padded to `label_count` states for each variable.

- sizes: (variable_count,), the number of states.
- arc_targets: (2 * edge_count,), the variable to which each arc points.
- table_offsets, multipliers: (edge_count,). A multiplier is positive if its table has an entry of -inf.
- log_tables: (entry_count,). An edge's table has a row for each state of its first variable.
- log_unaries: (variable_count * label_count,), with -inf for padding and for states that the evidence excludes.
- arc_starts: (variable_count + 1,), and incoming_arcs: (2 * edge_count,): the arcs that point to each variable.
- color_variables: (color_size,), the variables of one color of a proper coloring. They are conditionally independent.
"""
