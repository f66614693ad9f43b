"""Layers that resize images."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, Window, channels_last, maximum, minimum, positions, truncate, where
from caffelite.ir.sizes import ceil_div, deferred, most
from caffelite.layers.base import all_equal, register
from caffelite.layers.branching import cut, zero_gradients
from caffelite.layers.labels import check_labels
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.reshaping import axis_first, first_axis_to
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, ResampleParameter

FUSED_TAPS = 4  # up to this many are summed in one formula
FACTORS = ("zoom_factor", "shrink_factor")


def _planes(plan: Plan, images: Tensor) -> Tensor:
    """[N, C, H * W]"""
    return plan.reshape(images, (*images.shape[:2], math.prod(images.shape[2:])))


@register("Upsample")
class Upsample(PlannedLayer):
    """With one bottom it is YOLO's, which repeats each pixel.

    With two it is SegNet's, which puts each value where the mask of a MAX pooling layer says, and zeros elsewhere.
    """

    traits = Trait.MOVES_VALUES
    bottom_count = (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.upsample_param
        fixed, scales = (settings.upsample_h, settings.upsample_w), (settings.scale_h, settings.scale_w)
        require(all(fixed) == any(fixed), "give both upsample_h and upsample_w, above 0")
        require(all(scales) == any(scales), "give both scale_h and scale_w, above 0")
        self.fixed = fixed if all(fixed) else None
        self.repeats = len(message.bottom) == 1
        scale = 1 if self.repeats and not settings.HasField("scale") else settings.scale
        self.scales = scales if all(scales) else (scale,) * 2
        self.blocks = Window(self.scales, self.scales, (0, 0), (1, 1))
        self.shortfall = (settings.pad_out_h, settings.pad_out_w)
        require(self.fixed or all(self.scales), "scale must be above 0")
        require(
            not (self.repeats and (self.fixed or any(self.shortfall))),
            "upsample_h, upsample_w, pad_out_h and pad_out_w need a pooling mask as the second bottom",
        )

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        require(len(shape) == 4 and all_equal(bottoms), f"the bottoms need one shape of 4 axes, not {bottoms}")
        scaled = (length * scale - short for length, scale, short in zip(shape[2:], self.scales, self.shortfall))
        return [(*shape[:2], *(self.fixed or scaled))]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        if self.repeats:
            return [plan.unpool(tensors.bottoms[0], self.blocks, tensors.top_shapes[0][2:])]

        (x, mask), shape = tensors.bottoms, tensors.top_shapes[0]
        y = plan.full((*shape[:2], math.prod(shape[2:])), 0, channels_last(3))
        check_labels(plan, mask, y.shape[2], what="pooling index")
        plan.put_along(y, _planes(plan, mask), _planes(plan, x), 2)
        return [plan.reshape(y, shape)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        if self.repeats:
            return [plan.sum_pool(diffs[0], self.blocks, tensors.bottoms[0].shape[2:])]

        mask = tensors.bottoms[1]
        dx = plan.gather_along(_planes(plan, diffs[0]), _planes(plan, mask), 2)
        return [plan.reshape(dx, mask.shape), plan.full(mask.shape, 0)]


class Taps(NamedTuple):
    """Resizes one axis: each output is a weighted sum of a few inputs. Both are [taps, outputs]."""

    indices: Tensor
    weights: Tensor

    @staticmethod
    def between(plan: Plan, count: int, step: float, first: int, span: int, taps: int = 2) -> Taps:
        """Outputs lie `step` apart from input `first` on, up to `span` inputs further. One tap takes the one before."""
        place, tap = positions(count, 1, 2) * step, positions(taps, 0, 2)
        share, indices = (place - truncate(place)) * (taps - 1.0), minimum(truncate(place) + tap, span * 1.0)
        return Taps(plan.compute(indices + first * 1.0, (0, 1)), plan.compute(where(tap > 0, share, 1 - share), (0, 1)))

    def apply(self, plan: Plan, x: Tensor, axis: int) -> Tensor:
        (taps, count), rows = self.indices.shape, axis_first(x, axis)
        picked = plan.gather(rows, self.indices)
        if taps > FUSED_TAPS:
            terms = plan.reshape(picked, (taps, count, *rows.shape[1:])) * self.weights.along(0, x.ndim + 1)
            return first_axis_to(plan.reshape(plan.sum(terms, [0]), (count, *rows.shape[1:])), axis)
        weights = plan.reshape(self.weights, (taps * count,)).along(0, x.ndim)
        parts = ([first_axis_to(part, axis) for part in cut(own, 0, [count] * taps)] for own in (picked, weights))
        return plan.compute(reduce(operator.add, map(operator.mul, *parts)), x.order)

    def gradient(self, plan: Plan, dy: Tensor, axis: int, length: int) -> Tensor:
        rows = axis_first(dy, axis)
        order = (0, *(own for own in rows.order if own))
        shares = rows.along(1, dy.ndim + 1) * self.weights.along(0, dy.ndim + 1)
        spread = plan.compute(shares, (0, *(own + 1 for own in order)))
        dx = plan.full((length, *rows.shape[1:]), 0, order)
        plan.scatter_add(dx, self.indices, plan.reshape(spread, (self.indices.size, *rows.shape[1:])))
        return first_axis_to(dx, axis)


class _Resizing(PlannedLayer):
    """Resizes the width and then the height. A second bottom may give the size."""

    traits = Trait.MOVES_VALUES
    bottom_count = (1, 2)

    def size(self, bottoms: list[Shape]) -> Sequence[int]:
        raise NotImplementedError

    def taps(self, plan: Plan, bottom: Shape, top: Shape, axis: int) -> Taps:
        raise NotImplementedError

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(all(len(shape) == 4 for shape in bottoms), f"the bottoms must have 4 axes, not {bottoms}")
        return [(*bottoms[0][:2], *self.size(bottoms))]

    def forward(self, plan: Plan, tensors: LayerTensors[dict[int, Taps]]) -> Sequence[Tensor]:
        y = tensors.bottoms[0]
        tensors.saved = {axis: self.taps(plan, y.shape, tensors.top_shapes[0], axis) for axis in (3, 2)}
        for axis, taps in tensors.saved.items():
            y = taps.apply(plan, y, axis)
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors[dict[int, Taps]], diffs: list[Tensor]) -> Gradients:
        dx = diffs[0]
        for axis, taps in reversed(tensors.saved.items()):
            dx = taps.gradient(plan, dx, axis, tensors.bottoms[0].shape[axis])
        return [dx, *zero_gradients(plan, tensors.bottoms[1:])]


@register("Interp")
class Interp(_Resizing):
    """DeepLab's bilinear resizing, which keeps the corner pixels in place."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.interp_param
        require(max(settings.pad_beg, settings.pad_end) <= 0, "pad_beg and pad_end crop, so they must be 0 or below")
        require(min(settings.zoom_factor, settings.shrink_factor) > 0, "zoom_factor and shrink_factor must be above 0")
        require(len(message.bottom) == 2 or not settings.use_blob_size, "use_blob_size needs a second bottom")
        factors, has_size = sum(map(settings.HasField, FACTORS)), min(settings.height, settings.width) > 0
        self.by_factor = factors == 1 or (factors == 2 and not has_size)  # the order in which PSPNet tries them
        require(
            self.by_factor or has_size or len(message.bottom) == 2,
            "interp_param needs a zoom_factor, a shrink_factor, or a height and a width above 0",
        )

    def size(self, bottoms: list[Shape]) -> Sequence[int]:
        settings = self.settings
        lengths = [length + settings.pad_beg + settings.pad_end for length in bottoms[0][2:]]
        require(all(length > 0 for length in lengths), f"pad_beg and pad_end leave nothing of the bottom {bottoms[0]}")
        if len(bottoms) == 2:
            return bottoms[1][2:]
        zoomed = [(length - 1) // settings.shrink_factor * settings.zoom_factor + 1 for length in lengths]
        return zoomed if self.by_factor else (settings.height, settings.width)

    def taps(self, plan: Plan, bottom: Shape, top: Shape, axis: int) -> Taps:
        last = bottom[axis] + self.settings.pad_beg + self.settings.pad_end - 1
        return Taps.between(plan, top[axis], last / most(top[axis] - 1, 1), -self.settings.pad_beg, last)


@register("Resample")
class Resample(_Resizing):
    """FlowNet's resizing, which aligns the images' edges. With `antialias`, shrinking widens the filter.

    OpenCV's aligns the first pixels instead, and never widens.
    """

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.resample_param
        require(settings.type != ResampleParameter.AREA, "the type must be NEAREST, LINEAR or CUBIC")
        require(message.fork != "opencv" or settings.type != ResampleParameter.CUBIC, "OpenCV's Resample has no CUBIC")
        self.by_factor = len(message.bottom) == 1 and not (settings.height or settings.width)
        require(self.by_factor or settings.factor == 1, "give either a factor or a size, not both")
        require(0 < settings.factor < math.inf, f"factor is {settings.factor:g}; it must be above 0")
        require(
            settings.HasField("factor") or not self.by_factor,
            "resample_param needs a height and a width, a factor, or a second bottom",
        )

    def size(self, bottoms: list[Shape]) -> Sequence[int]:
        size = bottoms[1][2:] if len(bottoms) == 2 else (self.settings.height, self.settings.width)
        if self.by_factor:
            size = tuple(_scaled(length, self.settings.factor) for length in bottoms[0][2:])
        require(all(length > 0 for length in (*size, *bottoms[0][2:])), f"cannot resize {bottoms[0][2:]} to {size}")
        return size

    def taps(self, plan: Plan, bottom: Shape, top: Shape, axis: int) -> Taps:
        step, across = (bottom[own] / top[own] for own in (axis, 5 - axis))
        if self.message.fork == "opencv":
            is_nearest = self.settings.type == ResampleParameter.NEAREST
            return Taps.between(plan, top[axis], step, 0, bottom[axis] - 1, 1 if is_nearest else 2)
        place = positions(top[axis], 1, 2) * step + (across / 2 - 0.5)  # FlowNet shifts by half the other axis's step
        if self.settings.type == ResampleParameter.NEAREST:
            return Taps(plan.compute(truncate(place + 0.5), (0, 1)), plan.full((1, top[axis]), 1))
        is_cubic = self.settings.type == ResampleParameter.CUBIC
        widens = self.settings.antialias and any(bottom[own] > top[own] for own in (2, 3))
        radius, width = 1 + is_cubic, step if widens else 1.0
        count = int(ceil_div(2 * radius * bottom[axis], top[axis])) if widens else 2 * radius
        indices = plan.compute(truncate(maximum(place + (1 - radius * width), 0)) + positions(count, 0, 2), (0, 1))
        gap = abs(indices - place) / width
        weight = _cubic(gap) if is_cubic else maximum(1 - gap, 0)
        weights = plan.compute(where(indices < bottom[axis] * 1.0, weight, 0), (0, 1))
        total = plan.sum(weights, [0])
        return Taps(indices, plan.compute(where(total.equals(0), 0, weights / total)))


def _scaled(length: int, factor: float) -> int:
    """A simple fraction gives a size that an exported model can follow."""
    times, parts = factor.as_integer_ratio()
    return length * times // parts if parts <= 256 else _rounded_down(length, factor)


@deferred
def _rounded_down(length: int, factor: float) -> int:
    return int(np.float32(length) * np.float32(factor))


def _cubic(gap: Expr) -> Expr:
    """Catmull and Rom's filter."""
    near, far = (1.5 * gap - 2.5) * gap * gap + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2
    return where(gap <= 1, near, where(gap < 2, far, 0))
