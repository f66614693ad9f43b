"""Fills the kernel cache by running small nets that have the layer chains of the common models."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from caffelite.blob import Shape
from caffelite.ir.operations import Precision
from caffelite.net import Net
from caffelite.net_spec import NetSpec
from caffelite.net_spec import layers as L
from caffelite.proto.caffe_pb2 import TEST, NetParameter, PoolingParameter, SolverParameter
from caffelite.solvers import get_solver

SIZES = ((1, 9), (1, 60), (16, 28))  # batch and side, far enough apart to reach every algorithm
BATCHES = (3, 5, 9, 13, 17, 40, 130, 1100)  # products change their algorithm between these
SMALL_SIDES = (*range(1, 50), *range(52, 129, 4), 160, 192, 256)
LARGE_SIDES = (65, 96, 224, 321, 640, 1024)
MOST_VALUES = 1 << 28  # of an input

Shapes = dict[str, Shape]


class Size(NamedTuple):
    """0 stands for the declared length."""

    batch: int
    height: int
    width: int


def _convolution(x: Any, outputs: int, kernel: int, normalised: bool, rectified: bool = True, **settings: Any) -> Any:
    y = L.Convolution(x, num_output=outputs, kernel_size=kernel, pad=kernel // 2, bias_term=not normalised, **settings)
    if normalised:
        y = L.Scale(L.BatchNorm(y, in_place=True), bias_term=True, in_place=True)
    return L.ReLU(y, in_place=True) if rectified else y


def _net(batch: int, side: int, normalised: bool, trains: bool) -> NetParameter:
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [batch, 3, side, side]})
    x = _convolution(spec.data, 64, 7, normalised)
    x = L.Pooling(x if normalised else L.LRN(x), kernel_size=3, stride=2)
    for projected in (True, False):
        branch = _convolution(_convolution(x, 64, 1, normalised), 64, 3, normalised)
        shortcut = _convolution(x, 64, 1, normalised, rectified=False) if projected else x
        x = L.ReLU(L.Eltwise(shortcut, _convolution(branch, 64, 1, normalised, rectified=False)), in_place=True)
    x = L.Concat(*(_convolution(x, 32, kernel, normalised) for kernel in (1, 3, 5)))
    x = _convolution(_convolution(x, 96, 3, normalised, group=96), 64, 3, normalised, stride=2)
    x = L.Pooling(x, pool=PoolingParameter.AVE, global_pooling=True)
    for _ in range(2):
        x = L.Dropout(L.ReLU(L.InnerProduct(x, num_output=1200), in_place=True), in_place=True)
    spec.scores = L.InnerProduct(x, num_output=100)
    if trains:
        spec.label = L.Input(shape={"dim": [batch]})
        spec.loss = L.SoftmaxWithLoss(spec.scores, spec.label)
    else:
        spec.prob = L.Softmax(spec.scores)
    return spec.to_proto()


def _shapes(declared: Shapes, size: Size) -> Shapes:
    """The first input with the most axes gets this size. Others follow it on the axes where they were as long."""
    guide = max(declared.values(), key=len)
    spatial = range(2, len(guide))
    lengths = {0: size.batch, **dict.fromkeys(spatial, size.height), **dict.fromkeys(spatial[-1:], size.width)}
    return {
        name: tuple((n == guide[axis] and lengths.get(axis)) or n for axis, n in enumerate(shape))
        for name, shape in declared.items()
    }


def _reshaped(net: Net, shapes: Shapes) -> Net:
    for name, shape in shapes.items():
        net.blobs[name].reshape(*shape)
    return net


def _telling_sides(net: Net, declared: Shapes) -> tuple[list[int], list[int]]:
    """A side for each set of axes that shrink to 1, which have kernels of their own, and the large sides that fit."""
    sides: dict[tuple[int, ...], list[int]] = {}
    for side in sorted({*SMALL_SIDES, *LARGE_SIDES}) if max(map(len, declared.values())) > 2 else ():
        with suppress(Exception):  # InnerProduct takes only one size, and a Python layer may raise anything
            _reshaped(net, _shapes(declared, Size(1, side, side))).reshape()
            sides.setdefault(tuple(blob.shape[2:].count(1) for blob in net.blobs.values()), []).append(side)
    return [own[0] for own in sides.values()], [side for own in sides.values() for side in own if side in LARGE_SIDES]


def _sizes(small: list[int], large: list[int]) -> list[Size]:
    long, smallest = max(small, default=0) + min(large, default=0), min(small, default=0)
    images = [(0, 0), *((side, side) for side in small + large)]
    images += [image for side in small for image in ((side, long), (long, side))]
    sizes = [Size(batch, *image) for image in images for batch in (1, 2)]
    return list(dict.fromkeys(sizes + [Size(batch, smallest, smallest) for batch in BATCHES]))


def warm_model(build: Callable[..., Net]) -> Iterator[None]:
    """Run `build(inputs=...)` as declared, then at each kind of size whose plan may have other kernels.

    It yields after each. Some sizes are far too large for anything but a rehearsal.
    """
    (net := build(inputs={})).forward()
    declared = {name: net.blobs[name].shape for name in net.inputs}
    if not any(declared.values()):
        return
    small, large = _telling_sides(net, declared)
    for size in _sizes(small, large):
        shapes = _shapes(declared, size)
        if max(map(math.prod, shapes.values())) <= MOST_VALUES:
            with suppress(Exception):
                _reshaped(net, shapes).forward()
        # A net that is built at a size joins the layers whose sizes just happen to be equal there.
        if size.batch <= 2 and size.height == size.width and size.height in small:
            with suppress(Exception):
                build(inputs=shapes).forward()
        yield


def warm_common_kernels(precision: Precision = "float32") -> Iterator[None]:
    """Yields after each net, for a progress bar."""
    for (batch, side), normalised, observable in itertools.product(SIZES, (False, True), (False, True)):
        Net(_net(batch, side, normalised, trains=False), TEST, observable=observable, precision=precision).forward()
        net = _net(batch, side, normalised, trains=True)
        settings = SolverParameter(net_param=net, base_lr=0.01, momentum=0.9, weight_decay=1e-4, lr_policy="fixed")
        settings.solver_mode = SolverParameter.CPU
        get_solver(settings, observable=observable, precision=precision).step(1)
        yield
