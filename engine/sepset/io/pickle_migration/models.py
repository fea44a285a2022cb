"""Rebuilding models, their parts, evidence and results from the state that commit 9c57b96 pickled.

Each `restore_` function initializes an empty instance in place, because other pickled objects may already refer to it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sepset.chain_graph import Component
from sepset.data.evidence import Likelihood, OneOf
from sepset.graphs.structure import Structure
from sepset.io.pickle_migration.placeholders import TuplePlaceholder
from sepset.models.base import Model
from sepset.models.compact_conditionals import Deterministic, NoisyMax, NoisyOr
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.features import Feature
from sepset.models.fit_info import FitInfo
from sepset.models.gaussian import Gaussian
from sepset.models.pairwise import PairwiseMRF
from sepset.models.plates import Plate
from sepset.models.table_validation import serialize_parameter
from sepset.results import Assignment, Distribution, Marginals
from sepset.utils.typing import Floats, Labels, Name

type State = dict[str, Any]

INTERNAL_ATTRIBUTES = {"_kind", "_values", "arrays", "links", "stand_in"}
"""The private and cached attributes that a subclass inherited from its built-in class."""


def build_cpt(variable: Name, states: Labels, table: Any, parents: tuple[Name, ...]) -> CPT:
    """Return a CPT whose rows get the tolerance of a file, since the release did not apply the rounding rule."""
    keys = None
    if isinstance(table, Mapping):
        keys = list(table)
        table = list(table.values())
    return CPT.from_data({"variable": variable, "states": states, "parents": parents, "keys": keys, "table": table})


def build_factor(variables: tuple[Name, ...], table: Floats, states: Mapping[Name, Labels], is_log: bool) -> Factor:
    """Return the factor whose `table` holds its weights, or their logarithms if `is_log`."""
    data: dict[str, Any] = {"variables": variables, "states": list(states.items())}
    if is_log:
        data["energies"] = 0.0 - table
    else:
        data["values"] = table
    return Factor.from_data(data)


def build_pairwise_mrf(
    model_type: type[PairwiseMRF], unary_energy: Floats, edges: Any, pair_energy: Floats, weights: Any, neighbors: Any
) -> PairwiseMRF:
    """Return a model over `edges`, or over a grid with `neighbors` neighbors if `edges` is None."""
    data = {"unary_energy": unary_energy, "edges": edges, "pair_energy": pair_energy, "weights": weights}
    return model_type.from_data(data | {"neighbours": neighbors})


def copy_attributes(source: object, instance: object) -> None:
    """Initialize the empty `instance` with the attributes of `source`."""
    vars(instance).update(vars(source))


def describe_statistics(statistics: TuplePlaceholder | None) -> dict[str, Any] | None:
    """Return the data of the sufficient statistics that a fit keeps for `update=True`."""
    if statistics is None:
        return None
    if len(statistics) == 2:
        counts, total_weight = statistics
        return {"counts": counts, "weight": total_weight}
    counts, moments, continuous_summary = statistics
    summary_arrays = None
    if continuous_summary is not None:
        column_summaries, case_counts = continuous_summary
        summary_arrays = [*column_summaries, case_counts]
    return {"counts": counts, "moments": list(moments), "spreads": summary_arrays}


def _restore_fit_info(instance: FitInfo, state: State) -> None:
    data = state | {"statistics": describe_statistics(state["statistics"])}
    copy_attributes(FitInfo.from_data(data), instance)


def _restore_noisy_max(instance: NoisyMax, state: State) -> None:
    data = state | {"effects": list(map(serialize_parameter, state["effects"]))}
    copy_attributes(NoisyMax.from_data(data), instance)


def _restore_feature(instance: Feature, state: State) -> None:
    values = state["_values"]
    if callable(values):
        Feature.__init__(instance, state["scopes"], values, state["weight"], state["name"])
        return
    if state["_kind"] == "function":
        values = list(values.items())
    copy_attributes(Feature.from_data(state | {"kind": state["_kind"], "values": values}), instance)


def _restore_structure(instance: Structure, state: State) -> None:
    variables = state["domain"].variables
    directed_edges = [(variables[tail], variables[head]) for tail, head in state["links"].directed]
    undirected_edges = [(variables[first], variables[second]) for first, second in state["links"].undirected]
    Structure.__init__(instance, directed_edges, undirected_edges, variables)


def _restore_likelihood(instance: Likelihood, state: State) -> None:
    if state["labels"] is None:
        Likelihood.__init__(instance, np.reshape(state["weights"], state["shape"]))
    else:
        Likelihood.__init__(instance, dict(zip(state["labels"], state["weights"], strict=True)))


def _restore_model_attributes(instance: Model, state: State) -> None:
    """Set `fit_info`, and the attributes of a plugin's model."""
    for name in state.keys() - INTERNAL_ATTRIBUTES:
        vars(instance)[name] = state[name]


def restore_dataclass(instance: Any, state: State) -> None:
    """Initialize a text feature, a pixel feature or a `MixingModel` from its fields."""
    arguments = {field.name: state[field.name] for field in dataclasses.fields(instance) if field.name in state}
    type(instance).__init__(instance, **arguments)


def _make_constructor_call(
    instance_type: Any, positional_names: tuple[str, ...], keyword_names: tuple[str, ...] = ()
) -> Callable[[Any, State], None]:
    """Return a function that passes the named attributes of the state to the constructor of `instance_type`."""

    def call_constructor(instance: Any, state: State) -> None:
        arguments = [state[name] for name in positional_names]
        keywords = {name: state[name] for name in keyword_names}
        instance_type.__init__(instance, *arguments, **keywords)

    return call_constructor


_CONSTRUCTOR_ARGUMENTS: dict[type, tuple[tuple[str, ...], ...]] = {
    Assignment: (("domain", "_codes", "log_score", "info"),),
    Component: (("variables", "factors"),),
    Deterministic: (("variable", "states", "function", "parents"),),
    Distribution: (("_domain", "_positions", "values", "info"),),
    Gaussian: (("variable", "parents"), ("intercept", "weights", "sd")),
    Marginals: (("domain", "flat", "info"),),
    NoisyOr: (("variable", "states", "parents", "strengths", "leak"),),
    OneOf: (("labels",),),
    Plate: (("index", "size", "conditionals", "first"),),
}
"""The pickled attributes that are each constructor's positional arguments, and then its keyword arguments."""

RESTORERS: dict[type, Callable[[Any, State], None]] = {
    Feature: _restore_feature,
    FitInfo: _restore_fit_info,
    Likelihood: _restore_likelihood,
    Model: _restore_model_attributes,
    NoisyMax: _restore_noisy_max,
    Structure: _restore_structure,
    **{
        instance_type: _make_constructor_call(instance_type, *names)
        for instance_type, names in _CONSTRUCTOR_ARGUMENTS.items()
    },
}
"""The function that initializes an instance of each class, or of a subclass, from its pickled state."""
