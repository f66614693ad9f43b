"""Opening HDF5 files, and the groups of numbered arrays that weights and solver state keep in them."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError, located, require
from caffelite.formats.atomic import atomic_path
from caffelite.formats.blobs import as_float32, check_shape
from caffelite.formats.kinds import Kind, wrong_kind
from caffelite.formats.text import PathLike
from caffelite.formats.wire import source_name

MAX_COMPRESSION = 1100  # deflate cannot do better, so a dataset that claims more is not really in the file
OPEN_OPTIONS: list[dict[str, bool]] = [{}, {"locking": True}, {"swmr": True}, {"swmr": True, "locking": False}]


def open_to_read(path: PathLike) -> Any:
    """HDF5 opens a file that the script has open too only with the same options, which it does not disclose."""
    import h5py

    for options in OPEN_OPTIONS:
        with suppress(OSError):
            return h5py.File(path, "r", **options)
    return h5py.File(path, "r", locking=False)  # which also suits a file that another process has locked


@contextmanager
def reading(source: PathLike | bytes, expected: Kind) -> Iterator[Any]:
    import h5py

    name = source_name(source)
    try:
        with h5py.File(io.BytesIO(source), "r") if isinstance(source, bytes) else open_to_read(source) as file:
            has_weights = isinstance(file.get("data"), h5py.Group)
            found = Kind.STATE if "history" in file else Kind.WEIGHTS if has_weights else Kind.HDF5
            if found is not expected:
                raise wrong_kind(name, found, expected)
            with located(name):
                yield file
    except CaffeError:
        raise
    except Exception as error:  # h5py reports damage as any of a dozen built-in exceptions
        raise wrong_kind(name, expected, expected) from error


@contextmanager
def writing(path: PathLike) -> Iterator[Any]:
    import h5py

    # Through a Python file, a full disk is an ordinary OSError.
    with atomic_path(path) as temporary, open(temporary, "wb+") as stream, h5py.File(stream, "w") as file:
        yield file


def read_dataset(dataset: Any, kinds: str) -> Array:
    """The values of a dataset whose dtype is of one of these NumPy kinds."""
    check_shape(dataset.shape)
    require(dataset.dtype.kind in kinds, f"{dataset.name} holds values of the wrong type, {dataset.dtype}")
    stored = 0 if dataset.external else min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
    require(dataset.nbytes <= MAX_COMPRESSION * stored, f"the values of {dataset.name} are not in the file")
    return np.asarray(dataset[()])


def read_numbered(group: Any) -> dict[int, Array]:
    """The datasets named 0, 1, ... of a group, in order."""
    import h5py

    keys = sorted((key for key in group if key.isdecimal() and isinstance(group[key], h5py.Dataset)), key=int)
    return {int(key): as_float32(read_dataset(group[key], "fiu")) for key in keys}


def write_numbered(group: Any, arrays: Iterable[Array]) -> None:
    for index, array in enumerate(arrays):
        group[str(index)] = np.asarray(array, np.float32)


def c_string(text: bytes) -> Array:
    """Caffe reads a string of fixed length, and expects its terminator to be stored."""
    return np.array(text, f"S{len(text) + 1}")
