"""List files: the paths of a data set, one on each line."""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np

from caffelite.errors import CaffeError, require
from caffelite.formats.text import iter_lines

MISSING_SHOWN = 10
MOST_GAPS = 64  # that are tried as the one between two paths


def filled_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank, without the space around it."""
    for number, line in iter_lines(path):
        if text := line.strip():
            yield number, text


def unquoted(name: str) -> str:
    """Spreadsheets and Windows' "Copy as path" put quotes around a name."""
    return name[1:-1] if name[0] == '"' == name[-1] else name


def as_prefix(root_folder: str) -> str:
    """What goes before each listed name. As in Caffe that may be any text, but a folder needs no closing slash."""
    return os.path.join(root_folder, "") if os.path.isdir(root_folder) else root_folder


def whole_number(text: str) -> int | None:
    """The value of "3", or of "3.0" as NumPy and spreadsheets write it, if it fits 32 bits."""
    try:
        value = float(text)
    except ValueError:
        return None
    return int(value) if value.is_integer() and -(2**31) <= value < 2**31 else None


class FileList:
    """One column of a list: the paths of images. An entry costs 12 bytes besides its name."""

    def __init__(self, path: str | os.PathLike[str], root_folder: str = "") -> None:
        self._path, self._prefix = path, as_prefix(root_folder)
        self._names, self._bounds, self._lines = bytearray(), array("q", [0]), array("I")

    def exists(self, name: str) -> bool:
        return "\0" not in name and os.access(self._prefix + name, os.F_OK)

    def append(self, name: str, line: int) -> None:
        self._names += name.encode()
        self._bounds.append(len(self._names))
        self._lines.append(line)

    def require_files(self, kind: str = "images") -> None:
        require(len(self), f"{self._path}: the list names no {kind}")
        missing = (index for index in range(len(self)) if not self.exists(self.name(index)))
        if shown := list(islice(missing, MISSING_SHOWN)):
            count = len(shown) + sum(1 for _ in missing)
            raise CaffeError(
                f"{self._path}: {count:,} of {len(self):,} {kind} do not exist, looking from {os.getcwd()}:"
                + "".join(f"\n  {self.place(index)}" for index in shown)
                + ("\n  ..." if count > len(shown) else "")
            )

    def __len__(self) -> int:
        return len(self._lines)

    def name(self, index: int) -> str:
        """The path as the list spells it."""
        return self._names[self._bounds[index] : self._bounds[index + 1]].decode()

    def file(self, index: int) -> str:
        return self._prefix + self.name(index)

    def place(self, index: int) -> str:
        return f"{self._path}:{self._lines[index]}: {self.file(index)}"


class ImageList(FileList):
    """Lines of `path label`, whose files all exist. With `sequences`, the first line says how many labels each has."""

    def __init__(self, path: str | os.PathLike[str], root_folder: str = "", sequences: bool = False) -> None:
        super().__init__(path, root_folder)
        labels, count = array("i"), 0
        for number, line in filled_lines(path):
            count = count or (self._count_labels(line) if sequences else 1)
            name, *fields = line.rsplit(None, count)
            numbers = [value for value in map(whole_number, fields) if value is not None]
            if len(numbers) < count:
                wanted = "a whole number as the label" if count == 1 else f"{count} whole numbers, like the first"
                raise CaffeError(f"{path}:{number}: a line must be a path, a space and {wanted}, not {line[:200]!r}")
            self.append(unquoted(name), number)
            labels.extend(numbers)
        self.require_files()
        self.labels = np.frombuffer(labels, np.intc).reshape(-1, *label_axes(count))

    def _count_labels(self, line: str) -> int:
        """A path may itself end in numbers, so the longest one that exists is taken."""
        count = len(list(takewhile(lambda field: whole_number(field) is not None, line.split()[:0:-1])))
        return next((n for n in range(1, count + 1) if self.exists(unquoted(line.rsplit(None, n)[0]))), 1)


def label_axes(count: int) -> tuple[int, ...]:
    """The shape of one record's labels. That for several is caffe_ocr's."""
    return (count, 1, 1) if count > 1 else ()


def read_pairs(path: str | os.PathLike[str], root_folder: str, has_masks: bool) -> tuple[FileList, FileList]:
    """Lines of `image mask`. Where paths have spaces, a line is split so that both files exist."""
    images, masks = FileList(path, root_folder), FileList(path, root_folder)
    for number, line in filled_lines(path):
        splits = [(line[: gap.start()], line[gap.end() :]) for gap in islice(re.finditer(r"\s+", line), MOST_GAPS)]
        pairs = [(unquoted(image), unquoted(mask)) for image, mask in splits]
        if not has_masks:  # a second column is passed over
            pairs.insert(0, (unquoted(line), ""))
        require(pairs, f"{path}:{number}: a line must be the paths of an image and of its mask, not {line[:200]!r}")
        if len(pairs) > 1:
            pairs.sort(key=lambda pair: (not images.exists(pair[0]), has_masks and not masks.exists(pair[1])))
        images.append(pairs[0][0], number)
        masks.append(pairs[0][1], number)
    images.require_files()
    if has_masks:
        masks.require_files("masks")
    return images, masks
