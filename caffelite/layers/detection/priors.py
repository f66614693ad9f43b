"""SSD's prior boxes: the fixed boxes that a detector's offsets refer to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, maximum, minimum, positions, where
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.settings import per_axis
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, PriorBoxParameter

Box = tuple[float, float, float, float]  # the centre's shift along x and y, the width and the height, in pixels

# FaceBoxes tiles each cell with its small squares: their centres' shifts along each axis, by their side.
_DENSE_SHIFTS = {32: (-16, -8, 0, 8), 64: (-16, 0)}


def _ratios(settings: PriorBoxParameter) -> list[float]:
    """The aspect ratios other than 1."""
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        require(0 < ratio < math.inf, f"aspect_ratio is {ratio:g}; it must be finite and above 0")
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    return ratios[1:]


def _boxes(settings: PriorBoxParameter, fork: str) -> list[Box]:
    """The boxes at one position."""
    small, large = list(settings.min_size), list(settings.max_size)
    if settings.width or settings.height:
        require(len(settings.width) == len(settings.height), "give one height for each width")
        require(not (small or large or _ratios(settings)), "give width and height, or sizes and ratios, not both")
        require(all(0 < size < math.inf for size in (*settings.width, *settings.height)), "each size must be above 0")
        return [(0, 0, width, height) for width, height in zip(settings.width, settings.height)]
    require(small and all(0 < size < math.inf for size in small), "prior_box_param needs a min_size above 0")
    require(len(large) in (0, len(small)), f"there are {len(large)} max_size values for {len(small)} of min_size")
    require(all(a < b < math.inf for a, b in zip(small, large)), "each max_size must be above its min_size")
    if fork not in ("opencv", "textboxes"):  # SSD cuts sizes to whole numbers
        small, large = ([size // 1 for size in sizes] for sizes in (small, large))
    boxes: list[Box] = []
    for index, side in enumerate(small):
        if fork == "faceboxes":
            shifts = _DENSE_SHIFTS.get(int(side), (0,))
            boxes += [(x, y, side - 1, side - 1) for y in shifts for x in shifts]
        else:
            boxes.append((0, 0, side, side))
        if large:
            boxes.append((0, 0, math.sqrt(side * large[index]), math.sqrt(side * large[index])))
        boxes += [(0, 0, side * root, side / root) for root in np.sqrt(_ratios(settings), dtype=np.float32).tolist()]
    return boxes


def _centres(settings: PriorBoxParameter, fork: str) -> list[tuple[float, float]]:
    """The places in a cell, as x and y from 0 to 1, at which each box is repeated."""
    if settings.offset_w or settings.offset_h:
        fits = len(settings.offset_w) == len(settings.offset_h) and not settings.HasField("offset")
        require(fits, "give either offset, or one offset_h for each offset_w")
        return list(zip(settings.offset_w, settings.offset_h))
    return [(settings.offset, settings.offset + drop) for drop in ((0, 0.5) if fork == "textboxes" else (0,))]


def fork_hint(priors: int, predicted: float) -> str:
    """A sentence to append where a net predicts more boxes than it has priors, as those of two forks do."""
    if predicted <= priors:
        return ""
    fork, name = ("textboxes", "TextBoxes") if predicted == 2 * priors else ("faceboxes", "FaceBoxes")
    return f'. If the net is from {name}, whose PriorBox makes more boxes, pass fork="{fork}" (--fork {fork})'


def _width_and_height(settings: PriorBoxParameter, field: str) -> tuple[float, float] | None:
    values = per_axis(settings, field)
    require(all(value > 0 for value in values), f"{field} must be above 0")
    return (values[-1], values[0]) if values else None


def _share(centre: Expr, reach: Expr, length: float) -> Expr:
    """`(centre + reach) / length`, rounded only once, as in SSD.

    Priors that lie inside an object overlap it equally, so their last bits decide which one MultiBoxLoss matches.
    """
    total = centre + reach
    added = total - centre
    lost = (centre - (total - added)) + (reach - added)
    rough = total * (1 / length)
    return rough + (total - rough * length + lost) * (1 / length)


@register("PriorBox")
class PriorBox(PlannedLayer):
    """Boxes around each position of a feature map, as shares of the image. Only the bottoms' sizes matter."""

    traits = Trait.WHOLE_IMAGE
    bottom_count = (2, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.prior_box_param
        centres = _centres(settings, message.fork)
        boxes = np.repeat(_boxes(settings, message.fork), len(centres), axis=0)
        self.count = len(boxes)
        self.clip = settings.clip if settings.HasField("clip") else message.fork in ("opencv", "textboxes")
        self.image = _width_and_height(settings, "img_size")
        self.step = _width_and_height(settings, "step")
        self.variance = list(settings.variance) or [0.1]
        require(len(self.variance) in (1, 4) and min(self.variance) > 0, "give 1 or 4 variances, all above 0")
        shifts, halves = boxes[:, :2], boxes[:, 2:] / 2
        # For each corner value of the boxes at one position:
        self.reach = Tensor.of(np.hstack([shifts - halves, shifts + halves]).ravel())  # its pixels from the centre
        self.offsets = [Tensor.of(np.resize(np.repeat(own, 4), self.reach.size)) for own in zip(*centres)]  # x and y
        self._is_x, self._variances = (Tensor.of(np.resize(own, self.reach.size)) for own in ([1, 0], self.variance))

    def differentiable(self, bottom: int) -> bool:
        return False

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        fits = all(len(shape) == 4 and shape[2] > 0 and shape[3] > 0 for shape in bottoms)
        require(fits, f"the bottoms must be a feature map and an image, each with 4 axes, not {bottoms}")
        return [(1, 2, 4 * self.count * math.prod(bottoms[0][2:]))]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        """The top has one row of corners (left, top, right, bottom), and one of their variances."""
        counts, image = tensors.bottoms[0].shape[:1:-1], self.image or tensors.bottoms[1].shape[:1:-1]  # width first
        steps = self.step or [length / count for length, count in zip(image, counts)]
        centres = [
            (positions(count, axis, 4) + offset.along(3, 4)) * step
            for count, axis, offset, step in zip(counts, (2, 1), self.offsets, steps)
        ]
        x, y = (_share(centre, self.reach.along(3, 4), length * 1.0) for centre, length in zip(centres, image))
        corners, top = where(self._is_x.along(3, 4) > 0, x, y), Tensor.empty((2, *counts[::-1], self.reach.size))
        plan.assign_part(top.narrow(0, 0, 1), minimum(maximum(corners, 0), 1) if self.clip else corners)
        plan.assign_part(top.narrow(0, 1, 1), self._variances.along(3, 4))
        return [plan.reshape(top, tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [plan.full(x.shape, 0, x.order) for x in tensors.bottoms]
