"""A model's record of its preprocessing and its classes. `formats/record.py` says where it lies in the files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError, located, require
from caffelite.formats.prototxt import NetFile, write_prototxt
from caffelite.formats.record import RECORD_LAYER, CarriedRecord, record_comment, record_layer, record_text, shortest
from caffelite.formats.text import PathLike, read_text
from caffelite.formats.weights import read_weights, write_weights
from caffelite.net import Net, net_file
from caffelite.preprocessing import Preprocessing
from caffelite.proto.caffe_pb2 import NetParameter

VERSION = 1


@dataclass(frozen=True)
class Record:
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    labels: Sequence[str] | None = None
    credit: str = ""  # whose work the weights are, and under which licence


def read_labels(path: PathLike) -> list[str]:
    """One class on each line, in the order of the net's outputs."""
    return [line.strip() for line in read_text(path).rstrip().splitlines()]


def save_model(net: Net, model: PathLike, weights: PathLike, record: Record) -> None:
    """Write a deployed net's prototxt and its weights, both with the record."""
    require(net.inputs, f"{net.engine.file.source} has no Input layer; only a deployed net can keep a record")
    shape, images = net.blobs[net.inputs[0]].shape[1:], record.preprocessing
    require(len(shape) == 3, f'"{net.inputs[0]}" takes no images: each sample has the shape {shape}')
    images.placement(shape[1:], shape)  # refuses a resize that is smaller than the input
    layers = [layer for layer in net.engine.stored_layers() if layer[0].name != RECORD_LAYER]
    mean = images.whole_mean
    readers = (layer.name for layer in net.engine.file.message.layer if net.inputs[0] in layer.bottom)
    fields = {
        RECORD_LAYER: VERSION,
        "credit": record.credit,
        "size": shape[1:],
        "channel_order": "RGB" if images.rgb else "BGR",
        "mean": shortest(images.mean_for(shape).mean((1, 2), dtype=np.float64)),
        "scale": shortest(images.scale_for(shape)),
        "resize": None if images.resize is None else images.resize_for(shape),
        "interpolation": images.interpolation,
        "first_layer": next(readers, ""),
        "classifier": next((message.name for message, arrays in reversed(layers) if arrays), ""),
        "labels": None if record.labels is None else list(record.labels),
    }
    text = record_text(fields)
    write_weights(weights, net.name, [*layers, record_layer(text, [mean] if mean[0].size > 1 else [])])
    write_prototxt(net.engine.file.message, model, record_comment(text))


def record_of(net: Net) -> Record:
    """What a loaded net remembers, or Caffe's defaults if it has no record."""
    return _recalled(net.engine.file, net.engine.record) or Record()


def recall(model: PathLike | NetParameter | NetFile, weights: PathLike | bytes) -> Record | None:
    """The record in the weights, or else the prototxt's, or None."""
    file = net_file(model)
    carried = CarriedRecord(file.record, file.message.layer)
    carried.note(read_weights(weights), "the weights" if isinstance(weights, bytes) else str(weights))
    return _recalled(file, carried)


def _recalled(file: NetFile, carried: CarriedRecord) -> Record | None:
    text, arrays = carried.current()
    if not text:
        return None
    with located(carried.source if carried.text else file.source):
        try:
            return _decoded(json.loads(text), arrays, file, carried.last_weighted)
        except (ValueError, TypeError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CaffeError(f"the record of the preprocessing is damaged: {cause}") from None


def _decoded(fields: dict[str, Any], arrays: list[Array], file: NetFile, last_weighted: str) -> Record:
    require(fields[RECORD_LAYER] == VERSION, "the record of the preprocessing is from a newer caffelite; upgrade it")
    resize, scale, labels = fields["resize"], [float(value) for value in fields["scale"]], fields["labels"]
    mean = fields["mean"] if isinstance(fields["mean"], str) else [float(value) for value in fields["mean"]]
    preprocessing = Preprocessing(
        arrays[0] if arrays else mean,
        scale[0] if len(scale) == 1 else scale,
        {"RGB": True, "BGR": False}[fields["channel_order"]],
        resize if resize is None or isinstance(resize, int) else _pair(resize),
        fields["interpolation"],
        _pair(fields["size"]),
    )
    # The names belong to one layer's outputs. A net that has been given another classifier has other classes.
    classifier = fields["classifier"]
    applies = classifier == last_weighted and classifier in ("", *(layer.name for layer in file.message.layer))
    return Record(preprocessing, list(map(str, labels)) if labels and applies else None, str(fields["credit"]))


def _pair(values: Sequence[int]) -> tuple[int, int]:
    height, width = map(int, values)
    require(min(height, width) > 0, f"the record of the preprocessing has the size {height} x {width}")
    return height, width
