"""The likeliest classes of image files, the objects in them, or the class of each pixel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from caffelite.blob import Array, Blob
from caffelite.data.workers import Workers
from caffelite.errors import require
from caffelite.formats.text import PathLike
from caffelite.layers.base import BaseLayer
from caffelite.layers.detection.yolo import YoloOutput
from caffelite.methods.dropout.averaging import ThinnedNets
from caffelite.methods.record import read_labels as read_labels
from caffelite.methods.record import record_of
from caffelite.methods.segmentation import Mask, MaskReader
from caffelite.net import Net
from caffelite.preprocessing import Preprocessing, read_pixels

CLASSIFIER_BATCH = 16
YOLO_HINT = (
    " If these are YOLO's grids, end the net with a Yolov3DetectionOutput or YoloDetectionOutput layer "
    "that has the anchors from Darknet's cfg file."
)


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str  # the index as text, if there are no labels
    score: float
    spread: float | None = None  # over thinned nets
    box: tuple[float, ...] | None = None  # left, top, right and bottom, as shares of the image's width and height


def detects(net: Net, blob: str | None = None) -> bool:
    """Whether this blob, or the net's last, comes from a DetectionOutput layer, or one of YOLO's."""
    return _detector(net, _scores_name(net, blob)) is not None


def segments(net: Net, blob: str | None = None) -> bool:
    """Whether this blob, or the net's last, is a map for each image."""
    shape = net.engine.blob(_scores_name(net, blob)).shape
    return len(shape) == 4 and min(shape[2:]) > 1 and not detects(net, blob)


def remembered_preprocessing(net: Net, blob: str | None = None) -> Preprocessing:
    """The model's record, or Caffe's defaults. Boxes and masks need the whole image, so for them nothing is cropped."""
    whole = detects(net, blob) or segments(net, blob)
    return record_of(net).preprocessing.overridden(resize=0 if whole else None)


def remembered_labels(net: Net, blob: str | None = None) -> Sequence[str] | None:
    """The model's class names, unless this blob has something else than their scores."""
    labels, shape = record_of(net).labels, net.engine.blob(_scores_name(net, blob)).shape
    fits = labels and (len(labels) in shape[1:] or detects(net, blob) or (segments(net, blob) and shape[1] == 1))
    return labels if fits else None


def _image_input(net: Net) -> Blob:
    require(
        len(net.inputs) == 1,
        f"{net.engine.file.source} has {len(net.inputs)} inputs; "
        "predicting needs a deploy prototxt with one, for the image",
    )
    return net.blobs[net.inputs[0]]


def _detector(net: Net, name: str) -> BaseLayer | None:
    layers = (instance.layer for instance in net.engine.instances if name in instance.message.top)
    return next((layer for layer in layers if layer.type.endswith("DetectionOutput")), None)


def _scores_name(net: Net, blob: str | None) -> str:
    names = [name for name in net.blobs if name in net.outputs]
    require(blob or names, f"{net.engine.file.source} has no output")
    return blob or names[-1]


def predict(
    net: Net,
    images: Sequence[PathLike],
    preprocessing: Preprocessing | None = None,
    *,
    labels: Sequence[str] | None = None,
    top: int = 5,
    threshold: float = 0.5,
    samples: int | None = None,
    batch_size: int | None = None,
    blob: str | None = None,
) -> Iterator[list[Prediction]]:
    """For each image, its `top` classes, or for a detector the boxes that score `threshold` or more, best first.

    The scores are those of `blob`, or of the last output. With `samples`, they are averaged over thinned nets.
    `preprocessing` and `labels` default to what the model remembers.
    """
    source, name, is_detector = _image_input(net), _scores_name(net, blob), detects(net, blob)
    preprocessing = preprocessing or remembered_preprocessing(net, blob)
    labels = remembered_labels(net, blob) if labels is None else labels
    require(top >= 1 and (batch_size is None or batch_size >= 1), "top and batch_size must be at least 1")
    require(not is_detector or samples is None, "boxes cannot be averaged over thinned nets; leave samples out")
    require(not is_detector or preprocessing.resize is None, "a detector sees the whole image; leave resize out")
    if isinstance(last := _detector(net, name), YoloOutput) and labels and len(labels) == last.settings.num_classes:
        labels = ["background", *labels]  # Darknet's lists have none, but the layer counts classes from 1
    workers = Workers()
    shape, size = source.shape[1:], batch_size or (1 if is_detector else CLASSIFIER_BATCH)
    thinned = None if samples is None else ThinnedNets(net)
    for first in range(0, len(images), size):
        batch = workers.map(lambda path: preprocessing.load(path, shape), images[first : first + size])
        source.reshape(len(batch), *shape)
        np.stack(batch, out=source.data)
        if thinned is not None and samples is not None:
            yield from _classes(name, len(batch), top, labels, *thinned.forward(samples, [name])[name])
        elif is_detector:
            yield from _objects(net.forward([name])[name].reshape(-1, 7), len(batch), threshold, labels)
        else:
            yield from _classes(name, len(batch), top, labels, net.forward([name])[name])


