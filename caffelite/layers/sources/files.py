"""Layers that read files on a thread of their own: Data, AnnotatedData, ImageData, WindowData and HDF5Data."""

from __future__ import annotations

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from caffelite.blob import BlobVec, checked_shape
from caffelite.data.datum_source import DatumSource
from caffelite.data.stream import Batch, Cursor, Prefetcher, Source
from caffelite.data.transform import BOX_FIELDS, CAFFE_FIELDS, IMAGE_FIELDS, Transform
from caffelite.errors import CaffeError, require
from caffelite.layers.base import MANY, EagerLayer, overwrite, register
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.log import log
from caffelite.support.seeds import new_seed

MAX_PREFETCH = 64
TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")  # which once stood among each source's settings


class StreamLayer(EagerLayer):
    """A layer whose tops are the next batch of an endless stream. Its cursor is all of its state."""

    bottom_count = (0, 0)

    def __init__(self, message: LayerParameter, batch_size: int) -> None:
        super().__init__(message)
        require(batch_size > 0, "batch_size must be set, and above 0")
        self.cursor = Cursor(new_seed(), batch_size)

    def get_state(self) -> Any:
        key = self.cursor.key
        return {"seed": self.cursor.seed, "position": self.cursor.position, "key": None if key is None else key.hex()}

    def set_state(self, state: Any) -> None:
        try:
            seed, position = operator.index(state["seed"]), operator.index(state["position"])
            key = None if state["key"] is None else bytes.fromhex(state["key"])
        except (LookupError, TypeError, ValueError):
            raise CaffeError(f'the saved state of the layer "{self.name}" is not that of a {self.type} layer') from None
        require(seed >= 0 and 0 <= position < 2**62, f'the saved state of the layer "{self.name}" is damaged')
        self.cursor = self.cursor._replace(seed=seed, position=position, key=key)

    def set_rank(self, rank: int, count: int) -> None:
        self.cursor = self.cursor._replace(rank=rank, ranks=count)


class FileLayer(StreamLayer, ABC):
    """Opens its source in `setup`, and begins to read ahead at the first forward pass."""

    top_count = (1, 2)
    prefetch = 2

    def __init__(self, message: LayerParameter, settings: Any) -> None:
        super().__init__(message, settings.batch_size)
        require(settings.source, "source must be set")
        self.settings = settings
        self._prefetcher: Prefetcher | None = None
        self._prefetched_from: Cursor | None = None

    @abstractmethod
    def open_source(self) -> Source:
        pass

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        self._source = self.open_source()
        for blob, shape in zip(top, self._source.shapes()):
            blob.reshape(self.cursor.batch_size, *shape)

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        # What was read ahead is useless after a restore, a change of rank, an interrupted pass or a fork.
        if self._prefetcher is None or self._prefetched_from != self.cursor or self._prefetcher.pid != os.getpid():
            self._prefetcher = Prefetcher(self._source.batches(self.cursor), self.prefetch)
        self._prefetched_from = None
        batch = self._prefetcher.take()
        self.write_tops(batch, top)
        self.cursor = self._prefetched_from = batch.next

    def write_tops(self, batch: Batch, top: BlobVec) -> None:
        for blob, values in zip(top, batch.arrays):
            overwrite(blob, values)

    def warn_of_ignored(self, settings: Any, fields: Iterable[str], proper_place: str) -> None:
        for field in filter(settings.HasField, fields):
            log.warning(f'Layer "{self.name}" ignores {field} where it stands, as in Caffe. Put it in {proper_place}.')


class TransformingLayer(FileLayer):
    """Its source gives cropped and mirrored pixels, which become floats on their way into the top."""

    transform: Transform
    transform_fields: tuple[str, ...] = IMAGE_FIELDS

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        self.warn_of_ignored(self.settings, TRANSFORM_FIELDS, "transform_param")
        self.transform = Transform(self.message.transform_param, self.phase, self.transform_fields)
        super().setup(bottom, top)

    def write_tops(self, batch: Batch, top: BlobVec) -> None:
        pixels, labels = batch.arrays
        if top[0].shape != pixels.shape:
            top[0].resize(checked_shape(pixels.shape))
        self.transform.normalize(pixels, batch.draws, top[0].values.overwrite(pixels.shape))
        if len(top) > 1:
            overwrite(top[1], labels)


@register("Data")
class Data(TransformingLayer):
    """Datums from an LMDB or LevelDB database, in the order of their keys or shuffled."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.data_param)
        self.prefetch = max(1, min(message.data_param.prefetch, MAX_PREFETCH))

    def open_source(self) -> Source:
        if self.settings.rand_skip:
            log.warning(f'Layer "{self.name}" ignores rand_skip, as in Caffe, where only ImageData takes it.')
        return DatumSource(self.settings.source, self.transform, self.settings.shuffle)


@register("AnnotatedData")
class AnnotatedData(Data):
    """SSD's images. The second top has a row for each object: image, label, instance, 4 corners, is difficult."""

    transform_fields = BOX_FIELDS

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        super().setup(bottom, top)
        for blob in top[1:]:
            blob.reshape(*((1, 1, self._boxes, 8) if self._boxes else (self.cursor.batch_size, 1, 1, 1)))

    def open_source(self) -> Source:
        from caffelite.data.annotated_source import AnnotatedSource

        source = AnnotatedSource(self.message, self.transform)
        self._boxes = source.first_boxes
        return source


@register("ImageData")
class ImageData(TransformingLayer):
    """Image files and their labels, from a list."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.image_data_param)

    def open_source(self) -> Source:
        from caffelite.data.image_source import ImageSource

        return ImageSource(self.settings, self.transform)


@register("WindowData")
class WindowData(FileLayer):
    """Random background and foreground regions of images, and their labels."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.window_data_param)

    def open_source(self) -> Source:
        from caffelite.data.window_source import WindowSource

        self.warn_of_ignored(self.settings, ["mean_file", "crop_size", "mirror"], "transform_param")
        self.warn_of_ignored(self.message.transform_param, ["scale"], "window_data_param")
        return WindowSource(self.settings, Transform(self.message.transform_param, self.phase, CAFFE_FIELDS))


@register("HDF5Data")
class HDF5Data(FileLayer):
    """Rows of the datasets that have the tops' names, from a list of HDF5 files."""

    top_count = (1, MANY)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.hdf5_data_param)
        require(not message.transform_param.ListFields(), "HDF5Data takes no transform_param; transform the files")

    def open_source(self) -> Source:
        from caffelite.data.hdf5_source import Hdf5Source

        return Hdf5Source(self.settings.source, list(self.message.top), self.settings.shuffle)
