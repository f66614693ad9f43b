"""Strided views seen as matrices, with the tables of offsets by which kernels read them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from caffelite.backends.cpu.kernels.tiles import Source
from caffelite.blob import Array, Shape
from caffelite.ir.tensor import Tensor

MOST_SHARED_OFFSETS = 1 << 16  # a larger table lives only as long as its program


def offsets(sizes: Shape, strides: Shape) -> Array:
    """The offset of each element of a strided view, in order."""
    return (_table if math.prod(sizes) <= MOST_SHARED_OFFSETS else _table.__wrapped__)(sizes, strides)


@lru_cache(maxsize=64)
def _table(sizes: Shape, strides: Shape) -> Array:
    table = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return table


class Matrices(NamedTuple):
    """One matrix for each group. Axis 0 of the view is the group, axes up to `split` the rows, the rest the columns."""

    view: Tensor
    split: int = 2

    @staticmethod
    def single(matrix: Tensor) -> Matrices:
        return Matrices(matrix.along(1, 3))

    @property
    def shape(self) -> tuple[int, int, int]:
        shape = self.view.shape
        return shape[0], math.prod(shape[1 : self.split]), math.prod(shape[self.split :])

    @property
    def T(self) -> Matrices:
        axes = self.view.ndim
        return Matrices(self.view.transpose(0, *range(self.split, axes), *range(1, self.split)), axes + 1 - self.split)

    def row_offsets(self) -> Array:
        return offsets(self.view.shape[1 : self.split], self.view.strides[1 : self.split])

    def column_offsets(self) -> Array:
        return offsets(self.view.shape[self.split :], self.view.strides[self.split :])

    def source(self) -> Source:
        column_stride = self.view.stride_over(range(self.split, self.view.ndim))
        assert column_stride is not None
        return Source(
            self.view, self.row_offsets(), column_stride, int(self.view.stride_over(range(1, self.split)) == 1)
        )
