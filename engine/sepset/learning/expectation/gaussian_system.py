"""The linear Gaussian equations of rows with missing values, assembled into one sparse system.

The unknowns are the missing continuous values. They connect a row's equations into blocks. A block has one mixture
component for each assignment of the missing discrete parents of its equations. Each component has a copy of each
equation, and a column for each unknown.
"""

import math

import numpy as np

from sepset.approximate.factor_graph import build_graph_structure
from sepset.data.training_data import TrainingData
from sepset.errors import TooCostly
from sepset.exact.sparse_qr import compute_sparsity_pattern, find_fill_reducing_order
from sepset.learning.expectation.counting import compute_start_offsets, concatenate_ranges
from sepset.learning.expectation.per_row_elimination import ConditionedFactors, MissingValueIndex
from sepset.utils.connected_components import label_connected_components
from sepset.utils.typing import Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.exact.sparse_qr import EQUATION_DTYPE, TERM_DTYPE, VARIANCES_BY_RECURSION, EquationSystem

_PLANNING_BYTES_PER_COPY = 300
_BYTES_PER_NONZERO = 32
_MAX_UNORDERED_UNKNOWNS = 24  # in blocks up to this size, the column order does not matter
_MAX_LOG10_COMPONENTS = 30  # prevents overflow in the memory estimate


