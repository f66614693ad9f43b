"""Batches of image regions, warped to one size, as R-CNN trains on them."""

from __future__ import annotations

import math
import os
from array import array
from collections.abc import Iterator
from functools import cache

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.images import decode_image, read_file, resize_bilinear
from caffelite.data.lists import as_prefix, filled_lines, unquoted, whole_number
from caffelite.data.stream import Batch, Cursor
from caffelite.data.transform import Transform, describe_shape
from caffelite.data.workers import Workers
from caffelite.errors import CaffeError, located, require
from caffelite.proto.caffe_pb2 import WindowDataParameter


class _WindowFile:
    """For each image: `# index`, its path, `channels height width count`, and `label overlap x1 y1 x2 y2` each.

    A row of `background` or `foreground` is the line, the image's number, the label and the four corners.
    """

    def __init__(self, settings: WindowDataParameter) -> None:
        self._source, self._lines = settings.source, filled_lines(settings.source)
        self._line = 0
        self._words: list[str] = []  # the rest of the line, backwards
        self.files: list[str] = []
        prefix, background, foreground = as_prefix(settings.root_folder), array("i"), array("i")
        for number, text in self._lines:
            self._line = number
            self._require(text.startswith("#"), f'an image must begin with "# index", not {text[:200]!r}')
            file = prefix + unquoted(self._next_line())
            self._require(os.path.isfile(file), f"{file} does not exist")
            self.channels, _, _, count = (self._integer() for _ in range(4))
            self._require(self.channels in (1, 3), f"an image has 1 or 3 channels, not {self.channels}")
            for _ in range(count):
                label, overlap = self._integer(), self._overlap()
                x1, y1, x2, y2 = (self._integer() for _ in range(4))
                self._require(x1 <= x2 and y1 <= y2, "the window ends before it begins")
                if overlap >= settings.fg_threshold:
                    self._require(label > 0, f"a foreground window's label must be above 0, not {label}")
                    foreground.extend((self._line, len(self.files), label, x1, y1, x2, y2))
                elif overlap < settings.bg_threshold:
                    background.extend((self._line, len(self.files), 0, x1, y1, x2, y2))
            self._require(not self._words, "the line has too many numbers")
            self.files.append(file)
        require(self.files, f"{self._source}: the file names no images")
        self.background, self.foreground = (np.array(rows).reshape(-1, 7) for rows in (background, foreground))

    def _require(self, condition: object, message: str) -> None:
        if not condition:
            raise CaffeError(f"{self._source}:{self._line}: {message}")

    def _next_line(self) -> str:
        self._line, text = next(self._lines, (self._line, ""))
        self._require(text, "the file ends in the middle of an image")
        return text

    def _word(self) -> str:
        self._words = self._words or self._next_line().split()[::-1]
        return self._words.pop()

    def _integer(self) -> int:
        word = self._word()
        if (value := whole_number(word)) is None:
            raise CaffeError(f"{self._source}:{self._line}: {word[:200]!r} is not a whole number")
        return value

    def _overlap(self) -> float:
        word = self._word()
        try:
            return array("f", [float(word)])[0]  # rounded like the thresholds, so that equal values compare equal
        except ValueError:
            raise CaffeError(f"{self._source}:{self._line}: the overlap {word[:200]!r} is not a number") from None


