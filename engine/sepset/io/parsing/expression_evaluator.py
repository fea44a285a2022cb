"""Evaluation of the formulas of a variable for every row of its table. Formulas are interpreted, never run as code.

A point is one row, together with one sample from the state of each parent whose states are intervals. Points are
numbered with the samples changing fastest, and are evaluated in batches.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from sepset.errors import FormatError
from sepset.io.parsing.expression_operators import (
    BINARY_OPERATORS,
    ONE,
    ZERO,
    ExpressionFunction,
    LabelValue,
    LinearGaussianValue,
    as_linear,
    as_number,
    merge_values,
)
from sepset.io.parsing.expression_parser import ExpressionNode, ExpressionParser
from sepset.io.parsing.limits import LONG_TEXT_CHARACTERS, MAX_IMPLICIT_ENTRIES
from sepset.io.parsing.network_builder import NetworkBuilder
from sepset.utils.names import suggestion
from sepset.utils.typing import Floats, Indices

type BranchSelector = Callable[
    [Callable[[ExpressionNode], Any], Sequence[ExpressionNode]], tuple[Any, Sequence[ExpressionNode]]
]
"""A conditional function. It takes an evaluator and the operands, and returns branch indices and the branches."""

_MAX_BATCH_ENTRIES = 2**18  # This bounds the memory of the intermediate arrays.
_MAX_CHARACTERS_PER_ENTRY = 256  # Longer formulas are rejected before they are tokenized.
_SELECT_FUNCTION_NAME = "(select)"  # This is not an identifier, so no formula can call it.
# Evaluation work counts against MAX_IMPLICIT_ENTRIES, so its costs are measured in table entries.
_OPERATION_COST_ENTRIES = 32
_OPERATION_COST_ENTRIES_PER_POINT = 1 / 32
_OUTPUT_COST_ENTRIES_PER_VALUE = 1 / 16


class ExpressionLanguage(NamedTuple):
    """The grammar, functions and constants of one program's formulas.

    Attributes
    ----------
    parser_type : type
        `HuginParser` or `GenieParser`.
    functions : mapping of str to callable
        The ordinary functions, keyed by their names in lower case.
    selectors : mapping of str to callable
        The conditional functions, such as `select_by_condition`, which evaluate only the selected branch at each point.
    constants : mapping of str to float
        The named constants.
    """

    parser_type: type[ExpressionParser]
    functions: Mapping[str, ExpressionFunction]
    selectors: Mapping[str, BranchSelector]
    constants: Mapping[str, float]


class ExpressionEvaluator:
    """An interpreter for the comma-separated formulas of one variable.

    Parameters
    ----------
    builder : NetworkBuilder
        A builder in which the parents of the variable are set.
    name : str
        The variable.
    text : str
        The formulas.
    language : ExpressionLanguage
        The language of the formulas.
    get_parent_values : callable
        Given a discrete parent, it returns the values of its states: a `LabelValue` of arrays over the states, or an
        array of shape (state_count, sample_count).

    Attributes
    ----------
    expressions : list of ExpressionNode
        The syntax tree of each formula.

    Raises
    ------
    FormatError
        If `text` has a syntax error, or the table would exceed a size limit.
    """

    def __init__(
        self,
        builder: NetworkBuilder,
        name: str,
        text: str,
        language: ExpressionLanguage,
        get_parent_values: Callable[[str], LabelValue | Floats],
    ) -> None:
        self._builder = builder
        self._name = name
        self._language = language
        self._selectors = {**language.selectors, _SELECT_FUNCTION_NAME: select_by_index}
        parents = builder.parents[name]
        self._continuous_parents = [parent for parent in parents if not builder.states[parent]]
        self._parent_sizes = {parent: len(builder.states[parent]) for parent in parents if builder.states[parent]}
        self._column_count = len(builder.states[name]) or 2 + len(self._continuous_parents)
        entry_count = math.prod(self._parent_sizes.values(), start=float(self._column_count))
        builder.reserve_implicit_entries(name, entry_count)
        # The allowance grows with the text, so that a table that is written out in full is not limited.
        self._remaining_free_cost = float(_OPERATION_COST_ENTRIES * len(text))
        with self._translate_errors():
            if len(text) > LONG_TEXT_CHARACTERS + _MAX_CHARACTERS_PER_ENTRY * entry_count:
                raise ValueError(f"its formula has {len(text):,} characters, too many for {entry_count:,.0f} entries.")
            parser = language.parser_type(text)
            self.expressions = parser.parse_list()
            self._parent_values = {
                parent: get_parent_values(parent) for parent in self._parent_sizes if parent in parser.referenced_names
            }
            sample_counts = {
                parent: values.shape[1]
                for parent, values in self._parent_values.items()
                if isinstance(values, np.ndarray)
            }
            self._sample_count = math.prod(sample_counts.values())
            if self._sample_count * self._column_count > MAX_IMPLICIT_ENTRIES:
                raise ValueError(f"it is too large: its {len(sample_counts)} numeric parents need too many samples.")
        self._sample_strides = _compute_strides(sample_counts, 1)
        self._state_strides = _compute_strides(self._parent_sizes, self._sample_count)

    def build_selection(self, parents: Sequence[str]) -> ExpressionNode:
        """Combine the formulas into one expression that selects among them.

        Parameters
        ----------
        parents : sequence of str
            Discrete parents. There must be one formula for each of their assignments, with the last changing fastest.

        Returns
        -------
        ExpressionNode
            An expression that evaluates the formula for the assignment at each point.
        """
        if not parents:
            return self.expressions[0]
        return ExpressionNode("call", _SELECT_FUNCTION_NAME, (ExpressionNode("index", parents), *self.expressions))

    def compute_table(self, expression: ExpressionNode, convert_to_rows: Callable[[Any], Floats]) -> Floats:
        """Evaluate an expression for each assignment of the discrete parents.

        Parameters
        ----------
        expression : ExpressionNode
            The expression to evaluate.
        convert_to_rows : callable
            It converts a value of `expression` to one row, or to a row for each point. It may raise ValueError.

        Returns
        -------
        numpy.ndarray of shape (row_count, column_count)
            The rows, averaged over the samples of the parents' intervals.

        Raises
        ------
        FormatError
            If the evaluation fails, or exceeds the builder's limit on implicit entries.
        """
        row_count = math.prod(self._parent_sizes.values())
        self.add_cost(row_count * self._sample_count * self._column_count * _OUTPUT_COST_ENTRIES_PER_VALUE)
        table = np.empty((row_count, self._column_count))
        batch_size = max(1, _MAX_BATCH_ENTRIES // (self._sample_count * self._column_count))
        for start in range(0, row_count, batch_size):
            stop = min(start + batch_size, row_count)
            points = np.arange(start * self._sample_count, stop * self._sample_count)
            rows = np.empty((len(points), self._column_count))
            with self._translate_errors():
                for indices, value in self._evaluate_branches(expression, points, np.arange(len(points))):
                    rows[indices] = convert_to_rows(value)
            rows.reshape(stop - start, self._sample_count, self._column_count).sum(axis=1, out=table[start:stop])
        table /= self._sample_count
        return table

    def define_gaussian(self, expression: ExpressionNode) -> None:
        """Set the distribution of the variable to the linear Gaussian that an expression describes.

        Parameters
        ----------
        expression : ExpressionNode
            An expression that is linear in the continuous parents and in its noise terms.

        Raises
        ------
        FormatError
            If the evaluation fails, or the expression is not linear.
        """

        def convert_to_rows(value: Any) -> Floats:
            linear_value = as_linear(value)
            columns = [
                linear_value.intercept,
                linear_value.sd,
                *(linear_value.weights.get(parent, ZERO) for parent in self._continuous_parents),
            ]
            if np.ndarray not in map(type, columns):
                return np.array(columns)
            return np.stack(np.broadcast_arrays(*columns), axis=-1)

        self._builder.set_gaussian(self._name, self.compute_table(expression, convert_to_rows))

    def add_cost(self, entry_count: float) -> None:
        """Count work against the builder's limit on implicit entries, before the work is done.

        Parameters
        ----------
        entry_count : float
            The cost of the work, in table entries.

        Raises
        ------
        FormatError
            If the total exceeds the limit.
        """
        self._remaining_free_cost -= entry_count
        if self._remaining_free_cost < 0:
            self._builder.reserve_implicit_entries(self._name, -self._remaining_free_cost)
            self._remaining_free_cost = 0.0

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Enable floating-point exceptions, and convert evaluation errors to FormatError."""
        try:
            with np.errstate(all="raise", under="ignore"):
                yield
        except FormatError:
            raise
        except RecursionError:
            raise self._builder.create_distribution_error(self._name, "its formula is nested too deeply.") from None
        except (ValueError, ArithmeticError) as error:
            raise self._builder.create_distribution_error(self._name, error) from None

    def _evaluate_branches(
        self, expression: ExpressionNode, points: Indices, indices: Indices
    ) -> Iterator[tuple[Indices, Any]]:
        """Yield, for each branch, the `indices` of the `points` that select it, and its value at only those points."""
        if expression.node_type != "call" or expression.value not in self._selectors:
            yield indices, self._evaluate_expression(expression, points)
            return
        branch_indices, branches = _call_function(
            expression.value,
            self._selectors[expression.value],
            lambda operand: self._evaluate_expression(operand, points),
            expression.operands,
        )
        branch_indices = np.full(points.shape, branch_indices, np.intp)
        order = branch_indices.argsort(kind="stable")
        branch_stops = np.bincount(branch_indices).cumsum().tolist()
        start = 0
        for branch, stop in zip(branches, branch_stops, strict=False):
            if stop > start:
                branch_positions = order[start:stop]
                yield from self._evaluate_branches(branch, points[branch_positions], indices[branch_positions])
                start = stop

    def _evaluate_expression(self, expression: ExpressionNode, points: Indices) -> Any:
        """Return the value of `expression` at `points`."""
        node_type, node_value, operands = expression
        if node_type == "constant":
            self.add_cost(1)
            return LabelValue(node_value) if isinstance(node_value, str) else np.float64(node_value)
        operation_cost = _OPERATION_COST_ENTRIES + len(points) * _OPERATION_COST_ENTRIES_PER_POINT
        self.add_cost((len(operands) or 1) * operation_cost)
        if node_type == "name":
            return self._evaluate_name(node_value, points)
        if node_type == "index":
            assignment_indices = np.zeros(len(points))
            for parent in node_value:
                codes = self._compute_codes(parent, points)
                assignment_indices = assignment_indices * self._parent_sizes[parent] + codes
            return assignment_indices
        if node_type == "chain":
            value = self._evaluate_expression(operands[0], points)
            for symbol, operand in zip(node_value, operands[1:], strict=True):
                operand_value = self._evaluate_expression(operand, points)
                value = _call_function(symbol, BINARY_OPERATORS[symbol], value, operand_value)
            return value
        if node_value in self._selectors:
            branch_values = list(self._evaluate_branches(expression, points, np.arange(len(points))))
            return merge_values(branch_values, len(points))
        if node_value not in self._language.functions:
            function_names = ", ".join(sorted([*self._language.functions, *self._language.selectors]))
            raise ValueError(f"the function {node_value!r} is not supported. Use one of: {function_names}.")
        arguments = [self._evaluate_expression(operand, points) for operand in operands]
        return _call_function(node_value, self._language.functions[node_value], *arguments)

    def _compute_codes(self, parent: str, points: Indices) -> Indices:
        """Return the index of the state of `parent` at each of `points`."""
        if parent not in self._parent_sizes:
            raise ValueError(
                f"{parent!r} is none of its parents.{suggestion(parent, self._builder.parents[self._name])}"
            )
        return points // self._state_strides[parent] % self._parent_sizes[parent]

    def _evaluate_name(self, name: str, points: Indices) -> Any:
        """Return the value of the parent or constant `name` at `points`."""
        if name in self._continuous_parents:
            return LinearGaussianValue(ZERO, {name: ONE})
        if name not in self._parent_sizes and name in self._language.constants:
            return np.float64(self._language.constants[name])
        codes = self._compute_codes(name, points)
        values = self._parent_values[name]
        if isinstance(values, LabelValue):
            number = None if values.number is None else values.number[codes]
            return values._replace(text=values.text[codes], number=number)
        sample_indices = points // self._sample_strides[name] % values.shape[1]
        return values[codes, sample_indices]


