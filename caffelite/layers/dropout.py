"""Dropout."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.errors import require
from caffelite.ir import Plan, Tensor, uniform, where
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, Stochastic
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TRAIN, LayerParameter


@register("Dropout")
class Dropout(Stochastic):
    """Zeroes a random share of its input while training, and scales so that both phases have the same mean."""

    traits = Trait.POINTWISE | Trait.GAIN

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.dropout_param
        self.ratio = settings.dropout_ratio
        require(0 <= self.ratio < 1, f"dropout_ratio is {self.ratio:g}; it must be at least 0 and below 1")
        self.drops = self.ratio > 0 and (self.phase == TRAIN or settings.sample_weights_test)
        if settings.scale_train:
            self.scale = 1 / (1 - self.ratio) if self.drops else 1.0
        else:
            self.scale = 1.0 if self.drops else 1 - self.ratio

    def _thin(self, plan: Plan, tensors: LayerTensors, values: Tensor) -> Tensor:
        if not self.drops:
            return values if self.scale == 1 else plan.compute(values * self.scale)
        x = tensors.bottoms[0]
        return plan.compute(values * where(uniform(x, self.key) >= self.ratio, self.scale, 0), x.order)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [self._thin(plan, tensors, tensors.bottoms[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [self._thin(plan, tensors, diffs[0])]
