"""How an image file becomes a net's input."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.images import read_image, resize_bilinear
from caffelite.errors import CaffeError, require
from caffelite.formats.blobs import read_blob
from caffelite.formats.text import PathLike, open_input


@dataclass(frozen=True)
class Preprocessing:
    """Pixels from 0 to 255 become `(pixel - mean) * scale`, as in `transform_param`.

    `mean` is in the net's channel order: one value, one for each channel, or a .binaryproto or .npy file.
    `resize` is the shorter side, or (height, width), before the centre is cut out. Without it, images are stretched.
    """

    mean: float | Sequence[float] | PathLike = 0.0
    scale: float = 1.0
    rgb: bool = False  # Caffe's nets take BGR
    resize: int | tuple[int, int] | None = None

    def load(self, path: PathLike, shape: Shape) -> Array:
        """The input of (channels, height, width) for a file."""
        return self.normalize(self.fit(read_pixels(path, shape), shape))

    def fit(self, pixels: Array, shape: Shape) -> Array:
        """Pixels of (height, width, channels), resized and cropped to the height and width of the input."""
        height, width = shape[1:]
        size = (height, width) if self.resize is None else self.resize
        if isinstance(size, int):
            factor = size / min(pixels.shape[:2])
            size = round(pixels.shape[0] * factor), round(pixels.shape[1] * factor)
        require(
            size[0] >= height and size[1] >= width,
            f"resize gives images of {size[0]} x {size[1]}, but the net takes {height} x {width}",
        )
        return _centre(resize_bilinear(pixels, *size).transpose(2, 0, 1), height, width).transpose(1, 2, 0)

    def normalize(self, pixels: Array) -> Array:
        """The input of (channels, height, width) for BGR or grey pixels that have its size."""
        planes = pixels.transpose(2, 0, 1)[:: -1 if self.rgb else 1]
        return (planes - self.mean_for(planes.shape)) * np.float32(self.scale)

    def mean_for(self, shape: Shape) -> Array:
        """The mean, shaped to broadcast. A larger mean image is cropped, and a smaller one averaged by channel."""
        mean, (channels, height, width) = self._mean, shape
        require(len(mean) in (1, channels), f"the mean has {len(mean)} channels, but the net takes {channels}")
        if mean.shape[1] >= height and mean.shape[2] >= width:
            return _centre(mean, height, width)
        return mean.mean((1, 2), keepdims=True)

    @cached_property
    def _mean(self) -> Array:
        mean = _read_mean(self.mean) if isinstance(self.mean, (str, os.PathLike)) else np.array(self.mean, np.float32)
        mean = mean[0] if mean.ndim == 4 and len(mean) == 1 else mean
        require(mean.size and mean.ndim <= 3, f"the mean has the shape {mean.shape}, not (channels, height, width)")
        return mean.reshape(-1, 1, 1) if mean.ndim < 2 else mean.reshape(-1, *mean.shape[-2:])


def read_pixels(path: PathLike, shape: Shape) -> Array:
    """An image in grey or in BGR, whichever an input of (channels, height, width) takes."""
    require(
        len(shape) == 3 and shape[0] in (1, 3),
        f"images need an input of 1 or 3 channels, a height and a width, but each sample has the shape {shape}",
    )
    return read_image(path, color=shape[0] == 3)


def _centre(planes: Array, height: int, width: int) -> Array:
    top, left = (planes.shape[1] - height) // 2, (planes.shape[2] - width) // 2
    return planes[:, top : top + height, left : left + width]


def _read_mean(path: PathLike) -> Array:
    if not os.fspath(path).lower().endswith(".npy"):
        return read_blob(path)
    with open_input(path) as file:
        try:
            return np.lib.format.read_array(file).astype(np.float32)
        except (ValueError, TypeError) as error:
            raise CaffeError(f"{path} is not a NumPy array of numbers: {error}") from None
