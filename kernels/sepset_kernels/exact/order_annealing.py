"""Simulated annealing of an elimination order, by rotations of its elimination tree.

The tree has a node for each variable, and then a leaf for each factor. A variable's *separator* holds the variables
that it adjoins when it is eliminated: the union of its children's separators, without itself. A factor's separator is
its scope. The parent of a node is the member of its separator that is eliminated first.

A rotation eliminates a variable after its parent instead of before it. The variable inherits the parent's separator,
so only one separator is recomputed, and a move takes about as long as reading two cliques.
"""

import math

import numpy as np

from sepset_kernels.jit import (
    Codes,
    Flags,
    Floats,
    Indices,
    Record,
    Records,
    create_record_dtype,
    get_pointer,
    helper,
    kernel,
)
from sepset_kernels.random import generate_random_bits, generate_uniform
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

TREE_NODE_DTYPE = create_record_dtype(
    parent=np.int64,  # a node index, or -1; so are the next two
    first_child=np.int64,
    next_sibling=np.int64,
    separator_length=np.int64,
    separator_start=np.int64,  # in `separators`
    separator_size=np.float64,  # the number of its joint states
    size=np.float64,  # the number of the variable's states, or 0 if it is not in the graph
    position=np.int64,  # in the initial order
    pending_child_count=np.int64,
    visit_stamp=np.int64,  # of the latest union that included the variable
    is_moved=np.bool_,  # the proposed rotation makes it a child of its grandparent
)

SEPARATOR_CAPACITY = 64
"""The length of a variable's range of `separators`. A longer separator would have over 1e18 joint states."""
_CONTINUATION_PROBABILITY = 0.9  # of rotating the same variable again; single rotations would rarely cross a clique
_MAX_MOVE_VISIT_COUNT = 2048  # a costlier move is rejected; otherwise a sweep would be quadratic in a node's children
_VISITS_PER_CHILD = 8

# The columns of `counters`.
VISIT_COUNT = 0
EDGE_COUNT = 1


@kernel
def anneal_orders(
    queue: TaskQueue,
    thread_index: int,
    scope_starts: Indices,
    scope_variables: Indices,
    factor_mask: Flags,
    variables: Records,
    initial_order: Indices,
    inverse_temperatures: Floats,
    seed: np.uint64,
    trees: Records,
    separator_buffers: Codes,
    orders: Indices,
    clique_sizes: Floats,
    counters: Indices,
) -> None:
    """Anneal `initial_order` in independent chains, each of which is a task.

    scope_starts: (factor_count + 1,). scope_variables: (slot_count,). factor_mask: (factor_count,).
    variables: (variable_count + 1,). initial_order: (eliminated_count,), variables with several states.
    inverse_temperatures: (chain_count, sweep_count).
    trees: (thread_count, variable_count + 1 + factor_count), scratch.
    separator_buffers: (thread_count, (variable_count + 1) * SEPARATOR_CAPACITY + slot_count), scratch.
    orders: (chain_count, eliminated_count), written. Each variable follows its descendants, so a stable sort by phase
    gives the elimination order. clique_sizes: (chain_count, variable_count + 1), zeros, written.
    counters: (chain_count, 2), zeros, written: the columns `VISIT_COUNT` and `EDGE_COUNT`.
    """
    while claim_task(queue, thread_index, len(orders)):
        chain = get_claimed_task(queue, thread_index)
        tree = trees[thread_index]
        separators = separator_buffers[thread_index]
        _build_tree(scope_starts, scope_variables, factor_mask, variables, tree, separators, initial_order)
        chain_seed = generate_random_bits(seed, chain)
        counters[chain, VISIT_COUNT] = _anneal_tree(
            variables, tree, separators, initial_order, inverse_temperatures[chain], chain_seed
        )
        _write_postorder(tree, initial_order, orders[chain])
        for node_index in initial_order:
            clique_sizes[chain, node_index] = tree[node_index].size * tree[node_index].separator_size
            counters[chain, EDGE_COUNT] += tree[node_index].separator_length


