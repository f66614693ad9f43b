"""Records what layers ask for. Nothing runs until a back end has compiled the record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from caffelite.blob import Shape
from caffelite.ir import operations as op
from caffelite.ir.sizes import always_equal, is_open
from caffelite.ir.tensor import Expr, Formula, Tensor, channels_last, dense_strides, is_one, leaves
from caffelite.ir.window import Window


def _common_shape(tensors: Sequence[Tensor]) -> Shape:
    shape = tensors[0].shape
    for tensor in tensors[1:]:
        assert tensor.ndim == len(shape), "operands need the same number of axes; see Tensor.along"
        shape = tuple(
            b if is_one(a) or (is_open(a) and not is_one(b) and a != b and a == 1) else a
            for a, b in zip(shape, tensor.shape)
        )
    return shape


def _squared_tensor(expr: Expr) -> Tensor | None:
    if isinstance(expr, Formula) and expr.name == "mul" and expr.operands[0] is expr.operands[1]:
        return expr.operands[0] if isinstance(expr.operands[0], Tensor) else None
    return None


def _image(x: Tensor, channels: int, size: Shape, dtype: Any = np.float32) -> Tensor:
    return Tensor.empty((x.shape[0], channels, *size), channels_last(x.ndim), dtype)


class Plan:
    """A list of operations. Each method records one and returns its result. What nothing needs is dropped later."""

    def __init__(self) -> None:
        self.ops: list[op.Operation] = []
        self.owner = 0  # the layer being recorded
        self.accuracy: op.Accuracy = "local"  # that its convolutions need
        self.precision: op.Precision = "float32"  # that its products need

    def add(self, operation: op.Operation) -> Tensor:
        """Record an operation, and return its result. That of an empty operand is zeros, which spares the kernels."""
        result, *others = operation.writes
        if all(tensor.size for tensor in (result, *operation.reads)):
            self.append(operation)
        elif result not in operation.reads:
            for tensor in (result, *others):
                self.assign(tensor, 0)
        return result

    def append(self, operation: op.Operation) -> None:
        operation.owner = self.owner
        self.ops.append(operation)

    # Pointwise work

    def compute(self, expr: Expr, order: Sequence[int] | None = None) -> Tensor:
        """A new tensor of the formula's values, laid out in `order` or else like its first full-sized operand."""
        operands = leaves(expr)
        shape = _common_shape(operands)
        if order is None:
            order = next((operand.order for operand in operands if always_equal(operand.shape, shape)), None)
        result = Tensor.empty(shape, order)
        self.assign(result, expr)
        return result

    def full(self, shape: Iterable[int], value: float, order: Sequence[int] | None = None) -> Tensor:
        result = Tensor.empty(shape, order)
        self.assign(result, value)
        return result

    def assign(self, target: Tensor, expr: Expr | float) -> None:
        """Overwrite a view. The formula may read that same view, but no other view that overlaps it."""
        self.append(op.Statement(target, "store", expr, target.shape))

    def assign_part(self, target: Tensor, expr: Expr | float) -> None:
        """Write one of the separate parts of a new tensor. Unlike `assign`, this need not wait for the other parts."""
        self.append(op.Statement(target, "part", expr, target.shape))

    # Reductions

    def channel_sum(self, expr: Expr) -> Tensor:
        """The sum over all axes but 1, as a vector. It is taken in the pass that makes the operands."""
        return self._reduce_channels("sum", expr, ())

    def channel_moments(self, expr: Expr) -> tuple[Tensor, Tensor]:
        """The mean and the variance over all axes but 1, as vectors."""
        both = self._reduce_channels("moments", expr, (2,))
        return both.view(both.shape[1:], (1,)), both.view(both.shape[1:], (1,), both.shape[1])

    def _reduce_channels(self, kind: Any, expr: Expr, rows: Shape) -> Tensor:
        shape = _common_shape(leaves(expr))
        if 0 in shape:
            return self.full((*rows, shape[1]), 0)
        result = Tensor.empty((*rows, shape[1]))
        self.append(op.Statement(result, kind, expr, shape))
        return result

    def sum(self, expr: Expr, axes: Iterable[int]) -> Tensor:
        """The sum over `axes`, which stay with size 1."""
        return self._reduce("sum", expr, set(axes))

    def total(self, expr: Expr) -> Tensor:
        """The sum of all values, with no axes."""
        return self.reshape(self.sum(expr, range(leaves(expr)[0].ndim)), ())

    def max(self, expr: Expr, axes: Iterable[int]) -> Tensor:
        """The largest value over `axes`, which stay with size 1."""
        return self._reduce("max", expr, set(axes))

    def _reduce(self, kind: Any, expr: Expr, axes: set[int]) -> Tensor:
        if kind == "sum" and (root := _squared_tensor(expr)) and not all(is_one(root.shape[axis]) for axis in axes):
            kind, expr = "squares", root
        tensor = expr if isinstance(expr, Tensor) else self.compute(expr)
        order = tensor.order
        tensor = self.dense(tensor, order)
        while left := [axis for axis in order if axis in axes and not is_one(tensor.shape[axis])]:
            run = next(left[:end] for end in range(len(left), 0, -1) if tensor.stride_over(left[:end]) is not None)
            shape = [1 if axis in run else size for axis, size in enumerate(tensor.shape)]
            tensor = self.add(op.Reduce(Tensor.empty(shape, order), kind, tensor, tuple(run)))
            kind = "max" if kind == "max" else "sum"
        return tensor

    # Layouts

    def dense(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The tensor with no gaps, in `order` or in the order that it has."""
        order = tensor.order if order is None else order
        if tensor.is_contiguous(order) or (not is_open(tensor.size) and tensor.size <= 1):
            return tensor.view(tensor.shape, dense_strides(tensor.shape, order))
        return self.compute(tensor, order)

    def contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor in Caffe's memory order."""
        return self.dense(tensor, range(tensor.ndim))

    def channels_last(self, tensor: Tensor) -> Tensor:
        """The tensor with axis 1 innermost, which formulas with a constant for each channel want."""
        if tensor.ndim > 1 and tensor.is_innermost(1) and tensor.stride_over(channels_last(tensor.ndim)[:-1]):
            return tensor
        return self.dense(tensor, channels_last(tensor.ndim))

    def reshape(self, tensor: Tensor, shape: Iterable[int]) -> Tensor:
        """A view if the layout allows one, and otherwise a copy."""
        shape = tuple(shape)
        result = tensor.reshaped(shape) or self.contiguous(tensor).reshaped(shape)
        assert result is not None
        return result

    # Products

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """[rows, depth] times [depth, columns], as a contiguous tensor. Pass `.T` views freely."""
        assert a.shape[1] == b.shape[0]
        return self.add(op.MatMul(Tensor.empty((a.shape[0], b.shape[1])), a, b, self.precision))

    def convolve(self, x: Tensor, weights: Tensor, window: Window, groups: int = 1) -> Tensor:
        result = _image(x, weights.shape[0], window.output_size(x.shape[2:]))
        return self.add(op.Conv(result, x, weights, window, groups, self.accuracy, self.precision))

    def convolve_transposed(self, y: Tensor, weights: Tensor, window: Window, groups: int, size: Shape) -> Tensor:
        """The gradient of `convolve` for an input of spatial `size`."""
        result = _image(y, weights.shape[1] * groups, size)
        return self.add(op.ConvTransposed(result, y, weights, window, groups, self.accuracy, self.precision))

    def weight_gradient(self, x: Tensor, dy: Tensor, window: Window, groups: int = 1) -> Tensor:
        result = Tensor.empty((dy.shape[1], x.shape[1] // groups, *window.kernel))
        return self.add(op.ConvWeightGradient(result, x, dy, window, groups, self.accuracy, self.precision))

    # Windows. The caller gives the result's spatial size, since Pooling rounds it up and Convolution down.

    def sum_pool(self, x: Tensor, window: Window, size: Shape) -> Tensor:
        """The sum of each window. What lies outside the image counts as 0."""
        return self.add(op.Pool(_image(x, x.shape[1], size), x, window, None))

    def max_pool(self, x: Tensor, window: Window, size: Shape) -> tuple[Tensor, Tensor]:
        """The maximum of each window, and the switches: each one's position in its plane, as int32."""
        switches = _image(x, x.shape[1], size, np.int32)
        return self.add(op.Pool(_image(x, x.shape[1], size), x, window, switches)), switches

    def unpool(self, y: Tensor, window: Window, size: Shape, switches: Tensor | None = None) -> Tensor:
        """The gradient of `sum_pool`, or with its switches that of `max_pool`, for an input of spatial `size`."""
        return self.add(op.Unpool(_image(y, y.shape[1], size), y, window, switches))

    def unfold(self, x: Tensor, window: Window, size: Shape) -> Tensor:
        return self.add(op.Unfold(Tensor.empty((x.shape[0], x.shape[1] * window.taps, *size)), x, window))

    def fold(self, columns: Tensor, window: Window, size: Shape) -> Tensor:
        return self.add(op.Fold(_image(columns, columns.shape[1] // window.taps, size), columns, window))

    def channel_window_sum(self, x: Tensor, size: int, squares: bool = False) -> Tensor:
        return self.add(op.ChannelWindowSum(_image(x, x.shape[1], x.shape[2:]), x, size, squares))

    # Indices

    def gather(self, table: Tensor, indices: Tensor) -> Tensor:
        """A row of the table for each index."""
        order = (0, *(axis for axis in table.order if axis))
        return self.add(op.Gather(Tensor.empty((indices.size, *table.shape[1:]), order), table, indices))

    def gather_along(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """One value along `axis` for each index. `indices` has the shape of `x`, but any size on that axis."""
        return self.add(op.GatherAlong(Tensor.empty(indices.shape, x.order), x, indices, axis))

    def put_along(self, table: Tensor, indices: Tensor, values: Tensor, axis: int) -> None:
        self.add(op.PutAlong(table, indices, values, axis))

    def scatter_add(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        self.add(op.ScatterAdd(table, indices, rows))

    def limit_row_norms(self, matrix: Tensor, limit: float) -> None:
        self.add(op.LimitRowNorms(matrix, limit))

    # Python

    def host(self, function: Callable[..., None], reads: Sequence[Tensor], writes: Sequence[Tensor] = ()) -> None:
        """Call `function(*reads, *writes)` with strided NumPy views on each pass. It must fill all of `writes`.

        Let it take sizes from its arrays: one that it remembers from planning ties the plan to that input size.
        """
        self.append(op.Host(list(writes), function, list(reads)))

    def check(self, is_valid: Expr, explain: Callable[..., object], reads: Sequence[Tensor]) -> None:
        """After each pass in which the condition fails anywhere, call `explain(*reads)`, which raises the error."""
        self.append(op.Check(self.total(Formula("where", is_valid, 0, 1)), explain, list(reads)))
