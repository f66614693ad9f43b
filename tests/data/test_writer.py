import os
import tempfile
from pathlib import Path

import pytest

from caffelite.data import writer
from caffelite.data.database import open_database
from caffelite.data.writer import create_database
from caffelite.errors import CaffeError

pytestmark = pytest.mark.parametrize("backend", ["lmdb", "leveldb"])


def write(backend, records, force=False):
    with create_database("db", backend, force) as database:
        for record in records:
            database.put(*record)


def stored():
    return list(open_database("db").records())


def test_database_grows_over_many_commits(backend, monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_BYTES", 2**19)
    records = [(b"%03d" % number, bytes([number]) * 50_000) for number in range(200)]
    write(backend, records)
    assert stored() == records


def test_only_force_replaces_and_a_failure_keeps_the_old(backend):
    def failing():
        yield b"b", b"half"
        raise KeyboardInterrupt

    write(backend, [(b"a", b"old")])
    with pytest.raises(CaffeError, match="--force"):
        write(backend, [(b"b", b"new")])
    with pytest.raises(KeyboardInterrupt):
        write(backend, failing(), force=True)
    assert (stored(), os.listdir()) == ([(b"a", b"old")], ["db"])
    write(backend, [(b"b", b"new")], force=True)
    assert (stored(), os.listdir()) == ([(b"b", b"new")], ["db"])


def test_force_spares_a_folder_of_other_things(backend):
    Path("db").mkdir()
    Path("db/photo.jpg").touch()
    with pytest.raises(CaffeError, match="not a database"):
        write(backend, [], force=True)
    assert os.listdir("db") == ["photo.jpg"]


def test_a_folder_whose_name_is_not_ascii(backend, monkeypatch):
    Path("Zoë/temporary").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("Zoë/temporary"))
    with create_database("Zoë/données", backend) as database:
        database.put(b"a", b"b")
    assert list(open_database("Zoë/données").records()) == [(b"a", b"b")]
    assert (os.listdir(), os.listdir("Zoë/temporary")) == (["Zoë"], [])
    assert sum(file.stat().st_size for file in Path("Zoë/données").iterdir()) < 2**17
