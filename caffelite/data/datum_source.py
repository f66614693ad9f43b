"""Batches from a database of Datums."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.data.database import open_database, record_name
from caffelite.data.datum import RawLayout, datum_image, parse_datum
from caffelite.data.stream import Batch, Cursor
from caffelite.data.transform import Transform
from caffelite.data.workers import Workers
from caffelite.errors import located


class DatumSource:
    def __init__(self, path: str, transform: Transform) -> None:
        self._path, self._transform = path, transform
        self._folder = os.path.abspath(path)
        self._database = open_database(path)
        key, record = self._database.first()
        with located(record_name(path, key)):
            self._shape = transform.output_shape(datum_image(parse_datum(record), transform.color).shape)
        self._layout = RawLayout(record)
        self._pid = os.getpid()

    def shapes(self) -> list[Shape]:
        return [self._shape, ()]

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        database = self._database if os.getpid() == self._pid else open_database(self._folder)
        workers = Workers()
        for keys, records, last_key in database.shares(cursor.key, cursor.span, cursor.rank, cursor.ranks):
            draws = self._transform.draws(cursor)
            if unpacked := self._layout.unpack(records):
                arrays = self._transform.cut(unpacked[0], draws), unpacked[1]
            else:
                arrays = self._parse(keys, records, draws, workers)
            cursor = cursor.advanced(last_key)
            yield Batch(arrays, cursor, draws)

    def _parse(
        self, keys: list[bytes], records: list[bytes], draws: Array | None, workers: Workers
    ) -> tuple[Array, Array]:
        labels = np.empty(len(records), np.float32)

        def load(item: int) -> Array:
            datum = parse_datum(records[item])
            labels[item] = datum.label
            return datum_image(datum, self._transform.color)

        def name(item: int) -> str:
            return record_name(self._path, keys[item])

        return self._transform.gather(load, name, len(records), draws, workers), labels
