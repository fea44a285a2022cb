"""Truncated mean-field inference on a pairwise energy, and its exact reverse-mode derivative (Domke, 2013).

A sweep updates each node in sequence:

    neighbor_sum = the sum over the node's arcs of edge_weights[edge] * beliefs[neighbor]
    beliefs[node] = softmax(scores[node] - pair_energies @ neighbor_sum)

Sweep 0 ignores the edges. `pair_energies` is symmetric. Rows over the labels are padded to `padded_count`, a multiple
of `LANE_COUNT`, with scores of -inf.
"""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, llvm_inline
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, get_lane_indices, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import exp, reduce_max, reduce_sum, select_max
from sepset_kernels.vision.adjacency import (
    AdjacencyArrays,
    get_half_edge,
    get_head_offset,
    get_outgoing_arcs,
    unravel_node,
)

_MIN_BELIEF = 1e-250  # so that its logarithm and its reciprocal are finite


class MeanFieldState(NamedTuple):
    """The arrays of a mean-field computation, or the gradients of an objective with respect to those arrays."""

    scores: Floats
    """(node_count, padded_count): the negative unary energies."""
    edge_weights: Floats
    """(edge_count,)."""
    pair_energies: Floats
    """(label_count, padded_count)."""
    beliefs: Floats
    """(node_count, padded_count)."""
    neighbor_sum: Floats
    """(padded_count,): scratch space for the current node."""


class LinearTerms(NamedTuple):
    """The features of an image, and their weights or the gradients with respect to those."""

    node_features: np.ndarray
    """(node_feature_count, node_count), of float32."""
    node_weights: Floats
    """(node_feature_count, padded_count)."""
    edge_features: np.ndarray
    """(edge_feature_count, edge_count), of float32. With no columns, the edges are skipped."""
    edge_weights: Floats
    """(edge_feature_count,)."""


@kernel
def fill_energies(terms: LinearTerms, start: int, stop: int, state: MeanFieldState) -> None:
    """Write the scores of the nodes, and the weights of the edges, whose indices are in `range(start, stop)`.

    A score is a weighted sum of features, and an edge's weight is the softplus of one.
    """
    label_count, padded_count = state.pair_energies.shape
    for node in range(start, min(stop, terms.node_features.shape[1])):
        for offset in range(0, padded_count, LANE_COUNT):
            scores = select_lanes(get_lane_indices() + offset < label_count, 0.0, -math.inf)
            for feature in range(len(terms.node_features)):
                weights = load_vector(terms.node_weights, feature * padded_count + offset)
                scores += weights * terms.node_features[feature, node]
            store_vector(state.scores, node * padded_count + offset, scores)
    for edge in range(start, min(stop, terms.edge_features.shape[1])):
        logit = 0.0
        for feature in range(len(terms.edge_features)):
            logit += terms.edge_weights[feature] * terms.edge_features[feature, edge]
        state.edge_weights[edge] = (logit if logit > 0 else 0.0) + math.log1p(math.exp(-abs(logit)))


@kernel
def backpropagate_energies(state: MeanFieldState, gradients: MeanFieldState, out: LinearTerms) -> None:
    """Backpropagate through `fill_energies`, and write the gradients to the weights of `out`.

    `gradients.edge_weights` is replaced by the gradient with respect to the arguments of the softplus.
    """
    padded_count = state.neighbor_sum.size
    node_count = out.node_features.shape[1]
    for feature in range(len(out.node_features)):
        values = get_pointer(out.node_features, feature * node_count)
        for offset in range(0, padded_count, LANE_COUNT):
            weighted_sum = broadcast_scalar(0.0)
            for node in range(node_count):
                weighted_sum += load_vector(gradients.scores, node * padded_count + offset) * values[node]
            store_vector(out.node_weights, feature * padded_count + offset, weighted_sum)
    edge_count = out.edge_features.shape[1]
    for edge in range(edge_count):
        gradients.edge_weights[edge] *= -math.expm1(-state.edge_weights[edge])
    for feature in range(len(out.edge_features)):
        total = 0.0
        for edge in range(edge_count):
            total += out.edge_features[feature, edge] * gradients.edge_weights[edge]
        out.edge_weights[feature] = total


