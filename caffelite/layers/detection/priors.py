"""SSD's prior boxes: the fixed boxes that a detector's offsets refer to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.backends.cpu import Plan, Tensor
from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.proto.caffe_pb2 import LayerParameter, PriorBoxParameter


def _box_sizes(settings: PriorBoxParameter) -> list[tuple[float, float]]:
    """The width and the height in pixels of each box at one position."""
    small, large = settings.min_size, settings.max_size
    require(small and min(small) > 0, "prior_box_param needs a min_size above 0")
    require(len(large) in (0, len(small)), f"there are {len(large)} max_size values for {len(small)} of min_size")
    require(all(a < b for a, b in zip(small, large)), "each max_size must be above its min_size")
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        require(0 < ratio < math.inf, f"aspect_ratio is {ratio:g}; it must be finite and above 0")
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    sizes = []
    for index, side in enumerate(small):
        squares = [side, math.sqrt(side * large[index])] if large else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _width_and_height(settings: PriorBoxParameter, both: str, prefix: str) -> tuple[float, ...] | None:
    given = {field.name: value for field, value in settings.ListFields()}
    pair = (f"{prefix}_w", f"{prefix}_h")
    if given.keys().isdisjoint(pair):
        values = (given[both],) * 2 if both in given else None
    else:
        require(both not in given and given.keys() >= {*pair}, f"give either {both}, or both {pair[1]} and {pair[0]}")
        values = tuple(given[name] for name in pair)
    require(values is None or min(values) > 0, f"{both} must be above 0")
    return values


@register("PriorBox")
class PriorBox(PlannedLayer):
    """Boxes around each position of a feature map, as shares of the image. Only the bottoms' sizes matter."""

    bottom_count = (2, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.prior_box_param
        self.sizes = np.array(_box_sizes(settings))
        self.image = _width_and_height(settings, "img_size", "img")
        self.step = _width_and_height(settings, "step", "step")
        self.variance = list(settings.variance) or [0.1]
        require(len(self.variance) in (1, 4) and min(self.variance) > 0, "give 1 or 4 variances, all above 0")

    def differentiable(self, bottom: int) -> bool:
        return False

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        fits = all(len(shape) == 4 and min(shape[2:]) > 0 for shape in bottoms)
        require(fits, f"the bottoms must be a feature map and an image, each with 4 axes, not {bottoms}")
        return [(1, 2, 4 * len(self.sizes) * math.prod(bottoms[0][2:]))]

    def boxes(self, features: Shape, image: Shape) -> Array:
        """The top: one row of corners (left, top, right, bottom), and one of their variances."""
        rows, columns = features[2:]
        extent = np.array(self.image or (image[3], image[2]), np.float64)
        step = self.step or extent / (columns, rows)
        centres = (np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1) + self.settings.offset) * step
        top = np.empty((2, rows, columns, len(self.sizes), 4), np.float32)
        top[0, ..., :2] = (centres[:, :, None] - self.sizes / 2) / extent
        top[0, ..., 2:] = (centres[:, :, None] + self.sizes / 2) / extent
        top[1] = self.variance
        if self.settings.clip:
            top[0].clip(0, 1, out=top[0])
        return top.reshape(1, 2, -1)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [Tensor.of(self.boxes(tensors.bottoms[0].shape, tensors.bottoms[1].shape))]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [plan.full(x.shape, 0, x.order) for x in tensors.bottoms]
