"""Layers that divide by a statistic of their input."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, Window, power, sign, sqrt
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, LRNParameter


@register("LRN")
class LRN(PlannedLayer):
    """Divides each value by a power of the mean square around it, over neighbouring channels or pixels."""

    traits = Trait.KEEPS_POSITIONS | Trait.NORMALISING | Trait.GAIN

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.lrn_param
        self.size, self.alpha, self.beta = settings.local_size, settings.alpha, settings.beta
        require(self.size % 2 == 1, f"local_size is {self.size}; it must be odd")
        self.across_channels = settings.norm_region == LRNParameter.ACROSS_CHANNELS
        self.k = settings.k if self.across_channels else 1.0  # Caffe ignores k within a channel
        self.weight = self.alpha / self.size ** (1 if self.across_channels else 2)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(
            len(bottoms[0]) == 4, f"the bottom must have 4 axes (images, channels, height, width), not {bottoms[0]}"
        )
        return bottoms

    def _local_sum(self, plan: Plan, x: Tensor, squares: bool) -> Tensor:
        if self.across_channels:
            return plan.channel_window_sum(x, self.size, squares)
        radii = tuple(min(self.size // 2, length) for length in x.shape[2:])
        window = Window(tuple(2 * radius + 1 for radius in radii), (1, 1), radii, (1, 1))
        return plan.sum_pool(plan.compute(x * x) if squares else x, window, x.shape[2:])

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor, Tensor]]) -> Sequence[Tensor]:
        x = plan.channels_last(tensors.bottoms[0])
        base = plan.compute(self._local_sum(plan, x, squares=True) * self.weight + self.k)
        factor = plan.compute(power(base, -self.beta))
        tensors.saved = x, base, factor
        return [plan.compute(x * factor)]

    def backward(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor, Tensor]], diffs: list[Tensor]
    ) -> Gradients:
        x, base, factor = tensors.saved
        direct = plan.compute(factor * diffs[0])
        through_neighbours = self._local_sum(plan, plan.compute(direct * x / base), squares=False)
        return [plan.compute(direct - 2 * self.weight * self.beta * x * through_neighbours)]


@register("MVN")
class MVN(PlannedLayer):
    """Standardises each channel of each sample, or each whole sample. The top always has 4 axes, as in Caffe."""

    traits = Trait.KEEPS_POSITIONS | Trait.NORMALISING

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.mvn_param
        self.scales, self.eps = settings.normalize_variance, settings.eps
        self.axes = range(1 if settings.across_channels else 2, 4)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(len(bottoms[0]) <= 4, f"the bottom may have up to 4 axes, not {bottoms[0]}")
        return [(*bottoms[0], 1, 1, 1, 1)[:4]]

    def _mean(self, plan: Plan, terms: Expr, shape: Shape) -> Expr:
        return plan.sum(terms, self.axes) * (1 / max(math.prod(shape[axis] for axis in self.axes), 1))

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor]) -> Sequence[Tensor]:
        x = plan.reshape(tensors.bottoms[0], tensors.top_shapes[0])
        centred = plan.compute(x - self._mean(plan, x, x.shape))
        if not self.scales:
            return [centred]
        tensors.saved = plan.compute(1 / (sqrt(self._mean(plan, centred * centred, x.shape)) + self.eps))
        return [plan.compute(centred * tensors.saved)]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> Gradients:
        (y,), (dy,) = tensors.tops, diffs
        dx = dy - self._mean(plan, dy, y.shape)
        if self.scales:
            dx = (dx - y * self._mean(plan, y * dy, y.shape)) * tensors.saved
        return [plan.reshape(plan.compute(dx), tensors.bottoms[0].shape)]


@register("Normalize")
class Normalize(PlannedLayer):
    """SSD's division by the L2 norm of each position or each sample, followed by a learned scale.

    With `normalize_param` or a second top it is AMSoftmax's. That has no scale, takes the L2 or L1 norm of each
    position, and gives tops of 4 axes, the second being the norms.
    """

    traits = Trait.KEEPS_POSITIONS | Trait.NORMALISING
    top_count = (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings, self.plain = message.norm_param, message.normalize_param
        self.has_scale = not message.HasField("normalize_param") and len(message.top) < 2
        self.has_scale &= message.fork != "amsoftmax" or message.HasField("norm_param")
        require(
            self.has_scale or not message.HasField("norm_param"),
            "norm_param is SSD's, and goes with neither AMSoftmax's normalize_param nor its second top",
        )
        kind = self.plain.normalize_type
        require(kind in ("L1", "L2"), f'normalize_type is "{kind}"; it must be "L1" or "L2"')
        self.is_l1, self.eps = kind == "L1", self.settings.eps if self.has_scale else 1e-6

    def setup(self, bottoms: list[Shape]) -> None:
        if self.has_scale:
            filler = self.settings.scale_filler if self.settings.HasField("scale_filler") else None
            self.add_parameter(() if self.settings.channel_shared else bottoms[0][1:2], filler, default=1)

    def axes(self, shape: Shape) -> range:
        """Those that the norm is taken over."""
        return range(1, len(shape) if self.has_scale and self.settings.across_spatial else 2)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        require(len(shape) > 1, f"the bottom must have images and channels, not the shape {shape}")
        if not self.has_scale:
            shape += (1,) * (4 - len(shape))
            return [shape, (shape[0], 1, *shape[2:])][: len(self.message.top)]
        scales = self.blobs[0].shape
        require(scales in ((), shape[1:2]), f"the bottom {shape} must have {math.prod(scales)} channels")
        return bottoms

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor]) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        total = plan.sum(abs(x) if self.is_l1 else x * x, self.axes(x.shape)) + self.eps
        norm = total if self.is_l1 else sqrt(total)
        tensors.saved = factor = plan.compute(1 / norm)
        y = plan.compute(x * factor * tensors.params[0].along(1, x.ndim) if self.has_scale else x * factor)
        return [plan.reshape(top, shape) for top, shape in zip((y, plan.compute(norm)), tensors.top_shapes)]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> Gradients:
        """With u = x / norm, and g the gradient of u: dx = (g - sum(g * u) * dnorm/dx) / norm."""
        (x,), factor = tensors.bottoms, tensors.saved
        dy, scales = plan.reshape(diffs[0], x.shape), [own.along(1, x.ndim) for own in tensors.params]
        along_unit, norm_slope = plan.compute(x * factor * dy), sign(x) if self.is_l1 else x * factor
        direct, radial = (own * scales[0] if scales else own for own in (dy, along_unit))
        dx = direct - norm_slope * plan.sum(radial, self.axes(x.shape))
        if not self.plain.fix_gradient:
            dx *= factor
        if self.plain.bp_norm and len(diffs) == 2:
            dx += norm_slope * plan.reshape(diffs[1], factor.shape)
        return [
            plan.compute(dx),
            *(plan.sum(along_unit, (axis for axis in range(x.ndim) if own.shape[axis] == 1)) for own in scales),
        ]
