"""The fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, sqrt, where
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter

UNIT_TOLERANCE = 1e-5  # on a squared length


def normalise_rows(plan: Plan, stored: Tensor, eps: float) -> Tensor:
    """Rescale a parameter's rows to length 1, and return a copy. The layer must `touch` the blob before each pass.

    Doing so again changes no bit. Otherwise ranks that ran different numbers of test batches would drift apart.
    """
    squares = plan.sum(stored * stored, [1])
    rows = plan.compute(stored * plan.compute(where(abs(squares - 1) < UNIT_TOLERANCE, 1, 1 / sqrt(squares + eps))))
    plan.assign(stored, rows)
    return rows


@register("InnerProduct")
class InnerProduct(PlannedLayer):
    traits = Trait.WHOLE_IMAGE | Trait.WEIGHTED

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.inner_product_param
        self.outputs, self.transposed = self.settings.num_output, self.settings.transpose
        require(self.outputs > 0, "inner_product_param needs a num_output above 0")
        require(not (self.settings.normalize and self.transposed), "normalize does not go with transpose")
        self.repeatable = not self.settings.normalize

    @property
    def needs_before_forward(self) -> bool:
        return self.settings.normalize

    def before_forward(self) -> None:
        self.blobs[0].values.touch()

    def setup(self, bottoms: list[Shape]) -> None:
        self.inputs = math.prod(bottoms[0][canonical_axis(self.settings.axis, bottoms[0]) :])
        shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        self.add_parameter(shape, self.settings.weight_filler)
        if self.settings.bias_term:
            self.add_parameter([self.outputs], self.settings.bias_filler)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        axis = canonical_axis(self.settings.axis, bottoms[0])
        inputs = math.prod(bottoms[0][axis:])
        require(
            inputs == self.inputs,
            f"the bottom {bottoms[0]} has {inputs} values a sample, but the weights take {self.inputs}",
        )
        return [(*bottoms[0][:axis], self.outputs)]

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return 2 * math.prod(tops[0]) * self.inputs

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor]) -> Sequence[Tensor]:
        (shape,), (weights, *bias) = tensors.top_shapes, tensors.params
        x = tensors.saved = plan.reshape(tensors.bottoms[0], (math.prod(shape[:-1]), self.inputs))
        if self.settings.normalize:  # AMSoftmax, whose gradients are the plain ones
            weights = normalise_rows(plan, weights, 1e-6)
        y = plan.matmul(x, weights if self.transposed else weights.T)
        return [plan.reshape(plan.compute(y + bias[0].along(1, 2)) if bias else y, shape)]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> Gradients:
        (x, dy), weights = self.gradient_factors(plan, tensors, diffs), tensors.params[0]
        bias_gradient = plan.channel_sum(dy)
        dx = plan.reshape(plan.matmul(dy, weights.T if self.transposed else weights), tensors.bottoms[0].shape)
        return [dx, self.weight_gradient(plan, x, dy), bias_gradient]

    def gradient_factors(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The input and the top's diff as matrices, with a row for each sample."""
        return tensors.saved, plan.reshape(diffs[0], (tensors.saved.shape[0], self.outputs))

    def weight_gradient(self, plan: Plan, x: Tensor, dy: Tensor) -> Tensor:
        return plan.matmul(x.T, dy) if self.transposed else plan.matmul(dy.T, x)
