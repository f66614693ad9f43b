"""Pooling over windows."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, Window, maximum, minimum, positions, to_float
from caffelite.ir.sizes import ceil_div, is_open, least
from caffelite.layers import stochastic_pooling
from caffelite.layers.base import register
from caffelite.layers.branching import combined, cut, join
from caffelite.layers.planned import Gradients, LayerTensors, Stochastic
from caffelite.layers.settings import per_axis, read_window
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import TRAIN, LayerParameter, PoolingParameter


def _pair(settings: PoolingParameter, field: str) -> Shape:
    values = per_axis(settings, field) or (getattr(settings, field),)
    return values[0], values[-1]


def _randomness(method: int) -> Trait:
    return Trait.RANDOM if method == PoolingParameter.STOCHASTIC else Trait.NONE


def pooled_size(size: Shape, window: Window, round_up: bool = True) -> Shape:
    """Rounding up lets the last window hang over the edge, but with padding none may start beyond the image."""
    pooled, is_padded = [], any(is_open(pad) or pad for pad in window.pad)
    for length, kernel, stride, pad in zip(size, window.kernel, window.stride, window.pad):
        count = (length + 2 * pad - kernel + round_up * (stride - 1)) // stride + 1
        pooled.append(least(count, ceil_div(length + pad, stride)) if is_padded else count)
    fits = all(length > 0 for length in (*pooled, *size))
    require(fits, f"the bottom's size {size} is too small for the kernel {window.kernel}")
    return tuple(pooled)


def room_for_windows(size: Shape, window: Window, indices: Sequence[Any]) -> list[Any]:
    """On each axis, the distance from where the windows with these indices start to the end of the padding."""
    axes = zip(size, window.pad, window.stride, indices)
    return [(length + 2 * pad) * 1.0 - stride * 1.0 * index for length, pad, stride, index in axes]


def average_factors(plan: Plan, x: Tensor, window: Window, size: Shape) -> Tensor | float:
    """One over each window's area, which counts the padding but not what hangs over beyond it."""
    spare = [length - reach for length, reach in zip(x.shape[2:], window.input_size(size))]
    if all(not is_open(own) and own >= 0 for own in spare):
        return 1 / window.taps
    rooms = room_for_windows(x.shape[2:], window, [positions(count, axis, 4) for axis, count in enumerate(size, 2)])
    height, width = (minimum(room, kernel * 1.0) for room, kernel in zip(rooms, window.kernel))
    factors = Tensor.empty((x.shape[0], 1, *size))
    plan.assign(factors, 1 / maximum(height * width, 1))
    return factors


def pool(plan: Plan, x: Tensor, window: Window, size: Shape, average: bool) -> tuple[Tensor, Tensor | float]:
    """The pooled tensor, and what `pool_gradient` needs: the averages' factors, or the maxima's switches."""
    if not average:
        return plan.max_pool(x, window, size)
    factors = average_factors(plan, x, window, size)
    return plan.compute(plan.sum_pool(x, window, size) * factors), factors


def pool_gradient(plan: Plan, dy: Tensor, window: Window, size: Shape, average: bool, saved: Tensor | float) -> Tensor:
    if average:
        return plan.unpool(plan.compute(plan.channels_last(dy) * saved), window, size)
    assert isinstance(saved, Tensor)
    return plan.unpool(dy, window, size, saved)


def _require_images(shape: Shape) -> None:
    require(len(shape) == 4, f"the bottom must have 4 axes (images, channels, height, width), not {shape}")


class _Pools(Stochastic):
    """Pools by any of the three methods. Only STOCHASTIC in TRAIN draws random numbers, and so has a state."""

    def __init__(self, message: LayerParameter, method: int) -> None:
        super().__init__(message)
        self.method, self.draws = method, method == PoolingParameter.STOCHASTIC and message.phase == TRAIN

    @property
    def needs_before_forward(self) -> bool:
        return self.draws

    def get_state(self) -> Any:
        return super().get_state() if self.draws else None

    def set_state(self, state: Any) -> None:
        if self.draws:
            super().set_state(state)

    def check_pad(self, kernel: Shape, pad: Shape) -> None:
        require(all(map(operator.lt, pad, kernel)), f"the pad {pad} must be smaller than the kernel {kernel}")
        require(
            self.method != PoolingParameter.STOCHASTIC or not any(pad), f"STOCHASTIC pooling takes no pad, not {pad}"
        )

    def pooled(self, plan: Plan, x: Tensor, window: Window, size: Shape) -> tuple[Tensor, Any]:
        if self.method != PoolingParameter.STOCHASTIC:
            return pool(plan, x, window, size, self.method == PoolingParameter.AVE)
        if self.draws:
            return stochastic_pooling.draw(plan, x, window, size, self.key)
        return stochastic_pooling.expectation(plan, x, window, size)

    def gradient(self, plan: Plan, x: Tensor, y: Tensor, dy: Tensor, window: Window, saved: Any) -> Tensor:
        if self.method != PoolingParameter.STOCHASTIC:
            return pool_gradient(plan, dy, window, x.shape[2:], self.method == PoolingParameter.AVE, saved)
        if self.draws:
            return stochastic_pooling.draw_gradient(plan, x, dy, window, saved)
        return stochastic_pooling.expectation_gradient(plan, x, y, dy, window, saved)


