"""Schedules by which threads share the sweeps of one Markov chain.

A tile is a range of the variables or buckets that a sweep visits. Two tiles are adjacent if a factor or a message joins
them, and a schedule never runs adjacent tiles at the same time.
"""

from typing import NamedTuple

from sepset_kernels.approximate.buckets import Buckets
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, helper, kernel


class TileSchedule(NamedTuple):
    """A sequence of phases. The tasks of a phase are independent, and each visits a sequence of tiles."""

    tile_starts: Indices
    """(tile_count + 1,): the first position of each tile."""
    phase_starts: Indices
    """(phase_count + 1,): the first task of each phase."""
    task_starts: Indices
    """(task_count + 1,): the start of each task in `visits`."""
    visits: Indices
    """(visit_count,): tile indices."""


class TileGraph(NamedTuple):
    """The adjacency lists of tiles."""

    neighbor_starts: Indices
    """(tile_count + 1,)"""
    neighbors: Codes
    """(arc_count,)"""


@helper
def split_repeat_count(schedule: TileSchedule, repeat_count: int) -> tuple[int, int]:
    """Return the number of passes over `schedule`, and of sweeps in each visit, that repeat it `repeat_count` times."""
    if schedule.visits.size == 1:
        return 1, repeat_count
    return repeat_count, 1


@kernel(interpretable=True)
def list_adjacent_tiles(graph: GraphArrays, variable_tiles: Codes, last_users: Codes, out: TileGraph) -> bool:
    """Fill `out` with the tiles that share a factor, or return False if `out.neighbors` is too short.

    variable_tiles: (variable_count,), the tile of each variable, in ascending order.
    last_users: (tile_count,), scratch that starts at -1.
    """
    arc_count = 0
    out.neighbor_starts[0] = 0
    for variable in range(variable_tiles.size):
        tile = variable_tiles[variable]
        last_users[tile] = tile
        for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
            factor = graph.factors[graph.incident_factors[incidence_index]]
            for slot in range(factor.scope_start, factor.scope_stop):
                neighbor = variable_tiles[graph.slot_variables[slot]]
                if last_users[neighbor] != tile:
                    if arc_count == out.neighbors.size:
                        return False
                    last_users[neighbor] = tile
                    out.neighbors[arc_count] = neighbor
                    arc_count += 1
        out.neighbor_starts[tile + 1] = arc_count
    return True


@kernel(interpretable=True)
def plan_time_tiled_sweeps(
    graph: TileGraph, colors: Codes, group_size: int, sweep_count: int, scratch: Indices, out: TileSchedule
) -> int:
    """Fill `out` with `sweep_count` sweeps in the order of `colors`, and return the number of phases.

    A task is a group of consecutive tiles, which it advances as far as the tiles outside the group allow. The groups
    are shifted by half their size in every other phase. On a grid this is diamond tiling: a task runs several sweeps
    while its data are in the cache, and the result is that of one full sweep after another.

    colors: (tile_count,). scratch: (4, tile_count), zeros. The arrays of `out` have `tile_count * sweep_count + 1`
    entries, except `tile_starts`, which is not accessed.
    """
    tile_count = colors.size
    completed_counts = scratch[0]
    published_counts = scratch[1]  # the values of `completed_counts` at the start of the phase
    stack = scratch[2]
    is_stacked = scratch[3]
    phase_count = 0
    task_count = 0
    visit_count = 0
    out.phase_starts[0] = 0
    out.task_starts[0] = 0
    while visit_count < tile_count * sweep_count:
        for shifted_start in range(-(phase_count % 2) * (group_size // 2), tile_count, group_size):
            group_start = max(shifted_start, 0)
            group_stop = min(shifted_start + group_size, tile_count)
            stack_size = 0
            for tile in range(group_stop - 1, group_start - 1, -1):
                stack[stack_size] = tile
                stack_size += 1
                is_stacked[tile] = 1
            while stack_size:
                stack_size -= 1
                tile = stack[stack_size]
                is_stacked[tile] = 0
                is_ready = completed_counts[tile] < sweep_count
                for arc in range(graph.neighbor_starts[tile], graph.neighbor_starts[tile + 1]):
                    neighbor = graph.neighbors[arc]
                    is_in_group = group_start <= neighbor < group_stop
                    neighbor_count = completed_counts[neighbor] if is_in_group else published_counts[neighbor]
                    is_ready &= neighbor_count == completed_counts[tile] + (colors[neighbor] < colors[tile])
                if not is_ready:
                    continue
                out.visits[visit_count] = tile
                visit_count += 1
                completed_counts[tile] += 1
                # The last item is the tile itself, which is ready again at once if it has no neighbors.
                for arc in range(graph.neighbor_starts[tile], graph.neighbor_starts[tile + 1] + 1):
                    candidate = graph.neighbors[arc] if arc < graph.neighbor_starts[tile + 1] else tile
                    if group_start <= candidate < group_stop and not is_stacked[candidate]:
                        stack[stack_size] = candidate
                        stack_size += 1
                        is_stacked[candidate] = 1
            if visit_count > out.task_starts[task_count]:
                task_count += 1
                out.task_starts[task_count] = visit_count
        for tile in range(tile_count):
            published_counts[tile] = completed_counts[tile]
        phase_count += 1
        out.phase_starts[phase_count] = task_count
    return phase_count


@kernel(interpretable=True)
def partition_elimination_tree(
    buckets: Buckets, costs: Floats, min_cost: float, roots: Indices, levels: Indices
) -> None:
    """Cut the elimination tree into connected parts that cost at least `min_cost`, unless they contain a root.

    costs: (bucket_count,), overwritten. roots: (bucket_count,), which starts as 0, 1, 2, ..., and receives the last
    bucket of each bucket's part. levels: (bucket_count,), zeros. It receives the level of each bucket's part, which
    exceeds that of every part that sends it a message.
    """
    for bucket_index in range(buckets.records.size):
        bucket = buckets.records[bucket_index]
        for term_index in range(bucket.term_start, bucket.term_stop):
            sender = ~buckets.terms[term_index]
            if sender < 0:
                continue
            if costs[sender] >= min_cost:
                levels[bucket_index] = max(levels[bucket_index], levels[sender] + 1)
            else:
                levels[bucket_index] = max(levels[bucket_index], levels[sender])
                costs[bucket_index] += costs[sender]
                roots[sender] = bucket_index
    for bucket_index in range(buckets.records.size - 1, -1, -1):
        roots[bucket_index] = roots[roots[bucket_index]]
        levels[bucket_index] = levels[roots[bucket_index]]
