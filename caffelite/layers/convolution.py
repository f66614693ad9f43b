"""Convolution, its transpose, and the unfolding that underlies both, in any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from caffelite.backends.cpu import Plan, Tensor, Window, convolve, convolve_transposed, fold, unfold, weight_gradient
from caffelite.blob import Shape, checked_shape
from caffelite.errors import require
from caffelite.layers.base import MANY, canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.proto.caffe_pb2 import ConvolutionParameter, LayerParameter


def _per_axis(settings: ConvolutionParameter, field: str, axes: int, default: int | None) -> Shape:
    values, prefix = list(getattr(settings, field)), field.removesuffix("_size")
    pair = (f"{prefix}_h", f"{prefix}_w")
    if field != "dilation" and any(settings.HasField(name) for name in pair):  # type: ignore[arg-type]
        require(axes == 2, f"{pair[0]} and {pair[1]} need 2 spatial axes, and the bottom has {axes}")
        require(not values, f"give either {field}, or {pair[0]} and {pair[1]}")
        values = [getattr(settings, name) for name in pair]
    require(values or default is not None, f"convolution_param needs a {field}")
    require(len(values) in (0, 1, axes), f"{field} is given {len(values)} times for {axes} spatial axes")
    require(field == "pad" or all(values), f"{field} must be above 0 on every axis, not {values}")
    return tuple(values if len(values) == axes else (values or [default]) * axes)


class _Sliding(PlannedLayer):
    """Axes before `axis` are the batch, and those after it are spatial."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.convolution_param

    def setup(self, bottoms: list[Shape]) -> None:
        self.axis = canonical_axis(self.settings.axis, bottoms[0])
        self.channels, self.axes = bottoms[0][self.axis], len(bottoms[0])
        fields = (("kernel_size", None), ("stride", 1), ("pad", 0), ("dilation", 1))
        self.window = Window(
            *(_per_axis(self.settings, name, self.axes - self.axis - 1, default) for name, default in fields)
        )
        # With no spatial axis, the kernels still get one.
        self._window = self.window if self.window.kernel else Window((1,), (1,), (0,), (1,))

    def _size(self, shape: Shape) -> Shape:
        require(len(shape) == self.axes, f"the bottom {shape} had {self.axes} axes when the net was built")
        return shape[self.axis + 1 :]

    def _output_size(self, shape: Shape) -> Shape:
        size = self.window.output_size(self._size(shape))
        require(min(size, default=1) > 0, f"the bottom {shape} is smaller than the kernel {self.window.extent}")
        checked_shape(shape[: self.axis + 1] + self.window._replace(pad=(0,) * len(size)).input_size(size))
        return size

    def _images(self, plan: Plan, tensor: Tensor) -> Tensor:
        shape = tensor.shape
        return plan.reshape(
            tensor, (math.prod(shape[: self.axis]), shape[self.axis], *(shape[self.axis + 1 :] or (1,)))
        )


