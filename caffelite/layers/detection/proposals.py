"""Faster R-CNN's region proposals, as PVANet's layer makes them. Boxes are arrays of [4 corners, count], in pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, BlobVec
from caffelite.errors import require
from caffelite.layers.base import EagerLayer, overwrite, register
from caffelite.layers.detection.suppression import highest, suppress
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


@register("Proposal")
class Proposal(EagerLayer):
    """Bottoms: the anchors' scores for background and then object, their offsets, and the image's size and scale.

    Each row of the top is: image, left, top, right, bottom. A second top has the scores.
    OpenCV's keeps small boxes too, and pads the tops with zeros to `post_nms_topn` rows.
    """

    traits = Trait.WHOLE_IMAGE
    bottom_count, top_count = (3, 3), (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.proposal_param
        require(
            settings.ratio and settings.scale and all(0 < x < math.inf for x in (*settings.ratio, *settings.scale)),
            "proposal_param needs at least one ratio and one scale, all above 0",
        )
        require(settings.pre_nms_topn and settings.post_nms_topn, "pre_nms_topn and post_nms_topn must be above 0")
        self.is_opencvs = message.fork == "opencv"
        ratios, scales = np.array(settings.ratio, np.float32), np.array(settings.scale, np.float32)
        widths = np.floor(np.sqrt(np.float32(settings.base_size**2) / ratios) + 0.5)
        self.sizes = (np.array([widths, np.floor(widths * ratios + 0.5)])[:, :, None] * scales).reshape(2, -1)

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        for blob, row in zip(top, ((5,), (1,) * self.is_opencvs)):
            blob.reshape(math.prod(bottom[0].shape[:1]) * self.settings.post_nms_topn, *row)

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        (scores, offsets, info), anchors = (blob.shape for blob in bottom), self.sizes.shape[1]
        require(
            len(scores) == 4 and scores[1] == 2 * anchors and offsets == (scores[0], 4 * anchors, *scores[2:]),
            f"{anchors} anchors need {2 * anchors} scores and {4 * anchors} offsets, not {scores} and {offsets}",
        )
        require(
            math.prod(info) >= (3 - self.is_opencvs) * scores[0] and (scores[0] == 1 or info[:1] == scores[:1]),
            f"the third bottom must have a row for each image, with its height, width and scale, not the shape {info}",
        )

    def _propose(self, scores: Array, offsets: Array, info: Array) -> Array:
        """[4 corners and the score, count], for one image. `info` may have a scale for the height and the width."""
        settings, (_, rows, columns), anchors = self.settings, scores.shape, self.sizes.shape[1]
        offsets = offsets.reshape(anchors, 4, rows, columns).transpose(1, 2, 3, 0)
        cells = np.indices((rows, columns, 1), np.float32)[1::-1] * np.float32(settings.feat_stride)
        sizes = self.sizes[:, None, None]
        centres, halves = (
            cells + np.float32(settings.base_size / 2) + offsets[:2] * sizes,
            np.exp(offsets[2:]) * sizes / 2,
        )
        limits = np.tile(info[1::-1] - 1, 2)[:, None]
        boxes = np.concatenate([centres - halves, centres + halves]).reshape(4, -1).clip(0, limits)
        least = -math.inf if self.is_opencvs else settings.min_size * info[2:4][::-1, None]
        scores = scores[anchors:].transpose(1, 2, 0).ravel() * (boxes[2:] - boxes[:2] + 1 >= least).all(0)
        best = np.flatnonzero(highest(scores, settings.pre_nms_topn))
        best = best[np.argsort(-scores[best], kind="stable")]
        kept = suppress(boxes.take(best, 1), np.zeros_like(best), settings.nms_thresh, settings.post_nms_topn, margin=1)
        return np.vstack([boxes[:, best[kept]], scores[best[kept]]])

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        scores, offsets, info = (blob.values.read(blob.shape) for blob in bottom)
        found = [np.empty((6, 0), np.float32)]
        with np.errstate(all="ignore"):
            for image, own in enumerate(scores):
                boxes = self._propose(own, offsets[image], info.reshape(len(scores), -1)[image])
                found.append(np.insert(boxes, 0, image, axis=0))
        rows = np.hstack(found).T
        if self.is_opencvs:
            rows = np.pad(rows, ((0, len(scores) * self.settings.post_nms_topn - len(rows)), (0, 0)))
        for blob, values in zip(top, (rows[:, :5], rows[:, 5:] if self.is_opencvs else rows[:, 5])):
            overwrite(blob, values)

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        """The regions count as constants."""
        for blob, wanted in zip(bottom, propagate_down):
            if wanted:
                blob.diff[...] = 0
