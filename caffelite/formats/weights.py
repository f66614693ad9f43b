"""Weights files, in protobuf's binary format or HDF5. Only layers' names and blobs are read: forks agree on those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from caffelite.blob import Array
from caffelite.errors import located
from caffelite.formats import hdf5
from caffelite.formats.blobs import StoredBlob, blob_pieces, stored_blob
from caffelite.formats.kinds import Kind
from caffelite.formats.skim import Blocks
from caffelite.formats.text import PathLike
from caffelite.formats.wire import (
    MAX_MESSAGE_BYTES,
    Piece,
    encoded_size,
    is_hdf5,
    nested,
    read_slim,
    source_name,
    write_pieces,
)
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

__all__ = [
    "MAX_MESSAGE_BYTES",
    "StoredBlob",
    "StoredLayer",
    "read_weights",
    "weights_size",
    "write_weights",
    "write_weights_hdf5",
]

Layers = Sequence[tuple[LayerParameter, Sequence[Array]]]
Diffs = Sequence[Sequence[Array]] | None


@dataclass(frozen=True)
class StoredLayer:
    name: str
    blobs: list[StoredBlob]
    # Which of its layer's parameters each blob is. Set only for HDF5, where Caffe leaves out those that are shared.
    slots: list[int] | None = None
    settings: bytes = b""  # the rest of its LayerParameter, unparsed; HDF5 and the V1 form give none


def read_weights(source: PathLike | bytes) -> list[StoredLayer]:
    """Every layer of the file, in order, also those that have no blobs or repeat a name."""
    if is_hdf5(source):
        return _read_hdf5(source)
    blocks: Blocks = {}
    net = read_slim(source, "NetParameter", Kind.WEIGHTS, evidence=("layer", "layers"), blocks=blocks)
    layers = []
    for layer in (*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)):
        name = layer.name.decode(errors="replace")
        with located(f'{source_name(source)}: layer "{name}"'):
            blobs = [stored_blob(blob, blocks) for blob in layer.blobs]
        layer.ClearField("blobs")
        layers.append(StoredLayer(name, blobs, settings=layer.SerializeToString() if net.layer else b""))
    return layers


def write_weights(path: PathLike, net_name: str, layers: Layers, diffs: Diffs = None) -> None:
    write_pieces(path, _net_pieces(net_name, layers, diffs))


def weights_size(layers: Layers, diffs: Diffs = None, net_name: str = "") -> int:
    """The bytes that write_weights would write, to compare with MAX_MESSAGE_BYTES. No value is read."""
    return encoded_size(_net_pieces(net_name, layers, diffs))


def _net_pieces(net_name: str, layers: Layers, diffs: Diffs) -> list[Piece]:
    pieces: list[Piece] = [NetParameter(name=net_name).SerializeToString()]
    for index, (message, arrays) in enumerate(layers):
        settings = LayerParameter()
        settings.CopyFrom(message)
        settings.ClearField("blobs")
        layer: list[Piece] = [settings.SerializePartialToString()]
        for slot, array in enumerate(arrays):
            layer += nested(LayerParameter, "blobs", blob_pieces(array, diffs[index][slot] if diffs else None))
        pieces += nested(NetParameter, "layer", layer)
    return pieces


def write_weights_hdf5(path: PathLike, net_name: str, layers: Layers, diffs: Diffs = None) -> None:
    """Groups /data/LAYER hold the blobs. Attributes keep the order, and names that cannot be a group's."""
    # Of several layers with one name, Caffe looks up the last.
    owners = {message.name: index for index, (message, arrays) in enumerate(layers) if arrays}
    with hdf5.writing(path) as file:
        file.attrs["name"] = hdf5.c_string(net_name.encode())
        data = file.create_group("data")
        for index, (message, arrays) in enumerate(layers):
            if not arrays:
                continue
            key = message.name
            if owners[key] != index or key in ("", ".") or "/" in key or "\0" in key:
                key = f"{quote(key, safe='')}#{index}"
                while key in owners:
                    key += "#"
            group = data.create_group(key)
            group.attrs.update(name=hdf5.c_string(message.name.encode()), index=index)
            hdf5.write_numbered(group, arrays)
            if diffs:
                hdf5.write_numbered(file.create_group(f"diff/{key}"), diffs[index])


def _read_hdf5(source: PathLike | bytes) -> list[StoredLayer]:
    found: list[tuple[int, StoredLayer]] = []

    def visit(key: str, item: Any) -> None:
        if hasattr(item, "keys"):  # a group; other writers nest them where a name has a slash
            arrays = hdf5.read_numbered(item)
            name = item.attrs["name"].decode(errors="replace") if "index" in item.attrs else str(key)
            layer = StoredLayer(name, [StoredBlob(array, legacy=False) for array in arrays.values()], list(arrays))
            found.append((int(item.attrs.get("index", 0)), layer))

    with hdf5.reading(source, Kind.WEIGHTS) as file:
        file["data"].visititems(visit)
    return [layer for _, layer in sorted(found, key=lambda entry: entry[0])]
