"""Each operation of a pointwise formula as vector code, with no call into a maths library."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from caffelite.backends.cpu.compiler import bf16, dsl
from caffelite.backends.cpu.compiler.dsl import F32, I32, Value, fma, least, most, select

LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
SMALLEST_NORMAL = 2.0**-126


def _bits(x: Value) -> Value:
    return x.convert("bitcast", I32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(x, total, coefficient)
    return total


def _exp(x: Value) -> Value:
    """2^n e^r, with n the nearest integer to x / ln 2."""
    x = least(most(x, -87.6), 88.8)
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    half_scale = ((_bits(shifted) + 126) << 23).convert("bitcast", F32)  # half, because 2^128 has no float32
    return _polynomial(r, [2 / math.factorial(k) for k in range(8)]) * half_scale


def _log(x: Value) -> Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = m 2^n with m near 1."""
    root_half = 0x3F3504F3
    moved = _bits(x) + (0x3F800000 - root_half)
    n = ((moved >> 23) - 127).convert("sitofp", F32)
    m = ((moved & 0x7FFFFF) + root_half).convert("bitcast", F32)
    s = (m - 1.0) / (m + 1.0)
    result = fma(n, math.log(2), s * _polynomial(s * s, [2 / k for k in range(1, 10, 2)]))
    return select(x >= SMALLEST_NORMAL, select(x < math.inf, result, x), select(x >= 0.0, -math.inf, math.nan))


def _tanh(x: Value) -> Value:
    size = dsl.math("fabs", x)
    near_zero = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])  # where the other form cancels
    return select(size < 0.3, near_zero, dsl.math("copysign", 1.0 - 2.0 / (_exp(2.0 * size) + 1.0), x))


def _uniform(position: Value, low: Value, high: Value) -> Value:
    state = position + _bits(low)
    state = (state ^ (state >> 16)) * 0x21F0AAAD
    state = (state ^ (state >> 15) ^ _bits(high)) * 0x735A2D97
    state = (state ^ (state >> 15)) * 0x2C1B3C6D
    return (state >> 8).convert("sitofp", F32) * 2.0**-24


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "eq": Value.equals,
    "ne": Value.differs,
    "abs": lambda x: dsl.math("fabs", x),
    "sqrt": lambda x: dsl.math("sqrt", x),
    "to_float": lambda x: _bits(x).convert("sitofp", F32),
    "truncate": lambda x: least(most(x, -(2.0**31)), 2.0**31 - 128).convert("fptosi", I32).convert("sitofp", F32),
    "where": select,
    "maximum": most,
    "minimum": least,
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "uniform": _uniform,
    "pair": bf16.pair,
}
