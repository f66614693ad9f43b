"""What losses and metrics share: checked class labels, and the count that a loss is divided by."""

from __future__ import annotations

import math

import numpy as np

from caffelite.backends.cpu import Tensor
from caffelite.blob import Array, Shape
from caffelite.errors import CaffeError, require
from caffelite.proto.caffe_pb2 import LossParameter


def label_shape(scores: Shape, axis: int, labels: Shape) -> Shape:
    """The labels' shape when they are lined up with the scores."""
    shape = (*scores[:axis], 1, *scores[axis + 1 :])
    count = math.prod(shape)
    require(
        math.prod(labels) == count, f"scores of shape {scores} need {count} labels, and there are {math.prod(labels)}"
    )
    return shape


def class_numbers(scores: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along the axis, for formulas to compare with labels."""
    return Tensor.of(np.arange(scores.shape[axis])).along(axis, scores.ndim)


def class_indices(labels: Array, classes: int, ignored: int | None = None, what: str = "label") -> Array:
    """Labels as whole numbers below `classes`, with 0 in place of the ignored one. Any other value is an error."""
    if ignored is not None:
        labels = np.where(labels == ignored, 0, labels)
    valid = (labels >= 0) & (labels < classes) & (labels == np.floor(labels))
    if not valid.all():
        raise CaffeError(f"found the {what} {labels[~valid][0]:g}; it must be a whole number from 0 to {classes - 1}")
    return labels.astype(np.intp)


class LossRules:
    """`loss_param`: which label does not count, and what the summed loss is divided by."""

    def __init__(self, settings: LossParameter, default: int = LossParameter.VALID) -> None:
        self.ignored = settings.ignore_label if settings.HasField("ignore_label") else None
        self.mode = settings.normalization if settings.HasField("normalization") else default
        if settings.HasField("normalize") and not settings.HasField("normalization"):
            self.mode = LossParameter.VALID if settings.normalize else LossParameter.BATCH_SIZE

    def divisor(self, labels: Array, batch: int) -> int:
        if self.mode == LossParameter.VALID and self.ignored is not None:
            return max(1, int(np.count_nonzero(labels != self.ignored)))
        return max(1, {LossParameter.BATCH_SIZE: batch, LossParameter.NONE: 1}.get(self.mode, labels.size))  # type: ignore[call-overload]
