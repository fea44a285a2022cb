"""Pickling models and estimators as versioned data, so that a pickle does not depend on any internal name.

A pickle names one function, `sepset.from_pickle_data`, and holds a version and a dict. The dict is the object's
`to_data()`, or for an object that can hold a user's function or a plugin's object, the arguments of its public
constructor. The parts of a container are pickled in the same way, each on its own.
"""

import copyreg
import dataclasses
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sepset.chain_graph import ChainGraph, Component
from sepset.errors import FormatError
from sepset.graphs.structure import Structure
from sepset.io.serialization import describe_ordered_labels, from_data
from sepset.models.bayesian import BayesianNetwork
from sepset.models.compact_conditionals import Deterministic, NoisyMax, NoisyOr
from sepset.models.conditional import RenamedConditional
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.features import Feature
from sepset.models.fit_info import FitInfo
from sepset.models.gaussian import Gaussian
from sepset.models.loglinear import LogLinear
from sepset.models.markov import MarkovNetwork
from sepset.models.pairwise import PairwiseMRF
from sepset.models.plates import Plate
from sepset.models.table_validation import PRESERVE_ARRAYS
from sepset.utils.label_types import OrderedLabels

PICKLE_VERSION = 1
IS_PICKLING: ContextVar[bool] = ContextVar("is_pickling", default=False)
"""While it is set, `to_data` includes users' functions and features as they are, instead of raising an error."""

type PickleData = dict[str, Any]
type Reduction = tuple[Callable[..., Any], tuple[int, PickleData]]

_INTERNAL_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "FitInfo": FitInfo.from_data,
    "OrderedLabels": OrderedLabels,
    "RenamedConditional": RenamedConditional,
}
"""The constructors of the parts that have no public path, by their names in a pickle."""


def from_pickle_data(version: int, data: Mapping[str, Any]) -> Any:
    """Rebuild a pickled model or estimator. `pickle.load` calls this function, so programs do not need to.

    Parameters
    ----------
    version : int
        The version of the data.
    data : mapping
        The data that pickling the object produced.

    Returns
    -------
    object
        The model, estimator or part of one.

    Raises
    ------
    FormatError
        If a later release of Sepset wrote the pickle, in a version that this one does not know.
    """
    if version > PICKLE_VERSION:
        raise FormatError(f"The pickle has version {version}, but this release reads {PICKLE_VERSION}. Upgrade Sepset.")
    if "data" in data:
        instance = from_data(data["data"])
    else:
        name = data["constructor"]
        constructor = _INTERNAL_CONSTRUCTORS.get(name) or pkgutil.resolve_name(name)
        instance = constructor(*data.get("arguments", ()), **data.get("keywords", {}))
    if "attributes" in data:
        vars(instance).update(data["attributes"])
    return instance


from_pickle_data.__module__ = "sepset"  # the path that pickles name


@contextmanager
def collect_pickle_data() -> Iterator[None]:
    """Make `to_data` keep arrays, functions and features as objects, for the duration of the context."""
    with PRESERVE_ARRAYS.set(True), IS_PICKLING.set(True):
        yield


def build_reduction(data: PickleData) -> Reduction:
    """Return the value of `__reduce__` for an object that `from_pickle_data` rebuilds from `data`."""
    return from_pickle_data, (PICKLE_VERSION, data)


def reduce_dataclass(public_path: str, instance: Any) -> Reduction:
    """Return the reduction of a dataclass, from its fields and its path in the form "module:name"."""
    keywords = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return build_reduction({"constructor": public_path, "keywords": keywords})


def _reduce_part(instance: Any, data: PickleData) -> Reduction:
    fit_info = getattr(instance, "fit_info", None)
    if fit_info is not None:
        data["attributes"] = {"fit_info": fit_info}
    return build_reduction(data)


def _reduce_to_data(instance: Any) -> Reduction:
    with collect_pickle_data():
        data = instance.to_data() | describe_ordered_labels(instance)
    if isinstance(instance, CPT | NoisyMax):
        data["states"] = instance.states  # a list would lose whether they are ordered
    return _reduce_part(instance, {"data": data})


def _reduce_to_arguments(instance: Any, *arguments: Any, **keywords: Any) -> Reduction:
    public_path = f"sepset:{type(instance).__name__}"
    return _reduce_part(instance, {"constructor": public_path, "arguments": arguments, "keywords": keywords})


def _reduce_feature(feature: Feature) -> Reduction:
    if feature.function is None:
        return _reduce_to_data(feature)
    return _reduce_to_arguments(feature, feature.scopes, feature.function, feature.weight, feature.name)


def _reduce_gaussian(gaussian: Gaussian) -> Reduction:
    parameters = {"intercept": gaussian.intercept, "weights": gaussian.weights, "sd": gaussian.sd}
    return _reduce_to_arguments(gaussian, gaussian.variable, gaussian.parents, **parameters)


def _reduce_structure(structure: Structure) -> Reduction:
    variables = structure.variables
    graph = structure.mixed_graph
    directed_edges = [(variables[parent], variables[child]) for parent, child in graph.directed_edges.tolist()]
    undirected_edges = [(variables[first], variables[second]) for first, second in graph.undirected_edges.tolist()]
    return _reduce_to_arguments(structure, directed_edges, undirected_edges, variables)


def _reduce_fit_info(fit_info: FitInfo) -> Reduction:
    with collect_pickle_data():
        return build_reduction({"constructor": "FitInfo", "arguments": (fit_info.to_data(),)})


def _reduce_internal_part(part: Any, *arguments: Any) -> Reduction:
    return build_reduction({"constructor": type(part).__name__, "arguments": arguments})


_REDUCERS: dict[type, Callable[[Any], Reduction]] = {
    **dict.fromkeys((CPT, Factor, LogLinear, MarkovNetwork, NoisyMax, PairwiseMRF), _reduce_to_data),
    BayesianNetwork: lambda model: _reduce_to_arguments(model, model.declarations),
    ChainGraph: lambda model: _reduce_to_arguments(model, model.parts, dict(model.states)),
    Component: lambda component: _reduce_to_arguments(component, component.variables, component.factors),
    Deterministic: lambda node: _reduce_to_arguments(node, node.variable, node.states, node.function, node.parents),
    Feature: _reduce_feature,
    FitInfo: _reduce_fit_info,
    Gaussian: _reduce_gaussian,
    NoisyOr: lambda node: _reduce_to_arguments(
        node, node.variable, node.states, node.parents, node.strengths, node.leak
    ),
    OrderedLabels: lambda labels: _reduce_internal_part(labels, list(labels)),
    Plate: lambda plate: _reduce_to_arguments(plate, plate.index, plate.size, plate.conditionals, plate.first),
    RenamedConditional: lambda node: _reduce_internal_part(node, node.shared, node.variable, node.parents),
    Structure: _reduce_structure,
}

# The models are in a lower layer than their serialization, so they cannot name it in a `__reduce__` method. A
# registration applies to the exact class, and leaves the pickling of a user's subclass to that subclass.
for _model_type, _reducer in _REDUCERS.items():
    copyreg.pickle(_model_type, _reducer)
