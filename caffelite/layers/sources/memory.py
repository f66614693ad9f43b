"""Data layers that read no files: MemoryData and DummyData."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array, BlobVec, checked_shape
from caffelite.errors import CaffeError, require
from caffelite.layers.base import MANY, overwrite, register
from caffelite.layers.fillers import Filler
from caffelite.layers.sources.files import StreamLayer
from caffelite.proto.caffe_pb2 import FillerParameter, LayerParameter
from caffelite.support.log import log

Setting = TypeVar("Setting")


@register("MemoryData")
class MemoryData(StreamLayer):
    """Goes round the arrays that a script hands over. They are not copied, so the script may refill them."""

    top_count = (2, 2)

    def __init__(self, message: LayerParameter) -> None:
        settings = message.memory_data_param
        super().__init__(message, settings.batch_size)
        self.sample_shape = (settings.channels, settings.height, settings.width)
        require(all(self.sample_shape), "channels, height and width must be set, and above 0")
        self._arrays: tuple[Array, Array] | None = None

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        top[0].reshape(self.cursor.batch_size, *self.sample_shape)
        top[1].reshape(self.cursor.batch_size)

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Start on other samples. The first arrays take up a restored position instead."""
        data, labels = _numbers(data, "data"), _numbers(labels, "labels")
        shape, batch_size = self.sample_shape, self.cursor.batch_size
        require(data.shape[1:] == shape, f"the data has the shape {data.shape}, but each sample must have {shape}")
        count = len(data)
        require(count and count % batch_size == 0, f"{count} samples do not make whole batches of {batch_size}")
        is_one_each = labels.shape[:1] == (count,) and labels.size == count
        require(is_one_each, f"the labels have the shape {labels.shape}, but there must be one for each of {count}")
        if self._arrays is not None:
            self.cursor = self.cursor._replace(position=0)
        elif self.message.transform_param.ListFields():
            log.warning(f'Layer "{self.name}" does not apply transform_param to arrays, as in Caffe.')
        self._arrays = data, labels.reshape(count, 1, 1, 1)

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        if self._arrays is None:
            raise CaffeError("MemoryData has no arrays yet; call net.set_input_arrays(data, labels) first")
        cursor, count = self.cursor, len(self._arrays[0])
        start = cursor.position % count
        wraps = start + cursor.span > count
        rows = cursor.numbers() % count if wraps else slice(start + cursor.rank, start + cursor.span, cursor.ranks)
        for blob, array in zip(top, self._arrays):
            overwrite(blob, array[rows])
        self.cursor = cursor.advanced()


def _numbers(values: ArrayLike, name: str) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise CaffeError(f"the {name} must be an array: {error}") from error
    require(array.dtype.kind in "fiub", f"the {name} must hold real numbers, not {array.dtype}")
    return array


@register("DummyData")
class DummyData(StreamLayer):
    """Tops from fillers. Constant ones are filled once, so scripts may write to them; others at every pass."""

    top_count = (1, MANY)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, batch_size=1)
        settings, count = message.dummy_data_param, len(message.top)
        legacy = {field: getattr(settings, field) for field in ("num", "channels", "height", "width")}
        if any(legacy.values()):
            require(not settings.shape, "give shape, or num, channels, height and width, but not both")
            shapes = list(zip(*(_for_each_top(sizes, count, field) for field, sizes in legacy.items())))
        else:
            shapes = [tuple(shape.dim) for shape in _for_each_top(settings.shape, count, "shape")]
        self._shapes = [checked_shape(shape) for shape in shapes]
        fillers = _for_each_top(settings.data_filler or [FillerParameter()], count, "data_filler")
        self._fillers = [Filler(filler, shape) for filler, shape in zip(fillers, self._shapes)]

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        for blob, shape, filler in zip(top, self._shapes, self._fillers):
            blob.reshape(shape)
            if filler.message.type == "constant":
                blob.values.defer(filler, blob.shape)

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        cursor = self.cursor
        for index, (blob, filler) in enumerate(zip(top, self._fillers)):
            if filler.message.type == "constant":
                continue
            filler.seed = cursor.seed + index  # the cursor's seed is the one that a snapshot restores
            if cursor.ranks == 1 or not blob.shape:
                filler(blob.data, cursor.position)
            else:
                all_ranks = np.empty((cursor.ranks * blob.shape[0], *blob.shape[1:]), np.float32)
                filler(all_ranks, cursor.position)
                overwrite(blob, all_ranks[cursor.rank :: cursor.ranks])
        self.cursor = cursor._replace(position=cursor.position + 1)


def _for_each_top(given: Sequence[Setting], count: int, field: str) -> list[Setting]:
    require(
        len(given) in (1, count), f"give {field} once, or once for each of the {count} tops, not {len(given)} times"
    )
    return list(given) * (count // len(given))
