"""Marks each detection as right or wrong. `caffelite.solvers.precision` turns the marks into average precision."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, BlobVec
from caffelite.data.boxes import overlaps
from caffelite.errors import require
from caffelite.layers.base import overwrite, register
from caffelite.layers.detection.coding import Truth, check_classes, check_rows, values_of
from caffelite.layers.detection.listing import ListedImages, ListingLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


@register("DetectionEvaluate")
class DetectionEvaluate(ListingLayer):
    """Bottoms: detections, objects.

    The top has a row (-1, label, objects, -1, -1) for each class, and then a row (image, label, score, is right,
    is wrong) for each detection. One that finds a difficult object may be neither.
    """

    traits = Trait.WHOLE_IMAGE
    bottom_count = (2, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.detection_evaluate_param
        check_classes(settings.num_classes, settings.background_label_id)
        require(settings.overlap_threshold > 0, "overlap_threshold must be above 0")
        self.labels = np.setdiff1d(np.arange(settings.num_classes), settings.background_label_id)
        if settings.name_size_file:
            self.listed = ListedImages(settings)

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        top[0].reshape(1, 1, len(self.labels) + 1, 5)

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        check_rows(bottom[0], 7, "the first bottom, which lists the detections,")
        check_rows(bottom[1], 8, "the second bottom, which lists the objects,")

    def _marks(self, image: int, found: Array, truth: Truth) -> Array:
        """Whether each detection in an image is right, and whether wrong. The first to find an object is right."""
        boxes, objects = found[:, 3:].T, truth.boxes
        if self.listed:
            boxes, objects = (self.listed.in_pixels(self.listed.place + image, each) for each in (boxes, objects))
        shares = overlaps(boxes, objects, margin=int(self.listed is not None)) * (found[:, 1:2] == truth.labels)
        nearest = shares.argmax(1)
        hits = np.flatnonzero(shares.max(1) >= self.settings.overlap_threshold)
        marks = np.tile([0, 1], (len(found), 1))
        marks[hits[np.unique(nearest[hits], return_index=True)[1]]] = 1, 0
        if not self.settings.evaluate_difficult_gt:
            marks[hits[truth.difficult[nearest[hits]]]] = 0
        return marks

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        settings, found = self.settings, values_of(bottom[0], -1, 7)
        truth = Truth.read(bottom[1], settings.num_classes, settings.background_label_id)
        images = max(int(found[:, 0].max(initial=-1)), int(truth.images.max(initial=-1))) + 1
        found = found[(found[:, :2] != -1).all(1)]
        require((found[:, 1] != settings.background_label_id).all(), "a detection has the background's label")
        found = found[np.lexsort((-found[:, 2], found[:, 1], found[:, 0]))]
        rows = np.full((len(self.labels) + len(found), 5), -1, np.float32)
        classes, marked = np.split(rows, [len(self.labels)])
        counted = truth.labels[settings.evaluate_difficult_gt | ~truth.difficult]
        classes[:, 1], classes[:, 2] = self.labels, np.bincount(counted, minlength=settings.num_classes)[self.labels]
        marked[:, :3], marked[:, 3:] = found[:, :3], (0, 1)
        with np.errstate(all="ignore"):  # an untrained net's boxes may be infinite
            for image in np.unique(truth.images).tolist():
                own = found[:, 0] == image
                marked[own, 3:] = self._marks(image, found[own], truth.where(truth.images == image))
        if self.listed:
            self.listed.advance(images)
        overwrite(top[0], rows[None, None])

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        require(not any(propagate_down), "DetectionEvaluate has no gradient; give its bottoms propagate_down: false")
