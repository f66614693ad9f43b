"""The layers with which segmentation nets regain their resolution."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor
from caffelite.layers.base import register
from caffelite.layers.labels import class_indices
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


def _places(mask: Array, shape: Shape) -> Array:
    """Each index of the mask as a flat position in a contiguous array of `shape`."""
    plane = shape[2] * shape[3]
    starts = np.arange(shape[0] * shape[1]).reshape(*shape[:2], 1, 1) * plane
    return class_indices(mask, plane, what="pooling index") + starts


@register("Upsample")
class Upsample(PlannedLayer):
    """SegNet's unpooling: puts each value where the mask of a MAX pooling layer says, and zeros elsewhere."""

    traits = Trait.MOVES_VALUES
    bottom_count = (2, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.upsample_param
        fixed, scales = (settings.upsample_h, settings.upsample_w), (settings.scale_h, settings.scale_w)
        require(all(fixed) == any(fixed), "give both upsample_h and upsample_w, above 0")
        require(all(scales) == any(scales), "give both scale_h and scale_w, above 0")
        self.fixed = fixed if all(fixed) else None
        self.scales = scales if all(scales) else (settings.scale,) * 2
        self.shortfall = (settings.pad_out_h, settings.pad_out_w)
        require(self.fixed or all(self.scales), "scale must be above 0")

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, mask = bottoms
        require(len(shape) == 4 and shape == mask, f"the values and the mask need one shape of 4 axes, not {bottoms}")
        scaled = (length * scale - short for length, scale, short in zip(shape[2:], self.scales, self.shortfall))
        return [(*shape[:2], *(self.fixed or scaled))]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        def scatter(x: Array, mask: Array, y: Array) -> None:
            y[...] = 0
            y.put(_places(mask, y.shape), x)

        y = Tensor.empty(tensors.top_shapes[0])
        plan.host(scatter, [plan.contiguous(bottom) for bottom in tensors.bottoms], [y])
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        def gather(dy: Array, mask: Array, dx: Array) -> None:
            dx[...] = dy.take(_places(mask, dy.shape))

        dx = Tensor.empty(tensors.bottoms[0].shape)
        plan.host(gather, [plan.contiguous(diffs[0]), tensors.bottoms[1]], [dx])
        return [dx, plan.full(dx.shape, 0)]


@register("Interp")
class Interp(PlannedLayer):
    """DeepLab's bilinear resizing, which keeps the corner pixels in place. A second bottom may give the size."""

    traits = Trait.MOVES_VALUES
    bottom_count = (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.interp_param
        require(max(settings.pad_beg, settings.pad_end) <= 0, "pad_beg and pad_end crop, so they must be 0 or below")
        require(min(settings.zoom_factor, settings.shrink_factor) > 0, "zoom_factor and shrink_factor must be above 0")
        self.by_factor = settings.HasField("zoom_factor") or settings.HasField("shrink_factor")
        require(
            self.by_factor or len(message.bottom) == 2 or min(settings.height, settings.width) > 0,
            "interp_param needs a zoom_factor, a shrink_factor, or a height and a width above 0",
        )

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def cropped(self, length: int) -> range:
        """The rows or the columns that are resized."""
        return range(-self.settings.pad_beg, length + self.settings.pad_end)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(all(len(shape) == 4 for shape in bottoms), f"the bottoms must have 4 axes, not {bottoms}")
        settings, lengths = (
            self.settings,
            [length + self.settings.pad_beg + self.settings.pad_end for length in bottoms[0][2:]],
        )
        require(all(length > 0 for length in lengths), f"pad_beg and pad_end leave nothing of the bottom {bottoms[0]}")
        if len(bottoms) == 2:
            return [bottoms[0][:2] + bottoms[1][2:]]
        zoomed = [(length - 1) // settings.shrink_factor * settings.zoom_factor + 1 for length in lengths]
        return [(*bottoms[0][:2], *(zoomed if self.by_factor else (settings.height, settings.width)))]

    def _neighbours(self, length: int, count: int) -> tuple[Array, Array, Array]:
        """For each of `count` outputs: the input before it, the one after it, and the latter's share."""
        span = self.cropped(length)
        before, share = np.divmod(np.linspace(span[0], span[-1], count), 1)
        before = before.astype(np.intp)
        return before, np.minimum(before + 1, span[-1]), share.astype(np.float32)[:, None, None, None]

    def _stretch(self, plan: Plan, tensor: Tensor, axis: int, length: int, count: int, backward: bool) -> Tensor:
        """Resize one axis from `length` to `count`, or take that step's gradient."""
        neighbours = lru_cache(maxsize=1)(self._neighbours)

        def blend(x: Array, y: Array) -> None:
            before, after, share = neighbours(len(x), len(y))
            y[...] = x[before] * (1 - share) + x[after] * share

        def spread(dy: Array, dx: Array) -> None:
            before, after, share = neighbours(len(dx), len(dy))
            dx[...] = 0
            np.add.at(dx, before, dy * (1 - share))
            np.add.at(dx, after, dy * share)

        shape = [(length if backward else count) if own == axis else size for own, size in enumerate(tensor.shape)]
        result = Tensor.empty(shape, tensor.order)
        axes = (axis, *(other for other in tensor.order if other != axis))
        plan.host(spread if backward else blend, [tensor.transpose(*axes)], [result.transpose(*axes)])
        return result

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        y = tensors.bottoms[0]
        for axis in (3, 2):
            y = self._stretch(plan, y, axis, y.shape[axis], tensors.top_shapes[0][axis], backward=False)
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        dx = diffs[0]
        for axis in (2, 3):
            dx = self._stretch(plan, dx, axis, tensors.bottoms[0].shape[axis], dx.shape[axis], backward=True)
        return [dx, *(plan.full(other.shape, 0) for other in tensors.bottoms[1:])]
