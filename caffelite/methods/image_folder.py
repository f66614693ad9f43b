"""A folder with one subfolder of images for each class."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.data.images import ENCODINGS
from caffelite.errors import require
from caffelite.formats.text import PathLike
from caffelite.support.log import log

SUFFIXES = {*ENCODINGS, "gif", "jp2", "jfif"}


@dataclass(frozen=True)
class ImageFolder:
    classes: list[str]
    paths: list[Path]
    labels: Array

    @staticmethod
    def read(folder: PathLike) -> ImageFolder:
        """Classes are in the order of their names. Hidden files and folders, and other kinds of file, do not count."""
        require(os.path.isdir(folder), f"{folder} is not a folder; give one with a subfolder of images for each class")
        found = {}
        for entry in sorted(Path(folder).iterdir()):
            if entry.is_dir() and not entry.name.startswith("."):
                if images := _images_under(entry):
                    found[entry.name] = images
                else:
                    log.warning("%s has no images, so it is not a class.", entry)
        require(
            len(found) >= 2,
            f"{folder} has {len(found)} subfolders with images; it needs one for each class, at least 2",
        )
        paths = [path for images in found.values() for path in images]
        for path in paths:
            require(len(str(path).splitlines()) == 1, f"{str(path)!r} has a line break in its name; rename it")
        return ImageFolder(list(found), paths, np.repeat(np.arange(len(found)), [len(each) for each in found.values()]))

    def split(self, validation: float, seed: int) -> tuple[Array, Array]:
        """Shuffled rows to train and to validate on. Each class gives its share, at least one image, but never all."""
        generator, held = np.random.default_rng(seed), np.zeros(len(self.paths), bool)
        counts = np.bincount(self.labels)
        for start, count in zip(counts.cumsum() - counts, counts) if validation else ():
            held[start + generator.permutation(count)[: min(count - 1, max(1, round(validation * count)))]] = True
        return generator.permutation(np.flatnonzero(~held)), generator.permutation(np.flatnonzero(held))


def _images_under(folder: Path) -> list[Path]:
    images = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        images += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in images if path.suffix[1:].lower() in SUFFIXES)