class GaussianSystemBuilder:
    """Builds the sparse system of some rows, and the factors through which it informs their missing discrete values."""

    def __init__(
        self, gaussian_graph: GraphArrays, data: TrainingData, missing_values: MissingValueIndex, memory_limit: float
    ) -> None:
        self._memory_limit = memory_limit
        self._equations, row_indices, factor_indices = missing_values.condition_graph(gaussian_graph)
        self._collect_terms(gaussian_graph, data, missing_values, row_indices, factor_indices)
        edges = np.stack([self._referencing_equations, self._defining_equations], axis=1)
        self._equation_blocks = label_connected_components(row_indices.size, edges)
        self._block_count = self._equation_blocks.max(initial=-1) + 1
        self._collect_discrete_parents(gaussian_graph.sizes[missing_values.variables], missing_values.discrete_count)
        self._component_starts = compute_start_offsets(self._component_counts)
        self.fixed_weights = np.zeros(self._component_counts.sum())
        """For each component, the weight of its row if its block has no other component, and otherwise 0."""
        has_one_component = self._component_counts[self._equation_blocks] == 1
        first_components = self._component_starts[self._equation_blocks]
        self.fixed_weights[first_components] = data.weights[row_indices] * has_one_component

    def build_likelihood_factors(self, offset: int) -> ConditionedFactors:
        """Return a factor on each block's missing discrete parents, given the `offset` of the log-likelihoods."""
        has_parents = self._parent_counts > 0
        table_starts = offset + self._component_starts[has_parents]
        return ConditionedFactors(table_starts, self._parent_counts[has_parents], self._parents, self._parent_strides)

    def build_system(self) -> tuple[EquationSystem, int, Indices, Indices]:
        """Build the system, with a copy of each equation for each component of its block.

        Returns
        -------
        system : EquationSystem
            The copies, of which those with unknowns come first.
        coupled_count : int
            The number of copies with unknowns.
        equation_components, column_components : ndarray
            The component of each copy and of each column.
        """
        copy_counts = self._component_counts[self._equation_blocks]
        source_equations = np.arange(copy_counts.size).repeat(copy_counts)
        local_components = concatenate_ranges(0, copy_counts)
        copy_blocks = self._equation_blocks[source_equations]
        terms, unknown_counts = self._assign_columns()
        column_count = int(unknown_counts @ self._component_counts)

        # The copies of an equation without unknowns share its terms. The others get separate terms, which come first.
        coupled_indices = np.flatnonzero(unknown_counts[copy_blocks])
        term_counts = self._term_counts[source_equations]
        term_starts = compute_start_offsets(self._term_counts)[source_equations]
        coupled_term_counts = term_counts[coupled_indices]
        coupled_terms = terms[concatenate_ranges(term_starts[coupled_indices], coupled_term_counts)]
        column_shifts = (local_components * unknown_counts[copy_blocks])[coupled_indices]
        coupled_terms["column"] += (coupled_terms["column"] >= 0) * column_shifts.repeat(coupled_term_counts)
        term_starts += coupled_terms.size
        term_starts[coupled_indices] = compute_start_offsets(coupled_term_counts)

        term_columns = coupled_terms["column"]
        leading_columns = np.full(source_equations.size, column_count)
        leading_columns[coupled_indices] = np.minimum.reduceat(
            np.where(term_columns < 0, column_count, term_columns), term_starts[coupled_indices]
        )
        max_nonzeros = self._memory_limit / _BYTES_PER_NONZERO
        pattern = compute_sparsity_pattern(
            term_columns, leading_columns[coupled_indices].repeat(coupled_term_counts), column_count, 0, max_nonzeros
        )
        if pattern is None:
            raise TooCostly("The missing continuous values of a row are too densely connected for memory_limit.")

        order = np.argsort(leading_columns, kind="stable")
        equations = np.zeros(source_equations.size, EQUATION_DTYPE)
        equations["scope_start"] = term_starts[order]
        equations["scope_stop"] = (term_starts + term_counts)[order]
        equations["offset"] = self._compute_parameter_offsets(source_equations, local_components)[order]
        has_shared_terms = coupled_indices.size < source_equations.size
        terms = np.append(coupled_terms, terms) if has_shared_terms else coupled_terms
        column_sources = np.full(column_count, -1)
        system = EquationSystem(
            equations, terms, np.empty(0), *pattern, column_sources, np.zeros(1, np.int64), VARIANCES_BY_RECURSION
        )
        equation_components = (self._component_starts[copy_blocks] + local_components)[order]
        columns_per_component = unknown_counts.repeat(self._component_counts)
        column_components = np.arange(self._component_counts.sum()).repeat(columns_per_component)
        return system, coupled_indices.size, equation_components, column_components

    def _collect_terms(
        self,
        graph: GraphArrays,
        data: TrainingData,
        missing_values: MissingValueIndex,
        row_indices: Indices,
        factor_indices: Indices,
    ) -> None:
        """List the continuous variables of each equation. An unknown is identified by the equation that defines it."""
        scope_starts = graph.factors["scope_start"][factor_indices]
        arities = graph.factors["scope_stop"][factor_indices] - scope_starts
        variables = graph.slot_variables[concatenate_ranges(scope_starts, arities)]
        is_continuous = data.value_indices[variables] >= 0
        term_equations = np.arange(row_indices.size).repeat(arities)[is_continuous]
        variables = variables[is_continuous]
        term_rows = row_indices[term_equations]
        missing_indices = missing_values.get_indices(term_rows, variables)
        self._term_counts = np.bincount(term_equations, minlength=row_indices.size)
        # For an observed term, its index in the flattened `data.values`.
        self._sources = np.where(missing_indices < 0, data.value_indices[variables] * data.weights.size + term_rows, -1)

        child_missing_indices = missing_indices[self._term_counts.cumsum() - 1]
        is_child_missing = child_missing_indices >= 0
        equation_by_unknown = np.empty(missing_values.variables.size, np.int64)
        equation_by_unknown[child_missing_indices[is_child_missing]] = np.flatnonzero(is_child_missing)
        is_unknown = missing_indices >= 0
        self._referencing_equations = term_equations[is_unknown]
        self._defining_equations = equation_by_unknown[missing_indices[is_unknown]]

    def _collect_discrete_parents(self, sizes: Indices, discrete_count: int) -> None:
        """List the missing discrete parents of each block, and locate those of each equation in that list."""
        equations = self._equations
        self._is_discrete_slot = equations.variables < discrete_count
        self._slot_equations = np.arange(self._equation_blocks.size).repeat(equations.arities)[self._is_discrete_slot]
        keys = self._equation_blocks[self._slot_equations] * sizes.size + equations.variables[self._is_discrete_slot]
        keys, self._slot_parent_indices = np.unique(keys, return_inverse=True)
        parent_blocks, self._parents = np.divmod(keys, max(sizes.size, 1))
        self._parent_counts = np.bincount(parent_blocks, minlength=self._block_count)
        self._parent_sizes = sizes[self._parents]

        log10_component_counts = np.bincount(parent_blocks, np.log10(self._parent_sizes), self._block_count)
        copy_count = np.sum(10 ** np.minimum(log10_component_counts, _MAX_LOG10_COMPONENTS)[self._equation_blocks])
        if copy_count * _PLANNING_BYTES_PER_COPY > self._memory_limit:
            raise TooCostly(
                f"A row has a mixture of about 1e{math.floor(log10_component_counts.max())} components, from the "
                "missing discrete parents of continuous variables that depend on each other. Observe more variables, "
                "or raise memory_limit."
            )
        graph = build_graph_structure(sizes, self._parent_counts, self._parents)
        self._parent_strides = graph.slot_strides
        self._component_counts = np.array(graph.factors["entry_count"])

    def _compute_parameter_offsets(self, source_equations: Indices, local_components: Indices) -> Indices:
        """Return the offset of the regression parameters that each copy of an equation uses."""
        slot_counts = np.bincount(self._slot_equations, minlength=self._equation_blocks.size)
        slots = concatenate_ranges(compute_start_offsets(slot_counts)[source_equations], slot_counts[source_equations])
        slot_copies = np.arange(source_equations.size).repeat(slot_counts[source_equations])
        states = local_components[slot_copies] // self._parent_strides[self._slot_parent_indices][slots]
        states %= self._parent_sizes[self._slot_parent_indices][slots]
        table_strides = self._equations.strides[self._is_discrete_slot][slots]
        shifts = np.bincount(slot_copies, states * table_strides, source_equations.size)
        return self._equations.table_starts[source_equations] + shifts.astype(np.int64)

    def _assign_columns(self) -> tuple[np.ndarray, Indices]:
        """Return the terms of each block's first component, in a fill-reducing order, and its number of unknowns."""
        blocks = self._equation_blocks
        defines_unknown = np.bincount(self._defining_equations, minlength=blocks.size) > 0
        unknown_counts = np.bincount(blocks[defines_unknown], minlength=self._block_count)
        order = np.arange(blocks.size)[::-1]
        if unknown_counts.max(initial=0) > _MAX_UNORDERED_UNKNOWNS:
            is_parent_term = self._referencing_equations != self._defining_equations
            order = find_fill_reducing_order(
                blocks.size, self._referencing_equations[is_parent_term], self._defining_equations[is_parent_term]
            )
        order = order[defines_unknown[order]]
        order = order[np.argsort(blocks[order], kind="stable")]
        column_starts = compute_start_offsets(unknown_counts * self._component_counts)
        columns = np.empty(blocks.size, np.int64)
        columns[order] = concatenate_ranges(column_starts, unknown_counts)
        terms = np.zeros(self._sources.size, TERM_DTYPE)
        terms["source"] = self._sources
        terms["column"] = -1
        terms["column"][self._sources < 0] = columns[self._defining_equations]
        return terms, unknown_counts
