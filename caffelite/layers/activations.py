"""Functions of each value alone."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.cpu import Expr, Plan, Tensor, maximum, where
from caffelite.layers.base import register
from caffelite.layers.planned import Node, Pointwise
from caffelite.proto.caffe_pb2 import LayerParameter


@register("ReLU")
class ReLU(Pointwise):
    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.slope = message.relu_param.negative_slope

    def value(self, x: Tensor) -> Expr:
        return where(x > 0, x, self.slope * x) if self.slope else maximum(x, 0)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return where((x if self.slope < 0 else y) > 0, dy, self.slope * dy if self.slope else 0)

    def forward(self, plan: Plan, node: Node) -> Sequence[Tensor]:
        (y,) = super().forward(plan, node)
        y.density = 1 if self.slope else 0.5
        return [y]

    def backward(self, plan: Plan, node: Node, diffs: list[Tensor]) -> Sequence[Tensor | None]:
        (dx,) = super().backward(plan, node, diffs)
        assert dx is not None
        dx.density = diffs[0].density * node.tops[0].density
        return [dx]
