"""Batches from a list of image files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from caffelite.blob import Array, Shape
from caffelite.data.images import check_size, decode_image, read_file, resize_bilinear
from caffelite.data.lists import ImageList
from caffelite.data.order import entries_from
from caffelite.data.stream import Batch, Cursor
from caffelite.data.transform import Transform
from caffelite.data.workers import Workers
from caffelite.errors import located, require
from caffelite.proto.caffe_pb2 import ImageDataParameter


def size_setting(settings: Any, prefix: str) -> tuple[int, int]:
    """The fields PREFIX_height and PREFIX_width, which are both 0 if they are not given."""
    size = getattr(settings, f"{prefix}_height"), getattr(settings, f"{prefix}_width")
    require(all(size) == any(size), f"give both {prefix}_height and {prefix}_width, or neither")
    if any(size):
        check_size(*size)
    return size


class ImageSource:
    def __init__(self, settings: ImageDataParameter, transform: Transform) -> None:
        self._settings, self._transform = settings, transform
        self._size = size_setting(settings, "new")
        self._list = ImageList(settings.source, settings.root_folder, sequences=True)

    def shapes(self) -> list[Shape]:
        with located(self._list.place(0)):
            return [self._transform.output_shape(self._load(0).shape), self._list.labels.shape[1:]]

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        workers = Workers()
        for entries in entries_from(cursor, len(self._list), self._settings.shuffle, self._settings.rand_skip):
            draws = self._transform.draws(cursor)
            images = self._gather(entries, draws, workers)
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