@kernel
def score_beliefs(beliefs: Floats, nodes: Indices, labels: Codes, pixel_counts: Indices, out: Floats) -> float:
    """Return the sum of `pixel_counts * log(beliefs[nodes, labels])`, and write its derivatives to `out`.

    beliefs, out: (node_count, padded_count). nodes, labels: (entry_count,), with distinct pairs.
    pixel_counts: (entry_count,), or (1,) if all are equal.
    """
    total = 0.0
    for i in range(nodes.size):
        belief = beliefs[nodes[i], labels[i]]
        belief = belief if belief > _MIN_BELIEF else _MIN_BELIEF
        pixel_count = pixel_counts[i if pixel_counts.size > 1 else 0]
        total += pixel_count * math.log(belief)
        out[nodes[i], labels[i]] = pixel_count / belief
    return total


@llvm_inline
def _sum_neighbor_beliefs(arcs: AdjacencyArrays, state: MeanFieldState, node: int) -> None:
    """Write the weighted sum of the beliefs of the neighbors of `node` to `state.neighbor_sum`."""
    padded_count = state.neighbor_sum.size
    row, column = unravel_node(arcs, node)
    for offset in range(0, padded_count, LANE_COUNT):
        weighted_sum = broadcast_scalar(0.0)
        for arc in get_outgoing_arcs(arcs, node):
            half_edge = get_half_edge(arcs, row, column, arc)
            if half_edge >= 0:
                edge_weight = get_pointer(state.edge_weights, half_edge >> 1)[0]
                neighbor = node + get_head_offset(arcs, arc)
                weighted_sum += edge_weight * load_vector(state.beliefs, neighbor * padded_count + offset)
        store_vector(state.neighbor_sum, offset, weighted_sum)


@helper
def _update_beliefs(arcs: AdjacencyArrays, state: MeanFieldState, node_order: Codes, sweep: int, tapes: Floats) -> None:
    """Run one sweep of `run_forward_sweeps`, which gives the shapes of the arrays."""
    padded_count = state.neighbor_sum.size
    coupled_label_count = len(state.pair_energies) if sweep else 0
    neighbor_sum = get_pointer(state.neighbor_sum, 0)
    for node in node_order:
        if sweep:
            _sum_neighbor_beliefs(arcs, state, node)
        belief = get_pointer(state.beliefs, node * padded_count)
        lane_maxima = broadcast_scalar(-math.inf)
        lane_sums = broadcast_scalar(0.0)
        for offset in range(0, padded_count, LANE_COUNT):
            if sweep and tapes.size:
                tape_offset = (sweep - 1) * state.beliefs.size + node * padded_count + offset
                store_vector(tapes, tape_offset, load_vector(belief, offset))
            logits = load_vector(state.scores, node * padded_count + offset)
            for label in range(coupled_label_count):
                logits -= neighbor_sum[label] * load_vector(state.pair_energies, label * padded_count + offset)
            store_vector(belief, offset, logits)
            lane_maxima = select_max(lane_maxima, logits)
        max_logit = reduce_max(lane_maxima)
        for offset in range(0, padded_count, LANE_COUNT):
            store_vector(belief, offset, exp(load_vector(belief, offset) - max_logit))
            lane_sums += load_vector(belief, offset)
        scale = 1 / reduce_sum(lane_sums)
        for offset in range(0, padded_count, LANE_COUNT):
            store_vector(belief, offset, load_vector(belief, offset) * scale)


@kernel
def run_forward_sweeps(
    arcs: AdjacencyArrays, state: MeanFieldState, node_order: Codes, start_sweep: int, stop_sweep: int, tapes: Floats
) -> None:
    """Update `state.beliefs` at the nodes of `node_order`, in that order, in each sweep of a range.

    node_order: (update_count,).
    tapes: (sweep_count, node_count, padded_count), written with the beliefs before each sweep from 1 on; or empty.
    """
    for sweep in range(start_sweep, stop_sweep):
        _update_beliefs(arcs, state, node_order, sweep, tapes)


