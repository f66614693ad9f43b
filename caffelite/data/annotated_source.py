"""Batches from a database of SSD's AnnotatedDatums, whose boxes follow each change to their image."""

from __future__ import annotations

import numpy as np
from google.protobuf.message import DecodeError

from caffelite.blob import Array
from caffelite.data.boxes import UNIT, areas, coverages, seen_from, sides_of
from caffelite.data.database import record_name
from caffelite.data.datum import datum_image
from caffelite.data.datum_source import DatumSource
from caffelite.data.distortion import Distortion
from caffelite.data.resizing import for_each_channel, on_canvas
from caffelite.data.sampling import Sampler
from caffelite.data.stream import Cursor
from caffelite.data.transform import Transform
from caffelite.data.workers import Workers
from caffelite.errors import CaffeError, require
from caffelite.proto.caffe_pb2 import AnnotatedDatum, Datum, EmitConstraint, LayerParameter

BOX = slice(3, 7)  # in a column of: image, label, instance, left, top, right, bottom, difficult
MAX_EXPANSION = 100
CANVAS_PIXELS = 2**23  # from 4 times this on, a part that is about to be resized skips rows and columns
_AUGMENTING = 1  # sets a record's random stream apart from the one that resizes it


def parse_annotated(record: bytes) -> AnnotatedDatum:
    try:
        message = AnnotatedDatum.FromString(record)
    except DecodeError:
        message = AnnotatedDatum()
    require(message.HasField("datum"), "the record is not an AnnotatedDatum; make the database with convert_annoset")
    return message


def _objects(message: AnnotatedDatum) -> Array:
    rows = [
        (0, group.group_label, each.instance_id, box.xmin, box.ymin, box.xmax, box.ymax, box.difficult)
        for group in message.annotation_group
        for each in group.annotation
        for box in [each.bbox]
    ]
    objects = np.array(rows, np.float32).reshape(-1, 8).T
    require(np.isfinite(objects).all(), "a box has a corner that is not finite")
    return objects


class AnnotatedSource(DatumSource):
    """Each image is distorted, expanded and sampled here, and then resized, cropped and mirrored by the transform."""

    def __init__(self, layer: LayerParameter, transform: Transform) -> None:
        settings = layer.transform_param
        self._sampler = Sampler(layer.annotated_data_param.batch_sampler)
        self._distortion = Distortion(settings.distort_param) if settings.HasField("distort_param") else None
        self._expansion = settings.expand_param if settings.HasField("expand_param") else None
        self._emit = settings.emit_constraint if settings.HasField("emit_constraint") else None
        is_in_range = 1 <= settings.expand_param.max_expand_ratio <= MAX_EXPANSION
        require(is_in_range, f"max_expand_ratio must be from 1 to {MAX_EXPANSION}")
        self._background = transform.mean_values.ravel()
        if transform.mean_image is not None:
            self._background = transform.mean_image.mean((1, 2))
        super().__init__(layer.data_param.source, transform, layer.data_param.shuffle)
        first = parse_annotated(self._database.first()[1])
        self._has_boxes = first.HasField("type") or layer.annotated_data_param.HasField("anno_type")
        self.first_boxes = max(1, _objects(first).shape[1]) if self._has_boxes else 0

    def _datum(self, record: bytes) -> Datum:
        return parse_annotated(record).datum

    def _within(self, frame: Array, objects: Array) -> Array:
        """The objects that a frame keeps, in its units."""
        boxes = objects[BOX]
        seen = seen_from(frame, boxes)
        kept = (seen[2] > seen[0]) & (areas(seen) > 0)
        if self._emit and self._emit.emit_type == EmitConstraint.CENTER:
            centres = (boxes[:2] + boxes[2:]) / 2
            kept &= ((centres >= frame[:2]) & (centres <= frame[2:])).all(0)
        elif self._emit:
            kept &= coverages(boxes, frame)[:, 0] > self._emit.emit_overlap
        objects = objects[:, kept]
        objects[BOX] = seen[:, kept]
        return objects

    def _augment(self, image: Array, objects: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """The part is chosen first, so that only its pixels are distorted, and only its share of the canvas made."""
        size = canvas = np.array(image.shape[1::-1])  # like `origin` and `start`, it is x and y
        origin = np.zeros(2, int)
        if self._expansion and random.random() < self._expansion.prob:
            canvas = (size * random.uniform(1, self._expansion.max_expand_ratio)).astype(int)
            origin = (random.random(2) * (canvas - size)).astype(int)
            frame = np.concatenate([-origin, canvas - origin], dtype=np.float32)[:, None] / sides_of(*image.shape[:2])
            objects = self._within(frame, objects)
        part = self._sampler.choose(objects[BOX], random)
        if part is not UNIT:
            objects = self._within(part, objects)
        corners = (part * sides_of(*canvas[::-1])).reshape(2, 2)
        start = np.minimum(corners[0].astype(int), canvas - 1) - origin
        extent = np.maximum((corners[1] - corners[0]).astype(int), 1)
        if self._transform.resizer and (step := int(np.sqrt(extent.prod(dtype=float) / CANVAS_PIXELS))) > 1:
            image, size, start, extent = image[::step, ::step], -(-size // step), start // step, -(-extent // step)
        (left, top), (right, bottom) = start.clip(0, size), (start + extent).clip(0, size)
        image = image[top:bottom, left:right]
        if self._distortion:
            image = self._distortion.distort(image, random)
        if image.shape[:2] != tuple(extent[::-1]):
            colour = for_each_channel(self._background, image, "mean_value")
            image = on_canvas(image, extent[1], extent[0], top - start[1], left - start[0], colour)
        return image, objects

    def _follow(self, objects: Array, height: int, width: int, draw: Array) -> Array:
        """The objects of an image of this size, after the transform."""
        resizer = self._transform.resizer
        if resizer:
            objects[BOX] = resizer.place(objects[BOX], height, width)
        crop = self._transform.crop_box(height, width, draw)
        objects = self._within(crop, objects)
        if self._transform.mirror and draw[0] & 1:
            objects[[3, 5]] = 1 - objects[[5, 3]]
        if resizer:
            objects[BOX] = resizer.in_units(objects[BOX], crop, height, width)
        return objects

    def _draws(self, cursor: Cursor) -> Array:
        return cursor.draws()

    def _arrays(self, keys: list[bytes], records: list[bytes], draws: Array | None, pool: Workers) -> tuple[Array, ...]:
        assert draws is not None
        labels, found = np.empty(len(records), np.float32), [np.empty(0)] * len(records)

        def load(item: int) -> Array:
            message = parse_annotated(records[item])
            if message.annotation_group and not self._has_boxes:
                raise CaffeError("it has boxes, but the first record has no type; set anno_type: BBOX")
            image = datum_image(message.datum, self._transform.color).transpose(1, 2, 0)
            image, objects = self._augment(image, _objects(message), np.random.default_rng([draws[item], _AUGMENTING]))
            objects[0], labels[item] = item, message.datum.label
            found[item] = self._follow(objects, image.shape[0], image.shape[1], draws[item : item + 1])
            return image.transpose(2, 0, 1)

        images = self._transform.gather(load, lambda item: record_name(self._path, keys[item]), len(keys), draws, pool)
        if not self._has_boxes:
            return images, labels.reshape(-1, 1, 1, 1)
        rows = np.concatenate(found, axis=1).T
        return images, (rows if len(rows) else np.full((1, 8), -1, np.float32))[None, None]
