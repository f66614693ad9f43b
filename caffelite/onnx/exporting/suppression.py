"""What the converters of detectors share. Comments give shapes: N images, G groups, K candidates in each.

OpenCV takes no empty tensor, so none arises on the way, even where nothing is found.
"""

from __future__ import annotations

import math

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter


def some_offsets(random: np.random.Generator, shape: Shape) -> Array:
    return random.normal(0, 0.5, shape)


def some_places(random: np.random.Generator, count: int) -> Array:
    """Up to 400 of `count` places, shuffled. Half are the last ones, which are neighbours, so their boxes overlap."""
    return random.permutation(np.union1d(random.integers(count, size=200), np.arange(count)[-200:]))


def _is_first(writer: LayerWriter, count: int) -> str:
    return writer.op("Relu", writer.op("Sub", 1.0, writer.positions(count)))


def picked(writer: LayerWriter, rows: str, places: str) -> str:
    """From rows of [N, candidates, width], those at each image's `places`, as [N, places, width]."""
    return writer.op("GatherND", rows, writer.reshape(places, 0, -1, 1), batch_dims=1)


def suppressed(
    writer: LayerWriter,
    boxes: str,
    scores: str,
    count: int,
    overlap: float,
    *,
    threshold: float = -math.inf,
    wanted: int | None = None,
    margin: int = 0,
) -> str:
    """The flat scores, with -inf for the boxes that are suppressed in their group. Each group's are falling.

    The first of each group stays, even if it is not above the `threshold`.
    """
    op, flat = writer.op, writer.reshape(scores, -1)
    low, high = writer.ops("Split", 2, writer.reshape(boxes, -1, count, 4), axis=-1)
    high = writer.affine(high, 1, margin)
    # A box with no area overlaps nothing. Runtimes differ on those, so each becomes a square far from all others.
    apart = op("Add", writer.affine(writer.positions(count, 1), -2), np.array([0.0, 0, 1, 1]) - 1e6)
    has_area = op("Greater", op("ReduceMin", op("Sub", high, low), axes=[2]), 0.0)
    upright = writer.reshape(op("Where", has_area, op("Concat", low, high, axis=-1), apart), 0, 0, 4)
    # Ranks stand in for the scores, since runtimes differ on ties, and OpenCV takes no threshold below 0.
    passes = op("Cast", op("Greater", writer.reshape(scores, -1, 1, count), threshold), to=FLOAT)
    ranks = op(
        "Mul", op("Add", passes, _is_first(writer, count)), op("Sub", writer.real(count), writer.positions(count))
    )
    limits = [wanted or count], [min(overlap, 1.0)], [0.5]
    chosen = op("NonMaxSuppression", upright, ranks, *limits)  # rows of: group, 0, candidate
    places = op("Add", op("Mul", op("Gather", chosen, 0, axis=1), count), op("Gather", chosen, 2, axis=1))
    return op("ScatterElements", op("Expand", -math.inf, op("Shape", flat)), places, op("Gather", flat, places))


def listed(writer: LayerWriter, is_kept: str, count: int, *columns: tuple[str, int]) -> tuple[str, str]:
    """For the candidates that are kept, of `count` an image: a column of their images, and their other columns.

    Each of `columns` is a value, and how many numbers it has for each candidate.
    """
    op, kept = writer.op, writer.reshape(writer.op("NonZero", writer.reshape(is_kept, -1)), -1)
    images = op("Unsqueeze", op("Cast", op("Div", kept, count), to=FLOAT), [1])
    return images, op("Concat", *(op("Gather", writer.reshape(x, -1, width), kept) for x, width in columns), axis=1)


def detections(writer: LayerWriter, kept: str, threshold: float, count: int, *columns: tuple[str, int]) -> str:
    """The top of a detector whose `kept` scores are [N, count]. With no detection, each image has a row of -1."""
    op, found = writer.op, writer.op("Cast", writer.op("Greater", kept, threshold), to=FLOAT)
    blank = op("Sub", 1.0, op("ReduceMax", found))
    images, rest = listed(writer, op("Add", found, op("Mul", blank, _is_first(writer, count))), count, *columns)
    rows = op("Concat", images, op("Where", op("Greater", blank, 0.0), -1.0, rest), axis=1)
    writer.tops = [(1, 1, writer.counted(rows, 0), 7)]
    return op("Unsqueeze", rows, [0, 1])
