"""Batches of images and their masks, which are resized, cropped and mirrored together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.images import decode_image, read_file, resize_bilinear
from caffelite.data.lists import FileList
from caffelite.data.order import entries_from
from caffelite.data.resizing import interpolate
from caffelite.data.stream import Batch, Cursor
from caffelite.data.transform import Transform, describe_shape
from caffelite.data.workers import Workers
from caffelite.errors import located, require
from caffelite.proto.caffe_pb2 import ResizeParameter

NEAREST = ResizeParameter.NEAREST  # any other interpolation would make up labels
Size = tuple[int, int]  # height and width; zeros where a setting is not given


@dataclass
class MaskSettings:
    color: bool
    shuffle: bool
    rand_skip: int
    size: Size  # that files are resized to first
    crop: Size
    random_crop: bool
    mirror: bool
    scales: tuple[float, ...] = ()  # each record is resized by one of these
    padding_label: int | None = None  # for what a crop takes outside the image. Without one, that is an error
    mask_divisor: int = 1  # masks are this many times smaller than their images


class MaskSource:
    """`masks` is a list of files, or one label for all of each image's pixels. `transform` has only mean and scale."""

    def __init__(self, images: FileList, masks: FileList | Array, settings: MaskSettings, transform: Transform) -> None:
        self._images, self._masks, self._settings, self._transform = images, masks, settings, transform

    def shapes(self) -> list[Shape]:
        return [array.shape for array in self._record((0, 0))]

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        workers = Workers()
        for entries in entries_from(cursor, len(self._images), self._settings.shuffle, self._settings.rand_skip):
            records = workers.map(self._record, list(zip(entries, cursor.draws().tolist())))
            for entry, (image, *_) in zip(entries, records):
                require(
                    image.shape == records[0][0].shape,
                    f"{self._images.place(entry)}: the image is {describe_shape(image.shape)}, but another in its "
                    f"batch is {describe_shape(records[0][0].shape)}; resize or crop them, or use batch_size: 1",
                )
            cursor = cursor.advanced()
            yield Batch(tuple(map(np.stack, zip(*records))), cursor)

    def _read(self, entry: int) -> tuple[Array, Array]:
        """The image and the mask as (height, width, channels)."""
        size, divisor = self._settings.size, self._settings.mask_divisor
        with located(self._images.place(entry)):
            image = decode_image(read_file(self._images.file(entry)), self._settings.color)
        image = resize_bilinear(image, *size) if any(size) else image
        wanted = image.shape[0] // divisor, image.shape[1] // divisor
        if not isinstance(self._masks, FileList):
            return image, np.full((*wanted, 1), self._masks[entry], np.float32)
        with located(self._masks.place(entry)):
            mask = decode_image(read_file(self._masks.file(entry)), color=False, is_mask=True)
            mask = interpolate(mask, *wanted, NEAREST) if any(size) else mask
            found = describe_shape(mask.shape[:2])
            require(mask.shape[:2] == wanted, f"the mask is {found}, but its image needs {describe_shape(wanted)}")
        return image, mask

    def _record(self, entry_and_draw: tuple[int, int]) -> tuple[Array, Array, Array]:
        """A record's part of each top: the image, the mask, and the image's size as far as the top holds it."""
        (entry, draw), settings = entry_and_draw, self._settings
        (image, mask), random = self._read(entry), np.random.default_rng(draw)
        unscaled = image.shape[:2]
        with located(self._images.place(entry)):
            if settings.scales:
                scale = np.float32(random.choice(settings.scales))
                height, width = (int(np.float32(side) * scale) for side in image.shape[:2])
                image, mask = resize_bilinear(image, height, width), interpolate(mask, height, width, NEAREST)
            if any(settings.crop):
                window = self._window(image.shape[:2], random)
                image, mask = image[window], mask[window]
            mirrors = settings.mirror and bool(random.integers(2))
            image, mask = (each.transpose(2, 0, 1)[..., :: -1 if mirrors else 1] for each in (image, mask))
            values = np.empty(self._transform.output_shape(image.shape), np.float32)
        self._transform.normalize(image[None], None, values[None])
        if any(settings.crop) and values.shape[1:] != settings.crop:
            rows, columns = np.subtract(settings.crop, values.shape[1:])
            widths = (0, 0), (0, rows), (columns, 0) if mirrors else (0, columns)
            values = np.pad(values, widths)  # 0 stands for the mean
            mask = np.pad(mask.astype(np.float32), widths, constant_values=settings.padding_label or 0)
        return values, mask, np.minimum(unscaled, values.shape[1:]).reshape(1, 1, 2)

    def _window(self, size: Size, random: np.random.Generator) -> tuple[slice, ...]:
        settings, room = self._settings, np.subtract(size, self._settings.crop)
        require(
            room.min() >= 0 or settings.padding_label is not None,
            f"the crop is {describe_shape(settings.crop)}, but the image is only {describe_shape(size)}",
        )
        room = room.clip(0)
        starts = random.integers(room + 1) if settings.random_crop else room // 2
        return tuple(slice(start, start + length) for start, length in zip(starts, settings.crop))
