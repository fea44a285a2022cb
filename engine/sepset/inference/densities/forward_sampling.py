"""Likelihood weighting of blocks, vectorized over draws, over rows and over the members of plates."""

import math
from collections.abc import Sequence

import numpy as np

from sepset.inference.densities.blocks import Families
from sepset.inference.densities.network import DensityNetwork
from sepset.inference.densities.proposals import (
    BlockProposals,
    fit_block_proposals,
    select_dominant_fits,
    split_weights,
    temper_weights,
)
from sepset.models.density_evaluators import DensityEvaluator, GaussianEvaluator, TableEvaluator
from sepset.models.parent_values import ParentValues
from sepset.utils.numerics import log_allowing_zero, log_sum_exp
from sepset.utils.typing import Flags, Floats, Indices

_OPERATIONS_PER_VALUE = 30.0  # to gather, draw or evaluate one value of a family in NumPy
_MAX_DEFENSIVE_FRACTION = 0.1

# Fitted proposals.
_PRIOR_FRACTION = 0.1  # of the draws of a block that has one, which bounds the weights
_MAX_DIMENSION = 16  # the fitted cells of one block
_BASE_PILOT_COUNT = 192
_PILOT_COUNT_PER_DIMENSION = 48
_MAX_PILOT_VALUE_COUNT = 1 << 21  # in the families of one batch of blocks
_TEMPERED_SAMPLE_FRACTION = 0.2
_MAX_TEMPERING_STEPS = 30


