"""An example chain sampler: Swendsen-Wang cluster updates for Ising and Potts models."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import sepset as ss
from sepset.plugin import Assessment, Cost, Declined, Options

_DEFAULT_CHAIN_COUNT = 32
_CHAINS_PER_BATCH = 8  # each batch can run on its own thread
_OPERATIONS_PER_EDGE = 8  # in one sweep of one chain; an operation takes about a nanosecond
_OPERATIONS_PER_STATE = 6
_BYTES_PER_TABLE_ENTRY = 40  # the temporary arrays of `extract_potts_model`
_BYTES_PER_CHAIN_VARIABLE = 8
_MAX_RELATIVE_RESIDUAL = 1e-12


class PottsModel(NamedTuple):
    """The distribution log P(x) = sum of fields[i, x[i]] + sum of couplings[e] * (x[i] == x[j]) + constant."""

    fields: NDArray[np.float64]
    """(variable_count, label_count)"""
    edges: NDArray[np.int64]
    """(edge_count, 2): the variables i and j of each edge e."""
    couplings: NDArray[np.float64]
    """(edge_count,)"""


class SwendsenWang:
    """Approximate. Relabels whole clusters of an Ising or Potts model, and so mixes at low temperatures."""

    name = "swendsen-wang"

    def assess(self, model: ss.Model, query: Any, options: Options) -> Assessment:
        """Return the cost of one sweep of one chain, or the reason why `model` is not a Potts model."""
        if isinstance(query, ss.queries.LogPartition):
            return Declined("its chains cannot estimate log Z")
        arrays = model.arrays
        chain_count = options.get("chains", _DEFAULT_CHAIN_COUNT)
        table_bytes = _BYTES_PER_TABLE_ENTRY * float(arrays.cell_starts()[-1])
        memory_bytes = table_bytes + _BYTES_PER_CHAIN_VARIABLE * chain_count * arrays.sizes.size
        if memory_bytes > options.memory_limit:
            return Declined("its tables and chains exceed memory_limit", too_costly=True)
        potts_model = extract_potts_model(model)
        if isinstance(potts_model, Declined):
            return potts_model
        return Cost(_estimate_sweep_operations(potts_model), memory_bytes, exact=False)

    def prepare(self, model: ss.Model, options: Options) -> ClusterChainStarter:
        """Create the state for a model that `assess` has accepted."""
        potts_model = extract_potts_model(model)
        assert isinstance(potts_model, PottsModel)
        return ClusterChainStarter(potts_model, options.get("chains", _DEFAULT_CHAIN_COUNT))


class ClusterChainStarter:
    """The sampler's state for one model. Several threads may call `start`, so it is never modified."""

    def __init__(self, model: PottsModel, chain_count: int) -> None:
        self.model = model
        self.chain_count = chain_count

    def start(self, evidence: Any, seed: int) -> Iterator[list[ClusterChains]]:
        """Yield one list of batches. In each batch, half of the chains start at random and half start ordered."""
        fields = self.model.fields.copy()
        for variable_index in evidence.observed:
            fields[variable_index] += evidence.log_likelihood(variable_index)
        model = self.model._replace(fields=fields)
        batch_starts = range(0, self.chain_count, _CHAINS_PER_BATCH)
        generators = np.random.default_rng(seed).spawn(len(batch_starts))
        yield [
            ClusterChains(model, min(_CHAINS_PER_BATCH, self.chain_count - batch_start), rng)
            for batch_start, rng in zip(batch_starts, generators, strict=True)
        ]


