"""Estimation of a `MixingModel` by stochastic EM on a sample of the patches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sepset.runtime.budget import Budget
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Floats
from sepset.vision.unmixing import m_step
from sepset.vision.unmixing.chains import NormalizedModel, PatchChains
from sepset.vision.unmixing.model import MixingModel

EXPECTED_EM_ITERATIONS = 45
"""The typical number of iterations, from which progress is estimated."""
SWEEPS_PER_EM_ITERATION = 2
_ITERATIONS_PER_STAGE = 15
_MAX_STAGES = 60
_ANNEALING_SWEEPS = 10
_SHARD_PIXELS = 512
_LOG_PARAMETER_TOLERANCE = 0.03  # on the change between stages in the log noise and the log brightness
_SPECTRA_TOLERANCE = 0.004  # on their change between stages, as a fraction of their radius
_EXTRA_NOISE_FRACTION = 0.01  # of the radius of the spectra

type StageModels = list[MixingModel]
"""The model after each iteration of a stage."""


class StochasticEM:
    """Estimates all parameters of a model except its spectra, from Markov chains on `patches`."""

    def __init__(
        self,
        spectra: Floats,
        patch_shape: tuple[int, int],
        patches: Sequence[Floats],
        rng: np.random.Generator,
        budget: Budget,
    ) -> None:
        patches_per_shard = max(_SHARD_PIXELS // (patch_shape[0] * patch_shape[1]), 1)
        shards = [patches[start : start + patches_per_shard] for start in range(0, len(patches), patches_per_shard)]
        self._pixels = np.concatenate(patches)
        self._patch_sizes = np.array([len(pixels) for pixels in patches])
        self.model = _build_initial_model(spectra, patch_shape, self._pixels)
        self._normalized_model = NormalizedModel(self.model)
        self._shard_chains = [
            PatchChains(self._normalized_model, shard, shard_rng, budget)
            for shard, shard_rng in zip(shards, rng.spawn(len(shards)), strict=True)
        ]

    def fit_model(self, thread_pool: ThreadPool) -> bool:
        """Run stages of iterations until their mean parameters stop drifting, and return whether they did."""
        list(thread_pool.map(lambda chains: chains.anneal_prior(_ANNEALING_SWEEPS), self._shard_chains))
        previous_stage = self._run_stage(thread_pool)
        for _ in range(_MAX_STAGES):
            current_stage = self._run_stage(thread_pool)
            has_converged = self._has_converged(previous_stage, current_stage)
            if has_converged:
                break
            previous_stage = current_stage
        self.model = self._average_models(current_stage)
        return has_converged

    def _run_stage(self, thread_pool: ThreadPool) -> StageModels:
        models = []
        for _ in range(_ITERATIONS_PER_STAGE):
            list(thread_pool.map(lambda chains: chains.run_sweeps(SWEEPS_PER_EM_ITERATION), self._shard_chains))
            self._run_m_step()
            list(thread_pool.map(lambda chains: chains.set_model(self._normalized_model), self._shard_chains))
            models.append(self.model)
            thread_pool.advance(SWEEPS_PER_EM_ITERATION * len(self._pixels))
        return models

    def _run_m_step(self) -> None:
        self._update_hyperparameters()
        self._normalized_model = NormalizedModel(self.model)

    def _update_hyperparameters(self) -> None:
        """Re-estimate the priors on noise, brightness and inclusion rates from the current amounts."""
        amounts = self._gather_amounts()
        model = self.model
        location, relative_scale = m_step.estimate_brightness_prior(amounts.sum(axis=1), model.brightness_spread)
        noise_shape = self._normalized_model.parameters.noise_shape
        noise_sd, noise_dof = m_step.estimate_noise_prior(self._compute_noise_scales(), noise_shape)
        self.model = replace(
            model,
            noise=noise_sd * self._normalized_model.scale,
            noise_dof=noise_dof,
            rates=m_step.estimate_rate_prior(amounts, self._patch_sizes),
            brightness=location * model.brightness,
            brightness_spread=relative_scale,
        )
        self._rescale_amounts(1 / location)

    def _gather_amounts(self) -> Floats:
        return np.concatenate([chains.amounts for chains in self._shard_chains])

    def _compute_noise_scales(self) -> Floats:
        """Return the scale of the inverse gamma posterior of each pixel's noise variance."""
        squared_residuals = np.concatenate([chains.compute_squared_residuals() for chains in self._shard_chains])
        return self._normalized_model.parameters.noise_scale + squared_residuals / 2

    def _rescale_amounts(self, factors: float | Floats) -> None:
        for chains in self._shard_chains:
            chains.amounts *= factors

    def _average_models(self, models: StageModels) -> MixingModel:
        names = ("noise", "noise_dof", "rates", "brightness", "brightness_spread")
        means: dict[str, Any] = {name: np.mean([getattr(model, name) for model in models], axis=0) for name in names}
        return replace(self.model, **means)

    def _has_converged(self, previous_stage: StageModels, current_stage: StageModels) -> bool:
        """Return whether the noise and the brightness changed by less than the tolerance plus the sampling error."""
        previous_model = self._average_models(previous_stage)
        current_model = self._average_models(current_stage)
        ratios = [current_model.noise / previous_model.noise, current_model.brightness / previous_model.brightness]
        return bool(np.abs(np.log(ratios)).max() < _LOG_PARAMETER_TOLERANCE + len(self._pixels) ** -0.5)


