"""The pairwise energy of an image under a `PixelCRF`, and truncated mean-field inference on it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sepset.errors import ModelError
from sepset.exact.forward_backward import pad_rows
from sepset.models.adjacency import build_edge_list_arcs, build_grid_arcs
from sepset.models.grids import Grid
from sepset.models.pairwise import PairwiseMRF
from sepset.plugin.regions import Regions
from sepset.utils.typing import Codes, Floats
from sepset_kernels.vision.adjacency import AdjacencyArrays
from sepset_kernels.vision.unrolled_mean_field import LinearTerms, MeanFieldState, fill_energies, run_forward_sweeps

_CHUNK_OPERATIONS = 1 << 27  # per kernel call, so that KeyboardInterrupt is handled promptly
_BELIEF_OVERHEAD_OPERATIONS = 50  # the cost of a belief in a sweep, in addition to one for each label
_NO_TAPES = np.empty((0, 0, 0))
_STORED_KEYS = ("unary", "pair", "table")
"""The key of each field of `PixelWeights` in a `.sepset` file."""


class ImageFeatures(NamedTuple):
    """The feature values of one image. The first feature of the regions and of the pairs is the constant 1."""

    names: tuple[list[str], list[str]]
    """The names of the region features, and of the pair features."""
    region_features: Any
    """(region features, regions), of float32."""
    pair_features: Any
    """(pair features, pairs), of float32."""

    @classmethod
    def from_regions(cls, regions: Regions, features: list[Any]) -> ImageFeatures:
        """Compute `features` on `regions`, or raise `ModelError` if a feature returns invalid values."""
        region_values: dict[str, Any] = {"bias": np.ones(len(regions), np.float32)}
        pair_values: dict[str, Any] = {"bias": np.ones(regions.pair_count, np.float32)}
        if regions.owners is not None:
            pair_values["log border"] = np.log(regions.borders, dtype=np.float32)
        for feature in features:
            for name, raw_values, is_pair_feature in feature.measures(regions):
                with np.errstate(over="ignore"):
                    values = np.asarray(raw_values, np.float32)
                values_by_name = pair_values if is_pair_feature else region_values
                expected_count = values_by_name["bias"].size
                if values.shape != (expected_count,) or not np.isfinite(values).all() or name in values_by_name:
                    noun = "pairs" if is_pair_feature else "regions"
                    raise ModelError(
                        f"{feature!r} must yield {name!r} once, as a finite number for each of the "
                        f"{expected_count:,} {noun}."
                    )
                values_by_name[name] = values
        names = (list(region_values), list(pair_values))
        return cls(names, np.stack(list(region_values.values())), np.stack(list(pair_values.values())))


class RegionGraph(NamedTuple):
    """The adjacency of an image's regions, and the order in which a sweep updates them."""

    arcs: AdjacencyArrays
    node_order: Codes
    """(regions,)."""

    @classmethod
    def from_regions(cls, regions: Regions) -> RegionGraph:
        """Build the graph of pixels or of superpixels."""
        if regions.owners is None:
            return cls.from_grid(regions.grid)
        return cls(build_edge_list_arcs(len(regions), regions.pairs), np.arange(len(regions), dtype=np.int32))

    @classmethod
    def from_grid(cls, grid: Grid) -> RegionGraph:
        """Build the graph of a pixel grid, with a checkerboard order, which favors no direction."""
        is_odd = np.not_equal.outer(*(np.arange(length) % 2 for length in grid.shape))
        return cls(build_grid_arcs(grid), np.argsort(is_odd, None, "stable").astype(np.int32))


class PixelWeights(NamedTuple):
    """The weights of the energy function.

    A region with the label a has the energy `-(features @ unary)[a]`. A pair with the labels a and b has the energy
    `softplus(features @ pair) * border_energies[a, b]`.
    """

    unary: Floats
    """(region features, labels)."""
    pair: Floats
    """(pair features,)."""
    border_energies: Floats
    """(labels, labels): symmetric, with a diagonal of 0."""

    def to_data(self) -> dict[str, Any]:
        """Serialize the weights to built-in types."""
        return {key: array.tolist() for key, array in zip(_STORED_KEYS, self, strict=True)}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> PixelWeights:
        """Rebuild the weights from the result of `to_data`."""
        return cls._make(np.array(data[key], np.float64) for key in _STORED_KEYS)

    def build_state(self, region_features: Any, pair_features: Any) -> MeanFieldState:
        """Compute the scores and edge weights of an image. The beliefs are not initialized."""
        pair_energies = pad_rows(self.border_energies, 0.0)
        padded_count = pair_energies.shape[1]
        shape = (region_features.shape[1], padded_count)
        edge_weights = np.empty(pair_features.shape[1])
        state = MeanFieldState(np.empty(shape), edge_weights, pair_energies, np.empty(shape), np.empty(padded_count))
        self.fill_state(state, region_features, pair_features)
        return state

    def fill_state(self, state: MeanFieldState, region_features: Any, pair_features: Any) -> None:
        """Write the scores and edge weights of an image to `state`."""
        terms = LinearTerms(region_features, pad_rows(self.unary, 0.0), pair_features, np.array(self.pair))
        chunk_size = max(_CHUNK_OPERATIONS // (terms.node_weights.size + _BELIEF_OVERHEAD_OPERATIONS), 1)
        for start in range(0, max(region_features.shape[1], pair_features.shape[1]), chunk_size):
            fill_energies(terms, start, start + chunk_size, state)

    def build_model(self, regions: Regions, image_features: ImageFeatures) -> PairwiseMRF:
        """Return the energy of an image as a model."""
        state = self.build_state(image_features.region_features, image_features.pair_features)
        unary_energies = -state.scores[:, : len(self.border_energies)]
        if regions.owners is not None:
            return PairwiseMRF(unary_energies, regions.pairs, self.border_energies, state.edge_weights)
        edge_weights = regions.grid.split_edge_values(state.edge_weights)
        return PairwiseMRF.grid(regions.expand_to_pixels(unary_energies), self.border_energies, edge_weights)


def run_mean_field(graph: RegionGraph, state: MeanFieldState, sweep_count: int, tapes: Floats = _NO_TAPES) -> Floats:
    """Return the (regions, labels) beliefs after one sweep without the edges, and `sweep_count` sweeps with them.

    `tapes`, of shape (sweep_count, regions, padded labels), is written with the beliefs before each of the latter.
    """
    for node_order, start_sweep, stop_sweep in split_sweeps(graph, state, sweep_count):
        run_forward_sweeps(graph.arcs, state, node_order, start_sweep, stop_sweep, tapes)
    return state.beliefs[:, : len(state.pair_energies)]


def split_sweeps(graph: RegionGraph, state: MeanFieldState, sweep_count: int) -> Iterator[tuple[Codes, int, int]]:
    """Yield the nodes and the range of sweeps of each kernel call: several complete sweeps, or a part of one."""
    label_count, padded_count = state.pair_energies.shape
    node_count = graph.node_order.size
    chunk_update_count = max(_CHUNK_OPERATIONS // (padded_count * (label_count + _BELIEF_OVERHEAD_OPERATIONS)), 1)
    chunk_sweep_count = max(chunk_update_count // node_count, 1)
    for start_sweep in range(0, sweep_count + 1, chunk_sweep_count):
        stop_sweep = min(start_sweep + chunk_sweep_count, sweep_count + 1)
        for start in range(0, node_count, chunk_update_count):
            yield graph.node_order[start : start + chunk_update_count], start_sweep, stop_sweep