@helper
def _anneal_tree(
    variables: Records, tree: Records, separators: Codes, order: Indices, inverse_temperatures: Floats, seed: np.uint64
) -> int:
    """Sweep over `order` once at each inverse temperature, and return the number of separator entries read.

    A rotation that multiplies the total size of its two cliques by `ratio` is accepted with probability
    `ratio ** -inverse_temperature`. Variables of different phases are never exchanged.
    """
    proposal = tree[variables.size - 1]  # the row variable is not in the graph, so its node is free
    stamp = order.size
    visit_count = 0
    for inverse_temperature in inverse_temperatures:
        for node_index in order:
            node = tree[node_index]
            while node.parent >= 0 and variables[node.parent].phase == variables[node_index].phase:
                parent = tree[node.parent]
                stamp += 1
                move_visit_count = _propose_rotation(tree, separators, node_index, proposal, stamp)
                visit_count += move_visit_count
                if move_visit_count > _MAX_MOVE_VISIT_COUNT or proposal.separator_length > SEPARATOR_CAPACITY - 3:
                    break
                old_size = node.separator_size * node.size + parent.separator_size * parent.size
                new_size = proposal.separator_size * parent.size + parent.separator_size * node.size
                acceptance_probability = 1.0
                if new_size > old_size:
                    acceptance_probability = math.exp(inverse_temperature * math.log(old_size / new_size))
                uniform = generate_uniform(seed, stamp)
                if uniform >= acceptance_probability:
                    break
                _rotate_tree(tree, node_index, proposal)
                if uniform > _CONTINUATION_PROBABILITY * acceptance_probability:
                    break
    return visit_count


@helper
def _build_tree(
    scope_starts: Indices,
    scope_variables: Indices,
    factor_mask: Flags,
    variables: Records,
    tree: Records,
    separators: Codes,
    order: Indices,
) -> None:
    """Build the elimination tree of `order`. The arrays are as in `anneal_orders`."""
    for variable_index in range(variables.size):
        variable = variables[variable_index]
        node = tree[variable_index]
        node.size = variable.size * (variable.is_included & (variable.size > 1))
        node.position = order.size
        node.parent = -1
        node.first_child = -1
        node.pending_child_count = 0
        node.visit_stamp = 0
        node.separator_start = variable_index * SEPARATOR_CAPACITY
        node.separator_length = 0
    for position in range(order.size):
        tree[order[position]].position = position
    for factor in range(factor_mask.size):
        leaf = tree[variables.size + factor]
        leaf.separator_start = variables.size * SEPARATOR_CAPACITY + scope_starts[factor]
        leaf.separator_length = 0
        for slot in range(scope_starts[factor], scope_starts[factor + 1]):
            if factor_mask[factor] and tree[scope_variables[slot]].size > 0:
                separators[leaf.separator_start + leaf.separator_length] = scope_variables[slot]
                leaf.separator_length += 1
        if leaf.separator_length > 1:
            _attach_to_parent(tree, separators, variables.size + factor, order.size)
    for position in range(order.size):
        node = tree[order[position]]
        node.visit_stamp = position + 1
        child_index = node.first_child
        while child_index >= 0:
            _add_to_separator(tree, separators, node, tree[child_index], position + 1)
            child_index = tree[child_index].next_sibling
        _update_separator_size(tree, separators, node)
        _attach_to_parent(tree, separators, order[position], order.size)


@helper
def _attach_to_parent(tree: Records, separators: Codes, node_index: int, eliminated_count: int) -> None:
    """Make a node the child of the first eliminated member of its separator, if there is one."""
    node = tree[node_index]
    min_position = eliminated_count
    for offset in range(node.separator_start, node.separator_start + node.separator_length):
        if tree[separators[offset]].position < min_position:
            min_position = tree[separators[offset]].position
            node.parent = separators[offset]
    if min_position < eliminated_count:
        _add_child(tree, node.parent, node_index)


@helper
def _add_child(tree: Records, parent_index: int, child_index: int) -> None:
    tree[child_index].parent = parent_index
    tree[child_index].next_sibling = tree[parent_index].first_child
    tree[parent_index].first_child = child_index


