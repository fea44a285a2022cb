"""Metropolis-within-Gibbs sampling of material amounts. An amount is an abundance times the pixel's brightness.

Given a pixel's noise variance and brightness precision, its k nonzero amounts x, with the sum s, have the density
exp(h·x - x·Hx / 2) (k - 1)! / s^(k - 1). The last factor is the flat Dirichlet prior. Each patch's inclusion rates are
integrated out, which leaves prior odds that depend on the counts in its other pixels.

The support of a pixel is the set of materials with nonzero amounts. In every function, `amounts` has the shape
(pixel_count, material_count), and `rng_state` the shape (2,).
"""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Bits, Floats, Indices, helper, kernel, llvm_inline, numba_inline
from sepset_kernels.random import generate_uniform
from sepset_kernels.vision.laplace_proposal import build_proposal, compute_log_weight, sample_proposal

BRIGHTNESS_DOF = 3
"""The degrees of freedom of the Student's t prior. With 3, the conditional precision is a sum of two exponentials."""
_RELATIVE_RIDGE = 1e-13  # of the precisions, so that collinear spectra can be factorized
_MIN_RELATIVE_CURVATURE = 1e-9  # of the ridge
_SWAP_PROBABILITY = 0.25  # for each material and sweep
_CONJUGATE_SWEEP_PROBABILITY = 0.25  # for each pixel and sweep


class SamplerParameters(NamedTuple):
    """The hyperparameters and the proposal rate, in units in which the typical brightness is 1."""

    rate_alpha: float
    """The first parameter of the beta prior on inclusion rates."""
    rate_beta: float
    """Its second parameter."""
    brightness_scale: float
    noise_scale: float
    """The scale of the inverse gamma prior on a pixel's noise variance."""
    noise_shape: float
    """The shape of that prior, plus half the number of bands."""
    birth_probability: float
    """The probability of proposing a material that no pixel of the patch contains."""


class PixelStatistics(NamedTuple):
    """Sufficient statistics of pixels y for spectra E. The squared residual of amounts x is y·y - 2 x·Ey + x·EE'x."""

    gram: Floats
    """(material_count, material_count): EE'."""
    projections: Floats
    """(pixel_count, material_count): Ey."""
    squared_norms: Floats
    """(pixel_count,): y·y."""
    patch_starts: Indices
    """(patch_count + 1,): the first pixel of each patch, and then the number of pixels."""
    similar_materials: Indices
    """(material_count, neighbor_count): the materials with the nearest spectra."""


class UnmixingWorkspace(NamedTuple):
    """Scratch arrays and the state of the random number generator."""

    pixel_counts: Indices
    """(material_count,): the number of pixels of the current patch that contain each material."""
    support: Indices
    """(material_count,): the support of the current pixel, in its first entries."""
    ldl_factor: Floats
    """(material_count, material_count)."""
    coefficients: Floats
    """(material_count,): regression coefficients, in the order of `support`."""
    rng_state: Bits
    """(2,): a key and a counter."""


class _PixelPrecisions(NamedTuple):
    """The weights in H = noise EE' + brightness and h = noise Ey + brightness."""

    noise: float
    brightness: float
    ridge: float
    """Regularizes only the choice of directions, and does not change the target density."""


class _LineSegment(NamedTuple):
    """The feasible amounts t of one material. The pixel's brightness is `base_brightness + t * brightness_rate`."""

    lower_bound: float
    upper_bound: float
    gradient: float
    """The derivative of the log density at the current t."""
    base_brightness: float
    brightness_rate: float


@kernel
def sweep_patches(
    pixels: PixelStatistics,
    parameters: SamplerParameters,
    visit_counts: Indices,
    gamma_variates: Floats,
    workspace: UnmixingWorkspace,
    amounts: Floats,
    draws: Floats,
) -> None:
    """Run one sweep over every patch for each row of `gamma_variates`.

    visit_counts: (pixel_count,), the consecutive updates of each pixel in a sweep.
    gamma_variates: (sweep_count, pixel_count), drawn with the shape `parameters.noise_shape`.
    amounts: (pixel_count, material_count), updated. draws: (sweep_count, pixel_count, material_count), written.
    """
    sweep_count = gamma_variates.shape[0]
    material_count = amounts.shape[1]
    pixel_counts = workspace.pixel_counts
    for patch in range(pixels.patch_starts.size - 1):
        start = pixels.patch_starts[patch]
        stop = pixels.patch_starts[patch + 1]
        for material in range(material_count):
            pixel_counts[material] = 0
            for pixel in range(start, stop):
                pixel_counts[material] += amounts[pixel, material] > 0
        for sweep in range(sweep_count):
            for material in range(material_count):
                if _draw_uniform(workspace.rng_state) < _SWAP_PROBABILITY:
                    neighbor_index = int(_draw_uniform(workspace.rng_state) * pixels.similar_materials.shape[1])
                    similar_material = pixels.similar_materials[material, neighbor_index]
                    if pixel_counts[material] + pixel_counts[similar_material] > 0:
                        _propose_swap(pixels, parameters, workspace, amounts, start, stop, material, similar_material)
            for pixel in range(start, stop):
                other_pixel_count = stop - start - 1
                visit_count = visit_counts[pixel]
                gamma_variate = gamma_variates[sweep, pixel]
                _update_pixel(
                    pixels, parameters, workspace, amounts, pixel, other_pixel_count, visit_count, gamma_variate
                )
                for material in range(material_count):
                    draws[sweep, pixel, material] = amounts[pixel, material]


