"""A Bayesian network's parameters as flat arrays of dense tables.

The members of a plate share one table. A noisy-OR or noisy-MAX is factorized into small tables over auxiliary
variables.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import ModelError, Unsupported
from sepset.learning.expectation.counting import build_table_graph, compute_start_offsets, concatenate_ranges
from sepset.learning.expectation.regression import RegressionLayout
from sepset.models.bayesian import BayesianNetwork
from sepset.models.causal_independence import CompactConditional, build_max_table
from sepset.models.conditional import RenamedConditional
from sepset.models.cpt import CPT
from sepset.models.gaussian import Gaussian
from sepset.models.plates import map_conditionals
from sepset.models.table_validation import squeeze_shape
from sepset.plugin import FitSettings
from sepset.utils.typing import Flags, Floats, Indices, Labels
from sepset_kernels.approximate.factor_graph import GraphArrays


class _ParameterTable(NamedTuple):
    """One dense table of a conditional."""

    values: Floats
    """(table_row_count, width): probabilities, or a Gaussian's intercept, sd and weights."""
    is_free: Any
    """Whether each row is learned, or one bool for all rows."""
    prior: Any
    """Pseudo-counts that broadcast to `values`."""


class _FactorScopes(NamedTuple):
    """The scopes and table offsets of some factors."""

    arities: Indices
    """(factor_count,)."""
    scope_variables: Indices
    """(slot_count,)."""
    table_starts: Indices
    """(factor_count,)."""


