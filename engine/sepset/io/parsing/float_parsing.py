"""Bulk conversion of decimal tokens to floats."""

import math
import re
from collections.abc import Sequence

import numpy as np
from fastnumbers import try_array

from sepset.utils.typing import Floats

# The pattern starts with the sign, because a search for a literal prefix is the fastest.
_THREE_DIGIT_NEGATIVE_EXPONENT = re.compile(r"-(?<=[eE]-)\d{3}")
_LONG_ZERO_RUN = "0" * 200
_MAX_PRINTED_COUNT = 1e18


def may_underflow(text: str) -> bool:
    """Return whether text can contain a nonzero number that underflows to zero as a float.

    Parameters
    ----------
    text : str
        The text to search, typically an entire file.

    Returns
    -------
    bool
        False if no number in `text` can underflow, as is true of almost every file.
    """
    return _LONG_ZERO_RUN in text or _THREE_DIGIT_NEGATIVE_EXPONENT.search(text) is not None


def parse_floats(tokens: Sequence[str]) -> Floats:
    """Convert tokens to correctly rounded floats.

    Parameters
    ----------
    tokens : sequence of str
        The tokens to convert.

    Returns
    -------
    numpy.ndarray of shape (len(tokens),)
        The values, with NaN for each token that is not a number.
    """
    values = np.empty(len(tokens))
    try_array(tokens, values, on_fail=math.nan)
    return values


def parse_floats_strictly(tokens: Sequence[str], expected_count: float, checks_underflow: bool = True) -> Floats:
    """Convert exactly `expected_count` tokens to floats, or raise ValueError.

    `checks_underflow` may be False if `may_underflow` returned False for the text that contains the tokens.
    """
    values = np.empty(len(tokens))
    try:
        try_array(tokens, values)
    except ValueError:
        invalid_index = int(np.isnan(parse_floats(tokens)).argmax())
        invalid_token = tokens[invalid_index]
        advice = " Write decimals with a point, and separate them by spaces." if "," in invalid_token else ""
        raise ValueError(f"{invalid_token[:40]!r} is not a number.{advice}") from None
    if len(tokens) != expected_count:
        count_text = f"{expected_count:,.0f}" if expected_count < _MAX_PRINTED_COUNT else "over 10^18"
        raise ValueError(f"it has {len(tokens):,} numbers, but needs {count_text}.")
    if checks_underflow:
        zero_tokens = {tokens[index] for index in np.flatnonzero(values == 0).tolist()}
        for token in zero_tokens:
            significand = token.lower().partition("e")[0]
            if significand.strip("+-0."):
                raise ValueError(f"{token[:40]} is too small for a float, and would become zero.")
    return values
