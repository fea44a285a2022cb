"""Conversion of any model with pairwise factors, conditioned on its evidence, to a `PairwiseMRF`."""

from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset_kernels.jit import Codes

_BYTES_PER_ENTRY = 40  # including the temporary arrays of the conversion


class EnergyProblem(NamedTuple):
    """A pairwise energy to minimize. If it was converted from `graph`, its nodes are that graph's free variables."""

    mrf: ss.PairwiseMRF
    evidence: toolkit.Evidence
    graph: toolkit.FactorGraph | None = None

    @property
    def label_count(self) -> int:
        """The number of labels of each node."""
        return int(self.mrf.unary_energy.shape[1])

    def to_node_labels(self, codes: Codes) -> Codes:
        """Select the label of each node from the state codes of the original model."""
        return codes if self.graph is None else codes[self.graph.free_variables]

    def get_variable_index(self, node: int) -> int:
        """Return the index of a node's variable in the original model."""
        return node if self.graph is None else int(self.graph.free_variables[node])

    def to_scored_codes(self, labels: Codes, energy: float) -> tuple[Any, float]:
        """Return the state codes and the log score in the original model, for node labels of the given energy."""
        if self.graph is None:
            return labels, 0.0 - energy
        return self.graph.to_model_codes(labels), self.graph.compute_score(labels)


def estimate_table_bytes(graph: toolkit.FactorGraph) -> float:
    """Return the memory that `convert_graph` needs."""
    label_count = float(graph.arrays.sizes.max(initial=1))
    table_count = 1 if _has_shared_table(graph) else graph.arrays.factors.size
    return _BYTES_PER_ENTRY * label_count * (len(graph) + label_count * table_count)


def convert_graph(graph: toolkit.FactorGraph) -> EnergyProblem:
    """Convert a pairwise factor graph. A variable with fewer states is padded with impossible copies of its last."""
    arrays = graph.arrays
    labels = np.arange(arrays.sizes.max())
    edges = arrays.slot_variables.reshape(-1, 2)
    states = np.minimum(labels, arrays.sizes[:, None] - 1)
    unary = np.where(states == labels, -arrays.log_unaries[arrays.state_starts[:-1, None] + states], np.inf)
    is_shared = _has_shared_table(graph)
    table_slice = slice(1 if is_shared else None)
    state_offsets = states[edges[table_slice]] * arrays.slot_strides.reshape(-1, 2, 1)[table_slice]
    table_offsets = arrays.factors["offset"][table_slice, None, None]
    tables = -arrays.log_tables[table_offsets + state_offsets[:, 0, :, None] + state_offsets[:, 1, None, :]]
    mrf = ss.PairwiseMRF(unary, edges, tables[0] if is_shared else tables, arrays.factors["multiplier"])
    return EnergyProblem(mrf, toolkit.Evidence(mrf.domain), graph)


def _has_shared_table(graph: toolkit.FactorGraph) -> bool:
    """Return whether all factors use one table, and all variables have the same number of states."""
    offsets = graph.arrays.factors["offset"]
    sizes = graph.arrays.sizes
    return bool(offsets.size and offsets.min() == offsets.max() and sizes.min() == sizes.max())
