"""Where a model's record of its preprocessing lies, in files that Caffe still loads.

Weights hold it as one more layer, which no net has and every reader therefore skips. Its first blob is JSON, a byte in
each value, and its second a mean image, if there is one. A prototxt ends with a copy of the JSON, as comments.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from caffelite.blob import Array
from caffelite.formats.blobs import read_blob
from caffelite.formats.weights import StoredLayer
from caffelite.proto.caffe_pb2 import LayerParameter

RECORD_LAYER = "caffelite.record"
IMAGE_SOURCES = ("Data", "AnnotatedData", "ImageData", "WindowData", "ImageSegData", "DenseImageData")
COMMENT_MARK = "#:"
COMMENT_HEADING = (
    "# How images become this net's input, and its classes. The weights hold the same record, and theirs comes first.\n"
    "# This copy serves weights that have none, such as Caffe's snapshots.\n"
)


def record_text(fields: dict[str, Any]) -> str:
    """JSON with a line for each setting and each label."""
    lines = (f'"{name}": {json.dumps(value, indent=2 if name == "labels" else None)}' for name, value in fields.items())
    return "{" + ",\n".join(lines) + "}"


def shortest(values: Any) -> list[float]:
    """Numbers that print with no more digits than float32 needs."""
    return [float(str(value)) for value in np.ravel(values).astype(np.float32)]


def record_layer(text: str, arrays: Sequence[Array] = ()) -> tuple[LayerParameter, list[Array]]:
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.float32)
    return LayerParameter(name=RECORD_LAYER, type="Parameter"), [codes, *arrays]


def record_comment(text: str) -> str:
    return f"\n{COMMENT_HEADING}" + "".join(f"{COMMENT_MARK} {line}\n" for line in text.splitlines())


def record_in_comments(prototxt: str) -> str:
    """The JSON, or nothing. It must open with the record's name, since other comments may have the mark too."""
    prototxt = prototxt.replace("\r", "\n")
    found = re.search(rf'(?m)^[ \t]*{COMMENT_MARK} *\{{"{re.escape(RECORD_LAYER)}"', prototxt)
    lines = re.findall(rf"(?m)^[ \t]*{COMMENT_MARK}(.*)", prototxt[found.start() :]) if found else []
    return "\n".join(lines)


class CarriedRecord:
    """The record that came with a net's weights. It is saved with them again, so it outlives further training."""

    def __init__(self, copy: str, messages: Sequence[LayerParameter]) -> None:
        """For a prototxt with these layers, and with this `copy` of the record in its comments."""
        self.text, self.source = "", ""
        self.arrays: list[Array] = []
        self.last_weighted = ""  # the name of the last layer that had weights
        self._copy, self._messages = copy, messages
        self._settings: list[bytes] = []  # of the layers of the net that saved the weights, if they have no record

    def note(self, stored: Sequence[StoredLayer], source: str) -> None:
        """Take a weights file's record, if it has one. Otherwise an earlier file's stays."""
        weighted = {layer.name: layer for layer in stored if layer.blobs}
        record = weighted.pop(RECORD_LAYER, None)
        if record:
            codes, *self.arrays = (np.array(blob.values, np.float32) for blob in record.blobs)
            self.text, self.source = codes.astype(np.uint8).tobytes().decode("ascii", "replace"), source
        self._settings = [] if record else [layer.settings for layer in stored]
        # Caffe's HDF5 files keep no order.
        has_order = record or any(layer.slots is None for layer in stored)
        names = [layer.name for layer in (stored if has_order else self._messages)]
        self.last_weighted = next((name for name in reversed(names) if name in weighted), self.last_weighted)

    def current(self) -> tuple[str, list[Array]]:
        """The JSON and the arrays. Weights without a record get the one at hand, as their training left it."""
        return _as_trained(self.text or self._copy, self.arrays, _parsed(self._settings))

    def layers(self, messages: Iterable[LayerParameter]) -> list[tuple[LayerParameter, list[Array]]]:
        """What to save after the layers of a net, which has these messages. A copy that still holds needs no saving."""
        text, arrays = _as_trained(*self.current(), messages)
        return [record_layer(text, arrays)] if self.text or text != self._copy else []


def _parsed(settings: Sequence[bytes]) -> Iterator[LayerParameter]:
    for each in settings:
        with suppress(DecodeError):  # forks give some field numbers other meanings
            yield LayerParameter.FromString(each)


def _source_of(reader: str, messages: Sequence[LayerParameter]) -> LayerParameter | None:
    """The data layer whose images reach the layer named `reader` unchanged, or else the one that took its place."""
    if all(message.name != reader for message in messages):
        reader = next((each.name for each in messages if each.type in ("Convolution", "InnerProduct")), reader)
    makers: dict[str, LayerParameter | None] = {}
    for message in messages:
        maker = makers.get(message.bottom[0]) if message.bottom else None
        if message.name == reader:
            return maker if maker is not None and maker.type in IMAGE_SOURCES else None
        makers.update(dict.fromkeys(message.top, maker if message.type == "Split" else message))
    return None


def _as_trained(text: str, arrays: list[Array], messages: Iterable[LayerParameter]) -> tuple[str, list[Array]]:
    """Weights that learn from a data layer come to expect its mean, scale and channel order."""
    try:
        fields = json.loads(text)
        source = _source_of(fields["first_layer"], list(messages))
    except (ValueError, TypeError, KeyError):
        return text, arrays  # whoever uses the record reports the damage
    if source is None:
        return text, arrays
    transform = source.transform_param
    if not transform.mean_file:
        fields["mean"], arrays = shortest(transform.mean_value or [0]), []
    elif os.path.isfile(transform.mean_file):
        arrays = [read_blob(transform.mean_file)]
    else:
        fields["mean"], arrays = transform.mean_file, []
    fields["scale"], fields["channel_order"] = shortest(transform.scale), "BGR"  # as converters write databases too
    return record_text(fields), arrays
