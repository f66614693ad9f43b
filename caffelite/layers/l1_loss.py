"""The loss of DetectNet's boxes."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.ir import Expr, Plan, Tensor, sign
from caffelite.layers.base import register
from caffelite.layers.losses import EuclideanLoss
from caffelite.layers.planned import LayerTensors


@register("L1Loss")
class L1Loss(EuclideanLoss):
    """The absolute differences, summed and divided by the batch size. Only their slope differs going backward."""

    def forward(self, plan: Plan, tensors: LayerTensors[Expr]) -> Sequence[Tensor]:
        a, b = tensors.bottoms
        gap = a - plan.reshape(b, a.shape)
        tensors.saved = sign(gap)
        return [plan.compute(plan.total(abs(gap)) * (1 / max((*a.shape, 1)[0], 1)))]
