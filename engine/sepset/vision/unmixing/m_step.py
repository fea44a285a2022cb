"""The M-step of stochastic EM: estimates of a model's parameters from one draw of the amounts.

Each estimate includes a small pseudo-count, so that a cube of a few pixels gives no extreme value.
"""

import numpy as np

from sepset.utils.typing import Floats, Indices
from sepset.vision.unmixing.chains import compute_orthonormal_basis
from sepset_kernels.vision.unmixing import BRIGHTNESS_DOF

_PRIOR_BRIGHTNESS_SCALE = 0.1  # with the weight of one pixel
_MIN_BETA_PARAMETER = 0.005
_MAX_DISAGREEMENT_RATIO = 0.9  # keeps the concentration finite
_MIN_RELATIVE_NOISE = 1e-7  # of the norm of the longest spectrum
_PREVIOUS_SPECTRA_WEIGHT = 1e-3  # in pixels


def estimate_brightness_prior(brightness: Floats, relative_scale: float) -> tuple[float, float]:
    """Return the location and the relative scale of Student's t, after one EM step from 1 and `relative_scale`."""
    weights = (BRIGHTNESS_DOF + 1) / (BRIGHTNESS_DOF + ((brightness - 1) / relative_scale) ** 2)
    location = float(np.average(brightness, weights=weights))
    square_sum = weights @ (brightness / location - 1) ** 2 + _PRIOR_BRIGHTNESS_SCALE**2
    return location, float(np.sqrt(square_sum / (weights.sum() + 1)))


def estimate_noise_prior(scales: Floats, shape: float) -> tuple[float, float]:
    """Return the typical noise sd and the degrees of freedom, from each pixel's inverse gamma posterior."""
    from scipy.special import digamma

    # Exclude low outliers: a pixel from which a spectrum was copied has almost no residual.
    lower_quartile, upper_quartile = np.quantile(np.log(scales), [0.25, 0.75])
    scales = scales[np.log(scales) >= lower_quartile - 4 * (upper_quartile - lower_quartile)]
    mean_precision = shape * np.mean(1 / scales)
    # The gamma shape a solves log(a) - digamma(a) = s. The closed form for dof = 2 a is accurate to 1.5%.
    s = np.log(mean_precision) - digamma(shape) + np.log(scales).mean()
    dof = (3 - s + np.sqrt((s - 3) ** 2 + 24 * s)) / (6 * s)
    return max(float(mean_precision**-0.5), _MIN_RELATIVE_NOISE), max(float(dof), 1.0)


def estimate_rate_prior(amounts: Floats, patch_sizes: Indices) -> tuple[float, float]:
    """Return the parameters of the beta prior on inclusion rates, by the method of moments.

    They match how often a material is present, and how often two pixels of a patch disagree on it. Neither exceeds 1,
    which keeps the prior sparse.
    """
    present_counts = np.add.reduceat(amounts > 0, patch_sizes.cumsum() - patch_sizes, dtype=np.float64)
    mean_rate = (present_counts.sum() + 0.5) / (amounts.size + 1)
    bernoulli_variance = mean_rate * (1 - mean_rate)
    disagreement_sum = (present_counts * (patch_sizes[:, None] - present_counts)).sum() / bernoulli_variance + 0.5
    pair_count = patch_sizes @ (patch_sizes - 1) * present_counts.shape[1] + 1
    disagreement_ratio = min(disagreement_sum / pair_count, _MAX_DISAGREEMENT_RATIO)
    proportions = np.array([mean_rate, 1 - mean_rate])
    concentration = max(disagreement_ratio / (1 - disagreement_ratio), _MIN_BETA_PARAMETER / proportions.min())
    alpha, beta = proportions * min(concentration, 1 / proportions.max())
    return float(alpha), float(beta)


def compute_equalizing_factors(amounts: Floats) -> Floats:
    """Return a factor on each material's amounts that makes the brightness more uniform.

    Nothing else identifies the scale of a spectrum.
    """
    brightness = amounts.sum(axis=1, keepdims=True)
    abundances = amounts / brightness
    gram = abundances.T @ abundances + np.eye(amounts.shape[1])
    log_factors = np.linalg.solve(gram, abundances.T @ -np.log(brightness))
    return np.asarray(np.exp(log_factors[:, 0] / 2))


def estimate_spectra(amounts: Floats, pixels: Floats, precisions: Floats, previous_spectra: Floats) -> Floats:
    """Return the spectra by weighted least squares, clipped below at 0 or at the minimum of `pixels` if lower."""
    weighted_amounts = amounts.T * (precisions / precisions.mean())
    gram = weighted_amounts @ amounts + _PREVIOUS_SPECTRA_WEIGHT * np.eye(len(previous_spectra))
    spectra = np.linalg.solve(gram, weighted_amounts @ pixels + _PREVIOUS_SPECTRA_WEIGHT * previous_spectra)
    return np.asarray(spectra.clip(min(pixels.min(), 0)))


def estimate_variance_inflation(spectra: Floats, pixels: Floats) -> float:
    """Return the number of residual bands per effectively independent band, which is 1 for white noise.

    Real materials vary between pixels in a few smooth modes. The variation within the span of the spectra leaves no
    residual, so it is assumed to be as strong as that in a typical direction of the residuals.
    """
    basis = compute_orthonormal_basis(spectra)
    residuals = pixels - pixels @ basis.T @ basis
    norms = np.linalg.norm(residuals, axis=1)
    is_noisy = norms > _MIN_RELATIVE_NOISE * np.linalg.norm(pixels, axis=1)
    directions = residuals[is_noisy] / norms[is_noisy, None]
    pixel_count = len(directions)
    pair_count = max(pixel_count * (pixel_count - 1), 1)
    mean_squared_cosine = (np.square(directions.T @ directions).sum() - pixel_count) / pair_count
    residual_dimension = pixels.shape[1] - len(basis)
    return max(float(residual_dimension * mean_squared_cosine), 1.0)