class ForwardSampler:
    """Draws each cell given its parents, and weights each block by the density of its observed values.

    Parameters
    ----------
    network : DensityNetwork
        The network.
    families : sequence of Families
        The families to draw or to evaluate. A cell that is the child of none of them is an input.

    Attributes
    ----------
    cells, blocks : ndarray
        The cells and the blocks of the families, in ascending order. They index the rows of the results.
    operations : float
        The cost of one draw.
    """

    def __init__(self, network: DensityNetwork, families: Sequence[Families]) -> None:
        self._network = network
        self._families = families
        self._parent_states = network.arrays.parent_states
        self.cells = _merge_indices([group.cells[group.cells >= 0] for group in families])
        self.blocks = _merge_indices([group.blocks for group in families])
        self.operations = _OPERATIONS_PER_VALUE * (1 + sum(group.cells.size for group in families))
        self._observed_families = []
        hidden_families = []
        for group in families:
            local_cells = np.where(group.cells >= 0, self.cells.searchsorted(group.cells), -1)
            local_group = group._replace(cells=local_cells, blocks=self.blocks.searchsorted(group.blocks))
            is_hidden = local_cells[:, -1] >= 0
            if is_hidden.any():
                hidden_families.append(local_group.select(is_hidden))
            if not is_hidden.all():
                self._observed_families.append(local_group.select(~is_hidden))
        self._steps = _sort_into_steps(network, hidden_families)

    def fill_draws(
        self,
        evaluators: Sequence[DensityEvaluator],
        draws: Floats,
        rng: np.random.Generator,
        is_defensive: bool = False,
        proposals: Sequence[BlockProposals] = (),
        prior_fraction: float = _PRIOR_FRACTION,
    ) -> Floats:
        """Draw the cells in place, and compute the importance weights.

        Parameters
        ----------
        evaluators : sequence of DensityEvaluator
            The evaluator of each distinct conditional.
        draws : ndarray of shape (cell_count, draw_count)
            A row for each of `cells`. Those of the inputs must be filled, and the others are overwritten.
        rng : numpy.random.Generator
            The source of randomness.
        is_defensive : bool, default False
            Whether to draw the rare states of tables more often, with smaller weights. Otherwise a rare state that
            explains the observations can be missed, and no weight would show it.
        proposals : sequence, optional
            Results of `fit_proposals`, with at most one proposal for each block. Those of other blocks are ignored.
        prior_fraction : float, default 0.1
            The fraction of draws that come from the prior in a block with a proposal.

        Returns
        -------
        ndarray of shape (block_count, draw_count)
            The log weight of each draw of each of `blocks`.
        """
        draw_count = draws.shape[1]
        log_weights = np.zeros((self.blocks.size, draw_count))
        # About one cell of a block deviates from the prior at most, which bounds the variance that this adds.
        fraction = min(_MAX_DEFENSIVE_FRACTION, self.blocks.size / max(self.cells.size, 1))
        mixture = _ProposalMixture(self, proposals, draws, prior_fraction, rng) if proposals else None
        for families in self._steps:
            parents = self._gather_parents(families, draws)
            evaluator = evaluators[families.conditional_index]
            proposal = None
            if is_defensive and isinstance(evaluator, TableEvaluator):
                proposal = evaluator.create_defensive_proposal(fraction)
            values = (proposal or evaluator).draw_values(parents, rng)
            if mixture is not None:
                values = mixture.replace_values(families, evaluator, parents, values)
            draws[families.cells[:, -1]] = values.reshape(len(families.cells), draw_count)
            if proposal is not None:
                log_ratios = evaluator.compute_log_density(values, parents) - proposal.compute_log_density(
                    values, parents
                )
                _add_to_blocks(log_weights, families, log_ratios)
        for families in self._observed_families:
            evaluator = evaluators[families.conditional_index]
            values = families.values[:, -1].repeat(draw_count)
            log_densities = evaluator.compute_log_density(values, self._gather_parents(families, draws))
            _add_to_blocks(log_weights, families, log_densities)
        if mixture is not None:
            mixture.correct_weights(log_weights)
        return log_weights

    def fit_proposals(
        self, evaluators: Sequence[DensityEvaluator], split_count: int, rng: np.random.Generator
    ) -> list[BlockProposals]:
        """Fit proposals for the numeric cells of the blocks whose posterior is far from their prior.

        Each step matches the moments of pilot draws from the previous proposal, with weights that are tempered to keep
        a fifth of the draws effective. A block is finished when its weights need no tempering. That converges to
        one mode, and no weight would show another, so a block gets a proposal only if fits from opposite starts agree.

        Parameters
        ----------
        evaluators : sequence of DensityEvaluator
            The evaluator of each distinct conditional.
        split_count : int
            The number of pairs of opposite starts.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        list
            The argument `proposals` of `fill_draws`. It omits a block with over 16 numeric cells that have an
            observed descendant. The sampler must have no input cells.
        """
        cell_blocks, _ = self._find_fitted_cells(evaluators)
        dimensions = np.bincount(cell_blocks[cell_blocks >= 0], minlength=self.blocks.size)
        is_eligible = (dimensions > 0) & (dimensions <= _MAX_DIMENSION)
        if not is_eligible.any():
            return []
        max_dimension = int(dimensions[is_eligible].max())
        pilot_count = _BASE_PILOT_COUNT + _PILOT_COUNT_PER_DIMENSION * max_dimension
        value_count = self.operations / _OPERATIONS_PER_VALUE * pilot_count
        batch_count = min(math.ceil(value_count / _MAX_PILOT_VALUE_COUNT), int(is_eligible.sum()))
        proposals = []
        for blocks in np.array_split(self.blocks[is_eligible], batch_count):
            sampler = self._select_blocks(blocks)
            starts = sampler._fit_initial_proposals(evaluators, pilot_count, split_count, rng)
            log_totals = np.array(
                [sampler._refine_proposals(groups, evaluators, pilot_count, rng) for groups in starts]
            )
            for fits in zip(*starts, strict=True):
                proposals.append(select_dominant_fits(fits, log_totals[:, blocks.searchsorted(fits[0].blocks)]))
        return [group for group in proposals if group.blocks.size]

    def _select_blocks(self, blocks: Indices) -> ForwardSampler:
        """Return the sampler of a subset of `self.blocks`."""
        if blocks.size == self.blocks.size:
            return self
        selections = (group.select(np.isin(group.blocks, blocks)) for group in self._families)
        return ForwardSampler(self._network, [group for group in selections if group.blocks.size])

    def _find_fitted_cells(self, evaluators: Sequence[DensityEvaluator]) -> tuple[Indices, Flags]:
        """Return the local block of each cell that a proposal can draw, or else -1, and whether each is a count."""
        has_observed_descendant = np.zeros(self.cells.size + 1, np.bool_)  # the last entry is for the index -1
        for families in self._observed_families:
            has_observed_descendant[families.cells] = True
        cell_blocks = np.full(self.cells.size, -1)
        is_count = np.zeros(self.cells.size, np.bool_)
        for families in reversed(self._steps):
            is_relevant = has_observed_descendant[families.cells[:, -1]]
            has_observed_descendant[families.cells[is_relevant]] = True
            conditional = self._network.arrays.conditionals[families.conditional_index]
            evaluator = evaluators[families.conditional_index]
            if not conditional.states and not (isinstance(evaluator, GaussianEvaluator) and evaluator.has_point_mass):
                cell_blocks[families.cells[is_relevant, -1]] = families.blocks[is_relevant]
                is_count[families.cells[:, -1]] = getattr(conditional, "is_count", False)
        return cell_blocks, is_count

    def _draw_pilots(
        self,
        proposals: Sequence[BlockProposals],
        evaluators: Sequence[DensityEvaluator],
        pilot_count: int,
        rng: np.random.Generator,
    ) -> tuple[Floats, Floats]:
        """Return draws and their log weights. None is from the prior if there is a proposal, so a fit stays local."""
        draws = np.empty((self.cells.size, pilot_count))
        return draws, self.fill_draws(evaluators, draws, rng, True, proposals, prior_fraction=0)

    def _fit_initial_proposals(
        self, evaluators: Sequence[DensityEvaluator], pilot_count: int, split_count: int, rng: np.random.Generator
    ) -> list[list[BlockProposals]]:
        """Take the first step from the prior where one is needed. Each start has a group for each dimension."""
        draws, log_weights = self._draw_pilots((), evaluators, pilot_count, rng)
        weights, is_tempered = temper_weights(log_weights, _TEMPERED_SAMPLE_FRACTION)
        if not is_tempered.any():
            return []
        cell_blocks, is_count = self._find_fitted_cells(evaluators)
        has_point_mass = ~is_count & ~np.diff(np.sort(draws)).all(axis=1)  # a continuous proposal cannot draw one
        cells = np.flatnonzero((cell_blocks >= 0) & is_tempered[cell_blocks] & ~has_point_mass)
        cells = cells[np.argsort(cell_blocks[cells], kind="stable")]
        dimensions = np.bincount(cell_blocks[cells])[cell_blocks[cells]]
        starts: list[list[BlockProposals]] = [[] for _ in range(2 * split_count)]
        for dimension in np.unique(dimensions).tolist():
            rows = cells[dimensions == dimension].reshape(-1, dimension)
            blocks = cell_blocks[rows[:, 0]]
            values = draws[rows]
            halves = [half for _ in range(split_count) for half in split_weights(values, weights[blocks], rng)]
            for groups, half in zip(starts, halves, strict=True):
                groups.append(fit_block_proposals(self.blocks[blocks], self.cells[rows], is_count[rows], values, half))
        return starts

    def _refine_proposals(
        self,
        groups: list[BlockProposals],
        evaluators: Sequence[DensityEvaluator],
        pilot_count: int,
        rng: np.random.Generator,
    ) -> Floats:
        """Refit `groups` in place until they need no tempering, and return each block's last log total weight."""
        log_totals = np.zeros(self.blocks.size)
        active_blocks = _merge_indices([group.blocks for group in groups])
        sampler = self
        for _ in range(_MAX_TEMPERING_STEPS):
            if not active_blocks.size:
                break
            sampler = sampler._select_blocks(active_blocks)
            draws, log_weights = sampler._draw_pilots(groups, evaluators, pilot_count, rng)
            weights, is_tempered = temper_weights(log_weights, _TEMPERED_SAMPLE_FRACTION)
            log_totals[self.blocks.searchsorted(active_blocks)] = log_sum_exp(log_weights, axis=1)
            for group in groups:
                is_active = np.isin(group.blocks, active_blocks)
                blocks, cells, is_count, _, _ = group.select(is_active)
                values = draws[sampler.cells.searchsorted(cells)]
                fitted = fit_block_proposals(
                    blocks, cells, is_count, values, weights[active_blocks.searchsorted(blocks)]
                )
                group.means[is_active] = fitted.means
                group.factors[is_active] = fitted.factors
            active_blocks = active_blocks[is_tempered]
        return log_totals

    def _gather_parents(self, families: Families, draws: Floats) -> ParentValues:
        """Return a row for each family and draw, with the draw changing fastest."""
        columns = families.values.T[:-1, :, None].repeat(draws.shape[1], axis=2)
        parent_cells = families.cells.T[:-1]
        is_cell = parent_cells >= 0
        columns[is_cell] = draws[parent_cells[is_cell]]
        parent_values = columns.reshape(len(columns), len(families.cells) * draws.shape[1]).T
        return ParentValues(self._parent_states[families.conditional_index], parent_values)


