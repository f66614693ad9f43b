"""Batch normalisation: BVLC's, NVIDIA's and Intel's BatchNorm, and SegNet's and PSPNet's BN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import Message

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.formats.normalisations import INTELS_FIELDS
from caffelite.ir import Expr, Plan, Tensor, sqrt, where
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TEST, BNParameter, LayerParameter

Moments = tuple[Expr, Expr]  # each channel's mean and variance


class Standardised(NamedTuple):
    """y = (x - mean) * factor, where the factor is one over the channel's deviation."""

    y: Tensor
    factor: Tensor

    @staticmethod
    def of(plan: Plan, x: Tensor, moments: Moments, eps: float) -> Standardised:
        mean = moments[0] if isinstance(moments[0], Tensor) else plan.compute(moments[0])
        factor = plan.compute(1 / sqrt(moments[1] + eps)).along(1, x.ndim)
        return Standardised(plan.compute((x - mean.along(1, x.ndim)) * factor), factor)

    def scaled(self, plan: Plan, affine: Sequence[Tensor]) -> Tensor:
        """`affine` is nothing, a scale for each channel, or a scale and a bias."""
        if not affine:
            return self.y
        scale, *bias = (own.along(1, self.y.ndim) for own in affine)
        return plan.compute(self.y * scale + bias[0] if bias else self.y * scale)

    def gradients(self, plan: Plan, dy: Tensor, affine: Sequence[Tensor], through_batch: bool) -> list[Tensor]:
        """Those of x, the scale and the bias. With means over all axes but the channels:

        dx = (dy - mean(dy) - y * mean(dy * y)) * factor * scale. With fixed statistics, both means drop out.
        """
        gain = plan.compute(self.factor * affine[0].along(1, dy.ndim)) if affine else self.factor
        total, along_y = plan.channel_sum(dy), plan.channel_sum(dy * self.y)
        centred: Expr = dy
        if through_batch:
            share = 1 / max(values_per_channel(dy), 1)
            centred = dy - total.along(1, dy.ndim) * share - self.y * (along_y.along(1, dy.ndim) * share)
        return [plan.compute(centred * gain), along_y, total]


def values_per_channel(x: Tensor) -> int:
    return math.prod(x.shape[:1] + x.shape[2:])


def unbiased(variance: Expr, x: Tensor) -> Expr:
    count = values_per_channel(x)
    return variance * (count / (count - 1) if count > 1 else 1.0)


def vectors(plan: Plan, params: Sequence[Tensor]) -> list[Tensor]:
    """Views with one axis, of blobs that some forks shape as (1, C, 1, 1)."""
    return [plan.reshape(own, (own.size,)) for own in params]


def stop_learning(message: LayerParameter, slots: Sequence[int]) -> None:
    for slot in slots:
        while len(message.param) <= slot:
            message.param.add()
        message.param[slot].lr_mult = message.param[slot].decay_mult = 0


def _given(settings: Message, *names: str) -> list[str]:
    return [name for name in names if settings.HasField(name)]