class BlindStochasticEM(StochasticEM):
    """Estimates the spectra too.

    Under white noise, the spectra would drift away from any real material to explain spectral variability. So the
    noise variance within their span is inflated according to the correlation of the residuals. EM makes no progress
    without noise, so a small amount is always added.
    """

    def _run_m_step(self) -> None:
        precisions = 1 / self._compute_noise_scales()
        self._update_hyperparameters()
        factors = m_step.compute_equalizing_factors(self._gather_amounts())
        self._rescale_amounts(factors)
        previous_spectra = self.model.brightness * self.model.spectra / factors[:, None]
        spectra = m_step.estimate_spectra(self._gather_amounts(), self._pixels, precisions, previous_spectra)
        self.model = replace(self.model, spectra=spectra, brightness=1.0)
        variance_inflation = m_step.estimate_variance_inflation(spectra, self._pixels)
        extra_noise_sd = _EXTRA_NOISE_FRACTION * _compute_radius(spectra) / np.sqrt(variance_inflation)
        self._normalized_model = NormalizedModel(self.model, variance_inflation, extra_noise_sd)

    def _average_models(self, models: StageModels) -> MixingModel:
        return replace(super()._average_models(models), spectra=np.mean([model.spectra for model in models], axis=0))

    def _has_converged(self, previous_stage: StageModels, current_stage: StageModels) -> bool:
        """Return whether the spectra moved little, relative to their radius and their fluctuation within a stage."""
        previous_spectra = np.array([model.spectra for model in previous_stage])
        current_spectra = np.array([model.spectra for model in current_stage])
        displacements = np.linalg.norm(current_spectra.mean(axis=0) - previous_spectra.mean(axis=0), axis=1)
        fluctuations = np.linalg.norm(np.diff(current_spectra, 2, axis=0), axis=2).mean(axis=0)
        return bool((displacements <= _SPECTRA_TOLERANCE * _compute_radius(current_spectra[-1]) + fluctuations).all())


def _compute_radius(spectra: Floats) -> float:
    """Return the maximum distance of a spectrum from the mean spectrum."""
    return float(np.linalg.norm(spectra - spectra.mean(axis=0), axis=1).max())


def _build_initial_model(spectra: Floats, patch_shape: tuple[int, int], pixels: Floats) -> MixingModel:
    """Return a model with diffuse priors, on the scale of `pixels`."""
    median_norm = np.median(np.linalg.norm(pixels, axis=1))
    brightness = median_norm / np.median(np.linalg.norm(spectra, axis=1))
    noise = 1e-3 * median_norm / np.sqrt(pixels.shape[1])
    rates = min(2 / len(spectra), 0.5), 0.5  # a few materials in each pixel, for a library of any size
    return MixingModel(
        spectra, noise=noise, noise_dof=1, patch=patch_shape, rates=rates, brightness=brightness, brightness_spread=1
    )
