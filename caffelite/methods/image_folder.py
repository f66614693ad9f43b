"""A folder with one subfolder of images for each class."""

from __future__ import annotations

import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.data.images import ENCODINGS
from caffelite.errors import CaffeError, require, suggestion
from caffelite.formats.text import PathLike
from caffelite.support.log import log

SUFFIXES = {*ENCODINGS, "gif", "jp2", "jfif"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class ImageFolder:
    classes: list[str]
    paths: list[Path]
    labels: Array

    @staticmethod
    def read(folder: PathLike, classes: list[str] | None = None) -> ImageFolder:
        """Classes are in the order of their names. Hidden files and folders, and other kinds of file, do not count.

        With `classes`, the folder is for validation, and may have any of those.
        """
        require(os.path.isdir(folder), f"{folder} is not a folder; give one with a subfolder of images for each class")
        found = {}
        for entry in sorted(Path(folder).iterdir()):
            if entry.is_dir() and not entry.name.startswith("."):
                if images := _images_under(entry):
                    found[entry.name] = images
                else:
                    log.warning("%s has no images, so it is not a class.", entry)
        least = 1 if classes else 2
        require(
            len(found) >= least,
            f"{folder} has {len(found)} subfolders with images; it needs one for each class, at least {least}",
        )
        _refuse_splits(folder, found)
        classes = classes or list(found)
        numbers = {_composed(name): number for number, name in enumerate(classes)}
        for name in found:
            if _composed(name) not in numbers:
                raise CaffeError(f"{Path(folder, name)} is no class of the training images.{suggestion(name, classes)}")
        paths = [path for images in found.values() for path in images]
        for path in paths:
            require(len(str(path).splitlines()) == 1, f"{str(path)!r} has a line break in its name; rename it")
        labels = [numbers[_composed(name)] for name, images in found.items() for _ in images]
        return ImageFolder(classes, paths, np.array(labels))

    def only(self, rows: Array) -> ImageFolder:
        return ImageFolder(self.classes, [self.paths[row] for row in rows], self.labels[rows])

    def divided(self, validation: float | PathLike, seed: int) -> tuple[ImageFolder, ImageFolder]:
        """Shuffled images to train on, and those to validate on: a share of these, or another folder's."""
        if not isinstance(validation, (str, os.PathLike)):
            require(0 <= validation < 1, f"validation is {validation}; it is a share, at least 0 and below 1")
            train, held = self.split(validation, seed)
            return self.only(train), self.only(held)
        other = ImageFolder.read(validation, self.classes)
        if both := set(map(os.path.realpath, self.paths)).intersection(map(os.path.realpath, other.paths)):
            raise CaffeError(f"{min(both)} is both a training and a validation image; give folders that lie apart")
        return self.only(self.split(0, seed)[0]), other

    def split(self, validation: float, seed: int) -> tuple[Array, Array]:
        """Shuffled rows to train and to validate on. Each class gives its share, at least one image, but never all."""
        generator, held = np.random.default_rng(seed), np.zeros(len(self.paths), bool)
        counts = np.bincount(self.labels)
        for start, count in zip(counts.cumsum() - counts, counts) if validation else ():
            held[start + generator.permutation(count)[: min(count - 1, max(1, round(validation * count)))]] = True
        return generator.permutation(np.flatnonzero(~held)), generator.permutation(np.flatnonzero(held))


def _composed(name: str) -> str:
    """Some file systems store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _refuse_splits(folder: PathLike, found: dict[str, list[Path]]) -> None:
    """Many sets come as train/CLASS and val/CLASS, which would give a net that tells "train" from "val"."""
    names = sorted(found, key=lambda name: (not name.lower().startswith("train"), name.lower().startswith("test")))
    are_nested = all(path.parent != Path(folder, name) for name in names for path in found[name])
    if len(names) > 1 and are_nested and all(name.lower() in SPLITS for name in names):
        raise CaffeError(
            f"the subfolders of {folder} are parts of a set, not classes; "
            f"pass --data {Path(folder, names[0])} --validation {Path(folder, names[1])}"
        )


def _images_under(folder: Path) -> list[Path]:
    images = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        images += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in images if path.suffix[1:].lower() in SUFFIXES)
