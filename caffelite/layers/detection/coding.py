"""How SSD's layers lay out their bottoms, and code a box as offsets from a prior. Boxes are [4 corners, count]."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array, Blob, Shape
from caffelite.errors import CaffeError, require
from caffelite.layers.detection.priors import fork_hint
from caffelite.proto.caffe_pb2 import PriorBoxParameter

MAX_CLASSES = 2**20


class Coding(NamedTuple):
    """Priors are [corners and variances, 4, count]."""

    code: int
    with_variances: bool  # whether offsets are in units of the priors' variances
    margin: int = 0

    def decode(self, offsets: Array, priors: Array) -> Array:
        corners = priors[0]
        if self.with_variances:
            offsets = offsets * priors[1]
        if self.code == PriorBoxParameter.CORNER:
            return corners + offsets
        size = corners[2:] - corners[:2] + self.margin
        if self.code == PriorBoxParameter.CORNER_SIZE:
            return corners + offsets * np.concatenate([size, size])
        centre, half = corners[:2] + (offsets[:2] + 0.5) * size, np.exp(offsets[2:]) * size * 0.5
        return np.concatenate([centre - half, centre + half])

    def refine(self, offsets: Array, priors: Array) -> Array:
        """The priors, moved by RefineDet's first stage."""
        return np.concatenate([self.decode(offsets, priors)[None], priors[1:]])

    def encode(self, boxes: Array, priors: Array) -> Array:
        corners = priors[0]
        offsets, size = boxes - corners, corners[2:] - corners[:2]
        if self.code == PriorBoxParameter.CORNER_SIZE:
            offsets /= np.concatenate([size, size])
        elif self.code == PriorBoxParameter.CENTER_SIZE:
            offsets = np.concatenate([(offsets[:2] + offsets[2:]) / 2 / size, np.log((boxes[2:] - boxes[:2]) / size)])
        return offsets / priors[1] if self.with_variances else offsets


def values_of(blob: Blob, *shape: int) -> Array:
    """A bottom's values in this shape, for reading only."""
    return blob.values.read(blob.shape).reshape(shape)


def read_priors(blob: Blob, count: int) -> Array:
    return values_of(blob, *blob.shape[:2], count, 4)[0].transpose(0, 2, 1)


def count_priors(shape: Shape, needs_variances: bool) -> int:
    if len(shape) < 3 or not shape[0] or shape[1] not in (2, 1 + needs_variances) or math.prod(shape[2:]) % 4:
        raise CaffeError(f"the third bottom must be prior boxes of shape (1, 2, 4 * count), not {shape}")
    return math.prod(shape[2:]) // 4


def check_heads(heads: dict[str, tuple[Shape, int]], priors: int, classes: int) -> None:
    """Each head has a shape, and a number of values for each prior. All have the first one's images."""
    images = next(iter(heads.values()))[0][:1]
    for what, (shape, each) in heads.items():
        if not shape or shape[:1] != images or math.prod(shape[1:]) != priors * each:
            raise CaffeError(
                f"{priors} prior boxes and {classes} classes need {priors * each} {what} "
                f"for each image, but that bottom's shape is {shape}" + fork_hint(priors, math.prod(shape[1:]) // each)
            )


def check_classes(classes: int, background: int) -> None:
    require(
        int(background == 0) < classes <= MAX_CLASSES,
        f"num_classes is {classes}; it must count a class besides the background, and at most {MAX_CLASSES:,}",
    )


def check_rows(blob: Blob, width: int, what: str) -> None:
    is_rows = len(blob.shape) == 4 and blob.shape[:2] == (1, 1) and blob.shape[3] == width
    require(is_rows, f"{what} must have the shape (1, 1, count, {width}), not {blob.shape}")


class Truth(NamedTuple):
    """The objects in a batch, as AnnotatedData lists them."""

    images: Array
    labels: Array
    boxes: Array
    difficult: Array

    @staticmethod
    def read(blob: Blob, classes: int, background: int) -> Truth:
        rows = values_of(blob, -1, 8)
        rows = rows[rows[:, 0] != -1]
        labels = rows[:, 1]
        is_class = (labels >= 0) & (labels < classes) & (labels != background)
        if not is_class.all():
            raise CaffeError(
                f"an object has the label {labels[~is_class][0]:g}, but labels must be below num_classes, which "
                f"counts the background, and differ from background_label_id ({background}); check the label map"
            )
        require(np.isfinite(rows).all(), "the list of objects holds a number that is not finite")
        return Truth(rows[:, 0].astype(np.intp), labels.astype(np.intp), rows[:, 3:7].T, rows[:, 7] != 0)

    def where(self, chosen: Array) -> Truth:
        return Truth(*(values[..., chosen] for values in self))
