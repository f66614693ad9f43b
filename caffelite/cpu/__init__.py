"""The CPU back end. Layers describe their work with the names below, and know nothing of kernels."""

from caffelite.cpu.convolution import convolve, convolve_transposed, fold, unfold, weight_gradient
from caffelite.cpu.functions import (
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
from caffelite.cpu.fusion import live_ops
from caffelite.cpu.kernels.lookup import add_rows, take_rows
from caffelite.cpu.kernels.neighbours import channel_window_sum
from caffelite.cpu.matmul import matmul
from caffelite.cpu.plan import Parameters, Plan
from caffelite.cpu.pooling import max_pool, spread, sum_pool, unpool
from caffelite.cpu.program import Arena, Program, copy_in, copy_out
from caffelite.cpu.tensor import Buffer, Expr, Tensor, channels_last, recalled
from caffelite.cpu.window import Window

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
