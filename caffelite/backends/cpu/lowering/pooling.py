"""Pooling over any window. The caller gives the output size, since Caffe rounds it in ways of its own."""

from __future__ import annotations

from caffelite.backends.cpu.kernels.sliding import chunked, gather
from caffelite.blob import Shape
from caffelite.ir.plan import Plan
from caffelite.ir.tensor import Tensor
from caffelite.ir.window import Window


def max_pool(plan: Plan, x: Tensor, window: Window, size: Shape) -> tuple[Tensor, Tensor]:
    """The maxima, and the switches: the position of each first maximum in its plane, as int32 bits (see `as_float`)."""
    shape = x.shape[:2] + size
    switches = chunked(shape)
    maxima = gather(plan, "max with switches", plan.channels_last(x), shape, window, second=switches)
    maxima.density = x.density**0.5  # neighbours tend to be zero together
    return maxima, switches


def unpool(plan: Plan, y: Tensor, switches: Tensor, window: Window, size: Shape) -> Tensor:
    """Add each value at the position that its switch names, in zeros of spatial `size`."""
    return gather(plan, "switched", plan.channels_last(y), y.shape[:2] + size, window, backward=True, second=switches)


def sum_pool(plan: Plan, x: Tensor, window: Window, size: Shape) -> Tensor:
    return gather(plan, "sum", plan.channels_last(x), x.shape[:2] + size, window)


def spread(plan: Plan, y: Tensor, window: Window, size: Shape) -> Tensor:
    """Add each value to its whole window, in zeros of spatial `size`: the gradient of `sum_pool`."""
    return gather(plan, "sum", plan.channels_last(y), y.shape[:2] + size, window, backward=True)
