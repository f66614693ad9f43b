"""The losses besides SoftmaxWithLoss."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.formats.blobs import read_blob
from caffelite.ir import Expr, Plan, Tensor, log, maximum, sigmoid, sqrt, where
from caffelite.layers.activations import softplus
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.labels import LossRules, check_labels, class_numbers, label_shape, weight_of
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.softmax import softmax
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import HingeLossParameter, LayerParameter, LossParameter

LEAST_PROBABILITY = 1e-20  # keeps logarithms finite


def _rows(shape: Shape) -> Shape:
    """The shape as [samples, values]."""
    return math.prod(shape[:1]), math.prod(shape[1:])


def _per_sample(x: Tensor) -> float:
    return 1 / max(_rows(x.shape)[0], 1)


def _checked_labels(plan: Plan, labels: Tensor, classes: int) -> Tensor:
    """One label for each sample, as a column. Each pass checks them."""
    check_labels(plan, labels, classes)
    return plan.reshape(labels, (labels.size, 1))


class _Loss(PlannedLayer):
    traits = Trait.LOSS
    bottom_count = (2, 2)

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0


class _ElementwiseLoss(_Loss):
    """Compares its bottoms value by value. Their shapes may differ."""

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(_rows(bottoms[0]) == _rows(bottoms[1]), f"the bottoms {bottoms} need the same samples and values")
        return [()]


@register("EuclideanLoss")
class EuclideanLoss(_ElementwiseLoss):
    def differentiable(self, bottom: int) -> bool:
        return True

    def forward(self, plan: Plan, tensors: LayerTensors[Expr]) -> Sequence[Tensor]:
        a, b = tensors.bottoms
        gap = tensors.saved = a - plan.reshape(b, a.shape)
        return [plan.compute(plan.total(gap * gap) * (_per_sample(a) / 2))]

    def backward(self, plan: Plan, tensors: LayerTensors[Expr], diffs: list[Tensor]) -> Gradients:
        a, b = tensors.bottoms
        slope = tensors.saved * (diffs[0].along(0, a.ndim) * _per_sample(a))
        return [plan.compute(slope), plan.reshape(plan.compute(-slope), b.shape)]


@register("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(_ElementwiseLoss):
    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.rules = LossRules(message.loss_param, LossParameter.BATCH_SIZE)

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor | float]]) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        targets = plan.reshape(tensors.bottoms[1], x.shape)
        divisor = self.rules.divisor(plan, targets, _rows(x.shape)[0])
        tensors.saved = targets, divisor
        return [plan.compute(plan.total(self.rules.counted(softplus(x) - x * targets, targets)) / divisor)]

    def backward(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor | float]], diffs: list[Tensor]
    ) -> Gradients:
        x, (targets, divisor) = tensors.bottoms[0], tensors.saved
        scale = weight_of(diffs[0], divisor, x.ndim)
        return [plan.compute(self.rules.counted((sigmoid(x) - targets) * scale, targets))]


class _SampleLoss(_Loss):
    """Takes each sample's values as the scores of its classes."""

    traits = Trait.LOSS | Trait.CLASS_LOSS

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        label_shape(_rows(bottoms[0]), 1, bottoms[1])
        return [()]

    def _gradients(self, plan: Plan, tensors: LayerTensors, dy: Tensor, slope: Expr) -> Gradients:
        x = tensors.bottoms[0]
        return [plan.reshape(plan.compute(slope * (dy.along(0, 2) * _per_sample(x))), x.shape)]


@register("HingeLoss")
class HingeLoss(_SampleLoss):
    def forward(self, plan: Plan, tensors: LayerTensors[Expr]) -> Sequence[Tensor]:
        scores = plan.reshape(tensors.bottoms[0], _rows(tensors.bottoms[0].shape))
        is_label = class_numbers(scores, 1).equals(_checked_labels(plan, tensors.bottoms[1], scores.shape[1]))
        side = where(is_label, -1, 1)
        margin = maximum(1 + scores * side, 0)
        squared = self.message.hinge_loss_param.norm == HingeLossParameter.L2
        tensors.saved = 2 * margin * side if squared else where(margin > 0, side, 0)
        return [plan.compute(plan.total(margin * margin if squared else margin) * _per_sample(scores))]

    def backward(self, plan: Plan, tensors: LayerTensors[Expr], diffs: list[Tensor]) -> Gradients:
        return self._gradients(plan, tensors, diffs[0], tensors.saved)


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(_SampleLoss):
    def forward(self, plan: Plan, tensors: LayerTensors[Expr]) -> Sequence[Tensor]:
        scores = plan.reshape(tensors.bottoms[0], _rows(tensors.bottoms[0].shape))
        labels = _checked_labels(plan, tensors.bottoms[1], scores.shape[1])
        is_label = class_numbers(scores, 1).equals(labels)
        probability = maximum(plan.gather_along(scores, labels, 1), LEAST_PROBABILITY)
        tensors.saved = where(is_label, plan.compute(-1 / probability), 0)
        return [plan.compute(plan.total(-log(probability)) * _per_sample(scores))]

    def backward(self, plan: Plan, tensors: LayerTensors[Expr], diffs: list[Tensor]) -> Gradients:
        return self._gradients(plan, tensors, diffs[0], tensors.saved)


