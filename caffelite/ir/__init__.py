"""What layers record: tensors, formulas and operations, as plain data that any back end can compile."""

from caffelite.ir.formulas import (
    exp,
    log,
    maximum,
    minimum,
    positions,
    power,
    sigmoid,
    sign,
    sqrt,
    tanh,
    to_float,
    truncate,
    uniform,
    where,
)
from caffelite.ir.plan import Plan
from caffelite.ir.tensor import Buffer, Expr, Tensor, channels_last
from caffelite.ir.window import Window

__all__ = ["Buffer", "Expr", "Plan", "Tensor", "Window", "channels_last"]
__all__ += ["exp", "log", "maximum", "minimum", "positions", "power", "sigmoid", "sign", "sqrt", "tanh"]
__all__ += ["to_float", "truncate", "uniform", "where"]
