"""What a plan computes with: strided views of buffers that get memory later, and pointwise formulas over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from caffelite.blob import Array, Shape, aligned_zeros
from caffelite.ir.sizes import always_equal, is_open, key, present, rank

FLOAT32 = np.dtype(np.float32)


class Buffer:
    """`size` values of one type. Unless it is made over an array, a back end decides where it lies."""

    __slots__ = ("__weakref__", "dtype", "external", "memory", "size", "version")

    def __init__(self, size: int, dtype: DTypeLike = FLOAT32, memory: Array | None = None) -> None:
        self.size, self.dtype, self.memory = size, np.dtype(dtype), memory
        self.external = memory is not None  # someone else sees it, so no write to it is dropped
        self.version: int | None = None  # a parameter's changes with its values, so that they can be cached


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

    def __pow__(self, exponent: float) -> NoReturn:
        raise TypeError("in a formula, write power(x, exponent), from caffelite.ir")

    def __abs__(self) -> Expr:
        return Formula("abs", self)


class Formula(Expr):
    __slots__ = ("name", "operands")

    def __init__(self, name: str, *operands: Expr | float) -> None:
        self.name, self.operands = name, operands

    @property
    def shape(self) -> NoReturn:
        raise TypeError("this takes a tensor, not a formula; make one with plan.compute(formula)")

    ndim = shape


def is_one(size: int) -> bool:
    """An open size never counts as 1, so that a plan has one form whether or not it is."""
    return not is_open(size) and size == 1


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides with no gaps, for axes that `order` lists from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] if is_open(shape[axis]) else shape[axis] or 1
    return tuple(strides)


def channels_last(axes: int) -> Shape:
    return (0, *range(2, axes), 1) if axes > 1 else tuple(range(axes))


class Tensor(Expr):
    """A view in Caffe's axis order. The strides and the offset, in values, say how it lies in its buffer."""

    __slots__ = ("_array", "_identity", "buffer", "offset", "shape", "strides")

    def __init__(self, buffer: Buffer, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.buffer, self.shape, self.strides, self.offset = buffer, shape, strides, offset
        self._identity: tuple[Any, ...] = ()
        self._array: tuple[Array, Array] | None = None  # the memory that was last looked at, and the view of it

    @staticmethod
    def empty(shape: Iterable[int], order: Sequence[int] | None = None, dtype: DTypeLike = FLOAT32) -> Tensor:
        shape = tuple(shape)
        return Tensor(Buffer(math.prod(shape), dtype), shape, dense_strides(shape, order or range(len(shape))))

    @staticmethod
    def over(memory: Array, shape: Shape) -> Tensor:
        """A view of memory from `aligned_zeros`."""
        return Tensor(Buffer(math.prod(shape), memory.dtype, memory), shape, dense_strides(shape, range(len(shape))))

    @staticmethod
    def of(values: Any, dtype: DTypeLike = FLOAT32) -> Tensor:
        """A copy of values that are known while planning. Write to its `array()` to change them between passes."""
        values = np.asarray(values)
        memory = aligned_zeros(values.size, dtype)
        memory[:] = values.ravel()
        return Tensor.over(memory, values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(self.ndim), key=lambda axis: (-rank(self.strides[axis]), is_one(self.shape[axis]))))

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for two tensors that show the same elements in the same way."""
        if not self._identity:
            self._identity = self.buffer, key(self.offset), key(self.shape), key(self.strides)
        return self._identity

    def is_innermost(self, axis: int) -> bool:
        return is_one(self.strides[axis])

    def view(self, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> Tensor:
        return type(self)(self.buffer, tuple(shape), tuple(strides), self.offset + offset)

    def transpose(self, *axes: int) -> Tensor:
        return self.view((self.shape[axis] for axis in axes), (self.strides[axis] for axis in axes))

    @property
    def T(self) -> Tensor:
        return self.transpose(*reversed(range(self.ndim)))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        first, count, limit = present(start), present(length), present(self.shape[axis])
        assert count == 0 or (count > 0 and 0 <= first < limit and 0 <= first + (count - 1) * present(step) < limit)
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.view(shape, strides, start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape is self.shape or always_equal(shape, self.shape):
            return self
        assert len(shape) == self.ndim
        spread = [not always_equal(own, size) and (is_one(own) or own != size) for own, size in zip(self.shape, shape)]
        assert all(own == 1 for own, spreads in zip(self.shape, spread) if spreads)
        return self.view(shape, (0 if spreads else step for spreads, step in zip(spread, self.strides)))

    def along(self, axis: int, axes: int) -> Tensor:
        """This tensor placed at `axis` among `axes` axes, to broadcast over the others: a bias is `along(1, 4)`."""
        after = axes - axis - self.ndim
        return self.view((1,) * axis + self.shape + (1,) * after, (0,) * axis + self.strides + (0,) * after)

    def stride_over(self, axes: Sequence[int]) -> int | None:
        """The one stride that steps through these axes, outermost first, or None if there is none."""
        stride, end = None, 0
        for axis in reversed(axes):
            if not is_one(self.shape[axis]):
                if stride is None:
                    stride = self.strides[axis]
                elif not always_equal(self.strides[axis], end):
                    return None
                end = self.strides[axis] * self.shape[axis]
        return int(any(rank(self.strides[axis]) for axis in axes)) if stride is None else stride

    def is_contiguous(self, axes: Sequence[int]) -> bool:
        """Whether these axes, outermost first, step through memory with no gap."""
        return always_equal(self.stride_over(axes), 1)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same values in another shape, if a view can show them."""
        assert math.prod(shape) == self.size
        if always_equal(shape, self.shape):
            return self
        strides = list(dense_strides(shape, range(len(shape))))
        old, new = 0, 0
        while self.size and old < self.ndim and new < len(shape):
            old_end, new_end = old + 1, new + 1  # the fewest axes on each side that hold the same count
            while not always_equal(gap := math.prod(self.shape[old:old_end]) - math.prod(shape[new:new_end]), 0):
                grows_old = new_end == len(shape) or (rank(gap) < 0 and old_end < self.ndim)
                if grows_old and old_end == self.ndim:
                    break
                old_end, new_end = old_end + grows_old, new_end + (not grows_old)
            stride = self.stride_over(range(old, old_end))
            if stride is None:
                return None
            strides[new:new_end] = (stride * step for step in dense_strides(shape[new:new_end], range(new_end - new)))
            old, new = old_end, new_end
        return self.view(shape, strides)

    def at(self, value_of: Callable[[int], int]) -> Tensor:
        """This view with a number for each open size."""
        shape, strides = tuple(map(value_of, self.shape)), tuple(map(value_of, self.strides))
        return Tensor(self.buffer, shape, strides, value_of(self.offset))

    def array(self, memory: Array | None = None) -> Array:
        """A NumPy view of the buffer's memory, or of other memory that holds the buffer's values."""
        memory = self.buffer.memory if memory is None else memory
        assert memory is not None
        if self._array is None or self._array[0] is not memory:
            dtype, size = self.buffer.dtype, self.buffer.dtype.itemsize
            layout = (size * self.offset, [size * step for step in self.strides]) if self.size else (0, None)
            self._array = memory, np.ndarray(self.shape, dtype, memory, *layout)
        return self._array[1]


def leaves(expr: Expr | float) -> list[Tensor]:
    if isinstance(expr, Formula):
        return [leaf for operand in expr.operands if isinstance(operand, Expr) for leaf in leaves(operand)]
    return [expr] if isinstance(expr, Tensor) else []


def substituted(expr: Any, replace: Callable[[Tensor], Expr]) -> Any:
    """The formula with `replace(tensor)` in place of each tensor."""
    if isinstance(expr, Formula):
        return Formula(expr.name, *(substituted(operand, replace) for operand in expr.operands))
    return replace(expr) if isinstance(expr, Tensor) else expr
