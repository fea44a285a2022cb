"""The result type of `unmix`."""

from dataclasses import dataclass

from sepset.results import Info
from sepset.utils.typing import Floats
from sepset.vision.unmixing.model import MixingModel


@dataclass(frozen=True, eq=False, repr=False)
class Unmixing:
    """The posterior of a hyperspectral cube, as returned by `unmix`. Pixels without data have NaN.

    Attributes
    ----------
    abundances : ndarray of shape (rows, columns, materials)
        The posterior means, which sum to 1 in each pixel.
    lower, upper : ndarray of shape (rows, columns, materials)
        The bounds of the central credible intervals.
    presence : ndarray of shape (rows, columns, materials)
        The probability that the abundance is not zero.
    brightness : ndarray of shape (rows, columns)
        The posterior mean brightness. `brightness[..., None] * abundances @ spectra` approximates the noiseless cube.
    spectra : ndarray of shape (materials, bands)
        The library, or the estimated spectra, which are NaN in bands without data.
    model : MixingModel
        The model with its estimated parameters, over the bands with data.
    info : Info
        `converged`, and the Monte Carlo `stderr` of each abundance.
    """

    abundances: Floats
    lower: Floats
    upper: Floats
    presence: Floats
    brightness: Floats
    spectra: Floats
    model: MixingModel
    info: Info

    @property
    def noise(self) -> float:
        """The typical standard deviation in one band, in the cube's units."""
        return self.model.noise

    def __repr__(self) -> str:
        row_count, column_count, material_count = self.abundances.shape
        return (
            f"<abundances of {material_count} materials in {row_count} by {column_count} pixels, "
            f"with noise {self.noise:.3g}>"
        )
