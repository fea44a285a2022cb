"""Log-linear models, whose energy is a weighted sum of features."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sepset.data.states import States, validate_states
from sepset.errors import EvidenceError, ModelError
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.models.factor import Factor, build_factor_from_log_values
from sepset.models.features import Feature, build_indicator_features
from sepset.models.markov import build_interaction_graph
from sepset.models.table_validation import MAX_ENERGY, MAX_TABULATED_ENTRIES, align_with_names
from sepset.utils.names import NameMatcher, as_names, format_values, suggestion
from sepset.utils.typing import Floats, Indices, Labels, Name

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

type _TableStarts = dict[tuple[Name, ...], int]
"""For each distinct scope, the start of its table in the concatenated tables of all factors."""


class FeatureEntries(NamedTuple):
    """The nonzero values of all features, as a sparse matrix in coordinate form."""

    feature_indices: Indices
    """Shape (nonzero_count,): the feature of each value."""
    entry_indices: Indices
    """Shape (nonzero_count,): the index of each value in the concatenated tables of all factors."""
    values: Floats
    """Shape (nonzero_count,)."""


class LogLinear(Model):
    """A distribution that is proportional to exp(-sum of weight * feature(x)).

    A weight is an energy, so a positive weight makes the assignments with a positive feature value less probable.

    Parameters
    ----------
    features : iterable of Feature
        The weighted features. Any number of them may have the same scope.
    states : mapping, optional
        The labels of each variable, which also sets their order. A variable may be omitted if a feature's table implies
        its number of states, and then has the labels 0..k-1.

    Attributes
    ----------
    features : tuple of Feature
        The features, with functions replaced by their tables.
    weights : mapping
        The weight of each feature, by its name, or by its index if it has none.
    feature_entries : FeatureEntries
        The nonzero values of all features, as a sparse matrix.

    Raises
    ------
    ModelError
        If a variable has no labels, if a feature does not fit its variables, if two features have the same name, if a
        scope has more than 2**25 assignments, or if a weight times a value is neither within 1e9 of 0 nor +inf.

    Examples
    --------
    >>> import sepset as ss
    >>> agreement = ss.Feature.equality(["A", "B"], weight=-1.0, name="agree")
    >>> model = ss.LogLinear([agreement], states={"A": [0, 1], "B": [0, 1]})
    >>> round(ss.infer(model).marginals({"A": 1})["B"][1], 3)
    0.731
    """

    features: tuple[Feature, ...]
    weights: Mapping[Name, float]
    feature_entries: FeatureEntries
    _table_starts: _TableStarts
    _entry_count: int

    def __init__(self, features: Iterable[Feature], states: States | None = None) -> None:
        source_features = tuple(features) if isinstance(features, Iterable) else None
        if source_features is None or not all(isinstance(feature, Feature) for feature in source_features):
            raise ModelError("A LogLinear model takes a list of Feature objects.")
        labels_by_name = _infer_states(source_features, states)
        super().__init__(labels_by_name)
        keys = [index if feature.name is None else feature.name for index, feature in enumerate(source_features)]
        feature_names = as_names(keys, "The features' names")
        table_starts, entry_count = _compute_table_starts(source_features, labels_by_name)
        tabulated_features = tuple(feature.tabulate_function(labels_by_name) for feature in source_features)
        weights = {name: feature.weight for name, feature in zip(feature_names, tabulated_features, strict=True)}
        vars(self).update(
            features=tabulated_features,
            weights=MappingProxyType(weights),
            feature_entries=_collect_feature_entries(tabulated_features, labels_by_name, table_starts),
            _table_starts=table_starts,
            _entry_count=entry_count,
        )
        self._require_bounded_energies()

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """A factor for each distinct scope, in the order of first use, that sums the features on that scope."""
        return tuple(
            build_factor_from_log_values({name: self.states[name] for name in scope}, log_table)
            for scope, log_table in zip(self._table_starts, self._build_log_tables(), strict=True)
        )

    @property
    def graph(self) -> nx.Graph[Name]:
        """The structure, as a new networkx `Graph` in which the variables of each scope form a clique."""
        return build_interaction_graph(self.variables, self._table_starts)

    def with_weights(self, weights: Iterable[float] | Mapping[Any, float]) -> LogLinear:
        """Return a model with the same features and other weights.

        Parameters
        ----------
        weights : list or dict
            A weight for every feature, in order, or a dict of the weights that change, with the keys of `weights`.

        Returns
        -------
        LogLinear
            A new model.

        Raises
        ------
        ModelError
            If the list has the wrong length, if a key is unknown, or if a weight is out of range.
        """
        if hasattr(weights, "items"):
            weights = dict(self.weights) | dict(weights.items())
        ordered_weights = align_with_names(list(self.weights), weights, "The weights of the model", "features")
        return LogLinear(map(Feature.with_weight, self.features, ordered_weights, strict=True), self.states)

    def feature_counts(self, frame: pd.DataFrame) -> pd.Series[float]:
        """Compute the empirical count of each feature. `Inference.feature_counts` computes the expected counts.

        Parameters
        ----------
        frame : pandas.DataFrame
            Rows in which every variable of a feature is observed.

        Returns
        -------
        pandas.Series
            For each feature, the mean over the rows of its sum over its scopes.

        Raises
        ------
        EvidenceError
            If the frame has no rows, or has a missing value for a variable of a feature.
        """
        from sepset.data.cases import FrameCases

        cases = FrameCases(self.domain, frame)
        form = self.arrays
        missing_indices = np.setdiff1d(form.scope_variables, cases.fully_observed_indices).tolist()
        advice = "ss.infer(model).feature_counts(frame) takes expectations over missing values."
        if missing_indices:
            raise EvidenceError(f"Some row lacks {format_values(self._get_names(missing_indices))}. {advice}")
        if not len(cases):
            raise EvidenceError(f"The frame has no rows. {advice}")
        entry_counts = np.zeros(self._entry_count)
        column_indices = {variable: index for index, variable in enumerate(cases.discrete_indices)}
        for _, codes in cases.iter_batches():
            for factor_index, table_start in enumerate(form.table_starts):
                entry_indices = np.zeros(codes.shape[1], np.int64)
                for variable in form.scope(factor_index).tolist():
                    entry_indices = entry_indices * form.sizes[variable] + codes[column_indices[variable]]
                np.add.at(entry_counts, table_start + entry_indices, 1.0)
        return self.aggregate_feature_counts(entry_counts / len(cases))

    def aggregate_feature_counts(self, entry_counts: Floats, absolute: bool = False) -> pd.Series[float]:
        """Convert the counts of table entries to the counts of features.

        Parameters
        ----------
        entry_counts : array of shape (entry_count,)
            The count of each entry of the concatenated tables of `factors`.
        absolute : bool, default False
            Whether to use the absolute values of the features, as for propagating errors.

        Returns
        -------
        pandas.Series
            For each feature, the sum of its values times the counts of their entries.
        """
        import pandas as pd

        entries = self.feature_entries
        values = np.abs(entries.values) if absolute else entries.values
        sums = np.bincount(entries.feature_indices, values * entry_counts[entries.entry_indices], len(self.features))
        return pd.Series(sums, pd.Index(list(self.weights), name="feature"), float, "count")

    def lower(self) -> ArrayForm:
        """Build the array form, which `arrays` caches.

        Returns
        -------
        ArrayForm
            A form with a factor for each distinct scope.
        """
        log_tables = self._build_log_tables()
        return ArrayForm.from_tables(self.domain, self._table_starts, log_tables, is_log_space=True, is_directed=False)

    def count_free_parameters(self) -> int:
        """Count the free parameters that `parameter_count` reports.

        Returns
        -------
        int
            The number of finite weights.
        """
        return sum(map(math.isfinite, self.weights.values()))

    def to_data(self) -> dict[str, Any]:
        """Serialize the model to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds the model exactly.
        """
        states = [[name, list(labels)] for name, labels in self.states.items()]
        return {"type": "LogLinear", "states": states, "features": [feature.to_data() for feature in self.features]}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> LogLinear:
        """Rebuild a model from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        LogLinear
            The model.
        """
        return cls(map(Feature.from_data, data["features"]), dict(data["states"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.features, dict(self.states))

    def _compute_weighted_values(self) -> Floats:
        """Return each value in `feature_entries` times the weight of its feature."""
        weights: Floats = np.array(list(self.weights.values()))
        return weights[self.feature_entries.feature_indices] * self.feature_entries.values

    def _require_bounded_energies(self) -> None:
        energies = self._compute_weighted_values()
        invalid_indices = np.flatnonzero((np.abs(energies) > MAX_ENERGY) & (energies != np.inf))
        if invalid_indices.size:
            invalid_index = invalid_indices[0]
            feature_name = list(self.weights)[self.feature_entries.feature_indices[invalid_index]]
            raise ModelError(
                f"The feature {feature_name!r} gives the energy {energies[invalid_index]:g}. "
                f"Its weight times each value must be within {MAX_ENERGY:g} of 0, or +inf."
            )

    def _build_log_tables(self) -> list[Floats]:
        energies = np.bincount(self.feature_entries.entry_indices, self._compute_weighted_values(), self._entry_count)
        log_values: Any = 0.0 - energies
        return [log_values[start:stop] for start, stop in pairwise([*self._table_starts.values(), self._entry_count])]


def convert_factors_to_log_linear(factors: Sequence[Factor], states: Mapping[Name, Labels]) -> LogLinear:
    """Return a model with an indicator for each nonzero energy. A factor without variables is a constant feature."""
    features = []
    for factor in factors:
        if factor.variables:
            features += build_indicator_features(factor)
        else:
            name, labels = next(iter(states.items()))
            features.append(Feature([name], np.ones(len(labels)), factor.energies.item()))
    return LogLinear(features, states)


def _infer_states(features: Sequence[Feature], declared_states: States | None) -> dict[Name, Labels]:
    """Return `declared_states`, followed by the labels 0..k-1 for the variables whose size a table implies."""
    labels_by_name = {} if declared_states is None else validate_states(declared_states)
    implied_sizes = {name: size for feature in features for name, size in feature.iter_implied_sizes()}
    used_names = dict.fromkeys([name for feature in features for scope in feature.scopes for name in scope])
    for name in used_names:
        if name in labels_by_name:
            continue
        if name not in implied_sizes:
            message = f"{name!r} is in a feature, but has no labels. List them in states=."
            raise ModelError(message + suggestion(name, labels_by_name))
        labels_by_name[name] = tuple(range(implied_sizes[name]))
    return labels_by_name


def _compute_table_starts(features: Sequence[Feature], states: Mapping[Name, Labels]) -> tuple[_TableStarts, int]:
    """Return the start of the table of each distinct scope, and the total number of entries."""
    table_starts: _TableStarts = {}
    entry_count = 0
    for scope in dict.fromkeys(scope for feature in features for scope in feature.scopes):
        table_size = math.prod([len(states[name]) for name in scope])
        if table_size > MAX_TABULATED_ENTRIES:
            raise ModelError(
                f"The scope {format_values(scope)} has over {MAX_TABULATED_ENTRIES:,} assignments. "
                "Split it into smaller scopes."
            )
        table_starts[scope] = entry_count
        entry_count += table_size
    return table_starts, entry_count


def _collect_feature_entries(
    features: Sequence[Feature], states: Mapping[Name, Labels], table_starts: _TableStarts
) -> FeatureEntries:
    # array.array is cheap to extend both for the many features with a few entries and for those with millions.
    scope_records = array("q")  # for each scope of each feature: its feature, its table's start, its number of values
    entry_offsets = array("q")
    values = array("d")
    # Variables with equal labels share a matcher, which is hashed by identity, in constant time.
    shared_matchers: dict[tuple[Labels, tuple[type, ...]], NameMatcher] = {}
    matchers_by_name = {}
    for name, labels in states.items():
        key = (labels, tuple(map(type, labels)))  # the labels 0 and False are equal
        if key not in shared_matchers:
            shared_matchers[key] = NameMatcher(labels)
        matchers_by_name[name] = shared_matchers[key]
    for feature_index, feature in enumerate(features):
        entries_by_matchers: dict[tuple[NameMatcher, ...], tuple[Any, Any]] = {}
        for scope in feature.scopes:
            matchers = tuple(map(matchers_by_name.__getitem__, scope))
            scope_entries = entries_by_matchers.get(matchers)
            if scope_entries is None:
                scope_entries = feature.find_nonzero_entries(scope, matchers)
                entries_by_matchers[matchers] = scope_entries
            scope_offsets, scope_values = scope_entries
            scope_records.extend((feature_index, table_starts[scope], len(scope_offsets)))
            entry_offsets += scope_offsets
            values += scope_values
    feature_indices, starts, value_counts = np.array(scope_records, np.int64).reshape(-1, 3).T
    entry_indices = starts.repeat(value_counts) + np.array(entry_offsets, np.int64)
    return FeatureEntries(feature_indices.repeat(value_counts), entry_indices, np.array(values))
