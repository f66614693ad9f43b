"""`transform_param`. Images are resized, cropped and mirrored as bytes while reading ahead. Only the top has floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from caffelite.blob import Array, Shape, checked_shape
from caffelite.data.boxes import sides_of
from caffelite.data.stream import Cursor
from caffelite.data.workers import Workers
from caffelite.errors import CaffeError, located, require
from caffelite.formats.blobs import read_blob
from caffelite.proto.caffe_pb2 import TRAIN, TransformationParameter

SLAB_VALUES = 2**17  # floats that stay in the cache from one pass to the next

FIRST_IDLE_FIELD = 6001  # from this number on, the schema's fields have no effect
CAFFE_FIELDS = ("scale", "mirror", "crop_size", "mean_file", "mean_value", "force_color", "force_gray")
IMAGE_FIELDS = (*CAFFE_FIELDS, "resize_param", "crop_h", "crop_w")
BOX_FIELDS = (*IMAGE_FIELDS, "distort_param", "expand_param", "emit_constraint")


def describe_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape))


class Transform:
    """Images here are (channels, height, width). Each record's draw chooses its interpolation, mirror and crop.

    `fields` are the settings that the caller honours.
    """

    def __init__(self, message: TransformationParameter, phase: int, fields: Collection[str] = IMAGE_FIELDS) -> None:
        for field, _ in message.ListFields():
            if field.name not in fields and field.number < FIRST_IDLE_FIELD:
                only = "; AnnotatedData does" if field.name in BOX_FIELDS else ""
                raise CaffeError(f"this layer does not apply transform_param's {field.name}{only}")
        require(bool(message.crop_h) == bool(message.crop_w), "give both crop_h and crop_w, or neither")
        require(not (message.mean_file and message.mean_value), "give mean_file or mean_value, not both")
        require(not (message.force_color and message.force_gray), "give force_color or force_gray, not both")
        self.crop, self.mirror, self.scale = message.crop_size, message.mirror, np.float32(message.scale)
        self.crop_shape = (self.crop, self.crop) if self.crop else (message.crop_h, message.crop_w)
        self.random_crop = all(self.crop_shape) and phase == TRAIN
        self.resizer = None
        if message.HasField("resize_param"):
            from caffelite.data.resizing import Resizer

            self.resizer = Resizer(message.resize_param)
        self.color = True if message.force_color else False if message.force_gray else None
        self.mean_values = np.array(message.mean_value, np.float32).reshape(-1, 1, 1)
        self.mean_file = message.mean_file
        self.mean_image = _read_mean(self.mean_file) if self.mean_file else None

    def output_shape(self, shape: Shape) -> Shape:
        """What becomes of an image's shape, if the settings suit it."""
        channels, height, width = shape = (shape[0], *self._resized_size(*shape[1:]))
        if self.crop_shape[0] > height or self.crop_shape[1] > width:
            crop = f"crop_size is {self.crop}" if self.crop else f"the crop is {describe_shape(self.crop_shape)}"
            raise CaffeError(f"{crop}, but the image is only {height} x {width}")
        if len(self.mean_values) not in (0, 1, channels):
            raise CaffeError(f"there are {len(self.mean_values)} mean_values for an image of {channels} channels")
        if self.mean_image is not None and self.mean_image.shape != shape:
            raise CaffeError(
                f"the image is {describe_shape(shape)}, but the mean in {self.mean_file} is "
                f"{describe_shape(self.mean_image.shape)}; compute the mean from this data, or use mean_value"
            )
        return (channels, *self.crop_shape) if all(self.crop_shape) else shape

    def _resized_size(self, height: int, width: int) -> Shape:
        return self.resizer.new_size(height, width) if self.resizer else (height, width)

    def draws(self, cursor: Cursor) -> Array | None:
        is_random = self.mirror or self.random_crop or (self.resizer and self.resizer.is_random)
        return cursor.draws() if is_random else None

    def _corners(self, height: int, width: int, draws: Array | None) -> tuple[Array, Array]:
        """The top and the left of each crop."""
        rows, columns = height - self.crop_shape[0], width - self.crop_shape[1]
        if draws is None or not self.random_crop:
            return np.array([rows // 2]), np.array([columns // 2])
        return (draws >> 32) % (rows + 1), (draws >> 1 & 2**31 - 1) % (columns + 1)

    def crop_box(self, height: int, width: int, draw: Array) -> Array:
        """The box that is kept of an image of this size, once it is resized."""
        height, width = self._resized_size(height, width)
        rows, columns = self.crop_shape if all(self.crop_shape) else (height, width)
        top, left = self._corners(height, width, draw) if all(self.crop_shape) else np.zeros((2, 1))
        return np.array([left, top, left + columns, top + rows], np.float32) / sides_of(height, width)

    def cut(self, images: Array, draws: Array | None) -> Array:
        """Crop and mirror a stack of images. The result may be a view."""
        count, _, height, width = images.shape
        rows, columns = self.crop_shape
        if rows:
            tops, lefts = self._corners(height, width, draws)
            if len(tops) == 1:
                images = images[:, :, tops[0] : tops[0] + rows, lefts[0] : lefts[0] + columns]
            else:
                windows = sliding_window_view(images, (rows, columns), (2, 3))  # type: ignore[call-overload]
                lines = windows.view(f"V{columns * images.itemsize}")  # each as one item, which is copied faster
                images = lines[np.arange(count), :, tops, lefts].view(images.dtype)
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
        """Load, resize and cut the images of a batch one by one, since their sizes may differ until then."""

        def prepare(item: int) -> Array:
            with located(name(item)):
                image = load(item)
                checked_shape((count, *self.output_shape(image.shape)))
                if self.resizer:
                    random = None if draws is None else np.random.default_rng(draws[item])
                    image = self.resizer.resize(image.transpose(1, 2, 0), random).transpose(2, 0, 1)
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
