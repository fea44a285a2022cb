"""The entry point of spectral unmixing: argument validation, memory limits and convergence reports."""

import dataclasses
import math
import warnings
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import InvalidArgument, NotConverged, TooCostly
from sepset.runtime.options import Options, validate_integer
from sepset.utils.formatting import format_byte_size
from sepset.utils.typing import Floats
from sepset.vision.unmixing.model import MixingModel
from sepset.vision.unmixing.pipeline import SHARD_PIXELS, UnmixingPipeline
from sepset.vision.unmixing.posterior import CHAIN_COUNT, SamplingSettings, compute_min_sweeps
from sepset.vision.unmixing.result import Unmixing
from sepset.vision.unmixing.validation import CubeReader, validate_library_for_cube, validate_patch

_DEFAULT_PATCH_SIDE = 8
_MAX_SWEEP_RATIO = 512  # of the longest run to the shortest


def unmix(
    cube: ArrayLike,
    library: ArrayLike | int | MixingModel,
    *,
    patch: int | tuple[int, int] | None = None,
    level: float = 0.9,
    tolerance: float = 0.02,
    samples: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    memory_limit: float | None = None,
) -> Unmixing:
    """Estimate the abundance of each material in each pixel of a hyperspectral cube, with credible intervals.

    The parameters of a `MixingModel` are estimated by stochastic EM, and each patch is then sampled by four Markov
    chains.

    Parameters
    ----------
    cube : array-like of shape (rows, columns, bands)
        The measurements. NaN and masked entries are missing values.
    library : array-like of shape (materials, bands), int or MixingModel
        The spectra of the materials; or the number of materials, whose spectra are then estimated; or a model, whose
        parameters are then not estimated.
    patch : int or (int, int), optional
        The side, or the rows and columns, of the patches whose pixels tend to contain the same few materials. A patch
        has at most 1,024 pixels. The default is 8, or that of `library` if it is a model.
    level : float, default 0.9
        The probability of each credible interval.
    tolerance : float, default 0.02
        Each patch is sampled until no abundance has a larger Monte Carlo standard error.
    samples : int, optional
        A fixed number of draws. A result that has not converged then gives a warning instead of an error.
    seed : int, optional
        The random seed. With a seed, the result does not depend on `threads`.
    threads : int, optional
        The maximum number of threads. The default is the number of cores.
    memory_limit : float, optional
        The limit in bytes on the result and the draws, with the same default as in `infer`.

    Returns
    -------
    Unmixing
        The posterior means, intervals and presence probabilities, and the fitted model.

    Raises
    ------
    EvidenceError
        If `cube` is invalid, or its bands do not match `library`.
    ModelError
        If a spectrum is not finite, is zero, or is a multiple of another.
    Unsupported
        If an option is invalid.
    TooCostly
        If the computation exceeds `memory_limit`.
    NotConverged
        If `samples` is omitted and the sampler or EM has not converged. Its `partial` attribute holds the result.

    Examples
    --------
    >>> import numpy as np
    >>> from sepset.vision import MixingModel, unmix
    >>> library = np.random.default_rng(0).random((3, 20))
    >>> scene = MixingModel(library, noise=0.01).sample(8, seed=0)
    >>> result = unmix(scene.cube, library, seed=0)
    >>> print(np.abs(result.abundances - scene.abundances).mean() < 0.02)
    True
    """
    options = Options(
        {"samples": samples, "seed": seed, "threads": threads, "memory_limit": memory_limit, "tolerance": tolerance}
    )
    settings = _build_settings(level, options)
    reader = CubeReader(cube)
    if patch is None:
        patch = library.patch if isinstance(library, MixingModel) else _DEFAULT_PATCH_SIDE
    patch_shape = validate_patch(patch)
    validated_library, material_count = _resolve_library(library, reader)
    thread_count = _choose_thread_count(reader, patch_shape, material_count, settings, options)
    pipeline = UnmixingPipeline(reader, patch_shape, settings, options.get("seed"), thread_count)
    result = pipeline.unmix_cube(validated_library)
    if not result.info.converged:
        if pipeline.has_em_converged:
            reason = _describe_standard_errors(result, settings.tolerance)
        else:
            reason = "the model's parameters still drift"
        if not options.has_budget:
            raise NotConverged(
                f"Unmixing has not converged: {reason}. The result is in this error's .partial. Remove similar "
                "spectra, or set samples to draw more or to accept the result.",
                result,
            )
        warnings.warn(f"Unmixing has not converged within the budget: {reason}.", stacklevel=2)
    return result


