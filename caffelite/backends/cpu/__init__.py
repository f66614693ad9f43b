"""The CPU back end. Layers describe their work with the names below, and know nothing of kernels."""

from caffelite.backends.cpu.kernels.lookup import add_rows, take_rows
from caffelite.backends.cpu.kernels.neighbours import channel_window_sum
from caffelite.backends.cpu.lowering.convolution import convolve, convolve_transposed, fold, unfold, weight_gradient
from caffelite.backends.cpu.lowering.matmul import matmul
from caffelite.backends.cpu.lowering.pooling import max_pool, spread, sum_pool, unpool
from caffelite.backends.cpu.schedule.fusion import live_ops
from caffelite.backends.cpu.schedule.program import Arena, Program, copy_in, copy_out
from caffelite.ir.formulas import (
    as_float,
    exp,
    log,
    maximum,
    minimum,
    power,
    sigmoid,
    sign,
    sqrt,
    tanh,
    uniform,
    where,
)
from caffelite.ir.plan import Parameters, Plan
from caffelite.ir.tensor import Buffer, Expr, Tensor, channels_last, recalled
from caffelite.ir.window import Window

__all__ = [
    "Arena",
    "Buffer",
    "Expr",
    "Parameters",
    "Plan",
    "Program",
    "Tensor",
    "Window",
    "add_rows",
    "as_float",
    "channel_window_sum",
    "channels_last",
    "convolve",
    "convolve_transposed",
    "copy_in",
    "copy_out",
    "exp",
    "fold",
    "live_ops",
    "log",
    "matmul",
    "max_pool",
    "maximum",
    "minimum",
    "power",
    "recalled",
    "sigmoid",
    "sign",
    "spread",
    "sqrt",
    "sum_pool",
    "take_rows",
    "tanh",
    "unfold",
    "uniform",
    "unpool",
    "weight_gradient",
    "where",
]
