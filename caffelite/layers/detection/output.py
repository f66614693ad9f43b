"""SSD's last layer, which turns offsets and scores into a list of boxes. Boxes are arrays of [4 corners, count]."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, BlobVec
from caffelite.errors import CaffeError, require
from caffelite.layers.base import EagerLayer, overwrite, register
from caffelite.proto.caffe_pb2 import LayerParameter, PriorBoxParameter

MAX_CLASSES = 2**20
BLOCK = 128  # candidates that are compared with each other at once


def _overlaps(a: Array, b: Array, margin: int) -> Array:
    """The intersection over the union of each box of `a` with each box of `b`."""
    sides = np.minimum(a[2:, :, None], b[2:, None])
    sides -= np.maximum(a[:2, :, None], b[:2, None])
    sides = np.where(sides < 0, 0, sides + margin) if margin else sides.clip(0, None, out=sides)
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0] + margin) * (box[3] - box[1] + margin) for box in (a, b)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def _greedy(conflicts: Array) -> list[int]:
    """The rows that conflict with no chosen row before them. Each row becomes the bits of one integer."""
    packed = np.packbits(conflicts, axis=1, bitorder="little")
    rows, width = packed.tobytes(), packed.shape[1]
    chosen, waiting = [], (1 << len(conflicts)) - 1
    while waiting:
        lowest = waiting & -waiting
        chosen.append(row := lowest.bit_length() - 1)
        waiting &= ~(lowest | int.from_bytes(rows[row * width : (row + 1) * width], "little"))
    return chosen


@register("DetectionOutput")
class DetectionOutput(EagerLayer):
    """Bottoms: offsets, scores, prior boxes. Each row of the top is: image, label, score, left, top, right, bottom."""

    bottom_count = (3, 4)  # a fourth is the image, which bounds boxes that are in pixels

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.detection_output_param
        self.classes = settings.num_classes
        self.overlap, self.eta = settings.nms_param.nms_threshold, settings.nms_param.eta
        require(
            int(settings.background_label_id == 0) < self.classes <= MAX_CLASSES,
            f"num_classes is {self.classes}; it must count a class besides the background, and at most {MAX_CLASSES:,}",
        )
        require(self.overlap >= 0, f"nms_threshold is {self.overlap:g}; it must be at least 0")
        require(0 < self.eta <= 1, f"eta is {self.eta:g}; it must be above 0 and at most 1")
        self.adapts = self.eta < 1 and self.overlap > 0.5  # each box that is kept lowers the limit for the next
        self.box_sets = 1 if settings.share_location else self.classes
        self.threshold = settings.confidence_threshold if settings.HasField("confidence_threshold") else -math.inf
        self.labels = np.setdiff1d(np.arange(self.classes), settings.background_label_id)
        has_top_k = settings.nms_param.HasField("top_k") and settings.nms_param.top_k >= 0
        self.top_k = settings.nms_param.top_k if has_top_k else None
        self.keep_top_k = settings.keep_top_k if settings.keep_top_k >= 0 else None
        self.margin = 0 if settings.normalized_bbox else 1  # a box in pixels includes its last row and column
        require(
            not (settings.clip and self.margin) or len(message.bottom) == 4,
            "to clip boxes that are in pixels, give the image as a fourth bottom",
        )

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        top[0].reshape(1, 1, 1, 7)

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        offsets, scores, priors, *image = (blob.shape for blob in bottom)
        rows = (1, 2) if self.settings.variance_encoded_in_target else (2,)
        if len(priors) < 3 or not priors[0] or priors[1] not in rows or math.prod(priors[2:]) % 4:
            raise CaffeError(f"the third bottom must be prior boxes of shape (1, 2, 4 * count), not {priors}")
        self.priors = math.prod(priors[2:]) // 4
        for what, shape, each in (("offsets", offsets, 4 * self.box_sets), ("scores", scores, self.classes)):
            if not shape or shape[0] != offsets[0] or math.prod(shape[1:]) != self.priors * each:
                raise CaffeError(
                    f"{self.priors} prior boxes and {self.classes} classes need {self.priors * each} {what} "
                    f"for each image, but that bottom's shape is {shape}"
                )
        if image and len(image[0]) != 4:
            raise CaffeError(f"the fourth bottom must be the image, with 4 axes, not {image[0]}")

    def _candidates(self, scores: Array) -> tuple[Array, Array]:
        """The labels and the priors of the scores that count, from the highest down."""
        found = []
        for label in self.labels:
            priors = np.flatnonzero(scores[:, label] > self.threshold)
            if self.top_k is not None and len(priors) > self.top_k:
                priors = priors[_highest(scores[:, label][priors], self.top_k)]
            found.append(priors)
        labels, priors = np.repeat(self.labels, list(map(len, found))), np.concatenate(found)
        order = np.argsort(-scores[priors, labels], kind="stable")
        return labels[order], priors[order]

    def _decode(self, offsets: Array, priors: Array) -> Array:
        corners, code = priors[0], self.settings.code_type
        if not self.settings.variance_encoded_in_target:
            offsets = offsets * priors[1]
        if code == PriorBoxParameter.CORNER:
            return corners + offsets
        size = corners[2:] - corners[:2] + self.margin
        if code == PriorBoxParameter.CORNER_SIZE:
            return corners + offsets * np.concatenate([size, size])
        centre, half = corners[:2] + (offsets[:2] + 0.5) * size, np.exp(offsets[2:]) * size * 0.5
        return np.concatenate([centre - half, centre + half])

    def _suppress(self, boxes: Array, labels: Array) -> Array:
        """Greedy non-maximum suppression. All classes go down one list of scores, so it can stop at `keep_top_k`."""
        wanted = len(labels) if self.keep_top_k is None else self.keep_top_k
        limits = np.full(self.classes, self.overlap, np.float32)

        def conflicts(earlier: Array, later: Array) -> Array:
            overlaps = _overlaps(boxes.take(earlier, 1), boxes.take(later, 1), self.margin)
            return (overlaps > limits[labels[later]]) & (labels[earlier, None] == labels[later])

        kept, step = np.empty(0, np.intp), 1 if self.adapts else BLOCK
        for start in range(0, len(labels), step):
            if len(kept) >= wanted:
                break
            block = np.arange(start, min(start + step, len(labels)))
            if len(kept):
                block = block[~conflicts(kept, block).any(0)]
            if len(block) > 1:
                block = block[_greedy(conflicts(block, block))]
            if self.adapts and len(block) and limits[labels[start]] > 0.5:
                limits[labels[start]] *= self.eta
            kept = np.concatenate([kept, block])
        return kept[:wanted]

    def _detect(self, image: int, offsets: Array, scores: Array, priors: Array, bounds: Sequence[int]) -> Array:
        labels, chosen = self._candidates(scores)
        if not len(labels):
            return np.empty((0, 7), np.float32)
        own = offsets.take(chosen if self.box_sets == 1 else chosen * self.box_sets + labels, 0)
        boxes = self._decode(own.T.copy(), priors.take(chosen, 1).transpose(0, 2, 1).copy())
        if self.settings.clip:
            boxes = boxes.clip(0, np.array(bounds, np.float32)[:, None])
        kept = self._suppress(boxes, labels)
        kept = kept[np.argsort(labels[kept], kind="stable")]
        rows = np.empty((len(kept), 7), np.float32)
        rows[:, 0], rows[:, 1], rows[:, 2] = image, labels[kept], scores[chosen[kept], labels[kept]]
        rows[:, 3:] = boxes.T[kept]
        return rows

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        offsets, scores, priors = (blob.values.read(blob.shape) for blob in bottom[:3])
        priors = priors[0].reshape(priors.shape[1], self.priors, 4)
        in_pixels = self.margin and self.settings.clip
        bounds = (bottom[3].width - 1, bottom[3].height - 1) * 2 if in_pixels else (1, 1, 1, 1)
        with np.errstate(all="ignore"):  # boxes with no area overlap by NaN, which is above no limit
            found = [
                self._detect(image, own.reshape(-1, 4), scores[image].reshape(-1, self.classes), priors, bounds)
                for image, own in enumerate(offsets)
            ]
        if any(map(len, found)):
            rows = np.concatenate(found)
        else:  # as in SSD, one row of -1 for each image
            rows = np.full((len(found), 7), -1, np.float32)
            rows[:, 0] = np.arange(len(found))
        overwrite(top[0], rows[None, None])

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        require(not any(propagate_down), "DetectionOutput has no gradient; give its bottoms propagate_down: false")


def _highest(values: Array, count: int) -> Array:
    """A mask of the `count` highest values, with the first ones of those that tie."""
    last = np.partition(values, -count)[-count] if count else np.inf
    mask = values > last
    mask[np.flatnonzero(values == last)[: count - np.count_nonzero(mask)]] = True
    return mask
