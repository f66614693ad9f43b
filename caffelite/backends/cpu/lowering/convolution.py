"""Convolution in its three directions: depthwise, by Winograd's method, or as a product with the image's windows."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels import depthwise, sparse_gradient, sparse_tiles, winograd, winograd_gradient
from caffelite.backends.cpu.kernels.gemm import multiply
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.sliding import depthwise_weight_gradient, slide
from caffelite.backends.cpu.kernels.streamed import fills_threads, multiply_streamed, partial_products
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.kernels.winograd_repair import Original
from caffelite.backends.cpu.lowering import rounding
from caffelite.backends.cpu.lowering.algorithms import choose_scheme, phase_kernel
from caffelite.backends.cpu.lowering.unfolding import fold, unfold, windows
from caffelite.backends.cpu.target import LANES
from caffelite.blob import Shape
from caffelite.ir.operations import Conv, ConvTransposed, ConvWeightGradient
from caffelite.ir.sizes import typical
from caffelite.ir.tensor import Tensor, channels_last
from caffelite.ir.window import Window


def _split(tensor: Tensor, axis: int, groups: int) -> Tensor:
    """A new first axis for the groups that `axis` holds."""
    size = tensor.shape[axis] // groups
    return tensor.view((groups, *tensor.narrow(axis, 0, size).shape), (size * tensor.strides[axis], *tensor.strides))


def _unfolded(
    plan: KernelPlan, x: Tensor, window: Window, output_size: Shape, groups: int, paired_axis: int | None = None
) -> tuple[Matrices, Shape]:
    """Matrices [pixels, taps and channels], and the order of those columns among the axes [channel, *kernel]."""
    if x.shape[1] >= LANES:
        x = plan.channels_last(x)
    if paired_axis is not None:
        x = rounding.paired(plan, x, paired_axis)
    dimensions = len(output_size)
    order = (*range(1, dimensions + 1), 0) if x.is_innermost(1) else tuple(range(dimensions + 1))
    view = _split(windows(plan, x, window, output_size), 1, groups)
    pixels = (1, *range(3 + dimensions, view.ndim))
    view = view.transpose(0, *pixels, *(2 + axis for axis in order))
    return Matrices(view, 2 + dimensions, paired_axis is not None), order


def _pixel_rows(plan: KernelPlan, image: Tensor, groups: int, paired_axis: int | None = None) -> Matrices:
    image = plan.channels_last(image)
    by_group = _split(image if paired_axis is None else rounding.paired(plan, image, paired_axis), 1, groups)
    return Matrices(by_group.transpose(0, 1, *range(3, image.ndim + 1), 2), image.ndim, paired_axis is not None)


def _pairs_channels(op: Conv, channels: int, taps: int) -> bool:
    """Of a group's channels. A pair must not straddle two groups."""
    return channels > 1 and (op.groups == 1 or channels % 2 == 0) and rounding.pays(op.precision, channels * taps)


def _phases(plan: KernelPlan, x: Tensor, window: Window, pad: Shape, size: Shape) -> Tensor:
    """The image with a channel for each phase of the window's stride."""
    phases = Window(window.stride, window.stride, pad, (1, 1))
    return unfold(plan, x, phases, Tensor.empty((x.shape[0], x.shape[1] * phases.taps, *size)))


def _image_phases(plan: KernelPlan, x: Tensor, window: Window, output_size: Shape) -> tuple[Tensor, Shape]:
    """The channels-last image for the same convolution at stride 1, and the padding that it still needs."""
    if window.stride == (1, 1):
        return plan.channels_last(x), window.pad
    size = tuple(length + taps - 1 for length, taps in zip(output_size, phase_kernel(window)))
    return plan.channels_last(_phases(plan, x, window, window.pad, size)), (0, 0)


def _weight_phases(plan: KernelPlan, weights: Tensor, window: Window) -> Tensor:
    def build(plan: KernelPlan) -> Tensor:
        filters = plan.reshape(weights, (weights.shape[0] * weights.shape[1], *weights.shape[2:]))
        return _split(_phases(plan, filters, window, (0, 0), phase_kernel(window)), 0, weights.shape[0])

    return weights if window.stride == (1, 1) else plan.derived(window.stride, weights, build)


def _flipped(tensor: Tensor, axes: Iterable[int]) -> Tensor:
    for axis in axes:
        tensor = tensor.narrow(axis, tensor.shape[axis] - 1, tensor.shape[axis], -1)
    return tensor


def _mirrored(window: Window) -> Window:
    """The window with which flipped filters give a gradient at stride 1."""
    return window._replace(pad=tuple(extent - 1 - pad for extent, pad in zip(window.extent, window.pad)))


def _is_depthwise(weights: Tensor, groups: int) -> bool:
    return groups > 1 and weights.shape[:2] == (groups, 1)


def _depthwise(plan: KernelPlan, op: Conv, backward: bool) -> None:
    x, weights, window = plan.channels_last(op.x), op.weights, op.window
    by_tap = weights.view((*weights.shape[2:], op.groups), (*weights.strides[2:], weights.strides[0]))
    taps = plan.derived("by tap", by_tap, lambda plan: plan.compute(by_tap, range(by_tap.ndim)))
    if depthwise.can_slide(window) and not backward:
        depthwise.convolve(plan, x, taps, window, op.result)
    elif depthwise.can_slide(window) and window.stride == (1, 1):
        depthwise.convolve(plan, x, _flipped(taps, (0, 1)), _mirrored(window), op.result)
    else:
        slide(plan, "weighted", x, op.result, window, backward, second=taps)


