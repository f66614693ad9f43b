import pytest

from caffelite.errors import CaffeError
from caffelite.formats import text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("closed", [False, True])
def test_lines_are_the_same_however_they_were_saved(tmp_path, monkeypatch, encoding, newline, closed):
    monkeypatch.setattr(text, "CHUNK_BYTES", 3)
    lines = ["café.png 1", "", "猫 2.png\t0"]
    content = newline.join(lines) + newline * closed
    (tmp_path / "list").write_bytes(content.encode(encoding))
    assert list(text.iter_lines(tmp_path / "list")) == list(enumerate(lines, 1))
    assert text.read_text(tmp_path / "list") == content


def test_an_empty_file_has_no_lines(tmp_path):
    (tmp_path / "list").touch()
    assert list(text.iter_lines(tmp_path / "list")) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trian.txt", 'not exist. Did you mean "train.txt"'),
        (".", "is a folder"),
        ("train.txt/a", "cannot read|not exist"),
    ],
)
def test_unreadable_paths(tmp_path, name, message):
    (tmp_path / "train.txt").touch()
    with pytest.raises(CaffeError, match=message):
        text.read_text(tmp_path / name)


def test_limits(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(text.MAX_TEXT_BYTES + 1)
    with pytest.raises(CaffeError, match="at most 32 MiB"):
        text.read_text(tmp_path / "huge")
    with pytest.raises(CaffeError, match="huge:1: the line has over"):
        next(text.iter_lines(tmp_path / "huge"))
