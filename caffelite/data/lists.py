"""List files: the paths of a data set, one on each line."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator

import numpy as np

from caffelite.errors import CaffeError, require
from caffelite.formats.text import iter_lines

MISSING_SHOWN = 10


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


class ImageList:
    """Lines of `path label`, whose files all exist. An entry costs 16 bytes besides its name."""

    def __init__(self, path: str | os.PathLike[str], root_folder: str = "") -> None:
        self._path, self._prefix = path, as_prefix(root_folder)
        self._names = bytearray()
        self._bounds, self._lines, labels = array("q", [0]), array("I"), array("i")
        missing: list[int] = []
        missing_count = 0
        for number, line in filled_lines(path):
            fields = line.rsplit(None, 1)
            label = whole_number(fields[-1])
            if len(fields) < 2 or label is None:
                raise CaffeError(
                    f"{path}:{number}: a line must be a path, a space and a whole number as the label, "
                    f"not {line[:200]!r}"
                )
            name = unquoted(fields[0])
            if "\0" in name or not os.access(self._prefix + name, os.F_OK):
                missing_count += 1
                if missing_count <= MISSING_SHOWN:
                    missing.append(len(labels))
            self._names += name.encode()
            self._bounds.append(len(self._names))
            self._lines.append(number)
            labels.append(label)
        self.labels = np.frombuffer(labels, np.intc)
        require(len(self), f"{path}: the list names no images")
        if missing:
            raise CaffeError(
                f"{path}: {missing_count:,} of {len(self):,} images do not exist, looking from {os.getcwd()}:"
                + "".join(f"\n  {self.place(index)}" for index in missing)
                + ("\n  ..." if missing_count > len(missing) else "")
            )

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The path as the list spells it."""
        return self._names[self._bounds[index] : self._bounds[index + 1]].decode()

    def file(self, index: int) -> str:
        return self._prefix + self.name(index)

    def place(self, index: int) -> str:
        return f"{self._path}:{self._lines[index]}: {self.file(index)}"
