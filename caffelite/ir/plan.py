"""Records what layers ask for. Nothing runs until the record has become a `Program`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from caffelite.backends.cpu.kernels.reduction import reduce_axis
from caffelite.backends.cpu.schedule.calls import Call, Host, Native, Op, Statement
from caffelite.backends.cpu.schedule.program import Arena, Program
from caffelite.blob import Blob, Shape, SyncedArray
from caffelite.ir.formulas import NOWHERE
from caffelite.ir.tensor import Buffer, Expr, Formula, Tensor, channels_last, dense_strides, leaves, recalled


class Parameters:
    """The buffers of a net's parameters, and what is derived from them alone. They serve every input size."""

    def __init__(self, keep_derived: bool) -> None:
        self.keep_derived = keep_derived  # not worth it where each pass has new weights
        self.buffers: dict[SyncedArray, Buffer] = {}
        self.sources: dict[Buffer, set[SyncedArray]] = {}
        self.derived: dict[Hashable, Tensor] = {}

    def tensor(self, mirror: SyncedArray, shape: Shape) -> Tensor:
        if mirror not in self.buffers:
            mirror.read(shape)
            self.buffers[mirror] = Buffer(math.prod(shape), mirror.memory)
            self.sources[self.buffers[mirror]] = {mirror}
        return Tensor(self.buffers[mirror], shape, dense_strides(shape, range(len(shape))))

    def caches(self, tensor: Tensor) -> bool:
        return self.keep_derived and tensor.buffer in self.sources

    def cache(self, key: Hashable, sources: set[SyncedArray], build: Callable[[Plan], Tensor]) -> Tensor:
        plan = Plan(self)
        result = self.derived[key] = build(plan)
        versions, program = None, None

        def refresh() -> None:
            nonlocal versions, program
            current = [mirror.version for mirror in sources]
            if current != versions:
                program = program or Program(plan.ops, {result.buffer}, Arena(), lambda owner: "the weights")
                program.refresh()
                program.run()
                versions = current

        result.buffer.refresh, self.sources[result.buffer] = refresh, sources
        return result


def _common_shape(tensors: Sequence[Tensor]) -> Shape:
    shape = tensors[0].shape
    for tensor in tensors:
        if tensor.shape != shape:
            assert tensor.ndim == len(shape), "operands need the same number of axes; see Tensor.along"
            shape = tuple(own if size == 1 else size for size, own in zip(shape, tensor.shape))
    return shape


def _squared_tensor(expr: Expr) -> Tensor | None:
    if isinstance(expr, Formula) and expr.name == "mul" and expr.operands[0] is expr.operands[1]:
        return expr.operands[0] if isinstance(expr.operands[0], Tensor) else None
    return None


