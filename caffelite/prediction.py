"""The likeliest classes of image files, or the objects in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from caffelite.blob import Array
from caffelite.data.workers import Workers
from caffelite.errors import require
from caffelite.formats.text import PathLike, read_text
from caffelite.layers.base import BaseLayer
from caffelite.layers.detection.yolo import YoloOutput
from caffelite.methods.dropout.averaging import ThinnedNets
from caffelite.net import Net
from caffelite.preprocessing import Preprocessing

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


def read_labels(path: PathLike) -> list[str]:
    """One class on each line, in the order of the net's outputs."""
    return [line.strip() for line in read_text(path).rstrip().splitlines()]


def detects(net: Net, blob: str | None = None) -> bool:
    """Whether this blob, or the net's last, comes from a DetectionOutput layer, or one of YOLO's."""
    return _detector(net, _scores_name(net, blob)) is not None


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
    """
    preprocessing, name, is_detector = preprocessing or Preprocessing(), _scores_name(net, blob), detects(net, blob)
    require(
        len(net.inputs) == 1,
        f"{net.engine.file.source} has {len(net.inputs)} inputs; "
        "predicting needs a deploy prototxt with one, for the image",
    )
    require(top >= 1 and (batch_size is None or batch_size >= 1), "top and batch_size must be at least 1")
    require(not is_detector or samples is None, "boxes cannot be averaged over thinned nets; leave samples out")
    require(not is_detector or preprocessing.resize is None, "a detector sees the whole image; leave resize out")
    if isinstance(last := _detector(net, name), YoloOutput) and labels and len(labels) == last.settings.num_classes:
        labels = ["background", *labels]  # Darknet's lists have none, but the layer counts classes from 1
    source, workers = net.blobs[net.inputs[0]], Workers()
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


def _classes(
    name: str, count: int, top: int, labels: Sequence[str] | None, scores: Array, spreads: Array | None = None
) -> list[list[Prediction]]:
    found = f'"{name}" has the shape {scores.shape}'
    fits_yolo = scores.ndim == 4 and any(scores.shape[1] % n == 0 and scores.shape[1] > 5 * n for n in (3, 5))
    require(
        sum(size > 1 for size in scores.shape[1:]) <= 1,
        f"{found}: a map for each image, such as a score for each pixel, not a row of scores. "
        "Name a blob of class scores with --blob, or read the map from net.forward() in Python."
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
