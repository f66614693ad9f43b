"""The layer that saves its bottoms."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from caffelite.blob import Array, BlobVec
from caffelite.errors import CaffeError, require
from caffelite.formats import hdf5
from caffelite.layers.base import EagerLayer, register
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.log import log

DATASETS = ("data", "label")
CHUNK_BYTES = 2**16


@register("HDF5Output")
class HDF5Output(EagerLayer):
    """Appends each batch to the datasets "data" and "label". The file is closed, and complete, between passes."""

    bottom_count = (2, 2)
    top_count = (0, 0)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        name = message.hdf5_output_param.file_name
        require(Path(name).name and "\0" not in name, "file_name must be set to the path of a file")
        self.path = self._first_path = Path(name).absolute()
        self._rows = 0
        self._restored = self._created = False

    def differentiable(self, bottom: int) -> bool:
        return False

    def get_state(self) -> Any:
        return self._rows

    def set_state(self, state: Any) -> None:
        require(isinstance(state, int) and state >= 0, f'the saved state of the layer "{self.name}" is not a count')
        self._rows, self._restored, self._created = state, True, False

    def set_rank(self, rank: int, count: int) -> None:
        self.path = self._first_path.with_stem(f"{self._first_path.stem}.rank{rank}") if rank else self._first_path

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        import h5py

        arrays = [blob.values.read(blob.shape).reshape(blob.shape + (1,) * (4 - len(blob.shape))) for blob in bottom]
        sizes = [len(array) for array in arrays]
        require(sizes[0] == sizes[1], f"the data and the label must have one batch size, not {sizes}")
        require(all(array.size for array in arrays), "an empty blob cannot be saved")
        try:
            if not self._created and self._rows == 0:
                self._move_earlier_file_aside()
            if not self.path.exists():
                with hdf5.writing(self.path):
                    self._created = True
            self._reserve(sum(array.nbytes for array in arrays))
            with h5py.File(self.path, "r+") as file:
                self._append(file, arrays)
        except OSError as error:
            raise CaffeError(f"cannot write {self.path}: {error.strerror or error}") from error
        self._rows, self._restored = self._rows + sizes[0], False

    def _move_earlier_file_aside(self) -> None:
        if self.path.is_file():
            names = (self.path.with_stem(f"{self.path.stem}.old{number}") for number in count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            log.info(f"Moved the earlier {self.path.name} to {aside}")

    def _reserve(self, size: int) -> None:
        """Pad the file with room for this many bytes of rows. HDF5 fills it, and cuts off the rest as it closes.

        A write that fails inside HDF5 leaves the file unreadable and crashes the process, so a full disk shows here.
        """
        with open(self.path, "ab", buffering=0) as file:
            end = file.tell()
            # Each dataset may begin a chunk, and the index of the chunks grows too.
            missing = size + size // 64 + (len(DATASETS) + 1) * CHUNK_BYTES
            try:
                while missing:
                    missing -= file.write(bytes(min(missing, 16 * CHUNK_BYTES)))
            except OSError:
                file.truncate(end)
                raise

    def _append(self, file: Any, arrays: Sequence[Array]) -> None:
        for name, array in zip(DATASETS, arrays):
            shape = array.shape[1:]
            if name not in file:
                chunks = (max(1, CHUNK_BYTES // array[0].nbytes), *shape)
                file.create_dataset(name, (0, *shape), "float32", maxshape=(None, *shape), chunks=chunks)
            found = file[name].maxshape
            require(found == (None, *shape), f'rows of {shape} cannot join "{name}" in {self.path}, which is {found}')
        for name, array in zip(DATASETS, arrays):
            dataset = file[name]
            # After a resume, the rows written since the snapshot are about to be computed again.
            start = min(self._rows, len(dataset)) if self._restored else len(dataset)
            dataset.resize(start + len(array), axis=0)
            dataset[start:] = array
