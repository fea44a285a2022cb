"""Markov chains over the material amounts in a set of patches, for fixed model parameters."""

from collections.abc import Sequence
from concurrent.futures import CancelledError

import numpy as np

from sepset.runtime.budget import Budget
from sepset.utils.typing import Floats, Indices
from sepset.vision.unmixing.model import MixingModel
from sepset_kernels.vision.unmixing import PixelStatistics, SamplerParameters, UnmixingWorkspace, sweep_patches

_MIN_RELATIVE_RESIDUAL = 1e-11  # of a pixel's squared norm, so that a noiseless pixel has a positive residual
_SIMILAR_MATERIAL_COUNT = 3  # the candidates for a swap
_BIRTH_PROPOSALS_PER_VISIT = 3  # on average, of materials that are absent from the whole patch
_EXTRA_VISITS_PER_PIXEL = 2  # on average, after `prioritize_pixels`
_PROPOSALS_PER_CALL = 2e5  # cancellation is handled between kernel calls
_ANNEALING_STEPS = 5


class NormalizedModel:
    """A model in the kernel's units, in which the longest spectrum has norm 1 and the typical brightness is 1.

    The noise variance within the span of the spectra is `variance_inflation` times the variance orthogonal to it.
    `extra_noise_sd` is the standard deviation of further orthogonal noise, which every pixel is assumed to have.
    """

    def __init__(self, model: MixingModel, variance_inflation: float = 1.0, extra_noise_sd: float = 0.0) -> None:
        self.material_count, band_count = model.spectra.shape
        max_norm = float(np.linalg.norm(model.spectra, axis=1).max())
        self.scale = max_norm * model.brightness
        """The kernel's unit, in the cube's units."""
        self._extra_squared_residual = band_count * (extra_noise_sd / self.scale) ** 2
        self._basis = compute_orthonormal_basis(model.spectra / max_norm)
        self._deflation = variance_inflation**-0.5
        self._spectra = self._deflation * (model.spectra / max_norm) @ self._basis.T
        self._gram = self._spectra @ self._spectra.T
        self._similar_materials = _find_similar_materials(self._gram)
        prior_shape = model.noise_dof / 2
        self.parameters = SamplerParameters(
            rate_alpha=model.rates[0],
            rate_beta=model.rates[1],
            brightness_scale=model.brightness_spread,
            noise_scale=prior_shape * (model.noise / self.scale) ** 2,
            noise_shape=prior_shape + band_count / 2,
            birth_probability=min(_BIRTH_PROPOSALS_PER_VISIT / self.material_count, 1.0),
        )

    def compute_statistics(self, patches: Sequence[Floats]) -> PixelStatistics:
        """Return the sufficient statistics of `patches`, each of which has the shape (pixel_count, band_count)."""
        values = np.concatenate(patches) / self.scale
        coordinates = values @ self._basis.T
        orthogonal_residuals = np.square(values - coordinates @ self._basis).sum(axis=1) + self._extra_squared_residual
        coordinates *= self._deflation
        squared_norms = (orthogonal_residuals + np.square(coordinates).sum(axis=1)) * (1 + _MIN_RELATIVE_RESIDUAL)
        patch_starts = np.cumsum([0, *map(len, patches)])
        projections = coordinates @ self._spectra.T
        return PixelStatistics(self._gram, projections, squared_norms, patch_starts, self._similar_materials)


def compute_orthonormal_basis(spectra: Floats) -> Floats:
    """Return orthonormal rows that span the rows of `spectra`."""
    _, singular_values, right_vectors = np.linalg.svd(spectra, full_matrices=False)
    return np.asarray(right_vectors[singular_values > 1e-12 * singular_values[0]])


def _find_similar_materials(gram: Floats) -> Indices:
    """Return the materials whose spectra are nearest to each one."""
    distances = np.diag(gram) - 2 * gram  # squared distances, up to a constant in each row
    np.fill_diagonal(distances, np.inf)
    return np.argsort(distances, kind="stable")[:, :_SIMILAR_MATERIAL_COUNT].copy()


class PatchChains:
    """One Markov chain for each of `patches`. Every pixel starts as a random pure material."""

    def __init__(
        self, model: NormalizedModel, patches: Sequence[Floats], rng: np.random.Generator, budget: Budget
    ) -> None:
        self._patches = patches
        self._rng = rng
        self._budget = budget
        self.set_model(model)
        pixel_count, material_count = self._statistics.projections.shape
        materials = rng.integers(material_count, size=pixel_count)
        self.amounts = np.zeros((pixel_count, material_count))
        """The abundances times the brightness, where the typical brightness is 1."""
        initial_amounts = np.sqrt(self._statistics.squared_norms / self._statistics.gram[materials, materials])
        self.amounts[np.arange(pixel_count), materials] = initial_amounts
        self._visit_counts = np.ones(pixel_count, np.int64)
        pixel_counts, support = np.zeros((2, material_count), np.int64)
        self._workspace = UnmixingWorkspace(
            pixel_counts=pixel_counts,
            support=support,
            ldl_factor=np.empty((material_count, material_count)),
            coefficients=np.empty(material_count),
            rng_state=np.array([rng.integers(2**63), 0], np.uint64),
        )

    def set_model(self, model: NormalizedModel) -> None:
        """Change the target distribution, and keep the current amounts."""
        self._statistics = model.compute_statistics(self._patches)
        self._parameters = model.parameters

    def anneal_prior(self, sweep_count: int) -> None:
        """Run sweeps while moving toward the prior from a diffuse one, under which the supports change freely."""
        final_parameters = self._parameters
        diffuse_parameters = final_parameters._replace(
            rate_alpha=final_parameters.birth_probability,
            rate_beta=1.0,
            brightness_scale=1.0,
            birth_probability=final_parameters.birth_probability**0.5,
        )
        for values in np.geomspace(diffuse_parameters, final_parameters, _ANNEALING_STEPS, endpoint=False):
            self._parameters = SamplerParameters(*values.tolist())
            self.run_sweeps(sweep_count // _ANNEALING_STEPS)
        self._parameters = final_parameters

    def prioritize_pixels(self, priorities: Floats) -> None:
        """Add extra visits to each sweep, divided among the pixels in proportion to `priorities`."""
        self._visit_counts = 1 + (_EXTRA_VISITS_PER_PIXEL * priorities / priorities.mean()).astype(np.int64)

    def run_sweeps(self, sweep_count: int) -> Floats:
        """Return the amounts after each sweep, with the shape (sweep_count, pixel_count, material_count)."""
        draws = np.empty((sweep_count, *self.amounts.shape))
        sweeps_per_call = max(int(_PROPOSALS_PER_CALL / self._visit_counts.sum() / self.amounts.shape[1]), 1)
        for start in range(0, sweep_count, sweeps_per_call):
            if self._budget.is_expired:
                raise CancelledError
            chunk = draws[start : start + sweeps_per_call]
            gamma_variates = self._rng.standard_gamma(self._parameters.noise_shape, chunk.shape[:2])
            sweep_patches(
                self._statistics,
                self._parameters,
                self._visit_counts,
                gamma_variates,
                self._workspace,
                self.amounts,
                chunk,
            )
        return draws

    def compute_squared_residuals(self) -> Floats:
        """Return each pixel's squared residual, with the component in the span of the spectra deflated."""
        gram, projections, squared_norms, *_ = self._statistics
        return np.asarray(squared_norms + (self.amounts * (self.amounts @ gram - 2 * projections)).sum(axis=1))
