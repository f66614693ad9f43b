"""The forks' layers that only move values."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.backends.cpu import Plan, Tensor
from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer


@register("Permute")
class Permute(PlannedLayer):
    """Reorders the axes. Those that `order` leaves out follow in their old order."""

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


@register("CropCenter")
class CropCenter(PlannedLayer):
    """Drops `crop_size` values from both ends of each axis."""

    @property
    def margins(self) -> Sequence[int]:
        return self.message.crop_center_param.crop_size

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = tuple(length - 2 * margin for length, margin in zip(bottoms[0], self.margins))
        require(len(self.margins) == len(bottoms[0]), f"give one crop_size for each axis of the bottom {bottoms[0]}")
        require(min(shape, default=1) > 0, f"crop_size {self.margins} leaves nothing of the bottom {bottoms[0]}")
        return [shape]

    def _centre(self, tensor: Tensor) -> Tensor:
        for axis, margin in enumerate(self.margins):
            tensor = tensor.narrow(axis, margin, tensor.shape[axis] - 2 * margin)
        return tensor

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [self._centre(tensors.bottoms[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        dx = plan.full(tensors.bottoms[0].shape, 0, tensors.bottoms[0].order)
        plan.assign(self._centre(dx), diffs[0])
        return [dx]
