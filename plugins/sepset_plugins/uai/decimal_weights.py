"""Conversion between decimal text and log weights, for weights outside the range of floats."""

import decimal
import sys

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAX_DECIMAL_EXPONENT = 400_000_000  # Such a weight is within the range of energies that a factor accepts.


def find_out_of_range_indices(values: Floats) -> NDArray[np.intp]:
    """Return the indices of the values that are not positive normal floats: zero, subnormal, infinite or invalid."""
    return np.flatnonzero(~((values >= sys.float_info.min) & (values < np.inf)))


def parse_log_weight(token: str) -> float:
    """Return the natural log of a decimal weight, even outside the range of floats, or raise ValueError."""
    context = _create_context()
    try:
        weight = context.create_decimal(token)
    except decimal.DecimalException:
        raise ValueError(
            f"{token[:40]!r} is not a number, or its exponent is beyond {_MAX_DECIMAL_EXPONENT:,}."
        ) from None
    if not weight.is_finite() or weight < 0:
        raise ValueError(f"{token[:40]!r} is not a weight. Weights are finite and not negative.")
    return float(context.ln(weight))


def format_log_weight(log_weight: float) -> str:
    """Return exp(log_weight) as a decimal, with enough digits for `parse_log_weight` to recover the same float."""
    try:
        return str(_create_context().exp(decimal.Decimal(log_weight))).lower()
    except decimal.DecimalException:
        raise ValueError(f"the energy {-log_weight:g} is too large to represent as a weight.") from None


def _create_context() -> decimal.Context:
    traps = [decimal.InvalidOperation, decimal.Overflow, decimal.Subnormal]
    return decimal.Context(prec=20, Emin=-_MAX_DECIMAL_EXPONENT, Emax=_MAX_DECIMAL_EXPONENT, traps=traps)
