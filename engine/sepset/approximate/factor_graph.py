"""The factor graph of a model conditioned on evidence, on which all approximate methods work."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sepset.data.evidence import Evidence
from sepset.exact.elimination_order import EliminationOrder, find_greedy_order, improve_order
from sepset.exact.reduced_model import ReducedModel
from sepset.models.array_form import ArrayForm
from sepset.runtime.budget import Budget
from sepset.utils.connected_components import label_connected_components
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.approximate.decoding import score_assignment
from sepset_kernels.approximate.factor_graph import (
    FACTOR_DTYPE,
    TABLE_MERGE_DTYPE,
    GraphArrays,
    build_incidence_lists,
    compute_log_ranges,
    find_superset_factors,
    merge_tables,
    traverse_breadth_first,
)
from sepset_kernels.exact.program import MAXIMIZED

_MAX_CONSTANT_LABEL_COUNT = 64  # each constant assignment costs a pass over the graph
_MAX_ORDER_SEARCH_VARIABLES = 50_000  # a larger graph is eliminated in index order


class FactorGraph:
    """The free variables of a model under evidence, numbered from 0, and the factors that connect them.

    A variable with one feasible state is fixed. A factor with one free variable is merged into its unary weights, and a
    factor whose scope is contained in that of another is merged into that one.

    Parameters
    ----------
    form : ArrayForm
        The array form of the model.
    evidence : Evidence
        The evidence to condition on.
    targets : sequence of int, optional
        The indices of the queried variables. If given, barren variables are dropped.

    Attributes
    ----------
    form : ArrayForm
        The array form of the model.
    evidence : Evidence
        The evidence.
    arrays : GraphArrays
        The graph as flat arrays, for kernels.
    free_variables : ndarray of int
        The index in the model of each free variable.
    factor_mask : ndarray of bool
        Which of the model's factors were not dropped.
    containing_factors : ndarray of int
        For each of the model's factors, the graph's factor that contains it, or -1 if it has under two free variables.
    log_constant : float
        The log weight of the fixed variables. It is -inf if constraint propagation proves the evidence impossible.
    has_zeros : bool
        Whether any table has a zero entry.
    """

    def __init__(self, form: ArrayForm, evidence: Evidence, targets: Sequence[int] | None = None) -> None:
        self.form = form
        self.evidence = evidence
        self._fixed_codes = np.zeros(form.sizes.size, np.int32)
        is_free, factor_mask, state_mask = self._reduce_model(targets)
        self.factor_mask: Flags = factor_mask
        self.free_variables: Indices = np.flatnonzero(is_free)
        self.arrays, log_constant = self._build_arrays(is_free)
        self.log_constant = -math.inf if state_mask is None else log_constant + self._apply_evidence(state_mask)
        self.has_zeros: bool = compute_log_ranges(self.arrays.factors, self.arrays.log_tables)

    def __len__(self) -> int:
        return self.free_variables.size

    @property
    def is_possible(self) -> bool:
        """Whether the evidence passed constraint propagation."""
        return self.log_constant > -math.inf

    @property
    def is_pairwise(self) -> bool:
        """Whether every factor has two variables."""
        return bool(self.arrays.slot_variables.size == 2 * self.arrays.factors.size)

    @cached_property
    def is_forest(self) -> bool:
        """Whether the graph has no cycles."""
        edge_count = self.arrays.slot_variables.size - self.arrays.factors.size
        return bool(edge_count < max(len(self), 1) and edge_count == len(self) - self.component_count)

    @cached_property
    def component_count(self) -> int:
        """The number of connected components."""
        return self._traverse_breadth_first(0)[1]

    @cached_property
    def log_ranges(self) -> Floats:
        """The difference between the largest and the smallest finite log value of each factor."""
        factors = self.arrays.factors
        return factors["max_log_value"] - factors["min_log_value"]  # type: ignore[no-any-return]

    @cached_property
    def model_state_starts(self) -> Indices:
        """The start of each free variable in an array over the model's states."""
        return self.evidence.domain.state_starts[self.free_variables]

    @cached_property
    def fixed_state_indices(self) -> Indices:
        """The index of each fixed variable's state in an array over the model's states."""
        if len(self) == self._fixed_codes.size:
            return np.empty(0, np.int64)
        return np.delete(self.evidence.domain.state_starts[:-1] + self._fixed_codes, self.free_variables)

    def to_model_codes(self, codes: Codes) -> Any:
        """Extend states of the free variables with those of the fixed variables.

        Parameters
        ----------
        codes : ndarray of shape (free_variable_count, ...)
            States of the free variables.

        Returns
        -------
        ndarray of shape (variable_count, ...)
            States of all the model's variables.
        """
        out = np.empty((self._fixed_codes.size, *codes.shape[1:]), get_code_dtype(self.evidence.domain.sizes))
        out.T[...] = self._fixed_codes
        out[self.free_variables] = codes
        return out

    def to_model_marginals(self, probabilities: Floats, targets: Sequence[int]) -> Floats:
        """Convert the marginals of the free variables to those of the queried variables.

        Parameters
        ----------
        probabilities : ndarray
            The concatenated marginals of the free variables.
        targets : sequence of int
            Indices of variables in the model. If it is empty, all variables are returned.

        Returns
        -------
        ndarray
            The concatenated marginals of `targets`.
        """
        marginals = probabilities
        if self.fixed_state_indices.size:
            marginals = np.zeros(self.form.state_count)
            marginals[self._free_state_indices] = probabilities
            marginals[self.fixed_state_indices] = 1
        if not targets:
            return marginals
        state_starts = self.evidence.domain.state_starts
        return np.concatenate([marginals[state_starts[target] : state_starts[target + 1]] for target in targets])

    def compute_score(self, codes: Codes) -> float:
        """Compute the log weight of an assignment, including the evidence.

        Parameters
        ----------
        codes : ndarray of shape (free_variable_count,)
            The state of each free variable.

        Returns
        -------
        float
            The log of the factor product, or -inf if the assignment is impossible.
        """
        return self.log_constant + score_assignment(self.arrays, np.array(codes, np.int32))

    def list_constant_assignments(self, max_count: int, budget: Budget) -> list[Codes]:
        """List the best assignments in which all variables have the same label.

        A variable that lacks the label takes its last state.

        Parameters
        ----------
        max_count : int
            The maximum number of assignments.
        budget : Budget
            Once it has expired, no more labels are tried.

        Returns
        -------
        list of ndarray
            Assignments of nonzero probability, in descending order of score.
        """
        last_states = self.arrays.sizes.astype(np.int32) - 1
        spaced_labels = np.linspace(0, np.median(last_states), _MAX_CONSTANT_LABEL_COUNT).astype(int).tolist()
        scores = {}
        for label in sorted({*spaced_labels, int(last_states.max())}):
            if label == 0 or not budget.is_expired:
                scores[label] = self.compute_score(np.minimum(label, last_states))
        best_labels = sorted(scores, key=lambda label: -scores[label])[:max_count]
        return [np.minimum(label, last_states) for label in best_labels if scores[label] > -math.inf]

    def sort_by_distance(self, variable: int) -> Indices:
        """Sort the free variables by their graph distance from one of them.

        Parameters
        ----------
        variable : int
            The index of a free variable.

        Returns
        -------
        ndarray of int
            All free variables in breadth-first order. Those in other components come last.
        """
        return self._traverse_breadth_first(variable)[0]

    def find_elimination_order(self, is_last: Flags | None = None, search_operations: float = 0) -> Indices:
        """Find an elimination order with small buckets.

        Parameters
        ----------
        is_last : ndarray of bool, optional
            The variables that must be eliminated after all the others.
        search_operations : float, default 0
            The operations that may be spent on improving the greedy order.

        Returns
        -------
        ndarray of int
            A permutation of the free variables.
        """
        order = np.empty(0, np.int64)
        if 0 < len(self) <= _MAX_ORDER_SEARCH_VARIABLES:
            order = find_graph_elimination_order(self.arrays, is_last, search_operations).sequence
        order = np.concatenate([order, np.delete(np.arange(len(self)), order)])
        if is_last is None:
            return order
        return order[np.argsort(is_last[order], kind="stable")]

    @cached_property
    def _free_state_indices(self) -> Indices:
        """The index of each state of each free variable in an array over the model's states."""
        arrays = self.arrays
        offsets = self.model_state_starts - arrays.state_starts[:-1]
        return np.arange(arrays.state_starts[-1]) + np.repeat(offsets, arrays.sizes)

    def _traverse_breadth_first(self, start_variable: int) -> tuple[Indices, int]:
        """Return the variables in breadth-first order, and the number of components."""
        order = np.empty(len(self), np.int64)
        component_count = traverse_breadth_first(self.arrays, int(start_variable), order, np.zeros(len(self), np.int32))
        return order, component_count

    def _reduce_model(self, targets: Sequence[int] | None) -> tuple[Flags, Flags, Flags | None]:
        """Fill `_fixed_codes`, and return masks of the free variables, the relevant factors and the feasible states.

        The last is None if the evidence is impossible.
        """
        form = self.form
        evidence = self.evidence
        if not form.has_zeros and not evidence.observed and (targets is None or form.children.max(initial=-1) < 0):
            return form.sizes > 1, np.ones(form.factor_count, np.bool_), np.ones(form.state_count, np.bool_)
        reduced_model = ReducedModel.from_evidence(form, evidence, targets)
        variables = reduced_model.variables[:-1]
        is_free = variables["is_included"] & (variables["size"] > 1)
        self._fixed_codes[~is_free] = reduced_model.feasible_states[variables["start"][~is_free]]
        state_mask = reduced_model.state_mask if reduced_model.is_feasible else None
        return is_free, reduced_model.factor_mask, state_mask

    def _build_arrays(self, is_free: Flags) -> tuple[GraphArrays, float]:
        """Return the graph of the free variables, and the log product of the factors that have none."""
        form = self.form
        free_indices = np.cumsum(is_free) - 1
        slot_factors = np.repeat(np.arange(form.factor_count), np.diff(form.scope_starts))
        is_free_slot = is_free[form.scope_variables] & self.factor_mask[slot_factors]
        arities = np.bincount(slot_factors[is_free_slot], minlength=form.factor_count)
        multivariate_factors = np.flatnonzero(arities > 1)
        slot_variables = free_indices[form.scope_variables[is_free_slot & (arities > 1)[slot_factors]]]
        sizes = form.sizes[self.free_variables]
        graph, is_retained, target_indices = _build_maximal_scopes(sizes, arities[multivariate_factors], slot_variables)
        retained_factors = multivariate_factors[is_retained]
        factors = graph.factors
        self.containing_factors: Indices = np.full(form.factor_count, -1)
        self.containing_factors[multivariate_factors] = target_indices

        # A factor keeps its table, which may be shared, unless its entries change.
        is_copied = arities[retained_factors] < np.diff(form.scope_starts)[retained_factors]
        is_copied |= np.bincount(target_indices, minlength=retained_factors.size) > 1
        is_copied |= form.has_zeros & (form.multipliers[retained_factors] <= 0)

        # One array receives the unary weights, then the constant, and then the copied tables.
        state_count = graph.state_starts[-1]
        table_stops = state_count + 1 + np.cumsum(factors["entry_count"] * is_copied)
        table_starts = table_stops - factors["entry_count"]
        log_values = np.zeros(table_stops[-1] if table_stops.size else state_count + 1)

        source_indices = np.flatnonzero(is_copied[target_indices])
        merge_targets = target_indices[source_indices]
        unary_factors = np.flatnonzero(self.factor_mask & (arities < 2))
        factor_variables = np.full(form.factor_count, len(self))  # the index `len(self)` addresses the constant
        factor_variables[slot_factors[is_free_slot]] = free_indices[form.scope_variables[is_free_slot]]
        unary_variables = factor_variables[unary_factors]
        unary_slots = graph.slot_variables.size + unary_variables
        merges = np.zeros(source_indices.size + unary_factors.size, TABLE_MERGE_DTYPE)
        merges["source_factor"] = np.concatenate([multivariate_factors[source_indices], unary_factors])
        merges["scope_start"] = np.concatenate([factors["scope_start"][merge_targets], unary_slots])
        unary_stops = unary_slots + arities[unary_factors]
        merges["scope_stop"] = np.concatenate([factors["scope_stop"][merge_targets], unary_stops])
        merges["offset"] = np.concatenate([table_starts[merge_targets], graph.state_starts[unary_variables]])
        target_variables = np.concatenate([self.free_variables[graph.slot_variables], self.free_variables])
        merge_tables(*form[:6], merges, target_variables, self._fixed_codes, log_values)

        copy_offsets = form.log_tables.size + table_starts - state_count - 1
        factors["offset"] = np.where(is_copied, copy_offsets, form.table_starts[retained_factors])
        factors["multiplier"] = np.where(is_copied, 1.0, form.multipliers[retained_factors])
        log_unaries, log_constant, copied_tables = np.split(log_values, [state_count, state_count + 1])
        log_tables = np.concatenate([form.log_tables, copied_tables]) if copied_tables.size else form.log_tables
        return graph._replace(log_unaries=log_unaries, log_tables=log_tables), log_constant.item()

    def _apply_evidence(self, state_mask: Flags) -> float:
        """Add the evidence to the unary weights, and return its log weight on the fixed variables."""
        log_unaries = self.arrays.log_unaries
        if not state_mask.all():
            log_unaries[~state_mask[self._free_state_indices]] = -np.inf
        return self._add_soft_evidence()

    def _add_soft_evidence(self) -> float:
        """Add the soft evidence to the unary weights, and return its log weight on the fixed variables."""
        log_weights = self.evidence.log_weights
        if log_weights is None:
            return 0.0
        log_unaries = self.arrays.log_unaries
        log_unaries += log_weights[self._free_state_indices]
        return float(log_weights[self.fixed_state_indices].sum())


