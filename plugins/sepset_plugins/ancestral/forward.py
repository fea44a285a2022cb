"""Forward sampling for one query: likelihood weighting, or exact draws that extend those of an exact backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Draws
from sepset_kernels.approximate.ancestral import (
    MAX_BLOCK_DRAW_COUNT,
    PREFILLED_CODE,
    STEP_DTYPE,
    SamplingSteps,
    draw_ancestral_samples,
    fill_cumulative_tables,
    list_ancestors,
)
from sepset_kernels.jit import Floats, Indices
from sepset_kernels.simd import LANE_COUNT

_MAX_BLOCK_CODE_COUNT = 1 << 20  # limits the memory of one block of draws
_MIN_POSTERIOR_SHARD_DRAWS = 1024  # amortizes the exact plan that each shard runs
_MAX_POSTERIOR_STATE_COUNT = 512  # for `posterior_weights`
_OPERATIONS_PER_STEP = 2.0
_OPERATIONS_PER_DRAW = 20


class ForwardSampleGenerator:
    """Likelihood weighting that draws only the targets, the observed variables and their ancestors."""

    def __init__(
        self, form: toolkit.ArrayForm, evidence: toolkit.Evidence, targets: Sequence[int] | None, memory_limit: float
    ) -> None:
        self._form = form
        self._evidence = evidence
        self._memory_limit = memory_limit
        self._code_dtype = toolkit.get_code_dtype(form.sizes)
        variable_count = form.sizes.size
        observed_variables = np.array(evidence.observed, np.int64)
        self.variables = np.arange(variable_count) if targets is None else np.array(targets or [0], np.int64)
        variable_factors = np.argsort(form.children)
        order = _sort_ancestors(form, variable_factors, np.concatenate([observed_variables, self.variables]))
        step_factors = variable_factors[order]
        self._order = order
        self._steps = _build_steps(form, order, step_factors)

        step_indices = np.empty(variable_count, np.int64)
        step_indices[order] = np.arange(order.size)
        records = self._steps.records
        records["code"] = evidence.codes[order]
        records["has_evidence"][step_indices[observed_variables]] = True
        records["output_row"] = -1
        records["output_row"][step_indices[self.variables]] = np.arange(self.variables.size)
        self._steps.parents[:] = step_indices[self._steps.parents]

        table_starts = form.table_starts[step_factors]
        state_starts = evidence.domain.state_starts[order]
        log_likelihoods = _compute_log_likelihoods(evidence)
        self.log_bound = fill_cumulative_tables(
            self._steps, form.log_tables, table_starts, log_likelihoods, state_starts
        )
        self.operations = _OPERATIONS_PER_STEP * order.size + _OPERATIONS_PER_DRAW

    def draw(self, evidence: toolkit.Evidence, count: int, seed: int) -> Draws:
        """Return `count` weighted draws of `variables`."""
        return self._fill_draws(np.empty((self.variables.size, count), self._code_dtype), seed)

    def _fill_draws(self, codes: Any, seed: int) -> Draws:
        """Sample the rows of `codes` that are not prefilled, and return it with the log weights."""
        draw_count = codes.shape[1]
        step_count = self._steps.records.size
        vector_count = min(
            MAX_BLOCK_DRAW_COUNT // LANE_COUNT,
            -(-draw_count // LANE_COUNT),
            _MAX_BLOCK_CODE_COUNT // LANE_COUNT // step_count,
        )
        block_size = LANE_COUNT * max(vector_count, 1)
        log_weights = np.zeros(draw_count + block_size)
        generator_state = toolkit.create_generator_state(np.random.default_rng(seed))
        scratch = np.empty((step_count + 1, block_size), np.int32)
        draw_ancestral_samples(self._steps, generator_state, scratch[1:], scratch[0], codes, log_weights)
        return Draws(codes, log_weights[:draw_count])

    def posterior_weights(self, seed: int) -> Floats:
        """Return the log weights that states from short Markov chains would have as draws."""
        graph = toolkit.FactorGraph(self._form, self._evidence, ())
        records, parents, strides, tables = self._steps
        state_count = max(min(_MAX_BLOCK_CODE_COUNT // (records.size + parents.size), _MAX_POSTERIOR_STATE_COUNT), 1)
        context = toolkit.MCMCContext(graph, self._memory_limit)
        codes = graph.to_model_codes(toolkit.sample_posterior_states(context, seed, state_count))
        cumulative_offsets = np.zeros((parents.size + 1, codes.shape[1]), np.int64)
        np.cumsum(codes[self._order[parents]] * strides[:, None], axis=0, out=cumulative_offsets[1:])
        observed_steps = records[records["has_evidence"]]
        row_offsets = (
            cumulative_offsets[observed_steps["scope_stop"]] - cumulative_offsets[observed_steps["scope_start"]]
        )
        # The last entry of a table row is its log weight.
        first_weight_indices = observed_steps["offset"] + observed_steps["state_count"] - 1
        return tables[first_weight_indices[:, None] + row_offsets].sum(axis=0)  # type: ignore[no-any-return]


class PosteriorSampleGenerator(ForwardSampleGenerator):
    """Exact posterior draws: an exact backend draws the ancestors of the evidence, and forward sampling the rest."""

    def __init__(
        self, exact_solver: toolkit.SubquerySolver, evidence: toolkit.Evidence, targets: Sequence[int] | None
    ) -> None:
        form = exact_solver.model.arrays
        self._exact_solver = exact_solver
        self._ancestor_query = build_ancestor_query(form, evidence, 0)
        ancestors = self._ancestor_query.targets
        variables = np.arange(form.sizes.size) if targets is None else np.union1d(targets, ancestors)
        super().__init__(form, toolkit.Evidence(evidence.domain), variables.tolist(), 0)
        self._steps.records["code"][np.isin(self._order, ancestors)] = PREFILLED_CODE
        self.least_shard = _MIN_POSTERIOR_SHARD_DRAWS

    def draw(self, evidence: toolkit.Evidence, count: int, seed: int) -> Draws:
        """Return `count` unweighted draws of `variables`."""
        ancestor_seed, forward_seed = np.random.default_rng(seed).integers(2**62, size=2).tolist()
        ancestors = self._ancestor_query.targets
        ancestor_codes = self._exact_solver.answer(self._ancestor_query.replace(count=count, seed=ancestor_seed)).value
        codes = np.empty((self.variables.size, count), self._code_dtype)
        codes[self.variables.searchsorted(ancestors)] = [ancestor_codes[ancestor] for ancestor in ancestors]
        return Draws(self._fill_draws(codes, forward_seed).codes)


def build_ancestor_query(form: toolkit.ArrayForm, evidence: toolkit.Evidence, draw_count: int) -> ss.queries.Sample:
    """Return the query for `draw_count` draws of the observed variables and their ancestors."""
    observed_variables = np.array(evidence.observed, np.int64)
    ancestors = np.sort(_sort_ancestors(form, np.argsort(form.children), observed_variables))
    return ss.queries.Sample(draw_count, evidence).replace(targets=tuple(ancestors.tolist()))


def _sort_ancestors(form: toolkit.ArrayForm, variable_factors: Indices, roots: Indices) -> Indices:
    """Return `roots` and their ancestors in topological order."""
    order = np.empty(variable_factors.size, np.int64)
    stack = np.empty(2 * form.scope_variables.size + 1, np.int64)
    ancestor_count = list_ancestors(
        form.scope_starts, form.scope_variables, variable_factors.copy(), roots, stack, order
    )
    return order[:ancestor_count]


def _build_steps(form: toolkit.ArrayForm, order: Indices, factors: Indices) -> SamplingSteps:
    """Lay out a step for each variable in `order`. The tables are unfilled, and the parents are model indices."""
    scope_starts = form.scope_starts[factors]
    parent_counts = form.scope_starts[factors + 1] - scope_starts - 1
    records = np.zeros(order.size, STEP_DTYPE)
    records["state_count"] = form.sizes[order]
    records["scope_stop"] = parent_counts.cumsum()
    records["scope_start"] = records["scope_stop"] - parent_counts
    slot_offsets = np.repeat(scope_starts - records["scope_start"], parent_counts)
    parents = form.scope_variables[np.arange(parent_counts.sum()) + slot_offsets]

    # The strides accumulate from each variable's last parent to its first.
    strides = np.empty(parents.size, np.int64)
    entry_counts = form.sizes[order]
    for distance_from_end in range(1, parent_counts.max() + 1):
        step_indices = np.flatnonzero(parent_counts >= distance_from_end)
        slots = records["scope_stop"][step_indices] - distance_from_end
        strides[slots] = entry_counts[step_indices]
        entry_counts[step_indices] *= form.sizes[parents[slots]]
    records["offset"] = entry_counts.cumsum() - entry_counts
    return SamplingSteps(records, parents, strides, np.empty(entry_counts.sum()))


def _compute_log_likelihoods(evidence: toolkit.Evidence) -> Floats:
    """Return the log likelihood of every state, combining hard and soft evidence."""
    domain = evidence.domain
    is_observed = evidence.codes >= 0
    log_likelihoods: Floats = np.repeat(np.where(is_observed, -np.inf, 0.0), domain.sizes)
    log_likelihoods[domain.state_starts[:-1][is_observed] + evidence.codes[is_observed]] = 0
    if evidence.log_weights is None:
        return log_likelihoods
    return log_likelihoods + evidence.log_weights
