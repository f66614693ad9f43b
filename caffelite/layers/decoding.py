"""caffe_ocr's reading of a sequence from its scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor
from caffelite.layers.base import register
from caffelite.layers.planned import LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait


def packed(rows: Array, kept: Array, padding: int) -> Array:
    """Each row's kept values, followed by padding."""
    return np.take_along_axis(np.where(kept, rows, padding), np.argsort(~kept, axis=1, kind="stable"), 1)


def edit_distances(a: Array, b: Array) -> Array:
    """Levenshtein's distance between each row of `a` and that of `b`. Rows are padded with -1."""
    steps = np.arange(b.shape[1] + 1)
    distances = np.tile(steps, (len(b), 1))  # from what has been read of `a` to each beginning of `b`
    for column in a.T[:, :, None]:
        best = distances + 1
        np.minimum(best[:, 1:], distances[:, :-1] + (column != b), out=best[:, 1:])
        distances = np.where(column < 0, distances, np.minimum.accumulate(best - steps, axis=1) + steps)
    return distances[np.arange(len(b)), (b >= 0).sum(1)]


@register("CTCGreedyDecoder")
class CTCGreedyDecoder(PlannedLayer):
    """From scores of [steps, samples, classes], each sample's best classes without repeats and blanks, padded with -1.

    With the labels as a second bottom, the top is two accuracies instead: by edit distance, and of whole sequences.
    """

    traits = Trait.WHOLE_IMAGE
    bottom_count = (1, 2)

    def differentiable(self, bottom: int) -> bool:
        return False

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        (scores, *labels), blank = bottoms, self.message.ctc_decoder_param.blank_index
        require(
            len(scores) > 2 and scores[2] > 0 and math.prod(scores[3:]) == 1,
            f"the scores must be (steps, samples, classes), not {scores}",
        )
        require(blank < scores[2], f"blank_index is {blank}, but there are {scores[2]} classes")
        require(all(own[:1] == scores[1:2] for own in labels), f"the labels need a row for each of {scores[1]} samples")
        return [(1, 2, 1, 1) if labels else (scores[1], scores[0], 1, 1)]

    def _blank(self, scores: Array) -> int:
        blank = self.message.ctc_decoder_param.blank_index
        return blank if blank >= 0 else scores.shape[2] - 1

    def _read(self, scores: Array) -> Array:
        best = scores.argmax(2).T
        is_new = (np.diff(best, prepend=-1) != 0) | (not self.message.ctc_decoder_param.ctc_merge_repeated)
        return packed(best, is_new & (best != self._blank(scores)), -1)

    def _decode(self, scores: Array, top: Array) -> None:
        top[:, :, 0, 0] = self._read(scores)

    def _score(self, scores: Array, labels: Array, top: Array) -> None:
        before_end, labels = np.logical_and.accumulate(labels >= 0, axis=1), np.floor(labels + 0.5)
        wanted, found = packed(labels, before_end & (labels != self._blank(scores)), -1), self._read(scores)
        distances, longer = edit_distances(wanted, found), np.maximum((wanted >= 0).sum(1), (found >= 0).sum(1))
        errors, is_right = distances / np.maximum(longer, 1), (distances == 0) & (longer > 0)
        top[0, :, 0, 0] = np.array([len(errors) - errors.sum(), is_right.sum()]) / max(len(errors), 1)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (scores, *labels), top = tensors.bottoms, Tensor.empty(tensors.top_shapes[0])
        rows = [plan.reshape(own, (own.shape[0], math.prod(own.shape[1:]))) for own in labels]
        plan.host(self._score if labels else self._decode, [plan.reshape(scores, scores.shape[:3]), *rows], [top])
        return [top]
