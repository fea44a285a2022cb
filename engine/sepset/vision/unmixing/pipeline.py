"""The stages of one `unmix` call: fit the model on a sample of patches, and then sample every patch under it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sepset.results import Info
from sepset.runtime.budget import Budget
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Floats
from sepset.vision.unmixing.chains import NormalizedModel
from sepset.vision.unmixing.endmember_initialization import find_endmembers
from sepset.vision.unmixing.fitting import (
    EXPECTED_EM_ITERATIONS,
    SWEEPS_PER_EM_ITERATION,
    BlindStochasticEM,
    StochasticEM,
)
from sepset.vision.unmixing.model import MixingModel
from sepset.vision.unmixing.posterior import CHAIN_COUNT, AbundanceSummary, SamplingSettings, sample_posterior
from sepset.vision.unmixing.result import Unmixing
from sepset.vision.unmixing.validation import CubeReader, PatchWindow

SHARD_PIXELS = 64
"""Smaller patches are grouped into tasks of about this size."""
_TRAINING_PIXELS = 4096
_MIN_TRAINING_PATCHES = 8
_FIRST_PASS_SWEEP_RATIO = 16  # of the longest run in the first pass to the shortest


class UnmixingPipeline:
    """The patches of a cube, with the random number generator and the threads that process them."""

    def __init__(
        self,
        cube: CubeReader,
        patch_shape: tuple[int, int],
        settings: SamplingSettings,
        seed: int | None,
        thread_count: int,
    ) -> None:
        self._cube = cube
        self._patch_shape = patch_shape
        self._settings = settings
        self._windows = cube.list_windows(patch_shape)
        self._rng = np.random.default_rng(seed)
        pixel_count = int(cube.has_data.sum())
        training_updates = EXPECTED_EM_ITERATIONS * SWEEPS_PER_EM_ITERATION * min(pixel_count, _TRAINING_PIXELS)
        sampling_updates = CHAIN_COUNT * settings.initial_sweeps * pixel_count
        self._thread_pool = ThreadPool(thread_count, training_updates + sampling_updates)
        self._budget = Budget()
        self.has_em_converged = True
        """Whether the model's parameters stopped drifting."""

    def unmix_cube(self, library: int | Floats | MixingModel) -> Unmixing:
        """Estimate whatever `library` does not specify, and return the posterior of the cube."""
        with self._thread_pool, self._budget:  # the budget closes first, which cancels the chains on other threads
            if isinstance(library, int):
                library = self._estimate_spectra(library)
            model = self._fit_model(library)
            summary = self._sample_cube(NormalizedModel(model))
        has_converged = self.has_em_converged and bool(np.nanmax(summary.stderr) <= self._settings.tolerance)
        return Unmixing(
            abundances=summary.abundances,
            lower=summary.lower_bounds,
            upper=summary.upper_bounds,
            presence=summary.presence,
            brightness=model.brightness * summary.brightness,
            spectra=library.spectra if isinstance(library, MixingModel) else library,
            model=model,
            info=Info("unmix", exact=False, converged=has_converged, stderr=summary.stderr),
        )

    def _estimate_spectra(self, material_count: int) -> Floats:
        """Return the estimated spectra, brightest first, with NaN in the bands without data."""
        endmembers = find_endmembers(self._cube, self._windows, material_count)
        patches = self._select_training_patches(endmembers.patch_indices)
        estimator = BlindStochasticEM(endmembers.spectra, self._patch_shape, patches, self._rng, self._budget)
        self.has_em_converged &= estimator.fit_model(self._thread_pool)
        estimated_spectra = estimator.model.spectra
        spectra = np.full((material_count, self._cube.shape[2]), np.nan)
        spectra[:, self._cube.band_mask] = estimated_spectra[np.argsort(-estimated_spectra.sum(axis=1))]
        return spectra

    def _fit_model(self, library: Floats | MixingModel) -> MixingModel:
        """Return a model over the bands with data. If `library` is already a model, its parameters are used."""
        if isinstance(library, MixingModel):
            return replace(library, spectra=library.spectra[:, self._cube.band_mask], patch=self._patch_shape)
        spectra = library[:, self._cube.band_mask]
        estimator = StochasticEM(spectra, self._patch_shape, self._select_training_patches(), self._rng, self._budget)
        self.has_em_converged &= estimator.fit_model(self._thread_pool)
        return estimator.model

    def _select_training_patches(self, required_indices: Iterable[int] = ()) -> list[Floats]:
        """Return random patches with about `_TRAINING_PIXELS` pixels in total, and those at `required_indices`."""
        order = self._rng.permutation(len(self._windows))
        cumulative_sizes = np.cumsum([self._cube.has_data[self._windows[index]].sum() for index in order])
        patch_count = max(int(np.searchsorted(cumulative_sizes, _TRAINING_PIXELS)) + 1, _MIN_TRAINING_PATCHES)
        patch_indices = sorted({*order[:patch_count], *required_indices})
        return [self._cube.read_patch(self._windows[index]) for index in patch_indices]

    def _sample_cube(self, model: NormalizedModel) -> AbundanceSummary:
        """Sample all shards, and then sample those that have not converged with longer runs.

        The second pass stops at its first failure, so a cube that cannot converge takes little extra time.
        """
        settings = self._settings
        shard_length = max(SHARD_PIXELS // math.prod(self._patch_shape), 1)
        shards = [self._windows[start : start + shard_length] for start in range(0, len(self._windows), shard_length)]
        image_shape = self._cube.shape[:2]
        field_shapes = [(*image_shape, model.material_count)] * 5 + [image_shape]
        summary = AbundanceSummary._make(np.full(shape, np.nan) for shape in field_shapes)

        first_pass_sweeps = min(_FIRST_PASS_SWEEP_RATIO * settings.initial_sweeps, settings.max_sweeps)
        convergence_flags = self._sample_shards(model, shards, settings._replace(max_sweeps=first_pass_sweeps), summary)
        unconverged_shards = [
            shard for shard, has_converged in zip(shards, convergence_flags, strict=True) if not has_converged
        ]
        if first_pass_sweeps < settings.max_sweeps:
            second_pass_settings = settings._replace(initial_sweeps=2 * first_pass_sweeps)
            for has_converged in self._sample_shards(model, unconverged_shards, second_pass_settings, summary):
                if not has_converged:
                    break
        return summary

    def _sample_shards(
        self, model: NormalizedModel, shards: list[list[PatchWindow]], settings: SamplingSettings, out: AbundanceSummary
    ) -> Iterator[bool]:
        """Write the posterior of each shard into `out`, and yield whether it has converged."""

        def sample_shard(task: tuple[list[PatchWindow], int]) -> AbundanceSummary:
            windows, seed = task
            patches = [self._cube.read_patch(window) for window in windows]
            return sample_posterior(model, patches, settings, np.random.default_rng(seed), self._budget)

        tasks = zip(shards, self._rng.integers(2**63, size=len(shards)).tolist(), strict=True)
        for shard, summary in zip(shards, self._thread_pool.map(sample_shard, tasks), strict=True):
            pixel_indices = self._cube.get_pixel_indices(shard)
            for cube_array, shard_array in zip(out, summary, strict=True):
                cube_array[pixel_indices] = shard_array
            self._thread_pool.advance(CHAIN_COUNT * settings.initial_sweeps * len(summary.stderr))
            yield bool(summary.stderr.max() <= settings.tolerance)
