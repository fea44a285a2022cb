"""The Boykov-Kolmogorov maximum-flow algorithm (2004), which repairs two search trees after each augmentation.

A strip is a range of nodes that is solved as if no arc left it. Adjacent strips are then merged, and keep their trees
(Liu and Sun, 2010), so most of the work is done in the cache and on several threads.

In every function, `strip` has the shape (STRIP_FIELD_COUNT,) and is indexed by the `STRIP_` constants, and `side` is 1
for the source tree and -1 for the sink tree.

Augmenting a path of infinite capacity leaves NaN, which is treated as 0. The cut then has an infinite energy.
"""

from typing import NamedTuple

from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, llvm_inline
from sepset_kernels.vision.adjacency import AdjacencyArrays, get_head_offset, get_outgoing_arcs, get_reverse_arc

TERMINAL_PARENT = -1
"""The parent arc of a node that is attached directly to the source or the sink."""
NO_INDEX = -1
"""The absence of a node or an arc."""
_ORPHAN_BASE = -3  # an orphan's parent arc is stored as this minus its former parent arc
_UNREACHABLE_DISTANCE = 1 << 30
_VISITS_PER_ADOPTION = 8  # the approximate cost of adopting an orphan

STRIP_START = 0
STRIP_STOP = 1
STRIP_QUEUE_HEAD = 2
STRIP_QUEUE_TAIL = 3
STRIP_TIMESTAMP = 4  # the number of augmentations so far
STRIP_ORPHAN_STOP = 5  # the strip's orphans are `orphans[start:orphan_stop]`
STRIP_VISIT_COUNT = 6  # over all cuts
STRIP_CUT_ID = 7  # the cut to which the other fields belong
STRIP_FINISHED_HALF_COUNT = 8  # of the two strips that merge into this one
STRIP_FIELD_COUNT = 32  # padded, so that two strips share no cache line


class FlowNetwork(NamedTuple):
    """The residual graph and the two search trees. Arrays have the shape (node_count,) unless stated otherwise."""

    arcs: AdjacencyArrays
    capacities: Floats
    """(arc_count,): the residual capacities."""
    excess: Floats
    """The residual capacity from the source, or if negative, minus that to the sink."""
    parent_arcs: Codes
    depths: Codes
    """The distance to the terminal: positive in the source tree, negative in the sink tree, and 0 for a free node."""
    timestamps: Codes
    """The timestamp at which each depth was last verified."""
    next_active: Codes
    """The queue of active nodes, as a linked list. The last node links to itself."""
    orphans: Codes


@llvm_inline
def to_pointers(network: FlowNetwork) -> FlowNetwork:
    """Return the same network with pointers instead of arrays, which are faster to index."""
    return FlowNetwork(
        network.arcs,
        get_pointer(network.capacities, 0),
        get_pointer(network.excess, 0),
        get_pointer(network.parent_arcs, 0),
        get_pointer(network.depths, 0),
        get_pointer(network.timestamps, 0),
        get_pointer(network.next_active, 0),
        get_pointer(network.orphans, 0),
    )


@llvm_inline
def _get_flow_arc(network: FlowNetwork, arc: int, side: int) -> int:
    """Return the arc that carries flow when the tree on `side` grows along `arc`: either `arc` or its reverse."""
    return get_reverse_arc(network.arcs, arc) if side < 0 else arc


@llvm_inline
def push_flow(network: FlowNetwork, arc: int, flow: float) -> None:
    """Send `flow` along `arc`. Writes `network.capacities`."""
    network.capacities[arc] -= flow
    network.capacities[get_reverse_arc(network.arcs, arc)] += flow


@llvm_inline
def _activate_node(network: FlowNetwork, strip: Indices, node: int) -> None:
    """Append `node` to the strip's queue of active nodes, unless it is already queued."""
    if network.next_active[node] == NO_INDEX:
        if strip[STRIP_QUEUE_HEAD] == NO_INDEX:
            strip[STRIP_QUEUE_HEAD] = node
        else:
            network.next_active[strip[STRIP_QUEUE_TAIL]] = node
        network.next_active[node] = node
        strip[STRIP_QUEUE_TAIL] = node


@llvm_inline
def _add_orphan(network: FlowNetwork, strip: Indices, node: int) -> None:
    """Detach `node` from its parent, and append it to the strip's orphans."""
    network.parent_arcs[node] = _ORPHAN_BASE - network.parent_arcs[node]
    network.orphans[strip[STRIP_ORPHAN_STOP]] = node
    strip[STRIP_ORPHAN_STOP] += 1


