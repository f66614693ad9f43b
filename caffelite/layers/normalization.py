"""Layers that divide by a statistic of their input."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, Window, power, sqrt, where
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TEST, LayerParameter, LRNParameter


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


@register("BatchNorm")
class BatchNorm(PlannedLayer):
    """Standardises each channel. The blobs are decayed sums of means and of variances, and those sums' weight."""

    traits = Trait.KEEPS_POSITIONS | Trait.NORMALISING
    learns = False

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.batch_norm_param
        self.eps, self.decay = settings.eps, settings.moving_average_fraction
        self.uses_stored = settings.use_global_stats if settings.HasField("use_global_stats") else self.phase == TEST
        self.repeatable = self.uses_stored

    def setup(self, bottoms: list[Shape]) -> None:
        self.channels = (*bottoms[0], 1, 1)[1]
        for size in (self.channels, self.channels, 1):
            self.add_parameter([size])

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require((*bottoms[0], 1, 1)[1] == self.channels, f"the bottom {bottoms[0]} must have {self.channels} channels")
        return bottoms

    def before_forward(self) -> None:
        if not self.uses_stored:
            for blob in self.blobs:
                blob.values.touch()

    def _by_channel(self, plan: Plan, tensor: Tensor) -> Tensor:
        return plan.channels_last(tensor) if tensor.ndim > 1 else plan.reshape(tensor, (tensor.size, 1))

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        x, (means, variances, weight) = self._by_channel(plan, tensors.bottoms[0]), tensors.params
        if self.uses_stored:
            share = where(weight.equals(0), 0, 1 / weight)
            mean, factor = plan.compute(means * share), plan.compute(1 / sqrt(variances * share + self.eps))
        else:
            mean, variance = plan.channel_moments(x)
            factor, count = plan.compute(1 / sqrt(variance + self.eps)), x.size // max(self.channels, 1)
            plan.assign(means, means * self.decay + mean)
            plan.assign(variances, variances * self.decay + variance * (count / (count - 1) if count > 1 else 1.0))
            plan.assign(weight, weight * self.decay + 1)
        y = plan.compute((x - mean.along(1, x.ndim)) * factor.along(1, x.ndim))
        tensors.saved = y, factor.along(1, x.ndim)
        return [plan.reshape(y, tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]], diffs: list[Tensor]) -> Gradients:
        """With y = (x - mean) * factor, and means over all axes but the channels:

        dx = (dy - mean(dy) - y * mean(dy * y)) * factor. With stored statistics, both means drop out.
        """
        (y, factor), dy = tensors.saved, self._by_channel(plan, diffs[0])
        if self.uses_stored:
            return [plan.reshape(plan.compute(dy * factor), tensors.top_shapes[0])]
        share = 1 / max(math.prod(dy.shape[:1] + dy.shape[2:]), 1)
        total, along_y = (plan.channel_sum(terms).along(1, dy.ndim) for terms in (dy, dy * y))
        return [
            plan.reshape(plan.compute((dy - total * share - y * (along_y * share)) * factor), tensors.top_shapes[0])
        ]

    def backward_with_fixed_statistics(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]], diffs: list[Tensor]
    ) -> Gradients:
        """dx = dy / deviation, as if the mean and the variance did not depend on the batch."""
        y, factor = tensors.saved
        return [plan.reshape(plan.compute(plan.reshape(diffs[0], y.shape) * factor, y.order), tensors.top_shapes[0])]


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
    """SSD's division by the L2 norm of each position or each sample, followed by a learned scale."""

    traits = Trait.KEEPS_POSITIONS | Trait.NORMALISING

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

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        factor = plan.compute(1 / sqrt(plan.sum(x * x, self.axes(x.shape)) + self.settings.eps))
        tensors.saved = factor, scale = factor, tensors.params[0].along(1, x.ndim)
        return [plan.compute(x * factor * scale)]

    def backward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]], diffs: list[Tensor]) -> Gradients:
        (x,), (dy,), (factor, scale) = tensors.bottoms, diffs, tensors.saved
        along_unit = plan.compute(x * factor * dy)
        dx = plan.compute((dy * scale - x * factor * plan.sum(along_unit * scale, self.axes(x.shape))) * factor)
        return [dx, plan.sum(along_unit, (axis for axis in range(x.ndim) if scale.shape[axis] == 1))]
