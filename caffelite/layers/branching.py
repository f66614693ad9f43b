"""Layers where paths through the net part and meet."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, maximum, where
from caffelite.ir.sizes import rank
from caffelite.layers.base import MANY, all_equal, canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait, is_spatial
from caffelite.proto.caffe_pb2 import EltwiseParameter, LayerParameter


def combined(plan: Plan, terms: Iterable[Expr], combine: Callable[[Expr, Expr], Expr] = operator.add) -> Tensor:
    """Term by term, so that each joins the pass that makes it."""
    total, *rest = terms
    for term in rest:
        total = plan.compute(combine(total, term))
    return total if isinstance(total, Tensor) else plan.compute(total)


def join(plan: Plan, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = Tensor.empty(shape, max(parts, key=lambda part: rank(part.size)).order)
    for place, part in zip(cut(whole, axis, [part.shape[axis] for part in parts]), parts):
        plan.assign_part(place, part)
    return whole


def cut(whole: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    return [whole.narrow(axis, start, length) for start, length in zip(itertools.accumulate([0, *lengths]), lengths)]


@register("Split")
class Split(PlannedLayer):
    traits = Trait.POINTWISE | Trait.SHOWS_BOTTOM
    top_count = (1, MANY)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return bottoms * len(self.message.top)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return tensors.bottoms * len(tensors.top_shapes)

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [combined(plan, reversed(diffs))]


@register("Concat")
class Concat(PlannedLayer):
    traits = Trait.MOVES_VALUES
    bottom_count = (1, MANY)

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        spatial = is_spatial(message.concat_param.axis) or is_spatial(message.concat_param.concat_dim)
        return cls.traits if spatial else cls.traits | Trait.KEEPS_POSITIONS

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.concat_param
        require(not (settings.HasField("axis") and settings.HasField("concat_dim")), "give either axis or concat_dim")
        self.axis = settings.concat_dim if settings.HasField("concat_dim") else settings.axis

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0])
        others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in bottoms]
        require(all_equal(others), f"the bottoms may differ only along axis {axis}, but they are {bottoms}")
        return [(*bottoms[0][:axis], sum(shape[axis] for shape in bottoms), *bottoms[0][axis + 1 :])]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [join(plan, tensors.bottoms, self.axis)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return cut(diffs[0], self.axis, [bottom.shape[self.axis] for bottom in tensors.bottoms])


@register("Eltwise")
class Eltwise(PlannedLayer):
    """The weighted sum, the product or the maximum of its bottoms. OpenCV's also takes some of size (N, C, 1, 1)."""

    traits = Trait.POINTWISE
    bottom_count = (2, MANY)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings, count = message.eltwise_param, len(message.bottom)
        self.operation, self.coefficients = settings.operation, list(settings.coeff) or [1.0] * count
        require(len(self.coefficients) == count, f"there are {len(settings.coeff)} coefficients for {count} bottoms")
        require(not settings.coeff or self.operation != EltwiseParameter.PROD, "a product takes no coefficients")

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        whole = bottoms
        if self.message.fork == "opencv" and all_equal([(len(shape), shape[:2]) for shape in bottoms]):
            whole = [shape for shape in bottoms if math.prod(shape[2:]) != 1] or bottoms
        require(all_equal(whole), f"the bottoms must have one shape, not {bottoms}")
        return whole[:1]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        if self.operation == EltwiseParameter.SUM:
            return [combined(plan, (x if c == 1 else x * c for x, c in zip(tensors.bottoms, self.coefficients)))]
        return [combined(plan, tensors.bottoms, operator.mul if self.operation == EltwiseParameter.PROD else maximum)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (dy,) = diffs
        return [
            dx if x.shape == dy.shape else plan.sum(dx, range(2, dx.ndim))
            for x, dx in zip(tensors.bottoms, self._gradients(plan, tensors.bottoms, tensors.tops[0], dy))
        ]

    def _gradients(self, plan: Plan, xs: list[Tensor], y: Tensor, dy: Tensor) -> list[Tensor]:
        if self.operation == EltwiseParameter.SUM:
            return [dy if c == 1 else plan.compute(dy * c) for c in self.coefficients]
        if self.operation == EltwiseParameter.PROD:
            return [combined(plan, [dy, *xs[:i], *xs[i + 1 :]], operator.mul) for i in range(len(xs))]
        gradients: dict[int, Tensor] = {}
        for i in (1, 0, *range(2, len(xs))):  # the order in which Caffe breaks ties
            gradients[i], dy = (plan.compute(where(xs[i].equals(y), *shares)) for shares in ((dy, 0), (0, dy)))
        return [gradients[i] for i in range(len(xs))]


def zero_gradients(plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [plan.full(x.shape, 0, x.order) for x in tensors]


@register("Silence")
class Silence(PlannedLayer):
    """Reads blobs so that they are not outputs."""

    bottom_count, top_count = (1, MANY), (0, 0)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        return []

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return []

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return zero_gradients(plan, tensors.bottoms)
