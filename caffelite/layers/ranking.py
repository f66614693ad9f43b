"""Layers that rank scores. They have no gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, where
from caffelite.layers.base import canonical_axis, register
from caffelite.layers.branching import join
from caffelite.layers.labels import class_indices, class_numbers, label_shape
from caffelite.layers.planned import LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.log import log


class _Ranking(PlannedLayer):
    """Of equal scores the later one ranks higher, as in Caffe."""

    traits = Trait.WHOLE_IMAGE

    def differentiable(self, bottom: int) -> bool:
        return False


@register("Accuracy")
class Accuracy(_Ranking):
    """The share of labels that are among the `top_k` scores. A second top gives it for each class.

    In a mask, a label above the classes is a miss: SegNet's nets tell only their loss to ignore their void pixels.
    """

    bottom_count, top_count = (2, 2), (1, 2)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.accuracy_param
        self.top_k, self.axis = settings.top_k, settings.axis
        self.ignored = settings.ignore_label if settings.HasField("ignore_label") else None
        self._has_warned = False

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0])
        classes = bottoms[0][axis]
        label_shape(bottoms[0], axis, bottoms[1])
        require(max(self.top_k, 1) <= classes, f"top_k is {self.top_k}, but there are {classes} classes")
        return [(), (classes,)][: len(self.message.top)]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (scores, labels), axis = tensors.bottoms, self.axis % tensors.bottoms[0].ndim
        labels = plan.reshape(labels, label_shape(scores.shape, axis, labels.shape))
        classes, numbers = scores.shape[axis], class_numbers(scores, axis)
        own = plan.sum(where(numbers.equals(labels), scores, 0), [axis])
        beaten = plan.sum(where((scores < own) | (scores.equals(own) & (numbers <= labels)), 1, 0), [axis])

        def tally(beaten: Array, labels: Array, overall: Array, by_class: Array | None = None) -> None:
            is_mask, hits = axis == 1 and labels.size > len(labels), beaten > classes - self.top_k
            if self.ignored is not None:
                counted = labels != self.ignored
                labels, hits = labels[counted], hits[counted]
            count = labels.size
            if is_mask and (void := labels >= classes).any():
                self._warn_of_void(labels[void][0])
                labels, hits = labels[~void], hits[~void]
            indices = class_indices(labels, classes)
            overall[()] = np.count_nonzero(hits) / max(count, 1)
            if by_class is not None:
                right, seen = (np.bincount(some.ravel(), minlength=classes) for some in (indices[hits], indices))
                by_class[:] = right / np.maximum(seen, 1)

        tops = [Tensor.empty(shape) for shape in tensors.top_shapes]
        plan.host(tally, [beaten, labels], tops)
        return tops

    def _warn_of_void(self, label: float) -> None:
        if not self._has_warned:
            log.warning(f'Layer "{self.name}" counts the label {label:g} as a miss; ignore_label leaves them out.')
        self._has_warned = True


@register("ArgMax")
class ArgMax(_Ranking):
    """The positions of the `top_k` largest values along `axis`, or else in each whole sample."""

    MOST_ROUNDS = 8  # up to here, taking the maximum again and again beats sorting

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.argmax_param
        self.top_k, self.gives_values = settings.top_k, settings.out_max_val
        self.axis = settings.axis if settings.HasField("axis") else None

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        require(shape, "the bottom needs at least one axis")
        if self.axis is None:
            count, top = math.prod(shape[1:]), (shape[0], 1 + self.gives_values, self.top_k) + (1,) * (len(shape) - 3)
        else:
            axis = canonical_axis(self.axis, shape)
            count, top = shape[axis], (*shape[:axis], self.top_k, *shape[axis + 1 :])
        require(1 <= self.top_k <= count, f"top_k is {self.top_k}; it must be from 1 to the {count} values compared")
        return [top]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        if self.axis is not None:
            return [self._best(plan, x, self.axis % x.ndim)[self.gives_values]]
        parts = self._best(plan, plan.reshape(x, (x.shape[0], math.prod(x.shape[1:]))), 1)
        return [plan.reshape(join(plan, parts[: 1 + self.gives_values], 1), tensors.top_shapes[0])]

    def _best(self, plan: Plan, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The positions and the values, from the largest down."""
        if self.top_k > self.MOST_ROUNDS:
            return self._sorted(plan, x, axis)
        numbers, positions, values = class_numbers(x, axis), [], []
        for _ in range(self.top_k):
            values.append(plan.max(x, [axis]))
            positions.append(plan.max(where(x.equals(values[-1]), numbers, 0), [axis]))
            taken = numbers.equals(positions[-1])
            x, numbers = (
                plan.compute(where(taken, -math.inf, x), x.order),
                plan.compute(where(taken, 0, numbers), x.order),
            )
        return join(plan, positions, axis), join(plan, values, axis)

    def _sorted(self, plan: Plan, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        def sort(x: Array, positions: Array, values: Array) -> None:
            bits = (x + np.float32(0)).view(np.int32)  # without negative zeros
            keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64, order="C") << 32 | np.arange(x.shape[-1])
            keys.partition(-self.top_k)
            positions[...] = best = np.sort(keys[..., -self.top_k :])[..., ::-1] & 0xFFFFFFFF
            values[...] = np.take_along_axis(x, best, -1)

        last = (*range(axis), *range(axis + 1, x.ndim), axis)
        shape = (*x.shape[:axis], self.top_k, *x.shape[axis + 1 :])
        positions, values = Tensor.empty(shape, last), Tensor.empty(shape, last)
        plan.host(sort, [x.transpose(*last)], [positions.transpose(*last), values.transpose(*last)])
        return positions, values
