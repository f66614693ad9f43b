"""The forks' layers that change the magnitude of values: Normalize, Axpy and ReLU6."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.backends.cpu import Expr, Plan, Tensor, maximum, minimum, sqrt, where
from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer, Pointwise
from caffelite.proto.caffe_pb2 import LayerParameter


@register("Normalize")
class Normalize(PlannedLayer):
    """SSD's division by the L2 norm of each position or each sample, followed by a learned scale."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.norm_param

    def setup(self, bottoms: list[Shape]) -> None:
        filler = self.settings.scale_filler if self.settings.HasField("scale_filler") else None
        self.add_parameter(() if self.settings.channel_shared else bottoms[0][1:2], filler, default=1)

    def axes(self, shape: Shape) -> range:
        """Those that the norm is taken over."""
        return range(1, len(shape) if self.settings.across_spatial else 2)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, scales = bottoms[0], self.blobs[0].shape
        require(len(shape) > 1, f"the bottom must have images and channels, not the shape {shape}")
        require(scales in ((), shape[1:2]), f"the bottom {shape} must have {math.prod(scales)} channels")
        return bottoms

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        factor = plan.compute(1 / sqrt(plan.sum(x * x, self.axes(x.shape)) + self.settings.eps))
        tensors.saved = factor, scale = factor, tensors.params[0].along(1, x.ndim)
        return [plan.compute(x * factor * scale)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (x,), (dy,), (factor, scale) = tensors.bottoms, diffs, tensors.saved
        along_unit = plan.compute(x * factor * dy)
        dx = plan.compute((dy * scale - x * factor * plan.sum(along_unit * scale, self.axes(x.shape))) * factor)
        return [dx, plan.sum(along_unit, (axis for axis in range(x.ndim) if scale.shape[axis] == 1))]


@register("Axpy")
class Axpy(PlannedLayer):
    """SENet's `a * x + y`, where `a` has one value for each channel of each image."""

    bottom_count = (3, 3)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        a, x, y = bottoms
        require(
            x == y and len(x) > 1 and a[:2] == x[:2] and math.prod(a[2:]) == 1,
            f"the bottoms must have the shapes (N, C, 1, 1), (N, C, H, W) and (N, C, H, W), not {bottoms}",
        )
        return [x]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        a, x, y = tensors.bottoms
        tensors.saved = plan.reshape(a, a.shape[:2]).along(0, x.ndim)
        return [plan.compute(x * tensors.saved + y)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (a, x, _), (dy,) = tensors.bottoms, diffs
        return [plan.reshape(plan.sum(dy * x, range(2, x.ndim)), a.shape), plan.compute(dy * tensors.saved), dy]


@register("ReLU6")
class ReLU6(Pointwise):
    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.slope = message.relu6_param.negative_slope

    def value(self, x: Tensor) -> Expr:
        return minimum(where(x > 0, x, self.slope * x) if self.slope else maximum(x, 0), 6)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return where(y < 6, where((x if self.slope < 0 else y) > 0, dy, self.slope * dy), 0)
