"""Protobuf's binary format at the speed of copying memory.

Packed floats have the wire form of `bytes`. Reading uses slim twins of Caffe's messages that declare them so, and that
leave out every field whose number a fork may have reused. Writing streams each array between hand-made field headers.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError, Message

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.formats.atomic import atomic_path
from caffelite.formats.kinds import HDF5_SIGNATURE, HEAD_BYTES, Kind, identify, wrong_kind
from caffelite.formats.skim import LENGTH_DELIMITED, Blocks, skim, varint
from caffelite.formats.text import PathLike, open_input
from caffelite.proto import caffe_pb2

Piece = bytes | Array  # an array stands for its values as little-endian float32

MAX_MESSAGE_BYTES = 2**31 - 1
WRITE_BYTES = 2**23

_SLIM_FIELDS = {
    "BlobShape": "dim",
    "BlobProto": "num channels height width shape data diff double_data double_diff raw_data_type raw_data",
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


def _slim_type(name: str) -> Any:
    return _POOL.FindMessageTypeByName(f"caffe.{name}")


def slim_message(name: str, data: bytes) -> Any:
    return message_factory.GetMessageClass(_slim_type(name)).FromString(data)


def is_hdf5(source: PathLike | bytes) -> bool:
    if isinstance(source, bytes):
        return source.startswith(HDF5_SIGNATURE)
    if not os.path.isfile(source):  # looking into a pipe would use its bytes up
        return False
    with open_input(source) as file:
        return file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE


def source_name(source: PathLike | bytes) -> str:
    return "the buffer" if isinstance(source, bytes) else str(source)


def read_slim(
    source: PathLike | bytes, name: str, expected: Kind, evidence: Iterable[str], blocks: Blocks | None = None
) -> Any:
    """Parse a file as the slim twin of the named message, in which one of the `evidence` fields must be set.

    If `blocks` is given, large blobs' values go there instead of into the message.
    """
    with _seekable(source) as (file, size):
        found = identify(file.read(HEAD_BYTES))
        file.seek(0)
        data = file.read(size) if blocks is None else skim(file, size, _slim_type(name), blocks)
    try:
        message = slim_message(name, data)
    except DecodeError:
        raise wrong_kind(source_name(source), found, expected) from None
    # Protobuf reads many a foreign message without complaint.
    foreign = found is not expected and found in (Kind.WEIGHTS, Kind.STATE, Kind.BLOB)
    if foreign or not {field.name for field, _ in message.ListFields()}.intersection(evidence):
        raise wrong_kind(source_name(source), found, expected)
    return message


@contextmanager
def _seekable(source: PathLike | bytes) -> Iterator[tuple[Any, int]]:
    """A file, and its size."""
    if not isinstance(source, bytes):
        with open_input(source) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_MESSAGE_BYTES:
                raise CaffeError(f"{source} has {size:,} bytes; Caffe's binary format holds under 2 GiB")
            if os.path.isfile(source):
                yield file, size
                return
            source = file.read(MAX_MESSAGE_BYTES)
    yield io.BytesIO(source), len(source)


def encoded_size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else 4 * piece.size for piece in pieces)


def nested(owner: type[Message], field: str, pieces: list[Piece]) -> list[Piece]:
    """The pieces as the value of one of the owner's fields."""
    tag = owner.DESCRIPTOR.fields_by_name[field].number << 3 | LENGTH_DELIMITED
    return [varint(tag) + varint(encoded_size(pieces)), *pieces]


def piece_bytes(piece: Piece) -> bytes | memoryview:
    return piece if isinstance(piece, bytes) else np.ascontiguousarray(piece, "<f4").reshape(-1).data


def write_pieces(path: PathLike, pieces: list[Piece]) -> None:
    if (size := encoded_size(pieces)) > MAX_MESSAGE_BYTES:
        raise CaffeError(f"{path} would have {size:,} bytes, but Caffe's binary format holds under 2 GiB; use HDF5")
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        for piece in pieces:
            data = np.frombuffer(piece_bytes(piece), np.uint8)
            for start in range(0, len(data), WRITE_BYTES):
                if file.write(data[start : start + WRITE_BYTES].data) == WRITE_BYTES:
                    _start_write_back(file)


def _start_write_back(file: io.BufferedWriter) -> None:
    """Set the disk to work on the last part while the next is copied, which shortens the wait for the final sync."""
    if hasattr(os, "posix_fadvise") and file.seekable():
        os.posix_fadvise(file.fileno(), max(0, file.tell() - WRITE_BYTES), WRITE_BYTES, os.POSIX_FADV_DONTNEED)
