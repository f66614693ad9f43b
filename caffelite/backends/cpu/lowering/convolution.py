"""Convolution in its three directions.

Images are [N, C, *spatial] and weights [outputs, C / groups, *kernel], in any layout. Results are channels-last.
"""

from __future__ import annotations

from collections.abc import Iterable

from caffelite.backends.cpu.kernels import depthwise, winograd, winograd_gradient
from caffelite.backends.cpu.kernels.gemm import multiply
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.sliding import depthwise_weight_gradient, gather
from caffelite.backends.cpu.kernels.streamed import fills_threads, multiply_streamed, partial_products
from caffelite.backends.cpu.kernels.toom_cook import Scheme
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.lowering.algorithms import Work, best_scheme, phase_kernel, prepare_alternatives
from caffelite.backends.cpu.target import LANES
from caffelite.blob import Shape
from caffelite.ir.plan import Plan
from caffelite.ir.tensor import Tensor, channels_last
from caffelite.ir.window import Window


def padded(plan: Plan, x: Tensor, window: Window, output_size: Shape) -> Tensor:
    """The part of `x` that the windows cover, with zeros where they reach outside it."""
    sizes = window._replace(pad=(0,) * len(output_size)).input_size(output_size)
    borders = []
    for axis, (size, pad) in enumerate(zip(sizes, window.pad), 2):
        start, before = min(max(-pad, 0), x.shape[axis]), min(max(pad, 0), size)
        x = x.narrow(axis, start, min(x.shape[axis] - start, size - before))
        borders.append(before)
    if x.shape[2:] == sizes:
        return x
    result = rest = Tensor.empty(x.shape[:2] + sizes, channels_last(x.ndim) if x.strides[1] == 1 < x.shape[1] else None)
    for axis, before in enumerate(borders, 2):
        after = before + x.shape[axis]
        plan.assign_part(rest.narrow(axis, 0, before), 0)
        plan.assign_part(rest.narrow(axis, after, rest.shape[axis] - after), 0)
        rest = rest.narrow(axis, before, x.shape[axis])
    plan.assign_part(rest, x)
    return result


def _windows(plan: Plan, x: Tensor, window: Window, output_size: Shape) -> Tensor:
    """A view [N, C, *kernel, *output] of what each tap sees at each output position."""
    x = padded(plan, x, window, output_size)
    taps, steps = ([step * n for step, n in zip(x.strides[2:], field)] for field in (window.dilation, window.stride))
    return x.view(x.shape[:2] + window.kernel + output_size, (*x.strides[:2], *taps, *steps))


def unfold(plan: Plan, x: Tensor, window: Window, output_size: Shape) -> Tensor:
    """[N, C * taps, *output]: a channel for each tap of each channel."""
    view = _windows(plan, x, window, output_size)
    return plan.reshape(plan.compute(view, range(view.ndim)), (x.shape[0], x.shape[1] * window.taps, *output_size))


def _split(tensor: Tensor, axis: int, groups: int) -> Tensor:
    """A new first axis for the groups that `axis` holds."""
    size = tensor.shape[axis] // groups
    return tensor.view((groups, *tensor.narrow(axis, 0, size).shape), (size * tensor.strides[axis], *tensor.strides))


def _unfolded(plan: Plan, x: Tensor, window: Window, output_size: Shape, groups: int) -> tuple[Matrices, Shape]:
    """Matrices [pixels, taps and channels], and the order of those columns among the axes [channel, *kernel]."""
    if x.shape[1] >= LANES:
        x = plan.channels_last(x)
    dimensions = len(output_size)
    order = (*range(1, dimensions + 1), 0) if x.strides[1] == 1 else tuple(range(dimensions + 1))
    view = _split(_windows(plan, x, window, output_size), 1, groups)
    pixels = (1, *range(3 + dimensions, view.ndim))
    return Matrices(view.transpose(0, *pixels, *(2 + axis for axis in order)), 2 + dimensions), order