class TiedTables:
    """The flat parameter arrays of a Bayesian network, and the factor graphs that index them.

    The discrete tables are concatenated in `probabilities`, which `discrete_graph` indexes. The Gaussians' tables are
    concatenated in `gaussian_parameters`, which `gaussian_graph` indexes. Auxiliary variables follow the model's.

    Parameters
    ----------
    model : BayesianNetwork
        The network. Each conditional must be built in, or be fixed and have a table.
    settings : FitSettings
        The settings of the fit, of which `fixed` and `prior` are used.
    """

    def __init__(self, model: BayesianNetwork, settings: FitSettings) -> None:
        self.model = model
        network = model.network_arrays
        self._conditionals = [
            conditional.shared if isinstance(conditional, RenamedConditional) else conditional
            for conditional in network.conditionals
        ]
        self._is_free_conditional = np.ones(len(self._conditionals), np.bool_)
        self._is_free_conditional[network.conditional_indices[list(settings.fixed)]] = False
        priors = assign_table_priors(settings.prior, model.domain, network.conditional_indices, len(self._conditionals))
        self._tables = [self._build_tables(index, prior) for index, prior in enumerate(priors)]

        is_discrete = np.array([bool(conditional.states) for conditional in self._conditionals])
        entry_counts = np.array([sum(table.values.size for table in tables) for tables in self._tables])
        discrete_stops = (entry_counts * is_discrete).cumsum()
        gaussian_stops = (entry_counts * ~is_discrete).cumsum()
        self.table_starts: Indices = np.where(is_discrete, discrete_stops, gaussian_stops) - entry_counts
        """The offset of each conditional in `probabilities` or `gaussian_parameters`."""

        discrete_tables = [table for index in np.flatnonzero(is_discrete) for table in self._tables[index]]
        self.probabilities, self._row_widths, self.is_free_probability = _flatten_tables(discrete_tables)
        self._row_starts = compute_start_offsets(self._row_widths)
        self.pseudo_counts = _flatten_pseudo_counts(discrete_tables) * self.is_free_probability

        gaussian_tables = [table for index in np.flatnonzero(~is_discrete) for table in self._tables[index]]
        self.gaussian_parameters, widths, self.is_free_gaussian_parameter = _flatten_tables(gaussian_tables)
        self.regressions = RegressionLayout(compute_start_offsets(widths), widths)
        self.cell_starts: Indices = np.cumsum([0, *(len(table.values) for table in gaussian_tables)])
        """The index of each Gaussian conditional's first regression, followed by the number of regressions."""
        self.prior_strengths: Floats = np.array([table.prior * table.is_free for table in gaussian_tables], np.float64)
        """For each Gaussian conditional, its `prior`, or 0 if it is fixed."""

        self.discrete_graph = self._build_discrete_graph(is_discrete)
        self.gaussian_graph = self._build_gaussian_graph(is_discrete)

    def compute_row_totals(self, entries: Floats) -> Floats:
        """Sum values within each row of the discrete tables.

        Parameters
        ----------
        entries : ndarray of shape (table_entry_count,)
            A value for each entry.

        Returns
        -------
        ndarray of shape (table_entry_count,)
            For each entry, the sum over its row.
        """
        return np.add.reduceat(entries, self._row_starts).repeat(self._row_widths)

    def normalize_rows(self, counts: Floats) -> Floats:
        """Convert counts to probabilities.

        Parameters
        ----------
        counts : ndarray of shape (table_entry_count,)
            A non-negative count for each entry.

        Returns
        -------
        ndarray of shape (table_entry_count,)
            The probabilities. An all-zero row becomes uniform, and a fixed row keeps its values.
        """
        counts = np.where(self.compute_row_totals(counts) > 0, counts, 1.0)
        return np.where(self.is_free_probability, counts / self.compute_row_totals(counts), self.probabilities)

    def build_model(self, probabilities: Floats, gaussian_parameters: Floats) -> BayesianNetwork:
        """Build a network of the same form as `model` with other parameters.

        Parameters
        ----------
        probabilities, gaussian_parameters : ndarray
            The parameters, in the layout of the attributes of those names.

        Returns
        -------
        BayesianNetwork
            The new network, which shares the fixed conditionals.
        """
        network = self.model.network_arrays
        replacements = {}
        for index in np.flatnonzero(self._is_free_conditional).tolist():
            shared_conditional = self._conditionals[index]
            parameters = probabilities if shared_conditional.states else gaussian_parameters
            tables = []
            table_start = self.table_starts[index]
            for table in self._tables[index]:
                table_stop = table_start + table.values.size
                tables.append(parameters[table_start:table_stop].reshape(table.values.shape))
                table_start = table_stop
            conditional = network.conditionals[index]
            replacements[id(conditional)] = _rebuild_conditional(
                shared_conditional, conditional, network.parent_states[index], tables
            )
        declarations = map_conditionals(
            self.model.declarations, lambda conditional, _: replacements.get(id(conditional), conditional)
        )
        return BayesianNetwork(declarations)

    def _build_tables(self, conditional_index: int, prior: Any) -> list[_ParameterTable]:
        """Return the table of a conditional; or for a noisy-MAX, those of its leak, its parents and the maximum."""
        conditional = self._conditionals[conditional_index]
        parent_states = self.model.network_arrays.parent_states[conditional_index]
        is_free = self._is_free_conditional[conditional_index]
        name = self.model.network_arrays.conditionals[conditional_index].variable
        if np.ndim(prior) and (isinstance(conditional, CompactConditional) or not conditional.states):
            raise ModelError(
                f"The prior of {name!r} must be one number, since it has no probability table, but it has shape "
                f"{np.shape(prior)}."
            )
        if isinstance(conditional, CompactConditional):
            leak, effects = conditional.build_effect_tables(parent_states)
            tables = [_ParameterTable(leak[None], is_free, prior)]
            for effect, is_active in zip(effects, conditional.find_active_states(parent_states), strict=True):
                tables.append(_ParameterTable(effect, np.array(is_active) & is_free, prior))
            max_table = build_max_table(leak.size, conditional.highest_first).reshape(-1, leak.size)
            tables.append(_ParameterTable(max_table, False, 0.0))
            return tables
        if type(conditional) in (CPT, Gaussian):
            values = conditional.tabulate(parent_states)
        elif is_free:
            raise Unsupported(
                f"{name!r} is a {type(conditional).__name__}, whose parameters fit does not know. "
                "List it in fixed=, or replace it with a CPT or a Gaussian."
            )
        else:
            values = self.model.tables[conditional_index]
        shape = [*map(len, parent_states), len(conditional.states)]
        return [_ParameterTable(values, is_free, reshape_prior(prior, name, shape))]

    def _collect_scopes(self, conditional_mask: Flags) -> _FactorScopes:
        """Return one factor for each variable whose conditional `conditional_mask` selects."""
        network = self.model.network_arrays
        variables = np.flatnonzero(conditional_mask[network.conditional_indices])
        arities = np.diff(network.scope_starts)[variables]
        scope_variables = network.scope_variables[concatenate_ranges(network.scope_starts[variables], arities)]
        return _FactorScopes(arities, scope_variables, self.table_starts[network.conditional_indices[variables]])

    def _build_discrete_graph(self, is_discrete: Flags) -> GraphArrays:
        network = self.model.network_arrays
        conditional_indices = network.conditional_indices
        is_compact = np.array([isinstance(conditional, CompactConditional) for conditional in self._conditionals])
        scope_groups = [self._collect_scopes(is_discrete & ~is_compact)]
        size_groups = [np.maximum(self.model.domain.sizes, 1)]
        order = np.argsort(conditional_indices, kind="stable") if is_compact.any() else conditional_indices
        variable_count = len(self.model.domain)
        for index in np.flatnonzero(is_compact).tolist():
            members = find_conditional_members(conditional_indices, order, index)
            tables = self._tables[index]
            scopes = network.scope_variables[network.scope_starts[members, None] + np.arange(len(tables) - 1)]
            table_starts = self.table_starts[index] + np.cumsum([0, *(table.values.size for table in tables[:-1])])
            scope_groups += _factorize_noisy_max(scopes, table_starts, variable_count)
            auxiliary_count = 2 * scopes[:, 1:].size
            size_groups.append(np.full(auxiliary_count, len(self._conditionals[index].states)))
            variable_count += auxiliary_count
        arities, scope_variables, table_starts = map(np.concatenate, zip(*scope_groups, strict=True))
        sizes = np.concatenate(size_groups)
        return build_table_graph(sizes, arities, scope_variables, table_starts, self.probabilities.size)

    def _build_gaussian_graph(self, is_discrete: Flags) -> GraphArrays:
        """Build the Gaussians' factors, whose strides step from one regression's parameters to the next one's."""
        conditional_indices = self.model.network_arrays.conditional_indices
        arities, scope_variables, table_starts = self._collect_scopes(~is_discrete)
        graph = build_table_graph(
            self.discrete_graph.sizes, arities, scope_variables, table_starts, self.gaussian_parameters.size
        )
        conditional_widths = np.array([tables[0].values.shape[1] for tables in self._tables])
        factor_widths = conditional_widths[conditional_indices[~is_discrete[conditional_indices]]]
        graph.slot_strides[:] *= factor_widths.repeat(arities)
        graph.factors["entry_count"] *= factor_widths
        return graph