class ClusterChains:
    """A batch of chains on a model whose fields include the evidence."""

    def __init__(self, model: PottsModel, count: int, rng: np.random.Generator) -> None:
        self.model = model
        self.rng = rng
        self.count = count
        self.operations = count * _estimate_sweep_operations(model)
        self.shared = (model,)
        self.states = np.array([_draw_initial_state(model, rng, index % 2 == 1) for index in range(count)], np.int32)
        self.bond_count_ranges = np.tile([len(model.edges), 0], (count, 1))

    @property
    def has_mixed(self) -> bool:
        """Whether the ranges of all chains' bond counts overlap.

        Clusters change their labels even if a chain is stuck in the ordered or the disordered phase, as it is near a
        first-order transition. The marginals do not reveal that, but the number of bonds does.
        """
        minima, maxima = self.bond_count_ranges.T
        return bool(minima.max() <= maxima.min())

    def advance(self, sweeps: int, sums: NDArray[np.float64] | None) -> None:
        """Run `sweeps` sweeps, each of which adds the probability of each state given the bonds to `sums`."""
        from sepset_example.cluster_kernel import run_sweeps  # every process loads the plugin, so numba is deferred

        # An empty array stands for None, so that numba compiles one signature.
        sums = np.empty((0, self.count)) if sums is None else sums
        run_sweeps(*self.model, self.states, sweeps, self.rng, sums, self.bond_count_ranges)

    def codes(self) -> NDArray[np.int32]:
        """Return the current labels, as (variable_count, chain_count)."""
        return self.states.T


def extract_potts_model(model: ss.Model) -> PottsModel | Declined:
    """Convert a model of any class whose factors are unary, or Potts tables up to unary terms.

    Every table of two binary variables without zeros has that form.
    """
    arrays = model.arrays
    arities = np.diff(arrays.scope_starts)
    label_count = int(arrays.sizes[0])
    if label_count < 2 or np.any(arrays.sizes != label_count):
        return Declined("its variables must all have the same number of states, at least two")
    if np.any(arities > 2):
        return Declined("a factor has more than two variables")
    log_tables = arrays.expand_log_tables()
    entry_arities = arities.repeat(label_count**arities)
    slot_arities = arities.repeat(arities)

    pair_tables = log_tables[entry_arities == 2].reshape(-1, label_count, label_count)
    if not np.isfinite(pair_tables).all():
        return Declined("a factor of two variables has a zero")
    # Subtracting the row and column means of a Potts table leaves a multiple of `centered_identity`.
    row_means = pair_tables.mean(axis=2)
    column_means = pair_tables.mean(axis=1) - pair_tables.mean(axis=(1, 2))[:, None]
    interactions = pair_tables - row_means[:, :, None] - column_means[:, None, :]
    couplings = np.trace(interactions, axis1=1, axis2=2) / (label_count - 1)
    centered_identity = np.eye(label_count) - 1 / label_count
    residuals = np.abs(interactions - couplings[:, None, None] * centered_identity)
    if np.any(residuals > _MAX_RELATIVE_RESIDUAL * (1 + np.abs(pair_tables).max(axis=(1, 2), keepdims=True))):
        return Declined("a factor of two variables is not a Potts table")

    edges = arrays.scope_variables[slot_arities == 2].reshape(-1, 2)
    unary_tables = log_tables[entry_arities == 1].reshape(-1, label_count)
    fields = np.zeros((arrays.sizes.size, label_count))
    np.add.at(fields, arrays.scope_variables[slot_arities == 1], unary_tables)
    np.add.at(fields, edges[:, 0], row_means)
    np.add.at(fields, edges[:, 1], column_means)
    return PottsModel(fields, edges, couplings)


def _estimate_sweep_operations(model: PottsModel) -> float:
    return float(_OPERATIONS_PER_EDGE * len(model.edges) + _OPERATIONS_PER_STATE * model.fields.size)


def _draw_initial_state(model: PottsModel, rng: np.random.Generator, is_ordered: bool) -> NDArray[np.int64]:
    """Draw possible labels: independently, or if `is_ordered`, the same one for all variables that allow it."""
    variable_count, label_count = model.fields.shape
    priorities = rng.random((1 if is_ordered else variable_count, label_count))
    return np.where(model.fields > -np.inf, priorities, -1).argmax(axis=1)
