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
IMAGE_SOURCES = ("Data", "ImageData")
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
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.float32)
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

    def __init__(self) -> None:
        self.text, self.source = "", ""
        self.arrays: list[Array] = []
        self.last_weighted = ""  # the name of the last layer that had weights
        self._settings: list[bytes] = []  # of the layers of the net that saved the weights

    def note(self, stored: Sequence[StoredLayer], source: str) -> None:
        """Take a weights file's record, if it has one. Otherwise an earlier file's stays."""
        for layer in stored:
            if layer.name == RECORD_LAYER and layer.blobs:
                codes, *self.arrays = (np.array(blob.values, np.float32) for blob in layer.blobs)
                self.text, self.source = codes.astype(np.uint8).tobytes().decode("ascii", "replace"), source
            elif layer.blobs:
                self.last_weighted = layer.name
        self._settings = [layer.settings for layer in stored]

    def current(self, copy: str) -> tuple[str, list[Array]]:
        """The JSON and the arrays. Weights without a record get the prototxt's `copy`, as their training left it."""
        return (self.text, self.arrays) if self.text else _as_trained(copy, [], _parsed(self._settings))

    def layers(self, messages: Iterable[LayerParameter] = ()) -> list[tuple[LayerParameter, list[Array]]]:
        """What to save after the layers of a net, which has these messages."""
        return [record_layer(*_as_trained(self.text, self.arrays, messages))] if self.text else []


def _parsed(settings: Sequence[bytes]) -> Iterator[LayerParameter]:
    for each in settings:
        with suppress(DecodeError):  # forks give some field numbers other meanings
            yield LayerParameter.FromString(each)


def _source_of(reader: str, messages: Iterable[LayerParameter]) -> LayerParameter | None:
    """The data layer whose images reach the layer named `reader` unchanged."""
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
        source, old_mean = _source_of(fields["first_layer"], messages), fields["mean"]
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
    fields["scale"] = shortest(transform.scale)
    # A database is in BGR too, unless it was made for this net, as keeping the net's own mean suggests.
    if source.type == "ImageData" or transform.mean_file or fields["mean"] != old_mean:
        fields["channel_order"] = "BGR"
    return record_text(fields), arrays
