"""Python source text for queries and options, with which an author reproduces a failure."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from sepset.data.evidence import Likelihood, OneOf


def format_query(query: Any) -> str:
    """Return an expression that builds an unchecked query."""
    arguments = {}
    for query_field in dataclasses.fields(query):
        value = getattr(query, query_field.name)
        if value is not query_field.default:
            arguments[query_field.name] = value
    return f"ss.queries.{type(query).__name__}({format_keyword_arguments(arguments)})"


def format_keyword_arguments(arguments: Mapping[str, Any]) -> str:
    """Return the text between the parentheses of a call."""
    return ", ".join(f"{name}={format_value(value)}" for name, value in arguments.items())


def format_value(value: Any) -> str:
    """Return an expression for evidence, a frame or any value whose `repr` is one."""
    if isinstance(value, OneOf):
        return f"ss.OneOf({list(value.labels)!r})"
    if isinstance(value, Likelihood):
        weights = np.reshape(value.weights, value.shape).tolist()
        return f"ss.Likelihood({weights if value.labels is None else dict(zip(value.labels, weights, strict=True))!r})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {format_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if hasattr(value, "columns"):
        rows = value.to_numpy(object, na_value=None).tolist()
        return f"pd.DataFrame({rows!r}, columns={list(value.columns)!r}, dtype=object)"
    return repr(value)
