"""A net that takes one image at a time, prepared as in Caffe's C++ examples."""

from __future__ import annotations

import numpy as np

from caffelite.blob import Array
from caffelite.data.images import read_image, resize_bilinear
from caffelite.errors import require
from caffelite.formats.blobs import read_blob
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST


def channel_means(path: str) -> Array:
    mean = read_blob(path)
    require(mean.ndim >= 3, f"{path}: a mean has channels, rows and columns, not the shape {mean.shape}")
    return mean.reshape(-1, *mean.shape[-2:]).mean(axis=(1, 2), dtype=np.float64)


class DeployedNet:
    def __init__(self, model: str, weights: str, means: Array) -> None:
        self.net = net = Net(model, TEST, weights=weights, observable=False)
        require(len(net.inputs) == len(net.outputs) == 1, f"{model}: the net must have one input and one output")
        self.input, self.output = net.blobs[net.inputs[0]], net.blobs[net.outputs[0]]
        shape = self.input.shape
        require(len(shape) == 4 and shape[1] in (1, 3), f"{model}: the input has shape {shape}, which is no image's")
        require(len(means) in (1, shape[1]), f"the mean has {len(means)} channels, but the net's input has {shape[1]}")
        self.input.reshape(1, *shape[1:])
        self._means = means.astype(np.float32)

    def answer(self, path: str) -> tuple[Array, tuple[int, ...]]:
        """The output, and the image's height and width."""
        _, channels, height, width = self.input.shape
        image = read_image(path, color=None)  # as stored: these programs ignore EXIF's orientation
        if image.shape[2] != channels:
            image = _with_channels(image, channels)
        self.input.data[0] = (resize_bilinear(image, height, width) - self._means).transpose(2, 0, 1)
        self.net.forward()
        return self.output.data, image.shape[:2]


def _with_channels(image: Array, channels: int) -> Array:
    if image.shape[2] == 1:
        return image.repeat(3, axis=2)
    if channels == 3:
        return image[..., :3]
    weights = np.array([[3735], [19235], [9798]])  # OpenCV's for blue, green and red, of 2**15
    return ((image[..., :3] @ weights + 2**14) >> 15).astype(np.uint8)
