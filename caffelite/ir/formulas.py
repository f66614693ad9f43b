"""The functions that pointwise formulas may use besides arithmetic and comparisons."""

from __future__ import annotations

from caffelite.ir.tensor import Buffer, Expr, Formula, Tensor, dense_strides

Operand = Expr | float

POSITIONS = Buffer(0, "int32")  # it has no memory: each element of a view of it is its own offset


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    return Formula("where", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Expr:
    """A NaN in `a` comes through."""
    return Formula("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """A NaN in `a` comes through."""
    return Formula("minimum", a, b)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, 0))


def sqrt(x: Operand) -> Expr:
    return Formula("sqrt", x)


def exp(x: Operand) -> Expr:
    return Formula("exp", x)


def log(x: Operand) -> Expr:
    return Formula("log", x)


def tanh(x: Operand) -> Expr:
    return Formula("tanh", x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def power(x: Expr, exponent: float) -> Expr:
    """Like C's `pow`: a negative `x` takes only whole exponents."""
    exponent = float(exponent)
    if exponent < 0 and (4 * exponent).is_integer():
        return 1 / power(x, -exponent)
    if exponent in (0.25, 0.5, 0.75):
        root = sqrt(x)
        return {0.25: sqrt(root), 0.5: root, 0.75: root * sqrt(root)}[exponent]
    if exponent in (0, 1, 2, 3, 4):
        square = x * x
        return (where(x > 0, 1, 1), x, square, square * x, square * square)[int(exponent)]
    if not exponent.is_integer():
        return exp(exponent * log(x))
    magnitude = exp(exponent * log(abs(x)))
    return where(x < 0, -magnitude, magnitude) if exponent % 2 else magnitude


def truncate(x: Expr) -> Expr:
    """The whole part of a value below 2^31."""
    return Formula("truncate", x)


def to_float(integers: Tensor) -> Expr:
    """The values of an int32 tensor, such as pooling switches. Formulas take those in no other way."""
    return Formula("to_float", integers)


def positions(length: int, axis: int, axes: int) -> Expr:
    """0, 1, 2... along one of `axes` axes, to broadcast over the others."""
    return to_float(Tensor(POSITIONS, (length,), (1,)).along(axis, axes))


def uniform(like: Tensor, key: Tensor) -> Expr:
    """A number in [0, 1) for each value of `like`: a hash of its position and of the 64 bits in `key`.

    It is the same on any thread count, and the backward pass gets it again without storing it.
    """
    position = Tensor(POSITIONS, like.shape, dense_strides(like.shape, like.order))
    low, high = (key.view((1,) * like.ndim, (0,) * like.ndim, word) for word in range(2))
    return Formula("uniform", position, low, high)
