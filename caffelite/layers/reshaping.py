"""Layers that only rearrange, repeat or drop values. Most are views, and cost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.backends.cpu import Plan, Tensor
from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.layers.base import MANY, canonical_axis, register
from caffelite.layers.branching import cut, join
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.proto.caffe_pb2 import LayerParameter


class _Reshaping(PlannedLayer):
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


@register("Slice")
class Slice(PlannedLayer):
    top_count = (1, MANY)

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
        lengths = (
            np.diff([0, *self.points, shape[axis]]).tolist()
            if self.points
            else [shape[axis] // self.parts] * self.parts
        )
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
        require(all(np.add(offsets, size) <= shape), f"a crop of {size} at {offsets} does not fit the bottom {shape}")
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


def zero_gradients(plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [plan.full(x.shape, 0, x.order) for x in tensors]


@register("Silence")
class Silence(PlannedLayer):
    """Reads blobs so that they are not outputs."""

    bottom_count, top_count = (1, MANY), (0, 0)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return []

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return []

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return zero_gradients(plan, tensors.bottoms)


@register("Tile")
class Tile(PlannedLayer):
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


@register("Parameter")
class Parameter(PlannedLayer):
    """Shows a learned blob as a top."""

    bottom_count = (0, 0)

    def setup(self, bottoms: list[Shape]) -> None:
        self.shape = tuple(self.message.parameter_param.shape.dim)
        self.add_parameter(self.shape)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return [self.shape]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [plan.compute(tensors.params[0])]  # a copy, since the update may run before the top's last reader

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return diffs
