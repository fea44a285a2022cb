"""Division of a sweep into tiles that threads update concurrently. It depends only on the graph."""

from typing import Any

import numpy as np

from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.approximate.buckets import Buckets
from sepset_kernels.approximate.coloring import color_greedily, group_indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.tile_schedules import (
    TileGraph,
    TileSchedule,
    list_adjacent_tiles,
    partition_elimination_tree,
    plan_time_tiled_sweeps,
)

_SITE_TILE_OPERATIONS = 6144.0  # 512 variables of an Ising grid
_BUCKET_TILE_OPERATIONS = 3e4
_MIN_TILE_COUNT = 32  # a sweep with fewer tiles is too short for threads
_MIN_TILES_PER_PHASE = 2  # on average
_MIN_THREAD_OPERATIONS = 2e5  # a kernel call uses one more thread for each such amount of work

# Ranges of consecutive variables are used as tiles if their graph is sparse, and has few colors.
_MAX_MEAN_TILE_DEGREE = 32
_MAX_TILE_COLOR_COUNT = 8

# Time tiling. The span of a tile is the largest difference between its index and that of an adjacent tile.
_MIN_GROUP_COUNT = 32
_MIN_SPANS_PER_GROUP = 4
_MAX_SPANS_PER_GROUP = 16  # the data of a group should fit in the cache
_MAX_PLANNED_SWEEPS = 64

_SINGLE_RANGE_STARTS = np.arange(2)
_SINGLE_VISIT = np.zeros(1, np.int64)


class Tiling:
    """The tiles of a sweep and their schedule. `sweep_operations` is the cost of one sweep of one replica."""

    def __init__(self, schedule: TileSchedule, sweep_operations: float = 0.0) -> None:
        self.schedule = schedule
        self.tile_count = schedule.tile_starts.size - 1
        self.task_count = 1 if self.tile_count == 1 else int(np.diff(schedule.phase_starts).max())
        """The number of tasks in the largest phase."""
        self._sweep_operations = sweep_operations

    @staticmethod
    def from_single_tile(position_count: int) -> Tiling:
        """Create a tiling in which one task visits all positions."""
        tile_starts = np.array([0, position_count])
        return Tiling(TileSchedule(tile_starts, _SINGLE_RANGE_STARTS, _SINGLE_RANGE_STARTS, _SINGLE_VISIT))

    def plan_sweeps(self, sweep_count: int) -> list[tuple[TileSchedule, int]]:
        """Return pairs of a schedule and its repeat count, which together run `sweep_count` sweeps."""
        return [(self.schedule, sweep_count)]

    def count_useful_threads(self, sweep_count: int) -> int:
        """Return the largest number of threads among which `sweep_count` sweeps are worth dividing."""
        if self.task_count == 1:
            return 1
        return min(self.task_count, 1 + int(sweep_count * self._sweep_operations / _MIN_THREAD_OPERATIONS))


class _TimeTiling(Tiling):
    """A tiling whose tasks run several sweeps over a group of tiles, which divides the memory traffic."""

    def __init__(
        self, tile_starts: Indices, tile_graph: TileGraph, colors: Codes, group_size: int, sweep_operations: float
    ) -> None:
        self._tile_starts = tile_starts
        self._tile_graph = tile_graph
        self._colors = colors
        self._group_size = group_size
        self._schedules: dict[int, TileSchedule] = {}
        super().__init__(self._get_schedule(1), sweep_operations)

    def plan_sweeps(self, sweep_count: int) -> list[tuple[TileSchedule, int]]:
        """Return pairs of a schedule and its repeat count, which together run `sweep_count` sweeps."""
        repeat_count, remaining_count = divmod(sweep_count, _MAX_PLANNED_SWEEPS)
        plan = []
        if repeat_count:
            plan.append((self._get_schedule(_MAX_PLANNED_SWEEPS), repeat_count))
        if remaining_count:
            plan.append((self._get_schedule(remaining_count), 1))
        return plan

    def _get_schedule(self, sweep_count: int) -> TileSchedule:
        """Return the schedule of `sweep_count` sweeps, which is planned on first use."""
        if sweep_count not in self._schedules:
            visit_count = self._colors.size * sweep_count
            phase_starts, task_starts, visits = np.empty((3, visit_count + 1), np.int64)
            buffers = TileSchedule(self._tile_starts, phase_starts, task_starts, visits)
            scratch = np.zeros((4, self._colors.size), np.int64)
            phase_count = plan_time_tiled_sweeps(
                self._tile_graph, self._colors, self._group_size, sweep_count, scratch, buffers
            )
            task_count = phase_starts[phase_count]
            self._schedules[sweep_count] = TileSchedule(
                self._tile_starts,
                phase_starts[: phase_count + 1].copy(),
                task_starts[: task_count + 1].copy(),
                visits[:visit_count].copy(),
            )
        return self._schedules[sweep_count]


def tile_variables(graph: GraphArrays, costs: Floats) -> tuple[Indices, Tiling]:
    """Return an order of the variables for single-site updates, and its tiling. `costs` has each update's cost.

    If neighbors have similar indices, the tiles are ranges of variables, which preserves their locality in memory.
    Otherwise each tile has variables of one color.
    """
    order = np.arange(costs.size)
    total_cost = float(costs.sum())
    if total_cost < _MIN_TILE_COUNT * _SITE_TILE_OPERATIONS:
        return order, Tiling.from_single_tile(order.size)
    tiling = _tile_variable_ranges(graph, costs, total_cost)
    if tiling is not None:
        return order, tiling

    arities = graph.factors["scope_stop"] - graph.factors["scope_start"]
    variable_graph = _build_tile_graph(graph, np.arange(order.size + 1), int(arities @ (arities - 1)))
    assert variable_graph is not None
    colors = _color_tiles(variable_graph)
    color_order, color_starts = _group_by_key(colors)
    tile_starts = np.union1d(color_starts, _split_by_cost(costs[color_order], _SITE_TILE_OPERATIONS))
    tiling = _create_level_tiling(tile_starts, colors[color_order[tile_starts[:-1]]], total_cost)
    if tiling is None:
        return order, Tiling.from_single_tile(order.size)
    return color_order, tiling


