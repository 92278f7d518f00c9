"""The constants of the CPU's `exp`, and its float64 version in NumPy. `numba_exp` compiles it.

With k the integer nearest to z / ln 2, exp(z) = 2^k exp(r), and r = z - k ln 2 is small enough for
a polynomial. The range reduction is that of Cody and Waite (1980).
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from math import factorial
from typing import Any, NamedTuple

import numpy as np

_LN2 = Fraction("0.6931471805599453094172321214581765680755")
# By bit width: the polynomial coefficients of (exp(r) - 1 - r) / r^2 for |r| <= ln 2 / 2.
_COEFFICIENTS = {
    32: [0.5, 0.16666577, 0.0416665543, 0.00836317307, 0.00139262029],  # from Chebyshev points
    64: [1 / factorial(k) for k in range(2, 14)],
}
_MAX_SINGLE_CHAIN_TERMS = 8


class ExpConstants(NamedTuple):
    min_z: float  # at these limits, the exponent field of 2^k is that of 0 or of infinity
    max_z: float
    inverse_ln2: float
    # Adding this rounds to an integer, and leaves the exponent field of 2^k in the low bits.
    rounding_offset: float
    ln2_high: float  # k times it is exact
    ln2_low: float
    coefficients: list[float]  # of exp(r), from the highest degree down
    mantissa_bits: int


@cache
def compute_exp_constants(bits: int) -> ExpConstants:
    """Return the constants for floats of 32 or 64 `bits`."""
    info = np.finfo(f"float{bits}")
    bias = info.maxexp - 1
    ln2_high = Fraction(round(_LN2 * 2 ** (bits // 2)), 2 ** (bits // 2))
    return ExpConstants(
        min_z=float(-bias * _LN2),
        max_z=float((bias + 1) * _LN2),
        inverse_ln2=float(1 / _LN2),
        rounding_offset=float(3 * 2 ** (info.nmant - 1) + bias),
        ln2_high=float(ln2_high),
        ln2_low=float(_LN2 - ln2_high),
        coefficients=[*reversed(_COEFFICIENTS[bits]), 1.0, 1.0],
        mantissa_bits=info.nmant,
    )


def evaluate_polynomial[Value](
    r: Value,
    coefficients: Sequence[Any],
    multiply: Callable[[Value, Value], Value],
    multiply_add: Callable[[Value, Value, Value], Value],
) -> Value:
    """Apply Horner's rule to `r`, an array or an LLVM vector, with these arithmetic functions.

    A long polynomial's odd and even terms are two chains in r^2, which halves the latency.
    """
    total, *remaining = coefficients
    if len(coefficients) > _MAX_SINGLE_CHAIN_TERMS:
        square = multiply(r, r)
        odd_total, even_total, *paired = coefficients[:-2]
        for odd, even in zip(paired[0::2], paired[1::2], strict=True):
            odd_total = multiply_add(odd_total, square, odd)
            even_total = multiply_add(even_total, square, even)
        total = multiply_add(odd_total, r, even_total)
        remaining = list(coefficients[-2:])
    for coefficient in remaining:
        total = multiply_add(total, r, coefficient)
    return total


def _multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return a * b + c


def compute_float64_exp(values: np.ndarray) -> np.ndarray:
    """Return the exponential of float64 `values`, bit for bit as the compiled loop does."""
    constants = compute_exp_constants(64)
    z = np.clip(values, constants.min_z, constants.max_z)
    offset_k = z * constants.inverse_ln2 + constants.rounding_offset
    k = offset_k - constants.rounding_offset
    r = z - k * constants.ln2_high - k * constants.ln2_low
    exp_r = evaluate_polynomial(r, constants.coefficients, np.multiply, _multiply_add)
    power_of_two = (offset_k.view(np.uint64) << constants.mantissa_bits).view(np.float64)
    return exp_r * power_of_two
