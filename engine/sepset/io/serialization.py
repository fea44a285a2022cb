"""Conversion of models, their components and fitted estimators to and from built-in Python containers."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from sepset.chain_graph import ChainGraph, Component
from sepset.data.domain import Domain
from sepset.errors import ModelError, Unsupported
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.compact_conditionals import NoisyMax, NoisyOr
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
from sepset.registry import get_registry
from sepset.utils.label_types import OrderedLabels
from sepset.utils.names import suggestion

_CONTAINER_TYPES = (BayesianNetwork, ChainGraph, Plate)
"""The types whose parts can have any registered type, so that only this module can decode them."""
_BUILT_IN_TYPES: dict[str, type] = {
    built_in_type.__name__: built_in_type
    for built_in_type in (
        *_CONTAINER_TYPES,
        LogLinear,
        MarkovNetwork,
        PairwiseMRF,
        CPT,
        Component,
        Factor,
        Feature,
        Gaussian,
        NoisyMax,
        NoisyOr,
    )
}
_ESTIMATOR_MODULES = {  # These modules are imported on demand, because they load scikit-learn.
    **dict.fromkeys(("PixelCRF", "SequenceCRF"), "sepset.crf"),
    **dict.fromkeys(("Logistic", "NaiveBayes", "TreeAugmented"), "sepset.classify"),
}


def from_data(data: Mapping[str, Any]) -> Any:
    """Reconstruct an object from the result of its `to_data` method.

    Parameters
    ----------
    data : mapping
        The result of `to_data()` of a model, a conditional, a factor or a fitted estimator. Its entry "type" names a
        built-in class, or one that a plugin registers through the `sepset_types` hook.

    Returns
    -------
    object
        The reconstructed object.

    Raises
    ------
    ModelError
        If the type is unknown, or an entry is missing or invalid.

    Examples
    --------
    >>> import sepset as ss
    >>> data = ss.examples.student().to_data()
    >>> ss.from_data(data).states["G"]
    ('g1', 'g2', 'g3')
    """
    type_name = data.get("type") if isinstance(data, Mapping) else None
    if not isinstance(type_name, str):
        raise ModelError('data must be a dict with a string under "type", as `to_data()` returns it.')
    object_type = _find_type(type_name)
    if object_type is None:
        type_names = [*_BUILT_IN_TYPES, *_ESTIMATOR_MODULES, *get_registry().types]
        raise ModelError(f"No installed plugin defines the type {type_name!r}.{suggestion(type_name, type_names)}")
    try:
        instance = _construct_object(object_type, _mark_ordered_labels(data) if "ordered" in data else data)
        if isinstance(instance, Model) and "fit_info" in data:
            vars(instance)["fit_info"] = FitInfo.from_data(data["fit_info"])
    except KeyError as error:
        raise ModelError(f"The data of a {type_name} lacks the entry {error}.") from None
    return instance


def _construct_object(object_type: Any, data: Mapping[str, Any]) -> Any:
    """Return the instance of `object_type` that `data` describes, decoding the parts of a container first."""
    if hasattr(object_type, "from_data"):
        return object_type.from_data(data)
    if issubclass(object_type, ChainGraph):
        return object_type(map(from_data, data["parts"]), dict(data["states"]))
    conditionals = map(from_data, data["conditionals"])
    if issubclass(object_type, Plate):
        return object_type(data["index"], data["size"], conditionals, map(from_data, data["first"]))
    return object_type(conditionals)


def to_data_with_fit_info(instance: Any) -> dict[str, Any]:
    """Return `instance.to_data()`, with the entry "fit_info" added for a fitted model."""
    fit_info = instance.fit_info if isinstance(instance, Model) else None
    data = dict(instance.to_data())
    if fit_info is not None:
        data["fit_info"] = fit_info.to_data()
    return data


def to_stored_data(instance: Any) -> dict[str, Any]:
    """Collect everything that a file must store about an object.

    Parameters
    ----------
    instance : object
        A model, a conditional, a factor or a fitted estimator.

    Returns
    -------
    dict
        The result of `instance.to_data()` with arrays not converted to lists, and with the entries "fit_info" and
        "ordered" where they apply.

    Raises
    ------
    Unsupported
        If `from_data` could not reconstruct the type of the object, or of one of its conditionals.
    """
    context_token = PRESERVE_ARRAYS.set(True)
    try:
        data = to_data_with_fit_info(instance) | describe_ordered_labels(instance)
    finally:
        PRESERVE_ARRAYS.reset(context_token)
    _require_registered_types(data)
    return data


def describe_ordered_labels(instance: Any) -> dict[str, Any]:
    """Return the entry "ordered", which names the variables of a model that have `OrderedLabels`, if any do."""
    # The labels of plates and grids are never inferred from ordered categoricals.
    if not isinstance(instance, Model) or type(instance.domain) is not Domain:
        return {}
    names = [name for name, labels in instance.states.items() if isinstance(labels, OrderedLabels)]
    return {"ordered": names} if names else {}


def _mark_ordered_labels(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a model's `data` in which the variables in its entry "ordered" have `OrderedLabels`."""
    ordered_names = set(data["ordered"])
    updated_data = dict(data)
    if "states" in data:
        updated_data["states"] = [
            [name, OrderedLabels(labels) if name in ordered_names else labels] for name, labels in data["states"]
        ]
    if "conditionals" in data:
        updated_data["conditionals"] = [
            {**conditional_data, "states": OrderedLabels(conditional_data["states"])}
            if conditional_data.get("variable") in ordered_names
            else conditional_data
            for conditional_data in data["conditionals"]
        ]
    return updated_data


def _find_type(type_name: str) -> Any:
    """Return the registered or built-in class with this name, or None."""
    if type_name in get_registry().types:
        return get_registry().types[type_name]
    if type_name in _ESTIMATOR_MODULES:
        return getattr(import_module(_ESTIMATOR_MODULES[type_name]), type_name, None)
    return _BUILT_IN_TYPES.get(type_name)


def _require_registered_types(data: Mapping[str, Any]) -> None:
    """Raise Unsupported unless `from_data` can reconstruct the type of `data` and of each conditional in it."""
    type_name = str(data.get("type"))
    object_type = _find_type(type_name)
    if object_type is None or not (hasattr(object_type, "from_data") or issubclass(object_type, _CONTAINER_TYPES)):
        raise Unsupported(
            f"the type {type_name!r} could not be read back. Give it from_data, and register it in a plugin."
        )
    if type_name in ("BayesianNetwork", "Plate"):
        for conditional_data in [*data["conditionals"], *data.get("first", ())]:
            _require_registered_types(conditional_data)
