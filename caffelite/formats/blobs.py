"""Arrays as BlobProto messages and .binaryproto files."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike

from caffelite.blob import MAX_AXES, MAX_COUNT, Array
from caffelite.errors import CaffeError, located, require
from caffelite.formats.kinds import Kind
from caffelite.formats.skim import Blocks
from caffelite.formats.text import PathLike
from caffelite.formats.wire import Piece, nested, piece_bytes, read_slim, slim_message, write_pieces
from caffelite.proto.caffe_pb2 import BlobProto

_LEGACY_AXES = ("num", "channels", "height", "width")
_RAW_TYPES = {BlobProto.DOUBLE: "<f8", BlobProto.FLOAT: "<f4", BlobProto.FLOAT16: "<f2"}


@dataclass(frozen=True)
class StoredBlob:
    """Float32 values from a file, perhaps read-only. A legacy blob has four axes, whatever its layer's are."""

    values: Array
    legacy: bool
    is_aligned: bool = False  # whether the values have memory of their own, from `aligned_zeros`
    diff: Array | None = None  # which `snapshot_diff` adds

    def fits(self, shape: Iterable[int]) -> bool:
        wanted = tuple(shape)
        return self.values.shape == ((1,) * (4 - len(wanted)) + wanted if self.legacy else wanted)


def read_blob(path: PathLike) -> Array:
    slim = read_slim(path, "BlobProto", Kind.BLOB, evidence=("shape", *_LEGACY_AXES))
    with located(str(path)):
        return stored_blob(slim).values.copy()


def write_blob(path: PathLike, array: ArrayLike) -> None:
    """Four axes are written as num, channels, height and width, which scripts expect of a mean file."""
    values = np.asarray(array)
    if values.ndim == len(_LEGACY_AXES):
        sizes = BlobProto(num=values.shape[0], channels=values.shape[1], height=values.shape[2], width=values.shape[3])
        write_pieces(path, [sizes.SerializeToString(), *nested(BlobProto, "data", [values])])
    else:
        write_pieces(path, blob_pieces(values))


def blob_to_array(blob: BlobProto) -> Array:
    return stored_blob(slim_message("BlobProto", blob.SerializeToString())).values.copy()


def array_to_blob(array: ArrayLike, diff: ArrayLike | None = None) -> BlobProto:
    pieces = blob_pieces(np.asarray(array), None if diff is None else np.asarray(diff))
    return BlobProto.FromString(b"".join(map(piece_bytes, pieces)))


def blob_pieces(array: Array, diff: Array | None = None) -> list[Piece]:
    pieces = nested(BlobProto, "data", [array])
    if diff is not None:
        require(diff.size == array.size, f"the diff has shape {diff.shape}, but the data has {array.shape}")
        pieces += nested(BlobProto, "diff", [diff])
    return [*pieces, BlobProto(shape={"dim": array.shape}).SerializeToString()]


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) > MAX_COUNT:
        raise CaffeError(f"a blob has the impossible shape {shape[: MAX_AXES + 1]}; the file is damaged")


def as_float32(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):  # as in C, a double beyond the range becomes infinite
        return values.astype(np.float32, copy=False)


def stored_blob(slim: Any, blocks: Blocks | None = None) -> StoredBlob:
    """The values of a slim BlobProto, which may be among the blocks that were lifted out of its file."""
    legacy = any(map(slim.HasField, _LEGACY_AXES))
    shape = tuple(getattr(slim, axis) for axis in _LEGACY_AXES) if legacy else tuple(slim.shape.dim)
    check_shape(shape)
    count = math.prod(shape)
    if blocks:
        if len(slim.data) == 1 and (block := blocks.get(slim.data[0])) is not None and block.size == count:
            return StoredBlob(block.reshape(shape), legacy, is_aligned=True, diff=_diff(slim, count))
        slim.data[:] = [bytes(blocks[part].data) if part in blocks else part for part in slim.data]
    values = _values(slim)
    if values.size != count:
        values = _values(_repacked(slim))
    require(values.size == count, f"a blob of shape {shape} holds {values.size:,} values; the file is damaged")
    return StoredBlob(as_float32(values).reshape(shape), legacy, diff=_diff(slim, count))


def _diff(slim: Any, count: int) -> Array | None:
    """Flat. One of the wrong size is passed over, since the values are of use without it."""
    block, dtype = (b"".join(slim.diff), "<f4") if slim.diff else (b"".join(slim.double_diff), "<f8")
    return as_float32(np.frombuffer(block, dtype)) if 0 < len(block) == count * np.dtype(dtype).itemsize else None


def _values(slim: Any) -> Array:
    if slim.data:
        block, dtype = b"".join(slim.data), "<f4"
    elif slim.double_data:
        block, dtype = b"".join(slim.double_data), "<f8"
    else:
        require(slim.raw_data_type in _RAW_TYPES, "a blob holds integers; only floating-point weights can be loaded")
        block, dtype = slim.raw_data, _RAW_TYPES[slim.raw_data_type]
    require(len(block) % np.dtype(dtype).itemsize == 0, "a blob ends in the middle of a number; the file is damaged")
    return np.frombuffer(block, dtype)


def _repacked(slim: Any) -> Any:
    """Writers may also give each float a field of its own. The full message reads that, and writes them packed."""
    try:
        return slim_message("BlobProto", BlobProto.FromString(slim.SerializeToString()).SerializeToString())
    except DecodeError:
        return slim
