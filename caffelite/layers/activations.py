"""Functions of each value alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, exp, log, maximum, minimum, power, sigmoid, sign, tanh, uniform, where
from caffelite.layers.base import register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer, Pointwise, Stochastic
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TRAIN, LayerParameter


@register("ReLU")
class ReLU(Pointwise):
    traits = Trait.RECTIFIER

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.slope = message.relu_param.negative_slope

    def value(self, x: Tensor) -> Expr:
        return where(x > 0, x, self.slope * x) if self.slope else maximum(x, 0)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return where((x if self.slope < 0 else y) > 0, dy, self.slope * dy if self.slope else 0)


@register("PReLU")
class PReLU(PlannedLayer):
    """ReLU with a learned slope below zero, for each channel or for all."""

    traits = Trait.POINTWISE | Trait.RECTIFIER

    def setup(self, bottoms: list[Shape]) -> None:
        settings = self.message.prelu_param
        self.slopes = () if settings.channel_shared else bottoms[0][1:2]
        self.add_parameter(self.slopes, settings.filler if settings.HasField("filler") else None, default=0.25)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        require(len(shape) >= 2, f"the bottom needs at least 2 axes, not {shape}")
        require(self.slopes in ((), shape[1:2]), f"the bottom {shape} does not match the slopes {self.slopes}")
        return bottoms

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        return [plan.compute(where(x > 0, x, x * tensors.params[0].along(1, x.ndim)))]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x, (dy,) = tensors.bottoms[0], diffs
        dx = plan.compute(where(x > 0, dy, dy * tensors.params[0].along(1, x.ndim)), x.order)
        by_channel = plan.channel_sum(dy * minimum(x, 0))
        return [dx, by_channel if self.slopes else plan.sum(by_channel, [0])]


@register("ELU")
class ELU(Pointwise):
    traits = Trait.RECTIFIER

    def value(self, x: Tensor) -> Expr:
        return where(x > 0, x, self.message.elu_param.alpha * (exp(x) - 1))

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        alpha = self.message.elu_param.alpha
        return where((x if alpha < 0 else y) > 0, dy, dy * (y + alpha))


@register("Sigmoid")
class Sigmoid(Pointwise):
    def value(self, x: Tensor) -> Expr:
        return sigmoid(x)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * y * (1 - y)


@register("TanH")
class TanH(Pointwise):
    def value(self, x: Tensor) -> Expr:
        return tanh(x)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * (1 - y * y)


@register("Swish")
class Swish(Pointwise):
    traits = Trait.RECTIFIER

    def value(self, x: Tensor) -> Expr:
        return x * sigmoid(self.message.swish_param.beta * x)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        beta = self.message.swish_param.beta
        return dy * (beta * y + sigmoid(beta * x) * (1 - beta * y))


def softplus(x: Expr) -> Expr:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return maximum(x, 0) + log(1 + exp(-abs(x)))


@register("BNLL")
class BNLL(Pointwise):
    traits = Trait.RECTIFIER

    def value(self, x: Tensor) -> Expr:
        return softplus(x)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * sigmoid(x)


@register("AbsVal")
class AbsVal(Pointwise):
    def value(self, x: Tensor) -> Expr:
        return abs(x)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * sign(x)


@register("Clip")
class Clip(Pointwise):
    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return cls.traits | Trait.RECTIFIER if message.clip_param.min == 0 else cls.traits

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        require(message.HasField("clip_param"), "Clip needs a clip_param with min and max")
        self.low, self.high = message.clip_param.min, message.clip_param.max

    def value(self, x: Tensor) -> Expr:
        return maximum(minimum(x, self.high), self.low)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return where((x >= self.low) & (x <= self.high), dy, 0)


@register("Threshold")
class Threshold(PlannedLayer):
    traits = Trait.POINTWISE | Trait.TELLS_ZEROS

    def differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [plan.compute(where(tensors.bottoms[0] > self.message.threshold_param.threshold, 1, 0))]


def _log_of_base(base: float) -> float:
    require(base == -1 or (0 < base < math.inf and base != 1), f"base is {base:g}; give -1 for e, or one above 0 but 1")
    return 1.0 if base == -1 else math.log(base)


@register("Exp")
class Exp(Pointwise):
    """base ^ (scale * x + shift)"""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.exp_param
        factor = 0.0 if settings.base == 1 else _log_of_base(settings.base)
        self.scale, self.shift = factor * settings.scale, factor * settings.shift

    def value(self, x: Tensor) -> Expr:
        return exp(self.scale * x + self.shift)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * y * self.scale


@register("Log")
class Log(Pointwise):
    """The logarithm of scale * x + shift."""

    traits = Trait.TELLS_ZEROS

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.log_param
        self.scale, self.shift, self.factor = settings.scale, settings.shift, 1 / _log_of_base(settings.base)

    def value(self, x: Tensor) -> Expr:
        return log(self.scale * x + self.shift) * self.factor

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * (self.scale * self.factor) / (self.scale * x + self.shift)


@register("Power")
class Power(Pointwise):
    """(scale * x + shift) ^ power"""

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        exponent = message.power_param.power
        return cls.traits if exponent >= 0 and exponent.is_integer() else cls.traits | Trait.TELLS_ZEROS

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.power_param
        self.power, self.scale, self.shift = settings.power, settings.scale, settings.shift

    def value(self, x: Tensor) -> Expr:
        return power(self.scale * x + self.shift, self.power)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        slope = self.power * self.scale
        return (
            dy * slope
            if self.power == 1 or not slope
            else dy * slope * power(self.scale * x + self.shift, self.power - 1)
        )


@register("ReLU6")
class ReLU6(Pointwise):
    traits = Trait.RECTIFIER

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.slope = message.relu6_param.negative_slope

    def value(self, x: Tensor) -> Expr:
        return minimum(where(x > 0, x, self.slope * x) if self.slope else maximum(x, 0), 6)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return where(y < 6, where((x if self.slope < 0 else y) > 0, dy, self.slope * dy), 0)


@register("Mish")
class Mish(Pointwise):
    """x * tanh(softplus(x))"""

    traits = Trait.RECTIFIER

    @staticmethod
    def _gate(x: Tensor) -> Expr:
        """tanh(softplus(x)) from one exponential. It is 1 in float32 long before x is 20."""
        grown = exp(minimum(x, 20))
        return grown * (grown + 2) / (grown * (grown + 2) + 2)

    def value(self, x: Tensor) -> Expr:
        return x * self._gate(x)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        gate = self._gate(x)
        return dy * (gate + x * sigmoid(x) * (1 - gate * gate))


@register("HardSwish")
class HardSwish(Pointwise):
    """MobileNetV3's x * relu6(x + 3) / 6"""

    traits = Trait.RECTIFIER

    def value(self, x: Tensor) -> Expr:
        return x * minimum(maximum(x * (1 / 6) + 0.5, 0), 1)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return where(x < -3, 0, where(x > 3, dy, dy * (x * (1 / 3) + 0.5)))


