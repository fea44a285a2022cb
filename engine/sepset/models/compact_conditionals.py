"""Conditionals that are specified without a table: noisy-OR, noisy-MAX and deterministic functions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import compress, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import ModelError
from sepset.models.causal_independence import CompactConditional
from sepset.models.conditional import BaseConditional
from sepset.models.cpt import CPT
from sepset.models.rounding import repair_stored_rows
from sepset.models.table_validation import (
    align_with_names,
    as_table,
    call_user_function,
    deserialize_parameter,
    raise_invalid_entry,
    require_entry_limit,
    serialize_parameter,
)
from sepset.utils.names import NameMatcher, format_values, to_canonical_form
from sepset.utils.typing import Floats, Label, Labels, Name

_ON_LABELS = {1, "yes", "y", "true", "t", "on", "present", "positive", "pos", "abnormal"}
_OFF_LABELS = {0, "no", "n", "false", "f", "off", "absent", "negative", "neg", "normal"}


class NoisyMax(CompactConditional):
    """A graded variable that takes the highest of the states that its parents and a leak cause independently.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    states : iterable
        Its labels, from the lowest to the highest unless `highest_first` is true.
    parents : iterable
        The names of the parents.
    effects : list or dict
        For each parent, in order or by name, the distribution that it alone would cause. That is a row for each of
        its states, or a dict of rows for the labels that have an effect.
    leak : array_like of shape (state_count,), optional
        The distribution when no parent has an effect. By default, the lowest state has probability 1.
    highest_first : bool, default False
        Whether `states` go from the highest to the lowest.

    Attributes
    ----------
    effects : tuple
        For each parent, an array or a dict of arrays.
    leak : array of shape (state_count,)
        The distribution when no parent has an effect.

    Raises
    ------
    ModelError
        If `effects` does not have one entry for each parent, or if `leak` is not a distribution. The rows of `effects`
        are validated when the network is built.

    Examples
    --------
    >>> import sepset as ss
    >>> cough = ss.NoisyMax("Cough", ["none", "mild", "bad"], ["Flu"], [{"yes": [0.2, 0.3, 0.5]}])
    >>> cough.tabulate([("no", "yes")]).tolist()
    [[1.0, 0.0, 0.0], [0.2, 0.3, 0.5]]
    """

    effects: tuple[Any, ...]
    leak: Floats

    def __init__(
        self,
        variable: Name,
        states: Iterable[Label],
        parents: Iterable[Name],
        effects: Any,
        leak: ArrayLike | None = None,
        *,
        highest_first: bool = False,
    ) -> None:
        super().__init__(variable, states, parents)
        vars(self)["highest_first"] = bool(highest_first)
        leak_cpt = CPT(variable, self.states, self._build_neutral_row() if leak is None else leak)
        leak_row = leak_cpt.tabulate([])[0]
        parent_effects = align_with_names(self.parents, effects, f"The effects of {variable!r}")
        vars(self).update(effects=tuple(_as_effect(effect, variable) for effect in parent_effects), leak=leak_row)

    def to_data(self) -> dict[str, Any]:
        """Serialize the conditional to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        data = self._serialize_scope()
        data["effects"] = list(map(serialize_parameter, self.effects))
        data["leak"] = self.leak.tolist()
        if self.highest_first:
            data["highest_first"] = True
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> NoisyMax:
        """Rebuild a conditional from its serialized form, with the row sum tolerance of files.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        NoisyMax
            The conditional.
        """
        variable = data["variable"]
        effects = [_repair_effect(deserialize_parameter(effect), variable) for effect in data["effects"]]
        highest_first = data.get("highest_first", False)
        return cls(variable, data["states"], data["parents"], effects, data["leak"], highest_first=highest_first)

    def build_effect_tables(self, parent_states: Sequence[Labels]) -> tuple[Floats, list[Floats]]:
        """Build the distributions of the states that the leak and each parent cause.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        leak : array of shape (state_count,)
            The distribution that the leak causes.
        effects : list of arrays of shape (parent_state_count, state_count)
            For each parent, the distribution that each of its states causes.

        Raises
        ------
        ModelError
            If the parameters do not fit `parent_states`.
        """
        tables = []
        for parent, labels, effect in zip(self.parents, parent_states, self.effects, strict=True):
            rows = effect
            if isinstance(effect, dict):
                require_entry_limit(self.variable, (len(labels) - len(effect)) * len(self.states))
                rows = self._order_values_by_label(parent, labels, effect, self._build_neutral_row())
            tables.append(CPT(self.variable, self.states, rows, [parent]).tabulate([labels]))
        return self.leak, tables

    def find_active_states(self, parent_states: Sequence[Labels]) -> list[list[bool]]:
        """Find the states of the parents that have parameters. The other states have no effect.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        list of list of bool
            For each parent, whether each of its states has parameters.
        """
        _, tables = self.build_effect_tables(parent_states)
        above_lowest_mask = 1 - self._build_neutral_row()
        active_masks = []
        for parent, labels, effect, table in zip(self.parents, parent_states, self.effects, tables, strict=True):
            if isinstance(effect, dict):
                active_masks.append(self._find_specified_states(parent, labels, effect))
            else:
                active_masks.append(list(map(bool, table @ above_lowest_mask)))
        return active_masks

    def copy_with_tables(self, parent_states: Sequence[Labels], leak: Floats, effects: Sequence[Floats]) -> NoisyMax:
        """Build a conditional of the same form with other parameters.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.
        leak : array of shape (state_count,)
            The new distribution that the leak causes.
        effects : sequence of arrays of shape (parent_state_count, state_count)
            The new distributions that each parent causes.

        Returns
        -------
        NoisyMax
            A conditional whose `build_effect_tables` returns `leak` and `effects`.
        """
        active_masks = self.find_active_states(parent_states)
        new_effects = [
            _select_values_by_label(labels, rows, active_mask) if isinstance(old_effect, dict) else rows
            for old_effect, labels, rows, active_mask in zip(
                self.effects, parent_states, effects, active_masks, strict=True
            )
        ]
        return NoisyMax(self.variable, self.states, self.parents, new_effects, leak, highest_first=self.highest_first)

    def _build_neutral_row(self) -> Floats:
        """Return the distribution that has no effect, in which the lowest state has probability 1."""
        lowest_code = len(self.states) - 1 if self.highest_first else 0
        return np.eye(1, len(self.states), lowest_code).ravel()


