"""The layer whose top is a learned blob."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.ir import Plan, Tensor
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


@register("Parameter")
class Parameter(PlannedLayer):
    """Shows a learned blob as a top."""

    bottom_count = (0, 0)

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return Trait.WHOLE_IMAGE  # no SOURCE: its top is a part of the model, not data

    def setup(self, bottoms: list[Shape]) -> None:
        self.shape = tuple(self.message.parameter_param.shape.dim)
        self.add_parameter(self.shape)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return [self.shape]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [plan.compute(tensors.params[0])]  # a copy, since the update may run before the top's last reader

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return diffs
