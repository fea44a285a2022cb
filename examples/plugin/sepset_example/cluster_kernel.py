"""The numba kernel of the Swendsen-Wang sampler.

A sweep first bonds each satisfied edge with probability 1 - exp(-|coupling|). An edge is satisfied if its labels are
equal and its coupling is positive, or if they differ and it is negative. The sweep then adds a random shift to the
labels of each cluster of bonded variables, modulo the number of labels. A shift keeps every bond satisfied, so its
probability depends only on the fields.
"""

import numba
import numpy as np


# `nogil` lets Sepset advance several batches at once, and `cache` stores the machine code for later processes.
@numba.njit(nogil=True, cache=True)
def run_sweeps(fields, edges, couplings, states, sweep_count, rng, sums, bond_count_ranges):
    """Advance each chain by `sweep_count` sweeps, in place.

    fields: (variable_count, label_count). edges: (edge_count, 2). couplings: (edge_count,).
    states: (chain_count, variable_count). sums: (variable_count * label_count, chain_count), or without rows.
    bond_count_ranges: (chain_count, 2), the least and the greatest number of bonds so far.
    """
    bond_probabilities = np.empty(len(edges))
    for edge in range(len(edges)):
        bond_probabilities[edge] = 1 - np.exp(-abs(couplings[edge]))
    roots = np.empty(len(fields), np.int64)
    shifts = np.empty(len(fields), np.int64)
    shift_weights = np.empty(fields.shape)
    for chain in range(len(states)):
        labels = states[chain]
        for _ in range(sweep_count):
            bond_count = _draw_clusters(edges, couplings, bond_probabilities, labels, rng, roots)
            bond_count_ranges[chain, 0] = min(bond_count_ranges[chain, 0], bond_count)
            bond_count_ranges[chain, 1] = max(bond_count_ranges[chain, 1], bond_count)
            _sum_cluster_fields(fields, labels, roots, shift_weights)
            _draw_shifts(roots, rng, shift_weights, shifts)
            _apply_shifts(roots, shift_weights, shifts, labels, sums, chain)


@numba.njit
def _draw_clusters(edges, couplings, bond_probabilities, labels, rng, roots):
    """Draw the bonds, set `roots` to the first variable of each variable's cluster, and return the number of bonds."""
    for variable in range(len(roots)):
        roots[variable] = variable
    bond_count = 0
    for edge in range(len(edges)):
        first = edges[edge, 0]
        second = edges[edge, 1]
        is_satisfied = (labels[first] == labels[second]) == (couplings[edge] > 0)
        if is_satisfied and rng.random() < bond_probabilities[edge]:
            bond_count += 1
            first_root = _find_root(roots, first)
            second_root = _find_root(roots, second)
            roots[max(first_root, second_root)] = min(first_root, second_root)
    for variable in range(len(roots)):  # a parent precedes its children, so it already points to the root
        roots[variable] = roots[roots[variable]]
    return bond_count


@numba.njit
def _find_root(parents, variable):
    """Return the root of `variable` in a union-find forest, and halve the path to it."""
    while parents[variable] != variable:
        parents[variable] = parents[parents[variable]]
        variable = parents[variable]
    return variable


@numba.njit
def _shift_label(label, shift, label_count):
    """Return (label + shift) % label_count, without a division."""
    total = label + shift
    return total - label_count * (total >= label_count)


@numba.njit
def _sum_cluster_fields(fields, labels, roots, shift_weights):
    """Set the row of each root in `shift_weights` to the log weight of each shift of its cluster."""
    label_count = fields.shape[1]
    for variable in range(len(roots)):
        root = roots[variable]
        for shift in range(label_count):
            partial_sum = 0.0 if root == variable else shift_weights[root, shift]
            shift_weights[root, shift] = (
                partial_sum + fields[variable, _shift_label(labels[variable], shift, label_count)]
            )


@numba.njit
def _draw_shifts(roots, rng, shift_weights, shifts):
    """Convert the row of each root in `shift_weights` to probabilities, and draw its shift from them."""
    label_count = shift_weights.shape[1]
    for root in range(len(roots)):
        if roots[root] != root:
            continue
        max_log_weight = shift_weights[root, 0]  # finite, since the current labels are possible
        for shift in range(1, label_count):
            max_log_weight = max(max_log_weight, shift_weights[root, shift])
        total_weight = 0.0
        for shift in range(label_count):
            shift_weights[root, shift] = np.exp(shift_weights[root, shift] - max_log_weight)
            total_weight += shift_weights[root, shift]
        threshold = rng.random()
        for shift in range(label_count):
            shift_weights[root, shift] /= total_weight
            if threshold >= 0 and shift_weights[root, shift] > 0:
                shifts[root] = shift
            threshold -= shift_weights[root, shift]


@numba.njit
def _apply_shifts(roots, shift_probabilities, shifts, labels, sums, chain):
    """Add the probability of each new label to the column `chain` of `sums` if it has rows, and shift the labels."""
    label_count = shift_probabilities.shape[1]
    for variable in range(len(roots)):
        root = roots[variable]
        if len(sums) > 0:
            for shift in range(label_count):
                state = variable * label_count + _shift_label(labels[variable], shift, label_count)
                sums[state, chain] += shift_probabilities[root, shift]
        labels[variable] = _shift_label(labels[variable], shifts[root], label_count)
