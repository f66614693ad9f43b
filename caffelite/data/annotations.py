"""Label maps, and the objects of an image in the files of VOC, of COCO, or of plain text."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree import ElementTree

from caffelite.data.lists import filled_lines, whole_number
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.formats.kinds import Kind
from caffelite.formats.syntax import parse_text
from caffelite.formats.text import decode, open_input, read_text
from caffelite.proto.caffe_pb2 import LabelMap


class Object(NamedTuple):
    label: int
    box: tuple[float, ...]  # left, top, right and bottom, in pixels
    difficult: bool = False


class Annotated(NamedTuple):
    objects: list[Object]
    size: tuple[float, float] = (0, 0)  # the image's height and width, if the file gives them


class LabelNames:
    """The classes in a label map. Several names may share a label, unless it is `strict`."""

    def __init__(self, path: str, strict: bool = False) -> None:
        self._path, message = path, LabelMap()
        parse_text(read_text(path), message, path, Kind.LABEL_MAP)
        for item in message.item:
            require(item.HasField("label"), f'{path}: the item "{item.name}" has no label')
        self.labels = {item.name: item.label for item in message.item}
        self._names = {item.label: item.name for item in reversed(message.item)}
        for name, count in Counter(item.name for item in message.item).items() if strict else ():
            require(count == 1, f'{path}: the name "{name}" is there {count} times')

    def label_of(self, name: str) -> int:
        if name not in self.labels:
            raise CaffeError(f'the class "{name}" is not in {self._path}.{suggestion(name, self.labels)}')
        return self.labels[name]

    def names_of(self, labels: list[int]) -> dict[int, str]:
        for label in labels:
            require(label in self._names, f"{self._path} has no name for the label {label}")
        return {label: self._names[label] for label in labels}


def _numbers(values: Iterable[Any], count: int, what: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise CaffeError(f"{what} must be {count} numbers, not {repr(values)[:200]}")
    return numbers


def _size(height: Any, width: Any) -> tuple[float, float]:
    height, width = _numbers([height or 0, width or 0], 2, "the height and the width")
    return height, width


def read_voc(path: str, names: LabelNames) -> Annotated:
    text = read_text(path).strip()
    with located(path):
        try:
            root = ElementTree.fromstring(text)
        except (ElementTree.ParseError, ValueError) as error:
            raise CaffeError(f"this is not XML ({error}); check --label_type") from None
        require(root.tag == "annotation", f"the outer element is <{root.tag}>, where VOC has <annotation>")
        objects = []
        for each in root.findall("object"):
            corners = [each.findtext(f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax")]
            box = _numbers(corners, 4, "a bndbox's xmin, ymin, xmax and ymax")
            label = names.label_of(each.findtext("name", "").strip())
            objects.append(Object(label, box, each.findtext("difficult", "").strip() == "1"))
        return Annotated(objects, _size(root.findtext("size/height"), root.findtext("size/width")))


@contextmanager
def _coco_file(path: str, layout: str) -> Iterator[Any]:
    with open_input(path) as file:
        text = decode(file.read())
    with located(path):
        try:
            yield json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CaffeError(f"this is not JSON ({error})") from None
        except (LookupError, TypeError, AttributeError) as error:
            raise CaffeError(f"the file must hold {layout} ({type(error).__name__}: {error})") from None


def _id(value: Any) -> str:
    """Scripts write the same id as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _coco_object(entry: Any, label: int) -> Object:
    left, top, width, height = _numbers(entry["bbox"], 4, "a bbox")
    return Object(label, (left, top, left + width, top + height), entry.get("iscrowd") not in (None, 0, "0"))


def read_coco_image(path: str, names: LabelNames) -> Annotated:
    """One image's share of a COCO file, as SSD's scripts split it."""
    with _coco_file(path, 'one image\'s "annotation" list, with a category_id and a bbox in each entry') as root:
        objects = [_coco_object(each, names.label_of(_id(each["category_id"]))) for each in root["annotation"]]
        image = root.get("image", {})
        return Annotated(objects, _size(image.get("height"), image.get("width")))


def read_coco(path: str, names: LabelNames) -> list[tuple[str, str, Annotated]]:
    """The file name, the id and the objects of each image. The label map has the categories' names, or their ids."""
    with _coco_file(path, 'COCO\'s "images" and "annotations"') as root:
        categories = {_id(each["id"]): str(each.get("name", each["id"])) for each in root.get("categories", [])}
        images = {
            _id(each["id"]): (
                str(each["file_name"]),
                _id(each["id"]),
                Annotated([], _size(each.get("height"), each.get("width"))),
            )
            for each in root["images"]
        }
        require(len(images) == len(root["images"]), "two images have the same id")
        used = {_id(each["category_id"]) for each in root.get("annotations", [])}
        # One choice for the whole file, since a name such as "7" may also be another category's id.
        by_name = all(categories.get(own) in names.labels for own in used) or not used <= names.labels.keys()
        for each in root.get("annotations", []):
            category, image = _id(each["category_id"]), _id(each["image_id"])
            name = categories.get(category, category) if by_name else category
            require(image in images, f"an annotation has the image_id {image}, which no image has")
            images[image][2].objects.append(_coco_object(each, names.label_of(name)))
        return list(images.values())


def read_plain(path: str) -> Annotated:
    objects = []
    for number, line in filled_lines(path):
        with located(f"{path}:{number}"):
            first, *corners = line.split()
            if (label := whole_number(first)) is None:
                raise CaffeError(f"a line must be: label left top right bottom, not {line[:200]!r}")
            objects.append(Object(label, _numbers(corners, 4, "left, top, right and bottom")))
    return Annotated(objects)