def _pixel_rows(plan: Plan, image: Tensor, groups: int) -> Matrices:
    return Matrices(
        _split(plan.channels_last(image), 1, groups).transpose(0, 1, *range(3, image.ndim + 1), 2), image.ndim
    )


def _scheme(window: Window, shape: Shape, groups: int, channels: int, weight_passes: int) -> Scheme | None:
    return best_scheme(Work(window, shape, channels, shape[1] // groups, weight_passes))


def _phase_window(window: Window, pad: Shape = (0, 0)) -> Window:
    return Window(window.stride, window.stride, pad, (1, 1))


def _image_phases(plan: Plan, x: Tensor, window: Window, output_size: Shape) -> tuple[Tensor, Shape]:
    """The image with a channel for each phase of the stride, and the padding that it still needs."""
    if window.stride == (1, 1):
        return x, window.pad
    size = tuple(length + taps - 1 for length, taps in zip(output_size, phase_kernel(window)))
    return unfold(plan, x, _phase_window(window, window.pad), size), (0, 0)


def _weight_phases(plan: Plan, weights: Tensor, window: Window) -> Tensor:
    def build(plan: Plan) -> Tensor:
        filters = plan.reshape(weights, (weights.shape[0] * weights.shape[1], *weights.shape[2:]))
        return _split(unfold(plan, filters, _phase_window(window), phase_kernel(window)), 0, weights.shape[0])

    return weights if window.stride == (1, 1) else plan.derived(window.stride, [weights], build)


def _flipped(tensor: Tensor, axes: Iterable[int]) -> Tensor:
    for axis in axes:
        tensor = tensor.narrow(axis, tensor.shape[axis] - 1, tensor.shape[axis], -1)
    return tensor


def _mirrored(window: Window) -> Window:
    """The window with which flipped filters give a gradient at stride 1."""
    return window._replace(pad=tuple(extent - 1 - pad for extent, pad in zip(window.extent, window.pad)))


def _is_depthwise(weights: Tensor, groups: int) -> bool:
    return groups > 1 and weights.shape[:2] == (groups, 1)


def _depthwise(plan: Plan, x: Tensor, weights: Tensor, window: Window, shape: Shape, backward: bool) -> Tensor:
    by_tap = weights.view((*weights.shape[2:], shape[1]), (*weights.strides[2:], weights.strides[0]))
    taps = plan.derived("by tap", [by_tap], lambda plan: plan.compute(by_tap, range(by_tap.ndim)))
    if depthwise.can_slide(window) and not backward:
        return depthwise.convolve(plan, plan.channels_last(x), taps, window, shape)
    if depthwise.can_slide(window) and window.stride == (1, 1):
        return depthwise.convolve(plan, plan.channels_last(x), _flipped(taps, (0, 1)), _mirrored(window), shape)
    return gather(plan, "weighted", plan.channels_last(x), shape, window, backward=backward, second=taps)


def _convolve_groups(plan: Plan, x: Tensor, weights: Tensor, window: Window, shape: Shape) -> Tensor:
    """`weights` is [groups, outputs, channels, *kernel]."""
    groups, _, channels = weights.shape[:3]
    prepare_alternatives(window, weight_gradient=False)
    if scheme := _scheme(window, shape, groups, channels, 1 if plan.parameters.keep_derived else 3):
        x, pad = _image_phases(plan, x, window, shape[2:])
        return winograd.convolve(plan, x, _weight_phases(plan, weights, window), pad, shape, scheme)
    unfolded, order = _unfolded(plan, x, window, shape[2:], groups)
    filters = Matrices(weights.transpose(0, *(2 + axis for axis in order), 1), weights.ndim - 1)
    result = Tensor.empty(shape, channels_last(len(shape)))
    multiply(plan, unfolded, filters, result, (1,))
    return result


def convolve(plan: Plan, x: Tensor, weights: Tensor, window: Window, groups: int = 1) -> Tensor:
    shape = (x.shape[0], weights.shape[0], *window.output_size(x.shape[2:]))
    if not x.size:
        return plan.full(shape, 0)
    if _is_depthwise(weights, groups):
        return _depthwise(plan, x, weights, window, shape, backward=False)
    return _convolve_groups(plan, x, _split(weights, 0, groups), window, shape)


def convolve_transposed(plan: Plan, y: Tensor, weights: Tensor, window: Window, groups: int, size: Shape) -> Tensor:
    """The gradient of `convolve` for an input of spatial `size`, which is also a deconvolution's forward pass."""
    channels = weights.shape[1]
    shape = (y.shape[0], channels * groups, *size)
    if not y.size:
        return plan.full(shape, 0)
    if _is_depthwise(weights, groups):
        return _depthwise(plan, y, weights, window, shape, backward=True)
    if max(window.stride) == 1 and (channels >= LANES or window.taps == 1):
        swapped = _split(weights, 0, groups).transpose(0, 2, 1, *range(3, weights.ndim + 1))
        return _convolve_groups(plan, y, _flipped(swapped, range(3, swapped.ndim)), _mirrored(window), shape)
    # Otherwise most of a flipped filter would meet zeros. Compute each tap's share, then add those that land together.
    order = channels_last(weights.ndim)
    by_tap = (
        weights if window.taps == 1 else plan.derived("by tap", [weights], lambda plan: plan.compute(weights, order))
    )
    shares = Tensor.empty((y.shape[0], groups * window.taps * channels, *y.shape[2:]), order)
    multiply(plan, _pixel_rows(plan, y, groups), Matrices(_split(by_tap.transpose(*order), 0, groups)), shares, (1,))
    return gather(plan, "sum", shares, shape, window, backward=True, tap_pitch=channels, groups=groups)


def weight_gradient(plan: Plan, x: Tensor, dy: Tensor, window: Window, groups: int = 1) -> Tensor:
    channels, outputs = x.shape[1] // groups, dy.shape[1]
    result = Tensor.empty((outputs, channels, *window.kernel))
    if not (x.size and dy.size):
        return plan.full(result.shape, 0)
    if _is_depthwise(result, groups):
        correlate = depthwise.weight_gradient if depthwise.can_slide(window) else depthwise_weight_gradient
        return correlate(plan, plan.channels_last(x), plan.channels_last(dy), window)
    prepare_alternatives(window, weight_gradient=True)
    if scheme := _scheme(window, dy.shape, groups, channels, 2):
        x, pad = _image_phases(plan, x, window, dy.shape[2:])
        by_phase = winograd_gradient.weight_gradient(plan, x, dy, groups, pad, scheme)
        if window.stride == (1, 1):
            return by_phase
        return plan.contiguous(fold(plan, by_phase, _phase_window(window), window.kernel))
    (unfolded, order), gradients = _unfolded(plan, x, window, dy.shape[2:], groups), _pixel_rows(plan, dy, groups)
    if window.taps == groups == 1 and fills_threads(gradients.T, unfolded):
        multiply_streamed(plan, gradients.T, unfolded, result, tuple(range(1, result.ndim)))
        return result
    partials = partial_products(plan, unfolded.T, gradients)
    steps = Tensor.empty(result.shape[1:], order).strides
    by_output = partials.view(
        (partials.shape[0], *result.shape), (partials.strides[0], 1, *(outputs * step for step in steps))
    )
    return add_transposed(plan, by_output, result)


def fold(plan: Plan, columns: Tensor, window: Window, size: Shape) -> Tensor:
    """The gradient of `unfold`: adds [N, C * taps, *output] back into an image of spatial `size`."""
    images, channels, output_size = columns.shape[0], columns.shape[1] // window.taps, columns.shape[2:]
    by_channel = plan.reshape(columns, (images, channels, window.taps, *output_size))
    by_tap = plan.compute(by_channel, (0, *range(3, by_channel.ndim), 2, 1))
    shares = by_tap.view(columns.shape, (*by_tap.strides[:2], *by_tap.strides[3:]))
    return gather(plan, "sum", shares, (images, channels, *size), window, backward=True, tap_pitch=channels)