@register("Convolution")
class Convolution(_Sliding):
    bottom_count = top_count = (1, MANY)

    def setup(self, bottoms: list[Shape]) -> None:
        super().setup(bottoms)
        self.outputs, self.groups = self.settings.num_output, self._group_count()
        require(self.outputs > 0, "convolution_param needs a num_output above 0")
        require(self.channels > 0, f"the bottom {bottoms[0]} has no channels")
        require(
            self.groups > 0 and self.channels % self.groups == self.outputs % self.groups == 0,
            f"group is {self.groups}; it must divide the {self.channels} channels and the {self.outputs} outputs",
        )
        self.add_parameter(self._filter_counts() + self.window.kernel, self.settings.weight_filler)
        if self.settings.bias_term:
            self.add_parameter([self.outputs], self.settings.bias_filler)

    def _group_count(self) -> int:
        return self.settings.group

    def _filter_counts(self) -> Shape:
        return self.outputs, self.channels // self.groups

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, size = bottoms[0], self._output_size(bottoms[0])
        require(len(set(bottoms)) == 1, f"the bottoms must have one shape, not {bottoms}")
        channels = shape[self.axis]
        require(
            channels == self.channels,
            f"the bottom {shape} has {channels} channels, but the weights take {self.channels}",
        )
        return [(*shape[: self.axis], self.outputs, *size)] * len(bottoms)

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return 2 * len(tops) * math.prod(tops[0]) * math.prod(self.blobs[0].shape[1:])

    def _weights(self, plan: Plan, tensors: LayerTensors) -> Tensor:
        return plan.reshape(tensors.params[0], self._filter_counts() + self._window.kernel)

    def _apply(self, plan: Plan, x: Tensor, weights: Tensor) -> Tensor:
        return convolve(plan, x, weights, self._window, self.groups)

    def _gradients(self, plan: Plan, x: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        dx = convolve_transposed(plan, dy, weights, self._window, self.groups, x.shape[2:])
        return dx, weight_gradient(plan, x, dy, self._window, self.groups)

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        tops = [self._apply(plan, self._images(plan, x), self._weights(plan, tensors)) for x in tensors.bottoms]
        if self.settings.bias_term:
            tops = [plan.compute(y + tensors.params[1].along(1, y.ndim)) for y in tops]
        return [plan.reshape(y, shape) for y, shape in zip(tops, tensors.top_shapes)]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        def total(parts: Sequence[Tensor]) -> Tensor:
            return reduce(lambda a, b: plan.compute(a + b), parts)

        diffs, weights = [plan.channels_last(self._images(plan, dy)) for dy in diffs], self._weights(plan, tensors)
        bias_gradient = total([plan.channel_sum(dy) for dy in diffs])
        dxs, dws = zip(
            *(self._gradients(plan, self._images(plan, x), dy, weights) for x, dy in zip(tensors.bottoms, diffs))
        )
        dxs = tuple(plan.reshape(dx, x.shape) for dx, x in zip(dxs, tensors.bottoms))
        return [*dxs, plan.reshape(total(dws), tensors.params[0].shape), bias_gradient]


@register("ConvolutionDepthwise", "DepthwiseConvolution")
class DepthwiseConvolution(Convolution):
    """The forks' convolution with one group for each channel, whatever `group` says."""

    def _group_count(self) -> int:
        return self.channels


@register("Deconvolution")
class Deconvolution(Convolution):
    """Convolution with the forward and backward passes swapped."""

    def _filter_counts(self) -> Shape:
        return self.channels, self.outputs // self.groups

    def _output_size(self, shape: Shape) -> Shape:
        size = self.window.input_size(self._size(shape))
        require(
            min(size + self._size(shape), default=1) > 0,
            f"the pad {self.window.pad} leaves nothing of the bottom {shape}",
        )
        return size

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return super().flops(tops, bottoms)

    def _apply(self, plan: Plan, x: Tensor, weights: Tensor) -> Tensor:
        return convolve_transposed(plan, x, weights, self._window, self.groups, self._window.input_size(x.shape[2:]))

    def _gradients(self, plan: Plan, x: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        dx = convolve(plan, dy, weights, self._window, self.groups)
        return dx, weight_gradient(plan, dy, x, self._window, self.groups)


@register("Im2col")
class Im2col(_Sliding):
    """Gives each tap of each channel a channel of its own."""

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, size = bottoms[0], self._output_size(bottoms[0])
        return [(*shape[: self.axis], shape[self.axis] * self.window.taps, *size)]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = self._images(plan, tensors.bottoms[0])
        unfolded = unfold(plan, x, self._window, self._window.output_size(x.shape[2:]))
        return [plan.reshape(unfolded, tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x, dy = self._images(plan, tensors.bottoms[0]), self._images(plan, diffs[0])
        return [plan.reshape(fold(plan, dy, self._window, x.shape[2:]), tensors.bottoms[0].shape)]