def _convolve_groups(plan: KernelPlan, op: Conv, weights: Tensor, window: Window) -> None:
    """`weights` is [groups, outputs, channels, *kernel]."""
    result, (groups, outputs, channels) = op.result, weights.shape[:3]
    weight_passes = 1 if plan.caches(weights) else 3
    paired = _pairs_channels(op, channels, window.taps)
    if scheme := choose_scheme(window, result.shape, channels, outputs, weight_passes, op.accuracy, paired):
        x, pad = _image_phases(plan, op.x, window, result.shape[2:])
        original = Original(x if window.stride == (1, 1) else op.x, weights, window)
        winograd.convolve(plan, x, _weight_phases(plan, weights, window), pad, result, scheme, original, op.accuracy)
    else:
        unfolded, order = _unfolded(plan, op.x, window, result.shape[2:], groups, 1 if paired else None)
        pairs_first = paired and (channels % 2 > 0 or order[0] == 0)  # where packing would pair the wrong neighbours
        if pairs_first:
            weights = plan.derived("pairs", weights, partial(rounding.paired, x=weights, axis=2))
        filters = Matrices(weights.transpose(0, *(2 + axis for axis in order), 1), weights.ndim - 1, pairs_first)
        may_skip = plan.density(op.x) < 1 and op.accuracy != "exact" and sparse_tiles.suits(unfolded, outputs)
        multiply(plan, unfolded, filters, result, (1,), skips_zeros=may_skip)


def convolve(plan: KernelPlan, op: Conv) -> None:
    if _is_depthwise(op.weights, op.groups):
        _depthwise(plan, op, backward=False)
    else:
        _convolve_groups(plan, op, _split(op.weights, 0, op.groups), op.window)


def convolve_transposed(plan: KernelPlan, op: ConvTransposed) -> None:
    y, weights, window, groups, channels = op.x, op.weights, op.window, op.groups, op.weights.shape[1]
    if _is_depthwise(weights, groups):
        _depthwise(plan, op, backward=True)
    elif max(window.stride) == 1 and (channels >= LANES or window.taps == 1):
        swapped = _split(weights, 0, groups).transpose(0, 2, 1, *range(3, weights.ndim + 1))
        _convolve_groups(plan, op, _flipped(swapped, range(3, swapped.ndim)), _mirrored(window))
    else:  # most of a flipped filter would meet zeros, so compute each tap's share, and add those that land together
        order = channels_last(weights.ndim)
        if window.taps > 1:
            weights = plan.derived("by tap", weights, lambda plan: plan.compute(op.weights, order))
        shares = Tensor.empty((y.shape[0], groups * window.taps * channels, *y.shape[2:]), order)
        by_tap = Matrices(_split(weights.transpose(*order), 0, groups))
        paired = _pairs_channels(op, y.shape[1] // groups, 1)
        multiply(plan, _pixel_rows(plan, y, groups, 1 if paired else None), by_tap, shares, (1,))
        slide(plan, "sum", shares, op.result, window, True, tap_pitch=channels, groups=groups)


def weight_gradient(plan: KernelPlan, op: ConvWeightGradient) -> None:
    x, dy, window, groups, result = op.x, op.dy, op.window, op.groups, op.result
    outputs, channels = result.shape[:2]
    # Packing pairs up the pixels of a 1x1 convolution. For larger windows, images are paired with each other first.
    pairs_pixels = window.taps == 1 and x.shape[1] >= LANES and channels > 1
    paired = rounding.pays(op.precision, typical(dy.size // outputs)) and (pairs_pixels or dy.shape[0] > 1)
    if _is_depthwise(result, groups):
        correlate = depthwise.weight_gradient if depthwise.can_slide(window) else depthwise_weight_gradient
        correlate(plan, plan.channels_last(x), plan.channels_last(dy), window, result)
    elif scheme := choose_scheme(window, dy.shape, channels, outputs // groups, 2, op.accuracy, paired, True):
        x, pad = _image_phases(plan, x, window, dy.shape[2:])
        is_strided = window.stride != (1, 1)
        by_phase = Tensor.empty((outputs, x.shape[1] // groups, *phase_kernel(window))) if is_strided else result
        winograd_gradient.weight_gradient(plan, x, plan.channels_last(dy), groups, pad, by_phase, scheme)
        if is_strided:
            phases = Window(window.stride, window.stride, (0, 0), (1, 1))
            plan.assign(result, fold(plan, by_phase, phases, Tensor.empty(result.shape, channels_last(4))))
    else:
        axis = 0 if paired and not pairs_pixels else None
        unfolded, order = _unfolded(plan, x, window, dy.shape[2:], groups, axis)
        gradients = _pixel_rows(plan, dy, groups, axis)
        if window.taps == groups == 1 and not paired and sparse_gradient.pays(unfolded, gradients, plan.density(x)):
            partials = sparse_gradient.partial_gradients(plan, unfolded, gradients)
        elif window.taps == groups == 1 and outputs > 1 and fills_threads(gradients.T, unfolded):
            multiply_streamed(plan, gradients.T, unfolded, result, tuple(range(1, result.ndim)), paired=paired)
            return
        else:
            partials = partial_products(plan, unfolded.T, gradients, paired)
        steps = [outputs * step for step in Tensor.empty(result.shape[1:], order).strides]
        add_transposed(
            plan, partials.view((partials.shape[0], *result.shape), (partials.strides[0], 1, *steps)), result
        )