class NoisyOr(CompactConditional):
    """A binary variable that each active parent, and a leak, can turn on independently.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    states : iterable
        Its two labels: off, and then on.
    parents : iterable
        The names of the parents.
    strengths : list or dict
        For each parent, in order or by name, the probability that it alone turns the variable on. That is a number for
        the second state of a binary parent, or a dict of probabilities by the parent's labels.
    leak : float, default 0.0
        The probability that the variable is on when no parent turns it on.

    Attributes
    ----------
    strengths : tuple
        For each parent, a float or a dict of floats.
    leak : float
        The probability that the variable is on when no parent turns it on.

    Raises
    ------
    ModelError
        If `states` are not off and then on, if `strengths` does not have one entry for each parent, or if a
        probability is outside [0, 1].

    Examples
    --------
    >>> import sepset as ss
    >>> fever = ss.NoisyOr("Fever", ["no", "yes"], ["Flu", "Cold"], strengths=[0.9, 0.4])
    >>> fever.tabulate([("no", "yes"), ("no", "yes")])[:, 1].round(2).tolist()
    [0.0, 0.4, 0.9, 0.94]
    """

    strengths: tuple[Any, ...]
    leak: float

    def __init__(
        self, variable: Name, states: Iterable[Label], parents: Iterable[Name], strengths: Any, leak: float = 0.0
    ) -> None:
        super().__init__(variable, states, parents)
        if len(self.states) != 2 or _is_on_before_off(self.states):
            raise ModelError(
                f"The states of the NoisyOr {variable!r} must be off and then on, but are "
                f"{format_values(self.states)}. For more than two, use NoisyMax."
            )
        validated_strengths: list[Any] = []
        for strength in align_with_names(self.parents, strengths, f"The strengths of {variable!r}"):
            if hasattr(strength, "items"):
                validated_strengths.append({label: self._as_probability(value) for label, value in strength.items()})
            else:
                validated_strengths.append(self._as_probability(strength))
        vars(self).update(strengths=tuple(validated_strengths), leak=self._as_probability(leak))

    def to_data(self) -> dict[str, Any]:
        """Serialize the conditional to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        strengths = list(map(serialize_parameter, self.strengths))
        return self._serialize_scope() | {"strengths": strengths, "leak": self.leak}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> NoisyOr:
        """Rebuild a conditional from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        NoisyOr
            The conditional.
        """
        strengths = list(map(deserialize_parameter, data["strengths"]))
        return cls(data["variable"], data["states"], data["parents"], strengths, data["leak"])

    def build_effect_tables(self, parent_states: Sequence[Labels]) -> tuple[Floats, list[Floats]]:
        """Build the distributions of the states that the leak and each parent cause.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        leak : array of shape (state_count,)
            The distribution that the leak causes.
        effects : list of arrays of shape (parent_state_count, state_count)
            For each parent, the distribution that each of its states causes.

        Raises
        ------
        ModelError
            If the parameters do not fit `parent_states`.
        """
        probabilities = [self.leak]  # one array holds the leak's row, and then the rows of each parent
        row_bounds = [1]
        for parent, labels, strength in zip(self.parents, parent_states, self.strengths, strict=True):
            if isinstance(strength, dict):
                probabilities += self._order_values_by_label(parent, labels, strength, 0)
            elif len(labels) != 2 or _is_on_before_off(labels):
                raise ModelError(
                    f"The states of {parent!r} are {format_values(labels)}, not off and then on. Give its strength in "
                    f"{self.variable!r} by label, such as {{{labels[0]!r}: {strength}}}."
                )
            else:
                probabilities += (0, strength)
            row_bounds.append(len(probabilities))
        complements = [1.0 - probability for probability in probabilities]
        rows = np.array([complements, probabilities]).T.copy()
        return rows[0], [rows[start:stop] for start, stop in pairwise(row_bounds)]

    def find_active_states(self, parent_states: Sequence[Labels]) -> list[list[bool]]:
        """Find the states of the parents that have parameters. The other states have no effect.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        list of list of bool
            For each parent, whether each of its states has parameters.
        """
        return [
            self._find_specified_states(parent, labels, strength) if isinstance(strength, dict) else [False, True]
            for parent, labels, strength in zip(self.parents, parent_states, self.strengths, strict=True)
        ]

    def copy_with_tables(self, parent_states: Sequence[Labels], leak: Floats, effects: Sequence[Floats]) -> NoisyOr:
        """Build a conditional of the same form with other parameters.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.
        leak : array of shape (state_count,)
            The new distribution that the leak causes.
        effects : sequence of arrays of shape (parent_state_count, state_count)
            The new distributions that each parent causes.

        Returns
        -------
        NoisyOr
            A conditional whose `build_effect_tables` returns `leak` and `effects`.
        """
        active_masks = self.find_active_states(parent_states)
        new_strengths = [
            _select_values_by_label(labels, rows[:, 1], active_mask) if isinstance(old_strength, dict) else rows[1, 1]
            for old_strength, labels, rows, active_mask in zip(
                self.strengths, parent_states, effects, active_masks, strict=True
            )
        ]
        return NoisyOr(self.variable, self.states, self.parents, new_strengths, leak[1])

    def _as_probability(self, value: Any) -> float:
        if isinstance(value, float) and 0 <= value <= 1:
            return float(value)
        probability = as_table(value, repr(self.variable))
        if probability.ndim or not 0 <= probability <= 1:
            is_invalid = np.ones(probability.shape, bool)
            raise_invalid_entry(probability, is_invalid, repr(self.variable), "single probabilities, from 0 to 1")
        return float(probability)


class Deterministic(BaseConditional):
    """A discrete variable that is a function of its parents. A network stores its table instead of the function.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    states : iterable
        Its labels, in order.
    function : callable
        A function that takes a label of each parent as positional arguments, and returns one of `states`.
    parents : iterable, default ()
        The names of the parents.

    Attributes
    ----------
    function : callable
        The function.

    Raises
    ------
    ModelError
        If `function` is not callable.

    Examples
    --------
    >>> import sepset as ss
    >>> parity = ss.Deterministic("Parity", [0, 1], lambda a, b: a ^ b, parents=["A", "B"])
    >>> parity.tabulate([(0, 1), (0, 1)])[:, 1].tolist()
    [0.0, 1.0, 1.0, 0.0]
    """

    function: Callable[..., Any]

    def __init__(
        self, variable: Name, states: Iterable[Label], function: Callable[..., Any], parents: Iterable[Name] = ()
    ) -> None:
        super().__init__(variable, states, parents)
        if not callable(function):
            raise ModelError(f"The function of {variable!r} must be callable, but got {function!r}.")
        vars(self)["function"] = function

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Call the function for each assignment of the parents.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        array of shape (assignment_count, state_count)
            A one-hot row for each assignment of the parents, with the last parent changing fastest.

        Raises
        ------
        ModelError
            If the function raises an exception, or returns a value that is not a state.
        """
        matcher = NameMatcher(self.states)
        subject = repr(self.variable)
        codes = []
        for labels in product(*parent_states):
            result = call_user_function(self.function, labels, subject)
            matches = matcher.find_matches(result)
            if len(matches) != 1:
                mismatch = matcher.describe_mismatch(result, "state", subject)
                raise ModelError(f"For the parents' labels {labels}, the function's result {mismatch}")
            codes.append(matches[0])
        return np.equal.outer(codes, range(len(self.states))).astype(np.float64)


@cache
def _is_on_before_off(labels: Labels) -> bool:
    """Return whether two labels, such as ("yes", "no"), evidently have the reverse of the order of a noisy-OR."""
    return to_canonical_form(labels[0]) in _ON_LABELS and to_canonical_form(labels[1]) in _OFF_LABELS


def _select_values_by_label(labels: Labels, values: Floats, selection_mask: Sequence[bool]) -> dict[Label, Any]:
    return dict(compress(zip(labels, values, strict=True), selection_mask))


def _as_effect(effect: Any, variable: Name) -> Any:
    """Return one parent's effect on `variable` as a read-only table, or as a dict of read-only rows."""
    subject = f"the effects on {variable!r}"
    if isinstance(effect, Mapping):
        return {label: as_table(row, subject) for label, row in effect.items()}
    return as_table(effect, subject)


def _repair_effect(effect: Any, variable: Name) -> Any:
    """Apply `repair_stored_rows` to one parent's effect: a table, or a dict of rows."""
    effect = _as_effect(effect, variable)
    if isinstance(effect, dict):
        return {label: repair_stored_rows(row, variable) for label, row in effect.items()}
    return repair_stored_rows(effect, variable)