@llvm_inline
def _find_bottleneck(network: FlowNetwork, node: int, side: int, flow: float) -> tuple[float, int]:
    """Return the minimum of `flow` and the capacities from `node` to its terminal, and the length of that path."""
    path_length = 1
    while network.parent_arcs[node] != TERMINAL_PARENT:
        arc = network.parent_arcs[node]
        flow = min(flow, network.capacities[_get_flow_arc(network, arc, -side)])
        node = node + get_head_offset(network.arcs, arc)
        path_length += 1
    return min(flow, side * network.excess[node]), path_length


@llvm_inline
def _push_along_tree(network: FlowNetwork, strip: Indices, node: int, side: int, flow: float) -> None:
    """Send `flow` between `node` and its terminal. A node whose parent arc becomes saturated becomes an orphan."""
    while network.parent_arcs[node] != TERMINAL_PARENT:
        arc = network.parent_arcs[node]
        flow_arc = _get_flow_arc(network, arc, -side)
        push_flow(network, flow_arc, flow)
        if not network.capacities[flow_arc] > 0:
            _add_orphan(network, strip, node)
        node += get_head_offset(network.arcs, arc)
    network.excess[node] -= side * flow
    if not side * network.excess[node] > 0:
        _add_orphan(network, strip, node)


@llvm_inline
def _compute_terminal_distance(network: FlowNetwork, start_node: int, side: int, timestamp: int) -> int:
    """Return the distance from `start_node` to its terminal, or `_UNREACHABLE_DISTANCE` if an ancestor is an orphan.

    The depths along the path are cached under `timestamp`.
    """
    node = start_node
    distance = 0
    while network.timestamps[node] != timestamp:
        arc = network.parent_arcs[node]
        if arc < TERMINAL_PARENT:
            return _UNREACHABLE_DISTANCE
        if arc == TERMINAL_PARENT:
            network.timestamps[node] = timestamp
            network.depths[node] = side
            break
        node = node + get_head_offset(network.arcs, arc)
        distance += 1
    distance += side * network.depths[node]
    node = start_node
    depth = side * distance
    while network.timestamps[node] != timestamp:
        network.timestamps[node] = timestamp
        network.depths[node] = depth
        node = node + get_head_offset(network.arcs, network.parent_arcs[node])
        depth -= side
    return distance  # type: ignore[no-any-return]


@llvm_inline
def _adopt_orphan(network: FlowNetwork, strip: Indices, node: int) -> None:
    """Attach an orphan to a parent close to its terminal. If there is none, free it and make its children orphans.

    The search resumes after the former parent arc, so a node of high degree does not retry the same arcs each time.
    """
    side = 1 if network.depths[node] > 0 else -1
    start = strip[STRIP_START]
    stop = strip[STRIP_STOP]
    best_arc = NO_INDEX
    min_distance = _UNREACHABLE_DISTANCE
    outgoing_arcs = get_outgoing_arcs(network.arcs, node)
    arc = _ORPHAN_BASE - network.parent_arcs[node]
    acceptable_distance = max(side * network.depths[node] - 1, 1)
    for _ in outgoing_arcs:
        arc = arc + 1 if outgoing_arcs.start <= arc < outgoing_arcs.stop - 1 else outgoing_arcs.start
        neighbor = node + get_head_offset(network.arcs, arc)
        if (
            start <= neighbor < stop
            and side * network.depths[neighbor] > 0
            and network.capacities[_get_flow_arc(network, arc, -side)] > 0
        ):
            distance = _compute_terminal_distance(network, neighbor, side, strip[STRIP_TIMESTAMP])
            if distance < min_distance:
                best_arc = arc
                min_distance = distance
                if distance <= acceptable_distance:
                    break
    if best_arc != NO_INDEX:
        network.parent_arcs[node] = best_arc
        network.depths[node] = side * (min_distance + 1)
        network.timestamps[node] = strip[STRIP_TIMESTAMP]
        return
    network.depths[node] = 0
    for arc in get_outgoing_arcs(network.arcs, node):
        neighbor = node + get_head_offset(network.arcs, arc)
        if start <= neighbor < stop and side * network.depths[neighbor] > 0:
            if network.capacities[_get_flow_arc(network, arc, -side)] > 0:
                _activate_node(network, strip, neighbor)
            if network.parent_arcs[neighbor] == get_reverse_arc(network.arcs, arc):
                _add_orphan(network, strip, neighbor)