def _build_maximal_scopes(
    sizes: Indices, arities: Indices, slot_variables: Indices
) -> tuple[GraphArrays, Flags, Indices]:
    """Build the structure of the factors whose scope no other factor contains.

    Also return a mask of those factors, and for each input factor the index in the new graph of the one containing it.
    """
    graph = build_graph_structure(sizes, arities, slot_variables)
    supersets = np.empty(arities.size, np.int64)
    find_superset_factors(graph, supersets, np.full(sizes.size, -1))
    is_retained = supersets == np.arange(supersets.size)
    if not is_retained.all():
        graph = build_graph_structure(sizes, arities[is_retained], slot_variables[np.repeat(is_retained, arities)])
    return graph, is_retained, (np.cumsum(is_retained) - 1)[supersets]


def list_slot_factors(graph: GraphArrays) -> Indices:
    """Return the index of each slot's factor."""
    return np.repeat(np.arange(graph.factors.size), graph.factors["scope_stop"] - graph.factors["scope_start"])


def label_components(
    graph: GraphArrays, is_included_factor: Flags | None = None, is_included_variable: Flags | None = None
) -> Indices:
    """Label the connected components of a factor graph.

    Parameters
    ----------
    graph : GraphArrays
        The graph.
    is_included_factor : ndarray of bool, optional
        The factors that connect their variables. By default, all do.
    is_included_variable : ndarray of bool, optional
        The variables that can be connected. Each of the others is a component by itself.

    Returns
    -------
    ndarray of int
        The index of each variable's component.
    """
    factors = list_slot_factors(graph)
    variables = graph.slot_variables
    is_included = np.ones(variables.size, np.bool_)
    if is_included_factor is not None:
        is_included &= is_included_factor[factors]
    if is_included_variable is not None:
        is_included &= is_included_variable[variables]
    factors = factors[is_included]
    variables = variables[is_included]
    edges = np.column_stack([variables[:-1], variables[1:]])[factors[:-1] == factors[1:]]
    return label_connected_components(graph.sizes.size, edges)