def segment(
    net: Net,
    images: Sequence[PathLike],
    preprocessing: Preprocessing | None = None,
    *,
    threshold: float = 0.5,
    batch_size: int = 1,
    blob: str | None = None,
) -> Iterator[Mask]:
    """For each image, the class of each of its pixels, from the map in `blob` or in the last output.

    A map with one channel gives class 1 where the probability is `threshold` or more, unless it comes from ArgMax.
    """
    source, name = _image_input(net), _scores_name(net, blob)
    preprocessing = preprocessing or remembered_preprocessing(net, blob)
    require(segments(net, blob), f'"{name}" has the shape {net.blobs[name].shape}, which is no map for each image')
    require(preprocessing.resize is None, "a mask covers the whole image; leave resize out")
    require(batch_size >= 1, "batch_size must be at least 1")
    shape, workers, reader = source.shape[1:], Workers(), MaskReader(net, name, threshold)

    def load(path: PathLike) -> tuple[Array, tuple[int, int]]:
        pixels = read_pixels(path, shape)
        return preprocessing.normalize(preprocessing.fit(pixels, shape)), pixels.shape[:2]

    for first in range(0, len(images), batch_size):
        inputs, sizes = zip(*workers.map(load, images[first : first + batch_size]))
        source.reshape(len(inputs), *shape)
        np.stack(inputs, out=source.data)
        maps = net.forward([name])[name]
        require(
            len(maps) == len(inputs), f'"{name}" has the shape {maps.shape}, not a map for each of {len(inputs)} images'
        )
        yield from workers.map(lambda pair: reader.mask(*pair), list(zip(maps, sizes)))


def _classes(
    name: str, count: int, top: int, labels: Sequence[str] | None, scores: Array, spreads: Array | None = None
) -> list[list[Prediction]]:
    found = f'"{name}" has the shape {scores.shape}'
    fits_yolo = scores.ndim == 4 and any(scores.shape[1] % n == 0 and scores.shape[1] > 5 * n for n in (3, 5))
    require(
        sum(size > 1 for size in scores.shape[1:]) <= 1,
        f"{found}: a map for each image, such as a score for each pixel, not a row of scores. "
        "Write its masks with --output, or with segment() in Python, or name a blob of class scores with --blob."
        + YOLO_HINT
        * fits_yolo,
    )
    require(
        scores.shape[:1] == (count,),
        f"{found}, not a row of scores for each of {count} images. "
        f"Name another with --blob{', or try --batch_size 1' if count > 1 and scores.shape[:1] == (1,) else ''}.",
    )
    scores = scores.reshape(count, -1)
    classes = scores.shape[1]
    require(labels is None or len(labels) == classes, f"there are {len(labels or ())} labels for {classes} classes")
    return [
        [
            Prediction(i, _label(i, labels), float(row[i]), None if spreads is None else float(spreads[image].flat[i]))
            for i in np.argsort(-row, kind="stable")[:top].tolist()
        ]
        for image, row in enumerate(scores)
    ]


def _objects(rows: Array, count: int, threshold: float, labels: Sequence[str] | None) -> list[list[Prediction]]:
    found: list[list[Prediction]] = [[] for _ in range(count)]
    for image, index, score, *box in rows[np.argsort(-rows[:, 2], kind="stable")].tolist():
        if index >= 0 and score > 0 and score >= threshold:  # an image with no detection has a row of padding
            found[int(image)].append(Prediction(int(index), _label(int(index), labels), score, box=tuple(box)))
    return found


def _label(index: int, labels: Sequence[str] | None) -> str:
    if labels is None:
        return str(index)
    require(index < len(labels), f"the net found class {index}, but there are only {len(labels)} labels")
    return labels[index]
