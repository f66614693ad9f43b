"""Layers whose tops are parts of their bottom. They are views, and cost nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor
from caffelite.layers.base import MANY, canonical_axis, register
from caffelite.layers.branching import cut, join, zero_gradients
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait, is_spatial
from caffelite.proto.caffe_pb2 import LayerParameter


@register("Slice")
class Slice(PlannedLayer):
    traits = Trait.MOVES_VALUES
    top_count = (1, MANY)

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        spatial = is_spatial(message.slice_param.axis) or is_spatial(message.slice_param.slice_dim)
        return cls.traits if spatial else cls.traits | Trait.KEEPS_POSITIONS

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings, self.parts = message.slice_param, len(message.top)
        require(not (settings.HasField("axis") and settings.HasField("slice_dim")), "give either axis or slice_dim")
        self.axis = settings.slice_dim if settings.HasField("slice_dim") else settings.axis
        self.points = list(settings.slice_point)
        require(
            len(self.points) in (0, self.parts - 1), f"{self.parts} tops need {self.parts - 1} slice points, or none"
        )
        require(all(np.diff([0, *self.points]) > 0), f"the slice points {self.points} must rise from above 0")

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        axis = canonical_axis(self.axis, shape)
        ends = zip([0, *self.points], [*self.points, shape[axis]])
        lengths = [end - start for start, end in ends] if self.points else [shape[axis] // self.parts] * self.parts
        how = f"at {self.points}" if self.points else f"into {self.parts} equal parts"
        require(
            lengths[-1] >= 0 and sum(lengths) == shape[axis], f"axis {axis} of the bottom {shape} cannot be cut {how}"
        )
        return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return cut(tensors.bottoms[0], self.axis, [shape[self.axis] for shape in tensors.top_shapes])

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [join(plan, diffs, self.axis)]


@register("Crop")
class Crop(PlannedLayer):
    """Cuts the first bottom to the second one's size, from `axis` on."""

    traits = Trait.MOVES_VALUES
    bottom_count = (2, 2)

    def offsets(self, shape: Shape, size: Shape) -> list[int]:
        """Where the top, of shape `size`, starts along each axis."""
        axis, given = canonical_axis(self.message.crop_param.axis, shape), list(self.message.crop_param.offset) or [0]
        count = len(shape) - axis
        require(len(given) in (1, count), f"there are {len(given)} offsets; give one, or one for each of {count} axes")
        return [0] * axis + given * (count // len(given))

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        (shape, reference), axis = bottoms, canonical_axis(self.message.crop_param.axis, bottoms[0])
        require(len(shape) == len(reference), f"the bottoms {shape} and {reference} need the same number of axes")
        size = shape[:axis] + reference[axis:]
        offsets = self.offsets(shape, size)
        require(
            all(start + own <= whole for start, own, whole in zip(offsets, size, shape)),
            f"a crop of {size} at {offsets} does not fit the bottom {shape}",
        )
        return [size]

    def _part(self, whole: Tensor, size: Shape) -> Tensor:
        for axis, offset in enumerate(self.offsets(whole.shape, size)):
            whole = whole.narrow(axis, offset, size[axis])
        return whole

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [self._part(tensors.bottoms[0], tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        dx, *unused = zero_gradients(plan, tensors.bottoms)
        plan.assign(self._part(dx, diffs[0].shape), diffs[0])
        return [dx, *unused]


@register("CropCenter")
class CropCenter(PlannedLayer):
    """Drops `crop_size` values from both ends of each axis."""

    traits = Trait.MOVES_VALUES

    @property
    def margins(self) -> Sequence[int]:
        return self.message.crop_center_param.crop_size

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = tuple(length - 2 * margin for length, margin in zip(bottoms[0], self.margins))
        require(len(self.margins) == len(bottoms[0]), f"give one crop_size for each axis of the bottom {bottoms[0]}")
        require(
            all(length > 0 for length in shape), f"crop_size {self.margins} leaves nothing of the bottom {bottoms[0]}"
        )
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
