"""Strided views seen as matrices, with the tables of offsets by which kernels read them."""

from __future__ import annotations

import math
from typing import NamedTuple

from caffelite.backends.cpu.compiler.dsl import Int, Ints, Pointer, Value, Variable, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.tiles import Source
from caffelite.backends.cpu.schedule.calls import Table
from caffelite.blob import Shape
from caffelite.ir.tensor import Tensor, is_one

WORDS = 8  # of a table, that are filled at once


class Offsets(NamedTuple):
    table: Ints
    count: Int
    axes: Ints  # a size and a stride for each, from the innermost out


@kernel(Offsets)
def fill_offsets(job: Offsets, task: Value, scratch: Pointer) -> None:
    """Each axis repeats what is there, moved by its stride. A copy may overrun into the room of the next."""
    job.table[0], filled = 0, Variable(1)
    for axis in loop(job.count):
        size, stride = job.axes[2 * axis], job.axes[2 * axis + 1]
        for repeat in loop(1, size):
            for index in loop(0, filled.value, WORDS):
                (job.table + repeat * filled.value + index).store((job.table + index).load(WORDS) + repeat * stride)
        filled.value *= size


def offsets(sizes: Shape, strides: Shape) -> Table:
    """The offset of each element of a strided view, in order."""
    axes = [axis for axis in zip(sizes, strides) if not is_one(axis[0])][::-1]
    return Table(fill_offsets.address(), (len(axes), [*axes, 0]), math.prod(sizes))


class Matrices(NamedTuple):
    """One matrix for each group. Axis 0 of the view is the group, axes up to `split` the rows, the rest the columns."""

    view: Tensor
    split: int = 2
    paired: bool = False  # whether it holds pairs of bfloat16 that are neighbours in the product's depth

    @staticmethod
    def single(matrix: Tensor, paired: bool = False) -> Matrices:
        return Matrices(matrix.along(1, 3), 2, paired)

    @property
    def shape(self) -> tuple[int, int, int]:
        shape = self.view.shape
        return shape[0], math.prod(shape[1 : self.split]), math.prod(shape[self.split :])

    @property
    def T(self) -> Matrices:
        axes = self.view.ndim
        view = self.view.transpose(0, *range(self.split, axes), *range(1, self.split))
        return Matrices(view, axes + 1 - self.split, self.paired)

    def row_offsets(self) -> Table:
        return offsets(self.view.shape[1 : self.split], self.view.strides[1 : self.split])

    def column_offsets(self) -> Table:
        return offsets(self.view.shape[self.split :], self.view.strides[self.split :])

    def source(self) -> Source:
        column_stride = self.view.stride_over(range(self.split, self.view.ndim))
        assert column_stride is not None
        return Source(self.view, self.row_offsets(), column_stride, int(self.view.is_contiguous(range(1, self.split))))
