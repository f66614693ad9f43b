"""caffe_ocr's DenseBlock: a whole block of DenseNet in one layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, Window, channels_last, maximum, uniform, where
from caffelite.layers.base import register
from caffelite.layers.batch_norm import Standardised, stop_learning, unbiased, vectors
from caffelite.layers.branching import cut, join
from caffelite.layers.planned import Gradients, LayerTensors, Stochastic
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TRAIN, FillerParameter, LayerParameter

EPS = 1e-5
MAX_TRANSITIONS = 1000
FIXED = {"pad_h": 1, "pad_w": 1, "conv_verticalStride": 1, "conv_horizentalStride": 1, "filter_H": 3, "filter_W": 3}


class Unit(NamedTuple):
    """Batch normalisation, ReLU and a convolution. `slots` are its blobs: filters, scale, bias, mean and variance."""

    slots: tuple[int, ...]
    inputs: int
    outputs: int
    kernel: int

    @property
    def window(self) -> Window:
        return Window((self.kernel,) * 2, (1, 1), (self.kernel // 2,) * 2, (1, 1))


Saved = dict[Unit, tuple[Standardised, Tensor]]  # and the convolution's input


@register("DenseBlock")
class DenseBlock(Stochastic):
    """Each transition is a unit, or with `use_BC` two, and adds its result to the channels so far.

    The filters are mirrored, so they apply as a transposed convolution's do. The last blob is the weight of the stored
    statistics: the fork's CPU code gathers sums and counts them there, while its GPU code keeps averages and leaves it
    at 0. Training here follows the GPU's.
    """

    traits = Trait.WHOLE_IMAGE | Trait.NORMALISING

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return cls.traits | Trait.RANDOM if message.denseblock_param.use_dropout else cls.traits

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.denseblock_param
        self.count, self.growth, self.repeatable = settings.numTransition, settings.growthRate, self.phase != TRAIN
        require(0 < self.count <= MAX_TRANSITIONS, f"numTransition must be from 1 to {MAX_TRANSITIONS:,}")
        require(self.growth > 0, "growthRate must be above 0")
        for field, value in FIXED.items():
            require(getattr(settings, field) == value, f"{field} can only be {value}")
        self.ratio = settings.dropout_amount if settings.use_dropout and self.phase == TRAIN else 0
        require(0 <= self.ratio < 1, f"dropout_amount is {self.ratio:g}; it must be at least 0 and below 1")

    def setup(self, bottoms: list[Shape]) -> None:
        self.channels, settings = (*bottoms[0], 0, 0)[1], self.settings
        self.transitions = [self._transition(index) for index in range(self.count)]
        blobs: dict[int, tuple[Shape, FillerParameter | None, int]] = {}
        for unit in self.units:
            vector = (1, unit.inputs, 1, 1)
            shapes = [(unit.outputs, unit.inputs, *unit.window.kernel), *[vector] * 4]
            fillers = [settings.Filter_Filler, settings.BN_Scaler_Filler, settings.BN_Bias_Filler, None, None]
            blobs.update(zip(unit.slots, zip(shapes, fillers, (0, 0, 0, 0, 1))))
        for slot in sorted(blobs):
            self.add_parameter(*blobs[slot])
        self.add_parameter([1])
        self.statistic_slots = [*(slot for unit in self.units for slot in unit.slots[3:]), len(blobs)]
        stop_learning(self.message, self.statistic_slots)

    def _transition(self, index: int) -> list[Unit]:
        """The blobs lie in five runs with one for each transition, and `use_BC` adds five more."""
        filters, *first = range(index, 5 * self.count, self.count)
        narrowing, *second = range(5 * self.count + index, 10 * self.count, self.count)
        inputs, narrow = self.channels + index * self.growth, 4 * self.growth
        if self.settings.use_BC:
            return [Unit((narrowing, *first), inputs, narrow, 1), Unit((filters, *second), narrow, self.growth, 3)]
        return [Unit((filters, *first), inputs, self.growth, 3)]

    @property
    def units(self) -> list[Unit]:
        return [unit for units in self.transitions for unit in units]

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        (shape,) = bottoms
        require(len(shape) == 4 and all(n > 0 for n in shape[1:]), f"the bottom must be images of 4 axes, not {shape}")
        require(shape[1] == self.channels, f"the bottom {shape} must have {self.channels} channels")
        return [(shape[0], self.channels + self.count * self.growth, *shape[2:])]

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        pixels = math.prod(bottoms[0]) // self.channels
        return 2 * pixels * sum(unit.inputs * unit.outputs * unit.window.taps for unit in self.units)

    def before_forward(self) -> None:
        super().before_forward()
        for slot in () if self.repeatable else self.statistic_slots:
            self.blobs[slot].values.touch()

    def _masks(self, plan: Plan, shape: Shape) -> Sequence[Tensor | None]:
        """For each transition, dropout's factors on the channels that it adds."""
        if not self.ratio:
            return [None] * self.count
        factors = Tensor.empty((shape[0], self.count * self.growth, *shape[2:]), channels_last(4))
        plan.assign(factors, where(uniform(factors, self.key) >= self.ratio, 1 / (1 - self.ratio), 0))
        return cut(factors, 1, [self.growth] * self.count)

    def _apply(self, plan: Plan, tensors: LayerTensors[Saved], unit: Unit, x: Tensor) -> Tensor:
        filters, *others = (tensors.params[slot] for slot in unit.slots)
        scale, bias, *statistics = vectors(plan, others)
        weight = where(tensors.params[-1].equals(0), 1, tensors.params[-1])
        moments: tuple[Expr, Expr] = statistics[0] / weight, statistics[1] / weight
        if not self.repeatable:
            moments, rate = plan.channel_moments(x), self.settings.moving_average_fraction
            for stored, moment in zip(statistics, (moments[0], unbiased(moments[1], x))):
                plan.assign(stored, stored * (1 - rate) + moment * weight * rate)
        standardised = Standardised.of(plan, x, moments, EPS)
        active = plan.compute(maximum(standardised.scaled(plan, (scale, bias)), 0))
        tensors.saved[unit] = standardised, active
        return plan.convolve_transposed(active, filters.transpose(1, 0, 2, 3), unit.window, 1, x.shape[2:])

    def forward(self, plan: Plan, tensors: LayerTensors[Saved]) -> Sequence[Tensor]:
        x, tensors.saved = plan.channels_last(tensors.bottoms[0]), {}
        for units, mask in zip(self.transitions, self._masks(plan, x.shape)):
            new = x
            for unit in units:
                new = self._apply(plan, tensors, unit, new)
            x = plan.channels_last(join(plan, [x, plan.compute(new * mask) if mask else new], 1))
        return [x]

    def backward(self, plan: Plan, tensors: LayerTensors[Saved], diffs: list[Tensor]) -> Gradients:
        dx = plan.channels_last(diffs[0])
        learned: dict[int, Tensor] = {}
        for units, mask in reversed(list(zip(self.transitions, self._masks(plan, dx.shape)))):
            passed, dy = cut(dx, 1, [units[0].inputs, self.growth])
            dy = plan.compute(dy * mask if mask else dy)
            for unit in reversed(units):
                (standardised, active), (filters, *affine) = (
                    tensors.saved[unit],
                    (tensors.params[i] for i in unit.slots),
                )
                d_active = plan.convolve(dy, filters.transpose(1, 0, 2, 3), unit.window)
                d_filters = plan.contiguous(plan.weight_gradient(dy, active, unit.window).transpose(1, 0, 2, 3))
                d_scaled = plan.compute(where(active > 0, d_active, 0))
                dy, *d_affine = standardised.gradients(plan, d_scaled, vectors(plan, affine[:2]), not self.repeatable)
                learned.update(zip(unit.slots, [d_filters, *(own.along(1, 4) for own in d_affine)]))
            dx = plan.compute(dy + passed)
        return [dx, *map(learned.get, range(len(tensors.params)))]