class Standardising(PlannedLayer):
    """Standardises each channel, by the batch's statistics or by stored ones, and may then scale and shift it."""

    traits = Trait.KEEPS_POSITIONS | Trait.NORMALISING
    eps: float
    uses_stored: bool
    affine_slots: Sequence[int]  # the blobs that are the scale and the bias

    def stored(self, plan: Plan, statistics: list[Tensor]) -> Moments:
        raise NotImplementedError

    def remember(self, plan: Plan, statistics: list[Tensor], batch: Moments, x: Tensor) -> None:
        raise NotImplementedError

    def setup(self, bottoms: list[Shape]) -> None:
        self.channels = (*bottoms[0], 1, 1)[1]
        self.repeatable = self.uses_stored or not self.statistic_slots

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        require((*bottoms[0], 1, 1)[1] == self.channels, f"the bottom {bottoms[0]} must have {self.channels} channels")
        return bottoms

    @property
    def needs_before_forward(self) -> bool:
        return not self.repeatable

    def before_forward(self) -> None:
        for slot in () if self.repeatable else self.statistic_slots:
            self.blobs[slot].values.touch()

    def _by_channel(self, plan: Plan, tensor: Tensor) -> Tensor:
        return plan.channels_last(tensor) if tensor.ndim > 1 else plan.reshape(tensor, (tensor.size, 1))

    def _affine(self, plan: Plan, tensors: LayerTensors) -> list[Tensor]:
        return vectors(plan, [tensors.params[slot] for slot in self.affine_slots])

    def forward(self, plan: Plan, tensors: LayerTensors[Standardised]) -> Sequence[Tensor]:
        x = self._by_channel(plan, tensors.bottoms[0])
        statistics = vectors(plan, [tensors.params[slot] for slot in self.statistic_slots])
        moments = self.stored(plan, statistics) if self.uses_stored else plan.channel_moments(x)
        if not self.repeatable:
            self.remember(plan, statistics, moments, x)
        tensors.saved = Standardised.of(plan, x, moments, self.eps)
        shape, *others = tensors.top_shapes
        y = plan.reshape(tensors.saved.scaled(plan, self._affine(plan, tensors)), shape)
        return [y, *(plan.reshape(plan.compute(moment), own) for moment, own in zip(moments, others))]

    def _gradients(self, plan: Plan, tensors: LayerTensors[Standardised], dy: Tensor, through_batch: bool) -> Gradients:
        dy = plan.channels_last(plan.reshape(dy, tensors.saved.y.shape))
        dx, *d_affine = tensors.saved.gradients(plan, dy, self._affine(plan, tensors), through_batch)
        learned = {
            slot: plan.reshape(own, tensors.params[slot].shape) for slot, own in zip(self.affine_slots, d_affine)
        }
        return [plan.reshape(dx, tensors.bottoms[0].shape), *map(learned.get, range(len(tensors.params)))]

    def backward(self, plan: Plan, tensors: LayerTensors[Standardised], diffs: list[Tensor]) -> Gradients:
        return self._gradients(plan, tensors, diffs[0], not self.uses_stored)

    def backward_with_fixed_statistics(
        self, plan: Plan, tensors: LayerTensors[Standardised], diffs: list[Tensor]
    ) -> Gradients:
        """As if the mean and the variance did not depend on the batch."""
        return self._gradients(plan, tensors, diffs[0], False)


@register("BatchNorm")
class BatchNorm(Standardising):
    """The blobs are decayed sums of means and of variances, and those sums' weight.

    Intel's adds a scale and a bias. So does NVIDIA's, whose first two blobs are moving averages, with no weight.
    """

    statistic_slots = range(3)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.batch_norm_param
        intels = _given(settings, *INTELS_FIELDS)
        self.averages = settings.scale_bias or settings.HasField("scale_filler")
        self.averages |= settings.HasField("bias_filler") and not intels
        require(
            not (self.averages and intels), f"give NVIDIA's scale_bias, or Intel's {' and '.join(intels)}, not both"
        )
        self.learns = self.averages or (bool(intels) and settings.use_weight_bias)
        self.affine_slots = range(3, 4 + settings.bias_term) if self.learns else ()
        self.eps, self.decay = settings.eps, settings.moving_average_fraction
        self.uses_stored = settings.use_global_stats if settings.HasField("use_global_stats") else self.phase == TEST
        if self.averages:
            self.eps, self.uses_stored = max(self.eps, 1e-5), self.uses_stored or self.phase == TEST

    def forget_statistics(self) -> None:
        """From now on, only the batches to come count."""
        for blob in self.blobs[: 2 if self.averages else 3]:
            blob.values.overwrite(blob.shape)[...] = 0

    def setup(self, bottoms: list[Shape]) -> None:
        super().setup(bottoms)
        for size, start in ((self.channels, 0), (self.channels, 0), (1, self.averages)):
            self.add_parameter([size], default=start)
        if self.learns:
            stop_learning(self.message, self.statistic_slots)
            fields = ("scale_filler" if self.averages else "filler", "bias_filler")
            for field, start, _ in zip(fields, (1, 0), self.affine_slots):
                filler = getattr(self.settings, field) if _given(self.settings, field) else None
                self.add_parameter([self.channels], filler, start)

    def stored(self, plan: Plan, statistics: list[Tensor]) -> Moments:
        means, variances, weight = statistics
        share = where(weight.equals(0), 0, 1 / weight)
        return (means, variances) if self.averages else (means * share, variances * share)

    def remember(self, plan: Plan, statistics: list[Tensor], batch: Moments, x: Tensor) -> None:
        means, variances, weight = statistics
        if self.averages:  # they start from the first batch's
            kept = plan.compute(where(variances.equals(0), 0, self.decay))
            plan.assign(means, means * kept + batch[0] * (1 - kept))
            plan.assign(variances, variances * kept + unbiased(batch[1], x) * (1 - kept))
        else:
            plan.assign(means, means * self.decay + batch[0])
            plan.assign(variances, variances * self.decay + unbiased(batch[1], x))
            plan.assign(weight, weight * self.decay + 1)


