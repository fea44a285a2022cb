"""Evidence: the soft evidence types that users pass, and the validated array form that backends receive."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepset.data.domain import Domain, PlateVariable
from sepset.errors import EvidenceError, ImpossibleEvidence
from sepset.utils.names import format_values
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE, log_allowing_zero
from sepset.utils.typing import Codes, Floats, Label

_MAX_DISPLAYED_VARIABLES = 12
"""The number of observed variables in the `repr` of evidence, which keeps error messages short."""


@dataclass(frozen=True, init=False)
class OneOf:
    """Evidence that a variable has one of several labels.

    Parameters
    ----------
    labels : iterable
        The labels that remain possible.

    Attributes
    ----------
    labels : tuple
        The labels that remain possible.

    Raises
    ------
    EvidenceError
        If `labels` is a single label instead of an iterable of them.

    Examples
    --------
    >>> import sepset as ss
    >>> marginals = ss.infer(ss.examples.student()).marginals({"G": ss.OneOf(["g1", "g2"])})
    >>> marginals["G"]["g3"]
    0.0
    """

    labels: tuple[Label, ...]

    def __init__(self, labels: Iterable[Label]) -> None:
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise EvidenceError(f"OneOf takes a list of labels, such as OneOf([{labels!r}]).")
        vars(self)["labels"] = tuple(labels)

    def _build_state_weights(self, domain: Domain, variable_index: int) -> Floats:
        weights = np.zeros(domain.sizes[variable_index])
        codes = [domain.encode_label(variable_index, label) for label in self.labels]
        weights[codes] = 1
        return weights


@dataclass(frozen=True, init=False)
class Likelihood:
    """Virtual evidence, which multiplies the probability of each state by a weight: P(observation | state).

    Parameters
    ----------
    weights : array_like or dict
        A finite, non-negative weight for every state, as a list in the order of the states or as a dict by label. For
        a variable in a plate, an array with an axis for each plate and a last axis for the states.

    Attributes
    ----------
    weights : tuple of float
        The weights, flattened.
    labels : tuple or None
        The label of each weight, if they were passed as a dict.
    shape : tuple of int
        The shape of the weights before flattening.

    Raises
    ------
    EvidenceError
        If `weights` is not an array or a dict of finite, non-negative numbers.

    Examples
    --------
    >>> import sepset as ss
    >>> marginals = ss.infer(ss.examples.sprinkler()).marginals({"Cloudy": ss.Likelihood([1, 3])})
    >>> round(marginals["Cloudy"]["yes"], 2)
    0.75
    """

    weights: tuple[float, ...]
    labels: tuple[Label, ...] | None
    shape: tuple[int, ...]

    def __init__(self, weights: Iterable[float] | Mapping[Any, float]) -> None:
        weights_by_label = dict(weights.items()) if hasattr(weights, "items") else None
        try:
            weight_array = _as_weight_array(weights if weights_by_label is None else weights_by_label.values())
        except TypeError, ValueError:
            weight_array = np.array(np.nan)  # fails the check below
        if (
            isinstance(weights, str | set | frozenset)
            or weight_array.ndim == 0
            or (weight_array.ndim > 1 and weights_by_label is not None)
            or not np.all((weight_array >= 0) & (weight_array < np.inf))
        ):
            raise EvidenceError(f"Likelihood takes a list of finite, non-negative weights, but got {weights!r}.")
        vars(self).update(
            weights=tuple(weight_array.ravel().tolist()),
            labels=None if weights_by_label is None else tuple(weights_by_label),
            shape=weight_array.shape,
        )

    def _build_state_weights(self, domain: Domain, variable_index: int) -> Floats:
        states = domain.labels[variable_index]
        if self.labels is None:
            codes = list(range(len(self.weights)))
        else:
            codes = [domain.encode_label(variable_index, label) for label in self.labels]
        if len(self.shape) > 1 or sorted(codes) != list(range(len(states))):
            shape_text = " x ".join(map(str, self.shape))
            raise EvidenceError(
                f"The Likelihood for {domain.variables[variable_index]!r} has {shape_text} weights, "
                f"but needs one for each of its states: {format_values(states)}."
            )
        return np.array(self.weights)[np.argsort(codes)]


class Evidence:
    """Evidence that has been validated against a domain and encoded as arrays.

    Parameters
    ----------
    domain : Domain
        The variables of the model.
    observations : mapping, optional
        A label, a number, a `OneOf` or a `Likelihood` for each observed variable, by name. A variable in a plate takes
        an array of those. None and NaN are missing values.

    Attributes
    ----------
    domain : Domain
        The variables of the model.
    codes : array of shape (variable_count,)
        The code of each variable's observed state, or -1.
    log_weights : array of shape (state_count,), or None
        The log likelihood that `OneOf` and `Likelihood` evidence gives each state, at the offsets
        `domain.state_starts`. It is None without such evidence.
    values : array of shape (variable_count,), or None
        The observed value of each continuous variable, or NaN. It is None if all variables are discrete.

    Raises
    ------
    EvidenceError
        If a name, a label or a value does not fit `domain`, or if a variable is specified twice.
    """

    __slots__ = ("codes", "domain", "log_weights", "values")

    def __init__(self, domain: Domain, observations: Any = None) -> None:
        self.domain = domain
        codes = domain.unobserved_codes.copy()
        self.codes: Codes = codes
        self.log_weights: Floats | None = None
        self.values: Floats | None = np.full(len(domain), np.nan) if domain.has_continuous else None
        if observations is None:
            return
        try:  # the fast path, for a dict in which every name and label is spelled exactly as in the model
            variable_indices = domain.name_matcher.exact_indices
            labels = domain.labels
            for name, value in dict.items(observations):
                index = variable_indices[name]
                if labels[index]:
                    codes[index] = labels[index].index(value)
                else:
                    self.values[index] = _parse_continuous_observation(domain, index, value)  # type: ignore[index]
            return
        except KeyError, TypeError, ValueError:
            pass
        self._encode_observations(observations)

    @property
    def observed(self) -> list[int]:
        """The sorted indices of the variables that have hard or soft evidence."""
        is_observed = self.codes >= 0
        if self.log_weights is not None:
            weighted_state_indices = np.flatnonzero(self.log_weights)
            is_observed[np.searchsorted(self.domain.state_starts, weighted_state_indices, "right") - 1] = True
        if self.values is not None:
            is_observed |= ~np.isnan(self.values)
        return np.flatnonzero(is_observed).tolist()

    @property
    def max_log_weight(self) -> float:
        """The largest log weight that `Likelihood` evidence gives to any assignment."""
        if self.log_weights is None:
            return 0.0
        state_starts = self.domain.state_starts[:-1][self.domain.sizes > 0]
        return float(np.maximum.reduceat(self.log_weights, state_starts).sum())

    @property
    def cache_key(self) -> bytes:
        """A hashable value that is equal for equal evidence."""
        arrays = (self.codes, self.log_weights, self.values)
        return b"".join([array.tobytes() for array in arrays if array is not None])

    def log_likelihood(self, variable_index: int) -> Floats:
        """Return the log weight that hard or soft evidence puts on each state of a discrete variable.

        Parameters
        ----------
        variable_index : int
            The index of the variable in the domain.

        Returns
        -------
        array of shape (label_count,)
            A new array. It has -inf for the states that the evidence excludes, and is all zeros without evidence.
        """
        start, stop = self.domain.state_starts[variable_index : variable_index + 2]
        if self.codes[variable_index] >= 0:
            return np.where(np.arange(stop - start) == self.codes[variable_index], 0.0, -np.inf)
        if self.log_weights is None:
            return np.zeros(stop - start)
        return self.log_weights[start:stop].copy()

    def copy_with_codes(self, variable_indices: Any, codes: Any) -> Evidence:
        """Return a copy of this evidence in which additional variables are observed.

        Parameters
        ----------
        variable_indices : array_like of int
            The variables to observe.
        codes : array of shape (variable_count,)
            An assignment of all variables, of which the entries at `variable_indices` are used.

        Returns
        -------
        Evidence
            New evidence, which shares `log_weights` and `values` with this one.
        """
        evidence = Evidence(self.domain)
        evidence.codes[:] = self.codes
        evidence.codes[variable_indices] = codes[variable_indices]
        evidence.log_weights = self.log_weights
        evidence.values = self.values
        return evidence

    def extend_to_domain(self, domain: Domain) -> Evidence:
        """Return the same evidence in a larger domain.

        Parameters
        ----------
        domain : Domain
            A domain that starts with the variables of this evidence.

        Returns
        -------
        Evidence
            New evidence, in which the additional variables are unobserved.
        """
        evidence = Evidence(domain)
        evidence.codes[: self.codes.size] = self.codes
        if self.log_weights is not None:
            evidence.log_weights = np.pad(self.log_weights, (0, domain.state_starts[-1] - self.log_weights.size))
        if self.values is not None and evidence.values is not None:
            evidence.values[: self.values.size] = self.values
        return evidence

    def impossible(self) -> ImpossibleEvidence:
        """Build the exception that reports that this evidence has probability zero.

        Returns
        -------
        ImpossibleEvidence
            The exception, for the caller to raise.
        """
        if not self.observed:
            return ImpossibleEvidence("Every assignment of the model has weight zero. Check its factors' zeros.")
        return ImpossibleEvidence(
            f"The evidence {self} has probability zero under the model, so it has no posterior. "
            "Check the observations, or the zeros in the tables that connect them."
        )

    def __repr__(self) -> str:
        observed_indices = self.observed
        items = [self._format_observation(index) for index in observed_indices[:_MAX_DISPLAYED_VARIABLES]]
        if len(observed_indices) > len(items):
            items.append("...")
        return "{" + ", ".join(items) + "}"

    def _format_observation(self, variable_index: int) -> str:
        name = self.domain.variables[variable_index]
        code = self.codes[variable_index]
        if code >= 0:
            return f"{name!r}: {self.domain.labels[variable_index][code]!r}"
        if self.values is not None and not self.domain.labels[variable_index]:
            return f"{name!r}: {self.values[variable_index]}"
        weights = np.exp(self.log_likelihood(variable_index)).round(6).tolist()
        return f"{name!r}: Likelihood([{format_values(weights)}])"

    def _encode_observations(self, observations: Any) -> None:
        """Encode evidence in any accepted form, including inexact spellings, soft evidence and arrays for plates."""
        if not hasattr(observations, "items"):
            raise EvidenceError(f"Evidence is a dict from variables to labels, but got {observations!r}.")
        names_by_index: dict[int, object] = {}
        plate_observations: dict[PlateVariable, Any] = {}
        for name, value in observations.items():
            plate_variable = self.domain.find_plate_variable(name)
            if plate_variable:
                if plate_observations.setdefault(plate_variable, value) is not value:
                    raise EvidenceError(
                        f"{plate_variable.name!r} is given twice, in different spellings. Give it once."
                    )
                continue
            index = self.domain.get_index(name)
            if index in names_by_index:
                raise EvidenceError(f"{names_by_index[index]!r} and {name!r} are the same variable. Give it once.")
            names_by_index[index] = name
            if self.values is not None and not self.domain.labels[index]:
                self.values[index] = _parse_continuous_observation(self.domain, index, value)
            elif isinstance(value, OneOf | Likelihood):
                self._set_state_weights(index, value._build_state_weights(self.domain, index))
            elif isinstance(value, list | tuple | set | Mapping) or np.ndim(value) > 0:
                raise EvidenceError(
                    f"The evidence on {name!r} is a {type(value).__name__}. "
                    "Give one label, ss.OneOf([labels]) or ss.Likelihood([weights])."
                )
            elif not _is_missing(value):
                self.codes[index] = self.domain.encode_label(index, value)
        for plate_variable, value in plate_observations.items():
            if value is None:
                continue
            explicit_indices = [
                index for index in names_by_index if plate_variable.start <= index < plate_variable.stop
            ]
            if isinstance(value, Likelihood):
                self._encode_plate_likelihood(plate_variable, value, explicit_indices)
            else:
                self._encode_plate_array(plate_variable, value, explicit_indices)

    def _encode_plate_array(self, plate_variable: PlateVariable, array: Any, explicit_indices: list[int]) -> None:
        """Encode an array with an element for each member of `plate_variable`.

        The members at `explicit_indices` have evidence under their own names, so their elements must be missing.
        """
        from sepset.data.cases import encode_plate_evidence

        member_values, soft_evidence = encode_plate_evidence(self.domain, plate_variable, array, OneOf | Likelihood)
        for index in explicit_indices:
            member_value = member_values[index - plate_variable.start]
            is_observed = member_value >= 0 if plate_variable.labels else not np.isnan(member_value)
            if index in soft_evidence or is_observed:
                raise _build_duplicate_member_error(plate_variable, index)
        destination = self.codes if plate_variable.labels else self.values
        assert destination is not None
        explicit_values = destination[explicit_indices]
        destination[plate_variable.start : plate_variable.stop] = member_values
        destination[explicit_indices] = explicit_values
        for index, observation in soft_evidence.items():
            self._set_state_weights(index, observation._build_state_weights(self.domain, index))

    def _encode_plate_likelihood(
        self, plate_variable: PlateVariable, likelihood: Likelihood, explicit_indices: list[int]
    ) -> None:
        """Encode one `Likelihood` for all members of `plate_variable`, none of which may be in `explicit_indices`."""
        expected_shape = (*plate_variable.shape, len(plate_variable.labels))
        if likelihood.shape != expected_shape:
            raise EvidenceError(
                f"The Likelihood for {plate_variable.name!r} has shape {likelihood.shape}, but needs a weight for each "
                f"state of each member: {expected_shape}."
            )
        if explicit_indices:
            raise _build_duplicate_member_error(plate_variable, explicit_indices[0])
        self._set_state_weights(plate_variable.start, np.array(likelihood.weights))

    def _set_state_weights(self, variable_index: int, weights: Floats) -> None:
        """Store the logs of `weights`, starting at the first state of a variable. They may span several variables."""
        if self.log_weights is None:
            self.log_weights = np.zeros(self.domain.state_starts[-1])
        start = self.domain.state_starts[variable_index]
        self.log_weights[start : start + weights.size] = log_allowing_zero(weights)


def _build_duplicate_member_error(plate_variable: PlateVariable, variable_index: int) -> EvidenceError:
    member_name = plate_variable.get_member_name(variable_index)
    return EvidenceError(f"{member_name!r} is given twice: by its own name, and in {plate_variable.name!r}.")


def _as_weight_array(weights: Any) -> Floats:
    return np.array(weights if isinstance(weights, np.ndarray) else list(weights), np.float64)


def _parse_continuous_observation(domain: Domain, variable_index: int, value: Any) -> float:
    """Return `value` as a float, or NaN if it is a missing value."""
    if isinstance(value, float) and -MAX_GAUSSIAN_MAGNITUDE <= value <= MAX_GAUSSIAN_MAGNITUDE:
        return value
    if np.ndim(value) == 0 and _is_missing(value):
        return np.nan
    return domain.parse_continuous_value(variable_index, value)


def _is_missing(value: Any) -> bool:
    pandas = sys.modules.get("pandas")  # pandas.NA can exist only if pandas has been imported
    return value is None or (pandas is not None and value is pandas.NA) or bool(value != value)
