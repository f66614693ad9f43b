"""The files with which `train`, here or in Caffe, goes on from where fine-tuning ended, and scores as it did."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.data.datum import image_record
from caffelite.data.images import encode_image
from caffelite.data.writer import create_database, refuse_database
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.blobs import write_blob
from caffelite.formats.prototxt import write_prototxt
from caffelite.methods.image_folder import ImageFolder
from caffelite.methods.surgery import Layers, unused_name
from caffelite.methods.transfer.adaptation import Adaptation
from caffelite.methods.transfer.inputs import Views
from caffelite.proto.caffe_pb2 import TEST, TRAIN, DataParameter, Datum, LayerParameter, NetParameter, SolverParameter

TRAIN_VAL, SOLVER, MEAN = "train_val.prototxt", "solver.prototxt", "mean.binaryproto"
LISTS: dict[int, str] = {TRAIN: "train.txt", TEST: "val.txt"}
DATABASES: dict[int, str] = {TRAIN: "train_lmdb", TEST: "val_lmdb"}
LARGEST_RAW = 128 * 128  # pixels of the input. Larger training images are stored as JPEG.


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join(os.fsencode(line) + b"\n" for line in lines))


class TrainingFiles:
    """Caffe's ImageData layer can only stretch images, in its own way. Any others go to databases, already resized."""

    def __init__(self, output: Path, views: Views, parts: dict[int, ImageFolder], force: bool) -> None:
        self._output, self._views, self._parts, self._force = output, views, parts, force
        images, shape = views.preprocessing, views.shape
        self._mean, self._scale = (
            each(shape)[:: -1 if images.rgb else 1] for each in (images.mean_for, images.scale_for)
        )
        self._has_mean_image = self._mean[0].size > 1
        self._has_databases = images.resize_for(shape) != shape[1:] or images.interpolation != "opencv"
        self._crops = self._has_databases and views.crop and shape[1] == shape[2] and not self._has_mean_image
        for name in (TRAIN_VAL, SOLVER, *LISTS.values(), *[MEAN] * self._has_mean_image):
            refuse_existing(output / name, force)
        for name in DATABASES.values() if self._has_databases else ():
            refuse_database(output / name, force)

    def read(self, phase: int, views: Views, files: ExitStack) -> Iterator[Array]:
        """The pixels of a phase's images. On the way they go to its database, which appears once `files` closes."""
        part = self._parts[phase]
        if not self._has_databases:
            yield from views.workers.stream(views.read, part.paths)
            return

        def read(row: int) -> tuple[Array, bytes]:
            pixels = views.read(part.paths[row])
            return pixels, self._record(pixels, int(part.labels[row]), phase)

        database = files.enter_context(create_database(self._output / DATABASES[phase], force=self._force))
        for row, (pixels, record) in enumerate(views.workers.stream(read, range(len(part.paths)))):
            database.put(b"%010d" % row, record)
            yield pixels

    def _record(self, pixels: Array, label: int, phase: int) -> bytes:
        height, width = self._views.shape[1:]
        if not self._crops:
            top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
            pixels = pixels[top : top + height, left : left + width]
        if phase == TEST or height * width <= LARGEST_RAW:
            return image_record(pixels.transpose(2, 0, 1), label)
        return Datum(data=encode_image(pixels, "jpg"), label=label, encoded=True).SerializeToString()

    def write(self, net: Adaptation, layers: Layers, settings: SolverParameter, batch_size: int) -> None:
        for phase, part in self._parts.items():
            lines = (f"{path.absolute()} {label}" for path, label in zip(part.paths, part.labels))
            write_lines(self._output / LISTS[phase], lines)
        if self._has_mean_image:
            write_blob(self._output / MEAN, np.broadcast_to(self._mean, (1, *net.shape)))
        by_channel = self._channel_layers(net.image, layers)
        tops = [by_channel[0].bottom[0] if by_channel else net.image, net.label]
        layers, held_out = [*by_channel, *layers], len(self._parts[TEST].paths)
        sizes = {TRAIN: batch_size, TEST: math.gcd(held_out, batch_size)} if held_out else {TRAIN: batch_size}
        sources = [self._source(unused_name("images", layers), tops, *each) for each in sizes.items()]
        name = unused_name("accuracy", layers)
        accuracy = LayerParameter(name=name, type="Accuracy", bottom=[net.scores, net.label], top=[name])
        accuracy.include.add(phase=TEST)
        write_prototxt(NetParameter(name=net.name, layer=[*sources, *layers, accuracy]), self._output / TRAIN_VAL)
        write_prototxt(self._solver(settings, held_out and held_out // sizes[TEST]), self._output / SOLVER)

    def _channel_layers(self, top: str, others: Layers) -> Layers:
        """Data layers give only BGR, and have one scale for all channels."""
        is_reversed, is_scaled = self._views.preprocessing.rgb, len(self._scale) > 1
        if self._views.shape[0] == 1 or not (is_reversed or is_scaled):
            return []
        planes = [unused_name(colour, others) for colour in ("blue", "green", "red")]
        bottom = unused_name("bgr", others)
        layers = [LayerParameter(name=unused_name("planes", others), type="Slice", bottom=[bottom], top=planes)]
        for index, scale in enumerate(self._scale.ravel() if is_scaled else ()):
            name = unused_name(f"{planes[index]}_scaled", others)
            layers.append(LayerParameter(name=name, type="Power", bottom=[planes[index]], top=[name]))
            layers[-1].power_param.scale, planes[index] = scale, name
        order = planes[::-1] if is_reversed else planes
        return [*layers, LayerParameter(name=unused_name("channels", others), type="Concat", bottom=order, top=[top])]

    def _source(self, name: str, tops: list[str], phase: int, batch_size: int) -> LayerParameter:
        channels, height, width = self._views.shape
        source = LayerParameter(name=name, type="Data" if self._has_databases else "ImageData", top=tops)
        source.include.add(phase=phase)
        transform = source.transform_param
        if len(self._scale) == 1:
            transform.scale = self._scale.item()
        if self._has_mean_image:
            transform.mean_file = (self._output / MEAN).as_posix()
        else:
            transform.mean_value.extend(self._mean.ravel().tolist())
        if phase == TRAIN and self._views.mirror:
            transform.mirror = True
        if phase == TRAIN and self._crops:
            transform.crop_size = height
        if self._has_databases:
            stored = source.data_param
            stored.source = (self._output / DATABASES[phase]).as_posix()
            stored.backend, stored.batch_size = DataParameter.LMDB, batch_size
        else:
            listed = source.image_data_param
            listed.source, listed.batch_size = (self._output / LISTS[phase]).as_posix(), batch_size
            listed.shuffle, listed.is_color = phase == TRAIN, channels == 3
            listed.new_height, listed.new_width = height, width
        return source

    def _solver(self, settings: SolverParameter, test_batches: int) -> SolverParameter:
        """Caffe has no AdamW, cosine or warm-up, and its Adam would make far more of the same weight decay."""
        settings = copy.deepcopy(settings)
        settings.ClearField("warmup_iter")
        settings.ClearField("weight_decay")
        settings.type, settings.lr_policy, settings.power = "Adam", "poly", 1
        settings.net, settings.snapshot_prefix = ((self._output / name).as_posix() for name in (TRAIN_VAL, "snapshot"))
        settings.display = settings.average_loss
        if test_batches:
            settings.MergeFrom(SolverParameter(test_iter=[test_batches], test_interval=settings.display))
        return settings
