"""Packing listed images into a database."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data import images
from caffelite.data.datum import image_record
from caffelite.data.lists import ImageList
from caffelite.data.transform import describe_shape
from caffelite.data.workers import Workers
from caffelite.data.writer import MAX_KEY_BYTES, DatabaseWriter
from caffelite.errors import CaffeError, located
from caffelite.proto.caffe_pb2 import Datum
from caffelite.support.log import log
from caffelite.support.progress import track
from caffelite.support.seeds import new_seed

LOG_EVERY = 1000


class Entries(Protocol):
    def __len__(self) -> int: ...

    def name(self, index: int) -> str: ...

    def place(self, index: int) -> str: ...


@dataclass(frozen=True)
class Packing:
    """How an image file becomes a Datum."""

    color: bool = True
    size: tuple[int, int] | None = None  # height and width
    encoded: bool = False
    encoding: str = ""  # for an encoded Datum; by default, that of the file's extension
    min_dim: int = 0  # an image grows until its shorter side has this many pixels,
    max_dim: int = 0  # or shrinks until its longer side has this many

    def __post_init__(self) -> None:
        if self.size:
            images.check_size(*self.size)
        if self.encoding:
            images.encoding_format(self.encoding)

    def _new_size(self, height: int, width: int) -> tuple[int, int]:
        factor = max(1, self.min_dim / min(height, width))
        if 0 < self.max_dim < int(factor * max(height, width)):
            factor = self.max_dim / max(height, width)
        return self.size or (max(1, round(height * factor)), max(1, round(width * factor)))

    def read(self, file: str) -> tuple[Array, bytes | None, Shape]:
        """The image as (channels, height, width), its encoding if one is wanted, and its size in the file."""
        data = images.read_file(file)
        original = images.decode_image(data, self.color)
        image = images.resize_bilinear(original, *self._new_size(*original.shape[:2]))
        encoding = self.encoding or os.path.splitext(file)[1]
        if self.encoded and (
            self.size or image is not original or not images.is_encoded_as(data, encoding, self.color)
        ):
            data = images.encode_image(image, encoding)
        return image.transpose(2, 0, 1), data if self.encoded else None, original.shape[:2]

    def record(self, file: str, label: int) -> tuple[bytes, Shape]:
        """The serialised Datum, and the shape of its image."""
        planes, data, _ = self.read(file)
        if data is None:
            return image_record(np.ascontiguousarray(planes), label), planes.shape
        return Datum(data=data, label=label, encoded=True).SerializeToString(), planes.shape


def pack_images(
    entries: ImageList, writer: DatabaseWriter, packing: Packing, shuffle: bool = False, check_size: bool = False
) -> None:
    def record(entry: int) -> tuple[bytes, Shape]:
        return packing.record(entries.file(entry), int(entries.labels[entry]))

    pack_entries(entries, record, writer, shuffle, check_size)


def pack_entries(
    entries: Entries,
    make_record: Callable[[int], tuple[bytes, Shape]],
    writer: DatabaseWriter,
    shuffle: bool,
    check_size: bool,
    expects_sizes: bool = False,
) -> list[int]:
    """Returns the entries in the database's order. Images of several sizes get a warning, unless it `expects_sizes`."""

    def pack(entry: int) -> tuple[bytes, Shape]:
        with located(entries.place(entry)):
            return make_record(entry)

    order = np.random.default_rng(new_seed()).permutation(len(entries)) if shuffle else np.arange(len(entries))
    digits = max(8, len(str(len(order))))
    first_shape, sizes_differ = None, expects_sizes and not check_size
    for number, (record, shape) in enumerate(track(Workers().stream(pack, order), "Packing", len(order))):
        first_shape = first_shape or shape
        if shape != first_shape and not sizes_differ:
            sizes_differ = True
            found = (
                f"{entries.place(order[number])}: the image is {describe_shape(shape)}, "
                f"but the first is {describe_shape(first_shape)}; pass --resize_height and --resize_width"
            )
            if check_size:
                raise CaffeError(found)
            log.warning(f"{found}, or read the database with a crop_size or with batch_size: 1.")
        writer.put(f"{number:0{digits}}_{entries.name(order[number])}".encode()[:MAX_KEY_BYTES], record)
        if (number + 1) % LOG_EVERY == 0 or number + 1 == len(order):
            log.info(f"Processed {number + 1} files.")
    return order.tolist()
