"""Connectionist temporal classification: the loss of a text whose letters may stand at any of the time steps.

A path walks through the states blank, letter 1, blank, letter 2, ... blank. At each step it stays, moves on by one, or
skips the blank between two different letters. Tables of log probabilities are [time, samples, states].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, exp, log, maximum, minimum, positions, where
from caffelite.layers.base import register
from caffelite.layers.decoding import packed
from caffelite.layers.labels import class_indices, class_numbers
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter

NEVER = -1e30  # the logarithm of 0, but finite, so that differences are never NaN
REACH = 2  # the most states that one step moves on by
MOST_ROWS = 2**24  # indices are floats


def _log_sum(first: Expr, *others: Expr) -> Expr:
    largest = first
    for term in others:
        largest = maximum(largest, term)
    return largest + log(sum((exp(term - largest) for term in others), exp(first - largest)))


def _sweep(plan: Plan, emissions: Tensor, start: Tensor, skips: Tensor, direction: int) -> Tensor:
    """The paths from the state `start` to each step and state, with its emission, going forward (1) or back (-1)."""
    steps, samples, states = emissions.shape
    table = Tensor.empty(emissions.shape)
    row = plan.compute(where((positions(states + 2 * REACH, 2, 3) - REACH).equals(start), 0, NEVER))
    skip = skips.narrow(2, 0 if direction > 0 else REACH, states)
    for step in range(steps)[::direction]:
        stay, move, jump = (row.narrow(2, REACH - direction * distance, states) for distance in range(REACH + 1))
        row = plan.full((1, samples, states + 2 * REACH), NEVER)
        plan.assign(
            inner := row.narrow(2, REACH, states), _log_sum(stay, move, jump + skip) + emissions.narrow(0, step, 1)
        )
        plan.assign_part(table.narrow(0, step, 1), inner)
    return table


class _Paths(NamedTuple):
    rows: Tensor  # [samples, states]: each state's row among the samples' classes
    skips: Tensor  # [1, samples, states + REACH]: 0 where a path may enter by a skip, else NEVER
    last: Tensor  # [1, samples, 1]: the final blank
    lengths: Tensor  # [1, samples, 1]: the time steps that count


class _Saved(NamedTuple):
    paths: _Paths
    log_probabilities: Tensor
    emissions: Tensor
    onward: Tensor
    likelihood: Tensor


@register("WarpCTCLoss", "CtcLoss")
class CTCLoss(PlannedLayer):
    """The mean of -log p(text) over scores of [time, samples, classes]. A text too long for its steps counts as 0.

    The other bottoms take one of three forms:
    - labels [samples, letters], padded with the blank;
    - sequence indicators [time, samples], and labels [time, samples] padded with -1;
    - each sample's number of steps, its number of letters, and labels [letters, samples].
    """

    traits = Trait.LOSS
    bottom_count = (2, 4)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.ctc_loss_param
        self.blank = settings.blank_label if settings.HasField("blank_label") else settings.blank_index
        require(not settings.HasField("blank_index") or self.blank == settings.blank_index, "give only one blank")
        for name in ("output_delay", "preprocess_collapse_repeated", "loss_calculation_t"):
            require(not getattr(settings, name), f"{name} is not supported; remove it")
        require(settings.ctc_merge_repeated, "ctc_merge_repeated: false is not supported")

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        scores, *counts, labels = bottoms
        require(len(scores) > 2 and math.prod(scores[3:]) == 1, f"the scores {scores} must be time, samples, classes")
        (steps, samples, classes), settings = scores[:3], self.settings
        require(steps > 0 and -classes <= self.blank < classes, f"the scores {scores} lack the blank, {self.blank}")
        require(settings.alphabet_size in (0, classes), f"alphabet_size differs from the scores' {classes} classes")
        require(settings.time_step <= steps, f"time_step is {settings.time_step}, but the scores have {steps} steps")
        require(samples * classes <= MOST_ROWS, f"samples times classes must be at most {MOST_ROWS:,}, not {scores}")
        axis = int(bool(counts))
        require(labels[axis : axis + 1] == (samples,), f"the labels {labels} need {samples} samples on axis {axis}")
        for shape in counts:
            count = samples * (steps if len(counts) == 1 else 1)
            require(math.prod(shape) == count, f"the bottom {shape} must have {count} values")
        return [()]

    def _read_texts(self, blank: int, classes: int, steps: int, labels: Array, *counts: Array) -> tuple[Array, Array]:
        """Each sample's letters, padded with the blank, and its number of steps."""
        lengths = np.full(len(labels), self.settings.time_step or steps)
        if len(counts) == 1:
            lengths = 1 + np.logical_and.accumulate(counts[0].reshape(steps, -1)[1:] != 0).sum(0)
            labels = np.where(np.logical_and.accumulate(labels >= 0, 1), labels + (blank == 0), blank)
            lengths[(labels == blank).all(1)] = 0  # how this form marks a sample to leave out
        elif counts:
            lengths = class_indices(counts[0].ravel(), steps + 1, what="sequence length")
            letters = class_indices(counts[1].ravel(), labels.shape[1] + 1, what="label length")
            labels = np.where(np.arange(labels.shape[1]) < letters[:, None], labels, blank)
        return packed(class_indices(labels, classes), labels != blank, blank), lengths

    def _paths(self, plan: Plan, scores: Tensor, counts: list[Tensor], labels: Tensor) -> _Paths:
        steps, samples, classes = map(int, scores.shape)
        blank = self.blank % classes
        if counts:
            labels = labels.transpose(1, 0, *range(2, labels.ndim))
        labels = plan.reshape(labels, (samples, math.prod(labels.shape[1:])))
        states = 2 * labels.shape[1] + 1

        def lay_out(*arrays: Array) -> None:
            *bottoms, rows, skips, last, lengths = arrays
            texts, lengths[0, :, 0] = self._read_texts(blank, classes, steps, *bottoms)
            rows[...], skips[...] = blank, NEVER
            rows[:, 1::2] = texts
            rows += classes * np.arange(samples)[:, None]
            skips[0, :, 3:states:2][texts[:, 1:] != texts[:, :-1]] = 0
            last[0, :, 0] = 2 * (texts != blank).sum(1)

        shapes = (samples, states), (1, samples, states + REACH), (1, samples, 1), (1, samples, 1)
        paths = _Paths(*map(Tensor.empty, shapes))
        plan.host(lay_out, [labels, *counts], paths)
        return paths

    def forward(self, plan: Plan, tensors: LayerTensors[_Saved]) -> Sequence[Tensor]:
        scores, *counts, labels = tensors.bottoms
        steps, samples, classes = scores.shape[:3]
        scores = plan.reshape(scores, (steps, samples, classes))
        paths, largest = self._paths(plan, scores, counts, labels), plan.max(scores, [2])
        log_total = plan.compute(log(plan.sum(exp(scores - largest), [2])))
        log_probabilities = plan.compute(scores - largest - log_total, (1, 2, 0))
        by_row = plan.reshape(log_probabilities.transpose(1, 2, 0), (samples * classes, steps))
        chosen = plan.reshape(plan.gather(by_row, paths.rows), (*paths.rows.shape, steps)).transpose(2, 0, 1)
        waiting = where(class_numbers(chosen, 2).equals(paths.last), 0, NEVER)  # after a sequence's end
        emissions = plan.compute(where(positions(steps, 0, 3) < paths.lengths, chosen, waiting), range(3))
        onward = _sweep(plan, emissions, paths.last, paths.skips, -1)
        first = onward.narrow(0, 0, 1)
        likelihood = plan.compute(_log_sum(first.narrow(2, 0, 1), first.narrow(2, 1, 1)))
        tensors.saved = _Saved(paths, log_probabilities, emissions, onward, likelihood)
        return [plan.compute(plan.total(where(likelihood < NEVER / 2, 0, -likelihood)) * (1 / max(samples, 1)))]

    def backward(self, plan: Plan, tensors: LayerTensors[_Saved], diffs: list[Tensor]) -> Gradients:
        """dx = probability - the share of the paths that emit the class. As in warp-ctc, it is that of the sum."""
        paths, log_probabilities, emissions, onward, likelihood = tensors.saved
        steps, samples, classes = log_probabilities.shape
        so_far = _sweep(plan, emissions, plan.full(paths.last.shape, 0), paths.skips, 1)
        shares = plan.compute(exp(minimum(so_far + onward - emissions - likelihood, 0)), (1, 2, 0))
        by_row = plan.full((samples * classes, steps), 0)
        plan.scatter_add(by_row, paths.rows, plan.reshape(shares.transpose(1, 2, 0), (paths.rows.size, steps)))
        emitted = plan.reshape(by_row, (samples, classes, steps)).transpose(2, 0, 1)
        counts = (positions(steps, 0, 3) < paths.lengths) & (likelihood > NEVER / 2)
        dx = plan.compute(where(counts, (exp(log_probabilities) - emitted) * diffs[0].along(0, 3), 0), range(3))
        return [plan.reshape(dx, tensors.bottoms[0].shape)]


@register("LabelsequenceAccuracy")
class LabelsequenceAccuracy(PlannedLayer):
    """The share of samples whose best classes spell the label, from scores of [samples, time, classes]."""

    traits = Trait.WHOLE_IMAGE
    bottom_count = (2, 2)

    def differentiable(self, bottom: int) -> bool:
        return False

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        scores, labels = bottoms
        require(len(scores) == 3 and scores[2] > 0, f"the scores {scores} must be samples, time, classes")
        require(labels[:1] == scores[:1], f"the labels {labels} need {scores[0]} samples")
        return [()]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (scores, labels), top = tensors.bottoms, Tensor.empty(())
        plan.host(self._score, [scores, plan.reshape(labels, (labels.shape[0], math.prod(labels.shape[1:])))], [top])
        return [top]

    def _score(self, scores: Array, labels: Array, top: Array) -> None:
        blank, best = self.message.labelsequence_accuracy_param.blank_label, scores.argmax(2)
        width = max(best.shape[1], labels.shape[1])
        best, labels = (np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=blank) for x in (best, labels))
        found = packed(best, (best != blank) & (np.diff(best, prepend=blank) != 0), blank)
        top[()] = (found == packed(labels, labels != blank, blank)).all(1).sum() / max(len(labels), 1)
