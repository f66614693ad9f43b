"""SSD's `resize_param`, for images of (height, width, channels) and their boxes, with OpenCV's interpolations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from caffelite.blob import Array
from caffelite.data.boxes import UNIT, seen_from, sides_of
from caffelite.data.images import check_size, resize_bilinear
from caffelite.data.resample import Taps, resample_by_taps
from caffelite.errors import require
from caffelite.proto.caffe_pb2 import ResizeParameter as Settings

CUBIC_SLOPE = -0.75


def _cubic(distance: Array) -> Array:
    near = ((CUBIC_SLOPE + 2) * distance - CUBIC_SLOPE - 3) * distance**2 + 1
    return np.where(distance < 1, near, CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2)


# The reach of each filter, and its weight at a distance.
_FILTERS: dict[int, tuple[int, Callable[[Array], Array]]] = {
    Settings.LINEAR: (1, lambda distance: 1 - distance),
    Settings.CUBIC: (2, _cubic),
    Settings.LANCZOS4: (4, lambda distance: np.sinc(distance) * np.sinc(distance / 4)),
}


def _taps(old: int, new: int, mode: int, shrinks: bool) -> Taps:
    step, places = 1 / (new / old), np.arange(new)[:, None]
    if mode == Settings.AREA and shrinks:
        rows = np.floor(places * step) + np.arange(math.ceil(step) + 1)
        weights = np.maximum(np.minimum(rows + 1, (places + 1) * step) - np.maximum(rows, places * step), 0)
    elif mode == Settings.AREA:  # unless both axes shrink, OpenCV takes only the first two pixels under a new one
        rows = np.floor(places * step) + np.arange(2)
        second = (places + 1 - rows[:, 1:] * (new / old)).astype(np.float32).clip(0) % 1
        weights = np.hstack([1 - second, second])
    else:
        (reach, weigh), centres = _FILTERS[mode], (places + 0.5) * step - 0.5
        rows = np.floor(centres) + np.arange(1 - reach, 1 + reach)
        weights = weigh(np.abs(rows - centres))
    return rows.clip(0, old - 1).astype(np.intp), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def interpolate(image: Array, height: int, width: int, mode: int) -> Array:
    """For bytes, LINEAR and NEAREST give OpenCV's pixels, and the others may differ from them by 1."""
    check_size(height, width)
    sizes = list(zip(image.shape, (height, width)))
    if image.shape[:2] == (height, width):
        return image
    if mode == Settings.LINEAR and image.dtype == np.uint8:
        return resize_bilinear(image, height, width)
    if mode == Settings.NEAREST:
        rows, columns = ((np.arange(new) * (1 / (new / old))).astype(np.intp) for old, new in sizes)
        return image[rows].take(columns, axis=1)
    shrinks = all(new <= old for old, new in sizes)
    result = resample_by_taps(image, *(_taps(old, new, mode, shrinks) for old, new in sizes))
    return np.rint(result, out=result).clip(0, 255, out=result).astype(np.uint8) if image.dtype == np.uint8 else result


def for_each_channel(values: Array, image: Array, field: str) -> Array:
    """The colour that a repeated field gives. Without values it is black."""
    channels = image.shape[2]
    require(len(values) in (0, 1, channels), f"there are {len(values)} {field}s for an image of {channels} channels")
    colour = np.broadcast_to(values if len(values) else 0.0, channels)
    return (np.rint(colour).clip(0, 255) if image.dtype == np.uint8 else colour).astype(image.dtype)


def on_canvas(image: Array, height: int, width: int, top: int, left: int, colour: Array) -> Array:
    """A larger image of one colour, with this one at a place in it."""
    check_size(height, width)
    canvas = np.empty((height, width, len(colour)), image.dtype)
    canvas[:] = np.tile(colour, (width, 1))
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


class Resizer:
    """As in SSD, `prob` has no effect: every image is resized."""

    def __init__(self, settings: Settings) -> None:
        require(settings.height and settings.width, "resize_param needs a height and a width")
        check_size(settings.height, settings.width)
        self._settings, self._size = settings, (settings.height, settings.width)
        self._modes = list(settings.interp_mode) or [Settings.LINEAR]
        self._pads = settings.resize_mode == Settings.FIT_LARGE_SIZE_AND_PAD
        self.varies = settings.resize_mode == Settings.FIT_SMALL_SIZE  # whether the size depends on the image's
        self.is_random = len(set(self._modes)) > 1
        scales = (settings.height_scale, settings.width_scale)
        self.unit = scales if self.varies and all(scales) else None  # the pixels that 1 stands for, in a box

    def _fitted(self, height: int, width: int) -> tuple[float, float]:
        """An image's size before rounding and padding. Single precision makes it round as SSD's does."""
        (new_height, new_width), aspect = np.array(self._size, np.float32), np.float32(width / height)
        if self._settings.resize_mode == Settings.WARP:
            return self._size
        if aspect > new_width / new_height if self._pads else aspect < new_width / new_height:
            return float(new_width / aspect), float(new_width)
        return float(new_height), float(aspect * new_height)

    def _frame(self, height: int, width: int) -> Array:
        """The box that an image takes in its padded copy."""
        padding = (1 - sides_of(*self._fitted(height, width)) / sides_of(*self._size)) / 2
        return np.abs(UNIT - padding)

    def _whole(self, height: int, width: int) -> tuple[int, ...]:
        return tuple(max(1, int(side)) for side in self._fitted(height, width))

    def new_size(self, height: int, width: int) -> tuple[int, ...]:
        return self._whole(height, width) if self.varies else self._size

    def resize(self, image: Array, random: np.random.Generator | None = None) -> Array:
        height, width = self._whole(*image.shape[:2])
        image = interpolate(image, height, width, self._modes[random.integers(len(self._modes)) if random else 0])
        if not self._pads:
            return image
        rows, columns = self._size[0] - height, self._size[1] - width
        if self._settings.pad_mode == Settings.CONSTANT:
            colour = for_each_channel(np.array(self._settings.pad_value), image, "pad_value")
            return on_canvas(image, *self._size, rows // 2, columns // 2, colour)
        margins = [(spare // 2, spare - spare // 2) for spare in (rows, columns, 0)]
        return np.pad(image, margins, "reflect" if self._settings.pad_mode == Settings.MIRRORED else "edge")

    def place(self, boxes: Array, height: int, width: int) -> Array:
        """Where the boxes of an image of this size lie once it is resized."""
        frame = self._frame(height, width) if self._pads else UNIT
        return (boxes.clip(0, 1).reshape(2, 2, -1) * (frame[2:] - frame[:2]) + frame[:2]).reshape(4, -1)

    def in_units(self, boxes: Array, crop: Array, height: int, width: int) -> Array:
        """Boxes in a crop of the resized image, in the units that `height_scale` and `width_scale` set."""
        if not self.unit:
            return boxes
        return (
            boxes * sides_of(*self._fitted(height, width)) * np.tile(crop[2:] - crop[:2], (2, 1)) / sides_of(*self.unit)
        )

    def in_pixels(self, boxes: Array, height: int, width: int) -> Array:
        """Boxes that were found in a resized image, in the pixels of the original."""
        if self.unit:
            return (boxes * sides_of(*self.unit)).clip(0, sides_of(height, width))
        return seen_from(self._frame(height, width) if self._pads else UNIT, boxes) * sides_of(height, width)