def tile_buckets(buckets: Buckets, costs: Floats) -> tuple[Buckets, Tiling] | None:
    """Reorder the buckets of a block into tiles of independent subtrees, or return None if too few are independent.

    `costs` has the cost of each bucket. The messages, and the distribution of a draw, do not change.
    """
    total_cost = float(costs.sum())
    if total_cost < _MIN_TILE_COUNT * _BUCKET_TILE_OPERATIONS:
        return None
    roots = np.arange(costs.size)
    levels = np.zeros(costs.size, np.int64)
    partition_elimination_tree(buckets, costs.copy(), _BUCKET_TILE_OPERATIONS, roots, levels)
    order, _ = _group_by_key(roots)
    level_order, level_starts = _group_by_key(levels[order])
    order = order[level_order]

    # A tile has whole parts of one level. A part ends with its root.
    part_starts = np.append(0, np.flatnonzero(roots[order] == order) + 1)
    part_costs = np.add.reduceat(costs[order], part_starts[:-1])
    tile_starts = np.union1d(level_starts, part_starts[_split_by_cost(part_costs, _BUCKET_TILE_OPERATIONS)])
    tiling = _create_level_tiling(tile_starts, levels[order[tile_starts[:-1]]], total_cost)
    if tiling is None:
        return None

    new_indices = np.empty_like(order)
    new_indices[order] = np.arange(order.size)
    terms = buckets.terms.copy()
    is_message = terms < 0
    terms[is_message] = ~new_indices[~terms[is_message]]
    return buckets._replace(records=buckets.records.take(order), terms=terms), tiling


def _tile_variable_ranges(graph: GraphArrays, costs: Floats, total_cost: float) -> Tiling | None:
    """Return a tiling by ranges of consecutive variables, or None if too many of those are adjacent."""
    tile_starts = _split_by_cost(costs, _SITE_TILE_OPERATIONS)
    tile_count = tile_starts.size - 1
    tile_graph = _build_tile_graph(graph, tile_starts, _MAX_MEAN_TILE_DEGREE * tile_count)
    if tile_graph is None:
        return None
    colors = _color_tiles(tile_graph)
    if colors.max() >= _MAX_TILE_COLOR_COUNT:
        return None
    arc_tiles = np.repeat(np.arange(tile_count), np.diff(tile_graph.neighbor_starts))
    spans = np.ones(tile_count, np.int64)
    np.maximum.at(spans, arc_tiles, np.abs(tile_graph.neighbors - arc_tiles))
    span = int(np.median(spans))
    group_size = min(tile_count // _MIN_GROUP_COUNT, _MAX_SPANS_PER_GROUP * span)
    if group_size >= _MIN_SPANS_PER_GROUP * span:
        return _TimeTiling(tile_starts, tile_graph, colors, group_size, total_cost)
    return _create_level_tiling(tile_starts, colors, total_cost)


def _create_level_tiling(tile_starts: Indices, tile_levels: Any, total_cost: float) -> Tiling | None:
    """Return a tiling with a phase for each level and a task for each tile, or None if the phases are too small."""
    visits, phase_starts = _group_by_key(tile_levels)
    if visits.size < _MIN_TILES_PER_PHASE * (phase_starts.size - 1):
        return None
    return Tiling(TileSchedule(tile_starts, phase_starts, np.arange(visits.size + 1), visits), total_cost)


def _split_by_cost(costs: Floats, range_cost: float) -> Indices:
    """Return the boundaries of nonempty ranges that cost about `range_cost` each, including 0 and `costs.size`."""
    cumulative_costs = costs.cumsum()
    thresholds = np.arange(range_cost, cumulative_costs[-1], range_cost)
    return np.union1d([0, costs.size], cumulative_costs.searchsorted(thresholds) + 1)


def _build_tile_graph(graph: GraphArrays, tile_starts: Indices, max_arc_count: int) -> TileGraph | None:
    """Return the graph of the given ranges of variables, or None if it has more than `max_arc_count` arcs."""
    tile_count = tile_starts.size - 1
    variable_tiles = np.repeat(np.arange(tile_count, dtype=np.int32), np.diff(tile_starts))
    neighbor_starts = np.empty(tile_count + 1, np.int64)
    neighbors = np.empty(max_arc_count, np.int32)
    last_users = np.full(tile_count, -1, np.int32)
    if not list_adjacent_tiles(graph, variable_tiles, last_users, TileGraph(neighbor_starts, neighbors)):
        return None
    return TileGraph(neighbor_starts, neighbors[: neighbor_starts[-1]])


def _color_tiles(tile_graph: TileGraph) -> Codes:
    tile_count = tile_graph.neighbor_starts.size - 1
    colors = np.empty(tile_count, np.int32)
    color_greedily(tile_graph.neighbor_starts, tile_graph.neighbors, np.full(tile_count + 1, -1, np.int32), colors)
    return colors


def _group_by_key(keys: Any) -> tuple[Indices, Indices]:
    """Return the indices of the nonnegative `keys` in stable sorted order, and the start of each key among them."""
    group_starts = np.zeros(int(keys.max()) + 2, np.int64)
    order = np.empty(keys.size, np.int32)
    group_indices(keys.astype(np.int32), group_starts, order)
    return order.astype(np.int64), group_starts
