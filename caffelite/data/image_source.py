"""Batches from a list of image files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.images import check_size, decode_image, read_file, resize_bilinear
from caffelite.data.lists import ImageList
from caffelite.data.stream import Batch, Cursor
from caffelite.data.transform import Transform
from caffelite.data.workers import Workers
from caffelite.errors import located, require
from caffelite.proto.caffe_pb2 import ImageDataParameter

_SKIP, _SHUFFLE = range(2)


class ImageSource:
    def __init__(self, settings: ImageDataParameter, transform: Transform) -> None:
        self._settings, self._transform = settings, transform
        self._size = (settings.new_height, settings.new_width)
        require(all(self._size) == any(self._size), "give both new_height and new_width, or neither")
        if any(self._size):
            check_size(*self._size)
        self._list = ImageList(settings.source, settings.root_folder)

    def shapes(self) -> list[Shape]:
        with located(self._list.place(0)):
            return [self._transform.output_shape(self._load(0).shape), ()]

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        @lru_cache(1)
        def order(epoch: int) -> Array:
            return cursor.generator(_SHUFFLE, epoch).permutation(len(self._list))

        workers = Workers()
        skip = cursor.generator(_SKIP).integers(max(1, self._settings.rand_skip))
        while True:
            epochs, entries = np.divmod(cursor.numbers() + skip, len(self._list))
            if self._settings.shuffle:
                entries = np.array([order(epoch)[entry] for epoch, entry in zip(epochs.tolist(), entries)])
            draws = self._transform.draws(cursor)
            images = self._gather(entries.tolist(), draws, workers)
            cursor = cursor.advanced()
            yield Batch((images, self._list.labels[entries]), cursor, draws)

    def _gather(self, entries: list[int], draws: Array | None, workers: Workers) -> Array:
        return self._transform.gather(
            lambda item: self._load(entries[item]),
            lambda item: self._list.place(entries[item]),
            len(entries),
            draws,
            workers,
        )

    def _load(self, entry: int) -> Array:
        image = decode_image(read_file(self._list.file(entry)), self._settings.is_color)
        return (resize_bilinear(image, *self._size) if any(self._size) else image).transpose(2, 0, 1)