@llvm_inline
def _draw_uniform(rng_state: Bits) -> float:
    """Advance the counter in `rng_state`, and return a uniform variate."""
    rng_state[1] += np.uint64(1)
    return generate_uniform(rng_state[0], np.int64(rng_state[1]))  # type: ignore[arg-type]


@llvm_inline
def _draw_acceptance(rng_state: Bits, log_ratio: float) -> bool:
    """Return whether a proposal with this Metropolis-Hastings log ratio is accepted."""
    return log_ratio >= 0 or _draw_uniform(rng_state) < math.exp(log_ratio)


@helper
def _gather_support(
    pixels: PixelStatistics, amounts: Floats, pixel: int, support: Indices
) -> tuple[int, float, float, float]:
    """List a pixel's support, and return its size, the brightness, x·Ey and x·EE'x.

    support: (material_count,), written.
    """
    support_size = 0
    brightness = 0.0
    linear_term = 0.0
    quadratic_term = 0.0
    for material in range(amounts.shape[1]):
        support[support_size] = material
        support_size += amounts[pixel, material] > 0
    for i in range(support_size):
        amount = amounts[pixel, support[i]]
        brightness += amount
        linear_term += amount * pixels.projections[pixel, support[i]]
        for j in range(support_size):
            quadratic_term += amount * pixels.gram[support[i], support[j]] * amounts[pixel, support[j]]
    return support_size, brightness, linear_term, quadratic_term


@numba_inline
def _propose_swap(
    pixels: PixelStatistics,
    parameters: SamplerParameters,
    workspace: UnmixingWorkspace,
    amounts: Floats,
    start: int,
    stop: int,
    material_a: int,
    material_b: int,
) -> None:
    """Propose to exchange the amounts of two materials in the pixels `start:stop`. Writes `amounts`.

    The noise variance is integrated out, and the exchange does not change the prior.
    """
    gram = pixels.gram
    support = workspace.support
    log_ratio = 0.0
    squared_distance = gram[material_a, material_a] - 2 * gram[material_a, material_b] + gram[material_b, material_b]
    for pixel in range(start, stop):
        support_size, _, linear_term, quadratic_term = _gather_support(pixels, amounts, pixel, support)
        step = amounts[pixel, material_b] - amounts[pixel, material_a]
        gradient = pixels.projections[pixel, material_a] - pixels.projections[pixel, material_b]
        for i in range(support_size):
            gradient -= (gram[material_a, support[i]] - gram[material_b, support[i]]) * amounts[pixel, support[i]]
        current_scale = 2 * parameters.noise_scale + pixels.squared_norms[pixel] - 2 * linear_term + quadratic_term
        relative_change = step * (step * squared_distance - 2 * gradient) / current_scale
        log_ratio -= parameters.noise_shape * math.log1p(relative_change)
    if _draw_acceptance(workspace.rng_state, log_ratio):
        pixel_counts = workspace.pixel_counts
        pixel_counts[material_a], pixel_counts[material_b] = pixel_counts[material_b], pixel_counts[material_a]
        for pixel in range(start, stop):
            amount_a = amounts[pixel, material_a]
            amounts[pixel, material_a] = amounts[pixel, material_b]
            amounts[pixel, material_b] = amount_a


