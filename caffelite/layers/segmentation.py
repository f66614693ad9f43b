"""Scores a segmentation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, where
from caffelite.layers.base import register
from caffelite.layers.labels import class_indices, class_numbers, label_shape
from caffelite.layers.planned import LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait


@register("SegAccuracy")
class SegAccuracy(PlannedLayer):
    """Pixel accuracy, mean recall and mean IoU. As in DeepLab, a class that is neither there nor found has IoU 1."""

    traits = Trait.WHOLE_IMAGE
    bottom_count = (2, 2)

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottoms: list[Shape]) -> None:
        self.settings, self.classes = self.message.seg_accuracy_param, (*bottoms[0], 0, 0)[1]
        # Each class's pixels that were right, true and predicted: before this pass, and with it.
        self._earlier = self._counts = np.zeros((3, self.classes), np.int64)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        scores, labels = bottoms
        require(self.classes > 0 and scores[1:2] == (self.classes,), f"the scores {scores} need classes on axis 1")
        wanted = label_shape(scores, 1, labels)
        require(len(labels) != 4 or labels[2:] == (*wanted, 1, 1)[2:4], f"the labels {labels} must be {wanted}")
        return [(1, 1, 1, 3)]

    def before_forward(self) -> None:
        if not self.settings.reset:
            self._earlier = self._counts

    def get_state(self) -> Any:
        return None if self.settings.reset else self._counts.tolist()

    def set_state(self, state: Any) -> None:
        if state is not None:
            self._counts = np.array(state, np.int64).reshape(3, self.classes)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        scores, labels = tensors.bottoms
        best = plan.max(where(scores.equals(plan.max(scores, [1])), class_numbers(scores, 1), 0), [1])
        top = Tensor.empty(tensors.top_shapes[0])
        plan.host(self._score, [best, plan.reshape(labels, best.shape)], [top])
        return [top]

    def _score(self, best: Array, labels: Array, top: Array) -> None:
        counted = ~np.isin(labels, self.settings.ignore_label)
        truth, found = class_indices(labels[counted], self.classes), best[counted].astype(np.intp)
        counts = [np.bincount(some, minlength=self.classes) for some in (truth[truth == found], truth, found)]
        right, true, predicted = self._counts = self._earlier + counts
        union, seen = true + predicted - right, true > 0
        top[...] = (
            right.sum() / max(true.sum(), 1),
            (right[seen] / true[seen]).sum() / max(seen.sum(), 1),
            np.where(union > 0, right / np.maximum(union, 1), 1).mean(),
        )
