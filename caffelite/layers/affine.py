"""Layers that multiply by, or add, a tensor that is broadcast over some of the axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import BiasParameter, LayerParameter, ScaleParameter


class _Broadcasting(PlannedLayer):
    """The operand is the second bottom or else the first blob, and matches the bottom's axes from `axis` on."""

    traits = Trait.POINTWISE
    bottom_count = (1, 2)
    settings: ScaleParameter | BiasParameter

    def _learned_shape(self, shape: Shape) -> Shape:
        axis, count = canonical_axis(self.settings.axis, shape), self.settings.num_axes
        require(-1 <= count <= len(shape) - axis, f"num_axes is {count}, from axis {axis} of the bottom {shape}")
        return shape[axis:] if count == -1 else shape[axis : axis + count]

    def start_axis(self, shape: Shape, operand: Shape) -> int:
        return canonical_axis(self.settings.axis, shape) if operand else 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        for operand in [*bottoms[1:], *(blob.shape for blob in self.blobs)]:
            axis = self.start_axis(bottoms[0], operand)
            matches = bottoms[0][axis : axis + len(operand)] == operand
            require(matches, f"the shape {operand} does not match the bottom {bottoms[0]} from axis {axis} on")
        return bottoms[:1]

    def _placed(self, tensors: LayerTensors) -> list[Tensor]:
        x, *operands = tensors.bottoms + tensors.params
        return [operand.along(self.start_axis(x.shape, operand.shape), x.ndim) for operand in operands]

    def _collapse(self, plan: Plan, tensors: LayerTensors, terms: Expr) -> Tensor:
        """The sum over the axes that the operand is broadcast along."""
        x, operand, *_ = tensors.bottoms + tensors.params
        axis = self.start_axis(x.shape, operand.shape)
        if (axis, operand.ndim) == (1, 1) and x.is_innermost(1):
            return plan.channel_sum(terms)
        others = [other for other in range(x.ndim) if not axis <= other < axis + operand.ndim]
        return plan.reshape(plan.sum(terms, others), operand.shape)


@register("Scale")
class Scale(_Broadcasting):
    settings: ScaleParameter

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.scale_param

    def setup(self, bottoms: list[Shape]) -> None:
        shape = bottoms[1] if len(bottoms) == 2 else self._learned_shape(bottoms[0])
        if len(bottoms) == 1:
            self.add_parameter(shape, self.settings.filler if self.settings.HasField("filler") else None, default=1)
        if self.settings.bias_term:
            self.add_parameter(shape, self.settings.bias_filler)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        scale, *bias = self._placed(tensors)
        x = tensors.bottoms[0]
        return [plan.compute(x * scale + bias[0] if bias else x * scale)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x, (dy,) = tensors.bottoms[0], diffs
        return [
            plan.compute(dy * self._placed(tensors)[0]),
            *(self._collapse(plan, tensors, terms) for terms in (dy * x, dy)),
        ]


@register("Bias")
class Bias(_Broadcasting):
    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.bias_param

    def setup(self, bottoms: list[Shape]) -> None:
        if len(bottoms) == 1:
            self.add_parameter(self._learned_shape(bottoms[0]), self.settings.filler)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [plan.compute(tensors.bottoms[0] + self._placed(tensors)[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [diffs[0], self._collapse(plan, tensors, diffs[0])]


@register("Axpy")
class Axpy(PlannedLayer):
    """SENet's `a * x + y`, where `a` has one value for each channel of each image."""

    traits = Trait.POINTWISE
    bottom_count = (3, 3)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        a, x, y = bottoms
        require(
            x == y and len(x) > 1 and a[:2] == x[:2] and math.prod(a[2:]) == 1,
            f"the bottoms must have the shapes (N, C, 1, 1), (N, C, H, W) and (N, C, H, W), not {bottoms}",
        )
        return [x]

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor]) -> Sequence[Tensor]:
        a, x, y = tensors.bottoms
        tensors.saved = plan.reshape(a, a.shape[:2]).along(0, x.ndim)
        return [plan.compute(x * tensors.saved + y)]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> Gradients:
        (a, x, _), (dy,) = tensors.bottoms, diffs
        return [plan.reshape(plan.sum(dy * x, range(2, x.ndim)), a.shape), plan.compute(dy * tensors.saved), dy]
