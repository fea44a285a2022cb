"""Selection of blocks of variables that can be eliminated together, and the layout of their buckets."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.tiling import Tiling, tile_buckets
from sepset.utils.typing import Floats, Indices
from sepset_kernels.approximate.block_growth import ACCEPTED, MAX_NEW_EDGE_COUNT, BlockGrowthState, grow_block
from sepset_kernels.approximate.buckets import BUCKET_DTYPE, Buckets, plan_buckets
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.simd import LANE_COUNT

_MAX_BLOCK_COUNT = 12  # in a cover; variables that are still uncovered get single-site updates
_MIN_BLOCK_COUNT = 3  # in a cover, so that the boundaries of the blocks differ
_VARIABLES_PER_SEED = (4, 16, 64, 256)  # successive blocks of a cover cycle through these scales
_EXPONENTIAL_OPERATIONS = 4.0  # the cost of one exponential, in additions
_DRAW_OPERATIONS_PER_TERM = 4.0  # for each state
_MAX_MESSAGE_ENTRIES = 2.0**31  # offsets are 32-bit integers


class Block:
    """Variables in an elimination order, their buckets, and the memory and time that the buckets need."""

    def __init__(self, graph: FactorGraph, variables: Indices, buckets: Buckets, tiling: Tiling | None = None) -> None:
        self.variables = variables
        self.buckets = buckets
        records = buckets.records
        self.tiling = tiling or Tiling.from_single_tile(records.size)
        """The division of the buckets into tasks."""
        sizes = graph.arrays.sizes[records["variable"]]
        self.message_entry_count = int(records["entry_count"].sum())
        """The total size of the messages."""
        self.max_message_entry_count = int(records["entry_count"].max(initial=1))
        """The size of the largest message."""
        self.max_table_entry_count = int(((records["entry_count"] + LANE_COUNT) * sizes).max(initial=1))
        """The size of the largest bucket, with padding."""
        self.message_operations = float(_estimate_message_operations(records, sizes).sum())
        """The cost of computing all messages."""
        self.is_split = records.size > variables.size
        """Whether any bucket was split into mini-buckets."""

    @classmethod
    def from_elimination_order(cls, graph: FactorGraph, order: Indices, max_bucket_entries: float = math.inf) -> Block:
        """Create a block whose variables are eliminated jointly, splitting buckets above `max_bucket_entries`."""
        return cls(graph, order, build_buckets(graph.arrays, order, max_bucket_entries))

    @classmethod
    def from_single_sites(cls, graph: FactorGraph, variables: Indices, tiling: Tiling | None = None) -> Block:
        """Create a block for single-site updates: each bucket has all its variable's factors, and sends no message."""
        arrays = graph.arrays
        records = np.zeros(variables.size, BUCKET_DTYPE)
        records["variable"] = variables
        records["shift_offset"] = arrays.state_starts[variables]
        records["term_start"] = arrays.incidence_starts[variables]
        records["term_stop"] = arrays.incidence_starts[variables + 1]
        buckets = Buckets(records, arrays.incident_factors, arrays.slot_variables, arrays.slot_strides)
        return cls(graph, variables, buckets, tiling)

    def split_into_tiles(self, graph: FactorGraph) -> Block:
        """Return an equivalent block in which threads share the subtrees of the elimination tree, if it is large."""
        records = self.buckets.records
        sizes = graph.arrays.sizes[records["variable"]]
        draw_operations = _DRAW_OPERATIONS_PER_TERM * sizes * (records["term_stop"] - records["term_start"] + 1)
        tiled_buckets = tile_buckets(self.buckets, draw_operations + 2 * _estimate_message_operations(records, sizes))
        if tiled_buckets is None:
            return self
        buckets, tiling = tiled_buckets
        return Block(graph, buckets.records["variable"].copy(), buckets, tiling)


def _estimate_message_operations(records: Any, sizes: Indices) -> Floats:
    """Return the cost of each bucket's message. `sizes` has the state count of each bucket's variable."""
    has_axes = records["scope_stop"] > records["scope_start"]
    term_counts = records["term_stop"] - records["term_start"]
    operations: Floats = records["entry_count"] * sizes * has_axes * (term_counts + _EXPONENTIAL_OPERATIONS)
    return operations


