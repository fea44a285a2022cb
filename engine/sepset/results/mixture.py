"""The Gaussian mixture that a backend returns as the posterior of continuous variables."""

from typing import NamedTuple

from sepset.utils.typing import Floats, Indices


class Mixture(NamedTuple):
    """The posterior of continuous variables, as a mixture of Gaussian components.

    Attributes
    ----------
    positions : ndarray of shape (variable_count,)
        The index of each variable in the model's domain.
    weights : ndarray of shape (component_count,) or None
        The weight of each component. For marginals, the shape can also be (component_count, variable_count). None
        means that there are too many components to enumerate. `means` and `variances` then have a single row, with
        the moments of the mixture.
    means : ndarray of shape (component_count, variable_count)
        The means of the components.
    variances : ndarray of shape (component_count, variable_count)
        The variances of the components. For a joint distribution, their covariance matrices, with shape
        (component_count, variable_count, variable_count).
    stderr : ndarray of shape (variable_count,), optional
        The standard error of each variable's mean, if the components were sampled.
    is_empirical : bool, default False
        Whether the components are weighted draws, whose variances are 0.
    """

    positions: Indices
    weights: Floats | None
    means: Floats
    variances: Floats
    stderr: Floats | None = None
    is_empirical: bool = False
