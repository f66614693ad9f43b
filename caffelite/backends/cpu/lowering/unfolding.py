"""An image's windows as a strided view, and the copies between that and an image with a channel for each tap."""

from __future__ import annotations

from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.sliding import slide
from caffelite.blob import Shape
from caffelite.ir.sizes import least
from caffelite.ir.tensor import Tensor, channels_last
from caffelite.ir.window import Window


def padded(plan: KernelPlan, x: Tensor, window: Window, output_size: Shape) -> Tensor:
    """The part of `x` that the windows cover, with zeros where they reach outside it."""
    sizes = window._replace(pad=(0,) * len(output_size)).input_size(output_size)
    if all(pad <= 0 and size - pad <= length for size, pad, length in zip(sizes, window.pad, x.shape[2:])):
        for axis, (size, pad) in enumerate(zip(sizes, window.pad), 2):
            x = x.narrow(axis, -pad, size)
        return x
    order = channels_last(x.ndim) if x.is_innermost(1) and x.shape[1] > 1 else None
    result = rest = Tensor.empty(x.shape[:2] + sizes, order)
    for axis, (size, pad) in enumerate(zip(sizes, window.pad), 2):
        skipped, before = (0, min(pad, size)) if pad >= 0 else (min(-pad, x.shape[axis]), 0)
        x = x.narrow(axis, skipped, least(x.shape[axis] - skipped, size - before))
        after = before + x.shape[axis]
        plan.assign_part(rest.narrow(axis, 0, before), 0)
        plan.assign_part(rest.narrow(axis, after, size - after), 0)
        rest = rest.narrow(axis, before, x.shape[axis])
    plan.assign_part(rest, x)
    return result


def windows(plan: KernelPlan, x: Tensor, window: Window, output_size: Shape) -> Tensor:
    """A view [N, C, *kernel, *output] of what each tap sees at each output position."""
    x = padded(plan, x, window, output_size)
    taps, steps = ([step * n for step, n in zip(x.strides[2:], field)] for field in (window.dilation, window.stride))
    return x.view(x.shape[:2] + window.kernel + output_size, (*x.strides[:2], *taps, *steps))


def unfold(plan: KernelPlan, x: Tensor, window: Window, result: Tensor) -> Tensor:
    """`result` is a contiguous [N, C * taps, *output]."""
    view = windows(plan, x, window, result.shape[2:])
    plan.assign(plan.reshape(result, view.shape), view)
    return result


def fold(plan: KernelPlan, columns: Tensor, window: Window, result: Tensor) -> Tensor:
    """The gradient of `unfold`. `result` is channels-last."""
    by_channel = plan.reshape(columns, (*result.shape[:2], window.taps, *columns.shape[2:]))
    by_tap = plan.compute(by_channel, (0, *range(3, by_channel.ndim), 2, 1))
    shares = by_tap.view(columns.shape, (*by_tap.strides[:2], *by_tap.strides[3:]))
    slide(plan, "sum", shares, result, window, True, tap_pitch=result.shape[1])
    return result
