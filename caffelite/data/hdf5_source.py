"""Batches from a list of HDF5 files, of which one window of rows is in memory at a time.

A shuffled epoch takes the files in a random order. A file that fits one window has its rows in a random order, as in
Caffe. A larger one is cut into blocks; each window is a random choice of blocks, with their rows in a random order.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import h5py
import numpy as np

from caffelite.blob import Array, Shape, checked_shape
from caffelite.data.lists import filled_lines, unquoted
from caffelite.data.stream import Batch, Cursor
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.formats.hdf5 import open_to_read

WINDOW_BYTES = 2**27
BLOCK_BYTES = 2**18

_FILES, _BLOCKS, _ROWS = range(3)


class _File(NamedTuple):
    place: str
    path: str
    rows: int
    block_rows: int


class Hdf5Source:
    def __init__(self, list_path: str, names: Sequence[str], shuffle: bool) -> None:
        self._names, self._shuffle = names, shuffle
        self._shapes: list[Shape] = []
        is_data = os.path.isfile(list_path) and h5py.is_hdf5(list_path)
        require(not is_data, f"{list_path} is an HDF5 file; source must be a text file that lists such files")
        lines = filled_lines(list_path)
        files = [self._inspect(f"{list_path}:{number}: {line}", unquoted(line)) for number, line in lines]
        self._files = [file for file in files if file.rows]
        require(self._files, f"{list_path}: the list names no HDF5 file that has any rows")

    def shapes(self) -> list[Shape]:
        return self._shapes

    @property
    def _row_bytes(self) -> int:
        return max(1, 4 * sum(map(math.prod, self._shapes)))

    def _inspect(self, place: str, path: str) -> _File:
        with self._datasets(place, path) as datasets:
            shapes = [checked_shape(dataset.shape[1:]) for dataset in datasets]
            self._shapes = self._shapes or shapes
            require(shapes == self._shapes, f"its rows have the shapes {shapes}, but the first file's {self._shapes}")
            rows = {name: len(dataset) for name, dataset in zip(self._names, datasets)}
            require(len(set(rows.values())) == 1, f"its datasets must have the same number of rows, not {rows}")
            # Compressed data is read a chunk at a time, so blocks are whole chunks of the largest dataset.
            chunk_rows = (max(datasets, key=lambda dataset: dataset.size).chunks or (1,))[0]
            block_rows = chunk_rows * max(1, BLOCK_BYTES // self._row_bytes // chunk_rows)
            block_rows = min(block_rows, max(1, WINDOW_BYTES // self._row_bytes))
            return _File(place, os.path.abspath(path), len(datasets[0]), block_rows)

    @contextmanager
    def _datasets(self, place: str, path: str) -> Iterator[list[Any]]:
        with located(place):
            require(os.path.isfile(path), f"there is no such file, looking from {os.getcwd()}")
            try:
                with open_to_read(path) as file:
                    yield [_numeric_dataset(file, name) for name in self._names]
            except CaffeError:
                raise
            except (OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
                raise CaffeError(f"this cannot be read as an HDF5 file: {error}") from error

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        runs = self._runs(cursor)
        arrays, order = next(runs)
        while True:
            parts, filled = [], 0
            while filled < cursor.span:
                if not len(order):
                    arrays, order = next(runs)
                taken, order = order[: cursor.span - filled], order[cursor.span - filled :]
                own = taken[(cursor.rank - filled) % cursor.ranks :: cursor.ranks]
                rows = own if self._shuffle or not len(own) else slice(own[0], own[-1] + 1, cursor.ranks)
                parts.append(tuple(array[rows] for array in arrays))
                filled += len(taken)
            cursor = cursor.advanced()
            yield Batch(parts[0] if len(parts) == 1 else tuple(map(np.concatenate, zip(*parts))), cursor)

    def _runs(self, cursor: Cursor) -> Iterator[tuple[list[Array], Array]]:
        """From the cursor on, each window's arrays and the order in which to take their rows."""
        read = lru_cache(1)(self._read)  # a data set of one window is read once
        first_epoch, skip = divmod(cursor.position, sum(file.rows for file in self._files))
        for epoch in count(first_epoch):
            for index in self._order(len(self._files), cursor, _FILES, epoch):
                file = self._files[index]
                starts = self._order(-(-file.rows // file.block_rows), cursor, _BLOCKS, epoch, index) * file.block_rows
                per_window = max(1, WINDOW_BYTES // self._row_bytes // file.block_rows)
                for first in range(0, len(starts), per_window):
                    spans = _merged(np.sort(starts[first : first + per_window]), file)
                    rows = sum(stop - start for start, stop in spans)
                    if skip < rows:
                        yield read(file, spans), self._order(rows, cursor, _ROWS, epoch, index, first)[skip:]
                    skip = max(0, skip - rows)

    def _order(self, size: int, cursor: Cursor, *purpose: int) -> Array:
        return cursor.generator(*purpose).permutation(size) if self._shuffle else np.arange(size)

    def _read(self, file: _File, spans: tuple[tuple[int, int], ...]) -> list[Array]:
        rows = sum(stop - start for start, stop in spans)
        arrays = [np.empty((rows, *shape), np.float32) for shape in self._shapes]
        with self._datasets(file.place, file.path) as datasets:
            for dataset, array in zip(datasets, arrays):
                require(dataset.shape == (file.rows, *array.shape[1:]), "the file changed while it was in use")
                filled = 0
                for start, stop in spans if array.size else ():
                    dataset.read_direct(array[filled : filled + stop - start], np.s_[start:stop])
                    filled += stop - start
        return arrays


def _merged(starts: Array, file: _File) -> tuple[tuple[int, int], ...]:
    """The first row and the end of each stretch of neighbouring blocks."""
    stops = np.minimum(starts + file.block_rows, file.rows)
    gaps = starts[1:] != stops[:-1]
    return tuple(zip(starts[np.r_[True, gaps]].tolist(), stops[np.r_[gaps, True]].tolist()))


def _numeric_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset):
        raise CaffeError(f'it has no dataset for the top "{name}", only {list(file)[:20]}.{suggestion(name, file)}')
    require(dataset.dtype.kind in "fiub", f'its dataset "{name}" holds {dataset.dtype}, not numbers')
    require(dataset.shape, f'its dataset "{name}" has no axis of rows')
    return dataset
