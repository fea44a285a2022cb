"""Random grid energies for the tests of `graph-cut` and `trws`."""

import numpy as np

import sepset as ss


def build_truncated_table(label_count, max_distance, power=1):
    return np.minimum(np.abs(np.subtract.outer(range(label_count), range(label_count))), max_distance) ** power


def build_random_grid(rng, shape, neighbor_count, table, scale=1.0):
    unweighted_model = ss.PairwiseMRF.grid(np.zeros((*shape, len(table))), table, neighbours=neighbor_count)
    weights = [scale * rng.random(edge_shape) for edge_shape in unweighted_model.lattice.edge_shapes]
    return ss.PairwiseMRF.grid(rng.normal(size=(*shape, len(table))), table, weights, neighbor_count)
