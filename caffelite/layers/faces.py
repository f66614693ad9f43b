"""Layers that train features to tell faces apart: the centre loss, and the margins of SphereFace and AMSoftmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, maximum, sqrt, where
from caffelite.layers.base import BaseLayer, canonical_axis, register
from caffelite.layers.inner_product import InnerProduct, normalise_rows
from caffelite.layers.labels import check_labels, class_numbers
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TEST, FillerParameter, LayerParameter
from caffelite.support.log import log

TINY = 1e-30  # keeps a vector of zeros from being divided by its length


class _RowPerClass(PlannedLayer):
    """Takes features and their labels, and has a row of weights for each class."""

    bottom_count = (2, 2)

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def add_rows(self, features: Shape, settings: Any, filler: FillerParameter) -> None:
        self.classes, self.axis = settings.num_output, canonical_axis(settings.axis, features)
        require(self.classes > 0, "num_output must be set, and above 0")
        self.inputs = math.prod(features[self.axis :])
        self.add_parameter([self.classes, self.inputs], filler)

    def check_shapes(self, features: Shape, labels: Shape) -> None:
        rows, inputs = math.prod(features[: self.axis]), math.prod(features[self.axis :])
        require(inputs == self.inputs, f"the bottom {features} has {inputs} values a sample, not {self.inputs}")
        require(math.prod(labels) == rows, f"{rows} samples need as many labels, and there are {math.prod(labels)}")

    def rows_and_labels(self, plan: Plan, tensors: LayerTensors) -> tuple[Tensor, Tensor]:
        x, labels = tensors.bottoms
        check_labels(plan, labels, self.classes)
        return plan.reshape(x, (labels.size, self.inputs)), plan.reshape(labels, (labels.size, 1))


@register("CenterLoss")
class CenterLoss(_RowPerClass):
    """Half the mean squared distance from each sample to the learned centre of its class."""

    traits = Trait.LOSS

    def setup(self, bottoms: list[Shape]) -> None:
        settings = self.message.center_loss_param
        self.add_rows(bottoms[0], settings, settings.center_filler)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        self.check_shapes(*bottoms)
        return [()]

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        x, labels = self.rows_and_labels(plan, tensors)
        gap = plan.compute(x - plan.gather(tensors.params[0], labels))
        tensors.saved = gap, labels
        return [plan.compute(plan.total(gap * gap) * (0.5 / max(labels.size, 1)))]

    def backward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]], diffs: list[Tensor]) -> Gradients:
        """A centre's diff is the paper's step, whatever the loss weight: -sum(its gaps) / (1 + its samples)."""
        gap, labels = tensors.saved
        dx = plan.compute(gap * diffs[0].along(0, 2) * (1 / max(labels.size, 1)))
        counts, steps = plan.full((self.classes, 1), 1), plan.full((self.classes, self.inputs), 0)
        plan.scatter_add(counts, labels, plan.full(labels.shape, 1))
        plan.scatter_add(steps, labels, plan.compute(-gap / plan.gather(counts, labels)))
        return [plan.reshape(dx, tensors.bottoms[0].shape), None, steps]


class Annealed(PlannedLayer):
    """A layer with a number that changes from one forward pass to the next. A second top shows it."""

    bottom_count, top_count = (2, 2), (1, 2)

    def __init__(self, message: LayerParameter, iteration: int) -> None:
        super().__init__(message)
        self.iteration, self.annealed = iteration, Tensor.of([0.0])

    def value_at(self, iteration: int) -> float:
        """The number for the pass that follows this many others."""
        raise NotImplementedError

    def before_forward(self) -> None:
        self.annealed.array()[0] = self.value_at(self.iteration)
        self.iteration += 1

    def get_state(self) -> Any:
        return self.iteration

    def set_state(self, state: Any) -> None:
        self.iteration = int(state)


class _Angles(NamedTuple):
    x: Tensor
    labels: Tensor
    weights: Tensor  # of length 1
    length: Tensor  # of each sample
    cosine: Tensor  # of its angle to its class's weights


def _falling_cosine(c: Tensor, m: int) -> tuple[Expr, Expr]:
    """psi = (-1)^k cos(m t) - 2k, where m t lies in [k pi, (k + 1) pi], and its derivative by c = cos(t)."""
    square = c * c
    wave, slope = {
        2: (2 * square - 1, 4 * c),
        3: ((4 * square - 3) * c, 12 * square - 3),
        4: (8 * (square - 1) * square + 1, (32 * square - 16) * c),
    }[m]
    passed = [c < math.cos(k * math.pi / m) for k in range(1, m)]
    side, drop = where(passed[0], -1, 1), where(passed[0], 2, 0)
    for k, is_past in enumerate(passed[1:], 2):
        side, drop = where(is_past, (-1) ** k, side), where(is_past, 2 * k, drop)
    return side * wave - drop, side * slope


@register("MarginInnerProduct")
class MarginInnerProduct(Annealed, _RowPerClass):
    """SphereFace: products with weights of length 1, where the angle to the sample's own class counts m times.

    That class's score is (|x| psi + lambda x.w) / (1 + lambda). Each forward pass normalises the stored weights.
    """

    traits = Trait.WHOLE_IMAGE
    repeatable = False

    def __init__(self, message: LayerParameter) -> None:
        self.settings = settings = message.margin_inner_product_param
        super().__init__(message, settings.iteration)
        self.margin = settings.type + 1
        for name in ("base", "gamma", "power", "iteration", "lambda_min"):
            value = getattr(settings, name)
            require(0 <= value < math.inf, f"{name} is {value:g}; it must be at least 0")

    def setup(self, bottoms: list[Shape]) -> None:
        self.add_rows(bottoms[0], self.settings, self.settings.weight_filler)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        self.check_shapes(*bottoms)
        return [(*bottoms[0][: self.axis], self.classes), (1,)][: len(self.message.top)]

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return 2 * math.prod(tops[0]) * self.inputs

    def value_at(self, iteration: int) -> float:
        s = self.settings
        return float(max(s.base * (1 + s.gamma * (iteration + 1)) ** -s.power, s.lambda_min))

    def before_forward(self) -> None:
        super().before_forward()
        self.blobs[0].values.touch()

    def _share(self) -> Expr:
        return 1 / (1 + self.annealed.along(0, 2))

    def forward(self, plan: Plan, tensors: LayerTensors[_Angles]) -> Sequence[Tensor]:
        (x, labels), weights = self.rows_and_labels(plan, tensors), normalise_rows(plan, tensors.params[0], TINY)
        y = plan.matmul(x, weights.T)
        length, own = plan.compute(sqrt(maximum(plan.sum(x * x, [1]), TINY))), plan.gather_along(y, labels, 1)
        cosine = plan.compute(own / length)
        tensors.saved = _Angles(x, labels, weights, length, cosine)
        if self.margin > 1:
            score = plan.compute(own + (length * _falling_cosine(cosine, self.margin)[0] - own) * self._share())
            y = plan.compute(where(class_numbers(y, 1).equals(labels), score, y))
        return [plan.reshape(y, tensors.top_shapes[0]), plan.compute(self.annealed)][: len(tensors.top_shapes)]

    def backward(self, plan: Plan, tensors: LayerTensors[_Angles], diffs: list[Tensor]) -> Gradients:
        """d(|x| psi) = a w + b x, where SphereFace scales (a, b) to length 1. The weights' gradient has no margin."""
        x, labels, weights, length, cosine = tensors.saved
        dy = plan.reshape(diffs[0], (labels.size, self.classes))
        dx = plan.matmul(dy, weights)
        if self.margin > 1:
            psi, slope = map(plan.compute, _falling_cosine(cosine, self.margin))
            along_x = plan.compute((psi - slope * cosine) / length)
            norm, pull = sqrt(slope * slope + along_x * along_x), plan.gather_along(dy, labels, 1) * self._share()
            a, b = plan.compute(pull * (slope / norm - 1)), plan.compute(pull * along_x / norm)
            dx = plan.compute(dx + a * plan.gather(weights, labels) + b * x)
        return [plan.reshape(dx, tensors.bottoms[0].shape), None, plan.matmul(dy.T, x)]