def find_conditional_members(conditional_indices: Indices, order: Indices, conditional_index: int) -> Indices:
    """Find the variables that share one conditional.

    Parameters
    ----------
    conditional_indices : ndarray of shape (variable_count,)
        The index of each variable's conditional.
    order : ndarray of shape (variable_count,)
        A permutation that sorts `conditional_indices`.
    conditional_index : int
        The conditional.

    Returns
    -------
    ndarray
        The indices of its variables.
    """
    start, stop = conditional_indices.searchsorted([conditional_index, conditional_index + 1], sorter=order)
    return order[start:stop]


def assign_table_priors(prior: Any, domain: Domain, table_indices: Indices, table_count: int) -> list[Any]:
    """Select the prior of each table.

    Parameters
    ----------
    prior : float or dict
        One prior, or priors by variable name, with 1 for the other variables.
    domain : Domain
        The variables.
    table_indices : ndarray of shape (variable_count,)
        The table of each variable.
    table_count : int
        The number of tables.

    Returns
    -------
    list
        A number or an array for each table.
    """
    if not isinstance(prior, Mapping):
        return [prior] * table_count
    priors = [1.0] * table_count
    for name, variable_prior in prior.items():
        variables = list(domain.get_indices(name))
        for table_index in np.unique(table_indices[variables]).tolist():
            priors[table_index] = variable_prior
    return priors


