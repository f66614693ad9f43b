"""Protobuf's binary format at the speed of copying memory.

Packed floats have the wire form of `bytes`. Reading uses slim twins of Caffe's messages that declare them so, and that
leave out every field whose number a fork may have reused. Writing streams each array between hand-made field headers.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from caffelite.errors import CaffeError
from caffelite.formats.atomic import atomic_path
from caffelite.formats.kinds import HDF5_SIGNATURE, HEAD_BYTES, Kind, identify, wrong_kind
from caffelite.formats.text import PathLike, open_input
from caffelite.proto import caffe_pb2

Array = NDArray[Any]
Piece = bytes | Array  # an array stands for its values as little-endian float32

MAX_MESSAGE_BYTES = 2**31 - 1
_LENGTH_DELIMITED = 2

_SLIM_FIELDS = {
    "BlobShape": "dim",
    "BlobProto": "num channels height width shape data double_data raw_data_type raw_data",
    "V0LayerParameter": "name blobs",
    "V1LayerParameter": "name blobs layer",
    "LayerParameter": "name blobs",
    "NetParameter": "layer layers",
    "SolverState": "iter learned_net history current_step resume_state",
}


def _slim_pool() -> descriptor_pool.DescriptorPool:
    full = FileDescriptorProto.FromString(caffe_pb2.DESCRIPTOR.serialized_pb)
    slim = FileDescriptorProto(name="slim.proto", package=full.package)
    as_bytes = (FieldDescriptorProto.TYPE_FLOAT, FieldDescriptorProto.TYPE_DOUBLE, FieldDescriptorProto.TYPE_STRING)
    for message in full.message_type:
        if message.name in _SLIM_FIELDS:
            fields = [field for field in message.field if field.name in _SLIM_FIELDS[message.name].split()]
            for field in slim.message_type.add(name=message.name, field=fields, enum_type=message.enum_type).field:
                if field.type in as_bytes:
                    field.type = FieldDescriptorProto.TYPE_BYTES
                    field.ClearField("options")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(slim.SerializeToString())
    return pool


_POOL = _slim_pool()


def slim_message(name: str, data: bytes) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"caffe.{name}")).FromString(data)


def is_hdf5(source: PathLike | bytes) -> bool:
    if isinstance(source, bytes):
        return source.startswith(HDF5_SIGNATURE)
    if not os.path.isfile(source):  # looking into a pipe would use its bytes up
        return False
    with open_input(source) as file:
        return file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE


def source_name(source: PathLike | bytes) -> str:
    return "the buffer" if isinstance(source, bytes) else str(source)


def read_slim(source: PathLike | bytes, name: str, expected: Kind, evidence: Iterable[str]) -> Any:
    """Parse a file as the slim twin of the named message, in which one of the `evidence` fields must be set."""
    data = source if isinstance(source, bytes) else _read_bytes(source)
    found = identify(data[:HEAD_BYTES])
    try:
        message = slim_message(name, data)
    except DecodeError:
        raise wrong_kind(source_name(source), found, expected) from None
    # Protobuf reads many a foreign message without complaint.
    foreign = found is not expected and found in (Kind.WEIGHTS, Kind.STATE, Kind.BLOB)
    if foreign or not {field.name for field, _ in message.ListFields()}.intersection(evidence):
        raise wrong_kind(source_name(source), found, expected)
    return message


def _read_bytes(path: PathLike) -> bytes:
    with open_input(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_MESSAGE_BYTES:
            raise CaffeError(f"{path} has {size:,} bytes; Caffe's binary format holds under 2 GiB")
        return file.read(size if os.path.isfile(path) else MAX_MESSAGE_BYTES)


def encoded_size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else 4 * piece.size for piece in pieces)


def nested(owner: type[Message], field: str, pieces: list[Piece]) -> list[Piece]:
    """The pieces as the value of one of the owner's fields."""
    tag = owner.DESCRIPTOR.fields_by_name[field].number << 3 | _LENGTH_DELIMITED
    return [_varint(tag) + _varint(encoded_size(pieces)), *pieces]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def piece_bytes(piece: Piece) -> bytes | memoryview:
    return piece if isinstance(piece, bytes) else np.ascontiguousarray(piece, "<f4").reshape(-1).data


def write_pieces(path: PathLike, pieces: list[Piece]) -> None:
    if (size := encoded_size(pieces)) > MAX_MESSAGE_BYTES:
        raise CaffeError(f"{path} would have {size:,} bytes, but Caffe's binary format holds under 2 GiB; use HDF5")
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        file.writelines(map(piece_bytes, pieces))
