"""The functions of GeNIe's equations that can occur in a Gaussian: `Normal` and the deterministic functions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sepset.toolkit import (
    COMMON_FUNCTIONS,
    ExpressionLanguage,
    ExpressionNode,
    GenieParser,
    add_gaussian_noise,
    add_values,
    compare_values,
    select_by_condition,
    select_by_index,
    wrap_numeric_function,
    wrap_reduction,
)

_MAX_FACTORIAL_ARGUMENT = 170  # Larger factorials overflow a float.
_MAX_COMBINATION_SIZE = 2**10  # This bounds the cost of math.comb, and larger results overflow a float.


def _select_by_case(
    evaluate: Callable[[ExpressionNode], Any], operands: Sequence[ExpressionNode]
) -> tuple[Any, Sequence[ExpressionNode]]:
    """Select the first case of `Switch(x, case_1, value_1, ..., default)` that equals x. The default may be omitted.

    An omitted default is 0.
    """
    if len(operands) < 3:
        raise TypeError
    if len(operands) % 2:
        operands = [*operands, ExpressionNode("constant", 0.0)]
    value = evaluate(operands[0])
    cases = operands[1:-1:2]
    branch_indices: Any = len(cases)
    for index in reversed(range(len(cases))):
        branch_indices = np.where(compare_values(value, evaluate(cases[index])), index, branch_indices)
    return branch_indices, [*operands[2:-1:2], operands[-1]]


def _wrap_scalar_function(function: Callable[..., float], argument_count: int | None = 1) -> Callable[..., Any]:
    """Adapt a function of floats that has no NumPy equivalent."""
    return wrap_numeric_function(
        np.vectorize(lambda *numbers: float(function(*numbers)), otypes=[float]), argument_count
    )


def _as_count(number: float, max_count: float = math.inf) -> int:
    if not 0 <= number <= max_count or number % 1:
        raise ArithmeticError
    return int(number)


def _compute_factorial(number: float) -> int:
    return math.factorial(_as_count(number, _MAX_FACTORIAL_ARGUMENT))


def _compute_double_factorial(number: float) -> int:
    return math.prod(range(_as_count(number, 2 * _MAX_FACTORIAL_ARGUMENT), 0, -2))


def _count_combinations(total_number: float, selected_number: float) -> int:
    item_count = _as_count(total_number)
    selected_count = _as_count(selected_number, total_number)
    return math.comb(item_count, _as_count(min(selected_count, item_count - selected_count), _MAX_COMBINATION_SIZE))


def _compute_multinomial(*numbers: float) -> int:
    return _compute_factorial(sum(numbers)) // math.prod(map(_compute_factorial, numbers))


def _compute_log(*arguments: Any) -> Any:
    if len(arguments) != 2:
        raise ValueError("Log needs a number and a base. Write Ln(x), Log10(x) or Log(x, base).")
    return np.log(arguments[0]) / np.log(arguments[1])


def _round_half_away_from_zero(number: Any) -> Any:
    return np.trunc(number) + np.trunc(2 * (number - np.trunc(number)))


GENIE_LANGUAGE = ExpressionLanguage(
    GenieParser,
    functions={
        **COMMON_FUNCTIONS,
        "normal": add_gaussian_noise,
        "sum": lambda *terms: functools.reduce(add_values, terms, np.float64(0)),
        "sumsq": wrap_reduction(lambda total, number: total + np.square(number), 0.0),
        "xor": wrap_reduction(np.logical_xor, False),
        "ln": wrap_numeric_function(np.log),
        "log": wrap_numeric_function(_compute_log, None),
        "pow10": wrap_numeric_function(lambda number: np.power(10.0, number)),
        "sqrtpi": wrap_numeric_function(lambda number: np.sqrt(number * np.pi)),
        "pi": wrap_numeric_function(lambda: np.pi, 0),
        "sign": wrap_numeric_function(np.sign),
        "round": wrap_numeric_function(_round_half_away_from_zero),
        "truncate": wrap_numeric_function(np.trunc),
        "trim": wrap_numeric_function(np.clip, 3),
        "asin": wrap_numeric_function(np.arcsin),
        "acos": wrap_numeric_function(np.arccos),
        "atan": wrap_numeric_function(np.arctan),
        "erf": _wrap_scalar_function(math.erf),
        "gammaln": _wrap_scalar_function(math.lgamma),
        "gcd": _wrap_scalar_function(lambda *numbers: math.gcd(*map(_as_count, numbers)), None),
        "lcm": _wrap_scalar_function(lambda *numbers: math.lcm(*map(_as_count, numbers)), None),
        "fact": _wrap_scalar_function(_compute_factorial),
        "factdouble": _wrap_scalar_function(_compute_double_factorial),
        "combin": _wrap_scalar_function(_count_combinations, 2),
        "multinomial": _wrap_scalar_function(_compute_multinomial, None),
    },
    selectors={"if": select_by_condition, "choose": select_by_index, "switch": _select_by_case},
    constants={"false": 0.0, "true": 1.0},
)
