"""Annealed importance sampling (AIS): runs from the uniform distribution to the model, whose mean weight is Z."""

import math

import numpy as np

from sepset import toolkit
from sepset.plugin import Draws, Options
from sepset_kernels.jit import Floats
from sepset_kernels.simd import LANE_COUNT
from sepset_plugins.gibbs.chains import compute_soft_penalty, select_default_moves

_MIN_RUN_COUNT = 256  # the schedule is short enough for the budget to allow this many runs
_PILOT_RUN_COUNT = 32
_TARGET_LOG_WEIGHT_VARIANCE = 1.0  # near it, a given amount of work gives the smallest error
_MIN_STEP_COUNT = 4  # added to the squared thermodynamic length, which predicts the required number of steps
_MIN_STEP_GROWTH = 2  # between two pilots
_MAX_STEP_GROWTH = 16
_MAX_TOTAL_STEP_GROWTH = 1e3  # beyond it, more steps are not expected to help
_MIN_SHARD_CODE_COUNT = 1 << 14  # amortizes the Python overhead of each step
_MAX_SHARD_REPLICA_COUNT = 64
_MAX_RELIABLE_LOG_INFLATION = 2  # above it, the pilot has too few effective runs to measure the variance


class AnnealedImportanceSampleGenerator:
    """A drawer whose draws are AIS runs. Pilot runs select the number of steps, and are discarded to avoid bias."""

    def __init__(self, context: toolkit.MCMCContext, options: Options) -> None:
        self._context = context
        self._options = options
        self._budget = options.budget()
        self._moves = select_default_moves(context, options)
        self._penalty = compute_soft_penalty(context)
        graph = context.graph
        if graph.has_zeros:  # otherwise every run could end with weight 0 until the budget is spent
            context.find_possible_state(self._budget.allocate_fraction(0.3))
        arrays = graph.arrays
        state_counts = np.add.reduceat(arrays.log_unaries > -np.inf, arrays.state_starts[:-1]) if len(graph) else 1
        self._initial_log_partition = graph.log_constant + float(np.log(state_counts).sum())
        self._step_operations = (self._moves.operations + context.site_moves.operations) / LANE_COUNT
        with self._budget.allocate_fraction(0.1) as budget:
            self._profile = context.measure_temperature_profile(self._moves, self._penalty, budget)

        self._has_completed_run = False
        if options.get("iterations"):
            self._set_step_count(options.get("iterations"))
        else:
            self._tune_step_count()
        self._has_completed_run = False  # the pilots do not count
        replica_count = min(_MIN_SHARD_CODE_COUNT // LANE_COUNT // max(len(graph), 1), _MAX_SHARD_REPLICA_COUNT)
        self.least_shard = LANE_COUNT * max(replica_count, 1)

    def draw(self, evidence: toolkit.Evidence, count: int, seed: int) -> Draws:
        """Return the final states and log weights of `count` runs, or no draws if the budget expires first."""
        graph = self._context.graph
        chains = toolkit.ChainBatch(graph, np.random.default_rng(seed), -(-count // LANE_COUNT))
        self._context.randomize_states(chains)
        log_weights = np.full((len(chains.states), LANE_COUNT), self._initial_log_partition)
        inverse_temperature = 0.0
        for temperature in self._temperatures:
            if self._budget.is_expired:
                if self._has_completed_run:
                    return Draws(np.empty((len(evidence.domain), 0), np.int32))
                temperature = 1.0  # finish in one step, so that there is at least a poor estimate
            scores, violation_counts = chains.compute_scores()
            log_weights += (1 / temperature - inverse_temperature) * (scores - self._penalty * violation_counts)
            chains.set_temperature(temperature, self._penalty)
            self._moves.run_sweeps(chains, 1)
            inverse_temperature = 1 / temperature
            if inverse_temperature == 1:
                break
        self._has_completed_run = True
        if graph.has_zeros:
            _, violation_counts = chains.compute_scores()
            log_weights[violation_counts > 0] = -np.inf
        return Draws(graph.to_model_codes(chains.get_codes()[:, :count]), log_weights.ravel()[:count])

    def posterior_weights(self, seed: int) -> Floats:
        """Return the log weights of reverse runs, which start in modes that forward runs may never enter."""
        budget = self._options.budget()
        with budget.allocate_fraction(0.3):
            codes = toolkit.sample_posterior_states(self._context, seed, _PILOT_RUN_COUNT)
        chains = toolkit.ChainBatch.from_codes(self._context.graph, np.random.default_rng(seed), codes)
        log_weights = np.full((len(chains.states), LANE_COUNT), self._initial_log_partition)
        increments = np.diff(1 / self._temperatures, prepend=0)
        for temperature, increment in zip(self._temperatures[::-1], increments[::-1], strict=True):
            if self._budget.is_expired:
                return np.empty(0)
            chains.set_temperature(temperature, self._penalty)
            self._moves.run_sweeps(chains, 1)
            scores, violation_counts = chains.compute_scores()
            log_weights += increment * (scores - self._penalty * violation_counts)
        budget.spend_operations(log_weights.size * self.operations)
        return log_weights.ravel()

    def _tune_step_count(self) -> None:
        """Lengthen the schedule until the log weights of a pilot vary little enough, or the budget allows no more."""
        max_step_count = self._budget.remaining_operations / _MIN_RUN_COUNT / self._step_operations
        predicted_step_count = self._profile.thermodynamic_lengths[-1] ** 2 + _MIN_STEP_COUNT
        self._set_step_count(min(predicted_step_count, max_step_count))
        while self._step_count < int(max_step_count):
            pilot = self.draw(self._context.graph.evidence, _PILOT_RUN_COUNT, seed=self._step_count)
            variance = _estimate_log_weight_variance(pilot)
            self._budget.spend_operations(_PILOT_RUN_COUNT * self.operations)
            if variance <= _TARGET_LOG_WEIGHT_VARIANCE:
                break
            if self._step_count > _MAX_TOTAL_STEP_GROWTH * predicted_step_count:
                break
            growth_factor = min(max(variance, _MIN_STEP_GROWTH), _MAX_STEP_GROWTH)
            self._set_step_count(min(self._step_count * growth_factor, max_step_count))

    def _set_step_count(self, step_count: float) -> None:
        """Set the temperature schedule, and the cost of one run."""
        self._step_count = max(int(step_count), 1)
        self._temperatures = self._profile.compute_temperatures(self._step_count)[1:]
        self.operations = (self._step_count + 1) * self._step_operations


def _estimate_log_weight_variance(pilot: Draws) -> float:
    """Return the variance of the log weights that the effective sample size implies.

    Unlike the sample variance, it is insensitive to a few runs of negligible weight, which barely affect the estimate.
    """
    if pilot.log_weights is None:
        return math.inf
    log_weights = pilot.log_weights[pilot.log_weights > -np.inf]
    if log_weights.size < 2:
        return math.inf
    weights = np.exp(log_weights - log_weights.max())
    log_inflation = math.log(_PILOT_RUN_COUNT * (weights @ weights) / weights.sum() ** 2)
    if log_inflation < _MAX_RELIABLE_LOG_INFLATION:
        return log_inflation
    return max(log_inflation, float(log_weights.var()))
