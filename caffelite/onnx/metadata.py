"""What the export notes in a file's metadata, so that the import can restore it. Each value is JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import onnx

from caffelite.blob import Shape
from caffelite.errors import CaffeError
from caffelite.methods.record import Record
from caffelite.preprocessing import Preprocessing

INPUT_SHAPES = "caffelite.input_shapes"  # the sizes that the prototxt gave the dynamic axes
RECORD = "caffelite.record"


def note(model: onnx.ModelProto, shapes: Mapping[str, Shape], record: Record) -> None:
    model.metadata_props.add(key=INPUT_SHAPES, value=json.dumps(shapes))
    if record.preprocessing.size:  # which every stored record has
        images = replace(record.preprocessing, mean=record.preprocessing.whole_mean)
        fields = asdict(replace(record, preprocessing=images))
        model.metadata_props.add(key=RECORD, value=json.dumps(fields, default=np.ndarray.tolist))


def noted(model: onnx.ModelProto) -> tuple[dict[str, list[int]], Record | None]:
    texts = {own.key: own.value for own in model.metadata_props}
    try:
        shapes = {name: list(map(int, own)) for name, own in json.loads(texts.get(INPUT_SHAPES, "{}")).items()}
        return shapes, _record(json.loads(texts[RECORD])) if RECORD in texts else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CaffeError(f"caffelite's entries in its metadata are damaged: {error}") from None


def _record(fields: dict[str, Any]) -> Record:
    images = fields["preprocessing"] | {"mean": np.array(fields["preprocessing"]["mean"], np.float32)}  # never a path
    settings: dict[str, Any] = {name: tuple(own) if isinstance(own, list) else own for name, own in images.items()}
    return Record(Preprocessing(**settings), fields["labels"], fields["credit"])