@helper
def _augment_path(network: FlowNetwork, strip: Indices, node: int, arc: int, side: int) -> int:
    """Saturate the path through `arc`, which joins the two trees, and repair them. Return the approximate visits."""
    neighbor = node + get_head_offset(network.arcs, arc)
    joining_arc = _get_flow_arc(network, arc, side)
    flow, node_path_length = _find_bottleneck(network, node, side, network.capacities[joining_arc])
    flow, neighbor_path_length = _find_bottleneck(network, neighbor, -side, flow)
    strip[STRIP_TIMESTAMP] += 1
    strip[STRIP_ORPHAN_STOP] = strip[STRIP_START]
    push_flow(network, joining_arc, flow)
    _push_along_tree(network, strip, node, side, flow)
    _push_along_tree(network, strip, neighbor, -side, flow)
    orphan_index = strip[STRIP_START]
    while orphan_index < strip[STRIP_ORPHAN_STOP]:
        _adopt_orphan(network, strip, network.orphans[orphan_index])
        orphan_index += 1
    orphan_count = orphan_index - strip[STRIP_START]
    return node_path_length + neighbor_path_length + _VISITS_PER_ADOPTION * orphan_count  # type: ignore[no-any-return]


@llvm_inline
def _grow_tree(network: FlowNetwork, strip: Indices, node: int) -> int:
    """Add the free neighbors of `node` to its tree, and augment through those in the other tree. Return the visits."""
    side = 1 if network.depths[node] > 0 else -1
    start = strip[STRIP_START]
    stop = strip[STRIP_STOP]
    visit_count = 1
    for arc in get_outgoing_arcs(network.arcs, node):
        neighbor = node + get_head_offset(network.arcs, arc)
        while start <= neighbor < stop and network.capacities[_get_flow_arc(network, arc, side)] > 0:
            distance = side * network.depths[neighbor]
            depth = network.depths[node]
            timestamp = network.timestamps[node]
            if distance < 0:
                visit_count += _augment_path(network, strip, node, arc, side)
                if not network.depths[node]:
                    return visit_count
                continue
            if distance == 0 or (distance > side * depth + 1 and network.timestamps[neighbor] <= timestamp):
                network.parent_arcs[neighbor] = get_reverse_arc(network.arcs, arc)
                network.depths[neighbor] = depth + side
                network.timestamps[neighbor] = timestamp
                if distance == 0:
                    _activate_node(network, strip, neighbor)
            break
    return visit_count


@helper
def maximize_flow(network: FlowNetwork, strip: Indices, max_timestamp: int, max_visits: int) -> int:
    """Grow the trees until the queue is empty or `max_visits` is reached, and return the number of visits.

    The timestamps are reset once they exceed `max_timestamp`.
    """
    visit_count = 0
    while strip[STRIP_QUEUE_HEAD] != NO_INDEX and visit_count < max_visits:
        if strip[STRIP_TIMESTAMP] > max_timestamp:
            strip[STRIP_TIMESTAMP] = 0
            for node in range(strip[STRIP_START], strip[STRIP_STOP]):
                network.timestamps[node] = 0
                network.depths[node] = (network.depths[node] > 0) - (network.depths[node] < 0)
        node = strip[STRIP_QUEUE_HEAD]
        strip[STRIP_QUEUE_HEAD] = NO_INDEX if network.next_active[node] == node else network.next_active[node]
        network.next_active[node] = NO_INDEX
        visit_count += _grow_tree(network, strip, node) if network.depths[node] else 1
    return visit_count


@helper
def activate_nodes(network: FlowNetwork, strip: Indices, start: int, stop: int) -> None:
    """Activate the nodes `start:stop` of a strip that are in a tree, except those of a grid that it surrounds.

    `network.orphans` is scratch.
    """
    arcs = network.arcs
    is_on_border = get_pointer(network.orphans, start)
    for i in range(stop - start):
        is_on_border[i] = arcs.grid_degree == 0
    for direction in range(arcs.grid_degree):
        offset = get_head_offset(arcs, direction)
        first_node = max(start, strip[STRIP_START] - offset)
        node_count = min(stop, strip[STRIP_STOP] - offset) - first_node
        if node_count > 0:
            flags = get_pointer(network.orphans, first_node)
            depths = get_pointer(network.depths, first_node)
            neighbor_depths = get_pointer(network.depths, first_node + offset)
            for i in range(node_count):
                flags[i] |= (neighbor_depths[i] == 0) | ((depths[i] ^ neighbor_depths[i]) < 0)
    for node in range(start, stop):
        if is_on_border[node - start] and network.depths[node]:
            _activate_node(network, strip, node)
