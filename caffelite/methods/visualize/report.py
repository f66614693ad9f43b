"""A report on what a net's units respond to: the first filters, and each channel's top patches with reconstructions."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.data.workers import Workers
from caffelite.errors import require, suggestion
from caffelite.formats.atomic import refuse_existing
from caffelite.formats.text import PathLike
from caffelite.methods.record import record_of
from caffelite.methods.surgery import has_filters
from caffelite.methods.visualize import mosaics
from caffelite.methods.visualize.deconvnet import Twin
from caffelite.methods.visualize.framing import frame, is_shown_whole
from caffelite.methods.visualize.main_path import default_layers, default_method
from caffelite.methods.visualize.receptive_field import Field, receptive_box, receptive_fields
from caffelite.net import Net
from caffelite.preprocessing import Preprocessing
from caffelite.reports.page import PAGE, Report
from caffelite.support.progress import track

SIDE = 3  # each channel shows a square of patches
TOP = SIDE * SIDE
SHEET_CHANNELS = 24
KEPT_PIXEL_BYTES = 2**28  # of resized images, which saves decoding them again for each layer
RECONSTRUCTED_PIXELS = 2**18  # in one pass, which keeps the values and the gradient of every layer
FILTER_COLUMNS, MOST_FILTERS = 16, 256


def visualize(
    net: Net,
    images: Sequence[PathLike],
    output: PathLike,
    preprocessing: Preprocessing | None = None,
    *,
    layers: Sequence[str] | None = None,
    channels: int = 24,
    method: str | None = None,
    batch_size: int = 16,
    force: bool = False,
) -> Path:
    """Write the report into the folder `output`, and return its page. The net's input is overwritten.

    `layers` names layers or blobs; by default, up to five along the main path. Of each, the first `channels` are
    shown, or all for 0. `preprocessing` defaults to what the model remembers, and `method` to what suits the net.
    """
    source = net.engine.file.source
    require(len(net.inputs) == 1, f"{source} has {len(net.inputs)} inputs; give a deploy prototxt with one, the image")
    require(len(images), "there are no images")
    require(channels >= 0 and batch_size >= 1, "channels must be at least 0, and batch_size at least 1")
    refuse_existing(Path(output, PAGE), force)
    feeder = _Feeder(net, images, preprocessing or record_of(net).preprocessing, batch_size)
    feeder.feed([0])
    net.reshape()
    blobs = {name: _blob_name(net, name) for name in layers or default_layers(net)}
    fields, method = receptive_fields(net), method or default_method(net)
    twins = {name: Twin(net, blob, method) for name, blob in blobs.items()}
    strongest = {blob: Strongest(net, blob, channels) for blob in blobs.values()}
    report = Report(output, f"Inside {net.name or Path(source).name}", force=force)
    for batch in track(_batches(len(images), batch_size), "Searching"):
        feeder.feed(batch)
        values = net.forward(list(strongest))
        for blob, best in strongest.items():
            best.add(values[blob], batch)

    report.text(
        f"Each channel shows its strongest activations among {len(images):,} images, at most one from each, strongest "
        f"first. On the left are the patches that the units see. On the right is what in them excited the unit, by the "
        f"{method} method, with zero as grey. Tiles are empty where too few images excited a channel."
    )
    _show_filters(report, net, feeder.preprocessing.rgb)
    for number, (name, blob) in enumerate(blobs.items(), 1):
        _show_layer(report, f"layer{number}", name, strongest[blob], fields[blob], twins.pop(name), feeder)
        gc.collect()  # a net has cycles, so its buffers would outlast it
    rows = (
        (name, channel, rank + 1, os.fspath(images[image]), " ".join(map(str, position)), value)
        for name, blob in blobs.items()
        for channel, rank, image, position, value in strongest[blob].entries()
    )
    report.csv("activations", ["layer", "channel", "rank", "image", "position", "activation"], rows)
    return report.save()


class Strongest:
    """The highest activations so far of a blob's first channels, one from each image, as arrays of (rank, channel)."""

    def __init__(self, net: Net, blob: str, channels: int) -> None:
        shape = net.blobs[blob].shape
        require(len(shape) >= 2 and all(shape), f'"{blob}" has the shape {shape}, so it has no channels')
        self.blob, self.shape = blob, shape[1:]
        self.channels = min(channels or shape[1], shape[1])
        self.values, self.images, self.places = (np.zeros((0, self.channels), kind) for kind in (np.float32, int, int))

    def add(self, values: Array, images: Sequence[int]) -> None:
        require(values.shape == (len(images), *self.shape), f'"{self.blob}" does not have one entry for each image')
        planes = values[:, : self.channels].reshape(len(images), self.channels, -1)
        require(np.isfinite(planes).all(), f'"{self.blob}" is not finite; check the weights, the mean and the scale')
        new = planes.max(2), np.repeat(np.array(images)[:, None], self.channels, 1), planes.argmax(2)
        merged = [np.concatenate(pair) for pair in zip((self.values, self.images, self.places), new)]
        order = np.argsort(-merged[0], 0, kind="stable")[:TOP]
        self.values, self.images, self.places = (np.take_along_axis(array, order, 0) for array in merged)

    def entries(self, channels: range | None = None) -> Iterator[tuple[int, int, int, tuple[int, ...], float]]:
        """The channel, rank, image, position and value of each. An activation of zero shows nothing, so is left out."""
        for channel in channels or range(self.channels):
            for rank in np.flatnonzero(self.values[:, channel]).tolist():
                position = tuple(map(int, np.unravel_index(self.places[rank, channel], self.shape[1:])))
                yield channel, rank, int(self.images[rank, channel]), position, float(self.values[rank, channel])


