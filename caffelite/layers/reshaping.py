"""Layers that give values another shape or order, or repeat them. Most are views, and cost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, positions
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


class _Reshaping(PlannedLayer):
    traits = Trait.MOVES_VALUES | Trait.SHOWS_BOTTOM

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [plan.reshape(tensors.bottoms[0], tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [plan.reshape(diffs[0], tensors.bottoms[0].shape)]


@register("Flatten")
class Flatten(_Reshaping):
    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, settings = bottoms[0], self.message.flatten_param
        start, end = canonical_axis(settings.axis, shape), canonical_axis(settings.end_axis, shape, "end_axis") + 1
        require(start <= end, f"axis {settings.axis} comes after end_axis {settings.end_axis} in the bottom {shape}")
        return [(*shape[:start], math.prod(shape[start:end]), *shape[end:])]


@register("Reshape")
class Reshape(_Reshaping):
    """Replaces `num_axes` axes from `axis` on. A dim of 0 copies the bottom's, and -1 takes what is left."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.dims = list(message.reshape_param.shape.dim)
        require(
            self.dims.count(-1) <= 1 and min(self.dims, default=0) >= -1,
            f"the shape {self.dims} may have one dim of -1, and no other below 0",
        )

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, axis, count = bottoms[0], self.message.reshape_param.axis, self.message.reshape_param.num_axes
        start = axis if axis >= 0 else len(shape) + axis + 1
        end = len(shape) if count == -1 else start + count
        require(0 <= start <= end <= len(shape), f"axis {axis} and num_axes {count} do not fit the bottom {shape}")
        require(0 not in self.dims[len(shape) - start :], f"a dim of 0 has no axis to copy in the bottom {shape}")
        top = [*shape[:start], *(size or shape[start + i] for i, size in enumerate(self.dims)), *shape[end:]]
        if -1 in top:
            counted = shape if all(top) else filter(None, shape)  # an empty batch gets the shape that a full one would
            top[top.index(-1)] = math.prod(counted) // math.prod(size for size in top if size > 0)
        require(
            math.prod(top) == math.prod(shape),
            f"the bottom {shape} has {math.prod(shape)} values, which do not fill the shape {self.dims} exactly",
        )
        return [tuple(top)]


@register("Tile")
class Tile(PlannedLayer):
    traits = Trait.MOVES_VALUES

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.axis, self.tiles = message.tile_param.axis, message.tile_param.tiles
        require(self.tiles > 0, "tile_param needs tiles above 0")

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0])
        return [tuple(size * self.tiles if own == axis else size for own, size in enumerate(bottoms[0]))]

    def _by_tile(self, y: Tensor, x: Tensor) -> Tensor:
        """A view of the top with a new first axis that steps from one copy of the bottom to the next."""
        return y.view((self.tiles, *x.shape), (y.strides[self.axis] * x.shape[self.axis], *y.strides))

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        y = Tensor.empty(tensors.top_shapes[0], x.order)
        plan.assign(self._by_tile(y, x), x.along(1, x.ndim + 1))
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x = tensors.bottoms[0]
        return [plan.reshape(plan.sum(self._by_tile(diffs[0], x), [0]), x.shape)]


@register("Permute")
class Permute(PlannedLayer):
    """Reorders the axes. Those that `order` leaves out follow in their old order."""

    traits = Trait.MOVES_VALUES

    def order(self, shape: Shape) -> list[int]:
        given = list(self.message.permute_param.order)
        order = given + [axis for axis in range(len(shape)) if axis not in given]
        require(len(order) == len(shape), f"the order {given} must name different axes of the bottom {shape}")
        return order

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return [tuple(bottoms[0][axis] for axis in self.order(bottoms[0]))]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [tensors.bottoms[0].transpose(*self.order(tensors.bottoms[0].shape))]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        order = self.order(tensors.bottoms[0].shape)
        return [diffs[0].transpose(*map(order.index, range(len(order))))]


@register("Transpose")
class Transpose(Permute):
    """CTPN's Permute, which names every axis."""

    def order(self, shape: Shape) -> list[int]:
        order = list(self.message.transpose_param.dim)
        require(sorted(order) == list(range(len(shape))), f"dim is {order}; it must name each axis of {shape} once")
        return order