def rescales_weights(layer: BaseLayer) -> bool:
    """Whether its forward pass overwrites weights that a solver also trains."""
    return isinstance(layer, MarginInnerProduct) or (isinstance(layer, InnerProduct) and layer.settings.normalize)


@register("LabelSpecificAdd")
class LabelSpecificAdd(Annealed):
    """AMSoftmax: while training, adds a bias to the score of each sample's own class, if that leaves it above 0."""

    traits = Trait.WHOLE_IMAGE

    def __init__(self, message: LayerParameter) -> None:
        self.settings = message.label_specific_add_param
        super().__init__(message, self.settings.iteration)
        if self.settings.transform_test:
            log.warning(f'Layer "{self.name}" ignores transform_test, as in AMSoftmax, which adds no bias in TEST.')

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        scores, labels = bottoms
        require(scores[:1] == (math.prod(labels),), f"the scores {scores} need one label a sample, not {labels}")
        return [scores, (1,)][: len(self.message.top)]

    def value_at(self, iteration: int) -> float:
        s = self.settings
        if self.phase == TEST or not s.HasField("bias_base"):
            return 0.0 if self.phase == TEST else s.bias
        growth = 1 + s.bias_gamma * iteration
        grown = math.pow(growth if s.bias_power.is_integer() else max(growth, 0), s.bias_power)
        return min(max(s.bias_base + grown - 1, s.bias_min), s.bias_max)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (scores, labels), bias = tensors.bottoms, self.annealed.along(0, 2)
        x = plan.reshape(scores, (labels.size, math.prod(scores.shape[1:])))
        check_labels(plan, labels, x.shape[1])
        is_own = class_numbers(x, 1).equals(plan.reshape(labels, (labels.size, 1)))
        y = plan.compute(where(is_own & (x > -bias), x + bias, x))
        return [plan.reshape(y, scores.shape), plan.compute(self.annealed)][: len(tensors.top_shapes)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [diffs[0]]