def to_array_form(graph: GraphArrays) -> ArrayForm:
    """Convert the factors of a graph to an array form.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.

    Returns
    -------
    ArrayForm
        A form that shares the graph's tables, and is planned as if they had no zeros.
    """
    factors = graph.factors
    scope_starts = np.append(factors["scope_start"], graph.slot_variables.size)
    table_starts = np.array(factors["offset"])
    multipliers = np.ones(factors.size)
    children = np.full(factors.size, -1)
    return ArrayForm(
        graph.sizes,
        scope_starts,
        graph.slot_variables,
        table_starts,
        graph.log_tables,
        multipliers,
        children,
        state_count=int(graph.state_starts[-1]),
        has_zeros=False,
    )


def find_graph_elimination_order(
    graph: GraphArrays, is_last: Flags | None = None, search_operations: float = 0
) -> EliminationOrder:
    """Find a greedy elimination order that ends with the variables in `is_last`, and improve it within a budget.

    The order omits the variables with one state. It is incomplete if the treewidth is too high for exact elimination.
    """
    reduced_model = ReducedModel(to_array_form(graph), None, include_all=True)
    variables = reduced_model.variables
    variables["phase"][:-1] = 0 if is_last is None else MAXIMIZED * is_last
    order = find_greedy_order(reduced_model, variables)
    if order.is_complete and search_operations > order.search_operations:
        order = improve_order(reduced_model, variables, order, min(search_operations / order.entry_count, 1))
    return order


def build_graph_structure(sizes: Indices, arities: Indices, slot_variables: Indices) -> GraphArrays:
    """Return a graph with the given state counts and concatenated scopes, whose weights and tables are still empty."""
    scope_stops = np.cumsum(arities)
    factors = np.zeros(arities.size, FACTOR_DTYPE)
    factors["scope_start"] = scope_stops - arities
    factors["scope_stop"] = scope_stops
    slot_strides, incident_slots, incident_factors = np.empty((3, slot_variables.size), np.int64)
    empty_array = np.empty(0)
    graph = GraphArrays(
        sizes=sizes,
        state_starts=np.append(0, sizes.cumsum()),
        log_unaries=empty_array,
        factors=factors,
        log_tables=empty_array,
        slot_variables=slot_variables,
        slot_strides=slot_strides,
        incidence_starts=np.zeros(sizes.size + 1, np.int64),
        incident_slots=incident_slots,
        incident_factors=incident_factors,
    )
    build_incidence_lists(graph)
    return graph
