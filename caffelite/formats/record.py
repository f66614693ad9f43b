"""Where a model's record of its preprocessing lies, in files that Caffe still loads.

Weights hold it as one more layer, which no net has and every reader therefore skips. Its first blob is JSON, a byte in
each value, and its second a mean image, if there is one. A prototxt ends with a copy of the JSON, as comments.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array
from caffelite.formats.weights import StoredLayer
from caffelite.proto.caffe_pb2 import LayerParameter

RECORD_LAYER = "caffelite.record"
COMMENT_MARK = "#:"
COMMENT_HEADING = (
    "# How images become this net's input, and its classes. The weights hold the same record, and theirs comes first.\n"
    "# This copy serves weights that have none, such as Caffe's snapshots.\n"
)


def record_layer(text: str, arrays: Sequence[Array] = ()) -> tuple[LayerParameter, list[Array]]:
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.float32)
    return LayerParameter(name=RECORD_LAYER, type="Parameter"), [codes, *arrays]


def record_comment(text: str) -> str:
    return f"\n{COMMENT_HEADING}" + "".join(f"{COMMENT_MARK} {line}\n" for line in text.splitlines())


def record_in_comments(prototxt: str) -> str:
    """The JSON, or nothing. It must open with the record's name, since other comments may have the mark too."""
    found = re.search(rf'(?m)^[ \t]*{COMMENT_MARK} *\{{"{re.escape(RECORD_LAYER)}"', prototxt)
    lines = re.findall(rf"(?m)^[ \t]*{COMMENT_MARK}(.*)", prototxt[found.start() :]) if found else []
    return "\n".join(lines)


class CarriedRecord:
    """The record that came with a net's weights. It is saved with them again, so it outlives further training."""

    def __init__(self) -> None:
        self.text, self.source = "", ""
        self.arrays: list[Array] = []
        self.last_weighted = ""  # the name of the last layer that had weights

    def note(self, stored: Sequence[StoredLayer], source: str) -> None:
        for layer in stored:
            if layer.name == RECORD_LAYER and layer.blobs:
                codes, *self.arrays = (np.array(blob.values, np.float32) for blob in layer.blobs)
                self.text, self.source = codes.astype(np.uint8).tobytes().decode("ascii", "replace"), source
            elif layer.blobs:
                self.last_weighted = layer.name

    def layers(self) -> list[tuple[LayerParameter, list[Array]]]:
        return [record_layer(self.text, self.arrays)] if self.text else []
