"""Reductions, elementary functions and random variates for SIMD vectors, accurate to about 14 digits."""

import math
from typing import Any

import numpy as np

from sepset_kernels.jit import Bits, Floats, helper, llvm_inline
from sepset_kernels.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    extract_lane,
    from_bits,
    load_vector,
    select_lanes,
    sqrt,
    store_vector,
    to_bits,
)

GENERATOR_WORD_COUNT = 4 * LANE_COUNT
"""The number of 64-bit words in the state of `generate_uniform_vector`. Any random words are a valid state."""

_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding it rounds a float to an integer, which the lowest mantissa bits then hold
_EXPONENT_BIAS = 1023
_LN2_HIGH = float(np.float32(math.log(2)))  # log(2) in two terms, for Cody-Waite range reduction
_LN2_LOW = -1.904654299957768e-09
_ONE_BITS = np.float64(1.0).view(np.int64).item()
_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64).item()
_ROUNDING_OFFSET_BITS = np.float64(_ROUNDING_OFFSET).view(np.int64).item()
_MANTISSA_MASK = (1 << 52) - 1


@llvm_inline
def select_max(x: Vector, y: Vector) -> Vector:
    """Return the maximum of `x` and `y` in each lane."""
    return select_lanes(x > y, x, y)


@llvm_inline
def reduce_sum(x: Vector) -> Any:
    """Return the sum of the lanes of `x`, added pairwise in a fixed order."""
    even_sum = (extract_lane(x, 0) + extract_lane(x, 4)) + (extract_lane(x, 2) + extract_lane(x, 6))
    odd_sum = (extract_lane(x, 1) + extract_lane(x, 5)) + (extract_lane(x, 3) + extract_lane(x, 7))
    return even_sum + odd_sum


@llvm_inline
def reduce_max(x: Vector) -> Any:
    """Return the maximum over the lanes of `x`."""
    even_max = max(max(extract_lane(x, 0), extract_lane(x, 4)), max(extract_lane(x, 2), extract_lane(x, 6)))
    odd_max = max(max(extract_lane(x, 1), extract_lane(x, 5)), max(extract_lane(x, 3), extract_lane(x, 7)))
    return max(even_max, odd_max)


@llvm_inline
def exp(x: Vector) -> Vector:
    """Return the exponential of each lane of `x`, which must be at most 709. The result is 0 below -708.

    With x = n log(2) + r, the result is 2^n exp(r). The Taylor polynomial of exp(r) is evaluated by Estrin's scheme,
    in which r2 and r4 are powers of r.
    """
    biased_exponent = x * (1 / math.log(2)) + (_ROUNDING_OFFSET + _EXPONENT_BIAS)
    n = biased_exponent - (_ROUNDING_OFFSET + _EXPONENT_BIAS)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    r2 = r * r
    r4 = r2 * r2
    low_terms = (1.0 + r) + r2 * (1 / 2 + r * (1 / 6))
    middle_terms = (1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040))
    high_terms = (1 / 40320 + r * (1 / 362880)) + r2 * (1 / 3628800 + r * (1 / 39916800))
    polynomial = low_terms + r4 * (middle_terms + r4 * high_terms)
    power_of_two = from_bits(to_bits(biased_exponent) << 52)
    return select_lanes(x > -708.0, polynomial * power_of_two, 0.0)


