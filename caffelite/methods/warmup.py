"""Fills the kernel cache by running small nets that have the layer chains of the common models."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from caffelite.errors import CaffeError
from caffelite.ir.operations import Precision
from caffelite.net import Net
from caffelite.net_spec import NetSpec
from caffelite.net_spec import layers as L
from caffelite.proto.caffe_pb2 import TEST, NetParameter, PoolingParameter, SolverParameter
from caffelite.solvers import get_solver

SIZES = ((1, 9), (1, 60), (16, 28))  # batch and side, far enough apart to reach every algorithm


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


def warm_model(net: Net) -> None:
    """Run it as declared, then with another batch and with another image size, whose plans have other kernels."""
    net.forward()
    declared = {name: net.blobs[name].shape for name in net.inputs}
    # Small images get direct products in place of Winograd's, and in bf16 their operands are stored differently.
    small = 64 - max((n for shape in declared.values() for n in shape[2:]), default=64)
    for more_images, more_pixels in ((1, 0), (0, 32), (1, 32), (0, small)):
        for name, shape in declared.items():
            net.blobs[name].reshape(
                *(n + more_images for n in shape[:1]), *shape[1:2], *(max(1, n + more_pixels) for n in shape[2:])
            )
        with suppress(CaffeError):  # a net with an InnerProduct layer takes only one image size
            net.forward()


def warm_common_kernels(precision: Precision = "float32") -> Iterator[None]:
    """Yields after each net, for a progress bar."""
    for (batch, side), normalised, observable in itertools.product(SIZES, (False, True), (False, True)):
        Net(_net(batch, side, normalised, trains=False), TEST, observable=observable, precision=precision).forward()
        net = _net(batch, side, normalised, trains=True)
        settings = SolverParameter(net_param=net, base_lr=0.01, momentum=0.9, weight_decay=1e-4, lr_policy="fixed")
        settings.solver_mode = SolverParameter.CPU
        get_solver(settings, observable=observable, precision=precision).step(1)
        yield
