"""Hugin's formulas: the table generator of discrete nodes, and the normal distributions of continuous nodes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sepset.toolkit import (
    COMMON_FUNCTIONS,
    ExpressionEvaluator,
    ExpressionLanguage,
    HuginParser,
    LabelValue,
    NetworkBuilder,
    add_gaussian_noise,
    as_number,
    check_nonnegative,
    select_by_condition,
    wrap_numeric_function,
)
from sepset_plugins.hugin.distributions import DISTRIBUTIONS, CategoricalDistribution, ParametricDistribution
from sepset_plugins.hugin.states import Floats, NodeStates

_NORMAL_CALL = re.compile(r"normal\s*\([^()]*\)", re.IGNORECASE)
_NON_PARENTHESIS = re.compile(r"[^\s()]")
_SCIPY_CALL_COST_ENTRIES = 1024
"""The fixed overhead of evaluating a SciPy distribution, as an equivalent number of table entries."""


def _add_noise_with_variance(mean: Any, variance: Any) -> Any:
    variance = as_number(variance)
    check_nonnegative(variance, "variance")
    return add_gaussian_noise(mean, np.sqrt(variance))


_TABLE_LANGUAGE = ExpressionLanguage(
    HuginParser,
    functions={
        **COMMON_FUNCTIONS,
        **{name: wrap_numeric_function(getattr(np, name)) for name in ("log", "log2", "floor", "ceil")},
        "mod": wrap_numeric_function(np.mod, 2),
        **DISTRIBUTIONS,
    },
    selectors={"if": select_by_condition},
    constants={"false": 0.0, "true": 1.0, "inf": math.inf, "infinity": math.inf},
)
_GAUSSIAN_LANGUAGE = ExpressionLanguage(
    HuginParser, functions={"normal": _add_noise_with_variance}, selectors={}, constants={}
)


def define_gaussian(builder: NetworkBuilder, name: str, data_text: str, row_count: float) -> None:
    """Set a Gaussian from `data_text`, which has a call of `normal` for each assignment of the discrete parents."""
    calls = _NORMAL_CALL.findall(data_text)
    if len(calls) != row_count or _NON_PARENTHESIS.search(_NORMAL_CALL.sub("", data_text)):
        raise builder.create_distribution_error(
            name, f"`data` must list {row_count:,.15g} of `normal ( mean, variance )`, and nothing else."
        )

    def reject_parent(parent: str) -> Floats:
        raise ValueError(f"the discrete parent {parent!r} cannot be part of a mean or a variance.")

    evaluator = ExpressionEvaluator(builder, name, ",".join(calls), _GAUSSIAN_LANGUAGE, reject_parent)
    discrete_parents = [parent for parent in builder.parents[name] if builder.states[parent]]
    evaluator.define_gaussian(evaluator.build_selection(discrete_parents))


def generate_table(
    builder: NetworkBuilder,
    name: str,
    formula_text: str,
    model_nodes: Sequence[str],
    sample_count: int,
    typed_states: Mapping[str, NodeStates],
) -> None:
    """Set a table from `formula_text`, which has a formula for each assignment of `model_nodes`.

    Each formula evaluates to a state or a distribution. `typed_states` has the nodes that have a subtype, and each
    interval of a parent is represented by `sample_count` values.
    """

    def get_states(node: str) -> NodeStates:
        return typed_states[node] if node in typed_states else NodeStates(builder.states[node])

    def get_parent_values(parent: str) -> LabelValue | Floats:
        parent_states = get_states(parent)
        if parent_states.subtype == "interval":
            builder.reserve_implicit_entries(name, len(builder.states[parent]) * sample_count)
        return parent_states.compute_samples(parent, sample_count)

    def convert_to_rows(value: Any) -> Floats:
        if isinstance(value, ParametricDistribution):
            point_count = max(map(np.size, (*value.arguments, value.lower_bound, value.upper_bound)))
            evaluator.add_cost(_SCIPY_CALL_COST_ENTRIES + point_count * len(states.labels))
        if isinstance(value, ParametricDistribution | CategoricalDistribution):
            return value.compute_rows(states)
        return np.equal.outer(states.find_codes(value), np.arange(len(states.labels)))

    states = get_states(name)
    evaluator = ExpressionEvaluator(builder, name, formula_text, _TABLE_LANGUAGE, get_parent_values)
    are_parents = set(builder.parents[name]).issuperset(model_nodes)
    model_node_sizes = (len(builder.states[node]) for node in model_nodes)
    if not are_parents or len(evaluator.expressions) != math.prod(model_node_sizes, start=1.0):
        raise builder.create_distribution_error(
            name, "`model_data` needs a formula for each assignment of `model_nodes`, which are parents."
        )
    table = evaluator.compute_table(evaluator.build_selection(model_nodes), convert_to_rows)
    builder.set_table(name, table.ravel())
