"""Blobs: the arrays that users see, in Caffe's axis order, fetched from the fast layout only when asked for."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import CaffeError

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_AXES = 32
MAX_COUNT = 2**31 - 1
ALIGNMENT = 64
SLACK = 64  # values after every array, so that kernels may read whole vectors at its end

_clock = itertools.count(1)


def checked_shape(dims: Iterable[int]) -> Shape:
    given = tuple(dims)
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        raise CaffeError(f"a shape has whole numbers, not {given}") from None
    if len(shape) > MAX_AXES:
        raise CaffeError(f"a blob has at most {MAX_AXES} axes, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise CaffeError(f"the shape {shape} has a negative size")
    if math.prod(size or 1 for size in shape) > MAX_COUNT:
        raise CaffeError(f"the shape {shape} is too large; a blob holds at most {MAX_COUNT:,} values")
    return shape


def aligned_zeros(count: int) -> Array:
    """Flat float32 memory on a cache line. Its pages cost nothing until they are touched."""
    raw = np.zeros(count + ALIGNMENT // 4 + SLACK, np.float32)
    start = -raw.ctypes.data % ALIGNMENT // 4
    return raw[start : start + count]


class Dependent(Protocol):
    def settle(self) -> None:
        """Compute whatever was left to be derived from values that are about to change."""


class SyncedArray:
    """The data or the diff of a blob, and the record of whether it or a private buffer holds the newer values."""

    __slots__ = ("capacity", "dependents", "memory", "pending", "pending_shape", "version", "was_held")

    def __init__(self) -> None:
        self.capacity = 1
        self.memory: Array | None = None  # allocated when it is first needed
        self.pending: Callable[[Array], None] | None = None  # writes newer values into the array that it is given
        self.pending_shape: Shape = ()  # of that array, where it may differ from the reader's
        self.version = 0  # when the values last may have changed
        self.was_held = False
        self.dependents: WeakSet[Dependent] | None = None

    def read(self, shape: Shape) -> Array:
        """The current values, for a caller that neither writes to them nor keeps them."""
        count = math.prod(shape)
        if count > self.capacity:
            self.reserve(count)
        if self.memory is None:
            self.memory = aligned_zeros(self.capacity)
        array = self.memory[:count].reshape(shape)
        if self.pending is not None:
            own = self.pending_shape
            self.pending(array if own == shape else self.memory[: math.prod(own)].reshape(own))
            self.pending = None
        return array

    def reserve(self, count: int) -> None:
        """Make room. As in Caffe, the values are lost if they do not have it already."""
        if count > self.capacity:
            self.capacity, self.memory, self.pending = count, None, None

    def write(self, shape: Shape) -> Array:
        """The current values, for a caller that may change them."""
        self.touch()
        return self.read(shape)

    def assign(self, values: Array, is_spare: bool) -> None:
        """Take new values. Spare ones, from `aligned_zeros` and of no further use to the caller, may not be copied."""
        self.touch()
        self.pending = None
        if is_spare and self.memory is None and values.size == self.capacity:
            self.memory = values.reshape(-1)
        else:
            self.read(values.shape)[...] = values

    def touch(self) -> None:
        """Announce a change, before making it."""
        if self.dependents:
            for dependent in list(self.dependents):
                dependent.settle()
        self.version = next(_clock)

    def defer(self, provider: Callable[[Array], None], shape: Shape) -> None:
        """Newer values exist. Fetch them when asked, or now if someone is looking through a view."""
        if shape is not self.pending_shape:
            self.reserve(math.prod(shape))
        self.pending, self.pending_shape, self.version = provider, shape, next(_clock)
        if self.memory is not None and self.held:
            self.was_held = True
            self.read(shape)

    def poll(self) -> int:
        """The version, counting as a change whatever a view may have written since the last poll."""
        held = self.memory is not None and sys.getrefcount(self.memory.base) > _UNHELD  # `held`, without the call
        if held or self.was_held:
            self.version, self.was_held = next(_clock), held
        return self.version

    def clear(self, shape: Shape) -> None:
        self.defer(_fill_with_zeros, shape)

    @property
    def held(self) -> bool:
        """Whether a view is alive outside. Every view, and every slice of one, refers to the memory's base."""
        return self.memory is not None and sys.getrefcount(self.memory.base) > _UNHELD


def _fill_with_zeros(array: Array) -> None:
    array.fill(0)


def now() -> int:
    """A time after every version so far."""
    return next(_clock)


def _unheld_references() -> int:
    memory = aligned_zeros(0)
    return sys.getrefcount(memory.base)


_UNHELD = _unheld_references()


class Blob:
    """An N-dimensional float32 array, `data`, and its gradient, `diff`."""

    def __init__(self, *shape: Any) -> None:
        self._shape: Shape = ()
        self.values, self.gradient = SyncedArray(), SyncedArray()
        self.borrows = False  # whether `values` belongs to another blob
        self.reshape(*shape)

    @property
    def data(self) -> Array:
        return self.values.write(self._shape)

    @property
    def diff(self) -> Array:
        return self.gradient.write(self._shape)

    @property
    def shape(self) -> Shape:
        return self._shape

    def reshape(self, *shape: Any) -> None:
        """Change the shape. Values keep their flat positions as long as they fit the memory that the blob has."""
        dims = checked_shape(shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape)
        if dims != self._shape:
            for mirror in (self.values, self.gradient):
                mirror.touch()
                mirror.reserve(math.prod(dims))
            self._shape = dims

    def resize(self, shape: Shape) -> None:
        """Take a checked shape for values that are about to be computed, and forget those not yet fetched."""
        if shape != self._shape:
            self._shape = shape
            for mirror in (self.gradient,) if self.borrows else (self.gradient, self.values):
                mirror.pending = None
                mirror.reserve(math.prod(shape))

    def borrow(self, other: Blob) -> None:
        """Show the other blob's values from now on, in this blob's shape."""
        self.values, self.borrows = other.values, True

    @property
    def count(self) -> int:
        return math.prod(self._shape)

    def _legacy_size(self, axis: int) -> int:
        if len(self._shape) > 4:
            raise CaffeError(f"num, channels, height and width describe up to 4 axes; use shape for {self._shape}")
        return self._shape[axis] if axis < len(self._shape) else 1

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def __repr__(self) -> str:
        return f"Blob{self._shape}"


class BlobVec(list[Blob]):
    """A list of blobs, with pycaffe's way to add one."""

    def add_blob(self, *shape: int) -> None:
        self.append(Blob(*shape))
