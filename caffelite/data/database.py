"""Reading LMDB and LevelDB databases. Nothing in their folders is written, but for LMDB's lock file."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import Any

from caffelite.data.lmdb_pages import holds_all_records
from caffelite.errors import CaffeError, import_extra, require
from caffelite.support.host import is_on_network

Record = tuple[bytes, bytes]  # key and value

STRETCH_BYTES = 2**18  # of an LMDB's records, read in one transaction
# LMDB raises this to the size in use. Windows maps only as much as the file has, so with more, LMDB would not notice
# that a writer has added pages beyond the map.
LEAST_MAP = 1


def import_plyvel() -> ModuleType:
    return import_extra("plyvel", "leveldb", "A LevelDB database")


def open_leveldb(folder: Path, **options: Any) -> Any:
    try:  # on Windows, LevelDB takes names in the system's code page
        name = str(folder).encode("mbcs") if os.name == "nt" else os.fsencode(folder)
    except UnicodeEncodeError:
        raise CaffeError(
            f"LevelDB cannot spell {folder.parent} in this system's code page; use another folder, or LMDB"
        ) from None
    return import_plyvel().DB(name, **options)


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

    def all_keys(self) -> list[bytes]:
        with self._own_errors():
            return list(self._scan(None, values=False))

    def look_up(self, keys: list[bytes]) -> list[bytes]:
        with self._own_errors():
            return self._values(keys)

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
    """Reads in short transactions, since a writer cannot reuse any page that an open one might see."""

    def __init__(self, path: Path) -> None:
        import lmdb

        super().__init__(path)
        self._error, self._folder = lmdb.Error, path.absolute()
        with self._own_errors():
            self._environment, self._pid = _open_lmdb(self._folder), os.getpid()
            records, used_bytes = self._read(self._measure)
        self.size = records
        self._stretch = max(4, STRETCH_BYTES * records // used_bytes)  # records

    def _read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        """Call `reader` with a transaction, which it must not keep: the object holds a slot in the lock file."""
        with _lock:
            if self._pid != os.getpid():  # a forked child has none of its parent's file locks
                self._environment.close()
                self._environment, self._pid = _open_lmdb(self._folder), os.getpid()
            return reader(self._begin(), *arguments)

    def _begin(self) -> Any:
        import lmdb

        while True:
            try:
                return self._environment.begin()
            except lmdb.MapResizedError:  # another process has added pages
                self._environment.set_mapsize(LEAST_MAP)

    def _measure(self, transaction: Any) -> tuple[int, int]:
        """The number of records, and the bytes in use. The open transaction keeps writers off the pages meanwhile."""
        stat, file = self._environment.stat(), self._folder / "data.mdb"
        used = (self._environment.info()["last_pgno"] + 1) * stat["psize"]
        if file.stat().st_size < used and not holds_all_records(file, stat["psize"]):
            raise self._error(f"it is cut short, and should have {used:,} bytes")
        return stat["entries"], used

    def _scan(self, start: bytes | None, values: bool) -> Iterator[Any]:
        return chain.from_iterable(self._stretches(start, values))

    def _stretches(self, start: bytes | None, values: bool) -> Iterator[list[Any]]:
        while True:
            items, start = self._read(_read_stretch, start, self._stretch, values)
            yield items
            if start is None:
                return

    def _values(self, keys: list[bytes]) -> list[bytes]:
        values = self._read(lambda transaction: list(map(transaction.get, keys)))
        require(
            None not in values,
            f"{self.path}: records were deleted while they were being shuffled, or shared among ranks",
        )
        return values


def _read_stretch(transaction: Any, start: bytes | None, count: int, values: bool) -> tuple[list[Any], bytes | None]:
    """Up to `count` records or keys, and the key after them, if there is one."""
    cursor = transaction.cursor()
    found = cursor.set_range(start) if start else cursor.first()
    items = list(islice(cursor.iternext(values=values), count)) if found else []
    return items, cursor.key() if len(items) == count and cursor.next() else None


def _open_lmdb(folder: Path) -> Any:
    """With a reader's lock, which keeps writers off the pages in use, wherever one can be taken."""
    import lmdb

    # The lock is memory mapped from a file. Machines cannot share that, and a full disk would kill the process.
    can_lock = not is_on_network(folder) and ((folder / "lock.mdb").exists() or shutil.disk_usage(folder).free > 0)
    with suppress(lmdb.Error):  # as in a folder that may only be read
        while can_lock:
            with suppress(lmdb.MapResizedError):  # a writer added pages just now
                return lmdb.open(str(folder), LEAST_MAP, readonly=True, max_spare_txns=0, mode=0o666)
    return lmdb.open(str(folder), LEAST_MAP, readonly=True, max_spare_txns=0, lock=False)


class _LevelDb(Database):
    """LevelDB locks and rewrites its folder even to read. So it gets a private one, with links to the tables."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._error = import_plyvel().Error
        private, cleanup = _private_folder(path.absolute()), ExitStack()
        cleanup.callback(shutil.rmtree, private, ignore_errors=True)
        weakref.finalize(self, _clean_up, cleanup, os.getpid())
        for file in path.absolute().iterdir():
            if file.suffix in (".ldb", ".sst"):
                _link_table(file, private / file.name)
            elif file.suffix == ".log" or file.name == "CURRENT" or file.name.startswith("MANIFEST-"):
                shutil.copyfile(file, private / file.name)
        with self._own_errors():
            self._handle = open_leveldb(private, paranoid_checks=True, max_open_files=100)
        cleanup.callback(self._handle.close)  # first, since Windows deletes no open file

    def _scan(self, start: bytes | None, values: bool) -> Iterator[Any]:
        return self._handle.iterator(start=start, include_value=values, fill_cache=False, verify_checksums=True)

    def _values(self, keys: list[bytes]) -> list[bytes]:
        return [self._handle.get(key, fill_cache=False, verify_checksums=True) for key in keys]


def _private_folder(database: Path) -> Path:
    """A temporary folder from which `_link_table` can reach the database, if one can be made."""
    if os.name == "nt" and database.stat().st_dev != os.stat(tempfile.gettempdir()).st_dev:
        with suppress(OSError):  # `mkdtemp` would take a refusal for a name in use, and try for ever
            (beside := database.resolve().parent / f".caffelite-leveldb-{os.urandom(4).hex()}").mkdir()
            return beside
    return Path(tempfile.mkdtemp(prefix="caffelite-leveldb-"))


def _link_table(table: Path, link: Path) -> None:
    """On Windows a symbolic link takes a privilege, so the link is a hard one, which cannot leave its drive."""
    try:
        (os.link if os.name == "nt" else os.symlink)(table, link)
    except OSError:
        shutil.copyfile(table, link)


def _clean_up(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        cleanup.close()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


# LMDB may be opened only once in a process, so readers share what is open.
_open: weakref.WeakValueDictionary[tuple[int, ...], Database] = weakref.WeakValueDictionary()

# Held while a database opens, and during each LMDB transaction. A map cannot grow under a transaction, and a forked
# child must not inherit one.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
    )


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
        with _lock:
            database = _open.get(identity)
            if database is None:
                database = _open[identity] = _LevelDb(path) if is_leveldb else _Lmdb(path)
    except (OSError, ValueError) as error:
        raise CaffeError(f"{path}: the database cannot be opened: {error}") from error
    return database


def record_name(path: str | os.PathLike[str], key: bytes) -> str:
    return f"{path}, record {repr(key[:200])[1:]}"
