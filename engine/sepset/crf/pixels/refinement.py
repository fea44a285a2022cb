"""Refinement of another classifier's probabilities, in which channel k holds the probability of class k.

Per-class weights would override that classifier wherever a class differs from training in frequency or appearance.
A symmetric refiner has none, so it learns only the weight of the probabilities and the strength of the smoothing.
"""

import warnings
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from sepset.crf.pixels.training import TrainingTile
from sepset.errors import TooCostly
from sepset.utils.names import format_values
from sepset.utils.typing import Floats, Indices
from sepset.vision.label_maps import MAX_LABEL_COUNT

_CHANNEL_FEATURE_FORMAT = "log probability {}"  # as the feature `Probabilities` names it
_RARE_FRACTION = 0.1  # of the mean pixel count of a class
_MAX_RARE_PIXELS = 1000  # a class with more pixels is never rare
_MIN_AGREEMENT_NATS = 1e-6  # exceeds rounding errors


class SymmetricRefiner(NamedTuple):
    """The training problem with a class for each channel."""

    classes: Any
    tiles: list[TrainingTile]
    channel_rows: list[int]
    """The index among the unary features of each class's log probability."""


def plan_symmetric_refiner(
    labels: Any, tiles: list[TrainingTile], feature_names: list[str], has_default_features: bool
) -> SymmetricRefiner | None:
    """Return the problem of a symmetric refiner, or None if each of the `labels` should have separate weights."""
    channel_rows = _find_channel_rows(feature_names)
    channel_count = len(channel_rows)
    if channel_count < labels.size:
        return None
    pixel_counts, scores = _score_channels(tiles, channel_rows, labels.size)
    if channel_count == labels.size:
        has_rare_class = pixel_counts.min() < min(_RARE_FRACTION * pixel_counts.mean(), _MAX_RARE_PIXELS)
        _, best_channels = linear_sum_assignment(scores, maximize=True)
        is_identity = np.array_equal(best_channels, np.arange(channel_count))
        is_in_order = is_identity and scores.trace() > _MIN_AGREEMENT_NATS
        if is_in_order and (has_default_features or has_rare_class):
            return SymmetricRefiner(labels, tiles, channel_rows)
        return None
    channels = _as_channel_indices(labels, channel_count)
    if channels is None or scores[:, channels].trace() <= _MIN_AGREEMENT_NATS:
        warnings.warn(
            f"The probabilities have {channel_count} channels, but the labels {format_values(labels.tolist())} of y "
            "are not the indices of channels that predict them, so only those labels can be predicted. To keep every "
            "class, label each pixel with the index of its channel.",
            stacklevel=3,
        )
        return None
    if channel_count > MAX_LABEL_COUNT:
        raise TooCostly(
            f"The probabilities have {channel_count:,} channels, and the limit is {MAX_LABEL_COUNT} classes."
        )
    classes = np.arange(channel_count)
    if np.array_equal(classes.astype(labels.dtype), classes):
        classes = classes.astype(labels.dtype)
    relabeled_tiles = [tile._replace(labels=channels[tile.labels].astype(np.int32)) for tile in tiles]
    return SymmetricRefiner(classes, relabeled_tiles, channel_rows)


def _find_channel_rows(feature_names: list[str]) -> list[int]:
    """Return the index in `feature_names` of each channel's log probability."""
    indices = {name: index for index, name in enumerate(feature_names)}
    channel_rows: list[int] = []
    while _CHANNEL_FEATURE_FORMAT.format(len(channel_rows)) in indices:
        channel_rows.append(indices[_CHANNEL_FEATURE_FORMAT.format(len(channel_rows))])
    return channel_rows


def _score_channels(tiles: list[TrainingTile], channel_rows: list[int], label_count: int) -> tuple[Floats, Floats]:
    """Return each label's pixel count, and its mean log probabilities minus their mean over the labels."""
    pixel_counts = np.zeros(label_count)
    sums = np.zeros((label_count, len(channel_rows)))
    for tile in tiles:
        counts = np.broadcast_to(tile.pixel_counts, tile.labels.shape)
        pixel_counts += np.bincount(tile.labels, counts, label_count)
        for channel, row in enumerate(channel_rows):
            log_probabilities = tile.region_features[row, tile.region_indices]
            sums[:, channel] += np.bincount(tile.labels, counts * log_probabilities, label_count)
    means = sums / pixel_counts[:, None]
    return pixel_counts, means - means.mean(axis=0)


def _as_channel_indices(labels: Any, channel_count: int) -> Indices | None:
    """Return `labels` as integers if all are valid channel indices, and otherwise None."""
    has_only_indices = all(isinstance(label, Real) and label in range(channel_count) for label in labels.tolist())
    return labels.astype(np.int64) if has_only_indices and labels.dtype.kind != "b" else None
