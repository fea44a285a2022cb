"""The array form: the flat representation to which every discrete model is lowered, and on which backends compute."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from sepset.data.domain import Domain
from sepset.utils.typing import Floats, Indices, Name

_LOG_CHUNK_SIZE = 1 << 15  # entries, so that the temporary arrays stay in the cache


class ArrayForm(NamedTuple):
    """A product of factors over variables that are indexed from 0. Treat the arrays as read-only.

    Parameters
    ----------
    sizes : array of shape (variable_count,)
        The number of states of each variable.
    scope_starts : array of shape (factor_count + 1,)
        The start of each factor's scope in `scope_variables`, and the end of the last.
    scope_variables : array of shape (scope_starts[-1],)
        The concatenated scopes.
    table_starts : array of shape (factor_count,)
        The start of each factor's table in `log_tables`. Factors may share a table.
    log_tables : array of shape (entry_count,)
        The concatenated log tables, each with its last variable changing fastest.
    multipliers : array of shape (factor_count,)
        The number by which each factor's log table is scaled. An entry of -inf stays -inf for any multiplier.
    children : array of shape (factor_count,)
        The variable over which each factor sums to 1, or -1. These factors form no directed cycle.
    state_count : int
        The sum of `sizes`.
    has_zeros : bool
        Whether any entry of `log_tables` is -inf.
    """

    sizes: Indices
    scope_starts: Indices
    scope_variables: Indices
    table_starts: Indices
    log_tables: Floats
    multipliers: Floats
    children: Indices
    state_count: int
    has_zeros: bool

    @classmethod
    def from_tables(
        cls,
        domain: Domain,
        scopes: Iterable[Iterable[Name]],
        tables: Sequence[Floats],
        is_log_space: bool,
        is_directed: bool,
    ) -> ArrayForm:
        """Build the array form of factors that each have a separate table.

        Parameters
        ----------
        domain : Domain
            The variables.
        scopes : iterable of iterables of names
            The variables of each factor.
        tables : sequence of arrays
            The valid table of each factor, with its last variable changing fastest.
        is_log_space : bool
            Whether `tables` hold log weights instead of weights.
        is_directed : bool
            Whether each table is the distribution of its last variable given the others.

        Returns
        -------
        ArrayForm
            A form with one factor for each table.
        """
        scope_names: list[Name] = []
        scope_bounds = [0]
        for scope in scopes:
            scope_names += scope
            scope_bounds.append(len(scope_names))
        scope_starts = np.array(scope_bounds, np.int64)
        variable_indices = map(domain.name_matcher.exact_indices.__getitem__, scope_names)
        scope_variables = np.fromiter(variable_indices, np.int64, len(scope_names))
        log_tables = np.concatenate(tables, None) if tables else np.empty(0)
        has_zeros = bool((log_tables == -np.inf).any()) if is_log_space else _apply_log_inplace(log_tables)
        factor_count = len(tables)
        table_starts = np.fromiter(accumulate(map(attrgetter("size"), tables), initial=0), np.int64, factor_count)
        multipliers = np.array([1.0]).repeat(factor_count)
        children = scope_variables[scope_starts[1:] - 1] if is_directed else np.full(factor_count, -1, np.int64)
        state_count = domain.state_starts.item(-1)
        return cls(
            domain.sizes,
            scope_starts,
            scope_variables,
            table_starts,
            log_tables,
            multipliers,
            children,
            state_count,
            has_zeros,
        )

    @classmethod
    def from_shared_conditionals(
        cls,
        sizes: Indices,
        scope_starts: Indices,
        scope_variables: Indices,
        tables: Sequence[Floats],
        table_indices: Indices,
    ) -> ArrayForm:
        """Build the array form of conditional distributions that share tables.

        Parameters
        ----------
        sizes : array of shape (variable_count,)
            The number of states of each variable.
        scope_starts : array of shape (factor_count + 1,)
            The start of each factor's scope in `scope_variables`, and the end of the last.
        scope_variables : array of shape (scope_starts[-1],)
            The concatenated scopes, each with the parents followed by the child.
        tables : sequence of arrays
            The distinct tables of probabilities.
        table_indices : array of shape (factor_count,)
            The index in `tables` of each factor's table.

        Returns
        -------
        ArrayForm
            A form that stores each distinct table once.
        """
        log_tables = np.concatenate(tables, None)
        has_zeros = _apply_log_inplace(log_tables)
        distinct_table_starts = np.cumsum([0, *(table.size for table in tables)])
        return cls(
            sizes=sizes,
            scope_starts=scope_starts,
            scope_variables=scope_variables,
            table_starts=distinct_table_starts[table_indices],
            log_tables=log_tables,
            multipliers=np.ones(table_indices.size),
            children=scope_variables[scope_starts[1:] - 1],
            state_count=int(sizes.sum()),
            has_zeros=has_zeros,
        )

    def append_factors(self, arities: Indices, scope_variables: Indices, log_tables: Floats) -> ArrayForm:
        """Return the product of this form and additional, unnormalized factors.

        Parameters
        ----------
        arities : array of shape (new_factor_count,)
            The number of variables of each new factor.
        scope_variables : array of shape (arities.sum(),)
            Their concatenated scopes.
        log_tables : array of shape (new_entry_count,)
            Their concatenated log tables.

        Returns
        -------
        ArrayForm
            A new form, in which the new factors come last.
        """
        entry_counts = np.ones(arities.size, np.int64)
        factor_indices = np.repeat(np.arange(arities.size), arities)
        np.multiply.at(entry_counts, factor_indices, self.sizes[scope_variables])
        return self._replace(
            scope_starts=np.append(self.scope_starts, self.scope_variables.size + arities.cumsum()),
            scope_variables=np.append(self.scope_variables, scope_variables),
            table_starts=np.append(self.table_starts, self.log_tables.size + entry_counts.cumsum() - entry_counts),
            log_tables=np.append(self.log_tables, log_tables),
            multipliers=np.append(self.multipliers, np.ones(arities.size)),
            children=np.append(self.children, np.full(arities.size, -1)),
            has_zeros=self.has_zeros or bool(log_tables.min(initial=0) == -np.inf),
        )

    @property
    def factor_count(self) -> int:
        """The number of factors."""
        return self.table_starts.size

    def scope(self, factor: int) -> Indices:
        """Return the variables of a factor.

        Parameters
        ----------
        factor : int
            The index of the factor.

        Returns
        -------
        array of shape (arity,)
            A view of the variable indices, in the order of the table's axes.
        """
        return self.scope_variables[self.scope_starts[factor] : self.scope_starts[factor + 1]]

    def cell_starts(self) -> Indices:
        """Compute the offsets that the tables have when they are concatenated without sharing.

        Returns
        -------
        array of shape (factor_count + 1,)
            The start of each factor's entries, and the end of the last.
        """
        entry_counts = np.ones(self.factor_count, np.int64)
        factor_indices = np.repeat(np.arange(self.factor_count), np.diff(self.scope_starts))
        np.multiply.at(entry_counts, factor_indices, self.sizes[self.scope_variables])
        return np.concatenate([[0], entry_counts.cumsum()])

    def expand_log_tables(self) -> Floats:
        """Concatenate the `log_table` of every factor.

        Returns
        -------
        array of shape (cell_starts()[-1],)
            A new array without shared tables, in which the multipliers are applied.
        """
        entry_starts = self.cell_starts()
        entry_counts = np.diff(entry_starts)
        index_shifts = self.table_starts - entry_starts[:-1]
        log_values: Floats = self.log_tables[np.arange(entry_starts[-1]) + index_shifts.repeat(entry_counts)]
        np.multiply(log_values, self.multipliers.repeat(entry_counts), out=log_values, where=log_values > -np.inf)
        return log_values

    def log_table(self, factor: int) -> Floats:
        """Return a factor's log table, with its multiplier applied.

        Parameters
        ----------
        factor : int
            The index of the factor.

        Returns
        -------
        array of shape (entry_count,)
            A flat copy, with the last variable of the scope changing fastest.
        """
        start = self.table_starts[factor]
        entry_count = self.sizes[self.scope(factor)].prod()
        table = self.log_tables[start : start + entry_count].copy()
        table[table > -np.inf] *= self.multipliers[factor]
        return table


def _apply_log_inplace(weights: Floats) -> bool:
    """Replace `weights` by their logs, and return whether any was zero.

    Zeros are skipped, because many tables consist mostly of them, and computing their log is slow.
    """
    has_zeros = False
    for start in range(0, weights.size, _LOG_CHUNK_SIZE):
        chunk = weights[start : start + _LOG_CHUNK_SIZE]
        (positive_indices,) = chunk.astype(np.bool_).nonzero()
        if positive_indices.size == chunk.size:
            np.log(chunk, out=chunk)
            continue
        has_zeros = True
        log_values = np.log(chunk.take(positive_indices))
        chunk.fill(-np.inf)
        chunk[positive_indices] = log_values
    return has_zeros
