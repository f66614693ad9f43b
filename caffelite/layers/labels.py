"""What losses and metrics share: checked class labels, and the count that a loss is divided by."""

from __future__ import annotations

import math

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import CaffeError, require
from caffelite.ir import Expr, Plan, Tensor, maximum, positions, truncate, where
from caffelite.ir.sizes import present
from caffelite.proto.caffe_pb2 import LossParameter


def label_shape(scores: Shape, axis: int, labels: Shape) -> Shape:
    """The labels' shape when they are lined up with the scores."""
    shape = (*scores[:axis], 1, *scores[axis + 1 :])
    count = math.prod(shape)
    require(
        math.prod(labels) == count, f"scores of shape {scores} need {count} labels, and there are {math.prod(labels)}"
    )
    return shape


def class_numbers(scores: Tensor, axis: int) -> Expr:
    """0, 1, 2... along the axis, for formulas to compare with labels."""
    return positions(scores.shape[axis], axis, scores.ndim)


def check_labels(plan: Plan, labels: Tensor, classes: int, ignored: int | None = None, what: str = "label") -> None:
    """Have each pass end with the error of `class_indices`, if there is one."""
    is_valid = (labels >= 0) & (labels < classes * 1.0) & truncate(labels).equals(labels)
    if ignored is not None:
        is_valid |= labels.equals(float(ignored))
    plan.check(is_valid, lambda values: class_indices(values, present(classes), ignored, what), [labels])


def class_indices(labels: Array, classes: int, ignored: int | None = None, what: str = "label") -> Array:
    """Labels as whole numbers below `classes`, with 0 in place of the ignored one. Any other value is an error."""
    if ignored is not None:
        labels = np.where(labels == ignored, 0, labels)
    valid = (labels >= 0) & (labels < classes) & (labels == np.floor(labels))
    if not valid.all():
        raise CaffeError(f"found the {what} {labels[~valid][0]:g}; it must be a whole number from 0 to {classes - 1}")
    return labels.astype(np.intp)


def weight_of(dy: Tensor, divisor: Tensor | float, axes: int) -> Expr:
    """The diff of a loss over its divisor, to broadcast over this many axes."""
    return dy.along(0, axes) / (divisor.along(0, axes) if isinstance(divisor, Tensor) else divisor)


class LossRules:
    """`loss_param`: which label does not count, and what the summed loss is divided by."""

    def __init__(self, settings: LossParameter, default: int = LossParameter.VALID, weighs: bool = False) -> None:
        require(weighs or not settings.weight_by_label_freqs, "only SoftmaxWithLoss takes weight_by_label_freqs")
        self.fixed = settings.pre_fixed_normalizer
        self.ignored = settings.ignore_label if settings.HasField("ignore_label") else None
        self.mode = settings.normalization if settings.HasField("normalization") else default
        if settings.HasField("normalize") and not settings.HasField("normalization"):
            self.mode = LossParameter.VALID if settings.normalize else LossParameter.BATCH_SIZE

    def counted(self, terms: Expr, labels: Tensor) -> Expr:
        """The terms, with zeros where the label is ignored."""
        return terms if self.ignored is None else where(labels.equals(float(self.ignored)), 0, terms)

    def divisor(self, plan: Plan, labels: Tensor, batch: int) -> Tensor | float:
        if self.mode == LossParameter.VALID and self.ignored is not None:
            return plan.compute(maximum(plan.total(where(labels.equals(float(self.ignored)), 0, 1)), 1))
        counts: dict[int, float] = {
            LossParameter.BATCH_SIZE: batch,
            LossParameter.NONE: 1,
            LossParameter.PRE_FIXED: self.fixed,
        }
        return max(1, counts.get(self.mode, labels.size)) * 1.0