def _build_settings(level: float, options: Options) -> SamplingSettings:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InvalidArgument(f"level must be a number between 0 and 1, such as 0.9, but got {level!r}.")
    if options.has_budget:
        initial_sweeps = math.ceil(options.get("samples") / CHAIN_COUNT)
        max_sweeps = initial_sweeps
    else:
        initial_sweeps = compute_min_sweeps(level)
        max_sweeps = _MAX_SWEEP_RATIO * initial_sweeps
    return SamplingSettings(float(level), options.tolerance, initial_sweeps, max_sweeps)


def _resolve_library(
    library: ArrayLike | int | MixingModel, cube: CubeReader
) -> tuple[Floats | int | MixingModel, int]:
    """Return the validated library and its number of materials."""
    if isinstance(library, MixingModel):
        if library.spectra.shape[1] == cube.band_mask.sum():  # a fitted model has only the bands with data
            spectra = np.zeros((len(library.spectra), cube.band_mask.size))
            spectra[:, cube.band_mask] = library.spectra
            library = dataclasses.replace(library, spectra=spectra)
        return library, len(validate_library_for_cube(library.spectra, cube))
    if isinstance(library, Real):
        material_count = validate_integer("The number of materials", library, 1)
        return material_count, material_count
    spectra = validate_library_for_cube(library, cube)
    return spectra, len(spectra)


def _choose_thread_count(
    cube: CubeReader, patch_shape: tuple[int, int], material_count: int, settings: SamplingSettings, options: Options
) -> int:
    """Return the number of threads that fit `memory_limit`, or raise `TooCostly` if not even one does.

    The result has five values for each pixel and material, and each thread holds a few copies of one shard's draws.
    """
    pixel_count = math.prod(cube.shape[:2])
    result_bytes = 8 * material_count * (5 * pixel_count + 4 * material_count)
    draw_count = CHAIN_COUNT * min(settings.max_sweeps, 2 * compute_min_sweeps(settings.level))
    shard_size = min(max(math.prod(patch_shape), SHARD_PIXELS), pixel_count)
    thread_bytes = 8 * material_count * (4 * draw_count * shard_size + material_count)
    if result_bytes + thread_bytes > options.memory_limit:
        raise TooCostly(
            f"Unmixing {pixel_count:,} pixels into {material_count:,} materials needs about "
            f"{format_byte_size(result_bytes + thread_bytes)}, but memory_limit is "
            f"{format_byte_size(options.memory_limit)}. Unmix a part of the cube at a time, or use fewer materials, "
            "smaller patches or a lower level."
        )
    return min(options.threads, int((options.memory_limit - result_bytes) // thread_bytes))


def _describe_standard_errors(result: Unmixing, tolerance: float) -> str:
    """Describe how many pixels exceed `tolerance`, and where the standard error is largest."""
    stderr = result.info.stderr
    row, column, material = np.unravel_index(np.nanargmax(stderr), stderr.shape)
    pixel_count = (stderr > tolerance).any(axis=2).sum()
    return (
        f"the standard error exceeds {tolerance:g} in {pixel_count:,} of the pixels, and is {np.nanmax(stderr):.2g} "
        f"for material {material} in row {row}, column {column}"
    )
