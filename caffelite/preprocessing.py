"""How an image file becomes a net's input."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.images import read_antialiased, read_image, resize_antialiased, resize_bilinear
from caffelite.errors import CaffeError, require
from caffelite.formats.blobs import read_blob
from caffelite.formats.text import PathLike, open_input

# "opencv" is Caffe's, which skips pixels as it shrinks. The others are Pillow's, as in torchvision and timm.
Interpolation = Literal["opencv", "bilinear", "bicubic"]


@dataclass(frozen=True)
class Preprocessing:
    """Pixels from 0 to 255 become `(pixel - mean) * scale`, as in `transform_param`.

    `mean` and `scale` are in the net's channel order: one value, or one for each channel. `mean` may also be an image:
    an array, or a .binaryproto or .npy file.
    `resize` is the shorter side, or (height, width), before the centre is cut out. Without it, images are stretched.
    `size` is the (height, width) that `resize` was meant for. For another input, `resize` changes in proportion.
    """

    mean: float | Sequence[float] | Array | PathLike = 0.0
    scale: float | Sequence[float] = 1.0
    rgb: bool = False  # Caffe's nets take BGR
    resize: int | tuple[int, int] | None = None
    interpolation: Interpolation = "opencv"
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        choices = get_args(Interpolation)
        require(self.interpolation in choices, f"interpolation is {self.interpolation!r}, not one of {choices}")

    def overridden(self, **settings: Any) -> Preprocessing:
        """A copy with each setting that is not None. A `resize` of 0 stretches."""
        given = {name: value for name, value in settings.items() if value is not None}
        if "resize" in given:
            given |= {"resize": given["resize"] or None, "size": None}
        return replace(self, **given)

    def load(self, path: PathLike, shape: Shape) -> Array:
        """The input of (channels, height, width) for a file."""
        return self.normalize(self.pixels(path, shape))

    def pixels(self, path: PathLike, shape: Shape) -> Array:
        """A file's pixels as the net gets them, before the mean and the scale."""
        if self.interpolation == "opencv":
            return self.fit(read_pixels(path, shape), shape)
        color = _takes_color(shape)
        pixels = read_antialiased(path, color, lambda size: self.placement(size, shape)[0], self.interpolation)
        return self.fit(pixels, shape)  # which only crops, as they have their size

    def fit(self, pixels: Array, shape: Shape) -> Array:
        """Pixels of (height, width, channels), resized and cropped to the height and width of the input."""
        size, (top, left) = self.placement(pixels.shape[:2], shape)
        return self.resized(pixels, *size)[top : top + shape[1], left : left + shape[2]]

    def resized(self, pixels: Array, height: int, width: int) -> Array:
        if self.interpolation == "opencv":
            return resize_bilinear(pixels, height, width)
        return resize_antialiased(pixels, height, width, self.interpolation)

    def placement(self, image_size: Shape, shape: Shape) -> tuple[tuple[int, int], tuple[int, int]]:
        """The (height, width) to which an image is resized, and the (top, left) of the input within that."""
        (height, width), size = shape[1:], self.resize_for(shape)
        as_caffe = self.interpolation == "opencv"  # otherwise, sizes and offsets are rounded as in torchvision
        if isinstance(size, int):
            short = min(image_size)
            rows, columns = (round(n * (size / short)) if as_caffe else n * size // short for n in image_size)
        else:
            rows, columns = size
        require(
            rows >= height and columns >= width,
            f"resize gives images of {rows} x {columns}, but the net takes {height} x {width}",
        )
        top, left = (spare // 2 if as_caffe else round(spare / 2) for spare in (rows - height, columns - width))
        return (rows, columns), (top, left)

    def resize_for(self, shape: Shape) -> int | tuple[int, int]:
        """The shorter side, or both, for an input of (channels, height, width)."""
        height, width = shape[1:]
        if self.resize is None or self.size is None:
            return (height, width) if self.resize is None else self.resize
        if isinstance(self.resize, int):
            return self.resize * max(height, width) // max(self.size)
        return self.resize[0] * height // self.size[0], self.resize[1] * width // self.size[1]

    def normalize(self, pixels: Array) -> Array:
        """The input of (channels, height, width) for BGR or grey pixels that have its size."""
        planes = pixels.transpose(2, 0, 1)[:: -1 if self.rgb else 1]
        return (planes - self.mean_for(planes.shape)) * self.scale_for(planes.shape)

    def scale_for(self, shape: Shape) -> Array:
        """The scale, shaped to broadcast."""
        scale = np.array(self.scale, np.float32).reshape(-1, 1, 1)
        require(len(scale) in (1, shape[0]), f"the scale has {len(scale)} channels, but the net takes {shape[0]}")
        return scale

    def mean_for(self, shape: Shape) -> Array:
        """The mean, shaped to broadcast. A larger mean image is cropped, and a smaller one averaged by channel."""
        mean, (channels, height, width) = self.whole_mean, shape
        require(len(mean) in (1, channels), f"the mean has {len(mean)} channels, but the net takes {channels}")
        if mean.shape[1] >= height and mean.shape[2] >= width:
            return _centre(mean, height, width)
        return mean.mean((1, 2), keepdims=True)

    @cached_property
    def whole_mean(self) -> Array:
        """The mean as (channels, height, width), where any of the three may be 1."""
        mean = _read_mean(self.mean) if isinstance(self.mean, (str, os.PathLike)) else np.array(self.mean, np.float32)
        mean = mean[0] if mean.ndim == 4 and len(mean) == 1 else mean
        require(mean.size and mean.ndim <= 3, f"the mean has the shape {mean.shape}, not (channels, height, width)")
        return mean.reshape(-1, 1, 1) if mean.ndim < 2 else mean.reshape(-1, *mean.shape[-2:])


def read_pixels(path: PathLike, shape: Shape) -> Array:
    """An image in grey or in BGR, whichever an input of (channels, height, width) takes."""
    return read_image(path, _takes_color(shape))


def _takes_color(shape: Shape) -> bool:
    require(
        len(shape) == 3 and shape[0] in (1, 3),
        f"images need an input of 1 or 3 channels, a height and a width, but each sample has the shape {shape}",
    )
    return shape[0] == 3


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
