"""The generative model of a hyperspectral scene: a linear mixing model with a sparse prior on each patch."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from sepset.errors import ModelError
from sepset.io.pickling import Reduction, reduce_dataclass
from sepset.runtime.options import validate_integer, validate_option
from sepset.utils.typing import Floats
from sepset.vision.unmixing.validation import as_pair, iterate_windows, validate_library, validate_patch
from sepset_kernels.vision.unmixing import BRIGHTNESS_DOF

_REJECTION_BATCH_SIZE = 256
_MAX_REJECTION_BATCHES = 400


class Scene(NamedTuple):
    """A synthetic cube with its ground truth, as returned by `MixingModel.sample`.

    Attributes
    ----------
    cube : ndarray of shape (rows, columns, bands)
        The noisy measurements.
    abundances : ndarray of shape (rows, columns, materials)
        The fraction of each material. They sum to 1 in each pixel.
    brightness : ndarray of shape (rows, columns)
        The factor on each pixel's mixture of spectra.
    """

    cube: Floats
    abundances: Floats
    brightness: Floats


@dataclass(frozen=True, eq=False, repr=False)
class MixingModel:
    """A linear mixing model in which each pixel is `brightness * abundances @ spectra` plus Gaussian noise.

    Each patch draws an inclusion rate for each material. Each of its pixels contains the material with that
    probability, conditional on no pixel being empty. A pixel's abundances are uniform over the mixtures of its
    materials. The parameters are available as read-only attributes of the same names.

    Parameters
    ----------
    spectra : array-like of shape (materials, bands)
        The spectrum of each material.
    noise : float
        The typical standard deviation in one band, in the cube's units.
    patch : int or (int, int), default 8
        The side of a patch, or its rows and columns.
    rates : (float, float), default (0.1, 0.2)
        The parameters of the beta prior on inclusion rates. Small values put a material in all pixels of a patch or
        in none.
    brightness : float, default 1.0
        The location of the brightness prior, a Student's t distribution with 3 degrees of freedom that is truncated
        to positive values.
    brightness_spread : float, default 0.1
        The scale of the brightness prior, as a fraction of its location.
    noise_dof : float, default 100.0
        The degrees of freedom of the scaled inverse chi-squared prior on each pixel's noise variance. Smaller values
        let the variance differ more between pixels.

    Raises
    ------
    ModelError
        If a numeric parameter is not positive, or a spectrum is not finite, is zero, or is a multiple of another.
    Unsupported
        If `patch` is invalid, or `rates` is neither a number nor a pair.

    Examples
    --------
    >>> from sepset.vision import MixingModel
    >>> model = MixingModel([[1.0, 0.2, 0.1], [0.1, 0.3, 0.9]], noise=0.01)
    >>> model.sample((4, 6), seed=0).cube.shape
    (4, 6, 3)
    """

    spectra: Floats
    _: KW_ONLY
    noise: float
    patch: Any = 8
    rates: tuple[float, float] = (0.1, 0.2)
    brightness: float = 1.0
    brightness_spread: float = 0.1
    noise_dof: float = 100.0

    def __post_init__(self) -> None:
        scalar_names = ("noise", "brightness", "brightness_spread", "noise_dof")
        fields: dict[str, Any] = {name: _validate_positive(name, getattr(self, name)) for name in scalar_names}
        fields["rates"] = tuple(_validate_positive("rates", value) for value in as_pair("rates", self.rates))
        fields["spectra"] = validate_library(self.spectra)
        fields["patch"] = validate_patch(self.patch)
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def sample(self, shape: int | tuple[int, int], seed: int | None = None) -> Scene:
        """Draw a scene from the model.

        Parameters
        ----------
        shape : int or (int, int)
            The side of the scene, or its rows and columns.
        seed : int, optional
            The random seed.

        Returns
        -------
        Scene
            The cube, with the abundances and the brightness that generated it.

        Raises
        ------
        ModelError
            If under `rates` nearly every patch would have a pixel without any material.
        Unsupported
            If `shape` or `seed` is invalid.
        """
        row_count, column_count = (validate_integer("shape", side, 1) for side in as_pair("shape", shape))
        scene_shape = (row_count, column_count)
        rng = np.random.default_rng(None if seed is None else validate_option("seed", seed))
        abundances = rng.standard_exponential((*scene_shape, len(self.spectra)))
        for window in iterate_windows(scene_shape, self.patch):
            patch_abundances = abundances[window]
            pixel_count = patch_abundances.shape[0] * patch_abundances.shape[1]
            patch_abundances *= self._draw_supports(pixel_count, rng).reshape(patch_abundances.shape)
        abundances /= abundances.sum(axis=2, keepdims=True)
        brightness = self._draw_brightness(scene_shape, rng)
        cube = self._draw_noise(scene_shape, rng)
        cube += (brightness[..., None] * abundances) @ self.spectra
        return Scene(cube, abundances, brightness)

    def _draw_supports(self, pixel_count: int, rng: np.random.Generator) -> Floats:
        """Draw which materials each pixel of one patch contains. Drawing the first one directly excludes empty sets."""
        rates = self._draw_rates(pixel_count, rng)
        first_weights = rates * np.cumprod(np.append(1, 1 - rates[:-1]))
        first_materials = rng.choice(rates.size, (pixel_count, 1), p=first_weights / first_weights.sum())
        materials = np.arange(rates.size)
        is_included = rng.random((pixel_count, rates.size)) < rates
        return np.where(materials > first_materials, is_included, materials == first_materials)

    def _draw_rates(self, pixel_count: int, rng: np.random.Generator) -> Floats:
        """Draw the inclusion rates of one patch, conditional on no pixel being empty, by rejection sampling."""
        for _ in range(_MAX_REJECTION_BATCHES):
            rates = rng.beta(*self.rates, (_REJECTION_BATCH_SIZE, len(self.spectra)))
            acceptance_probabilities = (1 - np.prod(1 - rates, axis=1)) ** pixel_count
            accepted_rates = rates[rng.random(_REJECTION_BATCH_SIZE) < acceptance_probabilities]
            if len(accepted_rates):
                return np.asarray(accepted_rates[0])
        raise ModelError(f"With rates={self.rates}, nearly every patch has a pixel with no material. Lower rates[1].")

    def _draw_brightness(self, shape: tuple[int, int], rng: np.random.Generator) -> Floats:
        relative_brightness = np.zeros(shape)
        while (is_rejected := relative_brightness <= 0).any():
            deviations = rng.standard_t(BRIGHTNESS_DOF, is_rejected.sum())
            relative_brightness[is_rejected] = 1 + self.brightness_spread * deviations
        return self.brightness * relative_brightness

    def _draw_noise(self, shape: tuple[int, int], rng: np.random.Generator) -> Floats:
        noise = rng.standard_normal((*shape, self.spectra.shape[1]))
        noise *= self.noise * np.sqrt(self.noise_dof / rng.chisquare(self.noise_dof, (*shape, 1)))
        return noise

    def __reduce__(self) -> Reduction:
        return reduce_dataclass("sepset.vision:MixingModel", self)

    def __repr__(self) -> str:
        material_count, band_count = self.spectra.shape
        return (
            f"MixingModel(<{material_count} spectra of {band_count} bands>, noise={self.noise:.3g}, "
            f"patch={self.patch}, rates=({self.rates[0]:.3g}, {self.rates[1]:.3g}), brightness={self.brightness:.3g}, "
            f"brightness_spread={self.brightness_spread:.3g}, noise_dof={self.noise_dof:.3g})"
        )


def _validate_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ModelError(f"{name} must be a positive number, but got {value!r}.")
    return float(value)