@register("BN")
class BN(Standardising):
    """The blobs are a scale and a bias. PSPNet's adds moving averages of the mean and the variance.

    SegNet's keeps no statistics: LEARN uses the batch's in both phases, and can give them as two more tops, from which
    SegNet's script folds them into the blobs for INFERENCE.
    """

    top_count = (1, 3)
    affine_slots = (0, 1)

    @staticmethod
    def is_segnets(message: LayerParameter) -> bool:
        segnets = _given(message.bn_param, "scale_filler", "shift_filler", "bn_mode")
        return bool(segnets) or message.fork == "segnet" or len(message.top) > 1 or len(message.blobs) == 2

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.bn_param
        self.segnets = self.is_segnets(message)
        if self.segnets:
            others = " and ".join(_given(settings, "slope_filler", "bias_filler", "momentum", "eps", "frozen"))
            require(not others, f"this is SegNet's BN, which has no {others}; those are for PSPNet's")
            self.uses_stored, self.statistic_slots = settings.bn_mode == BNParameter.INFERENCE, ()
            self.eps = 0.0 if self.uses_stored else 1e-9
            require(len(message.top) == 1 or not self.uses_stored, "only bn_mode: LEARN gives statistics as tops")
        else:
            self.eps, self.uses_stored = settings.eps, settings.frozen or self.phase == TEST
            self.statistic_slots = (2, 3)

    def setup(self, bottoms: list[Shape]) -> None:
        super().setup(bottoms)
        shape, settings = (1, self.channels, 1, 1), self.settings
        self.add_parameter(shape, settings.scale_filler if self.segnets else settings.slope_filler)
        self.add_parameter(shape, settings.shift_filler if self.segnets else settings.bias_filler)
        if not self.segnets:
            self.add_parameter(shape)
            self.add_parameter(shape, default=settings.frozen)
        stop_learning(self.message, range(4) if settings.frozen else self.statistic_slots)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        (shape,) = super().shapes(bottoms)
        padded = shape + (1,) * (4 - len(shape)) if self.segnets else shape
        return [padded] + [(1, self.channels, 1, 1)] * (len(self.message.top) - 1)

    def stored(self, plan: Plan, statistics: list[Tensor]) -> Moments:
        mean, variance = statistics or [plan.full((self.channels,), value) for value in (0, 1)]
        return mean, variance

    def remember(self, plan: Plan, statistics: list[Tensor], batch: Moments, x: Tensor) -> None:
        for average, moment in zip(statistics, batch):
            plan.assign(average, average * self.settings.momentum + moment * (1 - self.settings.momentum))

    def backward(self, plan: Plan, tensors: LayerTensors[Standardised], diffs: list[Tensor]) -> Gradients:
        return super().backward(plan, tensors, diffs)[: 1 if self.settings.frozen else None]
