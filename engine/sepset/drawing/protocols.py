"""The interfaces through which drawings read posteriors. The classes of `sepset.results` implement them."""

from collections.abc import Iterator
from typing import Any, Protocol, Self

from numpy.typing import ArrayLike

from sepset.utils.typing import Floats, Name


class DiscretePosterior(Protocol):
    """The probabilities of one discrete variable, or of several jointly."""

    values: Floats
    info: Any

    def keys(self) -> list[Any]:
        """Return the label, or the tuple of labels, of each probability."""


class ContinuousPosterior(Protocol):
    """A Gaussian mixture over one variable."""

    @property
    def mean(self) -> float:
        """The mean of the mixture."""

    @property
    def sd(self) -> float:
        """The standard deviation of the mixture."""

    @property
    def weights(self) -> Floats:
        """The weight of each component."""

    @property
    def means(self) -> Floats:
        """The mean of each component."""

    @property
    def sds(self) -> Floats:
        """The standard deviation of each component."""

    def pdf(self, points: ArrayLike) -> Any:
        """Return the density at each point."""

    def subsample_components(self, count: int) -> Self:
        """Return a similar mixture of at most `count` components."""

    def cdf(self, points: ArrayLike) -> Any:
        """Return the cumulative probability at each point."""


class NamedPosteriors(Protocol):
    """The posterior of each variable, by name."""

    domain: Any
    info: Any

    def __getitem__(self, name: Name) -> Any: ...

    def __iter__(self) -> Iterator[Name]: ...


def is_continuous(posterior: object) -> bool:
    """Return whether `posterior` is a `ContinuousPosterior`, and not a `DiscretePosterior`."""
    return hasattr(posterior, "cdf")
