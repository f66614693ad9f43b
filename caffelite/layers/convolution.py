"""Convolution, its transpose, and the unfolding that underlies both, in any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from caffelite.blob import Shape, require_valid
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, Window
from caffelite.layers.base import MANY, all_equal, canonical_axis, register
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.settings import read_window
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


class _Sliding(PlannedLayer):
    """Axes before `axis` are the batch, and those after it are spatial."""

    traits = Trait.SLIDING

    @classmethod
    def window_for(cls, message: LayerParameter, axes: int | None) -> Window:
        return read_window(message.convolution_param, axes)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = message.convolution_param

    def setup(self, bottoms: list[Shape]) -> None:
        self.axis = canonical_axis(self.settings.axis, bottoms[0])
        self.channels, self.axes = bottoms[0][self.axis], len(bottoms[0])
        self.window = self.window_for(self.message, self.axes - self.axis - 1)
        # With no spatial axis, the kernels still get one.
        self._window = self.window if self.window.kernel else Window((1,), (1,), (0,), (1,))

    def _size(self, shape: Shape) -> Shape:
        require(len(shape) == self.axes, f"the bottom {shape} had {self.axes} axes when the net was built")
        return shape[self.axis + 1 :]

    def _output_size(self, shape: Shape) -> Shape:
        size = self.window.output_size(self._size(shape))
        require(
            all(length > 0 for length in size), f"the bottom {shape} is smaller than the kernel {self.window.extent}"
        )
        require_valid(shape[: self.axis + 1] + self.window._replace(pad=(0,) * len(size)).input_size(size))
        return size

    def _images(self, plan: Plan, tensor: Tensor) -> Tensor:
        shape = tensor.shape
        return plan.reshape(
            tensor, (math.prod(shape[: self.axis]), shape[self.axis], *(shape[self.axis + 1 :] or (1,)))
        )


@register("Convolution")
class Convolution(_Sliding):
    traits = Trait.SLIDING | Trait.WEIGHTED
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
        require(all_equal(bottoms), f"the bottoms must have one shape, not {bottoms}")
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
        return plan.convolve(x, weights, self._window, self.groups)

    def _gradients(self, plan: Plan, x: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        dx = plan.convolve_transposed(dy, weights, self._window, self.groups, x.shape[2:])
        return dx, plan.weight_gradient(x, dy, self._window, self.groups)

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

    traits = Trait.TRANSPOSED | Trait.WEIGHTED

    def _filter_counts(self) -> Shape:
        return self.channels, self.outputs // self.groups

    def _output_size(self, shape: Shape) -> Shape:
        size = self.window.input_size(self._size(shape))
        require(
            all(length > 0 for length in size + self._size(shape)),
            f"the pad {self.window.pad} leaves nothing of the bottom {shape}",
        )
        return size

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return super().flops(tops, bottoms)

    def _apply(self, plan: Plan, x: Tensor, weights: Tensor) -> Tensor:
        return plan.convolve_transposed(x, weights, self._window, self.groups, self._window.input_size(x.shape[2:]))

    def _gradients(self, plan: Plan, x: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        dx = plan.convolve(dy, weights, self._window, self.groups)
        return dx, plan.weight_gradient(dy, x, self._window, self.groups)


@register("Im2col")
class Im2col(_Sliding):
    """Gives each tap of each channel a channel of its own."""

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        shape, size = bottoms[0], self._output_size(bottoms[0])
        return [(*shape[: self.axis], shape[self.axis] * self.window.taps, *size)]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        x = self._images(plan, tensors.bottoms[0])
        unfolded = plan.unfold(x, self._window, self._window.output_size(x.shape[2:]))
        return [plan.reshape(unfolded, tensors.top_shapes[0])]

    def backward(self, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
        x, dy = self._images(plan, tensors.bottoms[0]), self._images(plan, diffs[0])
        return [plan.reshape(plan.fold(dy, self._window, x.shape[2:]), tensors.bottoms[0].shape)]
