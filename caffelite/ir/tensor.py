"""What a plan computes with: strided views of buffers that get memory later, and pointwise formulas over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from caffelite.blob import Array, Shape, aligned_zeros


class Buffer:
    """`size` floats. It has memory of its own only if it must outlive a program; otherwise it borrows some."""

    __slots__ = ("address", "external", "memory", "refresh", "size")

    def __init__(self, size: int, memory: Array | None = None) -> None:
        self.size, self.memory = size, memory
        self.address = 0 if memory is None else memory.ctypes.data
        self.external = memory is not None  # someone else sees it, so no write to it is dropped
        self.refresh: Callable[[], None] | None = None  # brings a cache of the parameters up to date

    def own_memory(self) -> Array:
        if self.memory is None:
            self.memory = aligned_zeros(self.size)
            self.address = self.memory.ctypes.data
        return self.memory


def _operator(name: str, reflected: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    if reflected:
        return lambda self, other: Formula(name, other, self)
    return lambda self, other: Formula(name, self, other)


class Expr:
    """A pointwise formula over tensors and numbers. Operands have the same number of axes, and size 1 broadcasts."""

    __slots__ = ()
    __array_ufunc__ = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__ = _operator("and"), _operator("or")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return Formula("neg", self)

    def __abs__(self) -> Expr:
        return Formula("abs", self)


class Formula(Expr):
    __slots__ = ("name", "operands")

    def __init__(self, name: str, *operands: Expr | float) -> None:
        self.name, self.operands = name, operands


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides with no gaps, for axes that `order` lists from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def channels_last(axes: int) -> Shape:
    return (0, *range(2, axes), 1) if axes > 1 else tuple(range(axes))


class Tensor(Expr):
    """A view in Caffe's axis order. The strides, in floats, say how it lies in memory."""

    __slots__ = ("_array", "buffer", "density", "offset", "recipe", "shape", "size", "strides")

    def __init__(self, buffer: Buffer, shape: Shape, strides: Shape, offset: int = 0, density: float = 1.0) -> None:
        self.buffer, self.shape, self.strides, self.offset = buffer, shape, strides, offset
        self.size = math.prod(shape)
        self.recipe: Expr | None = None  # a formula by which to compute it again, so that it need not be kept
        self._array: Array | None = None
        self.density = density  # a guess at the share of values that are not zero; it only guides the cost model

    @staticmethod
    def empty(shape: Iterable[int], order: Sequence[int] | None = None) -> Tensor:
        shape = tuple(shape)
        return Tensor(Buffer(math.prod(shape)), shape, dense_strides(shape, order or range(len(shape))))

    @staticmethod
    def over(memory: Array, shape: Shape) -> Tensor:
        """A view of memory from `aligned_zeros`."""
        return Tensor(Buffer(math.prod(shape), memory), shape, dense_strides(shape, range(len(shape))))

    @staticmethod
    def of(values: Any) -> Tensor:
        """A copy of values that are known while planning. Write to its `array()` to change them between passes."""
        values = np.asarray(values)
        memory = aligned_zeros(values.size)
        memory[:] = values.ravel()
        return Tensor.over(memory, values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(self.ndim), key=lambda axis: (-self.strides[axis], self.shape[axis] == 1)))

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.buffer, self.offset, self.shape, self.strides

    def view(self, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> Tensor:
        return Tensor(self.buffer, tuple(shape), tuple(strides), self.offset + offset, self.density)

    def transpose(self, *axes: int) -> Tensor:
        return self.view((self.shape[axis] for axis in axes), (self.strides[axis] for axis in axes))

    @property
    def T(self) -> Tensor:
        return self.transpose(*reversed(range(self.ndim)))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        last = start + (length - 1) * step
        assert length == 0 or (length > 0 and min(start, last) >= 0 and max(start, last) < self.shape[axis])
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.view(shape, strides, start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        assert len(shape) == self.ndim and all(own in (1, size) for own, size in zip(self.shape, shape))
        return self.view(shape, (step * (own == size) for own, size, step in zip(self.shape, shape, self.strides)))

    def along(self, axis: int, axes: int) -> Tensor:
        """This tensor placed at `axis` among `axes` axes, to broadcast over the others: a bias is `along(1, 4)`."""
        after = axes - axis - self.ndim
        return self.view((1,) * axis + self.shape + (1,) * after, (0,) * axis + self.strides + (0,) * after)

    def stride_over(self, axes: Sequence[int]) -> int | None:
        """The one stride that steps through these axes, outermost first, or None if there is none."""
        stride, extent = None, 1
        for axis in reversed(axes):
            if self.shape[axis] != 1:
                if stride is None:
                    stride = self.strides[axis]
                elif self.strides[axis] != stride * extent:
                    return None
                extent *= self.shape[axis]
        return int(any(self.strides[axis] for axis in axes)) if stride is None else stride

    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same values in another shape, if a view can show them."""
        assert math.prod(shape) == self.size
        if shape == self.shape:
            return self
        strides = list(dense_strides(shape, range(len(shape))))
        old, new = 0, 0
        while self.size and old < self.ndim and new < len(shape):
            old_end, new_end = old + 1, new + 1  # the fewest axes on each side that hold the same count
            while (gap := math.prod(self.shape[old:old_end]) - math.prod(shape[new:new_end])) != 0:
                old_end, new_end = old_end + (gap < 0), new_end + (gap > 0)
            stride = self.stride_over(range(old, old_end))
            if stride is None:
                return None
            strides[new:new_end] = (stride * step for step in dense_strides(shape[new:new_end], range(new_end - new)))
            old, new = old_end, new_end
        return self.view(shape, strides)

    def array(self) -> Array:
        """A NumPy view of the buffer's own memory."""
        if self._array is None:
            self._array = self.array_in(self.buffer.own_memory())
        return self._array

    def array_in(self, memory: Array) -> Array:
        if not self.size:
            return np.empty(self.shape, np.float32)
        return np.ndarray(self.shape, np.float32, memory, 4 * self.offset, tuple(4 * step for step in self.strides))


def leaves(expr: Expr | float) -> list[Tensor]:
    if isinstance(expr, Formula):
        return [leaf for operand in expr.operands if isinstance(operand, Expr) for leaf in leaves(operand)]
    return [expr] if isinstance(expr, Tensor) else []


def recalled(expr: Any) -> Expr:
    """The formula with each tensor that has a recipe replaced by it."""
    if isinstance(expr, Formula):
        return Formula(expr.name, *map(recalled, expr.operands))
    return expr.recipe or expr if isinstance(expr, Tensor) else expr
