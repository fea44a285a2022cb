"""The color model of each region in `segment`: a Gaussian mixture that is fitted to the region's samples.

The log density of a component is stored as its coefficients on the quadratic terms of a color, so that one matrix
product evaluates all components.
"""

import math

import numpy as np

from sepset.utils.typing import Floats
from sepset.vision.validation import subsample_rows

_MAX_CHANNELS = 8
_MAX_COMPONENTS = 5
_MIN_SAMPLES_PER_COMPONENT = 20
_MAX_SAMPLES = 5000
_OUTLIER_LOG_DENSITY = -7.0  # of a color that no component explains
_BLOCK_PIXELS = 1 << 14  # bounds the memory of the quadratic terms


def reduce_channels(colors: Floats) -> Floats:
    """Return `colors`, or their leading principal components if they have more than `_MAX_CHANNELS` channels."""
    channel_count = colors.shape[-1]
    if channel_count <= _MAX_CHANNELS:
        return colors
    covariance = np.cov(subsample_rows(colors.reshape(-1, channel_count)).T)
    principal_axes = np.linalg.eigh(covariance)[1][:, -_MAX_CHANNELS:]
    return colors @ principal_axes / math.sqrt(channel_count / 3)  # type: ignore[no-any-return]


def compute_color_energies(colors: Floats, region_samples: list[Floats], min_variance: float) -> Floats:
    """Return the negative log density of each color under each region's mixture, with the regions on the last axis.

    `min_variance` is added to the variances of every component.
    """
    color_rows = colors.reshape(-1, colors.shape[-1])
    mixtures = [_fit_mixture(samples, min_variance) for samples in region_samples]
    out = np.empty((len(region_samples), len(color_rows)))
    for start in range(0, len(color_rows), _BLOCK_PIXELS):
        terms = _compute_quadratic_terms(color_rows[start : start + _BLOCK_PIXELS].T)
        for coefficients, energies in zip(mixtures, out, strict=True):
            energies[start : start + _BLOCK_PIXELS] = _compute_mixture_energies(coefficients, terms)
    return out.T.reshape(*colors.shape[:-1], -1)


def _compute_mixture_energies(coefficients: Floats, terms: Floats) -> Floats:
    densities = np.exp(np.maximum(coefficients @ terms, 10 * _OUTLIER_LOG_DENSITY)).sum(axis=0)
    return np.asarray(-np.log(densities + math.exp(_OUTLIER_LOG_DENSITY)))


def _fit_mixture(samples: Floats, min_variance: float) -> Floats:
    """Return the coefficients of a single Gaussian or of a mixture, whichever has the better BIC."""
    samples = subsample_rows(samples, _MAX_SAMPLES)
    terms = _compute_quadratic_terms(samples.T)
    candidates = [_fit_components([samples], min_variance), _fit_components(_split_clusters(samples), min_variance)]
    penalty = math.log(len(samples)) / 2

    def compute_bic(coefficients: Floats) -> float:
        return float(_compute_mixture_energies(coefficients, terms).sum() + penalty * coefficients.size)

    return min(candidates, key=compute_bic)


def _compute_quadratic_terms(channels: Floats) -> Floats:
    """Return all monomials of degree at most 2 in `channels`, which has the shape (channel_count, pixel_count)."""
    homogeneous_channels = np.vstack([channels, np.ones(channels.shape[1])])
    row_indices, column_indices = np.triu_indices(len(homogeneous_channels))
    return homogeneous_channels[row_indices] * homogeneous_channels[column_indices]  # type: ignore[no-any-return]


def _fit_components(clusters: list[Floats], min_variance: float) -> Floats:
    """Return, for each cluster, the coefficients of its weighted Gaussian log density."""
    sample_count = sum(map(len, clusters))
    coefficients = []
    for cluster in clusters:
        mean = cluster.mean(axis=0)
        covariance = _compute_scatter_matrix(cluster) / len(cluster) + min_variance * np.eye(cluster.shape[1])
        centering_matrix = np.column_stack([np.eye(mean.size), -mean])
        quadratic_form = -centering_matrix.T @ np.linalg.solve(covariance, centering_matrix) / 2
        log_normalizer = np.linalg.slogdet(2 * math.pi * covariance)[1] / 2
        quadratic_form[-1, -1] += math.log(len(cluster) / sample_count) - log_normalizer
        upper_triangle = np.triu_indices(len(quadratic_form))
        coefficients.append((2 * quadratic_form - np.diag(quadratic_form.diagonal()))[upper_triangle])
    return np.array(coefficients)


def _split_clusters(samples: Floats) -> list[Floats]:
    """Repeatedly split the cluster of largest scatter across its principal axis (Orchard and Bouman, 1991)."""
    clusters = [samples]
    while len(clusters) < min(_MAX_COMPONENTS, len(samples) / _MIN_SAMPLES_PER_COMPONENT):
        decompositions = [np.linalg.eigh(_compute_scatter_matrix(cluster)) for cluster in clusters]
        split_index = int(np.argmax([eigenvalues[-1] for eigenvalues, _ in decompositions]))
        projections = clusters[split_index] @ decompositions[split_index][1][:, -1]
        if np.ptp(projections) < 1e-9:
            break
        cluster = clusters.pop(split_index)
        threshold = projections.mean()
        clusters += [cluster[projections > threshold], cluster[projections <= threshold]]
    return clusters


def _compute_scatter_matrix(samples: Floats) -> Floats:
    deviations = samples - samples.mean(axis=0)
    return deviations.T @ deviations
