"""OpenCV 4's Model classes: a net, the preparation of its frames, and the reading of its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from caffelite.blob import Array
from caffelite.dnn.errors import methods_with_opencv_errors, opencv
from caffelite.dnn.inputs import as_array, like
from caffelite.dnn.net import Net
from caffelite.dnn.reading import readNet
from caffelite.errors import require

_Model = TypeVar("_Model", bound="Model")

IMAGE_INFO = "im_info"  # Faster R-CNN's second input: the height, the width, and the scale of the least box
IMAGE_INFO_SCALE = 1.6


def _scalar(values: Any) -> tuple[float, ...]:
    """OpenCV's four numbers, one for each channel."""
    given = np.ravel(0 if values is None else values)
    require(
        given.size <= 4 and given.dtype.kind in "biuf", f"give up to 4 numbers, one for each channel, not {values!r}"
    )
    return (*map(float, given), 0.0, 0.0, 0.0, 0.0)[:4]


@methods_with_opencv_errors
class Model:
    """From a net, or from a .caffemodel and a .prototxt in either order. The input size starts as the net's own."""

    def __init__(self, model: Any = None, config: Any = "", *, network: Net | None = None) -> None:
        self._cv2 = opencv()
        self._net = net = network or (model if isinstance(model, Net) else readNet(model, config))
        self._outputs = net.getUnconnectedOutLayersNames()
        self._params = self._cv2.dnn.Image2BlobParams()
        first = net._graph.input_blobs[0]
        shape = net._given.blobs[first].shape if first in net._given.blobs else net._graph.declared.get(first, ())
        if len(shape) == 4:
            self.setInputSize(shape[3], shape[2])

    def setInputSize(self: _Model, width: Any = None, height: int | None = None, *, size: Any = None) -> _Model:
        """Takes a width and a height, or a pair of them."""
        given = np.ravel(size if size is not None else width if height is None else (width, height))
        require(given.size == 2 and given.dtype.kind in "iu", f"a size is two whole numbers, not {given.tolist()}")
        self._params.size = given.tolist()
        return self

    def setInputMean(self: _Model, mean: Any) -> _Model:
        self._params.mean = _scalar(mean)
        return self

    def setInputScale(self: _Model, scale: Any) -> _Model:
        """One number serves all channels."""
        factors = _scalar(scale)
        self._params.scalefactor = factors if any(factors[1:]) else factors[:1] * 4
        return self

    def setInputCrop(self: _Model, crop: bool) -> _Model:
        self._params.paddingmode = self._cv2.dnn.DNN_PMODE_CROP_CENTER if crop else self._cv2.dnn.DNN_PMODE_NULL
        return self

    def setInputSwapRB(self: _Model, swapRB: bool) -> _Model:
        self._params.swapRB = bool(swapRB)
        return self

    def setInputParams(
        self, scale: float = 1.0, size: Any = None, mean: Any = 0, swapRB: bool = False, crop: bool = False
    ) -> None:
        """What is left out returns to its default. The size stays, where OpenCV forgets it and then fails."""
        self.setInputScale(scale).setInputMean(mean).setInputSwapRB(swapRB).setInputCrop(crop)
        if size is not None:
            self.setInputSize(size)

    def setOutputNames(self: _Model, outNames: Sequence[str]) -> _Model:
        self._outputs = tuple(outNames)
        return self

    def setPreferableBackend(self: _Model, backendId: int) -> _Model:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self: _Model, targetId: int) -> _Model:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self: _Model, useWinograd: bool) -> _Model:
        self._net.enableWinograd(useWinograd)
        return self

    def _run(self, image: Array) -> tuple[Array, ...]:
        width, height = self._params.size
        require(width > 0 and height > 0, "the prototxt declares no input size; call setInputSize first")
        self._net.setInput(self._cv2.dnn.blobFromImageWithParams(image, self._params))
        if IMAGE_INFO in self._net._graph.inputs:
            self._net.setInput([[height, width, IMAGE_INFO_SCALE]], IMAGE_INFO)
        return self._net.forward(outBlobNames=self._outputs)

    def _only_output(self, image: Array) -> Array:
        count = len(self._outputs)
        require(count == 1, f"the net has {count} outputs, {', '.join(self._outputs)}; choose one with setOutputNames")
        return self._run(image)[0]

    def predict(self, frame: Any, outs: Any = None) -> tuple[Array, ...]:
        """The outputs of the layers that no other reads, or of those given to `setOutputNames`."""
        return tuple(like(frame, output) for output in self._run(as_array(frame, "predict")))


