"""The operations that layers record. They say what is computed, and leave how to a back end.

Images are [N, C, *spatial] and a convolution's weights [outputs, C / groups, *kernel]. Operands may lie in any layout.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from caffelite.blob import Shape
from caffelite.ir.formulas import POSITIONS
from caffelite.ir.tensor import Buffer, Expr, Tensor, leaves
from caffelite.ir.window import Window

# How a convolution's rounding errors may spread. "exact": not beyond a window, so zeros stay zeros. "local": to
# neighbouring windows, as long as these hold values of a like size. "overall": they need only be small beside the
# largest values, which is enough for a gradient that a solver sums up.
Accuracy = Literal["exact", "local", "overall"]
# With "bf16", a product may round its operands to bfloat16 where that is quicker. It still sums in float32.
Precision = Literal["float32", "bf16"]


class Operation:
    """Its fields are tensors and settings. It reads each tensor that `written` does not name."""

    written: ClassVar[tuple[str, ...]] = ("result",)
    owner = 0  # the index of the layer that recorded it

    def _tensors(self, are_written: bool) -> list[Tensor]:
        values = [value for name, value in vars(self).items() if (name in self.written) == are_written]
        return [x for value in values for x in (value if type(value) is list else [value]) if isinstance(x, Tensor)]

    @property
    def reads(self) -> list[Tensor]:
        return self._tensors(False)

    @property
    def writes(self) -> list[Tensor]:
        return self._tensors(True)


@dataclass(eq=False)
class Statement(Operation):
    """`result = expr` for each element of `shape`.

    A "part" is a store that no other store to the buffer overlaps. A "sum" adds up all but axis 1, and
    "moments" gives the mean and the variance over those axes, computed in float64, as the result's two rows.
    """

    result: Tensor
    kind: Literal["store", "part", "sum", "moments"]
    expr: Expr | float
    shape: Shape

    def __post_init__(self) -> None:
        self._reads = [leaf.broadcast(self.shape) for leaf in leaves(self.expr) if leaf.buffer is not POSITIONS]

    @property
    def reads(self) -> list[Tensor]:
        return self._reads

    @property
    def writes(self) -> list[Tensor]:
        return [self.result]

    @property
    def reduces(self) -> bool:
        return self.kind in ("sum", "moments")


@dataclass(eq=False)
class Reduce(Operation):
    """The sum, the sum of squares or the maximum over `axes`, which are neighbours in `x`. Both lie dense."""

    result: Tensor
    kind: Literal["sum", "squares", "max"]
    x: Tensor
    axes: Shape


@dataclass(eq=False)
class MatMul(Operation):
    result: Tensor
    a: Tensor
    b: Tensor
    precision: Precision = "float32"


@dataclass(eq=False)
class Conv(Operation):
    result: Tensor
    x: Tensor
    weights: Tensor
    window: Window
    groups: int
    accuracy: Accuracy
    precision: Precision = "float32"


@dataclass(eq=False)
class ConvTransposed(Conv):
    """The gradient of `Conv` for its input, which is also a deconvolution's forward pass."""


@dataclass(eq=False)
class ConvWeightGradient(Operation):
    result: Tensor
    x: Tensor
    dy: Tensor
    window: Window
    groups: int
    accuracy: Accuracy
    precision: Precision = "float32"


@dataclass(eq=False)
class Unfold(Operation):
    """[N, C * taps, *output]: a channel for each tap of each channel."""

    result: Tensor
    x: Tensor
    window: Window


@dataclass(eq=False)
class Fold(Unfold):
    """The gradient of `Unfold`: adds each tap's channel back into the image."""


@dataclass(eq=False)
class Pool(Operation):
    """The sum of each window, or with `switches` its maximum. A switch is the first maximum's position in its plane."""

    written = ("result", "switches")

    result: Tensor
    x: Tensor
    window: Window
    switches: Tensor | None


@dataclass(eq=False)
class Unpool(Operation):
    """The gradient of `Pool`: adds each value to its whole window, or at the position that its switch names."""

    result: Tensor
    x: Tensor
    window: Window
    switches: Tensor | None


@dataclass(eq=False)
class ChannelWindowSum(Operation):
    """For each value, the sum of the `size` channels centred on it, or of their squares."""

    result: Tensor
    x: Tensor
    size: int
    squares: bool


@dataclass(eq=False)
class Gather(Operation):
    """`result[i] = table[indices[i]]`. Indices are floats, and one that is out of range counts as the nearest row."""

    result: Tensor
    table: Tensor
    indices: Tensor


@dataclass(eq=False)
class GatherAlong(Gather):
    """The same along any axis, with an index for each element of the result: NumPy's `take_along_axis`."""

    axis: int


@dataclass(eq=False)
class PutAlong(Operation):
    """NumPy's `put_along_axis`, in place. The result lies dense, and of equal indices the last one wins."""

    result: Tensor
    indices: Tensor
    values: Tensor
    axis: int

    @property
    def reads(self) -> list[Tensor]:
        return [self.result, self.indices, self.values]


@dataclass(eq=False)
class ScatterAdd(Operation):
    """`result[indices[i]] += rows[i]`, in place. The result lies dense, with its first axis outermost."""

    result: Tensor
    indices: Tensor
    rows: Tensor

    @property
    def reads(self) -> list[Tensor]:
        return [self.result, self.indices, self.rows]


@dataclass(eq=False)
class LimitRowNorms(Operation):
    """Shrinks each row of a contiguous matrix whose L2 norm is above `limit`, in place."""

    result: Tensor
    limit: float

    @property
    def reads(self) -> list[Tensor]:
        return [self.result]


@dataclass(eq=False)
class Host(Operation):
    """A Python function of NumPy views: the inputs, then the outputs, which it fills."""

    written = ("outputs",)

    outputs: list[Tensor]
    function: Callable[..., None]
    inputs: list[Tensor]


@dataclass(eq=False)
class Check(Operation):
    """After the pass, if the one value of `faults` is not 0, `explain` is called on the inputs to raise the error."""

    faults: Tensor
    explain: Callable[..., object]
    inputs: list[Tensor]


_Operation = TypeVar("_Operation", bound=Operation)


def live(ops: Sequence[_Operation], keep: Collection[Buffer]) -> list[_Operation]:
    """The operations that lead to a kept or external buffer, and those that write nothing, such as checks."""
    needed, found = set(keep), []
    for op in reversed(ops):
        writes = op.writes
        if not writes or any(tensor.buffer.external or tensor.buffer in needed for tensor in writes):
            needed.update(tensor.buffer for tensor in op.reads)
            found.append(op)
    return found[::-1]
