"""Pairwise Markov random fields, stored as a few arrays of energies for any number of variables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sepset.data.domain import IntegerDomain
from sepset.errors import ModelError
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.models.factor import Factor
from sepset.models.grids import Grid, is_empty
from sepset.models.markov import extract_factors
from sepset.models.table_validation import MAX_ENERGY, as_energies, as_table, raise_invalid_entry, serialize_array
from sepset.utils.typing import Floats, Indices, Name

if TYPE_CHECKING:
    import networkx as nx

    from sepset.data.evidence import Evidence
    from sepset.graphs.mixed_graph import MixedGraph
    from sepset_kernels.vision.adjacency import AdjacencyArrays, EnergyTerms

_SCAN_BLOCK_SIZE = 1 << 15  # entries that stay in the cache between two reductions


class PairwiseMRF(Model):
    """A Markov network of unary and pairwise energies, whose variables are 0..N-1 with the labels 0..K-1.

    P(x) is proportional to exp(-sum of unary_energy[i, x_i] - sum of weights[e] * pair_energy[x_i, x_j]), where the
    edge e is (i, j). Each energy is within 1e9 of 0, or is inf for an impossible assignment, whatever its weight.

    Parameters
    ----------
    unary_energy : array_like of shape (N, K)
        The energy of each label of each variable.
    edges : array_like of int, of shape (E, 2)
        The two different variables of each edge.
    pair_energy : array_like of shape (K, K) or (E, K, K)
        One table for all edges, or a table for each. Its rows belong to an edge's first variable.
    weights : float or array_like of shape (E,), optional
        The number that multiplies each edge's table. The default is 1.

    Attributes
    ----------
    unary_energy : array of shape (N, K)
        The unary energies. A grid's variables are in row-major order.
    pair_energy : array of shape (K, K) or (E, K, K)
        The pairwise energies.
    weights : array of shape (E,)
        The weight of each edge.
    has_zeros : bool
        Whether some energy is infinite.
    flat_pair_energy : array of shape (pair_energy.size,)
        A view of `pair_energy` for kernels, which numba would compile again for a read-only array. Never write to it.
    lattice : Grid or None
        The shape and the edge directions of a model that `grid` built.

    Raises
    ------
    ModelError
        If the shapes do not fit together, if an edge is invalid, or if an energy or a weight is out of range.

    Examples
    --------
    >>> import sepset as ss
    >>> model = ss.PairwiseMRF([[0, 2], [0.5, 0]], [[0, 1]], [[0, 1], [1, 0]])
    >>> ss.infer(model).mpe().to_array().tolist()
    [0, 0]
    """

    unary_energy: Floats
    pair_energy: Floats
    weights: Floats
    has_zeros: bool
    flat_pair_energy: Floats
    lattice: Grid | None = None

    def __init__(
        self, unary_energy: ArrayLike, edges: ArrayLike, pair_energy: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        unary_table = _as_unary_energy(unary_energy, (2,), "(variables, labels). For an image, use PairwiseMRF.grid")
        edge_array = _as_edge_array(edges, len(unary_table))
        edge_array.setflags(write=False)
        vars(self)["edges"] = edge_array
        self._initialize_attributes(unary_table, len(edge_array), pair_energy, weights)

    @classmethod
    def grid(
        cls,
        unary_energy: ArrayLike,
        pair_energy: ArrayLike,
        weights: float | Sequence[ArrayLike] | None = None,
        neighbours: int | None = None,
    ) -> PairwiseMRF:
        """Build a model on a 2-D or 3-D grid, in which each node has an edge to the next along each axis.

        The variables are in row-major order. The edges are ordered by direction, and then in row-major order.

        Parameters
        ----------
        unary_energy : array_like of shape (H, W, K) or (D, H, W, K)
            The energy of each label of each node.
        pair_energy : array_like of shape (K, K) or (E, K, K)
            One table for all edges, or a table for each. Its rows belong to an edge's first variable.
        weights : float or sequence, optional
            One number for all edges, or an entry for each direction. An entry is a number, or an array that is one
            shorter than the grid along each axis on which the direction moves. The default is 1.
        neighbours : int, optional
            In 2-D, 4 (the default), or 8 to add the directions down-right and down-left. In 3-D, 6 (the default), or 26
            to add all diagonals.

        Returns
        -------
        PairwiseMRF
            A model that stores no list of edges.

        Raises
        ------
        ModelError
            If the shapes do not fit together, or if an energy, a weight or `neighbours` is out of range.

        Examples
        --------
        >>> import numpy as np
        >>> import sepset as ss
        >>> ss.PairwiseMRF.grid(np.zeros((48, 64, 3)), 1 - np.eye(3))
        <PairwiseMRF of 48 x 64 variables with 3 labels, and 6,032 edges>
        """
        unary_table = _as_unary_energy(unary_energy, (3, 4), "(H, W, labels) or (D, H, W, labels)")
        lattice = Grid.from_shape(unary_table.shape[:-1], neighbours)
        return cls._from_lattice(lattice, unary_table, pair_energy, lattice.flatten_weights(weights))

    @cached_property
    def edges(self) -> Indices:
        """The variables of each edge, as an array of shape (E, 2). A grid builds it on first use."""
        assert self.lattice is not None
        edges = self.lattice.list_edges()
        edges.setflags(write=False)
        return edges

    @property
    def arc_count(self) -> int:
        """The length of an array with an entry for each of `arcs`. A grid pads each node's arcs to a power of two."""
        if self.lattice:
            return len(self.domain) << self.lattice.neighbor_bit_count
        return 2 * self.weights.size

    @cached_property
    def arcs(self) -> AdjacencyArrays:
        """The outgoing arcs of each variable, for kernels. Those of a grid are computed instead of stored."""
        from sepset.models.adjacency import build_edge_list_arcs, build_grid_arcs, require_arc_limit

        require_arc_limit(self.arc_count, len(self.domain))
        if self.lattice:
            return build_grid_arcs(self.lattice)
        return build_edge_list_arcs(len(self.domain), self.edges)

    def build_energy_terms(self, evidence: Evidence) -> EnergyTerms:
        """Return the energies in the flat form that kernels read, without building the array form.

        Parameters
        ----------
        evidence : Evidence
            Validated evidence, which is added to the unary energies.

        Returns
        -------
        EnergyTerms
            Read-only views of the model's arrays. The unary energies are a copy if there is evidence.
        """
        from sepset.models.adjacency import build_energy_terms

        return build_energy_terms(self.unary_energy, self.pair_energy, self.weights, evidence)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid, or (N,) for a model that was built from edges."""
        return self.domain.shape

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """A factor for each variable, and then one for each edge. They are built on request; inference needs none."""
        return extract_factors(self.domain, self.arrays)

    @property
    def graph(self) -> nx.Graph[Name]:
        """The structure, as a new networkx `Graph`."""
        import networkx as nx

        graph: nx.Graph[Name] = nx.empty_graph(len(self.domain))
        graph.add_edges_from(self.edges.tolist())
        return graph

    @cached_property
    def mixed_graph(self) -> MixedGraph:
        """The graph as arrays over variable indices."""
        from sepset.graphs.mixed_graph import MixedGraph

        return MixedGraph(len(self.domain), (), self.edges)

    def copy_with_energies(self, unary_energy: ArrayLike, pair_energy: ArrayLike) -> PairwiseMRF:
        """Return a model with the same graph and edge weights, and other energies.

        Parameters
        ----------
        unary_energy, pair_energy : array_like
            The new energies, which are reshaped to the shapes of the present ones.

        Returns
        -------
        PairwiseMRF
            A new model.
        """
        old_unary_energy, edges, old_pair_energy, weights, neighbor_count = self._get_arguments()
        new_unary_energy = np.reshape(unary_energy, old_unary_energy.shape)
        new_pair_energy = np.reshape(pair_energy, old_pair_energy.shape)
        return self._from_arguments(new_unary_energy, edges, new_pair_energy, weights, neighbor_count)

    def count_free_parameters(self) -> int:
        """Count the free parameters that `parameter_count` reports.

        Returns
        -------
        int
            The count, in which a table that all edges share counts once, and the edge weights are constants.
        """
        variable_count, label_count = self.unary_energy.shape
        distinct_edge_count = len(self.mixed_graph.undirected_edges)
        table_count = distinct_edge_count if self.pair_energy.ndim == 3 else min(distinct_edge_count, 1)
        return int(variable_count * (label_count - 1) + (label_count - 1) ** 2 * table_count)

    def lower(self) -> ArrayForm:
        """Build the array form, which `arrays` caches.

        Returns
        -------
        ArrayForm
            A factor for each variable, and then one for each edge, whose multiplier is the edge's weight.
        """
        variable_count, label_count = self.unary_energy.shape
        edge_count = len(self.edges)
        state_count = variable_count * label_count
        log_tables = np.concatenate([self.unary_energy, self.pair_energy], None)
        np.subtract(0.0, log_tables, out=log_tables)
        pair_table_stride = label_count * label_count if self.pair_energy.ndim == 3 else 0
        pair_table_starts = state_count + np.arange(edge_count) * pair_table_stride
        return ArrayForm(
            sizes=self.domain.sizes,
            scope_starts=np.concatenate([np.arange(variable_count), variable_count + 2 * np.arange(edge_count + 1)]),
            scope_variables=np.concatenate([np.arange(variable_count), self.edges], None),
            table_starts=np.concatenate([np.arange(variable_count) * label_count, pair_table_starts]),
            log_tables=log_tables,
            multipliers=np.concatenate([np.ones(variable_count), self.weights]),
            children=np.full(variable_count + edge_count, -1),
            state_count=state_count,
            has_zeros=self.has_zeros,
        )

    def to_data(self) -> dict[str, Any]:
        """Serialize the model to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds the model exactly.
        """
        unary_energy, edges, pair_energy, weights, neighbor_count = self._get_arguments()
        return {
            "type": "PairwiseMRF",
            "unary_energy": serialize_array(unary_energy),
            "edges": None if edges is None else serialize_array(edges),
            "pair_energy": serialize_array(pair_energy),
            "weights": serialize_array(weights),
            "neighbours": neighbor_count,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> PairwiseMRF:
        """Rebuild a model from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        PairwiseMRF
            The model.
        """
        return cls._from_arguments(
            data["unary_energy"], data["edges"], data["pair_energy"], data["weights"], data.get("neighbours")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_arguments, self._get_arguments()

    def __repr__(self) -> str:
        shape_text = " x ".join(f"{length:,}" for length in self.shape)
        label_count = self.unary_energy.shape[1]
        return f"<PairwiseMRF of {shape_text} variables with {label_count} labels, and {self.weights.size:,} edges>"

    def _get_arguments(self) -> tuple[Any, ...]:
        """Return the arguments from which `_from_arguments` rebuilds this model."""
        unary_energy = self.unary_energy.reshape(*self.shape, -1)
        if self.lattice:
            return unary_energy, None, self.pair_energy, self.weights, self.lattice.neighbor_count
        return unary_energy, self.edges, self.pair_energy, self.weights, None

    @classmethod
    def _from_arguments(
        cls, unary_energy: Any, edges: Any, pair_energy: Any, weights: Any, neighbor_count: Any = None
    ) -> PairwiseMRF:
        """Build a model from `edges`, or a grid if that is None. `weights` is flat in both cases."""
        if edges is not None:
            return cls(unary_energy, edges, pair_energy, weights)
        unary_table = _as_unary_energy(unary_energy, (3, 4), "that of a grid")
        lattice = Grid.from_shape(unary_table.shape[:-1], neighbor_count)
        return cls._from_lattice(lattice, unary_table, pair_energy, weights)

    @classmethod
    def _from_lattice(cls, lattice: Grid, unary_table: Floats, pair_energy: Any, weights: Any) -> PairwiseMRF:
        model = cls.__new__(cls)
        vars(model)["lattice"] = lattice
        model._initialize_attributes(unary_table, lattice.edge_count, pair_energy, weights)
        return model

    def _initialize_attributes(self, unary_table: Floats, edge_count: int, pair_energy: Any, weights: Any) -> None:
        """Validate `pair_energy` and `weights`, and set the attributes. `unary_table` is already valid."""
        label_count = unary_table.shape[-1]
        shared_shape = (label_count, label_count)
        per_edge_shape = (edge_count, label_count, label_count)
        if edge_count == 0 and is_empty(pair_energy):
            pair_table = np.zeros(shared_shape)
        else:
            pair_table = as_table(pair_energy, "pair_energy")
        max_pair_magnitude = _find_max_magnitude(pair_table)
        if not max_pair_magnitude <= MAX_ENERGY:
            as_energies(pair_table, "pair_energy")  # raises unless the entries that exceed the limit are all +inf
        if pair_table.shape not in (shared_shape, per_edge_shape):
            raise ModelError(
                f"pair_energy has shape {pair_table.shape}, but {edge_count:,} edges with {label_count} labels need "
                f"{shared_shape} or {per_edge_shape}."
            )
        pair_table.setflags(write=True)
        flat_pair_table = pair_table.reshape(-1)
        pair_table.setflags(write=False)
        vars(self).update(
            domain=IntegerDomain(unary_table.shape[:-1], label_count),
            unary_energy=unary_table.reshape(-1, label_count),
            pair_energy=pair_table,
            weights=_as_edge_weights(weights, pair_table, max_pair_magnitude, edge_count),
            has_zeros=bool(max(unary_table.max(), max_pair_magnitude) == np.inf),
            flat_pair_energy=flat_pair_table,
        )


def _find_max_magnitude(table: Floats) -> float:
    """Return the largest absolute value in `table`, or NaN if it has one, with one pass through memory."""
    entries = table.reshape(-1)
    max_magnitude = 0.0
    for start in range(0, entries.size, _SCAN_BLOCK_SIZE):
        block = entries[start : start + _SCAN_BLOCK_SIZE]
        block_maximum = float(block.max())
        if math.isnan(block_maximum):
            return math.nan
        max_magnitude = max(max_magnitude, block_maximum, -float(block.min()))
    return max_magnitude


def _as_unary_energy(energies: Any, allowed_axis_counts: tuple[int, ...], expected_shape_text: str) -> Floats:
    unary_table = as_energies(energies, "unary_energy")
    if unary_table.ndim not in allowed_axis_counts:
        raise ModelError(f"unary_energy has shape {unary_table.shape}, but must be {expected_shape_text}.")
    return unary_table


def _as_edge_array(raw_edges: Any, variable_count: int) -> Indices:
    """Return a validated copy of `raw_edges`, of shape (edge_count, 2)."""
    try:
        edges = np.array(raw_edges)
    except ValueError:
        edges = np.array(None)  # a ragged list fails the check of the shape below
    if edges.size == 0:
        return np.empty((0, 2), np.int64)
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
        raise ModelError(f"edges must be integers of shape (E, 2), but has shape {edges.shape} and type {edges.dtype}.")
    is_self_loop = edges[:, 0] == edges[:, 1]
    if edges.min() < 0 or edges.max() >= variable_count or is_self_loop.any():
        is_out_of_range = ((edges < 0) | (edges >= variable_count)).any(axis=1)
        edge_index = np.argmax(is_out_of_range | is_self_loop)
        raise ModelError(
            f"Edge {edge_index} is {edges[edge_index].tolist()}, "
            f"but must join two different variables of 0..{variable_count - 1}."
        )
    return np.ascontiguousarray(edges, np.int64)


def _as_edge_weights(raw_weights: Any, pair_table: Floats, max_pair_magnitude: float, edge_count: int) -> Floats:
    """Return validated weights of shape (edge_count,). A scalar is broadcast, so it takes no memory for each edge."""
    if raw_weights is None or (edge_count == 0 and is_empty(raw_weights)):
        return np.broadcast_to(1.0, edge_count)
    weights = as_table(raw_weights, "weights")
    if weights.shape not in ((), (edge_count,)):
        raise ModelError(
            f"weights has shape {weights.shape}, but needs one number for each of the {edge_count:,} edges."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        # The product of the two maxima bounds all edges, so the check of each edge is rarely needed.
        if edge_count and not np.maximum(weights.max(), -weights.min()) * max_pair_magnitude <= MAX_ENERGY:
            max_finite_energies = np.abs(pair_table).max(axis=(-2, -1), where=pair_table < np.inf, initial=0)
            is_valid = np.broadcast_to(np.abs(weights) * max_finite_energies <= MAX_ENERGY, edge_count)
            if not is_valid.all():
                constraint = f"finite, and keep the energies within {MAX_ENERGY:g} of 0"
                raise_invalid_entry(np.broadcast_to(weights, edge_count), ~is_valid, "weights", constraint)
    return np.broadcast_to(weights, edge_count)