def axis_first(x: Tensor, axis: int) -> Tensor:
    return x.transpose(axis, *range(axis), *range(axis + 1, x.ndim))


def first_axis_to(x: Tensor, axis: int) -> Tensor:
    return x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))


@register("Reverse")
class Reverse(PlannedLayer):
    traits = Trait.MOVES_VALUES

    def axes(self, shape: Shape) -> list[int]:
        return [canonical_axis(self.message.reverse_param.axis, shape)]

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        self.axes(bottoms[0])
        return bottoms

    def _reversed(self, plan: Plan, x: Tensor) -> Tensor:
        for axis in self.axes(x.shape):
            backwards = plan.compute((x.shape[axis] - 1) * 1.0 - positions(x.shape[axis], 0, 1))
            x = first_axis_to(plan.gather(axis_first(x, axis), backwards), axis)
        return x

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [self._reversed(plan, tensors.bottoms[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [self._reversed(plan, diffs[0])]


@register("Flip")
class Flip(Reverse):
    """AMSoftmax's mirror for images."""

    def axes(self, shape: Shape) -> list[int]:
        require(len(shape) == 4, f"the bottom must have 4 axes (images, channels, height, width), not {shape}")
        return [2] * self.message.flip_param.flip_height + [3] * self.message.flip_param.flip_width


@register("Reorg")
class Reorg(PlannedLayer):
    """YOLOv2's trade of height and width for channels, or with `reverse` of channels for height and width.

    `reverse` spreads the channels over blocks of pixels. The other way is Darknet's, and no inverse of it: the bottom's
    values are read as if they had the shape that `reverse` would give, and the result as if it had the top's.
    """

    traits = Trait.MOVES_VALUES

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.stride, self.spreads = message.reorg_param.stride, message.reorg_param.reverse
        require(self.stride > 0, "reorg_param needs a stride above 0")

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, stride, area = bottoms[0], self.stride, self.stride**2
        require(
            len(shape) == 4 and shape[1] % area == 0,
            f"with stride {stride}, the bottom needs 4 axes and a multiple of {area} channels, not the shape {shape}",
        )
        images, channels, height, width = shape
        if self.spreads:
            return [(images, channels // area, height * stride, width * stride)]
        require(height % stride == 0 and width % stride == 0, f"the stride {stride} must divide the size {shape[2:]}")
        return [(images, channels * area, height // stride, width // stride)]

    def _moved(self, plan: Plan, x: Tensor, bottom: Shape, result: Shape, spreads: bool) -> Tensor:
        (images, channels, height, width), stride = bottom, self.stride
        if spreads:
            split = plan.reshape(x, (images, stride, stride, channels // stride**2, height, width))
            return plan.reshape(plan.contiguous(split.transpose(0, 3, 4, 1, 5, 2)), result)
        split = plan.reshape(x, (images, channels // stride**2, height, stride, width, stride))
        return plan.reshape(plan.contiguous(split.transpose(0, 3, 5, 1, 2, 4)), result)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (x,) = tensors.bottoms
        return [self._moved(plan, x, x.shape, tensors.top_shapes[0], self.spreads)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (x,) = tensors.bottoms
        return [self._moved(plan, diffs[0], x.shape, x.shape, not self.spreads)]


def _interleave(plan: Plan, x: Tensor, groups: int) -> Tensor:
    y, (images, channels, *size) = Tensor.empty(x.shape, x.order), x.shape
    source = plan.reshape(x, (images, groups, channels // groups, *size))
    target = y.reshaped((images, channels // groups, groups, *size))
    assert target is not None  # a view can always split an axis
    plan.assign(target.transpose(0, 2, 1, *range(3, target.ndim)), source)
    return y


@register("ShuffleChannel")
class ShuffleChannel(PlannedLayer):
    """Takes one channel from each group in turn."""

    traits = Trait.KEEPS_POSITIONS

    @property
    def groups(self) -> int:
        return self.message.shuffle_channel_param.group

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        require(
            len(shape) > 1 and 0 < self.groups <= shape[1] and shape[1] % self.groups == 0,
            f"group is {self.groups}; it must divide the channels of the bottom {shape}",
        )
        return bottoms

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [_interleave(plan, tensors.bottoms[0], self.groups)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [_interleave(plan, diffs[0], diffs[0].shape[1] // self.groups)]