class _Feeder:
    """Puts image files into the net's input."""

    def __init__(self, net: Net, paths: Sequence[PathLike], preprocessing: Preprocessing, batch_size: int) -> None:
        self.preprocessing, self.batch_size = preprocessing, batch_size
        self._input, self._workers = net.blobs[net.inputs[0]], Workers()
        self.shape = shape = self._input.shape[1:]

        @lru_cache(KEPT_PIXEL_BYTES // max(1, math.prod(shape)))
        def fitted(image: int) -> Array:
            return preprocessing.pixels(paths[image], shape).copy()

        self._fitted = fitted

    def feed(self, images: Sequence[int]) -> list[Array]:
        """Returns the pixels as the net gets them, before the mean and the scale."""
        distinct = list(dict.fromkeys(images))
        loaded = dict(zip(distinct, self._workers.map(self._load, distinct)))
        self._input.reshape(len(images), *self.shape)
        np.stack([loaded[image][1] for image in images], out=self._input.data)
        return [loaded[image][0] for image in images]

    def _load(self, image: int) -> tuple[Array, Array]:
        pixels = self._fitted(image)
        return pixels, self.preprocessing.normalize(pixels)


def _batches(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def _blob_name(net: Net, name: str) -> str:
    tops = {layer: names[0] for layer, names in net.top_names.items() if names}
    known = {blob: blob for blob in net.blobs} | tops
    require(name in known, f'{net.engine.file.source} has no layer or blob "{name}".{suggestion(name, known)}')
    return known[name]


def _show_filters(report: Report, net: Net, rgb: bool) -> None:
    instance = next((instance for instance in net.engine.instances if has_filters(instance.message)), None)
    if instance is None:
        return
    weights, seen = instance.layer.blobs[0], instance.bottoms[0].shape[1:]
    filters = weights.values.read(weights.shape)
    if filters.ndim == 2:
        filters = filters.T if instance.message.inner_product_param.transpose else filters
        image = net.blobs[net.inputs[0]].shape[1:]
        shape = seen if len(seen) == 3 else image
        filters = filters.reshape(-1, *shape) if filters.shape[1] == np.prod(shape) else filters
    if filters.ndim == 4 and filters.shape[1] in (1, 3):
        shown = [mosaics.tile(mosaics.signed_pixels(each, rgb), mosaics.SMALL_TILE) for each in filters[:MOST_FILTERS]]
        report.heading(f"Filters of {instance.message.name}")
        caption = f"{len(shown)} of {len(filters)} filters of {_size(filters.shape[2:])}, row by row."
        report.image("filters", mosaics.png(mosaics.grid(shown, FILTER_COLUMNS, 6)), caption)


def _show_layer(
    report: Report, stem: str, name: str, best: Strongest, field: Field | None, twin: Twin, feeder: _Feeder
) -> None:
    _, size = receptive_box(field, (0, 0), feeder.shape[1:])
    report.heading(name)
    whole = is_shown_whole(field, feeder.shape[1:])
    side, columns = (mosaics.SMALL_TILE, 3) if whole else (mosaics.LARGE_TILE, 2)
    cropped = "" if whole else " Tiles are cropped to where the reconstruction lies, and a ring marks the unit's place."
    report.text(f"{best.channels} of {best.shape[0]} channels. Each unit sees {_size(size)} pixels.{cropped}")
    blank = mosaics.tile(np.full((*size, 1), mosaics.EMPTY, np.uint8), side)
    for channels in track(_batches(best.channels, SHEET_CHANNELS), f"Reconstructing {name}"):
        tiles = {channel: ([blank] * TOP, [blank] * TOP) for channel in channels}
        for channel, rank, patch, reconstruction in _reconstruct(best, channels, field, twin, feeder, side):
            tiles[channel][0][rank], tiles[channel][1][rank] = patch, reconstruction
        cells = [
            mosaics.labelled(mosaics.grid([mosaics.grid(half, SIDE, 1) for half in halves], 2, 5), f"channel {channel}")
            for channel, halves in tiles.items()
        ]
        sheet = mosaics.png(mosaics.grid(cells, columns, mosaics.MARGIN))
        report.image(f"{stem}_{channels[0]}", sheet, f"{name}, channels {channels[0]} to {channels[-1]}.")


def _reconstruct(
    best: Strongest, channels: range, field: Field | None, twin: Twin, feeder: _Feeder, side: int
) -> Iterator[tuple[int, int, Array, Array]]:
    """The channel and the rank of each entry, with the tiles of its patch and its reconstruction."""
    entries = sorted(best.entries(channels), key=lambda entry: entry[2])  # a batch decodes each image only once
    batch_size = min(feeder.batch_size, max(RECONSTRUCTED_PIXELS // math.prod(feeder.shape[1:]), 1))
    for batch in _batches(len(entries), batch_size):
        chosen, ranks, images, positions, _ = zip(*entries[batch.start : batch.stop])
        pictures = feeder.feed(images)
        twin.repeat_pass()
        projections = twin.project(chosen, positions)
        for channel, rank, position, pixels, planes in zip(chosen, ranks, positions, pictures, projections):
            corner, size, unit = frame(field, position, best.shape[1:], planes)
            shown = mosaics.cut(planes.transpose(1, 2, 0), corner, size, 0).transpose(2, 0, 1)
            patch = mosaics.tile(mosaics.cut(pixels[..., ::-1], corner, size), side, unit)
            yield channel, rank, patch, mosaics.reconstruction_tile(shown, side, feeder.preprocessing.rgb)


def _size(lengths: Sequence[int] | Array) -> str:
    return " × ".join(map(str, lengths))
