"""YOLO's last layers, which turn grids of offsets and scores into a list of boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, BlobVec
from caffelite.data.boxes import areas
from caffelite.errors import require
from caffelite.layers.base import MANY, EagerLayer, overwrite, register
from caffelite.layers.detection.suppression import suppress
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, YoloDetectionOutputParameter, Yolov3DetectionOutputParameter

LIMITS = np.finfo(np.float32)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


class YoloOutput(EagerLayer):
    """Each bottom is a grid whose channels are, for each anchor: x, y, width, height, objectness, and the classes.

    Each row of the top is: image, class + 1, score, left, top, right, bottom. A box suppresses those of any class.
    """

    traits = Trait.WHOLE_IMAGE
    settings: YoloDetectionOutputParameter | Yolov3DetectionOutputParameter
    anchors: Sequence[Array]  # for each bottom, [anchors, 2]: widths and heights in its cells

    def chosen(self, objectness: Array, classes: Array, corners: Array) -> tuple[Array, Array, Array]:
        """From a row of class values for each box: the boxes, classes and scores that pass the threshold."""
        raise NotImplementedError

    def _sizes(self) -> Array:
        """`biases`, as rows of width and height."""
        settings = self.settings
        require(settings.num_classes and settings.num_box, "num_classes and num_box must be above 0")
        require(len(settings.biases) % 2 == 0, "biases must give a width and a height for each anchor")
        require(settings.nms_threshold >= 0, f"nms_threshold is {settings.nms_threshold:g}; it must be at least 0")
        return np.array(settings.biases, np.float32).reshape(-1, 2)

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        top[0].reshape(1, 1, 1, 7)

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        boxes, classes = self.settings.num_box, self.settings.num_classes
        for blob in bottom:
            require(
                len(blob.shape) == 4 and blob.shape[:2] == (bottom[0].shape[0], boxes * (5 + classes)),
                f"num_box {boxes} and num_classes {classes} need bottoms of {boxes * (5 + classes)} channels "
                f"for one batch of images, not the shape {blob.shape}",
            )

    def _candidates(self, grid: Array, anchors: Array) -> Array:
        """[class + 1, score and four corners; count], for one image."""
        _, height, width = grid.shape
        cells = grid.reshape(len(anchors), 5 + self.settings.num_classes, height, width).transpose(2, 3, 0, 1)
        objectness = _sigmoid(cells[..., 4])
        places = np.nonzero(objectness >= self.settings.confidence_threshold)  # no score is above its objectness
        row, column, anchor = places
        values, size = cells[places], np.array([[width], [height]], np.float32)
        centres = (np.array([column, row], np.float32) + _sigmoid(values.T[:2])) / size
        halves = np.exp(values.T[2:4]) * anchors[anchor].T / (2 * size)
        corners = np.vstack([centres - halves, centres + halves])
        boxes, classes, scores = self.chosen(objectness[places], values[:, 5:], corners)
        return np.vstack([classes + 1, scores, corners[:, boxes]]).astype(np.float32)

    def _detect(self, image: int, grids: Sequence[Array]) -> Array:
        found = np.hstack(list(map(self._candidates, grids, self.anchors)))
        found = found[:, np.argsort(-found[1], kind="stable")]
        limit = np.nextafter(np.float32(self.settings.nms_threshold), np.float32(-1))  # reaching it is enough
        kept = suppress(np.ascontiguousarray(found[2:]), np.zeros(found.shape[1], np.intp), float(limit))
        return np.insert(found.T[kept], 0, image, axis=1)

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        with np.errstate(all="ignore"):
            by_image = zip(*(blob.values.read(blob.shape) for blob in bottom))
            found = [self._detect(image, grids) for image, grids in enumerate(by_image)]
        overwrite(top[0], detection_rows(found))

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        require(not any(propagate_down), f"{self.type} has no gradient; give its bottoms propagate_down: false")


def detection_rows(found: Sequence[Array]) -> Array:
    """All images' rows as a top. With none at all, each image has a row of -1."""
    rows = np.full((len(found), 7), -1, np.float32)
    rows[:, 0] = np.arange(len(found))
    return (np.concatenate(found) if any(map(len, found)) else rows)[None, None]


@register("YoloDetectionOutput")
class YoloDetectionOutput(YoloOutput):
    """YOLOv2's. A box has the best class of a softmax, and all bottoms have the same anchors."""

    bottom_count = (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.yolo_detection_output_param
        sizes = self._sizes()
        require(settings.coords == 4, f"coords is {settings.coords}; it can only be 4")
        require(len(sizes) >= settings.num_box, f"num_box is {settings.num_box}, but biases has {len(sizes)} anchors")
        self.anchors = [sizes[: settings.num_box]] * len(message.bottom)

    def chosen(self, objectness: Array, classes: Array, corners: Array) -> tuple[Array, Array, Array]:
        scores = objectness / np.exp(classes - classes.max(1, keepdims=True)).sum(1)
        boxes = np.flatnonzero(scores >= self.settings.confidence_threshold)
        return boxes, classes[boxes].argmax(1), scores[boxes]


@register("Yolov3DetectionOutput")
class Yolov3DetectionOutput(YoloOutput):
    """YOLOv3's. Each class has a sigmoid of its own, and `mask` picks each bottom's anchors."""

    bottom_count = (1, MANY)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.yolov3_detection_output_param
        sizes, count, strides = self._sizes(), len(message.bottom), settings.anchors_scale
        require(not settings.gaussian_box, "gaussian_box is not supported: the fork's CPU and GPU code disagree on it")
        require(settings.mask_group_num == count, f"mask_group_num is {settings.mask_group_num}, for {count} bottoms")
        require(len(strides) >= count and all(strides), f"anchors_scale needs a stride above 0 for {count} bottoms")
        group = len(settings.mask) // count
        require(
            group >= settings.num_box and max(settings.mask) < len(sizes),
            f"mask must name {settings.num_box} of the {len(sizes)} anchors in biases for each of {count} bottoms",
        )
        masks = np.array(settings.mask[: count * group]).reshape(count, group)[:, : settings.num_box]
        self.anchors = [sizes[mask] / np.float32(stride) for mask, stride in zip(masks, strides)]

    def chosen(self, objectness: Array, classes: Array, corners: Array) -> tuple[Array, Array, Array]:
        scores = _sigmoid(classes) * objectness[:, None]
        # A box with an area suppresses its own other classes, so they need not be compared with all other boxes.
        area = areas(corners)
        has_one_class = (area >= LIMITS.tiny) & (area <= LIMITS.max / 2) & (self.settings.nms_threshold <= 1)
        passes = scores > self.settings.confidence_threshold
        is_best = np.arange(scores.shape[1]) == np.where(passes, scores, -1).argmax(1, keepdims=True)
        boxes, labels = np.nonzero(passes & (is_best | ~has_one_class[:, None]))
        return boxes, labels, scores[boxes, labels]