class _ProposalMixture:
    """One call of `fill_draws`, in which each draw of a block comes from its fitted proposal or from its prior."""

    def __init__(
        self,
        sampler: ForwardSampler,
        proposals: Sequence[BlockProposals],
        draws: Floats,
        prior_fraction: float,
        rng: np.random.Generator,
    ) -> None:
        """Write the candidates of the fitted cells to `draws`, with NaN for those that the prior draws."""
        self._draws = draws
        self._log_fractions = log_allowing_zero(np.array([prior_fraction, 1 - prior_fraction]))
        self._is_fitted, self._is_count = np.zeros((2, sampler.cells.size), np.bool_)
        self._log_priors = np.zeros((sampler.blocks.size, draws.shape[1]))
        self._groups = []
        for all_blocks_group in proposals:
            group = all_blocks_group.select(np.isin(all_blocks_group.blocks, sampler.blocks))
            if not group.blocks.size:
                continue
            cells = sampler.cells.searchsorted(group.cells)
            self._groups.append(group._replace(blocks=sampler.blocks.searchsorted(group.blocks), cells=cells))
            self._is_fitted[cells] = True
            self._is_count[cells] = group.is_count
            is_from_prior = rng.random((group.blocks.size, 1, draws.shape[1])) < prior_fraction
            draws[cells] = np.where(is_from_prior, np.nan, group.draw_values(draws.shape[1], rng))

    def replace_values(
        self, families: Families, evaluator: DensityEvaluator, parents: ParentValues, prior_values: Floats
    ) -> Floats:
        """Return the values of one step. A candidate outside the support gets weight 0, and no child sees it."""
        is_fitted = self._is_fitted[families.cells[:, -1]]
        if not is_fitted.any():
            return prior_values
        draw_count = self._draws.shape[1]
        rows = np.flatnonzero(is_fitted.repeat(draw_count))
        cells = families.cells[is_fitted, -1]
        candidates = self._draws[cells].ravel()
        is_negative_count = (candidates < 0) & self._is_count[cells].repeat(draw_count)
        candidates = np.where(np.isnan(candidates) | is_negative_count, prior_values[rows], candidates)
        if not is_fitted.all():
            parents = ParentValues(parents.states, parents.values[rows])
        with np.errstate(divide="ignore", invalid="ignore"):
            log_densities = np.where(is_negative_count, -np.inf, evaluator.compute_log_density(candidates, parents))
        _add_to_blocks(self._log_priors, families.select(is_fitted), log_densities)
        values = prior_values.copy()
        values[rows] = np.where(log_densities > -np.inf, candidates, prior_values[rows])
        return values

    def correct_weights(self, log_weights: Floats) -> None:
        """Multiply the weights by the ratio of the prior to the mixture."""
        log_prior_fraction, log_proposal_fraction = self._log_fractions
        for group in self._groups:
            log_priors = self._log_priors[group.blocks]
            log_proposals = log_proposal_fraction + group.compute_log_density(self._draws[group.cells])
            log_weights[group.blocks] += log_priors - np.logaddexp(log_prior_fraction + log_priors, log_proposals)