@methods_with_opencv_errors
class ClassificationModel(Model):
    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> ClassificationModel:
        self._applies_softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    def classify(self, frame: Any) -> tuple[int, float]:
        """The best class, and its score."""
        scores = self._only_output(as_array(frame, "classify")).ravel()
        best = int(scores.argmax())
        return best, float(1 / np.exp(scores - scores[best]).sum() if self._applies_softmax else scores[best])


def _boxes(corners: Array) -> Array:
    """Left, top, width and height, from corners that both belong to the box."""
    boxes = corners.astype(np.int32)
    boxes[:, 2:] -= boxes[:, :2] - 1
    return boxes


@methods_with_opencv_errors
class DetectionModel(Model):
    _nms_across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> DetectionModel:
        self._nms_across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._nms_across_classes

    def detect(self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0) -> tuple[Any, Any, Any]:
        """Classes, scores, and boxes in the frame's pixels: left, top, width and height. Each is () if none is found.

        As in OpenCV, `nmsThreshold` has no effect, since a Caffe detector suppresses overlaps in its last layer.
        """
        image, last = as_array(frame, "detect"), self._net._graph.layers[-1].node
        problem = f"{last.place} is of the type {last.type}, but a DetectionModel ends in a DetectionOutput"
        require(last.type.endswith("DetectionOutput"), f"{problem}. Call predict for the outputs as they are.")
        outputs = self._run(image)
        require(all(x.shape[-1] == 7 for x in outputs), "not every output has detections; choose with setOutputNames")
        rows = np.concatenate([output.reshape(-1, 7) for output in outputs])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        if not len(rows):
            return (), (), ()
        size = np.array(self._params.size if IMAGE_INFO in self._net._graph.inputs else image.shape[1::-1], np.int32)
        in_pixels, scaled = _boxes(rows[:, 3:]), _boxes(rows[:, 3:] * np.tile(size, 2).astype(np.float32))
        boxes = np.where((in_pixels[:, 2:] > 2).all(axis=1, keepdims=True), in_pixels, scaled)
        boxes[:, :2] = boxes[:, :2].clip(0, size - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, size - boxes[:, :2])
        return rows[:, 1].astype(np.int32), rows[:, 2].copy(), boxes


@methods_with_opencv_errors
class SegmentationModel(Model):
    def segment(self, frame: Any, mask: Array | None = None) -> Array:
        """The best class at each position of the first output, in 8 bits."""
        scores = self._run(as_array(frame, "segment"))[0]
        require(scores.ndim == 4, f"the output must be a map of scores for each class, not of the shape {scores.shape}")
        require(scores.shape[1] <= 256, f"a mask has room for 256 classes, not {scores.shape[1]}; call predict")
        classes = scores[0].argmax(axis=0).astype(np.uint8)
        if isinstance(mask, np.ndarray) and (mask.shape, mask.dtype) == (classes.shape, classes.dtype):
            mask[...] = classes
        return like(frame, classes)


@methods_with_opencv_errors
class KeypointsModel(Model):
    def estimate(self, frame: Any, thresh: float = 0.5) -> Any:
        """Each map's peak as x and y in the frame, or -1 where it is not above `thresh`. The last map is background.

        An output with three axes has the points themselves.
        """
        image = as_array(frame, "estimate")
        output = self._only_output(image)
        require(output.ndim in (3, 4), f"the output must have maps or rows of points, not the shape {output.shape}")
        if output.ndim == 3:
            return output[0, :, :2].copy()
        height, width = output.shape[2:]
        maps = output[0, :-1].reshape(-1, height * width)
        points = np.column_stack(np.divmod(maps.argmax(axis=1), width)[::-1]).astype(np.float32)
        points *= np.divide(image.shape[1::-1], (width, height), dtype=np.float32)
        points[~(maps.max(axis=1) > np.float32(thresh))] = -1
        return points if len(points) else ()
