"""Batches from a database of Datums."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.database import open_database, record_name
from caffelite.data.datum import RawLayout, datum_image, parse_datum
from caffelite.data.lists import label_axes
from caffelite.data.order import records_from
from caffelite.data.stream import Batch, Cursor
from caffelite.data.transform import Transform
from caffelite.data.workers import Workers
from caffelite.errors import located, require
from caffelite.proto.caffe_pb2 import AnnotatedDatum, Datum, DatumLabels

_ANNOTATED_START = AnnotatedDatum(datum=Datum()).SerializeToString()[:1]


def _labels(record: bytes) -> list[int]:
    """caffe_ocr repeats a Datum's label for each letter of a text."""
    return list(DatumLabels.FromString(record).label)


class DatumSource:
    def __init__(self, path: str, transform: Transform, shuffle: bool = False) -> None:
        self._path, self._transform, self._shuffle = path, transform, shuffle
        self._folder = os.path.abspath(path)
        self._database = open_database(path)
        key, record = self._database.first()
        with located(record_name(path, key)):
            self._shape = transform.output_shape(datum_image(self._datum(record), transform.color).shape)
        self._first, self._label_count = record, len(_labels(record))
        self._pid = os.getpid()

    @cached_property
    def _layout(self) -> RawLayout:
        return RawLayout(self._first)

    def _datum(self, record: bytes) -> Datum:
        require(
            record[:1] != _ANNOTATED_START, "the record holds an image with boxes, which needs an AnnotatedData layer"
        )
        return parse_datum(record)

    def _draws(self, cursor: Cursor) -> Array | None:
        return self._transform.draws(cursor)

    def shapes(self) -> list[Shape]:
        return [self._shape, label_axes(self._label_count)]

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        database = self._database if os.getpid() == self._pid else open_database(self._folder)
        workers = Workers()
        for keys, records, last_key in records_from(cursor, database, self._shuffle):
            draws = self._draws(cursor)
            arrays = self._arrays(keys, records, draws, workers)
            cursor = cursor.advanced(last_key)
            yield Batch(arrays, cursor, draws)

    def _arrays(self, keys: list[bytes], records: list[bytes], draws: Array | None, pool: Workers) -> tuple[Array, ...]:
        if not self._transform.resizer and self._label_count < 2 and (unpacked := self._layout.unpack(records)):
            return self._transform.cut(unpacked[0], draws), unpacked[1]
        labels = np.empty((len(records), *label_axes(self._label_count)), np.float32)

        def load(item: int) -> Array:
            datum = parse_datum(records[item])
            if self._label_count > 1:
                own = _labels(records[item])
                require(len(own) == self._label_count, f"it has {len(own)} labels, and the first {self._label_count}")
                labels[item, :, 0, 0] = own
            else:
                labels[item] = datum.label
            return datum_image(datum, self._transform.color)

        def name(item: int) -> str:
            return record_name(self._path, keys[item])

        return self._transform.gather(load, name, len(records), draws, pool), labels