@register("SeLu")
class SeLu(Pointwise):
    """ELU times `lambda`."""

    traits = Trait.RECTIFIER

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.gain, self.alpha = getattr(message.selu_param, "lambda"), message.selu_param.alpha

    def value(self, x: Tensor) -> Expr:
        return self.gain * where(x > 0, x, self.alpha * (exp(x) - 1))

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Expr:
        return dy * where(x > 0, self.gain, y + self.gain * self.alpha)


@register("SeLuDropout")
class SeLuDropout(Stochastic):
    """While training, sets a random share of its input to alpha, and restores a mean of 0 and a variance of 1."""

    traits = Trait.POINTWISE | Trait.GAIN

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.ratio, self.alpha = message.selu_dropout_param.dropout_ratio, message.selu_dropout_param.alpha
        require(0 <= self.ratio < 1, f"dropout_ratio is {self.ratio:g}; it must be at least 0 and below 1")
        self.gain = ((1 - self.ratio) * (1 + self.alpha**2 * self.ratio)) ** -0.5

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        (x,) = tensors.bottoms
        thinned = where(uniform(x, self.key) >= self.ratio, x, self.alpha)
        return [plan.compute((thinned - self.ratio * self.alpha) * self.gain, x.order) if self.phase == TRAIN else x]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        (x,), (dy,) = tensors.bottoms, diffs
        dx = dy * where(uniform(x, self.key) >= self.ratio, self.gain, 0)
        return [plan.compute(dx, x.order) if self.phase == TRAIN else dy]