@register("ContrastiveLoss")
class ContrastiveLoss(_Loss):
    """Draws pairs with label 1 together, and pushes pairs with label 0 at least `margin` apart."""

    bottom_count = (3, 3)
    LEAST_DISTANCE = 1e-4  # added to it in the gradient, as in Caffe

    def differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(_rows(bottoms[0]) == _rows(bottoms[1]), f"the bottoms {bottoms[:2]} need the same samples and values")
        label_shape(_rows(bottoms[0]), 1, bottoms[2])
        return [()]

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Expr]]) -> Sequence[Tensor]:
        settings, similar = self.message.contrastive_loss_param, _checked_labels(plan, tensors.bottoms[2], 2) > 0
        a, b = (plan.reshape(x, _rows(x.shape)) for x in tensors.bottoms[:2])
        gap = plan.compute(a - b)
        square = plan.sum(gap * gap, [1])
        if settings.legacy_version:
            penalty = maximum(settings.margin - square, 0)
            push = where(penalty > 0, 1, 0)
        else:
            shortfall = maximum(settings.margin - sqrt(square), 0)
            penalty, push = shortfall * shortfall, shortfall / (sqrt(square) + self.LEAST_DISTANCE)
        tensors.saved = gap, where(similar, 1, -push)
        return [plan.compute(plan.total(where(similar, square, penalty)) * (_per_sample(a) / 2))]

    def backward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Expr]], diffs: list[Tensor]) -> Gradients:
        gap, pull = tensors.saved
        slope = gap * plan.compute(pull * diffs[0].along(0, 2) * _per_sample(gap))
        return [plan.reshape(plan.compute(own), x.shape) for own, x in zip((slope, -slope), tensors.bottoms)]


@register("InfogainLoss")
class InfogainLoss(_Loss):
    """Softmax, then each class's log probability weighted by the label's row of a matrix."""

    bottom_count, top_count = (2, 3), (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.rules, settings = LossRules(message.loss_param), message.infogain_loss_param
        self.axis = settings.axis
        if len(message.bottom) < 3:
            require(settings.source, "give the matrix as a third bottom, or as a source in infogain_loss_param")
            self.matrix = Tensor.of(read_blob(settings.source))

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        axis, matrix = canonical_axis(self.axis, bottoms[0]), bottoms[2] if bottoms[2:] else self.matrix.shape
        classes = bottoms[0][axis]
        label_shape(bottoms[0], axis, bottoms[1])
        require(
            0 < math.prod(matrix) == classes**2, f"{classes} classes need a square matrix of that size, not {matrix}"
        )
        return [(), bottoms[0]][: len(self.message.top)]

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor, Tensor | float]]) -> Sequence[Tensor]:
        scores, labels, *matrix = tensors.bottoms
        axis, classes = self.axis % scores.ndim, scores.shape[self.axis]
        labels = plan.reshape(labels, label_shape(scores.shape, axis, labels.shape))
        check_labels(plan, labels, classes, self.rules.ignored)
        rows = plan.gather(plan.reshape(matrix[0] if matrix else self.matrix, (classes, classes)), labels)
        last = (*range(axis), *range(axis + 1, scores.ndim), axis)
        by_class = plan.reshape(rows, (scores.shape[each] for each in last)).transpose(
            *map(last.index, range(scores.ndim))
        )
        gains = by_class if self.rules.ignored is None else plan.compute(self.rules.counted(by_class, labels), last)
        divisor = self.rules.divisor(plan, labels, math.prod(scores.shape[:axis]))
        probabilities = softmax(plan, scores, axis)
        tensors.saved = probabilities, gains, divisor
        loss = plan.compute(plan.total(-log(maximum(probabilities, LEAST_PROBABILITY)) * gains) / divisor)
        return [loss, probabilities][: len(tensors.top_shapes)]

    def backward(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor, Tensor | float]], diffs: list[Tensor]
    ) -> Gradients:
        probabilities, gains, divisor = tensors.saved
        scale = weight_of(diffs[0], divisor, gains.ndim)
        return [plan.compute((probabilities * plan.sum(gains, [self.axis % gains.ndim]) - gains) * scale)]
