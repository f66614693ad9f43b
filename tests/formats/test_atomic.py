import errno
import os

import pytest

from caffelite.errors import CaffeError
from caffelite.formats import atomic
from caffelite.formats.atomic import atomic_path, refuse_existing


def test_the_old_file_stands_until_the_new_one_is_whole(tmp_path):
    target = tmp_path / "file"
    target.write_text("old")
    with atomic_path(target) as temporary:
        temporary.write_text("new")
        assert target.read_text() == "old"
    assert (target.read_text(), os.listdir(tmp_path)) == ("new", ["file"])


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "full"), CaffeError),
        (FileNotFoundError(errno.ENOENT, "missing", "input.png"), FileNotFoundError),
    ],
)
def test_a_failure_leaves_nothing_behind(tmp_path, raised, seen):
    with pytest.raises(seen), atomic_path(tmp_path / "database") as temporary:
        temporary.mkdir()
        (temporary / "data").write_text("half")
        raise raised
    assert os.listdir(tmp_path) == []


def test_a_folder_replaces_a_folder(tmp_path):
    target = tmp_path / "new" / "database"
    for name in ("first", "second"):
        with atomic_path(target) as temporary:
            temporary.mkdir()
            (temporary / name).touch()
    assert (os.listdir(target), os.listdir(target.parent)) == (["second"], ["database"])


def test_a_file_never_replaces_a_folder(tmp_path):
    (tmp_path / "folder" / "kept").mkdir(parents=True)
    with pytest.raises(CaffeError, match="cannot write"), atomic_path(tmp_path / "folder") as temporary:
        temporary.touch()
    assert os.listdir(tmp_path / "folder") == ["kept"]


def test_the_working_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CaffeError, match="working folder"), atomic_path(".") as temporary:
        temporary.mkdir()


@pytest.mark.windows
def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("old")
    with open("file") as scanner:
        monkeypatch.setattr(atomic.time, "sleep", lambda seconds: scanner.close())
        with atomic_path("file") as temporary:
            temporary.write_text("new")
    assert (tmp_path / "file").read_text() == "new"


@pytest.mark.windows
def test_what_stays_open_is_kept_and_the_error_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "PATIENCE_SECONDS", (0,))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/file").write_text("old")
    with open("folder/file"):
        with pytest.raises(CaffeError, match="another program"), atomic_path("folder/file") as temporary:
            temporary.write_text("new")
        with pytest.raises(CaffeError, match="another program"), atomic_path("folder"):
            pytest.fail("the work was begun")
    assert (os.listdir(), os.listdir("folder")) == (["folder"], ["file"])
    assert (tmp_path / "folder/file").read_text() == "old"


@pytest.mark.needs("symlinks", "permissions")
def test_links_and_permissions_survive(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to("real")
    with atomic_path(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_refuse_existing(tmp_path):
    refuse_existing(tmp_path / "absent", force=False)
    refuse_existing(tmp_path, force=True)
    with pytest.raises(CaffeError, match="--force"):
        refuse_existing(tmp_path, force=False)
