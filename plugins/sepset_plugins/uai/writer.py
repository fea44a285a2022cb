"""The UAI model writer. Variables and states are written as indices in the model's order, without their names."""

import math
from collections.abc import Sequence
from typing import Any

import sepset as ss
from sepset.toolkit import format_nested_array
from sepset_plugins.uai.decimal_weights import Floats, find_out_of_range_indices, format_log_weight
from sepset_plugins.uai.reader import MAX_UNUSED_STATES

type Scopes = Sequence[Sequence[Any]]


def write_model(model: ss.Model) -> bytes:
    """Serialize a discrete model in the UAI format, or raise FormatError."""
    scopes, table_texts = _format_factors(model)
    _check_unused_states(model, scopes)
    index_texts = {name: str(index) for index, name in enumerate(model.variables)}
    scope_lines = [" ".join([str(len(scope)), *map(index_texts.__getitem__, scope)]) for scope in scopes]
    header_lines = [
        "BAYES" if isinstance(model, ss.BayesianNetwork) else "MARKOV",
        str(len(index_texts)),
        " ".join(str(len(labels)) for labels in model.states.values()),
        str(len(scopes)),
    ]
    return "\n".join([*header_lines, *scope_lines, *table_texts, ""]).encode()


def _format_factors(model: ss.Model) -> tuple[Scopes, list[str]]:
    """Return the scope and the formatted table of each factor."""
    if isinstance(model, ss.BayesianNetwork) and model.plate_layout is None and not model.continuous:
        # This avoids building `Factor` objects.
        scopes = [(*conditional.parents, conditional.variable) for conditional in model.declarations]
        return scopes, list(map(_format_table, model.tables))
    return [factor.variables for factor in model.factors], list(map(_format_factor_table, model.factors))


def _check_unused_states(model: ss.Model, scopes: Scopes) -> None:
    unused_variables = set(model.variables).difference(*scopes)
    if sum(len(model.states[name]) for name in unused_variables) > MAX_UNUSED_STATES:
        raise ss.FormatError(f"the variables in no factor have more than {MAX_UNUSED_STATES:,} states.")


def _format_table(rows: Floats) -> str:
    return f"\n{rows.size}\n" + format_nested_array(rows, " ", "\n")[2:-2]


def _format_factor_table(factor: ss.Factor) -> str:
    """Format the table of `factor`. Weights outside the range of floats are computed from their logs."""
    values = factor.values.ravel()
    row_length = factor.shape[-1] if factor.shape else 1
    out_of_range_indices = find_out_of_range_indices(values)
    if not out_of_range_indices.size or (factor.log_values.ravel()[out_of_range_indices] == -math.inf).all():
        return _format_table(values.reshape(-1, row_length))
    tokens = list(map(repr, values.tolist()))
    log_values = factor.log_values.ravel()
    try:
        for index in out_of_range_indices.tolist():
            tokens[index] = "0" if log_values[index] == -math.inf else format_log_weight(log_values[index])
    except ValueError as error:
        raise ss.FormatError(f"in the factor over {list(factor.variables)}, {error}") from None
    rows = [" ".join(tokens[start : start + row_length]) for start in range(0, len(tokens), row_length)]
    return "\n".join(["", str(len(tokens)), *rows])
