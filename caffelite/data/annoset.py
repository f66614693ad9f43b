"""Packing images and their objects into a database of SSD's AnnotatedDatums."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from caffelite.blob import Shape
from caffelite.data.annotations import Annotated, LabelNames, read_coco, read_coco_image, read_plain, read_voc
from caffelite.data.boxes import sides_of
from caffelite.data.imageset import Packing
from caffelite.data.lists import MISSING_SHOWN, ImageList, as_prefix, filled_lines, unquoted
from caffelite.errors import CaffeError, require
from caffelite.proto.caffe_pb2 import AnnotatedDatum, AnnotationGroup, Datum
from caffelite.support.log import log


class Entry(NamedTuple):
    name: str  # the image's path, as the list spells it
    file: str
    place: str
    title: str  # what results call the image
    annotated: Annotated | None  # None for an image that has only a label
    label: int = -1


def _split_line(line: str, prefix: str) -> tuple[str, str] | None:
    """Where paths have spaces, the line is split after the first part that names a file."""
    pairs = [(unquoted(line[: gap.start()]), unquoted(line[gap.end() :])) for gap in re.finditer(r"\s+", line[:8192])]
    return next((pair for pair in pairs if os.path.isfile(prefix + pair[0])), pairs[0] if pairs else None)


def _listed_pairs(path: str, prefix: str, read: Callable[[str], Annotated]) -> Iterator[Entry]:
    missing = []
    for number, line in filled_lines(path):
        if not (pair := _split_line(line, prefix)):
            raise CaffeError(
                f"{path}:{number}: a line must be an image's path and its annotation's, not {line[:200]!r}"
            )
        name, annotation = pair[0], prefix + pair[1]
        if not (exists := os.path.exists(annotation)):
            missing.append(f"{path}:{number}: {annotation}")
        annotated = read(annotation) if exists else Annotated([])
        yield Entry(name, prefix + name, f"{path}:{number}: {prefix}{name}", PurePath(name).stem, annotated)
    if missing:  # as with a test set whose answers are secret
        log.warning(
            f"{len(missing):,} annotation files do not exist, so their images have no objects. First: {missing[0]}"
        )


def read_detection_list(path: str, root: str, label_type: str, names: LabelNames | None) -> list[Entry]:
    """From lines of `image annotation`, or from a whole COCO file. Only plain text needs no label map."""
    prefix, is_coco = as_prefix(root), path.lower().endswith(".json")
    if label_type == "txt" and not is_coco:
        return list(_listed_pairs(path, prefix, read_plain))
    if names is None:
        raise CaffeError("pass --label_map_file, which gives each class's name a number")
    if is_coco:
        images = read_coco(path, names)
        return [Entry(name, prefix + name, f"{path}: {prefix}{name}", *rest) for name, *rest in images]  # type: ignore[arg-type]
    return list(_listed_pairs(path, prefix, partial(read_voc if label_type == "xml" else read_coco_image, names=names)))


def read_classification_list(path: str, root: str) -> list[Entry]:
    images = ImageList(path, root)
    return [
        Entry(
            images.name(index), images.file(index), images.place(index), PurePath(images.name(index)).stem, None, label
        )
        for index, label in enumerate(images.labels.tolist())
    ]


class AnnotatedSet:
    """Entries whose images all exist. `sizes` has the height and the width of each one that has become a record."""

    def __init__(self, path: str, entries: list[Entry], packing: Packing) -> None:
        self.entries, self._packing = entries, packing
        self.sizes: dict[int, Shape] = {}
        require(entries, f"{path}: the list names no images")
        if missing := [entry.place for entry in entries if not os.path.exists(entry.file)]:
            raise CaffeError(
                f"{path}: {len(missing):,} of {len(entries):,} images do not exist, looking from {os.getcwd()}:"
                + "".join(f"\n  {place}" for place in missing[:MISSING_SHOWN])
            )

    def __len__(self) -> int:
        return len(self.entries)

    def name(self, index: int) -> str:
        return self.entries[index].name

    def place(self, index: int) -> str:
        return self.entries[index].place

    def record(self, index: int) -> tuple[bytes, Shape]:
        entry = self.entries[index]
        planes, data, self.sizes[index] = self._packing.read(entry.file)
        channels, height, width = planes.shape
        datum = Datum(channels=channels, height=height, width=width, label=entry.label, encoded=data is not None)
        datum.data = data or planes.tobytes()
        message = AnnotatedDatum(datum=datum)
        if entry.annotated is not None:
            message.type = AnnotatedDatum.BBOX
            message.annotation_group.extend(_groups(entry.annotated, self.sizes[index], entry.place))
        return message.SerializeToString(), planes.shape


def _groups(annotated: Annotated, size: Shape, place: str) -> list[AnnotationGroup]:
    """As in SSD, boxes are divided by the size that the annotation gives, and a faulty box is kept."""
    height, width = annotated.size if min(annotated.size) > 0 else size
    if (height, width) != size:
        log.warning(f"{place}: the image is {size[0]} x {size[1]}, but its annotation says {height:g} x {width:g}.")
    groups: dict[int, AnnotationGroup] = {}
    boxes = np.reshape([each.box for each in annotated.objects], (-1, 4)).astype(np.float32) / sides_of(height, width).T
    for each, (left, top, right, bottom) in zip(annotated.objects, boxes.tolist()):
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            log.warning(f"{place}: the box {each.box} is empty, or reaches outside the image.")
        group = groups.setdefault(each.label, AnnotationGroup(group_label=each.label))
        box = {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom, "difficult": each.difficult}
        group.annotation.add(instance_id=len(group.annotation), bbox=box)
    return list(groups.values())