def reshape_prior(prior: Any, name: Any, shape: list[int]) -> Any:
    """Reshape the pseudo-counts of a table, or raise `ModelError` if they do not fit it.

    Parameters
    ----------
    prior : float or ndarray
        One pseudo-count, a row of them, or a table.
    name : str or int
        The variable, for the error message.
    shape : list of int
        The number of states of each parent, and then of the variable.

    Returns
    -------
    float or ndarray
        A number, or an array of shape (1, state_count) or (row_count, state_count).
    """
    prior_shape = squeeze_shape(np.shape(prior))
    if not prior_shape:
        return float(np.sum(prior))
    state_count = shape[-1]
    row_count = int(np.prod(shape[:-1]))
    valid_shapes = (tuple(shape), (row_count, state_count), (state_count,))
    if prior_shape not in map(squeeze_shape, valid_shapes):
        raise ModelError(f"The prior of {name!r} has shape {np.shape(prior)}, but its table has shape {tuple(shape)}.")
    return np.reshape(prior, (-1, state_count))


def _flatten_tables(tables: Sequence[_ParameterTable]) -> tuple[Floats, Indices, Flags]:
    """Return the concatenated entries, the width of each table row, and whether each entry is learned."""
    if not tables:
        return np.empty(0), np.empty(0, np.int64), np.empty(0, np.bool_)
    row_counts, table_widths = np.array([table.values.shape for table in tables]).T
    row_widths = table_widths.repeat(row_counts)
    is_free_row = np.concatenate([np.full(len(table.values), table.is_free) for table in tables])
    entries = np.concatenate([table.values for table in tables], None)
    return entries, row_widths, is_free_row.repeat(row_widths)


def _flatten_pseudo_counts(tables: Sequence[_ParameterTable]) -> Floats:
    return np.concatenate([np.empty(0), *(np.full(table.values.shape, table.prior) for table in tables)], None)


def _factorize_noisy_max(scopes: Indices, table_starts: Indices, first_auxiliary: int) -> list[_FactorScopes]:
    """Return the factors of the variables that share one noisy-MAX, whose `scopes` have one row for each.

    The leak and each parent cause a hidden effect, and a chain of auxiliary variables holds the running maximum.
    """
    member_count = len(scopes)
    parent_count = scopes.shape[1] - 1
    auxiliary_variables = first_auxiliary + np.arange(2 * member_count * parent_count)
    effects, previous_maxima = auxiliary_variables.reshape(2, member_count, parent_count)
    maxima = np.column_stack([previous_maxima, scopes[:, -1]])
    leak_scopes = maxima[:, :1, None]
    effect_scopes = np.stack([scopes[:, :-1], effects], axis=2)
    max_scopes = np.stack([previous_maxima, effects, maxima[:, 1:]], axis=2)
    scope_groups = []
    for group_scopes, group_starts in (
        (leak_scopes, table_starts[:1]),
        (effect_scopes, table_starts[1:-1]),
        (max_scopes, table_starts[-1:].repeat(parent_count)),
    ):
        arities = np.full(group_scopes[..., 0].size, group_scopes.shape[2])
        scope_groups.append(_FactorScopes(arities, group_scopes.ravel(), np.tile(group_starts, member_count)))
    return scope_groups


def _rebuild_conditional(
    shared_conditional: Any, conditional: Any, parent_states: Sequence[Labels], tables: list[Floats]
) -> Any:
    """Return `conditional` with new `tables`. It may be a renamed view of `shared_conditional`."""
    if isinstance(shared_conditional, CPT):
        return CPT(conditional.variable, conditional.states, tables[0], conditional.parents)
    if isinstance(shared_conditional, Gaussian):
        parent_shape = [len(labels) for labels in parent_states if len(labels) > 1]
        intercept, sd, *weights = tables[0].T.reshape(-1, *parent_shape)
        return Gaussian(conditional.variable, conditional.parents, intercept=intercept, weights=weights, sd=sd)
    fitted_conditional = shared_conditional.copy_with_tables(parent_states, tables[0][0], tables[1:-1])
    if shared_conditional is conditional:
        return fitted_conditional
    return RenamedConditional(fitted_conditional, conditional.variable, conditional.parents)
