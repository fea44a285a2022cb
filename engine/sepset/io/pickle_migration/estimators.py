"""Rebuilding estimators from the state that commit 9c57b96 pickled, through the data of their `from_data`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sepset.io.pickle_migration.models import State, copy_attributes
from sepset.io.pickle_migration.naive_bayes import describe_naive_bayes_network
from sepset.io.pickle_migration.placeholders import ObjectPlaceholder

DEFAULT_SKIP_RULE = object()
"""Stands for the function that `skip_edges=True` selected."""

_INTERNAL_ATTRIBUTES = {
    *("_by_class", "_columns", "_counts", "_inferred", "_naive", "_reader", "model_"),
    *("_gappy", "_listed", "_means", "_sds", "_starts", "_tagger", "_weights"),
}


def restore_estimator(instance: Any, built_in_type: Any, state: State) -> None:
    """Initialize an empty `instance` of `built_in_type`, or of a subclass, from its pickled `state`."""
    if "n_iter_" in state:
        data = DESCRIBERS[built_in_type.__name__](state)
        copy_attributes(built_in_type.from_data(data | {"options": {}}), instance)
    else:
        copy_attributes(built_in_type(), instance)
    # The remainder is public: parameters, fitted attributes, and whatever a user or scikit-learn has added.
    for name, value in state.items():
        if name not in _INTERNAL_ATTRIBUTES:
            vars(instance)[name] = value


def _describe_classes(classes: np.ndarray) -> dict[str, Any]:
    labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    return {"dtype": classes.dtype.str, "labels": labels.tolist()}


def _describe_classifier(state: State) -> dict[str, Any]:
    return {
        "classes": _describe_classes(state["classes_"]),
        "target": state["target_"],
        "iterations": state["n_iter_"],
        "has_names": "feature_names_in_" in state,
        "columns": list(state["_columns"].variables),
        "labels": list(state["_columns"].labels),
        "inferred": state["_inferred"],
        "counts": state["_counts"],
    }


def _describe_generative_classifier(state: State) -> dict[str, Any]:
    if "model_" in state:
        return _describe_classifier(state) | {"model": state["model_"]}
    return _describe_classifier(state) | {"model": describe_naive_bayes_network(state["_naive"])}


def _describe_logistic(state: State) -> dict[str, Any]:
    arrays = {name: state[f"_{name}"] for name in ("gappy", "means", "sds", "weights")}
    return _describe_classifier(state) | arrays


def _describe_feature_reader(reader: Any) -> dict[str, Any]:
    if not isinstance(reader, ObjectPlaceholder):
        return {"keys": reader[0]}  # the first argument of its constructor
    # A user's function was wrapped in an internal object.
    features = [feature._function if isinstance(feature, ObjectPlaceholder) else feature for feature in reader.features]
    values = {name: list(value_codes) for name, value_codes in reader.values.items()}
    return {"features": features, "values": values, "runs": list(reader.runs)}


def _describe_sequence_crf(state: State) -> dict[str, Any]:
    labels, reader, (state_weights, transition_weights), _, skip_rule, skip_weights = state["_tagger"]
    tagger = {
        "labels": labels,
        "reader": _describe_feature_reader(reader),
        "states": state_weights,
        "tables": [transition_weights, skip_weights],
        "has_skips": skip_rule is not None,
    }
    if skip_rule not in (None, DEFAULT_SKIP_RULE):
        tagger["skip_rule"] = skip_rule
    return {"scheme": state["scheme_"], "fit_info": state["fit_info_"].to_data(), "tagger": tagger}


def _describe_pixel_crf(state: State) -> dict[str, Any]:
    features, area, sweep_count, scale, feature_names = state["_reader"]
    reader = {"features": features, "area": area, "sweeps": sweep_count, "scale": list(scale), "names": feature_names}
    return {
        "classes": {"values": state["classes_"].tolist(), "dtype": state["classes_"].dtype.str},
        "reader": reader,
        "weights": dict(zip(("unary", "pair", "table"), state["_weights"], strict=True)),
        "fit_info": state["fit_info_"].to_data(),
    }


DESCRIBERS: dict[str, Callable[[State], dict[str, Any]]] = {
    "Logistic": _describe_logistic,
    "NaiveBayes": _describe_generative_classifier,
    "PixelCRF": _describe_pixel_crf,
    "SequenceCRF": _describe_sequence_crf,
    "TreeAugmented": _describe_generative_classifier,
}
"""The function that converts the pickled state of each fitted estimator to its data."""
