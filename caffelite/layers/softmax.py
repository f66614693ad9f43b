"""Softmax, alone and with the cross-entropy loss."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, exp, log, maximum, where
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.labels import LossRules, check_labels, class_numbers, label_shape, weight_of
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait, is_spatial
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.log import log as logger

SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)


def softmax(plan: Plan, x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] < 32 and x.ndim > 2:  # too few classes to fill vectors, so go across samples
        x = plan.dense(x, (axis, *(other for other in x.order if other != axis)))
    powers = plan.compute(exp(x - plan.max(x, [axis])))
    return plan.compute(powers / plan.sum(powers, [axis]))


@register("Softmax")
class Softmax(PlannedLayer):
    traits = Trait.PROBABILITIES

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        mixes_positions = Trait.LOSS in cls.traits or is_spatial(message.softmax_param.axis)
        return cls.traits | (Trait.WHOLE_IMAGE if mixes_positions else Trait.KEEPS_POSITIONS)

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

    traits = Trait.LOSS | Trait.CLASS_LOSS
    bottom_count, top_count = (2, 2), (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.loss_param
        self.rules = LossRules(settings, weighs=True)
        self.class_weights = Tensor.of(list(settings.class_weighting)) if settings.weight_by_label_freqs else None
        if settings.class_weighting and not self.class_weights:
            logger.warning(f'Layer "{self.name}" ignores class_weighting without weight_by_label_freqs, as in SegNet.')

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        label_shape(bottoms[0], self.axis(bottoms[0]), bottoms[1])
        if self.class_weights:
            classes, given = bottoms[0][self.axis(bottoms[0])], self.class_weights.size
            require(classes == given, f"class_weighting is given {given} times for {classes} classes")
        return [(), bottoms[0], bottoms[1]][: len(self.message.top)]

    def _weighted(self, plan: Plan, terms: Expr, labels: Tensor) -> Expr:
        """The terms times their labels' class weights, with zeros where the label is ignored."""
        if self.class_weights:
            terms = terms * plan.reshape(plan.gather(self.class_weights, labels), labels.shape)
        return self.rules.counted(terms, labels)

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor, Tensor | float]]) -> Sequence[Tensor]:
        (scores, labels), axis = tensors.bottoms, self.axis(tensors.bottoms[0].shape)
        labels = plan.reshape(labels, label_shape(scores.shape, axis, labels.shape))
        check_labels(plan, labels, scores.shape[axis], self.rules.ignored)
        divisor, probabilities = (
            self.rules.divisor(plan, labels, math.prod(scores.shape[:axis])),
            softmax(plan, scores, axis),
        )
        logs = log(maximum(plan.gather_along(probabilities, labels, axis), SMALLEST_PROBABILITY))
        tensors.saved = probabilities, labels, divisor
        losses = plan.compute(self._weighted(plan, 0 - logs, labels))
        tops = [plan.compute(plan.total(losses) / divisor), probabilities]
        return [*tops, plan.reshape(losses, tensors.bottoms[1].shape)][: len(tensors.top_shapes)]

    def backward(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor, Tensor | float]], diffs: list[Tensor]
    ) -> Gradients:
        """dx = (probability - 1 at the label) * dy / divisor"""
        (probabilities, labels, divisor), scores = tensors.saved, tensors.bottoms[0]
        is_label = class_numbers(scores, self.axis(scores.shape)).equals(labels)
        gradient = (probabilities - where(is_label, 1, 0)) * weight_of(diffs[0], divisor, scores.ndim)
        return [plan.compute(self._weighted(plan, gradient, labels), scores.order)]
