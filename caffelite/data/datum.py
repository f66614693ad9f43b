"""Datums, the records of Caffe's databases, to and from arrays of (channels, height, width)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter

import numpy as np
from google.protobuf.message import DecodeError

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.proto.caffe_pb2 import Datum

# On the wire, each value of float_data is its field's tag and four bytes. NumPy converts those in bulk.
_WIRE_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])
_FLOAT_TAG = Datum(float_data=[0]).SerializeToString()[0]
_MAX_TAIL = len(Datum(label=-1, encoded=False).SerializeToString())


def parse_datum(record: bytes) -> Datum:
    try:
        return Datum.FromString(record)
    except DecodeError:
        raise CaffeError("the record is not a Datum") from None


def datum_image(datum: Datum, color: bool | None = None) -> Array:
    """The values of a raw, float or encoded Datum. `color` applies to an encoded one, as in `decode_image`."""
    data = datum.data
    if datum.encoded:
        from caffelite.data.images import decode_image

        return decode_image(data, color).transpose(2, 0, 1)
    shape = (datum.channels, datum.height, datum.width)
    values = np.frombuffer(data, np.uint8) if data else _float_data(datum)
    if min(shape) < 1 or math.prod(shape) != len(values):
        raise CaffeError(f"the Datum holds {len(values)} values, but its channels, height and width are {shape}")
    return values.reshape(shape)


def _float_data(datum: Datum) -> Array:
    floats = Datum()
    floats.CopyFrom(datum)
    floats.DiscardUnknownFields()
    for field in ("channels", "height", "width", "data", "label", "encoded"):
        floats.ClearField(field)
    return np.frombuffer(floats.SerializeToString(), _WIRE_FLOAT)["value"]


def image_record(image: Array, label: int | None = None) -> bytes:
    """A serialised Datum, which holds bytes for a uint8 array of (channels, height, width) and floats for others."""
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, label=label)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
        return datum.SerializeToString()
    floats = np.empty(image.size, _WIRE_FLOAT)
    floats["tag"], floats["value"] = _FLOAT_TAG, image.ravel()
    return datum.SerializeToString() + floats.tobytes()


class RawLayout:
    """Where the pixels lie in one raw Datum. Records that begin alike are sliced in bulk instead of parsed."""

    def __init__(self, record: bytes) -> None:
        datum = parse_datum(record)
        self.shape = (datum.channels, datum.height, datum.width)
        self._size = len(datum.data)
        self._is_raw = not datum.encoded and min(self.shape) > 0 and self._size == math.prod(self.shape)
        usual = Datum(channels=datum.channels, height=datum.height, width=datum.width, data=datum.data)
        self._head = usual.SerializeToString()[: -self._size]

    def unpack(self, records: Sequence[bytes]) -> tuple[Array, Array] | None:
        """The images and labels, or None unless every record is this head, its pixels and at most a label."""
        count, start = len(records), len(self._head)
        end, lengths = start + self._size, set(map(len, records))
        if not self._is_raw or min(lengths) < end or max(lengths) > end + _MAX_TAIL:
            return None
        if len(lengths) == 1 and end not in lengths:
            rows = np.frombuffer(b"".join(records), np.uint8).reshape(count, -1)
            tails = rows[:, end:].view(f"V{rows.shape[1] - end}").ravel().tolist()
        else:  # larger labels take more bytes
            rows = np.frombuffer(b"".join(map(itemgetter(slice(end)), records)), np.uint8).reshape(count, -1)
            tails = list(map(itemgetter(slice(end, None)), records))
        labels = list(map(_tail_label, tails))
        if None in labels or rows[:, :start].tobytes() != self._head * count:
            return None
        return rows[:, start:end].reshape(count, *self.shape), np.array(labels, np.float32)


@lru_cache(2**15)
def _tail_label(tail: bytes) -> float | None:
    try:
        datum = Datum.FromString(tail)
    except DecodeError:
        return None
    only_label = {field.name for field, _ in datum.ListFields()} <= {"label", "encoded"}
    return float(datum.label) if only_label and not datum.encoded else None
