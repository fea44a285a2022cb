"""The value types of formulas, and the operators and functions that Hugin and GeNIe have in common.

A formula is evaluated at many points at once. Each number in a value is a scalar, or an array over those points.
Arithmetic uses Python's operators on NumPy scalars: they follow `np.errstate`, at a tenth of the cost of a ufunc call.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sepset.utils.names import format_values

type NumericValue = Any
"""An `np.float64`, or an array of them. False is 0 and true is 1."""
type ExpressionFunction = Callable[..., Any]

ZERO = np.float64(0.0)
ONE = np.float64(1.0)

_NONLINEAR_MESSAGE = "it is not linear in its continuous parents and its noise, as a Gaussian must be."


class LinearGaussianValue(NamedTuple):
    """A linear function of continuous parents, plus Gaussian noise with the standard deviation `sd`."""

    intercept: NumericValue
    weights: Mapping[str, NumericValue]
    sd: NumericValue = ZERO


class LabelValue(NamedTuple):
    """The value of a string constant or of a discrete parent in a formula.

    Attributes
    ----------
    text : str or numpy.ndarray
        The label, or an array with the label at each point.
    number : float or numpy.ndarray, optional
        The numeric value of the label in arithmetic, if it has one.
    states : sequence of str, default ()
        All labels of the parent.
    description : str, default ""
        The phrase for the value in error messages. By default they quote `text`.
    """

    text: Any
    number: NumericValue | None = None
    states: Sequence[str] = ()
    description: str = ""


def as_number(value: Any) -> NumericValue:
    """Convert the value of a formula to a number.

    Parameters
    ----------
    value : object
        The value of a formula.

    Returns
    -------
    float or numpy.ndarray
        A scalar, or an array with the number at each point.

    Raises
    ------
    ValueError
        If `value` is random, depends on a continuous parent, or is a label without a numeric value.
    """
    if isinstance(value, (float, np.ndarray)):
        return value
    if isinstance(value, LinearGaussianValue):
        if np.any(_is_random(value)):
            raise ValueError(_NONLINEAR_MESSAGE)
        return value.intercept
    if not isinstance(value, LabelValue):
        raise ValueError("expected a number, but found a distribution.")
    if value.number is None:
        description = value.description or f"the label {str(np.ravel(value.text)[0])!r}"
        raise ValueError(f"expected a number, but found {description}.")
    return value.number


def as_linear(value: Any) -> LinearGaussianValue:
    """Return `value` as a linear function, or raise ValueError."""
    if isinstance(value, LinearGaussianValue):
        return value
    return LinearGaussianValue(as_number(value), {})


def add_gaussian_noise(mean: Any, sd: Any) -> LinearGaussianValue:
    """Add independent zero-mean Gaussian noise to the value of a formula.

    Parameters
    ----------
    mean : object
        A number, or a linear function of continuous parents.
    sd : object
        The standard deviation of the noise.

    Returns
    -------
    LinearGaussianValue
        The sum of `mean` and the noise.

    Raises
    ------
    ValueError
        If `sd` is negative or is not a number.
    """
    sd = as_number(sd)
    check_nonnegative(sd, "standard deviation")
    linear_value = as_linear(mean)
    return LinearGaussianValue(linear_value.intercept, linear_value.weights, _combine_sds(linear_value.sd, sd))


def check_nonnegative(numbers: NumericValue, name: str) -> None:
    """Check that an argument of a function in a formula is not negative.

    Parameters
    ----------
    numbers : float or numpy.ndarray
        The values of the argument.
    name : str
        The name of the argument, for the error message.

    Raises
    ------
    ValueError
        If any of `numbers` is negative.
    """
    minimum = numbers if isinstance(numbers, float) else numbers.min()
    if minimum < 0:
        raise ValueError(f"the {name} {minimum:g} is negative.")


def add_values(left: Any, right: Any) -> Any:
    """Add two values of formulas. The noise terms of the operands are independent.

    Parameters
    ----------
    left, right : object
        Numbers, or linear functions of continuous parents with Gaussian noise.

    Returns
    -------
    object
        A number if both operands are numbers, and otherwise a linear function.
    """
    if not isinstance(left, LinearGaussianValue) and not isinstance(right, LinearGaussianValue):
        return as_number(left) + as_number(right)
    left = as_linear(left)
    right = as_linear(right)
    weights = dict(left.weights)
    for name, weight in right.weights.items():
        weights[name] = weights.get(name, 0.0) + weight
    return LinearGaussianValue(left.intercept + right.intercept, weights, _combine_sds(left.sd, right.sd))


def compare_values(left: Any, right: Any) -> NumericValue:
    """Test two values of formulas for equality.

    Parameters
    ----------
    left, right : object
        Numbers or labels. Two labels are compared by their text, unless both have numeric values.

    Returns
    -------
    float or numpy.ndarray
        1 at the points where the values are equal, and 0 elsewhere.

    Raises
    ------
    ValueError
        If a label without a numeric value is compared with a number, or a parent with text that is none of its labels.
    """
    are_labels = isinstance(left, LabelValue) and isinstance(right, LabelValue)
    if not are_labels or (left.number is not None and right.number is not None):
        return np.equal(as_number(left), as_number(right)) * 1.0
    for parent, constant in (left, right), (right, left):
        if parent.states and isinstance(constant.text, str) and constant.text not in parent.states:
            raise ValueError(f"{constant.text!r} is none of the states {format_values(parent.states)}.")
    return np.equal(left.text, right.text) * 1.0


def merge_values(branches: Sequence[tuple[Any, Any]], point_count: int) -> Any:
    """Combine the branches of a conditional into one value. Each branch is its point indices and its value at those."""

    def merge_arrays(arrays: Sequence[Any], dtype: type = float) -> Any:
        merged_array: Any = np.empty(point_count, dtype)
        for (indices, _), array in zip(branches, arrays, strict=True):
            merged_array[indices] = array
        return merged_array

    values = [value for _, value in branches]
    if all(isinstance(value, LabelValue) for value in values):
        has_numbers = all(value.number is not None for value in values)
        number = merge_arrays([value.number for value in values]) if has_numbers else None
        return LabelValue(merge_arrays([value.text for value in values], object), number)
    if not any(isinstance(value, LinearGaussianValue) for value in values):
        return merge_arrays([as_number(value) for value in values])
    linear_values = [as_linear(value) for value in values]
    parents = dict.fromkeys(name for linear_value in linear_values for name in linear_value.weights)
    weights = {
        name: merge_arrays([linear_value.weights.get(name, 0.0) for linear_value in linear_values]) for name in parents
    }
    intercept = merge_arrays([linear_value.intercept for linear_value in linear_values])
    sd = merge_arrays([linear_value.sd for linear_value in linear_values])
    return LinearGaussianValue(intercept, weights, sd)


def wrap_numeric_function(function: ExpressionFunction, argument_count: int | None = 1) -> ExpressionFunction:
    """Adapt a NumPy function for use in formulas.

    Parameters
    ----------
    function : callable
        An elementwise function of numbers.
    argument_count : int or None, default 1
        The required number of arguments. None allows any number.

    Returns
    -------
    callable
        A function that converts its arguments with `as_number`, and returns floats. It raises TypeError if it is called
        with a different number of arguments.
    """

    def apply_function(*arguments: Any) -> NumericValue:
        if argument_count not in (None, len(arguments)):
            raise TypeError
        return function(*map(as_number, arguments)) * ONE

    return apply_function


def wrap_reduction(function: ExpressionFunction, *initial_value: Any) -> ExpressionFunction:
    """Adapt a binary NumPy function for use in formulas, as a reduction over any number of arguments.

    Parameters
    ----------
    function : callable
        An elementwise function of two numbers.
    *initial_value : object
        The initial value of the reduction, if it has one.

    Returns
    -------
    callable
        A function as `wrap_numeric_function` returns it.
    """
    return wrap_numeric_function(lambda *arguments: functools.reduce(function, arguments, *initial_value), None)


def _is_random(linear_value: LinearGaussianValue) -> Any:
    """Return whether the value has noise or depends on a continuous parent, at each point."""
    return functools.reduce(np.logical_or, linear_value.weights.values(), np.not_equal(linear_value.sd, 0))


def _combine_sds(left: NumericValue, right: NumericValue) -> NumericValue:
    """Return the standard deviation of the sum of two independent terms."""
    if left is ZERO:
        return right
    if right is ZERO:
        return left
    return np.hypot(left, right)


def _scale_value(value: Any, operation: ExpressionFunction, operand: NumericValue) -> Any:
    """Apply `operation`, which is multiplication or division, to `value` and the number `operand`."""
    if not isinstance(value, LinearGaussianValue):
        return operation(as_number(value), operand)
    weights = {name: operation(weight, operand) for name, weight in value.weights.items()}
    sd = ZERO if value.sd is ZERO else abs(operation(value.sd, operand))
    return LinearGaussianValue(operation(value.intercept, operand), weights, sd)


def _multiply_values(left: Any, right: Any) -> Any:
    if not isinstance(right, LinearGaussianValue):
        return _scale_value(left, operator.mul, as_number(right))
    if not isinstance(left, LinearGaussianValue):
        return _scale_value(right, operator.mul, as_number(left))
    if np.any(_is_random(left) & _is_random(right)):
        raise ValueError(_NONLINEAR_MESSAGE)
    left_random_term = left._replace(intercept=ZERO)
    return add_values(_multiply_values(right, left.intercept), _multiply_values(left_random_term, right.intercept))


def _subtract_values(left: Any, right: Any) -> Any:
    return add_values(left, _scale_value(right, operator.mul, -ONE))


def _divide_values(left: Any, right: Any) -> Any:
    return _scale_value(left, operator.truediv, as_number(right))


BINARY_OPERATORS: dict[str, ExpressionFunction] = {
    "+": add_values,
    "-": _subtract_values,
    "*": _multiply_values,
    "/": _divide_values,
    "^": wrap_numeric_function(np.power, 2),
    **dict.fromkeys(("=", "=="), compare_values),
    **dict.fromkeys(("<>", "!="), lambda left, right: 1.0 - compare_values(left, right)),
    "<": wrap_numeric_function(np.less, 2),
    "<=": wrap_numeric_function(np.less_equal, 2),
    ">": wrap_numeric_function(np.greater, 2),
    ">=": wrap_numeric_function(np.greater_equal, 2),
}
COMMON_FUNCTIONS: dict[str, ExpressionFunction] = {
    **{
        name: wrap_numeric_function(getattr(np, name))
        for name in ("abs", "sqrt", "exp", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "min": wrap_reduction(np.minimum),
    "max": wrap_reduction(np.maximum),
    "and": wrap_reduction(np.logical_and, True),
    "or": wrap_reduction(np.logical_or, False),
    "not": wrap_numeric_function(np.logical_not),
}
"""The functions that both Hugin and GeNIe define, keyed by their names in lower case."""
