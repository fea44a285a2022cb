"""The structure scores `bic` and `bdeu`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

import sepset as ss
from sepset.plugin import Score, StructureData, hookimpl

if TYPE_CHECKING:
    from sepset_kernels.jit import Flags, Floats, Indices
    from sepset_plugins.scores.families import FamilyScorers


class _DefaultConditionalScore:
    """A score of tables and linear Gaussians, in which a discrete variable has no continuous parent."""

    assumes_default_conditionals = True

    def score_family(self, data: StructureData, child: int, parents: list[int]) -> float:
        """Return the score of one family."""
        scorers = data.compute_once(self._create_scorers)
        return float(scorers.score_neighbors(*_to_batch(data, child, parents), scores_additions=False)[0, child])

    def score_neighbors(self, data: StructureData, child: int, parents: list[int]) -> tuple[float, Floats]:
        """Return the score of a family, and those of all families that differ from it by one parent."""
        scores = self.score_batch_neighbors(data, *_to_batch(data, child, parents))[0]
        return float(scores[child]), scores

    def score_batch_neighbors(self, data: StructureData, children: Indices, is_parent: Flags) -> Floats:
        """Return the scores of `score_neighbors` for many families, with each one's own in the column of its child."""
        return data.compute_once(self._create_scorers).score_neighbors(children, is_parent)

    def check_family(self, data: StructureData, child: int, parents: list[int]) -> None:
        """Raise an error if the family is invalid."""
        data.compute_once(self._create_scorers).check_family(*_to_batch(data, child, parents))

    def _create_scorers(self, data: StructureData) -> FamilyScorers:
        from sepset_plugins.scores.families import FamilyScorers  # loads the kernels

        return FamilyScorers(data, *self._get_hyperparameters(data))

    def _get_hyperparameters(self, data: StructureData) -> tuple[float, float]:
        """Return the penalty for each parameter, and the equivalent sample size, which is 0 without a prior."""
        raise NotImplementedError


class BICScore(_DefaultConditionalScore):
    """The Bayesian information criterion, for discrete, continuous and mixed columns.

    The option `penalty` multiplies its penalty of log(n) / 2 for each parameter.
    """

    name = "bic"
    options = ("penalty",)

    def _get_hyperparameters(self, data: StructureData) -> tuple[float, float]:
        from sepset.toolkit import validate_non_negative

        multiplier = validate_non_negative("penalty", data.options.get("penalty", 1.0))
        return multiplier * math.log(max(data.total_weight, 1)) / 2, 0.0


class BDeuScore(_DefaultConditionalScore):
    """The marginal likelihood under a uniform Dirichlet prior, for discrete columns."""

    name = "bdeu"
    options = ("sample_size",)

    def _get_hyperparameters(self, data: StructureData) -> tuple[float, float]:
        from sepset.toolkit import validate_non_negative

        sample_size = validate_non_negative("sample_size", data.options.get("sample_size", 10.0))
        if not sample_size:
            raise ss.InvalidArgument("score='bdeu' requires a sample_size above 0, but got 0. Omit it to use 10.")
        if not data.sizes.all():
            name = data.variables[int(data.sizes.argmin())]
            raise ss.InvalidArgument(
                f"score='bdeu' requires discrete columns, but {name!r} is continuous. Use score='bic'."
            )
        return 0.0, sample_size


def _to_batch(data: StructureData, child: int, parents: list[int]) -> tuple[Indices, Flags]:
    """Return the `children` and `is_parent` of a batch of one family."""
    is_parent = np.zeros((1, data.sizes.size), np.bool_)
    is_parent[0, parents] = True
    return np.array([child], np.int64), is_parent


@hookimpl
def sepset_scores() -> list[Score]:
    """Register the scores."""
    return [BICScore(), BDeuScore()]
