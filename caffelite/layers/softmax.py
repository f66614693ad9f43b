"""Softmax, alone and with the cross-entropy loss."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.backends.cpu import Plan, Tensor, exp, where
from caffelite.blob import Array, Shape
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.labels import LossRules, class_indices, class_numbers, label_shape
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.proto.caffe_pb2 import LayerParameter

SMALLEST_PROBABILITY = np.finfo(np.float32).tiny


def softmax(plan: Plan, x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] < 32 and x.ndim > 2:  # too few classes to fill vectors, so go across samples
        x = plan.dense(x, (axis, *(other for other in x.order if other != axis)))
    powers = plan.compute(exp(x - plan.max(x, [axis])))
    return plan.compute(powers / plan.sum(powers, [axis]))


@register("Softmax")
class Softmax(PlannedLayer):
    def axis(self, shape: Shape) -> int:
        return canonical_axis(self.message.softmax_param.axis, shape)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        self.axis(bottoms[0])
        return bottoms

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [softmax(plan, tensors.bottoms[0], self.axis(tensors.bottoms[0].shape))]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (y,), (dy,) = tensors.tops, diffs
        return [plan.compute(y * (dy - plan.sum(y * dy, [self.axis(y.shape)])))]


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(Softmax):
    """The mean negative log probability of the labels. A second top gives the probabilities."""

    bottom_count, top_count, is_loss = (2, 2), (1, 2), True

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.rules = LossRules(message.loss_param)

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        label_shape(bottoms[0], self.axis(bottoms[0]), bottoms[1])
        return [(), bottoms[0]][: len(self.message.top)]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (scores, labels), axis, ignored = tensors.bottoms, self.axis(tensors.bottoms[0].shape), self.rules.ignored
        labels = plan.reshape(labels, label_shape(scores.shape, axis, labels.shape))
        probabilities, loss, divisor = softmax(plan, scores, axis), Tensor.empty(()), Tensor.empty(())
        where_to_look = list(np.indices(labels.shape, sparse=True))

        def score(probabilities: Array, labels: Array, loss: Array, divisor: Array) -> None:
            where_to_look[axis] = class_indices(labels, scores.shape[axis], ignored)
            logs = np.log(np.maximum(probabilities[tuple(where_to_look)], SMALLEST_PROBABILITY))
            divisor[()] = count = self.rules.divisor(labels, math.prod(scores.shape[:axis]))
            loss[()] = (0 - (logs if ignored is None else logs[labels != ignored]).sum()) / count

        plan.host(score, [probabilities, labels], [loss, divisor])
        tensors.saved = probabilities, labels, divisor
        return [loss, probabilities][: len(tensors.top_shapes)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (probabilities, labels, divisor), scores = tensors.saved, tensors.bottoms[0]
        axis = self.axis(scores.shape)
        is_label = class_numbers(scores, axis).equals(labels)
        scale = diffs[0].along(0, scores.ndim) / divisor.along(0, scores.ndim)
        gradient = (probabilities - where(is_label, 1, 0)) * scale
        if self.rules.ignored is not None:
            gradient = where(labels.equals(float(self.rules.ignored)), 0, gradient)
        return [plan.compute(gradient, scores.order)]
