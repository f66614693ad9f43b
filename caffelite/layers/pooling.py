"""Pooling over windows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Shape
from caffelite.cpu import Plan, Tensor, Window, as_float, max_pool, spread, sum_pool, unpool
from caffelite.errors import require
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, Node, PlannedLayer
from caffelite.proto.caffe_pb2 import LayerParameter, PoolingParameter


def _pair(settings: PoolingParameter, field: str) -> Shape:
    prefix = field.removesuffix("_size")
    names = (f"{prefix}_h", f"{prefix}_w")
    given = [settings.HasField(name) for name in (field, *names)]  # type: ignore[arg-type]
    require(given[1] == given[2] and not all(given), f"give either {field}, or both {names[0]} and {names[1]}")
    return tuple(getattr(settings, name if given[1] else field) for name in names)


def pooled_size(size: Shape, window: Window, round_up: bool = True) -> Shape:
    """Rounding up lets the last window hang over the edge, but with padding none may start beyond the image."""
    pooled = []
    for length, kernel, stride, pad in zip(size, window.kernel, window.stride, window.pad):
        count = (length + 2 * pad - kernel + round_up * (stride - 1)) // stride + 1
        pooled.append(count - (any(window.pad) and (count - 1) * stride >= length + pad))
    require(min(*pooled, *size) > 0, f"the bottom's size {size} is too small for the kernel {window.kernel}")
    return tuple(pooled)


def _average_factors(x: Shape, window: Window, size: Shape) -> Tensor | float:
    """One over each window's area, which counts the padding but not what hangs over beyond it."""
    lengths = [
        np.minimum(kernel, length + 2 * pad - stride * np.arange(count))
        for length, count, kernel, stride, pad in zip(x[2:], size, window.kernel, window.stride, window.pad)
    ]
    if all(own[-1] == kernel for own, kernel in zip(lengths, window.kernel)):
        return 1 / window.taps
    factors = Tensor.of(np.broadcast_to(1 / np.maximum(np.outer(*lengths), 1), (x[0], 1, *size)))
    return factors.view(factors.shape, (factors.strides[0], 0, *factors.strides[2:]))


def pool(plan: Plan, x: Tensor, window: Window, size: Shape, average: bool) -> tuple[Tensor, Tensor | float]:
    """The pooled tensor, and what `pool_gradient` needs: the averages' factors, or the maxima's switches."""
    if not average:
        return max_pool(plan, x, window, size)
    factors = _average_factors(x.shape, window, size)
    return plan.compute(sum_pool(plan, x, window, size) * factors), factors


def pool_gradient(plan: Plan, dy: Tensor, window: Window, size: Shape, average: bool, saved: Tensor | float) -> Tensor:
    if average:
        return spread(plan, plan.compute(plan.channels_last(dy) * saved), window, size)
    assert isinstance(saved, Tensor)
    return unpool(plan, dy, saved, window, size)


@register("Pooling")
class Pooling(PlannedLayer):
    """The maximum or the mean of each window. A second top tells where in its plane each maximum was."""

    top_count = (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.pooling_param
        self.method, self.is_global = settings.pool, settings.global_pooling
        self.rounds_up = settings.round_mode == PoolingParameter.CEIL and settings.ceil_mode
        self.kernel, self.stride, self.pad = (_pair(settings, field) for field in ("kernel_size", "stride", "pad"))
        if self.is_global:
            require(
                not any(self.kernel + self.pad) and self.stride == (1, 1),
                "global_pooling takes no kernel, pad or stride",
            )
        else:
            require(all(self.kernel + self.stride), "pooling_param needs a kernel_size and a stride above 0")
            require(
                all(np.less(self.pad, self.kernel)), f"the pad {self.pad} must be smaller than the kernel {self.kernel}"
            )
        require(len(message.top) < 2 or self.method == PoolingParameter.MAX, "only MAX pooling has a second top")

    def window(self, shape: Shape) -> Window:
        return Window(shape[2:] if self.is_global else self.kernel, self.stride, self.pad, (1, 1))

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        require(len(shape) == 4, f"the bottom must have 4 axes (images, channels, height, width), not {shape}")
        return [shape[:2] + pooled_size(shape[2:], self.window(shape), self.rounds_up)] * len(self.message.top)

    def forward(self, plan: Plan, node: Node) -> Sequence[Tensor]:
        x, average = node.bottoms[0], self.method == PoolingParameter.AVE
        y, node.saved = pool(plan, x, self.window(x.shape), node.top_shapes[0][2:], average)
        return [y, plan.compute(as_float(node.saved))] if len(node.top_shapes) == 2 else [y]

    def backward(self, plan: Plan, node: Node, diffs: list[Tensor]) -> Gradients:
        shape, average = node.bottoms[0].shape, self.method == PoolingParameter.AVE
        return [pool_gradient(plan, diffs[0], self.window(shape), shape[2:], average, node.saved)]