@kernel
def run_backward_sweeps(
    arcs: AdjacencyArrays,
    state: MeanFieldState,
    node_order: Codes,
    start_sweep: int,
    stop_sweep: int,
    tapes: Floats,
    gradients: MeanFieldState,
) -> None:
    """Backpropagate through the call of `run_forward_sweeps` with these arguments, and undo it from the `tapes`.

    `gradients.beliefs` is replaced by the gradient with respect to the beliefs before the sweeps. The gradients of the
    scores, the edge weights and the pair energies are incremented.
    """
    for sweep in range(stop_sweep - 1, start_sweep - 1, -1):
        _backpropagate_sweep(arcs, state, node_order, sweep, tapes, gradients)


@helper
def _backpropagate_sweep(
    arcs: AdjacencyArrays,
    state: MeanFieldState,
    node_order: Codes,
    sweep: int,
    tapes: Floats,
    gradients: MeanFieldState,
) -> None:
    """Run one sweep of `run_backward_sweeps`."""
    padded_count = state.neighbor_sum.size
    neighbor_sum = get_pointer(state.neighbor_sum, 0)
    neighbor_sum_gradient = get_pointer(gradients.neighbor_sum, 0)
    for order_index in range(node_order.size - 1, -1, -1):
        node = node_order[order_index]
        belief = get_pointer(state.beliefs, node * padded_count)
        node_gradient = get_pointer(gradients.beliefs, node * padded_count)

        # Backpropagate through the softmax. Afterward, `node_gradient` is with respect to the logits.
        lane_sums = broadcast_scalar(0.0)
        for offset in range(0, padded_count, LANE_COUNT):
            lane_sums += load_vector(belief, offset) * load_vector(node_gradient, offset)
        mean_gradient = reduce_sum(lane_sums)
        for offset in range(0, padded_count, LANE_COUNT):
            logit_gradient = load_vector(belief, offset) * (load_vector(node_gradient, offset) - mean_gradient)
            store_vector(node_gradient, offset, logit_gradient)
            node_offset = node * padded_count + offset
            store_vector(gradients.scores, node_offset, load_vector(gradients.scores, node_offset) + logit_gradient)
            if sweep:
                store_vector(belief, offset, load_vector(tapes, (sweep - 1) * state.beliefs.size + node_offset))
        if not sweep:
            continue

        # Backpropagate through the product with the pair energies.
        _sum_neighbor_beliefs(arcs, state, node)
        row, column = unravel_node(arcs, node)
        for offset in range(0, padded_count, LANE_COUNT):
            sum_gradient = broadcast_scalar(0.0)
            for label in range(len(state.pair_energies)):
                energy_offset = label * padded_count + offset
                sum_gradient -= node_gradient[label] * load_vector(state.pair_energies, energy_offset)
                energy_gradient = load_vector(gradients.pair_energies, energy_offset)
                energy_gradient -= neighbor_sum[label] * load_vector(node_gradient, offset)
                store_vector(gradients.pair_energies, energy_offset, energy_gradient)
            store_vector(neighbor_sum_gradient, offset, sum_gradient)

        # Backpropagate through the sum over the neighbors.
        for offset in range(0, padded_count, LANE_COUNT):
            store_vector(node_gradient, offset, 0.0)
            for arc in get_outgoing_arcs(arcs, node):
                half_edge = get_half_edge(arcs, row, column, arc)
                neighbor_offset = (node + get_head_offset(arcs, arc)) * padded_count + offset
                if half_edge >= 0:
                    edge = half_edge >> 1
                    products = load_vector(neighbor_sum_gradient, offset) * load_vector(state.beliefs, neighbor_offset)
                    get_pointer(gradients.edge_weights, edge)[0] += reduce_sum(products)
                    increment = get_pointer(state.edge_weights, edge)[0] * load_vector(neighbor_sum_gradient, offset)
                    neighbor_gradient = load_vector(gradients.beliefs, neighbor_offset) + increment
                    store_vector(gradients.beliefs, neighbor_offset, neighbor_gradient)
