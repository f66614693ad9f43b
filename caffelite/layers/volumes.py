"""video-caffe's convolution and pooling, whose windows are given as shapes with any number of axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, Window
from caffelite.layers.base import register
from caffelite.layers.convolution import Convolution
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.pooling import pool_gradient, pooled_size
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import ConvolutionParameter, LayerParameter, PoolingParameter

FLAT_FIELDS = (
    "kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w dilation axis round_mode ceil_mode"
)


def _window(settings: ConvolutionParameter | PoolingParameter, axes: int | None) -> Window:
    others = [field.name for field, _ in settings.ListFields() if field.name in FLAT_FIELDS.split()]
    require(not others, f"the window comes from kernel_shape, stride_shape and pad_shape, not {' or '.join(others)}")
    kernel = tuple(settings.kernel_shape.dim)
    ones = (1,) * (len(kernel) if axes is None else axes)
    stride, pad = tuple(settings.stride_shape.dim) or ones, tuple(settings.pad_shape.dim) or (0,) * len(ones)
    for name, values, least in (("kernel_shape", kernel, 1), ("stride_shape", stride, 1), ("pad_shape", pad, 0)):
        require(
            values and len(values) == len(ones) and least <= min(values) <= max(values) < 2**31,
            f"{name} is {list(values)}; it needs a dim of at least {least} for each of {len(ones)} spatial axes",
        )
    return Window(kernel, stride, pad, ones)


@register("NdConvolution")
class NdConvolution(Convolution):
    @classmethod
    def window_for(cls, message: LayerParameter, axes: int | None) -> Window:
        return _window(message.convolution_param, axes)


@register("NdPooling")
class NdPooling(PlannedLayer):
    """The maximum or the mean of each window. A mean is over the whole kernel, also where that leaves the bottom."""

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return Trait.WHOLE_IMAGE if message.pooling_param.global_pooling else Trait.SLIDING

    @classmethod
    def window_for(cls, message: LayerParameter, axes: int | None) -> Window:
        return _window(message.pooling_param, axes)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.pooling_param
        require(settings.pool != PoolingParameter.STOCHASTIC, "pool must be MAX or AVE")
        require(not (settings.global_pooling and any(settings.pad_shape.dim)), "global_pooling takes no pad_shape")
        self.averages = settings.pool == PoolingParameter.AVE

    def window(self, shape: Shape) -> Window:
        ones = (1,) * len(shape[2:])
        if self.settings.global_pooling:
            return Window(shape[2:], ones, (0,) * len(ones), ones)
        return self.window_for(self.message, len(ones))

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        (shape,) = bottoms
        require(len(shape) > 2, f"the bottom must have images, channels and more axes, not the shape {shape}")
        window = self.window(shape)
        fits = all(map(operator.lt, window.pad, window.kernel))
        require(fits, f"the pad {window.pad} must be smaller than the kernel {window.kernel}")
        # Unlike in Pooling, one axis's padding has no bearing on another's size.
        by_axis = [pooled_size((length,), Window(*zip(own)))[0] for length, *own in zip(shape[2:], *window)]
        return [(*shape[:2], *by_axis)]

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor | float]) -> Sequence[Tensor]:
        x, size = tensors.bottoms[0], tensors.top_shapes[0][2:]
        window = self.window(x.shape)
        if self.averages:
            tensors.saved = 1 / window.taps
            return [plan.compute(plan.sum_pool(x, window, size) * tensors.saved)]
        y, tensors.saved = plan.max_pool(x, window, size)
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor | float], diffs: list[Tensor]) -> Gradients:
        shape = tensors.bottoms[0].shape
        return [pool_gradient(plan, diffs[0], self.window(shape), shape[2:], self.averages, tensors.saved)]
