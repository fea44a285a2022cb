"""Posterior draws of the blocks that have a missing number, by importance sampling and resampling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_plugins.em.conditionals.e_step import CompletionSolver, WeightedRows

_MAX_PASS_COUNT = 16
_MAX_PASS_VALUE_COUNT = 1 << 21  # in the families of one pass, unless it has to draw more to fill the completions
_MAX_PASS_DRAW_COUNT = 1 << 14
_MIN_RELIABLE_SAMPLE_SIZE = 5.0
_PROPOSAL_SPLIT_COUNT = 1  # pairs of starts that must agree on the mode of a fitted proposal
_MIN_DIAGNOSTIC_DRAW_COUNT = 64
_MIN_SAMPLE_FRACTION = 0.05  # a block with a smaller fraction of effective draws gets a new proposal
_MAX_UNRELIABLE_FRACTION = 0.05  # of the total weight of the blocks


class PosteriorDraws(NamedTuple):
    """Equally weighted completions of each sampled block."""

    solver: CompletionSolver
    """It reweights the completions for other parameters, and so estimates their log-likelihood."""
    stderr: float
    """The standard error of the log-likelihood."""
    unreliable_row: int | None
    """If too many blocks have too few effective draws, the row of the worst."""


class BlockSampler:
    """Draws completions of all blocks that have a missing number."""

    def __init__(self, blocks: toolkit.HiddenBlocks, rows: WeightedRows) -> None:
        self._blocks = blocks
        self._row_labels = rows.labels
        self.block_mask: Flags = np.isinf(blocks.block_sizes)
        self._block_weights = rows.weights[blocks.block_rows]
        self.mean_weight = float(self._block_weights[self.block_mask].mean())
        self.value_count = sum(families.cells.size for families in blocks.select_families(self.block_mask))
        """The number of values in one completion of every block."""
        self._fitted_proposals: list[Any] = []
        """They are kept between iterations, since the posteriors change slowly."""

    def draw_from_prior(self, evaluators: Sequence[Any], count: int, rng: np.random.Generator) -> CompletionSolver:
        """Return `count` completions of each block that ignore its observed descendants."""
        draws = np.empty((self._blocks.cell_blocks.size, count))
        sampler, proposals, _ = self._draw_proposals(self.block_mask, evaluators, count, rng, [])
        draws[sampler.cells] = proposals
        return CompletionSolver(toolkit.Completions(self._blocks, self.block_mask, draws), self._block_weights)

    def draw_from_posterior(
        self, evaluators: Sequence[Any], count: int, min_sample_size: float, rng: np.random.Generator
    ) -> PosteriorDraws:
        """Resample `count` completions of each block from proposals with about `min_sample_size` effective draws."""
        blocks = self._blocks
        draws = np.empty((blocks.cell_blocks.size, count))
        log_totals, log_square_totals = np.full((2, self.block_mask.size), -math.inf)
        proposal_counts, sample_sizes = np.zeros((2, self.block_mask.size))
        is_active = self.block_mask
        can_refit = self.block_mask.copy()
        for pass_index in range(_MAX_PASS_COUNT):
            is_inefficient = can_refit & is_active & (proposal_counts >= _MIN_DIAGNOSTIC_DRAW_COUNT)
            is_inefficient &= sample_sizes < _MIN_SAMPLE_FRACTION * proposal_counts
            if is_inefficient.any():
                can_refit &= ~is_inefficient
                refitted_blocks = self._refit_proposals(is_inefficient, evaluators, rng)
                log_totals[refitted_blocks] = log_square_totals[refitted_blocks] = -math.inf
                proposal_counts[refitted_blocks] = 0
            active_value_count = self.value_count * is_active.sum() / self.block_mask.sum()
            max_count = min(_MAX_PASS_VALUE_COUNT / active_value_count, _MAX_PASS_DRAW_COUNT)
            proposal_count = int(max(min(min_sample_size * 2 ** (pass_index + 1), max_count), count))
            sampler, proposals, log_weights = self._draw_proposals(
                is_active, evaluators, proposal_count, rng, self._fitted_proposals
            )
            active = sampler.blocks
            pass_log_totals = toolkit.log_sum_exp(log_weights, axis=1)
            log_totals[active] = np.logaddexp(log_totals[active], pass_log_totals)
            log_square_totals[active] = np.logaddexp(log_square_totals[active], toolkit.log_sum_exp(2 * log_weights, 1))
            proposal_counts[active] += proposal_count

            # Each completion is replaced with a probability equal to this pass's fraction of the total weight.
            fractions = np.exp(pass_log_totals - np.nan_to_num(log_totals[active], neginf=0))
            is_replaced = rng.random((active.size, count)) < fractions[:, None]
            positions = active.searchsorted(blocks.cell_blocks[sampler.cells])
            selected = _resample_indices(log_weights, pass_log_totals, count, rng)
            candidates = np.take_along_axis(proposals, selected[positions], axis=1)
            draws[sampler.cells] = np.where(is_replaced[positions], candidates, draws[sampler.cells])
            sample_sizes[active] = np.exp(2 * log_totals[active] - np.nan_to_num(log_square_totals[active], neginf=0))
            is_active = self.block_mask & (sample_sizes < min_sample_size)
            if not is_active.any():
                break
        return self._collect_draws(evaluators, draws, log_totals, proposal_counts, sample_sizes)

    def build_unreliable_error(self, row: int) -> ss.TooCostly:
        """Return the error for a fit whose draws do not reach the posterior of `row`."""
        return ss.TooCostly(
            f"The Monte Carlo E-step cannot complete row {self._row_labels[row : row + 1].tolist()[0]!r}: almost no "
            "draw of its missing numbers agrees with their observed descendants. Fill in more values, drop such rows, "
            "or pass a model with better initial parameters."
        )

    def _refit_proposals(self, block_mask: Flags, evaluators: Sequence[Any], rng: np.random.Generator) -> Flags:
        """Replace the fitted proposals of some blocks, and return which blocks have a new one."""
        sampler = toolkit.ForwardSampler(self._blocks.network, self._blocks.select_families(block_mask))
        new_groups = sampler.fit_proposals(evaluators, _PROPOSAL_SPLIT_COUNT, rng)
        kept_groups = (group.select(~block_mask[group.blocks]) for group in self._fitted_proposals)
        self._fitted_proposals = [group for group in kept_groups if group.blocks.size] + new_groups
        is_refitted = np.zeros_like(block_mask)
        for group in new_groups:
            is_refitted[group.blocks] = True
        return is_refitted

    def _draw_proposals(
        self,
        block_mask: Flags,
        evaluators: Sequence[Any],
        count: int,
        rng: np.random.Generator,
        fitted_proposals: list[Any],
    ) -> tuple[toolkit.ForwardSampler, Floats, Floats]:
        sampler = toolkit.ForwardSampler(self._blocks.network, self._blocks.select_families(block_mask))
        proposals = np.empty((sampler.cells.size, count))
        return sampler, proposals, sampler.fill_draws(evaluators, proposals, rng, True, fitted_proposals)

    def _collect_draws(
        self,
        evaluators: Sequence[Any],
        draws: Floats,
        log_totals: Floats,
        proposal_counts: Floats,
        sample_sizes: Floats,
    ) -> PosteriorDraws:
        """Return the completions `draws`, given the statistics of the proposals of every block."""
        mask = self.block_mask
        worst_row = int(self._blocks.block_rows[mask][sample_sizes[mask].argmin()])
        if not sample_sizes[mask].all():
            raise self.build_unreliable_error(worst_row)
        variances = np.maximum(1 / sample_sizes[mask] - 1 / proposal_counts[mask], 0)
        log_likelihoods = log_totals[mask] - np.log(proposal_counts[mask])
        completions = toolkit.Completions(self._blocks, mask, draws)
        log_joints = completions.sum_by_completion([rows.compute_log_density(evaluators) for rows in completions.rows])
        # The density of a completion is its posterior density, the joint divided by the likelihood.
        log_offsets = log_likelihoods.repeat(draws.shape[1]) - log_joints - math.log(draws.shape[1])
        weights = self._block_weights[mask]
        unreliable_fraction = np.average(sample_sizes[mask] < _MIN_RELIABLE_SAMPLE_SIZE, weights=weights)
        return PosteriorDraws(
            CompletionSolver(completions, self._block_weights, log_offsets),
            math.sqrt(np.square(weights) @ variances),
            worst_row if unreliable_fraction > _MAX_UNRELIABLE_FRACTION else None,
        )


def _resample_indices(log_weights: Floats, log_totals: Floats, count: int, rng: np.random.Generator) -> Indices:
    """Return `count` column indices for each row of `log_weights`, by systematic resampling."""
    block_count, proposal_count = log_weights.shape
    cumulative_sums = np.exp(log_weights - np.nan_to_num(log_totals, neginf=0)[:, None]).cumsum(axis=1)
    totals = cumulative_sums[:, -1:]
    cumulative_sums = np.where(totals > 0, cumulative_sums / np.where(totals > 0, totals, 1), 1)
    cumulative_counts = np.minimum(np.floor(count * cumulative_sums + rng.random((block_count, 1))), count)
    copy_counts = np.diff(cumulative_counts.astype(np.int64), axis=1, prepend=0)
    return np.tile(np.arange(proposal_count), block_count).repeat(copy_counts.ravel()).reshape(block_count, count)