def build_buckets(graph: GraphArrays, order: Indices, max_bucket_entries: float = math.inf) -> Buckets:
    """Return the buckets of the variables in `order`, splitting those above `max_bucket_entries` into mini-buckets."""
    variable_count = graph.sizes.size
    positions = np.full(variable_count, -1)
    positions[order] = np.arange(order.size)

    # Each bucket removes a variable from the pending tables, which bounds their number. Unused pages are never touched.
    max_bucket_count = order.size
    if max_bucket_entries < math.inf:
        max_bucket_count += graph.slot_variables.size
    max_factor_entries = graph.factors["entry_count"].max(initial=1)
    max_entry_count = max(min(max_bucket_entries, _MAX_MESSAGE_ENTRIES), max_factor_entries)
    max_axis_count = min(variable_count, int(math.log2(max_entry_count)))
    records = np.empty(max_bucket_count, BUCKET_DTYPE)
    terms = np.empty(graph.factors.size + max_bucket_count, np.int64)
    axes = np.empty((2, max_bucket_count * max_axis_count), np.int64)
    buffers = Buckets(records, terms, axes[0], axes[1])
    message_list_heads, last_bucket_indices = np.full((2, variable_count), -1)
    bucket_count = plan_buckets(
        graph, order, positions, float(max_bucket_entries), buffers, message_list_heads, last_bucket_indices
    )

    term_count, axis_count = records[bucket_count - 1][["term_stop", "scope_stop"]] if bucket_count else (0, 0)
    axis_variables, axis_strides = axes[:, :axis_count].copy()
    return Buckets(records[:bucket_count].copy(), terms[:term_count].copy(), axis_variables, axis_strides)


class BlockFinder:
    """A generator of random blocks of low treewidth in one factor graph. It is thread-safe."""

    def __init__(self, graph: FactorGraph) -> None:
        self._graph = graph

    @cached_property
    def order(self) -> Indices:
        """The elimination order of the full graph, which every block follows."""
        return self._graph.find_elimination_order()

    @cached_property
    def _positions(self) -> Indices:
        return np.argsort(self.order)

    def grow_block(self, seeds: Indices, max_variables_per_seed: int, max_bucket_entries: int) -> Block:
        """Grow a block breadth first around each seed in order, while no bucket exceeds `max_bucket_entries`."""
        arrays = self._graph.arrays
        variable_count = len(self._graph)
        statuses, degrees = np.zeros((2, variable_count), np.int32)
        growth_state = BlockGrowthState(
            statuses=statuses,
            entry_counts=arrays.sizes.astype(float),
            degrees=degrees,
            later_neighbors=np.empty((variable_count, max_bucket_entries.bit_length()), np.int32),
            queue=np.empty(variable_count, np.int64),
            edges=np.empty((MAX_NEW_EDGE_COUNT, 2), np.int64),
        )
        grow_block(arrays, self._positions, seeds, max_variables_per_seed, float(max_bucket_entries), growth_state)
        block = Block.from_elimination_order(self._graph, self.order[statuses[self.order] == ACCEPTED])
        return block.split_into_tiles(self._graph)

    def find_full_block(self, max_entry_count: float) -> Block | None:
        """Return all variables as one block, or None if its messages would exceed `max_entry_count` entries."""
        block = Block.from_elimination_order(self._graph, self.order, max_entry_count)
        if block.is_split or block.message_entry_count > max_entry_count:
            return None
        return block.split_into_tiles(self._graph)

    def find_covering_blocks(self, max_bucket_entries: int, rng: np.random.Generator) -> list[Block]:
        """Return overlapping blocks that contain every variable, where possible together with all its neighbors."""
        variable_count = len(self._graph)
        blocks: list[Block] = []
        membership_counts, interior_counts = np.zeros((2, variable_count), np.int64)
        while True:
            is_covered = membership_counts.all()
            required_block_count = _MIN_BLOCK_COUNT if interior_counts.all() else _MAX_BLOCK_COUNT
            if is_covered and len(blocks) >= required_block_count:
                return blocks
            if len(blocks) >= _MAX_BLOCK_COUNT:
                return [*blocks, Block.from_single_sites(self._graph, np.flatnonzero(membership_counts == 0))]
            seeds = np.argsort(np.minimum(membership_counts, 1) + interior_counts + rng.random(variable_count))
            variables_per_seed = _VARIABLES_PER_SEED[len(blocks) % len(_VARIABLES_PER_SEED)]
            block = self.grow_block(seeds, variables_per_seed, max_bucket_entries)
            if block.variables.size == variable_count:
                return [block]
            blocks.append(block)
            membership_counts[block.variables] += 1
            interior_counts += self._compute_interior_mask(block)

    def _compute_interior_mask(self, block: Block) -> Indices:
        """Return 1 for each variable of `block` whose neighbors are all in it, and 0 for the others."""
        arrays = self._graph.arrays
        variable_mask = np.zeros(len(self._graph), np.int64)
        variable_mask[block.variables] = 1
        factor_mask = np.minimum.reduceat(variable_mask[arrays.slot_variables], arrays.factors["scope_start"])
        arities = arrays.factors["scope_stop"] - arrays.factors["scope_start"]
        variable_mask[arrays.slot_variables[np.repeat(factor_mask == 0, arities)]] = 0
        return variable_mask
