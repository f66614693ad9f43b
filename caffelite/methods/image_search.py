"""The images that a command was given: files, and folders to search."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from caffelite.errors import CaffeError, require
from caffelite.formats.text import PathLike
from caffelite.methods.image_folder import SUFFIXES
from caffelite.reports.page import MARKER


class FoundImage(NamedTuple):
    path: str
    name: Path  # its path within the folder that was searched, or else its file name


def find_images(given: Sequence[PathLike], skip: PathLike | None = None) -> list[FoundImage]:
    """Each file itself, and the images below each folder, without hidden ones, reports or the folder `skip`."""
    found = []
    for path in (os.fspath(each) for each in given):
        if os.path.isdir(path):
            names = sorted(Path(image).relative_to(path) for image in _below(path, skip and os.path.realpath(skip)))
            require(names, f"there are no images in {path}")
            found += [FoundImage(os.path.join(path, name), name) for name in names]
        else:
            found.append(FoundImage(path, Path(Path(path).name)))
    return found


def _below(folder: str, skip: PathLike | None) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise CaffeError(f"cannot search {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) != skip]
        if MARKER not in names:
            images = (name for name in names if name[0] != "." and Path(name).suffix[1:].lower() in SUFFIXES)
            yield from (os.path.join(parent, name) for name in images)
