"""Training of a `PixelCRF` by L-BFGS, with gradients from backpropagation through truncated mean field."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from sepset.crf.pixels.mean_field import ImageFeatures, PixelWeights, RegionGraph, run_mean_field, split_sweeps
from sepset.exact.forward_backward import pad_rows
from sepset.learning.expectation.buffer_pool import BufferPool
from sepset.learning.optimize.convergence import OptimizationRun
from sepset.learning.optimize.lbfgs import Penalties, maximize_lbfgs
from sepset.models.fit_info import FitInfo
from sepset.models.grids import Grid
from sepset.plugin.regions import Regions
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.runtime.tree_reduction import ShardedSum
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.vision.unrolled_mean_field import (
    LinearTerms,
    MeanFieldState,
    backpropagate_energies,
    run_backward_sweeps,
    score_beliefs,
)

_TILE_SIDE_PIXELS = 96  # a tile's tapes fit in the cache
_WARM_UP_REGION_COUNT = 1 << 16  # the size of the subset for the first stages of training
_MIN_WARM_UP_REDUCTION = 3  # a pairwise stage on the subset is worthwhile if it has under a third of the tiles
_CONVERGENCE_WINDOW_ITERATIONS = 5  # short, because each iteration is expensive
_LBFGS_HISTORY_SIZE = 30  # there are few parameters, so a long history is cheap
_UNARY_SHRINKAGE = 0.3  # once the neighbors add their evidence, each region's unary term must be weaker
_PAIR_PRECONDITIONER_SCALE = 10.0  # the curvature along the pairwise weights is about this many times smaller
_CORRELATION_RIDGE = 0.01  # keeps the correlation matrix of the features invertible
_MIN_RELATIVE_SD = 1e-6  # a feature that varies less, relative to its mean, is constant up to float32 rounding
_MIN_ABSOLUTE_SD = 1e-12  # the same limit for a feature whose mean is 0
_STATE_NODE_ARRAY_COUNT = 4  # the scores, the beliefs, and the gradients of both
_OPERATIONS_PER_BELIEF = 20.0  # in one forward and one backward sweep


class TrainingTile(NamedTuple):
    """A rectangle of pixels, or an entire image of superpixels, with its labels.

    Entry i states that `pixel_counts[i]` pixels of the region `region_indices[i]` have the label `labels[i]`.
    """

    graph: RegionGraph
    region_features: Any
    """(region features, regions)."""
    pair_features: Any
    """(pair features, pairs)."""
    region_indices: Indices
    """(entries,)."""
    labels: Codes
    """(entries,)."""
    pixel_counts: Indices
    """(entries,), or (1,) if all counts are equal."""


def generate_training_tiles(
    regions: Regions, image_features: ImageFeatures, codes: Codes, label_count: int
) -> Iterator[TrainingTile]:
    """Yield the tiles of an image that have a labeled pixel. `codes` has each pixel's label, or -1."""
    if regions.owners is not None:
        keys, pixel_counts = np.unique((regions.owners * label_count + codes)[codes >= 0], return_counts=True)
        if keys.size:
            region_indices, labels = np.divmod(keys, label_count)
            _, region_features, pair_features = image_features
            graph = RegionGraph.from_regions(regions)
            yield TrainingTile(
                graph, region_features, pair_features, region_indices, labels.astype(np.int32), pixel_counts
            )
        return
    pixel_values = image_features.region_features.reshape(-1, *codes.shape)
    vertical_values, horizontal_values = regions.grid.split_edge_values(image_features.pair_features)
    row_ranges, column_ranges = map(_split_axis, codes.shape)
    for (top, bottom), (left, right) in product(row_ranges, column_ranges):
        tile_codes = codes[top:bottom, left:right]
        region_indices = np.flatnonzero(tile_codes >= 0)
        if not region_indices.size:
            continue
        region_features = pixel_values[:, top:bottom, left:right].reshape(len(pixel_values), -1).copy()
        pair_blocks = [
            vertical_values[:, top : bottom - 1, left:right],
            horizontal_values[:, top:bottom, left : right - 1],
        ]
        pair_features = np.ascontiguousarray(np.hstack([block.reshape(len(block), -1) for block in pair_blocks]))
        graph = RegionGraph.from_grid(Grid.from_shape(tile_codes.shape))
        labels = tile_codes.ravel()[region_indices]
        yield TrainingTile(graph, region_features, pair_features, region_indices, labels, np.ones(1, np.int64))


