"""A detector's average precision, from the rows that DetectionEvaluate gives over a whole test."""

from __future__ import annotations

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.proto.caffe_pb2 import SolverParameter


def _eleven_points(precision: Array, recall: Array) -> float:
    return float(np.mean([precision.max(initial=0, where=recall >= tenth / 10) for tenth in range(11)]))


def _integral(precision: Array, recall: Array) -> float:
    return float(np.sum(precision * np.diff(recall, prepend=0)))


def _max_integral(precision: Array, recall: Array) -> float:
    """As in SSD, a step of recall takes the best precision from the detection before it on."""
    best = np.maximum.accumulate(precision[::-1])[::-1]
    return _integral(np.concatenate([best[:1], best[:-1]]), recall)


AP_VERSIONS = {"11point": _eleven_points, "MaxIntegral": _max_integral, "Integral": _integral}


def check_evaluation(message: SolverParameter) -> None:
    for field, choices in (("eval_type", ("classification", "detection")), ("ap_version", tuple(AP_VERSIONS))):
        value = getattr(message, field)
        require(value in choices, f'{field} is "{value}"; it must be one of {", ".join(choices)}')


def average_precisions(rows: Array, version: str) -> dict[int, float]:
    """The score of each class. One without objects or detections scores 0."""
    classes, found = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(1)]
    found = found[np.lexsort((-found[:, 2], found[:, 1]))]
    labels, places = np.unique(classes[:, 1], return_inverse=True)
    starts, ends = (np.searchsorted(found[:, 1], labels, side) for side in ("left", "right"))
    scores = {}
    for label, objects, start, end in zip(labels, np.bincount(places, classes[:, 2]), starts, ends):
        right = np.cumsum(found[start:end, 3], dtype=float)
        # SSD's recall has single precision, in which 7 of 10 falls short of 0.7.
        recall = (right / max(objects, 1)).astype(np.float32).astype(float)
        scores[int(label)] = AP_VERSIONS[version](right / np.arange(1, len(right) + 1), recall)
    return scores