@helper
def _add_to_separator(tree: Records, separators: Codes, node: Record, child: Record, stamp: int) -> None:
    """Append the members of the separator of `child` that lack `stamp` to the separator of `node`, and stamp them."""
    members = get_pointer(separators, child.separator_start)
    out = get_pointer(separators, node.separator_start)
    length = node.separator_length
    for i in range(child.separator_length):
        member = tree[np.uint32(members[i])]
        out[length] = members[i]
        length += member.visit_stamp != stamp
        member.visit_stamp = stamp
    node.separator_length = length


@helper
def _update_separator_size(tree: Records, separators: Codes, node: Record) -> None:
    members = get_pointer(separators, node.separator_start)
    separator_size = 1.0
    for i in range(node.separator_length):
        separator_size *= tree[np.uint32(members[i])].size
    node.separator_size = separator_size


@helper
def _propose_rotation(tree: Records, separators: Codes, node_index: int, proposal: Record, stamp: int) -> int:
    """Store in `proposal` the separator that a node's parent has after their rotation, and return the entries read.

    The parent keeps its other children, and gains those children of the node whose separators contain it.
    """
    node = tree[node_index]
    parent_index = node.parent
    tree[parent_index].visit_stamp = stamp
    proposal.separator_length = 0
    visit_count = 0
    child_index = tree[parent_index].first_child
    while child_index >= 0 and visit_count <= _MAX_MOVE_VISIT_COUNT:
        child = tree[child_index]
        if child_index != node_index:
            _add_to_separator(tree, separators, proposal, child, stamp)
        visit_count += _VISITS_PER_CHILD + child.separator_length
        child_index = child.next_sibling
    child_index = node.first_child
    while child_index >= 0 and visit_count <= _MAX_MOVE_VISIT_COUNT:
        child = tree[child_index]
        members = get_pointer(separators, child.separator_start)
        is_moved = False
        for i in range(child.separator_length):
            is_moved |= members[i] == parent_index
        child.is_moved = is_moved
        if is_moved:
            _add_to_separator(tree, separators, proposal, child, stamp)
        visit_count += _VISITS_PER_CHILD + child.separator_length
        child_index = child.next_sibling
    _update_separator_size(tree, separators, proposal)
    return visit_count


@helper
def _rotate_tree(tree: Records, node_index: int, proposal: Record) -> None:
    """Make a node the parent of its parent, as `_propose_rotation` has prepared."""
    node = tree[node_index]
    parent_index = node.parent
    parent = tree[parent_index]
    _remove_child(tree, parent_index, node_index)
    node.parent = parent.parent
    if parent.parent >= 0:
        grandparent_index = parent.parent
        _remove_child(tree, grandparent_index, parent_index)
        _add_child(tree, grandparent_index, node_index)
    child_index = node.first_child
    node.first_child = -1
    while child_index >= 0:
        next_index = tree[child_index].next_sibling
        _add_child(tree, parent_index if tree[child_index].is_moved else node_index, child_index)
        child_index = next_index
    _add_child(tree, node_index, parent_index)
    # The three separators exchange their ranges, so no member is copied.
    free_start = node.separator_start
    _take_separator(node, parent)
    _take_separator(parent, proposal)
    proposal.separator_start = free_start


@helper
def _take_separator(node: Record, source: Record) -> None:
    node.separator_start = source.separator_start
    node.separator_length = source.separator_length
    node.separator_size = source.separator_size


@helper
def _remove_child(tree: Records, parent_index: int, child_index: int) -> None:
    sibling_index = tree[parent_index].first_child
    if sibling_index == child_index:
        tree[parent_index].first_child = tree[child_index].next_sibling
        return
    while tree[sibling_index].next_sibling != child_index:
        sibling_index = tree[sibling_index].next_sibling
    tree[sibling_index].next_sibling = tree[child_index].next_sibling


@helper
def _write_postorder(tree: Records, node_indices: Indices, out: Indices) -> None:
    """Write `node_indices` to `out` in an order in which each follows its descendants."""
    for node_index in node_indices:
        if tree[node_index].parent >= 0:
            tree[tree[node_index].parent].pending_child_count += 1
    position = 0
    for first_index in node_indices:
        node_index = first_index
        while node_index >= 0 and tree[node_index].pending_child_count == 0:
            out[position] = node_index
            position += 1
            tree[node_index].pending_child_count = -1
            node_index = tree[node_index].parent
            if node_index >= 0:
                tree[node_index].pending_child_count -= 1