@register("Pooling")
class Pooling(_Pools):
    """The maximum, the mean or a random one of each window. A second top tells where in its plane each maximum was."""

    top_count = (1, 2)

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        settings = message.pooling_param
        return (Trait.WHOLE_IMAGE if settings.global_pooling else Trait.SLIDING) | _randomness(settings.pool)

    @classmethod
    def window_for(cls, message: LayerParameter, axes: int | None) -> Window:
        return read_window(message.pooling_param, axes)

    def __init__(self, message: LayerParameter) -> None:
        settings = message.pooling_param
        super().__init__(message, settings.pool)
        self.is_global = settings.global_pooling
        shapes = [field.name for field, _ in settings.ListFields() if field.name.endswith("_shape")]
        require(not shapes, f"only NdPooling takes {' and '.join(shapes)}")
        self.rounds_up = settings.round_mode == PoolingParameter.CEIL and settings.ceil_mode
        self.kernel, self.stride, self.pad = (_pair(settings, field) for field in ("kernel_size", "stride", "pad"))
        if self.is_global:
            require(
                not any(self.kernel + self.pad) and self.stride == (1, 1),
                "global_pooling takes no kernel, pad or stride",
            )
        else:
            require(all(self.kernel + self.stride), "pooling_param needs a kernel_size and a stride above 0")
            self.check_pad(self.kernel, self.pad)
        require(len(message.top) < 2 or self.method == PoolingParameter.MAX, "only MAX pooling has a second top")

    def window(self, shape: Shape) -> Window:
        return Window(shape[2:] if self.is_global else self.kernel, self.stride, self.pad, (1, 1))

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        _require_images(shape)
        return [shape[:2] + pooled_size(shape[2:], self.window(shape), self.rounds_up)] * len(self.message.top)

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor]) -> Sequence[Tensor]:
        x = tensors.bottoms[0]
        y, tensors.saved = self.pooled(plan, x, self.window(x.shape), tensors.top_shapes[0][2:])
        return [y, plan.compute(to_float(tensors.saved))] if len(tensors.top_shapes) == 2 else [y]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> Gradients:
        x = tensors.bottoms[0]
        return [self.gradient(plan, x, tensors.tops[0], diffs[0], self.window(x.shape), tensors.saved)]


@register("SPP")
class SPP(_Pools):
    """Pools into 1, 2 x 2, 4 x 4... bins, and joins them into one vector for each image."""

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return Trait.WHOLE_IMAGE | _randomness(message.spp_param.pool)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.spp_param.pool)
        self.height = message.spp_param.pyramid_height
        require(0 < self.height <= 16, f"pyramid_height is {self.height}; it must be from 1 to 16")

    def levels(self, shape: Shape) -> list[tuple[Window, Shape]]:
        """Each level's window and pooled size."""
        levels = []
        for bins in (2**level for level in range(self.height)):
            kernel = tuple(ceil_div(length, bins) for length in shape[2:])
            pad = tuple((own * bins - length + 1) // 2 for own, length in zip(kernel, shape[2:]))
            require(
                all(map(operator.lt, pad, kernel)),
                f"the size {shape[2:]} does not fill {bins} bins; lower pyramid_height",
            )
            self.check_pad(kernel, pad)
            window = Window(kernel, kernel, pad, (1, 1))
            levels.append((window, pooled_size(shape[2:], window)))
        return levels

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape = bottoms[0]
        _require_images(shape)
        bins = sum(math.prod(size) for _, size in self.levels(shape))
        return [(shape[0], shape[1] * bins) if self.height > 1 else (*shape[:2], 1, 1)]

    def forward(self, plan: Plan, tensors: LayerTensors[list[tuple[Window, Tensor, Any]]]) -> Sequence[Tensor]:
        x = plan.channels_last(tensors.bottoms[0])
        tensors.saved = [(window, *self.pooled(plan, x, window, size)) for window, size in self.levels(x.shape)]
        vectors = [plan.reshape(y, (x.shape[0], math.prod(y.shape[1:]))) for _, y, _ in tensors.saved]
        return [plan.reshape(join(plan, vectors, 1), tensors.top_shapes[0])]

    def backward(
        self, plan: Plan, tensors: LayerTensors[list[tuple[Window, Tensor, Any]]], diffs: list[Tensor]
    ) -> Gradients:
        parts = cut(diffs[0], 1, [math.prod(y.shape[1:]) for _, y, _ in tensors.saved])
        gradients = [
            self.gradient(plan, tensors.bottoms[0], y, plan.reshape(dy, y.shape), window, saved)
            for dy, (window, y, saved) in zip(parts, tensors.saved)
        ]
        return [combined(plan, gradients)]