@numba_inline
def _update_pixel(
    pixels: PixelStatistics,
    parameters: SamplerParameters,
    workspace: UnmixingWorkspace,
    amounts: Floats,
    pixel: int,
    other_pixel_count: int,
    visit_count: int,
    gamma_variate: float,
) -> None:
    """Draw a pixel's noise precision and brightness precision, and then update its row of `amounts`."""
    rng_state = workspace.rng_state
    support_size, brightness, linear_term, quadratic_term = _gather_support(pixels, amounts, pixel, workspace.support)
    squared_residual = pixels.squared_norms[pixel] - 2 * linear_term + quadratic_term
    noise_precision = gamma_variate / (parameters.noise_scale + squared_residual / 2)
    brightness_precision = -2 * math.log((1 - _draw_uniform(rng_state)) * (1 - _draw_uniform(rng_state)))
    brightness_precision /= BRIGHTNESS_DOF * parameters.brightness_scale**2 + (brightness - 1) ** 2
    ridge = 1 / max(pixels.squared_norms[pixel], 1.0) + _RELATIVE_RIDGE * (noise_precision + brightness_precision)
    precisions = _PixelPrecisions(noise_precision, brightness_precision, ridge)

    # Rescale all amounts by a common factor.
    scale_gradient = noise_precision * linear_term + brightness_precision * brightness
    scale_curvature = noise_precision * quadratic_term + brightness_precision * brightness**2
    proposal = build_proposal(scale_gradient, scale_curvature, 0.0, math.inf)
    scale = sample_proposal(proposal, _draw_uniform(rng_state))
    if scale > 0 and _draw_acceptance(
        rng_state, compute_log_weight(proposal, scale) - compute_log_weight(proposal, 1.0)
    ):
        for i in range(support_size):
            amounts[pixel, workspace.support[i]] *= scale

    # Steps along conjugate directions are independent, however similar the spectra are.
    if _draw_uniform(rng_state) < _CONJUGATE_SWEEP_PROBABILITY:
        for i in range(support_size):
            curvature = _regress_spectrum(pixels.gram, precisions, workspace, i, i)
            _step_along_line(pixels, precisions, workspace, amounts, pixel, i, support_size - 1, curvature, math.inf)
    for _ in range(visit_count):
        _resample_support(pixels, parameters, precisions, workspace, amounts, pixel, other_pixel_count)


@helper
def _resample_support(
    pixels: PixelStatistics,
    parameters: SamplerParameters,
    precisions: _PixelPrecisions,
    workspace: UnmixingWorkspace,
    amounts: Floats,
    pixel: int,
    other_pixel_count: int,
) -> None:
    """Propose to add, remove or change each material while the others compensate. Writes `amounts`.

    `other_pixel_count` is the number of other pixels in the patch.
    """
    support = workspace.support
    pixel_counts = workspace.pixel_counts
    support_size = _gather_support(pixels, amounts, pixel, support)[0]
    factored_count = support_size * 0  # with a literal, `_regress_spectrum` would be compiled twice
    for material in range(amounts.shape[1]):
        was_present = amounts[pixel, material] > 0
        if support_size == was_present or (
            pixel_counts[material] == 0 and _draw_uniform(workspace.rng_state) >= parameters.birth_probability
        ):
            continue
        if was_present:
            index = 0
            support_size -= 1
            while support[index] != material:
                index += 1
            support[index] = support[support_size]
            factored_count = min(factored_count, index)
        support[support_size] = material
        present_count = pixel_counts[material] - was_present
        odds = (present_count + parameters.rate_alpha) / (other_pixel_count - present_count + parameters.rate_beta)
        if present_count == 0:  # correct for proposing the material less often when it is absent
            odds /= parameters.birth_probability
        curvature = _regress_spectrum(pixels.gram, precisions, workspace, factored_count, support_size)
        _step_along_line(pixels, precisions, workspace, amounts, pixel, support_size, support_size, curvature, odds)
        is_present = amounts[pixel, material] > 0
        pixel_counts[material] = present_count + is_present
        support_size = support_size + is_present
        factored_count = support_size


@helper
def _regress_spectrum(
    gram: Floats, precisions: _PixelPrecisions, workspace: UnmixingWorkspace, factored_count: int, index: int
) -> float:
    """Regress the spectrum of `support[index]` on those before it, and return the residual curvature.

    It extends H + ridge = L D L', of which `factored_count` rows are already computed. Writes
    `workspace.coefficients`, and `workspace.ldl_factor`, which holds L with 1 / D on its diagonal.
    gram: (material_count, material_count).
    """
    support = workspace.support
    factor = workspace.ldl_factor
    coefficients = workspace.coefficients
    pivot = 0.0
    for row in range(factored_count, index + 1):
        pivot = precisions.noise * gram[support[row], support[row]] + precisions.brightness + precisions.ridge
        for column in range(row):
            entry = precisions.noise * gram[support[row], support[column]] + precisions.brightness
            for k in range(column):
                entry -= coefficients[k] * factor[column, k]
            coefficients[column] = entry
            factor[row, column] = entry * factor[column, column]
            pivot -= entry * factor[row, column]
        factor[row, row] = 1 / pivot
    coefficients[index] = -1.0
    squared_norm = 1.0
    for row in range(index - 1, -1, -1):
        coefficient = factor[index, row]
        for k in range(row + 1, index):
            coefficient -= factor[k, row] * coefficients[k]
        coefficients[row] = coefficient
        squared_norm = squared_norm + coefficient * coefficient
    return max(pivot - precisions.ridge * squared_norm, _MIN_RELATIVE_CURVATURE * precisions.ridge)


