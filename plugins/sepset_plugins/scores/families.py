"""The validity of families, and their dispatch to the discrete or the Gaussian scorer."""

from functools import cached_property

import numpy as np

import sepset as ss
from sepset.plugin import StructureData
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_kernels.learning.family_scores import MAX_TABLE_ENTRIES, count_parent_assignments
from sepset_plugins.scores.discrete import DiscreteFamilyScorer
from sepset_plugins.scores.gaussian import GaussianFamilyScorer


class FamilyScorers:
    """The scores of all families on one set of rows, for a `penalty` per parameter or a BDeu `sample_size`."""

    def __init__(self, data: StructureData, penalty: float, sample_size: float) -> None:
        self._data = data
        self._sizes = data.sizes.copy()  # a read-only array would compile each kernel again
        self._is_continuous = self._sizes == 0
        self._has_continuous = bool(self._is_continuous.any())
        self._penalty = penalty
        self._sample_size = sample_size

    def score_neighbors(self, children: Indices, is_parent: Flags, scores_additions: bool = True) -> Floats:
        """Return the score of each family with each variable added to or removed from its parents.

        children: (family_count,). is_parent and the result: (family_count, variable_count). The column of the child has
        the score of the family itself, and without `scores_additions`, only that is meaningful. An invalid family has
        only scores of -inf.
        """
        assignment_counts = self._count_assignments(children, is_parent)
        if not self._has_continuous and np.count_nonzero(assignment_counts) == children.size:
            return self._discrete_scorer.score_neighbors(children, is_parent, assignment_counts, scores_additions)
        scores = np.full(is_parent.shape, -np.inf)
        for is_continuous in (False, True):
            indices = np.flatnonzero((self._is_continuous[children] == is_continuous) & (assignment_counts > 0))
            if indices.size and is_continuous:
                scores[indices] = self._gaussian_scorer.score_neighbors(
                    children[indices], is_parent[indices], scores_additions
                )
            elif indices.size:
                scores[indices] = self._discrete_scorer.score_neighbors(
                    children[indices], is_parent[indices], assignment_counts[indices], scores_additions
                )
        return scores

    def check_family(self, children: Indices, is_parent: Flags) -> None:
        """Raise an error if a batch of one family, whose edges the user has required, is invalid."""
        names = self._data.variables
        child = int(children[0])
        continuous_parents = np.flatnonzero(is_parent[0] & self._is_continuous).tolist()
        if self._sizes[child] and continuous_parents:
            raise ss.ModelError(
                f"The discrete variable {names[child]!r} cannot have the continuous parent "
                f"{names[continuous_parents[0]]!r}."
            )
        if not self._count_assignments(children, is_parent)[0]:
            raise ss.TooCostly(
                f"The required edges into {names[child]!r} make a table of over {MAX_TABLE_ENTRIES:,} entries. "
                "Require fewer."
            )

    def _count_assignments(self, children: Indices, is_parent: Flags) -> Indices:
        """Return the number of assignments of each family's discrete parents, or 0 if the family is invalid."""
        assignment_counts = np.empty(children.size, np.int64)
        count_parent_assignments(self._sizes, children, is_parent, assignment_counts)
        return assignment_counts

    @cached_property
    def _discrete_scorer(self) -> DiscreteFamilyScorer:
        return DiscreteFamilyScorer(self._data, self._sizes, self._penalty, self._sample_size)

    @cached_property
    def _gaussian_scorer(self) -> GaussianFamilyScorer:
        return GaussianFamilyScorer(self._data, self._sizes, self._penalty)
