"""Writing LMDB and LevelDB databases, which get their name only once they are complete."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from caffelite.blob import Array
from caffelite.data.database import Record, import_plyvel, open_leveldb
from caffelite.data.datum import image_record
from caffelite.errors import CaffeError, require
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.text import PathLike

MAX_KEY_BYTES = 511  # LMDB's limit
COMMIT_BYTES = 2**21
MOST_SPARE_BYTES = 2**30  # of an LMDB's map, which on Windows takes room on the disk
RECORD_OVERHEAD = 128  # of Python's objects, roughly


class DatabaseWriter(ABC):
    """Collects records, and commits them a few megabytes at a time."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._size = 0

    def put(self, key: bytes, value: bytes) -> None:
        """Add a record. Readers get them in the order of their keys."""
        self._records.append((key, value))
        self._size += len(key) + len(value) + RECORD_OVERHEAD
        if self._size >= COMMIT_BYTES:
            self.flush()

    def flush(self) -> None:
        self._commit(self._records)
        self._records, self._size = [], 0

    @abstractmethod
    def _commit(self, records: list[Record]) -> None:
        pass

    @abstractmethod
    def close(self) -> None:
        pass


class _LmdbWriter(DatabaseWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file = folder / "data.mdb"
        # `atomic_path` syncs at the end. With `create`, lmdb misreads a Windows path that is not ASCII.
        self._environment = lmdb.open(str(folder), map_size=2**20, sync=False, create=False)

    def _commit(self, records: list[Record]) -> None:
        while True:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                return
            except lmdb.MapFullError:
                size = self._environment.info()["map_size"]
                self._environment.set_mapsize(size + min(size, MOST_SPARE_BYTES) + 4 * self._size)

    def close(self) -> None:
        used = (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]
        self._environment.close()
        if self._file.stat().st_size > used:  # Windows makes the file as large as the map
            os.truncate(self._file, used)


class _LevelDbWriter(DatabaseWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._handle = open_leveldb(folder, create_if_missing=True, block_size=2**16, compression=None)

    def _commit(self, records: list[Record]) -> None:
        with self._handle.write_batch() as batch:
            for key, value in records:
                batch.put(key, value)

    def close(self) -> None:
        self._handle.close()


BACKENDS = ("lmdb", "leveldb")


def refuse_database(path: PathLike, force: bool) -> None:
    """Refuse to replace anything unasked, and ever to replace what is not a database."""
    refuse_existing(path, force)
    if os.path.exists(path):
        names = set(os.listdir(path)) if os.path.isdir(path) else {""}
        is_database = not names or names & {"data.mdb", "CURRENT"}
        require(is_database, f"{path} is not a database, so --force does not replace it; choose another name")


@contextmanager
def create_database(path: PathLike, backend: str = "lmdb", force: bool = False) -> Iterator[DatabaseWriter]:
    """A writer for a new database. If the block fails, `path` stays as it was."""
    require(backend in BACKENDS, f'the backend is "{backend}"; it must be lmdb or leveldb')
    refuse_database(path, force)
    kind, errors = (_LmdbWriter, lmdb.Error) if backend == "lmdb" else (_LevelDbWriter, import_plyvel().Error)
    with atomic_path(path) as folder:
        folder.mkdir()
        try:
            writer = kind(folder)
            try:
                yield writer
                writer.flush()
            finally:
                writer.close()
        except errors as error:
            raise CaffeError(f"cannot write {path}: {error}") from error


def write_images(path: PathLike, images: Array, labels: Array, backend: str = "lmdb", force: bool = False) -> None:
    """A database of the images in an array of (count, channels, height, width), in their order."""
    require(len(images) == len(labels), f"there are {len(images)} images but {len(labels)} labels")
    digits = max(8, len(str(len(images))))
    with create_database(path, backend, force) as writer:
        for number, (image, label) in enumerate(zip(images, labels.tolist())):
            writer.put(b"%0*d" % (digits, number), image_record(image, label))
