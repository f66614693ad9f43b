"""LMDBs that are cut short, that another process changes, or that cannot be locked."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import lmdb
import pytest
from data_layers import write_records

from caffelite.data import database
from caffelite.data.database import open_database
from caffelite.data.lmdb_pages import holds_all_records
from caffelite.errors import CaffeError

APPEND = """
import lmdb, sys
with lmdb.open("db", map_size=2**30, sync=False) as environment:
    for first in range(int(sys.argv[1]), int(sys.argv[2]), 20):
        with environment.begin(write=True) as change:
            for number in range(first, first + 20):
                change.put(b"%08d" % number, b"%08d" % number * 100)
"""


def append(first, end):
    return subprocess.Popen([sys.executable, "-c", APPEND, str(first), str(end)])


def numbers(records):
    found = []
    for key, value in records:
        assert value == key * 100
        found.append(int(key))
    return found


def is_locked():
    """Whether another process sees a lock of ours on the database."""
    code = "import fcntl; fcntl.lockf(open('db/lock.mdb', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1)"
    return b"BlockingIOError" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


def test_another_process_may_append_past_the_map():
    append(0, 4000).wait()
    records = open_database("db").records()
    assert numbers([next(records)]) == [0]
    with append(4000, 20_000) as writer:
        while writer.poll() is None:
            found = numbers(open_database("db").records())
            assert found == list(range(len(found)))
    assert writer.returncode == 0
    assert numbers(records) == list(range(1, 20_000))


def test_a_small_database_of_ours_may_grow_while_it_is_open():
    write_records("db", [])
    opened = open_database("db")
    append(0, 2000).wait()
    assert numbers(opened.records()) == list(range(2000))


def test_a_paused_reader_lets_the_writer_reuse_pages():
    append(0, 4000).wait()
    size, records = os.path.getsize("db/data.mdb"), open_database("db").records()
    next(records)
    append(0, 4000).wait()
    assert os.path.getsize("db/data.mdb") < 1.2 * size


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_takes_a_lock_of_its_own():
    append(0, 4000).wait()
    records, context = open_database("db").records(), multiprocessing.get_context("fork")
    next(records)
    assert is_locked()
    assert str(os.getpid()) not in open_database("db")._environment.readers()  # a slot that a child would free
    has_read, may_end = context.Event(), context.Event()

    def read():
        assert numbers(open_database("db").records()) == list(range(4000))
        has_read.set()
        may_end.wait(60)

    child = context.Process(target=read, daemon=True)
    child.start()
    assert has_read.wait(60)
    assert numbers(records) == list(range(1, 4000))
    assert is_locked()
    may_end.set()
    child.join()
    assert not is_locked()


@pytest.mark.parametrize("obstacle", ["unwritable", "network"])
def test_a_database_that_cannot_be_locked_is_read(obstacle, monkeypatch):
    append(0, 20).wait()
    Path("db/lock.mdb").unlink()
    if obstacle == "unwritable":
        Path("db/lock.mdb").mkdir()  # permissions would not stop root
    else:
        monkeypatch.setattr(database, "is_on_network", lambda path: True)
    assert numbers(open_database("db").records()) == list(range(20))
    assert not Path("db/lock.mdb").is_file()


def test_only_a_file_that_lacks_records_is_cut_short():
    expected = [(b"%08d" % number, bytes([number % 255 + 1]) * 800) for number in range(1000)]
    with lmdb.open("db", map_size=2**22) as environment:
        for first in range(0, 1000, 200):
            with environment.begin(write=True) as change:
                change.cursor().putmulti(expected[first : first + 200])
        with environment.begin(write=True) as change:
            for key, _ in expected[400:]:
                change.delete(key)
        page_size, last_page = environment.stat()["psize"], environment.info()["last_pgno"]
    written = len(Path("db/data.mdb").read_bytes().rstrip(b"\0"))  # Windows pads the file to the map's size
    os.truncate("db/data.mdb", written + -written % page_size)
    whole, refused = os.path.getsize("db/data.mdb"), 0
    assert whole < (last_page + 1) * page_size
    assert list(open_database("db").records()) == expected[:400]
    for length in [*range(whole - 1, 0, -page_size * 3 // 2), 0]:
        os.truncate("db/data.mdb", length)
        try:
            assert list(open_database("db").records()) == expected[:400]
        except CaffeError as error:
            assert str(error).startswith("db: the database cannot be read")
            refused += "cut short" in str(error)
    assert refused


def test_a_large_value_that_lost_its_end_is_cut_short():
    with lmdb.open("db") as environment, environment.begin(write=True) as change:
        change.put(b"key", bytes(500_000))
    os.truncate("db/data.mdb", 400_000)
    with pytest.raises(CaffeError, match="cut short"):
        open_database("db")


def test_the_page_walk_follows_large_values():
    with lmdb.open("db") as environment, environment.begin(write=True) as change:
        change.cursor().putmulti((b"%d" % number, bytes(9000 + number)) for number in range(500))
        page_size = environment.stat()["psize"]
    assert holds_all_records(Path("db/data.mdb"), page_size)
