"""The contract of layers that describe their work to a plan.

Shapes may hold open sizes (see `caffelite.ir.sizes`), which act as ints. One record then serves many input sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from caffelite.blob import Blob, Shape, checked_shape
from caffelite.errors import located, require
from caffelite.ir import Expr, Plan, Tensor
from caffelite.layers.base import BaseLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.seeds import keep_when_forked, new_seed, renew_when_forked

Gradients = Sequence[Tensor | None]
Saved = TypeVar("Saved")


@dataclass
class LayerTensors(Generic[Saved]):
    """A layer's tensors in one plan. `saved` is whatever else `forward` leaves for `backward`, for the layer alone."""

    bottoms: list[Tensor]
    params: list[Tensor]
    top_shapes: list[Shape]
    tops: Sequence[Tensor] = field(default_factory=list)
    saved: Saved = field(init=False)
    # For a parameter's gradient that is mostly zeros, a way to record its addition to a diff without forming it.
    sparse: dict[Tensor, Callable[[Plan, Tensor], None]] = field(default_factory=dict)


BackwardRule = Callable[[Plan, LayerTensors, list[Tensor]], Gradients]


class PlannedLayer(BaseLayer):
    """Tensors are never overwritten, so a layer need not know whether it runs in place, or what is fused or kept."""

    repeatable = True  # whether it carries no state from pass to pass, as running sums and recurrent layers do

    def setup(self, bottoms: list[Shape]) -> None:
        """Add the parameters, given the first shapes."""

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        """The tops' shapes. Refuse here every shape that `forward` cannot take: kernels check nothing."""
        return [bottoms[0]]

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """pycaffe's: give the tops the shapes that follow from the bottoms'."""
        with located(f'layer "{self.name}"'):
            least, most = self.bottom_count
            require(least <= len(bottom) <= most, f"{self.type} cannot take {len(bottom)} bottoms")
            shapes = list(map(checked_shape, self.shapes([blob.shape for blob in bottom])))
            require(len(shapes) == len(top), f"it makes {len(shapes)} tops from these bottoms, not {len(top)}")
            for blob, shape in zip(top, shapes):
                blob.resize(shape)

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        """Floating-point operations of a forward pass by the direct method, for layers that products dominate."""
        return 0

    @property
    def needs_before_forward(self) -> bool:
        return type(self).before_forward is not PlannedLayer.before_forward

    def before_forward(self) -> None:
        """Runs before each pass, but not when values of the last pass are derived again."""

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        """Record the work and return the tops, which may be views of the bottoms."""
        raise NotImplementedError

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        """Record every gradient and return them, the bottoms' and then the parameters'. Unwanted ones cost nothing.

        None, or a list that ends early, means that there is no gradient. Record a parameter's gradient after the last
        read of that parameter, so that the update can run in the same pass.
        """
        return []


class Pointwise(PlannedLayer):
    """A function of each value alone, given by its two formulas."""

    def __init_subclass__(cls) -> None:
        cls.traits |= Trait.POINTWISE

    def value(self, x: Tensor) -> Expr:
        raise NotImplementedError

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        """Prefer `y` to `x` where either would do: the next layer keeps it anyway."""
        raise NotImplementedError

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [plan.compute(self.value(tensors.bottoms[0]))]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        return [plan.compute(self.gradient(tensors.bottoms[0], tensors.tops[0], diffs[0]), tensors.tops[0].order)]


class Stochastic(PlannedLayer):
    """A layer whose random numbers are `uniform(tensor, self.key)`. The key follows from the seed and the pass."""

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return super().traits_for(message) | Trait.RANDOM

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.seed, self.passes, self.rank = new_seed(), 0, 0
        self.key = Tensor.of([0, 0], np.int32)
        renew_when_forked(self)
        self._key_bits = self.key.array().view(np.uint64)

    def before_forward(self) -> None:
        state = self.seed + (self.passes + (self.rank << 40)) * 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64
            state %= 2**64
            state = (state ^ state >> shift) * factor
        self._key_bits[0] = state
        self.passes += 1

    def get_state(self) -> Any:
        return [self.seed, self.passes]

    def set_state(self, state: Any) -> None:
        self.seed, self.passes = map(int, state)
        keep_when_forked(self)

    def set_rank(self, rank: int, count: int) -> None:
        self.rank = rank
