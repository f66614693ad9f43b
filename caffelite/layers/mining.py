"""R-FCN's online hard example mining: losses for each region, and the choice of the regions that lose most."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, sign, where
from caffelite.layers.base import all_equal, register
from caffelite.layers.labels import LossRules, weight_of
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.softmax import SoftmaxWithLoss
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


def _four_axes(shape: Shape) -> Shape:
    require(len(shape) <= 4, f"a bottom may have at most 4 axes, not {shape}")
    return (*shape, 1, 1, 1, 1)[:4]


def _with_channels(shape: Shape, channels: int) -> Shape:
    count, _, height, width = _four_axes(shape)
    return count, channels, height, width


@register("SoftmaxWithLossOHEM")
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """A third top gives each label's own loss."""

    top_count = (1, 3)


@register("SmoothL1LossOHEM")
class SmoothL1LossOHEM(PlannedLayer):
    """Quadratic up to 1 and linear beyond. A third bottom weights the differences; a second top sums each region's."""

    traits = Trait.LOSS
    bottom_count, top_count = (2, 3), (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.rules = LossRules(message.loss_param)
        self.rules.ignored = None  # there are no labels

    def differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(all_equal(list(map(_four_axes, bottoms))), f"the bottoms must have one shape, not {bottoms}")
        return [(), _with_channels(bottoms[0], 1)][: len(self.message.top)]

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor | float]]) -> Sequence[Tensor]:
        x, target, *weights = (plan.reshape(bottom, _four_axes(bottom.shape)) for bottom in tensors.bottoms)
        gap = plan.compute((x - target) * weights[0] if weights else x - target)
        losses = plan.sum(where(abs(gap) < 1, gap * gap * 0.5, abs(gap) - 0.5), [1])
        divisor = self.rules.divisor(plan, losses, x.shape[0])
        tensors.saved = gap, divisor
        return [plan.compute(plan.total(losses) / divisor), losses][: len(tensors.top_shapes)]

    def backward(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor | float]], diffs: list[Tensor]
    ) -> Gradients:
        """As in R-FCN, the weights are not applied a second time, which is exact where they are 0 or 1."""
        gap, divisor = tensors.saved
        slope = where(abs(gap) < 1, gap, sign(gap)) * weight_of(diffs[0], divisor, 4)
        return [plan.reshape(plan.compute(own), x.shape) for own, x in zip((slope, -slope), tensors.bottoms)]


@register("BoxAnnotatorOHEM")
class BoxAnnotatorOHEM(PlannedLayer):
    """From regions, their losses, labels and box weights: the last two, blanked but for each image's hardest."""

    traits = Trait.WHOLE_IMAGE
    bottom_count, top_count = (4, 4), (2, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.box_annotator_ohem_param
        require(self.settings.roi_per_img > 0, "box_annotator_ohem_param needs a roi_per_img above 0")

    def differentiable(self, bottom: int) -> bool:
        return False

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shapes = list(map(_four_axes, bottoms))
        wanted = [_with_channels(shapes[0], channels) for channels in (5, 1, 1, shapes[3][1])]
        require(shapes == wanted, f"the regions, losses, labels and weights need the shapes {wanted}, not {bottoms}")
        return wanted[2:]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        regions, losses, labels, weights = (plan.reshape(x, _four_axes(x.shape)) for x in tensors.bottoms)
        ranks = Tensor.empty(losses.shape)
        plan.host(_rank_in_image, [regions.narrow(1, 0, 1), losses], [ranks])
        is_hard = ranks < float(self.settings.roi_per_img)
        blanks = float(self.settings.ignore_label), 0.0
        return [plan.compute(where(is_hard, x, blank)) for x, blank in zip((labels, weights), blanks)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [plan.full(x.shape, 0) for x in tensors.bottoms]


def _rank_in_image(images: Array, losses: Array, ranks: Array) -> None:
    """0 for the largest loss of each image, 1 for the next, and so on."""
    order = np.lexsort((-losses.ravel(), images.ravel()))
    sorted_images = images.ravel()[order]
    ranks.flat[order] = np.arange(len(order)) - np.searchsorted(sorted_images, sorted_images)
