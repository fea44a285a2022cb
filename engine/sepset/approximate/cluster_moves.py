"""Block Gibbs updates of strongly coupled clusters, with Rao-Blackwellized marginals.

A cluster is a set of variables of low treewidth that only weaker factors join to the other variables. Its conditional
marginals vary little with the states outside it, so their mean converges in few sweeps.
"""

import numpy as np

from sepset.approximate.blocks import Block, build_buckets
from sepset.approximate.factor_graph import FactorGraph, build_graph_structure, label_components, list_slot_factors
from sepset.approximate.gibbs_moves import estimate_draw_operations
from sepset.approximate.markov_chains import ChainBatch, MCMCMoves
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays, traverse_breadth_first

_MAX_THRESHOLD_COUNT = 10  # each threshold costs a pass over the graph
_THRESHOLD_RATIO = 2.0  # factors whose log ranges are within this ratio count as equally strong
_OPERATIONS_PER_CALL = 1e4  # the Python overhead of updating one block
_MESSAGE_COST_FACTOR = 4  # for the upward and the downward pass
_OPERATIONS_PER_SLOT_AND_THRESHOLD = 100  # in the search for clusters


class ClusterMoves:
    """Single-site updates followed by an exact draw of each cluster, which accumulates its exact marginals."""

    def __init__(self, graph: FactorGraph, blocks: list[Block], site_moves: MCMCMoves) -> None:
        self._blocks = blocks
        self._model_state_starts = graph.model_state_starts
        sizes = graph.evidence.domain.sizes
        is_clustered = np.zeros(sizes.size, np.bool_)
        for block in blocks:
            is_clustered[graph.free_variables[block.variables]] = True
        self._clustered_state_indices = np.flatnonzero(is_clustered.repeat(sizes))
        self._site_moves = None if is_clustered.sum() == len(graph) else site_moves
        self.operations = estimate_draw_operations(graph, is_clustered[graph.free_variables])
        self.operations += sum(
            _MESSAGE_COST_FACTOR * block.message_operations + _OPERATIONS_PER_CALL for block in blocks
        )
        if self._site_moves is not None:
            self.operations += site_moves.operations
        self.steady_operations = self.operations
        self.task_count = 1  # the exact marginals, which are most of the work, are computed by one thread

    def run_sweeps(self, chains: ChainBatch, sweep_count: int, sums: Floats | None = None) -> None:
        """Update every variable `sweep_count` times, as `MCMCMoves.run_sweeps` describes."""
        for _ in range(sweep_count):
            self._update_sites(chains, sums)
            for block in self._blocks:
                chains.resample_block(block)
                if sums is not None:
                    chains.add_block_marginals(block, self._model_state_starts, sums)

    def _update_sites(self, chains: ChainBatch, sums: Floats | None) -> None:
        """Run one single-site sweep, which adds to `sums` only for the variables outside the clusters."""
        if self._site_moves is None:
            return
        if sums is None:
            self._site_moves.run_sweeps(chains, 1)
            return
        cluster_sums = sums[self._clustered_state_indices]
        self._site_moves.run_sweeps(chains, 1, sums)
        sums[self._clustered_state_indices] = cluster_sums


def estimate_search_operations(graph: FactorGraph) -> float:
    """Return an upper estimate of the cost of `find_cluster_blocks`."""
    return _OPERATIONS_PER_SLOT_AND_THRESHOLD * len(_list_thresholds(graph)) * graph.arrays.slot_variables.size


def find_cluster_blocks(graph: FactorGraph, max_bucket_entries: int) -> list[Block]:
    """Return blocks of mutually non-adjacent clusters. The list is empty if the couplings suggest no clusters.

    The clusters are the connected components of the factors whose log range reaches a threshold. Each variable joins
    the one at the lowest threshold at which no bucket exceeds `max_bucket_entries`.
    """
    arrays = graph.arrays
    variable_count = len(graph)
    cluster_ids = np.full(variable_count, -1)
    positions = np.zeros(variable_count, np.int64)
    for threshold_index, threshold in enumerate(_list_thresholds(graph)):
        component_ids = label_components(arrays, is_included_factor=graph.log_ranges >= threshold)
        subgraph = _restrict_to_components(arrays, component_ids)
        order = _order_by_reverse_breadth_first(subgraph)
        records = build_buckets(subgraph, order, max_bucket_entries).records
        split_variables = records["variable"][records["weight"] < 1]
        is_rejected = np.bincount(component_ids) < 2
        is_rejected[component_ids[split_variables]] = True
        is_accepted = ~is_rejected[component_ids]
        cluster_ids[is_accepted] = threshold_index * variable_count + component_ids[is_accepted]
        positions[is_accepted] = np.argsort(order)[is_accepted]
    order = np.lexsort([positions, cluster_ids])
    color_masks = _color_clusters(arrays, cluster_ids)
    return [Block.from_elimination_order(graph, order[color_mask[order]]) for color_mask in color_masks]


def _list_thresholds(graph: FactorGraph) -> list[float]:
    """Return log ranges in descending order, each of which admits more factors than the one before."""
    log_ranges = np.unique(graph.log_ranges)
    thresholds: list[float] = []
    while log_ranges.size and len(thresholds) < _MAX_THRESHOLD_COUNT:
        threshold = log_ranges[-1] / _THRESHOLD_RATIO
        thresholds.append(threshold)
        log_ranges = log_ranges[log_ranges < threshold]
    return thresholds


def _restrict_to_components(arrays: GraphArrays, component_ids: Indices) -> GraphArrays:
    """Return the structure in which each factor is split into its scopes within single components."""
    keys = list_slot_factors(arrays) * arrays.sizes.size + component_ids[arrays.slot_variables]
    order = np.argsort(keys, kind="stable")
    arities = np.unique_counts(keys[order]).counts
    is_multivariate = arities > 1
    slot_variables = arrays.slot_variables[order][is_multivariate.repeat(arities)]
    return build_graph_structure(arrays.sizes, arities[is_multivariate], slot_variables)


def _order_by_reverse_breadth_first(arrays: GraphArrays) -> Indices:
    """Return an elimination order that has no fill-in on trees, and little on cliques and strips."""
    order = np.empty(arrays.sizes.size, np.int64)
    traverse_breadth_first(arrays, 0, order, np.zeros(order.size, np.int32))
    return order[::-1].copy()


def _color_clusters(arrays: GraphArrays, cluster_ids: Indices) -> list[Flags]:
    """Return a mask of variables for each color, such that no factor joins two clusters of one color.

    In each round, the clusters whose random priority exceeds that of all uncolored neighbors get the next color.
    """
    distinct_ids, cluster_indices = np.unique(cluster_ids, return_inverse=True)
    cluster_priorities = np.random.default_rng(0).permutation(distinct_ids.size)
    priorities = np.where(cluster_ids >= 0, cluster_priorities[cluster_indices], -1)
    slot_factors = list_slot_factors(arrays)
    color_masks = []
    while priorities.max(initial=-1) >= 0:
        slot_priorities = priorities[arrays.slot_variables]
        factor_priorities = np.maximum.reduceat(slot_priorities, arrays.factors["scope_start"])
        blocked_variables = arrays.slot_variables[slot_priorities < factor_priorities[slot_factors]]
        is_blocked = np.zeros(distinct_ids.size, np.bool_)
        is_blocked[cluster_indices[blocked_variables]] = True
        is_colored = (priorities >= 0) & ~is_blocked[cluster_indices]
        priorities[is_colored] = -1
        color_masks.append(is_colored)
    return color_masks
