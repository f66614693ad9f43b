"""Layers that multiply by, or add, a tensor that is broadcast over some of the axes."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.backends.cpu import Expr, Plan, Tensor, recalled
from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.proto.caffe_pb2 import BiasParameter, LayerParameter, ScaleParameter


class _Broadcasting(PlannedLayer):
    """The operand is the second bottom or else the first blob, and matches the bottom's axes from `axis` on."""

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
        if (axis, operand.ndim) == (1, 1) and x.strides[1] == 1:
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
        compute = plan.compute_cheaply if x.recipe and len(tensors.bottoms) == 1 else plan.compute
        return [compute(x * scale + bias[0] if bias else x * scale)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x, (dy,) = tensors.bottoms[0], diffs
        return [
            plan.compute(dy * self._placed(tensors)[0]),
            *(self._collapse(plan, tensors, terms) for terms in (dy * recalled(x), dy)),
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
