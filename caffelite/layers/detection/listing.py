"""The test images' names and sizes, from a `name_size_file`, and the files of results that SSD writes with them."""

from __future__ import annotations

import base64
import json
import os
import re
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.data.annotations import LabelNames
from caffelite.data.boxes import sides_of
from caffelite.data.lists import filled_lines, unquoted, whole_number
from caffelite.data.resizing import Resizer
from caffelite.errors import CaffeError, require
from caffelite.formats.atomic import atomic_path
from caffelite.layers.base import EagerLayer
from caffelite.proto.caffe_pb2 import DetectionEvaluateParameter, SaveOutputParameter

FORMATS = ("VOC", "COCO", "ILSVRC")


class ListedImages:
    """Lines of `name height width`, in the database's order, and the place of the next image among them."""

    def __init__(self, settings: DetectionEvaluateParameter | SaveOutputParameter) -> None:
        self.names: list[str] = []
        self.sizes: list[tuple[int, int]] = []
        self.place, path = 0, settings.name_size_file
        self._resizer = Resizer(settings.resize_param) if settings.HasField("resize_param") else None
        for number, line in filled_lines(path):
            name, *size = line.rsplit(None, 2)
            height, width = (whole_number(side) or 0 for side in (size if len(size) == 2 else "00"))
            if min(height, width) <= 0:
                raise CaffeError(f"{path}:{number}: a line must be a name, a height and a width, not {line[:200]!r}")
            self.names.append(unquoted(name))
            self.sizes.append((height, width))
        require(self.names, f"{path}: the list names no images")

    def in_pixels(self, image: int, boxes: Array) -> Array:
        size = self.sizes[image % len(self.sizes)]
        return self._resizer.in_pixels(boxes, *size) if self._resizer else boxes.clip(0, 1) * sides_of(*size)

    def advance(self, images: int) -> None:
        self.place = (self.place + images) % len(self.names)

    def get_state(self) -> Any:
        return self.place

    def set_state(self, state: Any) -> None:
        self.place = int(state) % len(self.names)


class ListingLayer(EagerLayer):
    """A layer that may follow a list of images. If it does, it must see every image, in order."""

    listed: ListedImages | None = None

    def get_state(self) -> Any:
        return self.listed and self.listed.get_state()

    def set_state(self, state: Any) -> None:
        if self.listed:
            self.listed.set_state(state)


class Results(ListedImages):
    """Gathers detections, and writes them each time that it has seen all the test images."""

    def __init__(self, settings: SaveOutputParameter, labels: list[int]) -> None:
        kind = settings.output_format
        require(kind in FORMATS, f'output_format is "{kind}"; it must be one of {", ".join(FORMATS)}')
        require(settings.label_map_file and settings.name_size_file, "it needs a label_map_file and a name_size_file")
        super().__init__(settings)
        count = settings.num_test_image or len(self.names)
        require(count <= len(self.names), f"num_test_image is {count}, but the list has {len(self.names)} images")
        del self.names[count:], self.sizes[count:]
        self._settings, self._classes = settings, LabelNames(settings.label_map_file).names_of(labels)
        self._rows: list[Array] = []  # of image, label, score, and left, top, width and height in pixels
        if kind == "VOC":
            for name in self._classes.values():
                require(not re.search(r"[/\\\0]", name), f'the class "{name}" cannot be part of a file\'s name')

    def add(self, found: Array) -> None:
        """Take the detections of the next image."""
        boxes = self.in_pixels(self.place, found[:, 3:].T)
        boxes[2:] -= boxes[:2]
        hundredths = np.floor(np.nan_to_num(boxes.T * 100).astype(float) + 0.5)
        self._rows.append(np.column_stack([np.full(len(found), self.place), found[:, 1:3], hundredths / 100]))
        self.advance(1)
        if not self.place:
            rows, self._rows = np.concatenate(self._rows), []
            self._write(rows)

    def _write(self, rows: Array) -> None:
        settings = self._settings
        if settings.output_format == "VOC":
            texts = {f"{name}.txt": self._lines(rows[rows[:, 1] == label]) for label, name in self._classes.items()}
        elif settings.output_format == "ILSVRC":
            texts = {".txt": self._lines(rows, with_labels=True)}
        else:
            texts = {".json": self._json(rows)}
        for ending, text in texts.items():
            with atomic_path(os.path.join(settings.output_directory, settings.output_name_prefix + ending)) as path:
                path.write_bytes(text.encode())

    def _lines(self, rows: Array, with_labels: bool = False) -> str:
        whole = np.delete(rows, 2, 1).astype(int)
        whole[:, 4:] += whole[:, 2:4]
        line = "{0} {1} {2:g} {3} {4} {5} {6}\n" if with_labels else "{0} {2:g} {3} {4} {5} {6}\n"
        return "".join(
            line.format(self.names[image], label, score, *box)
            for (image, label, *box), score in zip(whole.tolist(), rows[:, 2].tolist())
        )

    def _json(self, rows: Array) -> str:
        images, classes = list(map(_identifier, self.names)), {k: _identifier(v) for k, v in self._classes.items()}
        found = (
            {"image_id": images[int(image)], "category_id": classes[int(label)], "bbox": box, "score": round(score, 9)}
            for image, label, score, *box in rows.tolist()
        )
        return "[\n" + ",\n".join(map(json.dumps, found)) + "\n]\n"

    def get_state(self) -> Any:
        return [self.place, base64.b64encode(b"".join(rows.astype("<f8").tobytes() for rows in self._rows)).decode()]

    def set_state(self, state: Any) -> None:
        super().set_state(state[0])
        rows = np.frombuffer(base64.b64decode(state[1]), "<f8").reshape(-1, 7)
        self._rows = [rows[(rows[:, 0] < self.place) & np.isin(rows[:, 1], list(self._classes))]]


def _identifier(name: str) -> int | str:
    """COCO's tools want numbers."""
    return int(name) if re.fullmatch(r"[0-9]{1,18}", name) else name
