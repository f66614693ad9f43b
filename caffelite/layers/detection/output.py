"""SSD's last layer, which turns offsets and scores into a list of boxes. Boxes are arrays of [4 corners, count]."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, BlobVec
from caffelite.errors import CaffeError, require
from caffelite.layers.base import overwrite, register
from caffelite.layers.detection.coding import Coding, check_classes, check_heads, count_priors, read_priors, values_of
from caffelite.layers.detection.listing import ListingLayer, Results
from caffelite.layers.detection.suppression import highest, suppress
from caffelite.layers.detection.yolo import detection_rows
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.log import log


@register("DetectionOutput")
class DetectionOutput(ListingLayer):
    """Bottoms: offsets, scores, prior boxes. Each row of the top is: image, label, score, left, top, right, bottom.

    A fourth bottom may be the image, which bounds boxes that are in pixels. RefineDet instead adds its first stage's
    objectness, which `filters` the priors, and then its offsets, which `refines` them.
    """

    traits = Trait.WHOLE_IMAGE
    bottom_count = (3, 5)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.detection_output_param
        self.classes = settings.num_classes
        self.overlap, self.eta = settings.nms_param.nms_threshold, settings.nms_param.eta
        check_classes(self.classes, settings.background_label_id)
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
        self.coding = Coding(settings.code_type, not settings.variance_encoded_in_target, self.margin)
        self.filters = self.refines = len(message.bottom) == 5
        require(settings.share_location or not self.refines, "refined priors need share_location: true")
        require(
            not (settings.clip and self.margin) or len(message.bottom) == 4,
            "to clip boxes that are in pixels, give the image as a fourth bottom",
        )

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        top[0].reshape(1, 1, 1, 7)
        if self.settings.visualize:
            log.warning(f'Layer "{self.name}" opens no window for visualize. `caffelite predict --output` draws boxes.')
        if self.settings.save_output_param.output_directory:
            try:
                self.listed = Results(self.settings.save_output_param, self.labels.tolist())
            except CaffeError as error:  # published deploy files name lists that only their authors had
                log.warning(f'Layer "{self.name}" saves no results, since save_output_param is unusable: {error}')

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        offsets, scores, priors, *more = (blob.shape for blob in bottom)
        self.priors = count_priors(priors, self.coding.with_variances)
        heads = {"offsets": (offsets, 4 * self.box_sets), "scores": (scores, self.classes)}
        self.filters = self.refines or any(shape[1:] in ((2 * self.priors,), (self.priors, 2)) for shape in more)
        if self.filters:
            require(not (self.settings.clip and self.margin), "boxes in pixels cannot be clipped without the image")
            heads |= zip(("objectness scores", "first offsets"), zip(more, (2, 4)))
        elif more and len(more[0]) != 4:
            raise CaffeError(
                f"the fourth bottom must be the image, with 4 axes, or 2 scores for each prior, not {more[0]}"
            )
        check_heads(heads, self.priors, self.classes)

    def _candidates(self, scores: Array) -> tuple[Array, Array]:
        """The labels and the priors of the scores that count, from the highest down."""
        found = []
        for label in self.labels:
            priors = np.flatnonzero(scores[:, label] > self.threshold)
            if self.top_k is not None and len(priors) > self.top_k:
                priors = priors[highest(scores[:, label][priors], self.top_k)]
            found.append(priors)
        labels, priors = np.repeat(self.labels, list(map(len, found))), np.concatenate(found)
        order = np.argsort(-scores[priors, labels], kind="stable")
        return labels[order], priors[order]

    def _detect(self, image: int, heads: list[Array], priors: Array, bounds: Sequence[int]) -> Array:
        offsets, scores, *first_stage = (head[image] for head in heads)
        if first_stage:
            is_empty = first_stage[0][:, 1:] < self.settings.objectness_score
            scores = np.where(is_empty, np.arange(self.classes) == 0, scores)
        labels, chosen = self._candidates(scores)
        if not len(labels):
            return np.empty((0, 7), np.float32)
        own = offsets.take(chosen if self.box_sets == 1 else chosen * self.box_sets + labels, 0)
        priors = priors[..., chosen].copy()
        if self.refines:
            priors = self.coding.refine(first_stage[1][chosen].T, priors)
        boxes = self.coding.decode(own.T.copy(), priors)
        if self.settings.clip:
            boxes = boxes.clip(0, np.array(bounds, np.float32)[:, None])
        kept = suppress(boxes, labels, self.overlap, self.keep_top_k, self.margin, self.eta)
        kept = kept[np.argsort(labels[kept], kind="stable")]
        rows = np.empty((len(kept), 7), np.float32)
        rows[:, 0], rows[:, 1], rows[:, 2] = image, labels[kept], scores[chosen[kept], labels[kept]]
        rows[:, 3:] = boxes.T[kept]
        if self.message.fork == "textboxes":  # which clips after suppressing
            rows[:, 3:] = rows[:, 3:].clip(0, 1)
        return rows

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        images, priors = bottom[0].shape[0], read_priors(bottom[2], self.priors)
        sizes = ((self.priors * self.box_sets, 4), (self.priors, self.classes), (self.priors, 2), (self.priors, 4))
        heads = [values_of(blob, images, *size) for blob, size in zip(bottom[:2] + bottom[3:] * self.filters, sizes)]
        in_pixels = self.margin and self.settings.clip
        bounds = (bottom[3].width - 1, bottom[3].height - 1) * 2 if in_pixels else (1, 1, 1, 1)
        with np.errstate(all="ignore"):  # an untrained net's boxes may be infinite
            found = [self._detect(image, heads, priors, bounds) for image in range(images)]
            if isinstance(self.listed, Results):
                for rows in found:
                    self.listed.add(rows)
        overwrite(top[0], detection_rows(found))

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        require(not any(propagate_down), "DetectionOutput has no gradient; give its bottoms propagate_down: false")
