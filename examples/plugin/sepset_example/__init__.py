"""An example plugin. Install Sepset first, and then this package: `pip install examples/plugin`."""

from sepset.plugin import hookimpl
from sepset_example.branch_and_bound import BranchAndBound
from sepset_example.majority import Majority
from sepset_example.poisson import Poisson
from sepset_example.swendsen_wang import SwendsenWang
from sepset_example.vowels import Vowels


@hookimpl
def sepset_backends() -> list[BranchAndBound]:
    """Register the backend."""
    return [BranchAndBound()]


@hookimpl
def sepset_samplers() -> list[SwendsenWang]:
    """Register the sampler."""
    return [SwendsenWang()]


@hookimpl
def sepset_types() -> list[type]:
    """Register the conditional distributions, so that `sepset.from_data` and `sepset.read` can rebuild them."""
    return [Majority, Poisson]


@hookimpl
def sepset_text_features() -> list[type]:
    """Register the text feature."""
    return [Vowels]
