import numpy as np
import pytest

from caffelite.data.database import open_database
from caffelite.data.writer import create_database
from caffelite.errors import CaffeError


def test_damaged_pages_give_an_error_or_records_but_never_a_crash(tmp_path, rounds=400):
    rng = np.random.default_rng(0)
    with create_database(tmp_path / "clean", "lmdb", False) as writer:
        for index in range(300):
            writer.put(b"%08d" % index, bytes(9000 if index % 50 == 0 else 90))
    clean = np.fromfile(tmp_path / "clean/data.mdb", np.uint8)
    assert len(list(open_database(tmp_path / "clean").records())) == 300
    used, refused = np.flatnonzero(clean), 0
    for attempt in range(rounds):
        damaged, file = clean.copy(), tmp_path / str(attempt) / "data.mdb"
        near_headers = rng.integers(len(clean) // 4096, size=2) * 4096 + rng.integers(160, size=2)
        damaged[[*near_headers[: attempt % 3], rng.choice(used) + rng.integers(-4, 1)]] = rng.integers(256)
        file.parent.mkdir()
        damaged.tofile(file)
        try:
            list(open_database(file.parent).records())
        except CaffeError:
            refused += 1
        file.write_bytes(b"")
    assert 0 < refused < rounds


def test_the_error_names_the_database(tmp_path):
    with create_database(tmp_path / "db", "lmdb", False) as writer:
        writer.put(b"key", b"value")
    data = bytearray((tmp_path / "db/data.mdb").read_bytes())
    data[data.index(b"keyvalue") - 6] = 0xFF  # the value's size
    (tmp_path / "db/data.mdb").write_bytes(data)
    with pytest.raises(CaffeError, match="db: the database is damaged"):
        open_database(tmp_path / "db")
