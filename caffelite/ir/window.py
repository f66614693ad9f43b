"""The geometry that convolution and pooling share: a window that slides over the spatial axes of [N, C, *spatial]."""

from __future__ import annotations

import math
from typing import NamedTuple

from caffelite.blob import Shape


class Window(NamedTuple):
    """Output position `o` reads input position `o * stride - pad + tap * dilation`, for each tap below `kernel`."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def extent(self) -> Shape:
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation))

    def output_size(self, size: Shape) -> Shape:
        """How many whole windows fit."""
        return tuple((n + 2 * p - e) // s + 1 for n, p, e, s in zip(size, self.pad, self.extent, self.stride))

    def input_size(self, size: Shape) -> Shape:
        """The smallest input that gives this output: a deconvolution's size."""
        return tuple((n - 1) * s + e - 2 * p for n, p, e, s in zip(size, self.pad, self.extent, self.stride))