class Plan:
    """A list of operations on tensors. Write each tensor once, and record freely: what nothing needs is dropped."""

    def __init__(self, parameters: Parameters | None = None) -> None:
        self.parameters = parameters or Parameters(keep_derived=False)
        self.ops: list[Op] = []
        self.owner = 0  # the layer being recorded

    def parameter(self, blob: Blob) -> Tensor:
        return self.parameters.tensor(blob.values, blob.shape)

    def derived(self, name: Hashable, sources: Sequence[Tensor], build: Callable[[Plan], Tensor]) -> Tensor:
        """A new tensor made from `sources` alone. If they are parameters, it is made again only when they change."""
        store = self.parameters
        if not all(map(store.caches, sources)):
            return build(self)
        key = (name, *(source.identity for source in sources))
        if key in store.derived:
            return store.derived[key]
        return store.cache(key, {mirror for source in sources for mirror in store.sources[source.buffer]}, build)

    def compute(self, expr: Expr, order: Sequence[int] | None = None) -> Tensor:
        """A new tensor of the formula's values, laid out in `order` or else like its first full-sized operand."""
        operands = leaves(expr)
        shape = _common_shape(operands)
        if order is None:
            order = next((operand.order for operand in operands if operand.shape == shape), None)
        result = Tensor.empty(shape, order)
        result.density = expr.density if isinstance(expr, Tensor) else 1.0
        self._statement("store", result, expr, shape, operands)
        return result

    def compute_cheaply(self, expr: Expr) -> Tensor:
        """Like `compute`, for a formula that costs less than storing its result for the backward pass."""
        result = self.compute(expr)
        result.recipe = recalled(expr)
        return result

    def full(self, shape: Iterable[int], value: float, order: Sequence[int] | None = None) -> Tensor:
        result = Tensor.empty(shape, order)
        self.assign(result, value)
        return result

    def assign(self, target: Tensor, expr: Expr | float) -> None:
        """Overwrite a view. The formula may read that same view, but no other view that overlaps it."""
        self._statement("store", target, expr, target.shape, leaves(expr))

    def assign_part(self, target: Tensor, expr: Expr | float) -> None:
        """Write one of the separate parts of a new tensor. Unlike `assign`, this need not wait for the other parts."""
        self._statement("part", target, expr, target.shape, leaves(expr))

    def _statement(self, kind: Any, target: Tensor, expr: Expr | float, shape: Shape, operands: list[Tensor]) -> None:
        reads = [operand.broadcast(shape) for operand in operands if operand.buffer is not NOWHERE]
        self.ops.append(Statement(kind, target, expr, shape, reads, self.owner))

    def channel_sum(self, expr: Expr) -> Tensor:
        """The sum over all axes but 1, as a vector. It is taken in the pass that makes the operands."""
        return self._reduce_channels("sum", expr, ())

    def channel_moments(self, expr: Expr) -> tuple[Tensor, Tensor]:
        """The mean and the variance over all axes but 1, as vectors."""
        both = self._reduce_channels("moments", expr, (2,))
        return both.view(both.shape[1:], (1,)), both.view(both.shape[1:], (1,), both.shape[1])

    def _reduce_channels(self, kind: str, expr: Expr, rows: Shape) -> Tensor:
        operands = leaves(expr)
        shape = _common_shape(operands)
        if 0 in shape:
            return self.full((*rows, shape[1]), 0)
        result = Tensor.empty((*rows, shape[1]))
        self._statement(kind, result, expr, shape, operands)
        return result

    def sum(self, expr: Expr, axes: Iterable[int]) -> Tensor:
        """The sum over `axes`, which stay with size 1."""
        return self._reduce("sum", expr, set(axes))

    def max(self, expr: Expr, axes: Iterable[int]) -> Tensor:
        """The largest value over `axes`, which stay with size 1."""
        return self._reduce("max", expr, set(axes))

    def _reduce(self, kind: str, expr: Expr, axes: set[int]) -> Tensor:
        if kind == "sum" and (root := _squared_tensor(expr)) and any(root.shape[axis] > 1 for axis in axes):
            kind, expr = "squares", root
        tensor = self.dense(expr) if isinstance(expr, Tensor) else self.compute(expr)
        if not tensor.size:
            return self.full((1 if axis in axes else size for axis, size in enumerate(tensor.shape)), 0)
        while left := [axis for axis in tensor.order if axis in axes and tensor.shape[axis] != 1]:
            run = next(left[:end] for end in range(len(left), 0, -1) if tensor.stride_over(left[:end]) is not None)
            shape = [1 if axis in run else size for axis, size in enumerate(tensor.shape)]
            source, tensor = tensor, Tensor.empty(shape, tensor.order)
            self.native(reduce_axis(kind, source, run, tensor), [source], [tensor])
            kind = "max" if kind == "max" else "sum"
        return tensor

    def dense(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The tensor with no gaps, in `order` or in the order that it has."""
        order = tensor.order if order is None else order
        if tensor.stride_over(order) == 1 or tensor.size <= 1:
            return tensor.view(tensor.shape, dense_strides(tensor.shape, order))
        return self.compute(tensor, order)

    def contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor in Caffe's memory order."""
        return self.dense(tensor, range(tensor.ndim))

    def channels_last(self, tensor: Tensor) -> Tensor:
        """The tensor with axis 1 innermost, which the spatial kernels and per-channel formulas want."""
        if tensor.ndim > 1 and tensor.strides[1] == 1 and tensor.stride_over(channels_last(tensor.ndim)[:-1]):
            return tensor
        return self.dense(tensor, channels_last(tensor.ndim))

    def reshape(self, tensor: Tensor, shape: Iterable[int]) -> Tensor:
        """A view if the layout allows one, and otherwise a copy."""
        shape = tuple(shape)
        result = tensor.reshaped(shape) or self.contiguous(tensor).reshaped(shape)
        assert result is not None
        return result

    def host(self, function: Callable[..., None], reads: Sequence[Tensor], writes: Sequence[Tensor] = ()) -> None:
        """Call `function(*reads, *writes)` with strided NumPy views on each pass. It must fill all of `writes`."""
        self.ops.append(Host(function, list(reads), list(writes), self.owner))

    def native(
        self,
        lower: Callable[[Any], Sequence[Call]],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        columns: Shape | None = None,
    ) -> None:
        if writes[0].size and all(tensor.size for tensor in reads):
            self.ops.append(Native(lower, list(reads), list(writes), columns, self.owner))
        else:
            self.assign(writes[0], 0)
