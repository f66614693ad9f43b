"""Layers that pick rows by the values of a bottom."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, BlobVec, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor
from caffelite.layers.base import MANY, EagerLayer, register
from caffelite.layers.labels import check_labels
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


def _rows_at(plan: Plan, table: Tensor, indices: Tensor) -> Tensor:
    check_labels(plan, indices, table.shape[0], what="index")
    return plan.gather(table, indices)


def _sum_rows(plan: Plan, rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """The gradient of `_rows_at`, for a table of `count` rows."""
    table = plan.full((count, *rows.shape[1:]), 0, (0, *(axis for axis in rows.order if axis)))
    plan.scatter_add(table, indices, rows)
    return table


@register("Embed")
class Embed(PlannedLayer):
    """A learned vector for each index."""

    traits = Trait.WHOLE_IMAGE

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.embed_param
        self.inputs, self.outputs = self.settings.input_dim, self.settings.num_output
        require(self.inputs and self.outputs, "embed_param needs an input_dim and a num_output above 0")

    def differentiable(self, bottom: int) -> bool:
        return False

    def setup(self, bottoms: list[Shape]) -> None:
        self.add_parameter([self.inputs, self.outputs], self.settings.weight_filler)
        if self.settings.bias_term:
            self.add_parameter([self.outputs], self.settings.bias_filler)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return [(*bottoms[0], self.outputs)]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        weights, *bias = tensors.params
        y = _rows_at(plan, weights, tensors.bottoms[0])
        return [plan.reshape(plan.compute(y + bias[0].along(1, 2)) if bias else y, tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        dy = plan.reshape(diffs[0], (tensors.bottoms[0].size, self.outputs))
        gradient = _sum_rows(plan, dy, tensors.bottoms[0], self.inputs)
        tensors.sparse[gradient] = lambda plan, diff: plan.scatter_add(diff, tensors.bottoms[0], dy)
        return [None, gradient, plan.channel_sum(dy)]


@register("BatchReindex")
class BatchReindex(PlannedLayer):
    """The samples of the first bottom that the second one lists."""

    traits = Trait.MOVES_VALUES
    bottom_count = (2, 2)

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require(
            bottoms[0] and len(bottoms[1]) == 1, f"the bottoms must be a batch and a vector of indices, not {bottoms}"
        )
        return [bottoms[1] + bottoms[0][1:]]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [_rows_at(plan, *tensors.bottoms)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [_sum_rows(plan, diffs[0], tensors.bottoms[1], tensors.bottoms[0].shape[0])]


@register("Filter")
class Filter(EagerLayer):
    """Keeps the samples of each bottom for which the last bottom is not zero."""

    traits = Trait.MOVES_VALUES
    bottom_count, top_count = (2, MANY), (1, MANY)

    def differentiable(self, bottom: int) -> bool:
        return bottom < len(self.message.top)

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        require(len(top) == len(bottom) - 1, f"{len(bottom)} bottoms need {len(bottom) - 1} tops, not {len(top)}")
        require(not set(top) & set(bottom), "Filter cannot work in place; give its tops names of their own")
        self.kept: Array | None = None

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        selector = bottom[-1]
        require(
            all(blob.shape[:1] == (selector.count,) for blob in bottom),
            f"the last bottom must have one value for each sample of the others, not {[blob.shape for blob in bottom]}",
        )
        # The later layers are set up for a batch with every sample kept.
        values = np.ones(selector.count) if self.kept is None else selector.values.read(selector.shape)
        self.kept = np.flatnonzero(values)
        for x, y in zip(bottom, top):
            y.resize((len(self.kept), *x.shape[1:]))

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        assert self.kept is not None
        for x, y in zip(bottom, top):
            np.take(x.values.read(x.shape), self.kept, 0, y.values.overwrite(y.shape), "clip")

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        for slot, x in enumerate(bottom):
            if propagate_down[slot]:
                diff, is_dropped = x.gradient.overwrite(x.shape), np.ones(x.shape[0], bool)
                if slot < len(top):
                    diff[self.kept], is_dropped[self.kept] = top[slot].gradient.read(top[slot].shape), False
                diff[is_dropped] = 0