@numba_inline
def _compute_line_segment(
    pixels: PixelStatistics,
    precisions: _PixelPrecisions,
    workspace: UnmixingWorkspace,
    amounts: Floats,
    pixel: int,
    index: int,
    last_index: int,
) -> _LineSegment:
    """Return the segment on which `support[index]` has the amount t, and each earlier one loses t * its coefficient."""
    support = workspace.support
    coefficients = workspace.coefficients
    current_amount = amounts[pixel, support[index]]
    lower_bound = 0.0
    upper_bound = math.inf
    gradient = 0.0
    brightness = 0.0
    brightness_rate = 0.0
    for i in range(index + 1):
        partial_derivative = pixels.projections[pixel, support[i]]
        for j in range(last_index + 1):
            partial_derivative -= pixels.gram[support[i], support[j]] * amounts[pixel, support[j]]
        gradient = gradient - partial_derivative * coefficients[i]
        brightness_rate = brightness_rate - coefficients[i]
    for i in range(last_index + 1):
        brightness += amounts[pixel, support[i]]
    for i in range(index):
        base_amount = amounts[pixel, support[i]] + current_amount * coefficients[i]
        if coefficients[i] > 0:
            upper_bound = min(upper_bound, base_amount / coefficients[i])
        elif base_amount <= 0:
            lower_bound = max(lower_bound, base_amount / coefficients[i])
    gradient = precisions.noise * gradient + precisions.brightness * brightness_rate * (1 - brightness)
    base_brightness = brightness - current_amount * brightness_rate
    return _LineSegment(lower_bound, upper_bound, gradient, base_brightness, brightness_rate)


@helper
def _step_along_line(
    pixels: PixelStatistics,
    precisions: _PixelPrecisions,
    workspace: UnmixingWorkspace,
    amounts: Floats,
    pixel: int,
    index: int,
    last_index: int,
    curvature: float,
    odds: float,
) -> None:
    """Take a Metropolis-Hastings step in the amount t of `support[index]`. Writes `amounts`.

    The proposal mixes a truncated Laplace distribution and a point mass at t = 0, in proportion to their masses.
    `last_index` is the size of the support minus 1, and `odds` is the prior odds that the material is present.
    """
    support = workspace.support
    coefficients = workspace.coefficients
    rng_state = workspace.rng_state
    current_amount = amounts[pixel, support[index]]
    lower_bound, upper_bound, gradient, base_brightness, brightness_rate = _compute_line_segment(
        pixels, precisions, workspace, amounts, pixel, index, last_index
    )
    gradient += curvature * current_amount
    proposal = build_proposal(gradient, curvature, lower_bound, upper_bound)
    mode_brightness = base_brightness + proposal.mode * brightness_rate
    is_removal = False
    if lower_bound == 0 and odds < math.inf:
        prior_ratio = odds * last_index * (base_brightness / mode_brightness) ** (last_index - 1) / mode_brightness
        relative_mass = prior_ratio * (proposal.left_area + proposal.right_area) / proposal.rate
        mode_log_density = proposal.mode * (gradient - curvature * proposal.mode / 2)
        is_removal = _draw_uniform(rng_state) * (1 + relative_mass * math.exp(mode_log_density)) < 1
    if is_removal and current_amount == 0:
        return
    t = 0.0 if is_removal else sample_proposal(proposal, _draw_uniform(rng_state))
    proposed_log_weight = 0.0 if is_removal else compute_log_weight(proposal, t)
    current_log_weight = compute_log_weight(proposal, current_amount) if current_amount > 0 else 0.0
    log_weight_ratio = proposed_log_weight - current_log_weight
    current_brightness = base_brightness + current_amount * brightness_rate if current_amount > 0 else mode_brightness
    proposed_brightness = mode_brightness if is_removal else base_brightness + t * brightness_rate
    brightness_ratio = current_brightness / proposed_brightness
    is_accepted = (is_removal or t > 0) and (
        _draw_uniform(rng_state) < math.exp(log_weight_ratio) * brightness_ratio**last_index
    )
    for i in range(index):  # the coefficients are overwritten by the proposed amounts
        coefficients[i] = amounts[pixel, support[i]] + (current_amount - t) * coefficients[i]
        is_accepted &= coefficients[i] > 0  # rounding can move an amount across its bound
    if is_accepted:
        amounts[pixel, support[index]] = t
        for i in range(index):
            amounts[pixel, support[i]] = coefficients[i]