@llvm_inline
def log(x: Vector) -> Vector:
    """Return the natural logarithm of each lane of `x`, which must be 0 or a positive float that is not subnormal.

    With x = 2^exponent mantissa, log(mantissa) = 2 atanh(s), where s = (mantissa - 1) / (mantissa + 1). s2 and s4 are
    powers of s.
    """
    bits = to_bits(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent = from_bits((bits >> 52) + _ROUNDING_OFFSET_BITS) - (_ROUNDING_OFFSET + _EXPONENT_BIAS)
    mantissa = from_bits((bits & _MANTISSA_MASK) + _SQRT_HALF_BITS)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s2 = s * s
    s4 = s2 * s2
    low_terms = (2.0 + s2 * (2 / 3)) + s4 * (2 / 5 + s2 * (2 / 7))
    high_terms = (2 / 9 + s2 * (2 / 11)) + s4 * (2 / 13 + s2 * (2 / 15) + s4 * (2 / 17))
    return select_lanes(x > 0.0, exponent * math.log(2) + s * (low_terms + s4 * s4 * high_terms), -math.inf)


@helper
def normalize_log_columns(log_values: Floats, state_count: int, stride: int, scale: Vector) -> Vector:
    """Replace `LANE_COUNT` columns of log weights by their softmax times `scale`, and return their log-sum-exp.

    log_values: (state_count, stride), flat. Its first `LANE_COUNT` columns are updated in place.
    """
    maximum = broadcast_scalar(-math.inf)
    total = broadcast_scalar(0.0)
    for state in range(state_count):
        maximum = select_max(maximum, load_vector(log_values, state * stride))
    maximum = select_lanes(maximum > -math.inf, maximum, 0.0)
    for state in range(state_count):
        weight = exp(load_vector(log_values, state * stride) - maximum)
        store_vector(log_values, state * stride, weight)
        total += weight
    total = select_lanes(total > 0.0, total, 1.0)
    for state in range(state_count):
        store_vector(log_values, state * stride, load_vector(log_values, state * stride) * (scale / total))
    return maximum + log(total)


@llvm_inline
def generate_uniform_vector(generator_state: Bits) -> Vector:
    """Return uniform variates in [0, 1), from one xoshiro256+ generator per lane, which needs no multiplication.

    generator_state: (GENERATOR_WORD_COUNT,), advanced in place.
    """
    word_0 = load_vector(generator_state, 0)
    word_1 = load_vector(generator_state, LANE_COUNT)
    word_2 = load_vector(generator_state, 2 * LANE_COUNT)
    word_3 = load_vector(generator_state, 3 * LANE_COUNT)
    mixed_word_2 = word_2 ^ word_0
    mixed_word_3 = word_3 ^ word_1
    store_vector(generator_state, 0, word_0 ^ mixed_word_3)
    store_vector(generator_state, LANE_COUNT, word_1 ^ mixed_word_2)
    store_vector(generator_state, 2 * LANE_COUNT, mixed_word_2 ^ (word_1 << 17))
    store_vector(generator_state, 3 * LANE_COUNT, (mixed_word_3 << 45) | (mixed_word_3 >> 19))
    return from_bits(((word_0 + word_3) >> 12) | _ONE_BITS) - 1.0


@llvm_inline
def generate_normal_vectors(generator_state: Bits) -> tuple[Vector, Vector]:
    """Return two vectors of standard normal variates, by the Box-Muller transform.

    The angle is 4 x, with x in [-pi / 4, pi / 4). The sine of x comes from its Taylor polynomial, in which x2 and x4
    are powers of x, and the double-angle formulas are applied twice.

    generator_state: (GENERATOR_WORD_COUNT,), advanced in place.
    """
    radius = sqrt(-2.0 * log(1.0 - generate_uniform_vector(generator_state)))
    x = (generate_uniform_vector(generator_state) - 0.5) * (math.pi / 2)
    x2 = x * x
    x4 = x2 * x2
    high_terms = (1 / 362880 - x2 * (1 / 39916800)) + x4 * (1 / 6227020800)
    sine = x * ((1.0 - x2 * (1 / 6)) + x4 * ((1 / 120 - x2 * (1 / 5040)) + x4 * high_terms))
    double_sine = 2.0 * sine * sqrt(1.0 - sine * sine)
    double_cosine = 1.0 - 2.0 * sine * sine
    return radius * (2.0 * double_sine * double_cosine), radius * (1.0 - 2.0 * double_sine * double_sine)
