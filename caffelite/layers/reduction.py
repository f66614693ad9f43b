"""Sums over the trailing axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.ir import Plan, Tensor, sign
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, ReductionParameter


@register("Reduction")
class Reduction(PlannedLayer):
    traits = Trait.WHOLE_IMAGE

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.reduction_param
        self.operation, self.axis, self.coefficient = settings.operation, settings.axis, settings.coeff

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return [bottoms[0][: canonical_axis(self.axis, bottoms[0])]]

    def _factor(self, x: Tensor) -> float:
        count = math.prod(x.shape[self.axis :]) if self.operation == ReductionParameter.MEAN else 1
        return self.coefficient / max(count, 1)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        terms = {ReductionParameter.ASUM: abs(x), ReductionParameter.SUMSQ: x * x}.get(self.operation, x)
        sums = plan.sum(terms, range(x.ndim)[self.axis :])
        return [plan.reshape(plan.compute(sums * self._factor(x)), tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x = tensors.bottoms[0]
        slope = {ReductionParameter.ASUM: sign(x), ReductionParameter.SUMSQ: 2 * x}.get(self.operation, 1)
        return [plan.compute(diffs[0].along(0, x.ndim).broadcast(x.shape) * self._factor(x) * slope, x.order)]
