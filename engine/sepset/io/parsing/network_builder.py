"""Construction of a Bayesian network from a parsed file. All tables are validated together, which makes it fast."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from sepset.errors import FormatError, ModelError
from sepset.graphs.cycles import find_directed_cycle
from sepset.io.parsing.float_parsing import parse_floats, parse_floats_strictly
from sepset.io.parsing.limits import (
    LONG_TEXT_CHARACTERS,
    MAX_EXTRA_TOKENS,
    MAX_IMPLICIT_ENTRIES,
    MAX_LIST_CHARACTERS,
    describe_long_list,
    exceeds_token_count,
)
from sepset.io.parsing.table_normalization import TableSpan, measure_table_errors, normalize_rows, repair_tables
from sepset.models.bayesian import BayesianNetwork, build_unchecked_network
from sepset.models.compact_conditionals import NoisyMax
from sepset.models.cpt import NORMALIZATION_TOLERANCE, build_stored_cpt, build_unchecked_cpt
from sepset.models.gaussian import Gaussian
from sepset.models.rounding import NEGATIVE_TOLERANCE, PRECISION_TOLERANCE, repair_stored_rows
from sepset.utils.files import ESCAPED_BYTE
from sepset.utils.names import suggestion
from sepset.utils.typing import Floats, Labels, Name

_MAX_DEFERRED_TOKENS = 100
"""Tables up to this size are converted together, because the overhead of one call would dominate their cost."""
_MAX_SUMMABLE_ENTRY = 1e300
"""Sums of entries below this value do not overflow."""

type ConditionalFactory = Callable[[Name, Labels, tuple[Name, ...]], Any]
"""A function that creates a conditional distribution from its variable, labels and parents."""


class NetworkBuilder:
    """A builder that collects the variables and distributions of a file, and validates them together.

    Call `declare_variable` for every variable, then `set_parents` and one method that sets a distribution for each,
    and finally `build_network`. Every method raises `FormatError` for invalid input.

    Parameters
    ----------
    create_error : callable
        `create_error(location, message)` returns a `FormatError` that names a line. A location is any value that this
        function accepts, such as a text offset or an XML element.
    checks_underflow : bool
        Whether to reject numbers that underflow to zero. Pass the result of `may_underflow` for the file's text.
    accepts_any_row_sum : bool, default False
        Whether to normalize a row regardless of how far its sum is from 1.

    Attributes
    ----------
    states : dict
        The labels of each declared variable. A continuous variable has an empty tuple.
    parents : dict
        The parents of each variable for which `set_parents` has been called.
    locations : dict
        The location of each variable's distribution or, until that is set, of its declaration.
    original_names : dict
        The name to give a variable in the network, if the file refers to it by a generated identifier.
    """

    def __init__(
        self, create_error: Callable[[Any, str], FormatError], checks_underflow: bool, accepts_any_row_sum: bool = False
    ) -> None:
        self.create_error = create_error
        self.states: dict[Any, tuple[Any, ...]] = {}
        self.parents: dict[Any, tuple[Any, ...]] = {}
        self.locations: dict[Any, Any] = {}
        self.original_names: dict[Any, str] = {}
        self._checks_underflow = checks_underflow
        self._accepts_any_row_sum = accepts_any_row_sum
        self._tables: dict[Name, Floats] = {}
        self._deferred_tokens: dict[Name, list[str]] = {}
        self._conditional_factories: dict[Name, ConditionalFactory] = {}
        self._implicit_entry_count = 0.0

    def declare_variable(self, name: Name, labels: Sequence[Any] | None, location: Any) -> None:
        """Declare a variable and its states.

        Parameters
        ----------
        name : str or int
            The variable.
        labels : sequence or None
            Its state labels, or None if it is continuous.
        location : object
            The location of the declaration.
        """
        if name in self.states:
            raise self.create_error(location, f"{name!r} is declared twice.")
        if labels is not None:
            if not labels:
                raise self.create_error(location, f"{name!r} has no states.")
            if len(set(labels)) < len(labels):
                raise self.create_error(location, f"{name!r} lists a state twice.")
        self.states[name] = tuple(labels or ())
        self.locations[name] = location

    def set_parents(self, name: Name, parents: Sequence[Name], location: Any) -> float:
        """Set the parents of a variable.

        Parameters
        ----------
        name : str or int
            A declared variable.
        parents : sequence of str or int
            Its parents, which must be declared.
        location : object
            The location of its distribution.

        Returns
        -------
        float
            The number of rows of its table. A float avoids arithmetic on arbitrarily large integers.
        """
        states = self.states
        row_count = 1.0
        try:
            is_discrete = bool(states[name])
            for parent in parents:
                parent_state_count = len(states[parent])
                if parent_state_count:
                    row_count *= parent_state_count
                elif is_discrete:
                    message = f"{name!r} is discrete, so it cannot have the continuous parent {parent!r}."
                    raise self.create_error(location, message)
        except KeyError as error:
            undeclared_name = error.args[0]
            prefix = "" if undeclared_name == name else f"among the parents of {name!r}, "
            message = f"{prefix}{undeclared_name!r} is not a declared variable.{suggestion(undeclared_name, states)}"
            raise self.create_error(location, message) from None
        if name in self.parents:
            raise self.create_error(location, f"{name!r} has a second distribution.")
        if parents and len({name, *parents}) <= len(parents):
            reason = "is its own parent" if name in parents else "lists a parent twice"
            raise self.create_error(location, f"{name!r} {reason}.")
        self.parents[name] = tuple(parents)
        self.locations[name] = location
        return row_count

    def create_distribution_error(self, name: Name, reason: object) -> FormatError:
        """Create an error at the distribution of a variable.

        Parameters
        ----------
        name : str or int
            The variable.
        reason : str or Exception
            The cause of the error.

        Returns
        -------
        FormatError
            The error, for the caller to raise.
        """
        return self.create_error(self.locations[name], f"in the distribution of {name!r}: {reason}")

    def split_names(self, text: str, location: Any) -> list[str]:
        """Split a list of names at whitespace, after checking its length.

        Parameters
        ----------
        text : str
            The list, of at most `MAX_LIST_CHARACTERS` characters.
        location : object
            The location of the list.

        Returns
        -------
        list of str
            The names.
        """
        if len(text) > MAX_LIST_CHARACTERS:
            raise self.create_error(location, describe_long_list(len(text)))
        return text.split()

    def check_length(self, name: Name, text: str, start: int, end: int) -> None:
        """Reject the text of a distribution if it has far more tokens than the distribution can need.

        Call this before splitting the text, because a list of tokens takes many times the memory of their text.

        Parameters
        ----------
        name : str or int
            A variable whose parents are set.
        text : str
            Text that contains its distribution.
        start, end : int
            The offsets of the distribution in `text`.
        """
        if end - start <= LONG_TEXT_CHARACTERS:
            return
        parent_sizes = [len(self.states[parent]) or 1 for parent in self.parents[name]]
        state_count = len(self.states[name])
        row_count = math.prod(parent_sizes, start=1.0)
        can_be_full_table = row_count * state_count <= end - start + MAX_IMPLICIT_ENTRIES
        max_row_count = row_count if can_be_full_table else 1 + sum(parent_sizes)  # Otherwise it must be a noisy-MAX.
        max_tokens_per_row = state_count + 4 * len(parent_sizes) + 8  # This allows for a key or a linear formula.
        max_token_count = MAX_EXTRA_TOKENS + int(max_row_count) * max_tokens_per_row
        if exceeds_token_count(text, start, end, max_token_count):
            raise self.create_distribution_error(
                name,
                f"it has {end - start:,} characters and over {max_token_count:,} tokens, but its states and parents "
                f"declare a table of {row_count * max(state_count, 1):,.15g} entries.",
            )

    def check_encoding(self, text: str) -> None:
        """Reject any declared name or label that contains a byte that could not be decoded.

        Parameters
        ----------
        text : str
            The entire file, decoded with `errors="surrogateescape"`.
        """
        if text.isascii() or not re.search(ESCAPED_BYTE, text):
            return
        for name, labels in self.states.items():
            for token in (name, self.original_names.get(name, ""), *labels):
                if re.search(ESCAPED_BYTE, token):
                    raise self.create_error(self.locations[name], f"{token[:40]!r} cannot be decoded.")

    def parse_entries(self, name: Name, tokens: Sequence[str], row_count: float) -> Floats:
        """Convert rows of tokens to floats.

        Parameters
        ----------
        name : str or int
            A discrete variable. Each row has one token for each of its states.
        tokens : sequence of str
            The concatenated rows.
        row_count : float
            The expected number of rows.

        Returns
        -------
        numpy.ndarray of shape (row_count * state_count,)
            The concatenated rows.
        """
        try:
            return parse_floats_strictly(tokens, row_count * len(self.states[name]), self._checks_underflow)
        except ValueError as error:
            raise self.create_distribution_error(name, error) from None

    def reserve_implicit_entries(self, name: Name, entry_count: float) -> None:
        """Count table entries that the file defines without listing them against the limit for such entries.

        Call this before allocating them, because a few bytes can define a table that exceeds any memory.

        Parameters
        ----------
        name : str or int
            The variable whose table has the entries.
        entry_count : float
            The number of entries.
        """
        self._implicit_entry_count += entry_count
        if self._implicit_entry_count > MAX_IMPLICIT_ENTRIES:
            raise self.create_error(
                self.locations[name],
                f"the table of {name!r} is too large. Tables that are not written out in full may have "
                f"{MAX_IMPLICIT_ENTRIES:,} entries in total, and it raises the total to "
                f"{self._implicit_entry_count:.3g}.",
            )

    def set_table(self, name: Name, entries: Floats) -> None:
        """Set the conditional probability table of a variable.

        Parameters
        ----------
        name : str or int
            A discrete variable.
        entries : numpy.ndarray of shape (row_count * state_count,)
            The concatenated rows, with the last parent changing fastest.
        """
        self._tables[name] = entries

    def set_table_from_tokens(self, name: Name, tokens: list[str], row_count: float) -> None:
        """Set the conditional probability table of a variable from text. Small tables are converted later, in bulk.

        Parameters
        ----------
        name : str or int
            A discrete variable.
        tokens : list of str
            The concatenated rows, with the last parent changing fastest.
        row_count : float
            The result of `set_parents`.
        """
        is_small = len(tokens) <= _MAX_DEFERRED_TOKENS
        if is_small and len(tokens) == row_count * len(self.states[name]) and not self._checks_underflow:
            self._deferred_tokens[name] = tokens
        else:
            self._tables[name] = self.parse_entries(name, tokens, row_count)

    def set_deterministic_table(self, name: Name, codes: Sequence[int]) -> None:
        """Set a table in which the parents determine the state of the variable.

        Parameters
        ----------
        name : str or int
            A discrete variable.
        codes : sequence of int
            The index of the state that has probability 1 in each row.
        """
        state_count = len(self.states[name])
        self.reserve_implicit_entries(name, len(codes) * state_count)
        self.set_table(name, np.equal.outer(codes, range(state_count)).ravel().astype(np.float64))

    def set_noisy_max(self, name: Name, leak: Floats, effects: Sequence[Floats], highest_first: bool = False) -> None:
        """Set a noisy-MAX distribution.

        Parameters
        ----------
        name : str or int
            A discrete variable.
        leak : numpy.ndarray of shape (state_count,)
            Its distribution when no parent has an effect.
        effects : sequence of numpy.ndarray
            For each parent, an array of shape (parent_state_count, state_count).
        highest_first : bool, default False
            Whether the states are ordered from highest to lowest.
        """
        leak = repair_stored_rows(leak, name)
        effects = [repair_stored_rows(effect, name) for effect in effects]
        self._conditional_factories[name] = partial(NoisyMax, effects=effects, leak=leak, highest_first=highest_first)

    def set_gaussian(self, name: Name, rows: Floats) -> None:
        """Set a conditional linear Gaussian distribution.

        Parameters
        ----------
        name : str or int
            A continuous variable.
        rows : numpy.ndarray of shape (row_count, 2 + continuous_parent_count)
            For each assignment of the discrete parents: the intercept, the standard deviation and the weights.
        """
        intercept, sd, *weights = rows[0].tolist() if len(rows) == 1 else rows.T

        def create_gaussian(variable: Name, labels: Labels, parents: tuple[Name, ...]) -> Gaussian:
            return Gaussian(variable, parents, intercept=intercept, weights=weights, sd=sd)

        self._conditional_factories[name] = create_gaussian

    def build_network(self, max_log_change: float = math.inf) -> BayesianNetwork:
        """Validate and normalize all distributions, and build the network.

        Parameters
        ----------
        max_log_change : float, default math.inf
            The maximum amount by which normalizing the rows may change the log of any probability.

        Returns
        -------
        BayesianNetwork
            The network, with its variables in the order of their declarations.
        """
        if len(self.parents) < len(self.states):
            name = next(name for name in self.states if name not in self.parents)
            raise self.create_error(self.locations[name], f"{name!r} has no distribution. Is the file complete?")
        tables = self._normalize_tables(max_log_change) if self._tables or self._deferred_tokens else {}
        if len(tables) == len(self.states) and not self.original_names:
            try:
                return build_unchecked_network(self.states, self.parents, tables)
            except ModelError as error:
                raise self._locate_structure_error(error) from None
        conditionals = [self._build_conditional(name, tables.get(name)) for name in self.states]
        try:
            return BayesianNetwork(conditionals)
        except ModelError as error:
            raise self._locate_model_error(conditionals, error) from None

    def _normalize_tables(self, max_log_change: float) -> dict[Name, Floats]:
        """Return each variable's normalized table, or an empty dict if any row of any table is invalid."""
        row_offsets: list[int] = []
        spans: list[TableSpan] = []
        start = 0
        for name, table in (self._deferred_tokens | self._tables).items():
            stop = start + len(table)
            state_count = len(self.states[name])
            spans.append((name, start, stop, state_count, len(row_offsets)))
            row_offsets += range(start, stop, state_count)
            start = stop
        entries = parse_floats([*chain.from_iterable(self._deferred_tokens.values())])
        if self._tables:
            entries = np.concatenate([entries, *self._tables.values()])
        # On small arrays, argmin and argmax are several times as fast as min and max.
        min_entry = entries[entries.argmin()]
        if not (min_entry >= -NEGATIVE_TOLERANCE and entries[entries.argmax()] < _MAX_SUMMABLE_ENTRY):
            self._report_invalid_entry(entries, spans)
            return {}
        row_sums = np.add.reduceat(entries, np.array(row_offsets))
        max_error = max(row_sums.item(row_sums.argmax()) - 1, 1 - row_sums.item(row_sums.argmin()))
        if max_error > NORMALIZATION_TOLERANCE or min_entry < 0:
            if max_error * len(spans) > max_log_change and measure_table_errors(row_sums, spans).sum() > max_log_change:
                raise FormatError(f"normalizing its rows would change a log probability by over {max_log_change:g}.")
            is_valid_row = row_sums > 0
            if max_error > PRECISION_TOLERANCE or min_entry < 0:
                create_error = self.create_distribution_error
                repair_tables(entries, spans, row_sums, is_valid_row, self._accepts_any_row_sum, create_error)
            normalize_rows(entries, row_offsets, row_sums, is_valid_row)
            if not is_valid_row[is_valid_row.argmin()]:
                self._deferred_tokens = {}
                self._tables = {name: entries[start:stop] for name, start, stop, *_ in spans}
                return {}
        entries.setflags(write=False)
        return {name: entries[start:stop].reshape(-1, state_count) for name, start, stop, state_count, _ in spans}

    def _report_invalid_entry(self, entries: Floats, spans: Sequence[TableSpan]) -> None:
        """Raise FormatError for the first table with a negative or non-finite entry, if there is one."""
        for name, start, stop, *_ in spans:
            table = entries[start:stop]
            if not -NEGATIVE_TOLERANCE <= table.min() <= table.max() < math.inf:
                self._build_conditional(name, None)

    def _build_conditional(self, name: Name, validated_rows: Floats | None) -> Any:
        """Build the conditional of `name`. Without `validated_rows`, a table gets the detailed checks of `CPT`."""
        labels = self.states[name]
        variable = self.original_names.get(name, name)
        parents = tuple([self.original_names.get(parent, parent) for parent in self.parents[name]])
        try:
            if validated_rows is not None:
                return build_unchecked_cpt(variable, labels, validated_rows, parents)
            if name in self._conditional_factories:
                return self._conditional_factories[name](variable, labels, parents)
            tokens = self._deferred_tokens.get(name)
            entries = self.parse_entries(name, tokens, len(tokens) // len(labels)) if tokens else self._tables[name]
            return build_stored_cpt(variable, labels, entries.reshape(-1, len(labels)), parents)
        except ModelError as error:
            raise self.create_error(self.locations[name], str(error)) from None

    def _locate_model_error(self, conditionals: Sequence[Any], error: ModelError) -> FormatError:
        """Create the error for the first invalid conditional or, if all are valid, for the network's structure."""
        for name, conditional in zip(self.states, conditionals, strict=True):
            build_tables = getattr(conditional, "build_effect_tables", conditional.tabulate)
            try:
                build_tables([self.states[parent] for parent in self.parents[name]])
            except ModelError as conditional_error:
                return self.create_error(self.locations[name], str(conditional_error))
        return self._locate_structure_error(error)

    def _locate_structure_error(self, error: ModelError) -> FormatError:
        """Create the error at a variable on a cycle. Without a cycle, two identifiers have the same original name."""
        cycle = find_directed_cycle(self.parents)
        name = cycle[0] if cycle else next(iter(self.original_names or self.locations))
        return self.create_error(self.locations[name], str(error))