def _split_axis(length: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of nearly equal ranges of at most `_TILE_SIDE_PIXELS`."""
    bounds = np.linspace(0, length, math.ceil(length / _TILE_SIDE_PIXELS) + 1).astype(int)
    return list(pairwise(bounds.tolist()))


class FeatureStandardization(NamedTuple):
    """The standardization of features whose first is the constant 1."""

    weight_transform: Floats
    """(features, features): maps the weights of the standardized features to those of the original ones."""
    inverse_correlation: Floats
    """(features, features)."""

    @classmethod
    def from_features(cls, blocks: list[Any], pool: ThreadPool) -> FeatureStandardization:
        """Estimate the means and the covariance from arrays of shape (features, samples)."""
        sample_count = max(sum(block.shape[1] for block in blocks), 1)
        means: Any = sum(pool.map(lambda block: block.sum(axis=1, dtype=np.float64), blocks)) / sample_count

        def compute_scatter_matrix(block: Any) -> Any:
            centered_block = block - means[:, None]
            return centered_block @ centered_block.T

        covariance: Any = sum(pool.map(compute_scatter_matrix, blocks)) / sample_count
        sds = np.sqrt(covariance.diagonal())
        is_varying = sds > _MIN_RELATIVE_SD * np.abs(means) + _MIN_ABSOLUTE_SD
        scales = np.divide(1, sds, np.zeros(means.size), where=is_varying)
        weight_transform = np.diag(scales)
        weight_transform[0] = -means * scales
        weight_transform[0, 0] = 1
        correlation = covariance * np.outer(scales, scales)
        correlation[0, 0] = 1
        return cls(weight_transform, np.linalg.inv(correlation + _CORRELATION_RIDGE * np.eye(means.size)))


class PerClassObjective:
    """The mean log belief in the true labels, with separate unary weights for each class.

    The parameters are the standardized unary weights, the standardized pair weights, and the upper triangle of the
    border energies.
    """

    def __init__(self, tiles: list[TrainingTile], label_count: int, pool: ThreadPool) -> None:
        self._unary_standardization = FeatureStandardization.from_features(
            [tile.region_features for tile in tiles], pool
        )
        self._pair_standardization = FeatureStandardization.from_features([tile.pair_features for tile in tiles], pool)
        self._label_count = label_count
        self._upper_indices = np.triu_indices(label_count, 1)
        self._pool = pool
        unary_count = len(self._unary_standardization.inverse_correlation) * label_count
        pair_count = len(self._pair_standardization.inverse_correlation)
        self._split_indices = np.cumsum([unary_count, pair_count])

    def create_zero_parameters(self) -> Floats:
        """Return a parameter vector of zeros."""
        return np.zeros(self._split_indices[1] + self._upper_indices[0].size)

    def initialize_pairwise_stage(self, unary_optimum: Floats) -> Floats:
        """Return the optimum of the unary model with its weights shrunk, and with border energies of 1."""
        feature_weights = _UNARY_SHRINKAGE * unary_optimum[: self._split_indices[1]]
        return np.append(feature_weights, np.ones(self._upper_indices[0].size))

    def build_penalties(self, c2: float) -> Penalties:
        """Return the L2 penalty on all parameters except the biases of the labels."""
        return Penalties(0, 2 * c2, np.arange(self.create_zero_parameters().size) >= self._label_count)

    def to_weights(self, parameters: Floats) -> PixelWeights:
        """Convert `parameters` to the weights of the original features."""
        unary_parameters, pair_parameters, border_parameters = np.split(parameters, self._split_indices)
        upper_triangle = np.zeros((self._label_count, self._label_count))
        upper_triangle[self._upper_indices] = border_parameters
        return PixelWeights(
            self._unary_standardization.weight_transform @ unary_parameters.reshape(-1, self._label_count),
            self._pair_standardization.weight_transform @ pair_parameters,
            upper_triangle + upper_triangle.T,
        )

    def apply_preconditioner(self, gradient: Floats) -> Floats:
        """Multiply `gradient` by an approximate inverse Hessian."""
        unary_gradient, pair_gradient, border_gradient = np.split(gradient, self._split_indices)
        unary_step = self._unary_standardization.inverse_correlation @ unary_gradient.reshape(-1, self._label_count)
        pair_step = self._pair_standardization.inverse_correlation @ pair_gradient
        pairwise_step = np.append(pair_step, border_gradient * self._label_count)
        return np.append(unary_step, _PAIR_PRECONDITIONER_SCALE * pairwise_step)

    def evaluate_objective(
        self, tile_sum: ShardedSum, sweep_count: int, parameters: Floats
    ) -> tuple[float, float, Floats]:
        """Return the mean log belief, the total log belief, and the gradient of the mean."""
        sums = tile_sum((self.to_weights(parameters), sweep_count), self._pool)
        log_likelihood, pixel_count, unary_gradient, pair_gradient, border_gradient = sums
        gradients = [
            self._unary_standardization.weight_transform.T @ unary_gradient,
            self._pair_standardization.weight_transform.T @ pair_gradient,
            (border_gradient + border_gradient.T)[self._upper_indices],
        ]
        return log_likelihood / pixel_count, log_likelihood, np.concatenate(gradients, None) / pixel_count


class SymmetricObjective:
    """The mean log belief in the true labels, with weights that all classes share, including those absent from `y`.

    The parameters are one weight for every class's log probability, the standardized pair weights, and one energy for
    all borders. `channel_rows` has the index among the unary features of each class's log probability.
    """

    def __init__(self, tiles: list[TrainingTile], channel_rows: list[int], pool: ThreadPool) -> None:
        self._pair_standardization = FeatureStandardization.from_features([tile.pair_features for tile in tiles], pool)
        self._is_class_channel = np.equal.outer(np.arange(len(tiles[0].region_features)), channel_rows)
        self._is_border = ~np.eye(len(channel_rows), dtype=np.bool_)
        self._pool = pool

    def create_zero_parameters(self) -> Floats:
        """Return a parameter vector of zeros."""
        return np.zeros(len(self._pair_standardization.inverse_correlation) + 2)

    def initialize_pairwise_stage(self, unary_optimum: Floats) -> Floats:
        """Return the optimum of the unary model with its weights shrunk, and with a border energy of 1."""
        return np.append(_UNARY_SHRINKAGE * unary_optimum[:-1], 1.0)

    def build_penalties(self, c2: float) -> Penalties:
        """Return the L2 penalty on all parameters."""
        return Penalties(0, 2 * c2)

    def to_weights(self, parameters: Floats) -> PixelWeights:
        """Convert `parameters` to the weights of the original features."""
        pair_weights = self._pair_standardization.weight_transform @ parameters[1:-1]
        return PixelWeights(parameters[0] * self._is_class_channel, pair_weights, parameters[-1] * self._is_border)

    def apply_preconditioner(self, gradient: Floats) -> Floats:
        """Multiply `gradient` by an approximate inverse Hessian."""
        pair_step = _PAIR_PRECONDITIONER_SCALE * self._pair_standardization.inverse_correlation @ gradient[1:-1]
        return np.concatenate([gradient[0], pair_step, _PAIR_PRECONDITIONER_SCALE * gradient[-1]], None)

    def evaluate_objective(
        self, tile_sum: ShardedSum, sweep_count: int, parameters: Floats
    ) -> tuple[float, float, Floats]:
        """Return the mean log belief, the total log belief, and the gradient of the mean."""
        sums = tile_sum((self.to_weights(parameters), sweep_count), self._pool)
        log_likelihood, pixel_count, unary_gradient, pair_gradient, border_gradient = sums
        gradients = [
            unary_gradient[self._is_class_channel].sum(),
            self._pair_standardization.weight_transform.T @ pair_gradient,
            border_gradient[self._is_border].sum(),
        ]
        return log_likelihood / pixel_count, log_likelihood, np.concatenate(gradients, None) / pixel_count


def _compute_tile_gradients(
    buffer_pool: BufferPool, arguments: tuple[PixelWeights, int], tile: TrainingTile
) -> tuple[Any, ...]:
    """Return a tile's total log belief, its labeled pixel count, and the gradient for each field of the weights."""
    weights, sweep_count = arguments
    pair_energies = pad_rows(weights.border_energies, 0.0)
    label_count, padded_count = pair_energies.shape
    pair_features = tile.pair_features if sweep_count else np.empty((weights.pair.size, 0), np.float32)
    edge_count = pair_features.shape[1]
    node_array_shape = (_STATE_NODE_ARRAY_COUNT + sweep_count, tile.graph.node_order.size, padded_count)
    node_array_size = math.prod(node_array_shape)
    # The small arrays are in the buffer too, since separate ones could share a cache line with another thread's.
    array_sizes = [node_array_size, (label_count + 2) * padded_count, 2 * edge_count]
    with buffer_pool.acquire_buffer(sum(array_sizes)) as buffer:
        node_buffer, label_buffer, edge_buffer = np.split(buffer, [array_sizes[0], array_sizes[0] + array_sizes[1]])
        node_arrays = node_buffer.reshape(node_array_shape)
        score_gradients, belief_gradients, scores, beliefs = node_arrays[:_STATE_NODE_ARRAY_COUNT]
        tapes = node_arrays[_STATE_NODE_ARRAY_COUNT:]
        label_rows = label_buffer.reshape(-1, padded_count)
        edge_weights, edge_gradients = edge_buffer.reshape(2, edge_count)
        state = MeanFieldState(scores, edge_weights, pair_energies, beliefs, label_rows[0])
        weights.fill_state(state, tile.region_features, pair_features)
        run_mean_field(tile.graph, state, sweep_count, tapes)

        gradients = MeanFieldState(score_gradients, edge_gradients, label_rows[2:], belief_gradients, label_rows[1])
        for array in gradients:
            array.fill(0.0)
        log_likelihood = score_beliefs(beliefs, tile.region_indices, tile.labels, tile.pixel_counts, belief_gradients)
        for node_order, start_sweep, stop_sweep in reversed(list(split_sweeps(tile.graph, state, sweep_count))):
            run_backward_sweeps(tile.graph.arcs, state, node_order, start_sweep, stop_sweep, tapes, gradients)
        border_gradient = gradients.pair_energies[:, :label_count].copy()
        unary_gradient = np.empty((len(weights.unary), padded_count))
        pair_gradient = np.empty(weights.pair.size)
        backpropagate_energies(
            state, gradients, LinearTerms(tile.region_features, unary_gradient, pair_features, pair_gradient)
        )
    pixel_count = np.broadcast_to(tile.pixel_counts, tile.labels.shape).sum()
    return log_likelihood, pixel_count, unary_gradient[:, :label_count], pair_gradient, border_gradient


def train_pixel_weights(
    tiles: list[TrainingTile],
    label_count: int,
    sweep_count: int,
    c2: float,
    options: Options,
    pool: ThreadPool,
    channel_rows: list[int] | None = None,
) -> tuple[PixelWeights, FitInfo]:
    """Fit the unary model to a subset of the tiles, then the full model to that subset, and then to all tiles.

    With `channel_rows`, the weights are those of a `SymmetricObjective`.
    """
    objective: PerClassObjective | SymmetricObjective
    if channel_rows is None:
        objective = PerClassObjective(tiles, label_count, pool)
    else:
        objective = SymmetricObjective(tiles, channel_rows, pool)
    warm_up_tiles = _select_warm_up_tiles(tiles, label_count)
    beliefs_per_region = label_count * (sweep_count + 1)
    warm_up_sum = _build_tile_sum(warm_up_tiles, beliefs_per_region, options)
    full_sum = _build_tile_sum(tiles, beliefs_per_region, options)

    def run_stage(initial_parameters: Floats, tile_sum: ShardedSum, stage_sweep_count: int) -> OptimizationRun:
        iterates = maximize_lbfgs(
            partial(objective.evaluate_objective, tile_sum, stage_sweep_count),
            initial_parameters,
            objective.build_penalties(c2),
            objective.apply_preconditioner,
            _LBFGS_HISTORY_SIZE,
        )
        return OptimizationRun(iterates, _CONVERGENCE_WINDOW_ITERATIONS, None, options).run_to_convergence()

    parameters = objective.create_zero_parameters()
    if sweep_count:
        unary_optimum = run_stage(parameters, warm_up_sum, 0).current_iterate.state
        parameters = objective.initialize_pairwise_stage(unary_optimum)
    if _MIN_WARM_UP_REDUCTION * len(warm_up_tiles) < len(tiles):
        parameters = run_stage(parameters, warm_up_sum, sweep_count).current_iterate.state
    del warm_up_sum  # frees its buffers
    final_run = run_stage(parameters, full_sum, sweep_count)
    return objective.to_weights(final_run.current_iterate.state), final_run.build_fit_info("likelihood")


def _build_tile_sum(tiles: list[TrainingTile], beliefs_per_region: int, options: Options) -> ShardedSum:
    """Return the sum of `_compute_tile_gradients` over `tiles`, with an estimate of its cost."""
    operations = _OPERATIONS_PER_BELIEF * beliefs_per_region * sum(tile.graph.node_order.size for tile in tiles)
    return ShardedSum(partial(_compute_tile_gradients, BufferPool()), tiles, operations, options.cluster)


def _select_warm_up_tiles(tiles: list[TrainingTile], label_count: int) -> list[TrainingTile]:
    """Return a random subset of `tiles` that has about `_WARM_UP_REGION_COUNT` regions, and every label."""
    selected_tiles = []
    is_label_covered = np.zeros(label_count, bool)
    region_count = 0
    for index in np.random.default_rng(0).permutation(len(tiles)).tolist():
        tile = tiles[index]
        if region_count < _WARM_UP_REGION_COUNT or not is_label_covered[tile.labels].all():
            selected_tiles.append(tile)
            is_label_covered[tile.labels] = True
            region_count += tile.graph.node_order.size
    return selected_tiles
