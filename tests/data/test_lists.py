from pathlib import Path

import pytest

from caffelite.data.lists import ImageList
from caffelite.errors import CaffeError

CLEAN = "a.png 0\nb  c é.png 12\n"


@pytest.fixture(autouse=True)
def images(in_empty_folder):
    Path("root").mkdir()
    for name in ("a.png", "b  c é.png"):
        Path("root", name).touch()


def listed(content, root="root/"):
    Path("list.txt").write_bytes(content)
    entries = ImageList("list.txt", root)
    return [(Path(entries.file(index)), entries.labels[index]) for index in range(len(entries))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        "\n  a.png\t0 \t\n\n\nb  c é.png   12".encode(),
        '"a.png"\t0.0\n"b  c é.png"\t1.2e+01\n'.encode(),
    ],
)
@pytest.mark.parametrize("root", ["root/", "root"])
def test_untidy_list_reads_as_a_clean_one(content, root):
    assert listed(content, root) == [(Path("root/a.png"), 0), (Path("root/b  c é.png"), 12)]


def test_root_may_be_the_start_of_a_name():
    assert listed(b".png -1", "root/a") == [(Path("root/a.png"), -1)]


@pytest.mark.parametrize("line", ["a.png cat", "a.png 2.9", "a.png", "7", "a.png,1", "a.png nan", "a.png 3000000000"])
def test_bad_label_names_its_line(line):
    with pytest.raises(CaffeError, match=r"list\.txt:3: .*whole number"):
        listed(f"a.png 0\n\n{line}\n".encode())


def test_missing_files_are_counted_and_listed():
    with pytest.raises(CaffeError, match=r"(?s)30 of 31 images .*list\.txt:2: root/x0\.png.*x9\.png\n  \.\.\.$"):
        listed(b"a.png 0\n" + b"".join(b"x%d.png 1\n" % number for number in range(30)))


def test_empty_list_is_refused():
    with pytest.raises(CaffeError, match="no images"):
        listed(b"\n \n")
