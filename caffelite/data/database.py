"""Reading LMDB and LevelDB databases. Nothing in their folders is written or locked."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import Any

from caffelite.data.lmdb_pages import check_tree
from caffelite.errors import CaffeError, import_extra, require

Record = tuple[bytes, bytes]  # key and value


def import_plyvel() -> ModuleType:
    return import_extra("plyvel", "leveldb", "A LevelDB database")


class Database(ABC):
    """Records in the order of their keys, for any number of readers at once."""

    size: int | None = None  # the number of records, where it is known without reading them
    _error: type[Exception]

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def _scan(self, start: bytes | None, values: bool) -> Iterator[Any]:
        """Records, or only keys, from `start` or the first key after it."""

    @abstractmethod
    def _values(self, keys: list[bytes]) -> list[bytes]:
        pass

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            remedy = " Close the script's own handle first." if "already open" in str(error) else ""
            raise CaffeError(f"{self.path}: the database cannot be read: {error}{remedy}") from error

    def records(self) -> Iterator[Record]:
        with self._own_errors():
            yield from self._scan(None, values=True)

    def first(self) -> Record:
        for record in self.records():
            return record
        raise CaffeError(f"{self.path}: the database is empty")

    def shares(
        self, after: bytes | None, span: int, rank: int, ranks: int
    ) -> Iterator[tuple[list[bytes], list[bytes], bytes]]:
        """Go round for ever, `span` records at a time. Yields this rank's keys and values, and the span's last key."""
        with self._own_errors():
            # Values cost far more than keys, so ranks fetch only their own.
            items = chain.from_iterable(self._rounds(after, values=ranks == 1))
            while True:
                taken = list(islice(items, span))
                if ranks == 1:
                    keys, values = map(list, zip(*taken))
                    yield keys, values, keys[-1]
                else:
                    yield taken[rank::ranks], self._values(taken[rank::ranks]), taken[-1]

    def _rounds(self, after: bytes | None, values: bool) -> Iterator[Iterator[Any]]:
        if after is not None:
            is_present = next(self._scan(after, values=False), None) == after
            yield islice(self._scan(after, values), int(is_present), None)
        while True:
            self.first()  # an empty database would go round without end
            yield self._scan(None, values)


class _Lmdb(Database):
    def __init__(self, path: Path, file: Path) -> None:
        import lmdb

        super().__init__(path)
        self._error = lmdb.Error
        check_tree(file, path)
        with self._own_errors():
            self._environment: Any = lmdb.open(str(file), subdir=False, readonly=True, lock=False)
            self.size = self._environment.stat()["entries"]

    def _scan(self, start: bytes | None, values: bool) -> Iterator[Any]:
        cursor = self._environment.begin().cursor()
        found = cursor.set_range(start) if start else cursor.first()
        return cursor.iternext(values=values) if found else iter(())

    def _values(self, keys: list[bytes]) -> list[bytes]:
        with self._environment.begin() as transaction:
            return list(map(transaction.get, keys))


class _LevelDb(Database):
    """LevelDB locks and rewrites its folder even to read. So it gets a private one, with links to the tables."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        plyvel = import_plyvel()
        self._error = plyvel.Error
        private = Path(tempfile.mkdtemp(prefix="caffelite-leveldb-"))
        weakref.finalize(self, _remove_private_folder, private, os.getpid())
        for file in path.absolute().iterdir():
            if file.suffix in (".ldb", ".sst"):
                (private / file.name).symlink_to(file)
            elif file.suffix == ".log" or file.name == "CURRENT" or file.name.startswith("MANIFEST-"):
                shutil.copyfile(file, private / file.name)
        with self._own_errors():
            self._handle = plyvel.DB(str(private), paranoid_checks=True, max_open_files=100)

    def _scan(self, start: bytes | None, values: bool) -> Iterator[Any]:
        return self._handle.iterator(start=start, include_value=values, fill_cache=False, verify_checksums=True)

    def _values(self, keys: list[bytes]) -> list[bytes]:
        return [self._handle.get(key, fill_cache=False, verify_checksums=True) for key in keys]


def _remove_private_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


# LMDB may be opened only once in a process, so readers share what is open.
_open: weakref.WeakValueDictionary[tuple[int, ...], Database] = weakref.WeakValueDictionary()
_opening: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock while it is held


def open_database(source: str | os.PathLike[str]) -> Database:
    """The database in a folder, of whichever kind it is."""
    path, pid = Path(source), os.getpid()
    try:
        require(path.exists(), f"{path}: there is no such database, looking from {Path.cwd()}")
        is_leveldb = (path / "CURRENT").is_file()
        file = path / ("CURRENT" if is_leveldb else "data.mdb")
        require(file.is_file(), f"{path}: this is not the folder of an LMDB or LevelDB database")
        status = file.stat()
        identity = (status.st_dev, status.st_ino, *((status.st_mtime_ns, pid) if is_leveldb else ()))
        with _opening.setdefault(pid, threading.Lock()):
            database = _open.get(identity)
            if database is None:
                database = _open[identity] = _LevelDb(path) if is_leveldb else _Lmdb(path, file)
    except (OSError, ValueError) as error:
        raise CaffeError(f"{path}: the database cannot be opened: {error}") from error
    return database


def record_name(path: str | os.PathLike[str], key: bytes) -> str:
    return f"{path}, record {repr(key[:200])[1:]}"
