"""`transform_param`. Cropping and mirroring happen on bytes, while reading ahead; floats appear only in the top."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from caffelite.blob import Array, Shape, checked_shape
from caffelite.data.stream import Cursor
from caffelite.data.workers import Workers
from caffelite.errors import CaffeError, located, require
from caffelite.formats.blobs import read_blob
from caffelite.proto.caffe_pb2 import TRAIN, TransformationParameter

SLAB_VALUES = 2**17  # floats that stay in the cache from one pass to the next


def describe_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape))


class Transform:
    """Images here are (channels, height, width). Each record's draw chooses its mirror and its crop."""

    def __init__(self, message: TransformationParameter, phase: int) -> None:
        require(not (message.mean_file and message.mean_value), "give mean_file or mean_value, not both")
        require(not (message.force_color and message.force_gray), "give force_color or force_gray, not both")
        self.crop, self.mirror, self.scale = message.crop_size, message.mirror, np.float32(message.scale)
        self.random_crop = self.crop > 0 and phase == TRAIN
        self.color = True if message.force_color else False if message.force_gray else None
        self.mean_values = np.array(message.mean_value, np.float32).reshape(-1, 1, 1)
        self.mean_file = message.mean_file
        self.mean_image = _read_mean(self.mean_file) if self.mean_file else None

    def output_shape(self, shape: Shape) -> Shape:
        """What becomes of an image's shape, if the settings suit it."""
        channels, height, width = shape
        if self.crop > min(height, width):
            raise CaffeError(f"crop_size is {self.crop}, but the image is only {height} x {width}")
        if len(self.mean_values) not in (0, 1, channels):
            raise CaffeError(f"there are {len(self.mean_values)} mean_values for an image of {channels} channels")
        if self.mean_image is not None and self.mean_image.shape != shape:
            raise CaffeError(
                f"the image is {describe_shape(shape)}, but the mean in {self.mean_file} is "
                f"{describe_shape(self.mean_image.shape)}; compute the mean from this data, or use mean_value"
            )
        return (channels, self.crop, self.crop) if self.crop else shape

    def draws(self, cursor: Cursor) -> Array | None:
        return cursor.draws() if self.mirror or self.random_crop else None

    def cut(self, images: Array, draws: Array | None) -> Array:
        """Crop and mirror a stack of images. The result may be a view."""
        count, _, height, width = images.shape
        size = self.crop
        if draws is not None and self.random_crop:
            tops, lefts = (draws >> 32) % (height - size + 1), (draws >> 1 & 2**31 - 1) % (width - size + 1)
            if count == 1:
                images = images[:, :, tops[0] : tops[0] + size, lefts[0] : lefts[0] + size]
            else:
                windows = sliding_window_view(images, (size, size), (2, 3))  # type: ignore[call-overload]
                rows = windows.view(f"V{size * images.itemsize}")  # each as one item, which is copied faster
                images = rows[np.arange(count), :, tops, lefts].view(images.dtype)
        elif size:
            top, left = (height - size) // 2, (width - size) // 2
            images = images[:, :, top : top + size, left : left + size]
        if draws is not None and self.mirror:
            flipped = np.flatnonzero(draws & 1)
            if len(flipped) == count:
                return images[..., ::-1]
            if len(flipped):
                images = np.require(images, requirements=["OWNDATA", "WRITEABLE", "C_CONTIGUOUS"])
                _mirror(images, flipped)
        return images

    def gather(
        self, load: Callable[[int], Array], name: Callable[[int], str], count: int, draws: Array | None, pool: Workers
    ) -> Array:
        """Load and cut the images of a batch one by one, since their sizes may differ until they are cropped."""

        def prepare(item: int) -> Array:
            with located(name(item)):
                image = load(item)
                checked_shape((count, *self.output_shape(image.shape)))
            return np.ascontiguousarray(self.cut(image[None], None if draws is None else draws[item : item + 1]))

        images = pool.map(prepare, range(count))
        for item, image in enumerate(images):
            if image.shape != images[0].shape:
                same_channels = image.shape[1] == images[0].shape[1]
                remedy = "resize or crop them, or use batch_size: 1" if same_channels else "set force_color"
                with located(name(item)):
                    raise CaffeError(
                        f"the image is {describe_shape(image.shape[1:])}, but {name(0)} in the same batch is "
                        f"{describe_shape(images[0].shape[1:])}; {remedy}"
                    )
        return np.concatenate(images)

    def normalize(self, pixels: Array, draws: Array | None, out: Array) -> None:
        """Write `(pixels - mean) * scale`, where `pixels` were cut by `draws`."""
        step = max(1, SLAB_VALUES // math.prod(pixels.shape[1:]))
        values = self.mean_values
        if len(values) > 1 and step > 1:  # NumPy subtracts a whole image faster than it broadcasts over small planes
            values = np.broadcast_to(values, pixels.shape[1:]).copy()
        for start in range(0, len(pixels), step):
            part = slice(start, start + step)
            slab = out[part]
            slab[...] = pixels[part]
            if self.mean_image is not None:
                means = self.mean_image[None]
                if draws is not None:
                    means = np.broadcast_to(means, (len(slab), *self.mean_image.shape))
                slab -= self.cut(means, None if draws is None else draws[part])
            elif len(values):
                slab -= values
            if self.scale != 1:
                slab *= self.scale


def _mirror(images: Array, chosen: Array) -> None:
    if images.itemsize == 1:  # reversing words and swapping their bytes takes fewer steps
        word = math.gcd(images.shape[-1], 8)
        images.view(f"<u{word}")[chosen] = images.view(f">u{word}")[chosen, :, :, ::-1]
    else:
        images[chosen] = images[chosen, :, :, ::-1]


def _read_mean(path: str) -> Array:
    mean = read_blob(path)
    is_image = mean.ndim >= 3 and mean.size > 0 and mean.size == math.prod(mean.shape[-3:])
    require(is_image, f"{path}: the mean has the shape {mean.shape}; it must be one image")
    return mean.reshape(mean.shape[-3:]).astype(np.float32)
