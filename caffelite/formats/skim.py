"""Lifts the large blocks of floats out of a binary message, reading each straight into memory that a blob can keep.

Protobuf alone holds the file and its own copy at once, and copies each block again to hand it over. For 235 MB of
weights, skimming takes 0.02 s of CPU time instead of 0.33 s, and the process peaks at 304 MiB instead of 528 MiB.
"""

from __future__ import annotations

import os
from io import BufferedIOBase

from google.protobuf.descriptor import Descriptor

from caffelite.blob import Array, aligned_zeros

Blocks = dict[bytes, Array]  # by the random token that stands in each one's place

VARINT, LENGTH_DELIMITED = 0, 2
LARGE_BYTES = 2**16
BYTES_PER_FIELD = 2**10  # where fields are denser than this, protobuf is the faster reader
_MAX_VARINT_BYTES = 10


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def _read_varint(file: BufferedIOBase) -> int | None:
    value = 0
    for place in range(_MAX_VARINT_BYTES):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * place
        if byte[0] < 0x80:
            return value
    return None


def skim(file: BufferedIOBase, size: int, message: Descriptor, blocks: Blocks) -> bytes:
    """The next `size` bytes, with a token for each block. Anything unusual or damaged is left for protobuf to judge."""
    parts, copied = [], file.tell()
    end = copied + size
    for _ in range(size // BYTES_PER_FIELD):
        start, tag, length = file.tell(), _read_varint(file), _read_varint(file)
        if tag is None or length is None or tag & 7 not in (VARINT, LENGTH_DELIMITED):
            break
        body = file.tell()
        stop = body if tag & 7 == VARINT else body + length
        if stop > end:
            break
        field = message.fields_by_number.get(tag >> 3) if stop - body >= LARGE_BYTES else None
        if field and (field.message_type or (field.full_name == "caffe.BlobProto.data" and length % 4 == 0)):
            file.seek(copied)
            parts.append(file.read(start - copied))
            file.seek(body)
            if field.message_type:
                value = skim(file, length, field.message_type, blocks)
            else:
                value, floats = os.urandom(16), aligned_zeros(length // 4)
                blocks[value] = floats[: file.readinto(floats.data) // 4]
            parts += [varint(tag), varint(len(value)), value]
            copied = stop
        file.seek(stop)
    file.seek(copied)
    return b"".join([*parts, file.read(end - copied)])
