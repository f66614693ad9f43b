"""What the learning layers read: images that are decoded once, cropped, flipped and sent through the frozen layers."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from caffelite.blob import Array, Shape
from caffelite.data.images import read_antialiased
from caffelite.data.workers import Workers
from caffelite.errors import require
from caffelite.methods import feeding
from caffelite.methods.feeding import Samples, collect, feed, rows_of, shuffled_rows
from caffelite.net import Net
from caffelite.preprocessing import Preprocessing, read_pixels

SMALLEST_CROP = 0.6  # of the area of the largest that fits
PASS_SIZE = 32  # of a batch that only goes forward

Batcher = Callable[[Array], Samples]  # gives the samples of some rows


@dataclass(frozen=True)
class Views:
    """How image files are shown to a net whose input has this (channels, height, width)."""

    preprocessing: Preprocessing
    shape: Shape
    crop: bool = False
    mirror: bool = False
    rough: bool = False  # large JPEGs are decoded at a smaller size, which is close enough for training
    workers: Workers = field(default_factory=Workers)

    def read(self, path: Path) -> Array:
        """The pixels that the views are taken from. Random crops need the margins too."""
        images, shape = self.preprocessing, self.shape

        def size_for(size: Shape) -> tuple[int, int]:
            return images.placement(size, shape)[0]

        if images.interpolation == "opencv":
            pixels = read_pixels(path, shape)
            pixels = images.resized(pixels, *size_for(pixels.shape[:2]))
        else:
            pixels = read_antialiased(path, shape[0] == 3, size_for, images.interpolation, self.rough)
        return pixels if self.crop else images.fit(pixels, shape)

    def batch(self, images: Sequence[Array], flips: Iterable[bool], crops: Array | None = None) -> Array:
        """The net's input. `crops` has three numbers from 0 to 1 for each image."""
        batch, steps = np.empty((len(images), *self.shape), np.float32), [-1 if flip else 1 for flip in flips]

        def fill(row: int) -> None:
            pixels = images[row] if crops is None else self._cropped(images[row], *crops[row])
            planes = np.ascontiguousarray(pixels[:, :: steps[row]].transpose(2, 0, 1))  # long rows are quicker
            batch[row] = self.preprocessing.normalize(planes.transpose(1, 2, 0))

        self.workers.map(fill, range(len(images)))
        return batch

    def _cropped(self, pixels: Array, area: float, down: float, across: float) -> Array:
        (rows, columns, channels), (height, width) = pixels.shape, self.shape[1:]
        zoom = min(rows / height, columns / width) * math.sqrt(SMALLEST_CROP + area * (1 - SMALLEST_CROP))
        top, left = down * max(rows - zoom * height, 0), across * max(columns - zoom * width, 0)
        box = left, top, min(left + zoom * width, columns), min(top + zoom * height, rows)
        picture = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR, box)).reshape(height, width, -1)


class FrozenLayers:
    """The start of a net, which does not learn and may have no layers. `blobs` are those that the rest reads."""

    def __init__(self, image: str, blobs: list[str], build: Callable[[int], Net] | None) -> None:
        self._image, self._blobs, self._build = image, blobs, build
        self._nets: dict[int, Net] = {}  # by batch size

    def _net(self, size: int) -> Net:
        assert self._build
        if size not in self._nets:
            self._nets[size] = self._build(size)
        return self._nets[size]

    def are_worth_storing(self, count: int, size: int) -> bool:
        """An early layer's features are far larger than the image, and are computed faster than a disk gives them."""
        if not self._build:
            return False
        blobs = self._net(size).blobs
        floats = sum(blobs[name].count for name in self._blobs)
        return floats <= blobs[self._image].count or 4 * floats * count / size <= feeding.MEMORY_BYTES

    def __call__(self, images: Array) -> Samples:
        """The results are valid until the next call."""
        if not self._build:
            return {self._image: images}
        net = self._net(len(images))
        feed(net, {self._image: images})
        values = net.forward(self._blobs)
        for name in self._blobs:
            require(values[name].shape[:1] == (len(images),), f'"{name}" does not have one row for each image')
            require(np.isfinite(values[name]).all(), f'"{name}" is not finite; check the weights, --mean and --scale')
        return {name: values[name] for name in self._blobs}


def batcher(
    images: Iterator[Array], count: int, views: Views, frozen: FrozenLayers, seed: int, files: ExitStack
) -> Batcher:
    """Take in `count` images from `views.read`, and keep their features where possible, or else their pixels."""
    generator, size = np.random.default_rng([seed, 1]), min(PASS_SIZE, count)
    sides = 1 + views.mirror

    def flips(rows: Array) -> Array:
        return generator.integers(sides, size=len(rows))

    if not views.crop and frozen.are_worth_storing(sides * count, size):
        shown = ((image, flip) for image in images for flip in (False, True)[:sides])
        features = collect(_features(shown, size, views, frozen), sides * count)
        return lambda rows: rows_of(features, sides * rows + flips(rows))

    file = files.enter_context(tempfile.SpooledTemporaryFile(feeding.MEMORY_BYTES))  # noqa: SIM115
    places = []
    for image in images:
        places.append((file.tell(), image.shape))
        file.write(image.tobytes())

    def pixels(start: int, shape: Shape) -> Array:
        file.seek(start)
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)

    def batch(rows: Array) -> Samples:
        crops = generator.random((len(rows), 3)) if views.crop else None
        return frozen(views.batch([pixels(*places[row]) for row in rows], flips(rows), crops))

    return batch


def _features(shown: Iterator[tuple[Array, bool]], size: int, views: Views, frozen: FrozenLayers) -> Iterator[Samples]:
    while some := list(islice(shown, size)):
        some += some[:1] * (size - len(some))  # a batch of another size would need another plan
        yield frozen(views.batch([image for image, _ in some], [flip for _, flip in some]))


def balanced_rows(labels: Array, batch_size: int, seed: int) -> Iterator[Array]:
    """Endless batches in which the classes take turns. Each class goes through all its rows before it repeats one."""
    classes = np.unique(labels)
    members = [shuffled_rows(np.flatnonzero(labels == label), 1, seed + 1 + n) for n, label in enumerate(classes)]
    for turns in shuffled_rows(np.arange(len(classes)), batch_size, seed):
        yield np.concatenate([next(members[turn]) for turn in turns])