class WindowSource:
    def __init__(self, settings: WindowDataParameter, transform: Transform) -> None:
        self._settings, self._mirror, self._size = settings, transform.mirror, transform.crop
        size, mode, fraction = transform.crop, settings.crop_mode, settings.fg_fraction
        require(size > 0, "transform_param needs a crop_size, to which the windows are warped")
        require(2 * settings.context_pad < size, f"context_pad must be less than half of crop_size, {size}")
        require(mode in ("warp", "square"), f'crop_mode is "{mode}"; it must be "warp" or "square"')
        require(0 <= fraction <= 1, f"fg_fraction is {fraction:g}; it must be from 0 to 1")
        self._windows = _WindowFile(settings)
        self._mean = self._centred_mean(transform)
        self._read_file = cache(read_file) if settings.cache_images else read_file
        self._background_count(settings.batch_size)

    def shapes(self) -> list[Shape]:
        return [(self._windows.channels, self._size, self._size), ()]

    def _centred_mean(self, transform: Transform) -> Array:
        shape, mean = self.shapes()[0], transform.mean_image
        if mean is None:
            transform.output_shape(shape)
            mean = transform.mean_values if len(transform.mean_values) else np.zeros(1, np.float32)
            return np.broadcast_to(mean, shape)
        margin = max(0, mean.shape[2] - self._size) // 2
        centre = mean[:, margin : margin + self._size, margin : margin + self._size]
        found = f"the mean in {transform.mean_file} is {describe_shape(mean.shape)}"
        require(centre.shape == shape, f"{found}, which does not cover a window of {describe_shape(shape)}")
        return centre

    def _background_count(self, span: int) -> int:
        """How many of a batch's windows are background. They come first."""
        count = span - int(np.float32(span) * np.float32(self._settings.fg_fraction))
        lacks = f"{self._settings.source}: no window's overlap"
        require(count == 0 or len(self._windows.background), f"{lacks} is below bg_threshold")
        require(count == span or len(self._windows.foreground), f"{lacks} reaches fg_threshold")
        return count

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        workers, backgrounds = Workers(), self._background_count(cursor.span)
        while True:
            chosen = []
            for slot, draw in zip(cursor.numbers() - cursor.position, cursor.draws().tolist()):
                windows = self._windows.background if slot < backgrounds else self._windows.foreground
                chosen.append((windows[(draw >> 1) % len(windows)].tolist(), self._mirror and draw & 1 == 1))
            images = np.array(workers.map(lambda choice: self._warp(*choice), chosen))
            cursor = cursor.advanced()
            yield Batch((images, np.array([window[2] for window, _ in chosen])), cursor)

    def _warp(self, window: list[int], mirror: bool) -> Array:
        line, image_number, _, x1, y1, x2, y2 = window
        file = self._windows.files[image_number]
        with located(f"{self._settings.source}:{line}: {file}"):
            image = decode_image(self._read_file(file), self._windows.channels == 3)
            longer_side = max(x2 - x1, y2 - y1) + 1
            rows, out_rows = self._fit(y1, y2, longer_side, image.shape[0], mirror=False)
            columns, out_columns = self._fit(x1, x2, longer_side, image.shape[1], mirror)
        warped = np.zeros(self._mean.shape, np.float32)  # what lies outside the image stays at the mean
        inside = warped[:, out_rows, out_columns]
        if inside.size:
            pixels = resize_bilinear(image[rows, columns], *inside.shape[1:]).transpose(2, 0, 1)
            np.subtract(pixels[..., ::-1] if mirror else pixels, self._mean[:, out_rows, out_columns], out=inside)
            inside *= np.float32(self._settings.scale)
        return warped

    def _fit(self, first: int, last: int, longer_side: int, extent: int, mirror: bool) -> tuple[slice, slice]:
        """On one axis, the part of the image that the window and its context cover, and where it lands."""
        single, size, square = np.float32, self._size, self._settings.crop_mode == "square"
        if square or self._settings.context_pad:  # in float32, since the rounding decides which pixels are taken
            half = single(last - first + 1) / single(2)
            centre = single(first) + half
            growth = single(size) / single(size - 2 * self._settings.context_pad)
            reach = (single(longer_side) / single(2) if square else half) * growth
            first, last = _rounded(centre - reach), _rounded(centre + reach)
        start, stop = max(first, 0), min(last + 1, extent)
        require(start < stop, "the window lies outside the image")
        zoom = single(size) / single(last + 1 - first)
        margin = _rounded(single(last + 1 - stop if mirror else start - first) * zoom)
        return slice(start, stop), slice(margin, margin + _rounded(single(stop - start) * zoom))


def _rounded(value: np.floating) -> int:
    """Halves go away from zero."""
    return int(float(value) + math.copysign(0.5, value))
