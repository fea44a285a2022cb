"""Recursive descent parsers for the formulas of Hugin and GeNIe, which differ in the precedence of signs and powers."""

import re
from collections.abc import Callable, Container
from typing import Any, Literal, NamedTuple

from sepset.io.parsing.tokenizer import unescape_string

_EXPRESSION_TOKEN = re.compile(r'(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\w+|"(?:[^"\\]++|\\.)*+"?|[<>=!]=|<>|\S')
_COMPARISON_OPERATORS = frozenset(["=", "==", "<>", "!=", "<", "<=", ">", ">="])
_SIGN_OPERATORS = ("+", "-")


class ExpressionNode(NamedTuple):
    """A node of the syntax tree of a formula.

    Attributes
    ----------
    node_type : {"constant", "name", "index", "call", "chain"}
        The type of the node.
    value : object
        For "constant", a number or a string. For "name", the name of a parent or of a constant. For "index", the names
        of discrete parents; the node evaluates to the index of their assignment. For "call", the name of a function in
        lower case. For "chain", the binary operators between the operands, which apply from left to right.
    operands : tuple of ExpressionNode, default ()
        The arguments of a call, or the operands of a chain.
    """

    node_type: Literal["constant", "name", "index", "call", "chain"]
    value: Any
    operands: tuple[ExpressionNode, ...] = ()


class ExpressionParser:
    """A recursive descent parser for the grammar that Hugin and GeNIe have in common.

    Parameters
    ----------
    text : str
        The text to parse.

    Attributes
    ----------
    referenced_names : set of str
        The names that the parsed formulas use as values.
    """

    def __init__(self, text: str) -> None:
        # The tokens form a stack, with the next token on top and an empty string as the end marker.
        self._tokens = ["", *reversed(_EXPRESSION_TOKEN.findall(text))]
        self.referenced_names: set[str] = set()

    def parse_list(self, closing_token: str = "") -> list[ExpressionNode]:
        """Parse a comma-separated list of formulas.

        Parameters
        ----------
        closing_token : str, default ""
            The token that ends the list. By default, the list extends to the end of the text.

        Returns
        -------
        list of ExpressionNode
            The syntax tree of each formula.

        Raises
        ------
        ValueError
            If the text has a syntax error.
        """
        expressions = [self._parse_expression()]
        while self._accept_token(","):
            expressions.append(self._parse_expression())
        self._expect_token(closing_token)
        return expressions

    def _parse_expression(self) -> ExpressionNode:
        return self._parse_chain(self._parse_sum, _COMPARISON_OPERATORS)

    def _parse_sum(self) -> ExpressionNode:
        return self._parse_chain(self._parse_product, _SIGN_OPERATORS)

    def _parse_product(self) -> ExpressionNode:
        return self._parse_chain(self._parse_factor, ("*", "/"))

    def _parse_factor(self) -> ExpressionNode:
        raise NotImplementedError

    def _parse_chain(self, parse_operand: Callable[[], ExpressionNode], operators: Container[str]) -> ExpressionNode:
        """Parse left-associative operations into a single node, so that only parentheses add depth to the tree."""
        operands = [parse_operand()]
        symbols = []
        while self._tokens[-1] in operators:
            symbols.append(self._tokens.pop())
            operands.append(parse_operand())
        if not symbols:
            return operands[0]
        return ExpressionNode("chain", symbols, tuple(operands))

    def _parse_signed_operand(self, parse_operand: Callable[[], ExpressionNode]) -> ExpressionNode:
        is_negative = False
        while self._tokens[-1] in _SIGN_OPERATORS:
            if self._tokens.pop() == "-":
                is_negative = not is_negative
        operand = parse_operand()
        if not is_negative:
            return operand
        if operand.node_type == "constant" and isinstance(operand.value, float):
            return ExpressionNode("constant", -operand.value)
        return ExpressionNode("chain", ["*"], (ExpressionNode("constant", -1.0), operand))

    def _parse_atom(self) -> ExpressionNode:
        token = self._tokens[-1]
        if self._accept_token("("):
            expression = self._parse_expression()
            self._expect_token(")")
            return expression
        if token.isidentifier():
            self._tokens.pop()
            if self._accept_token("("):
                arguments = () if self._accept_token(")") else tuple(self.parse_list(")"))
                return ExpressionNode("call", token.lower(), arguments)
            self.referenced_names.add(token)
            return ExpressionNode("name", token)
        if len(token) > 1 and token[0] == token[-1] == '"':
            return ExpressionNode("constant", unescape_string(self._tokens.pop()[1:-1]))
        if not token.lstrip(".")[:1].isdecimal():
            raise self._create_syntax_error()
        return ExpressionNode("constant", float(self._tokens.pop()))

    def _accept_token(self, token: str) -> bool:
        """Consume the next token if it equals `token`, and return whether it did."""
        if self._tokens[-1] != token:
            return False
        self._tokens.pop()
        return True

    def _expect_token(self, token: str) -> None:
        if not self._accept_token(token):
            raise self._create_syntax_error()

    def _create_syntax_error(self) -> ValueError:
        token = self._tokens[-1]
        if not token:
            return ValueError("its formula ends unexpectedly.")
        return ValueError(f"its formula has the unexpected token {token[:40]!r}.")


class HuginParser(ExpressionParser):
    """A parser for Hugin's formulas, in which `-a^b^c` is `-(a^(b^c))`, and `#A` is the index of the state of A.

    Parameters
    ----------
    text : str
        The text to parse.
    """

    def _parse_factor(self) -> ExpressionNode:
        return self._parse_signed_operand(self._parse_power)

    def _parse_power(self) -> ExpressionNode:
        base = self._parse_index() if self._accept_token("#") else self._parse_atom()
        if not self._accept_token("^"):
            return base
        exponent = self._parse_factor()
        return ExpressionNode("chain", ["^"], (base, exponent))

    def _parse_index(self) -> ExpressionNode:
        if not self._tokens[-1].isidentifier():
            raise self._create_syntax_error()
        return ExpressionNode("index", [self._tokens.pop()])


class GenieParser(ExpressionParser):
    """A parser for GeNIe's formulas, in which `-a^b^c` is `((-a)^b)^c`.

    The operator `a ? b : c` is equivalent to `If(a, b, c)`, and has the lowest precedence.

    Parameters
    ----------
    text : str
        The text to parse.
    """

    def _parse_expression(self) -> ExpressionNode:
        condition = super()._parse_expression()
        if not self._accept_token("?"):
            return condition
        true_branch = self._parse_expression()
        self._expect_token(":")
        false_branch = self._parse_expression()
        return ExpressionNode("call", "if", (condition, true_branch, false_branch))

    def _parse_factor(self) -> ExpressionNode:
        return self._parse_chain(lambda: self._parse_signed_operand(self._parse_atom), ("^",))
