"""Networks with density conditionals whose exact posteriors are known, because each density hides a Gaussian."""

from typing import Any

import numpy as np

from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.density_evaluators import GaussianEvaluator
from sepset.models.gaussian import Gaussian
from sepset.models.parent_values import ParentValues
from sepset.utils.typing import Floats


class GaussianDensity:
    """A density conditional with the distribution of `gaussian`, which a backend cannot recognize as a Gaussian."""

    states = ()

    def __init__(self, gaussian: Gaussian) -> None:
        self.gaussian = gaussian
        self.variable = gaussian.variable
        self.parents = gaussian.parents

    def compute_log_density(self, values: Floats, parents: ParentValues) -> Floats:
        """Return the log density of each value."""
        return self._create_evaluator(parents).compute_log_density(values, parents)

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> Floats:
        """Return a draw for each row."""
        return self._create_evaluator(parents).draw_values(parents, rng)

    def compute_moments(self, parents: ParentValues) -> tuple[Floats, Floats]:
        """Return the mean and the variance of each row."""
        return self._create_evaluator(parents).compute_moments(parents)

    def _create_evaluator(self, parents: ParentValues) -> GaussianEvaluator:
        return GaussianEvaluator(self.gaussian.tabulate(parents.states))


def build_density_network(seed: int, has_numeric_parents: bool) -> BayesianNetwork:
    """Build a network of two discrete variables and three densities, which optionally form a chain."""
    rng = np.random.default_rng(seed)
    conditionals: list[Any] = [
        CPT("A", range(2), rng.dirichlet([4, 4])),
        CPT("B", range(3), rng.dirichlet([2, 2, 2], 2), ["A"]),
    ]
    for index, (parents, shape) in enumerate([(["A"], (2,)), (["B", "A"], (3, 2)), (["B"], (3,))]):
        numeric_parents = [f"x{index - 1}"] if has_numeric_parents and index else []
        gaussian = Gaussian(
            f"x{index}",
            parents + numeric_parents,
            intercept=rng.normal(size=shape),
            weights=[0.7] * len(numeric_parents),
            sd=rng.uniform(0.7, 1.5, shape),
        )
        conditionals.append(GaussianDensity(gaussian))
    return BayesianNetwork(conditionals)


def replace_densities_by_gaussians(model: BayesianNetwork) -> BayesianNetwork:
    """Return the same distribution, with its Gaussian in place of each `GaussianDensity`."""
    declarations: list[Any] = list(model.declarations)
    if not any(isinstance(declaration, GaussianDensity) for declaration in declarations):
        return model
    return BayesianNetwork(getattr(declaration, "gaussian", declaration) for declaration in declarations)
