"""Packing listed images into a database."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from caffelite.blob import Shape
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


@dataclass(frozen=True)
class Packing:
    """How an image file becomes a Datum."""

    color: bool = True
    size: tuple[int, int] | None = None  # height and width
    encoded: bool = False
    encoding: str = ""  # for an encoded Datum; by default, that of the file's extension

    def __post_init__(self) -> None:
        if self.size:
            images.check_size(*self.size)
        if self.encoding:
            images.encoding_format(self.encoding)

    def record(self, file: str, label: int) -> tuple[bytes, Shape]:
        """The serialised Datum, and the shape of its image."""
        data = images.read_file(file)
        image = images.decode_image(data, self.color)
        if self.size:
            image = images.resize_bilinear(image, *self.size)
        planes = image.transpose(2, 0, 1)
        if not self.encoded:
            return image_record(np.ascontiguousarray(planes), label), planes.shape
        encoding = self.encoding or os.path.splitext(file)[1]
        if self.size or not images.is_encoded_as(data, encoding, self.color):
            data = images.encode_image(image, encoding)
        return Datum(data=data, label=label, encoded=True).SerializeToString(), planes.shape


def pack_images(
    entries: ImageList, writer: DatabaseWriter, packing: Packing, shuffle: bool = False, check_size: bool = False
) -> None:
    def pack(entry: int) -> tuple[bytes, Shape]:
        with located(entries.place(entry)):
            return packing.record(entries.file(entry), int(entries.labels[entry]))

    order = np.random.default_rng(new_seed()).permutation(len(entries)) if shuffle else np.arange(len(entries))
    digits = max(8, len(str(len(order))))
    first_shape, sizes_differ = None, False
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