def _add_to_blocks(log_weights: Floats, families: Families, terms: Floats) -> None:
    """Add `terms`, with one for each family and draw, to the rows of `log_weights` for the families' blocks."""
    blocks, starts = np.unique(families.blocks, return_index=True)
    log_weights[blocks] += np.add.reduceat(terms.reshape(len(families.cells), log_weights.shape[1]), starts)


def _merge_indices(index_arrays: list[Indices]) -> Indices:
    """Return the distinct indices in ascending order. Counting them is much faster than `np.unique`."""
    return np.flatnonzero(np.bincount(np.concatenate([np.empty(0, np.int64), *index_arrays])))


def _sort_into_steps(network: DensityNetwork, hidden_families: Sequence[Families]) -> list[Families]:
    """Split and sort the families into groups that can each be drawn in one call, after the groups before it."""
    if not hidden_families:
        return []
    variables = _merge_indices([families.variables for families in hidden_families])
    variable_depths = network.compute_depths(variables)
    steps = []
    for families in hidden_families:
        depths = variable_depths[variables.searchsorted(families.variables)]
        order = np.argsort(depths, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(depths[order])) + 1):
            steps.append((depths[indices[0]], families.select(indices)))
    return [families for _, families in sorted(steps, key=lambda step: step[0])]