def select_by_condition(
    evaluate: Callable[[ExpressionNode], Any], operands: Sequence[ExpressionNode]
) -> tuple[Any, Sequence[ExpressionNode]]:
    """Select the branch of `if(condition, value_if_true, value_if_false)`.

    Parameters
    ----------
    evaluate : callable
        A function that returns the value of an `ExpressionNode` at the current points.
    operands : sequence of ExpressionNode
        The arguments of the call.

    Returns
    -------
    branch_indices : int or numpy.ndarray
        The index of the selected branch at each point.
    branches : sequence of ExpressionNode
        The branches.

    Raises
    ------
    TypeError
        If the number of arguments is wrong.
    """
    if len(operands) != 3:
        raise TypeError
    return np.where(as_number(evaluate(operands[0])), 0, 1), operands[1:]


def select_by_index(
    evaluate: Callable[[ExpressionNode], Any], operands: Sequence[ExpressionNode]
) -> tuple[Any, Sequence[ExpressionNode]]:
    """Select the branch of `Choose(index, value_0, value_1, ...)`, which is 0 for an index that is out of range.

    Parameters
    ----------
    evaluate : callable
        A function that returns the value of an `ExpressionNode` at the current points.
    operands : sequence of ExpressionNode
        The arguments of the call.

    Returns
    -------
    branch_indices : int or numpy.ndarray
        The index of the selected branch at each point.
    branches : sequence of ExpressionNode
        The branches.

    Raises
    ------
    TypeError
        If the number of arguments is wrong.
    ValueError
        If the index is not an integer.
    """
    if len(operands) < 2:
        raise TypeError
    index = as_number(evaluate(operands[0]))
    if np.count_nonzero(index % 1):
        raise ValueError("the index of Choose must be an integer.")
    branch_count = len(operands) - 1
    branch_indices = np.where((index >= 0) & (index < branch_count), index, branch_count)
    return branch_indices, (*operands[1:], ExpressionNode("constant", 0.0))


def _call_function(name: str, function: ExpressionFunction, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except TypeError, ArithmeticError:
        raise ValueError(f"{name!r} has arguments that it cannot take.") from None


def _compute_strides(sizes: Mapping[str, int], last_stride: int) -> dict[str, int]:
    """Return the row-major stride of each axis in `sizes`, given the stride of the last axis."""
    strides = {}
    stride = last_stride
    for name, size in reversed(list(sizes.items())):
        strides[name] = stride
        stride *= size
    return strides
