"""Likelihood weighting for one set of evidence. Blocks that the evidence makes independent are weighted separately."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined, Draws, Mixture, Options
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.densities.targets import build_point_mixture, collect_sample, list_targets

_OPERATIONS_PER_VARIABLE = 100.0  # in one draw
_MIN_SHARD_OPERATIONS = 2e7  # amortizes the calls to the conditionals
_MAX_MIN_SHARD_DRAWS = 4096
_SHARD_BYTES = 3e7
_PROPOSAL_SPLIT_COUNT = 4  # pairs of starts that must agree on the mode of a fitted proposal
_EFFECTIVE_DRAWS_PER_ROW = 10  # in resampling, so that few rows repeat
_MAX_INDICATOR_SD = 0.5  # `tolerance` applies to a mean after scaling its variable to this sd
_VARIABLES_PER_TOLERANCE = 100  # the tolerance on log Z is `tolerance` times max(1, variable count / this)


class _GroupDrawer:
    """The drawer for a group of blocks. Its rows are the unobserved targets in them, in ascending order."""

    def __init__(
        self, blocks: toolkit.HiddenBlocks, block_mask: Any, is_target: Any, evidence: toolkit.Evidence
    ) -> None:
        self._evaluators = blocks.network.evaluators
        self._sampler = toolkit.ForwardSampler(blocks.network, blocks.select_families(block_mask))
        cell_variables = blocks.cell_variables[self._sampler.cells]
        self._target_rows = np.flatnonzero(is_target[cell_variables])
        self._discrete_rows = np.flatnonzero(evidence.domain.sizes[cell_variables])
        self._state_starts = evidence.domain.state_starts[cell_variables[self._discrete_rows], None]
        self.variables: Indices = cell_variables[self._target_rows]
        self._has_evidence = bool(evidence.observed)
        self.operations = self._sampler.operations
        self.least_shard = min(math.ceil(_MIN_SHARD_OPERATIONS / self.operations), _MAX_MIN_SHARD_DRAWS)
        self._proposals: list[Any] = []

    def fit_proposals(self, rng: np.random.Generator) -> None:
        """Move the draws of the numeric variables toward their posterior, if it is far from their prior."""
        self._proposals = self._sampler.fit_proposals(self._evaluators, _PROPOSAL_SPLIT_COUNT, rng)

    def draw(self, evidence: toolkit.Evidence, count: int, seed: int) -> Draws:
        """Return `count` weighted draws of `variables`, as floats."""
        draws: Any = np.empty((self._sampler.cells.size, count))
        rng = np.random.default_rng(seed)
        log_weights = self._sampler.fill_draws(self._evaluators, draws, rng, self._has_evidence, self._proposals).sum(
            axis=0
        )
        if evidence.log_weights is not None:
            states = self._state_starts + draws[self._discrete_rows].astype(np.int64)
            log_weights += evidence.log_weights[states].sum(axis=0)
        return Draws(draws[self._target_rows], log_weights)


class _QueryRun:
    """The groups of blocks of one query, and the diagnostics of their draws."""

    def __init__(self, network: toolkit.DensityNetwork, query: Any, options: Options) -> None:
        self._network = network
        self._query = query
        self._options = options
        domain = network.model.domain
        self.targets = list_targets(query)
        self._is_target = np.zeros(len(domain), np.bool_)
        self._is_target[self.targets] = True
        self.values = network.read_evidence(query.evidence)
        self.rng = np.random.default_rng(getattr(query, "seed", options.get("seed")))
        observed_variables = np.array(query.evidence.observed, np.int64)
        blocks = toolkit.HiddenBlocks(network, self.values[:, None], np.union1d(self.targets, observed_variables))
        self._blocks = blocks

        # Block 0 has the fully observed families. The blocks without evidence have equal weights, and form one group.
        self._block_groups = np.full(blocks.block_rows.size, -1)
        is_weighted_cell = network.find_ancestors(observed_variables)[blocks.cell_variables]
        self._block_groups[blocks.cell_blocks[is_weighted_cell]] = blocks.cell_blocks[is_weighted_cell]
        if isinstance(query, ss.queries.Joint):
            self._block_groups[blocks.cell_blocks[self._is_target[blocks.cell_variables]]] = -1
        self._block_groups[0] = 0
        self.groups = np.unique(self._block_groups[1:]).tolist()
        observed_block = _GroupDrawer(blocks, self._block_groups == 0, self._is_target, query.evidence)
        self.log_constant = float(np.sum(observed_block.draw(query.evidence, 1, 0).log_weights))  # type: ignore[arg-type]
        self._converged = True
        self._sample_sizes: list[float] = []

    def draw_groups(
        self, is_precise: Callable[[Indices, toolkit.WeightedDraws], bool], min_sample_size: float = 0
    ) -> Iterator[tuple[Indices, toolkit.WeightedDraws]]:
        """Yield the unobserved targets of each group, and their draws. The groups share the budget equally."""
        query = self._query
        with self._options.budget().allocate_fraction() as budget:
            for group_index, group in enumerate(self.groups):
                drawer = _GroupDrawer(self._blocks, self._block_groups == group, self._is_target, query.evidence)
                # A group without targets matters to a posterior only in that its evidence is possible.
                is_needed = drawer.variables.size > 0 or not self.targets.size
                if is_needed and time.monotonic() < self._options.get_deadline():
                    drawer.fit_proposals(self.rng.spawn(1)[0])

                def is_group_precise(draws: toolkit.WeightedDraws, variables: Indices = drawer.variables) -> bool:
                    return is_precise(variables, draws)

                with budget.allocate_fraction(1 / (len(self.groups) - group_index)):
                    draws, converged = toolkit.collect_weighted_draws(
                        self._network.model,
                        drawer,
                        query,
                        self._options,
                        self.rng,
                        min_sample_size if is_needed else None,
                        is_group_precise,
                    )
                if is_needed:
                    self._converged &= converged
                    self._sample_sizes.append(draws.effective_sample_size)
                    yield drawer.variables, draws

    def create_answer(self, value: Any, stderr: Any = None) -> Answer:
        """Return `value` with the diagnostics of all groups."""
        sample_size = min(self._sample_sizes, default=None)
        return Answer(value, self._converged, stderr, exact=not self._sample_sizes, ess=sample_size)


class WeightingSolver:
    """Estimates marginals, joints and log Z from weighted draws, and resamples them for `Sample`."""

    def __init__(self, network: toolkit.DensityNetwork, options: Options) -> None:
        self._network = network
        self._domain = network.model.domain
        self._options = options

    def assess_cost(self, query: Any) -> Assessment:
        """Return the cost of `query`, or the reason why weights cannot express its evidence."""
        is_invalid = self._network.is_partly_deterministic & ~np.isnan(query.evidence.values)
        if is_invalid.any():
            name = self._domain.variables[int(is_invalid.argmax())]
            return Declined(f"the observed Gaussian {name!r} has an sd of 0 for only some assignments of its parents")
        draw_count = self._options.get("samples", (_MAX_INDICATOR_SD / max(self._options.tolerance, 1e-9)) ** 2)
        memory = min(_SHARD_BYTES, self._options.memory_limit)
        return Cost(_OPERATIONS_PER_VARIABLE * len(self._domain) * draw_count, memory, exact=False)

    def answer(self, query: Any) -> Answer:
        """Return the estimate for a query that `assess_cost` has accepted, with its diagnostics."""
        run = _QueryRun(self._network, query, self._options)
        is_impossible = run.log_constant + query.evidence.max_log_weight == -math.inf
        if isinstance(query, ss.queries.LogPartition):
            return Answer(-math.inf, stderr=0.0, exact=True) if is_impossible else self._estimate_log_partition(run)
        if is_impossible:
            raise query.evidence.impossible()
        if isinstance(query, ss.queries.Sample):
            return self._resample_rows(run, query.count)
        if isinstance(query, ss.queries.Marginals):
            return self._estimate_marginals(run)
        if self._domain.is_numeric[run.targets[0]]:
            return self._estimate_joint_moments(run)
        return self._estimate_joint_table(run)

    def _estimate_log_partition(self, run: _QueryRun) -> Answer:
        tolerance = self._options.tolerance * max(1, len(self._domain) / _VARIABLES_PER_TOLERANCE)

        def is_precise(_: Indices, draws: toolkit.WeightedDraws) -> bool:
            return draws.total_sums.estimate_log_partition()[1] <= tolerance / math.sqrt(len(run.groups))

        log_partition = run.log_constant
        variance = 0.0
        for _, draws in run.draw_groups(is_precise):
            group_log_partition, stderr = draws.total_sums.estimate_log_partition()
            log_partition += group_log_partition
            variance += stderr**2
        return run.create_answer(log_partition, math.sqrt(variance))

    def _estimate_marginals(self, run: _QueryRun) -> Answer:
        sizes = self._domain.sizes
        state_starts = np.zeros(len(self._domain), np.int64)
        state_starts[run.targets[1:]] = sizes[run.targets[:-1]].cumsum()
        probabilities, errors = np.zeros((2, sizes[run.targets].sum()))
        observed_targets = run.targets[~np.isnan(run.values[run.targets])]
        is_numeric = self._domain.is_numeric[observed_targets]
        labeled_targets = observed_targets[~is_numeric]
        probabilities[state_starts[labeled_targets] + run.values[labeled_targets].astype(np.int64)] = 1
        mixtures = [build_point_mixture(observed_targets[is_numeric], run.values[observed_targets[is_numeric]])]
        for variables, draws in run.draw_groups(self._has_precise_marginals):
            weights = draws.weights
            for variable, values in zip(variables.tolist(), draws.values, strict=True):
                if sizes[variable]:
                    states = slice(state_starts[variable], state_starts[variable] + sizes[variable])
                    estimates = draws.estimate_probabilities(values.astype(np.int64), sizes[variable])
                    probabilities[states], errors[states] = estimates
                    continue
                points, point_indices = np.unique(values, return_inverse=True)
                _, _, stderr = draws.estimate_moments(values[None])
                variances = np.broadcast_to(0.0, (points.size, 1))
                point_weights = np.bincount(point_indices, weights)
                mixtures.append(Mixture(np.array([variable]), point_weights, points[:, None], variances, stderr, True))
        return run.create_answer((probabilities, [mixture for mixture in mixtures if mixture.positions.size]), errors)

    def _has_precise_marginals(self, variables: Indices, draws: toolkit.WeightedDraws) -> bool:
        """Return whether every probability, every mean and the CDF at every mean is within the tolerance."""
        tolerance = self._options.tolerance
        for variable, values in zip(variables.tolist(), draws.values, strict=True):
            state_count = self._domain.sizes[variable]
            codes = values
            if not state_count:
                mean, sd, stderr = draws.estimate_moments(values[None])
                if stderr * _MAX_INDICATOR_SD > tolerance * sd:
                    return False
                codes = values > mean
            if draws.estimate_probabilities(codes.astype(np.int64), state_count or 2)[1].max() > tolerance:
                return False
        return True

    def _estimate_joint_table(self, run: _QueryRun) -> Answer:
        shape = self._domain.sizes[run.targets]

        def estimate_table(variables: Indices, draws: toolkit.WeightedDraws) -> tuple[Floats, Floats]:
            codes = self._insert_observed_rows(run, variables, draws.values).astype(np.int64)
            return draws.estimate_probabilities(np.ravel_multi_index(tuple(codes), shape), int(shape.prod()))

        def is_precise(variables: Indices, draws: toolkit.WeightedDraws) -> bool:
            return bool(estimate_table(variables, draws)[1].max() <= self._options.tolerance)

        for variables, draws in list(run.draw_groups(is_precise)):
            return run.create_answer(*estimate_table(variables, draws))
        table = np.zeros(shape)  # every target is observed
        table[tuple(run.values[run.targets].astype(np.int64))] = 1
        return run.create_answer(table.ravel())

    def _estimate_joint_moments(self, run: _QueryRun) -> Answer:
        means = run.values[run.targets]
        covariances = np.zeros((means.size, means.size))
        stderr = None
        for variables, draws in run.draw_groups(self._has_precise_marginals):
            values = self._insert_observed_rows(run, variables, draws.values)
            means, _, stderr = draws.estimate_moments(values)
            deviations = values - means[:, None]
            covariances = (deviations * draws.weights) @ deviations.T
        return run.create_answer(Mixture(run.targets, None, means[None], covariances[None], stderr), stderr)

    def _resample_rows(self, run: _QueryRun, row_count: int) -> Answer:
        rows: dict[int, Floats] = {}
        for variables, draws in run.draw_groups(lambda *_: True, _EFFECTIVE_DRAWS_PER_ROW * row_count):
            weights = draws.weights
            is_uniform = weights.min() == weights.max() and weights.size >= row_count
            draw_indices = np.arange(row_count) if is_uniform else run.rng.choice(weights.size, row_count, p=weights)
            rows.update(zip(variables.tolist(), draws.values[:, draw_indices], strict=True))
        return run.create_answer(collect_sample(self._domain, run.targets, rows, run.values, row_count))

    @staticmethod
    def _insert_observed_rows(run: _QueryRun, variables: Indices, values: Floats) -> Floats:
        """Return a row for each target: its draws if it is among the sorted `variables`, and otherwise its value."""
        rows = run.values[run.targets, None].repeat(values.shape[1], axis=1)
        is_unobserved = np.isnan(run.values[run.targets])
        rows[is_unobserved] = values[variables.searchsorted(run.targets[is_unobserved])]
        return rows
