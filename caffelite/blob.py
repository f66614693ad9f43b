"""Blobs: the arrays that users see, in Caffe's axis order, fetched from the fast layout only when asked for."""

from __future__ import annotations

import itertools
import math
import operator
import sys
import zlib
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, Protocol
from weakref import ref

import numpy as np
from numpy.typing import DTypeLike, NDArray

from caffelite.errors import CaffeError

Array = NDArray[Any]
Shape = tuple[int, ...]
Provider = Callable[[Array], None]  # writes a blob's newest values into the array that it is given

MAX_AXES = 32
MAX_COUNT = 2**31 - 1
ALIGNMENT = 64
SLACK = 64  # floats after every array, so that kernels may read whole vectors at its end

_clock = itertools.count(1)


def checked_shape(dims: Iterable[int]) -> Shape:
    given = tuple(dims)
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        raise CaffeError(f"a shape has whole numbers, not {given}") from None
    require_valid(shape)
    return shape


def require_valid(shape: Shape) -> None:
    if len(shape) > MAX_AXES:
        raise CaffeError(f"a blob has at most {MAX_AXES} axes, not {len(shape)}")
    count = 1
    for size in shape:
        if size > 0:
            count *= size
        elif size < 0:
            raise CaffeError(f"the shape {shape} has a negative size")
    if count > MAX_COUNT:
        raise CaffeError(f"the shape {shape} is too large; a blob holds at most {MAX_COUNT:,} values")


def aligned_zeros(count: int, dtype: DTypeLike = np.float32) -> Array:
    """Flat memory on a cache line. Its pages cost nothing until they are touched."""
    size = np.dtype(dtype).itemsize
    raw = np.zeros(count + (ALIGNMENT + 4 * SLACK) // size, dtype)
    start = -raw.ctypes.data % ALIGNMENT // size
    return raw[start : start + count]


class State(Enum):
    BLANK = "all zeros, with no memory yet"
    STORED = "in its memory"
    DEFERRED = "elsewhere, and its provider can write them"


class Watcher(Protocol):
    def before_change(self, array: SyncedArray) -> None:
        """The last chance to use values that may be about to change."""


class SyncedArray:
    """The data or the diff of a blob. Its `state` says where the newest values are."""

    __slots__ = ("_capacity", "_memory", "_provided_shape", "_provider", "_version", "_was_held", "_watchers")

    def __init__(self) -> None:
        self._capacity = 1
        self._memory: Array | None = None
        self._provider: Provider | None = None
        self._provided_shape: Shape = ()  # of the array that the provider takes, which may differ from a reader's
        self._version = next(_clock)
        self._was_held = False
        self._watchers: list[ref[Watcher]] = []

    @property
    def state(self) -> State:
        return State.DEFERRED if self._provider else State.BLANK if self._memory is None else State.STORED

    provider = property(operator.attrgetter("_provider"), doc="What the values are deferred to, or None.")
    version = property(operator.attrgetter("_version"), doc="When they last may have changed. No other array has it.")
    was_held = property(operator.attrgetter("_was_held"), doc="Whether a view was alive outside at the last poll.")

    @property
    def held(self) -> bool:
        """Whether a view is alive outside. Every view, and every slice of one, refers to the memory's base."""
        return self._memory is not None and sys.getrefcount(self._memory.base) > _UNHELD

    def memory(self, shape: Shape) -> Array:
        """The flat memory, with the current values. Keeping this very object does not count as holding a view."""
        if self._provider is not None or self._memory is None:
            self.read(shape)
        return self._memory  # type: ignore[return-value]

    def room(self, shape: Shape) -> Array:
        """The flat memory, whatever it holds. Deferred values stay deferred."""
        self.reserve(math.prod(shape))
        if self._memory is None:
            self._memory = aligned_zeros(self._capacity)
        return self._memory

    def read(self, shape: Shape) -> Array:
        """The current values, for a caller that neither writes to them nor keeps them."""
        count = math.prod(shape)
        if count > self._capacity:
            self.reserve(count)
        if self._memory is None:
            self._memory = aligned_zeros(self._capacity)
        array = (self._memory if count == self._capacity else self._memory[:count]).reshape(shape)
        if (provider := self._provider) is not None:
            own = self._provided_shape
            provider(array if own == shape else self._memory[: math.prod(own)].reshape(own))
            self._provider = None
        return array

    def write(self, shape: Shape) -> Array:
        """The current values, for a caller that may change them."""
        self.touch()
        return self.read(shape)

    def overwrite(self, shape: Shape) -> Array:
        """An array for a caller that sets every value, which spares fetching the old ones."""
        self.touch()
        self._provider = None
        return self.read(shape)

    def adopt(self, values: Array) -> None:
        """Take an array from `aligned_zeros` as the values, with no copy unless a view must see them."""
        if self.held and self._memory.base is not values.base:  # type: ignore[union-attr]
            self.overwrite(values.shape)[...] = values
        else:
            self.touch()
            self._capacity, self._memory, self._provider = values.size, values.reshape(-1), None

    def defer(self, provider: Provider, shape: Shape) -> None:
        """Newer values exist. Fetch them when asked, or now if someone is looking through a view."""
        if shape is not self._provided_shape:
            self.reserve(math.prod(shape))
        self._provider, self._provided_shape, self._version = provider, shape, next(_clock)
        if self._memory is not None and self.held:
            self._was_held = True
            self.read(shape)

    def clear(self, shape: Shape) -> None:
        self.defer(_fill_with_zeros, shape)

    def drop(self, shape: Shape) -> None:
        """Newer values were computed and not kept. Reading is an error, where it would show the older ones."""
        if self._provider is not _refuse and not self.held:
            self.defer(_refuse, shape)

    def reserve(self, count: int, keeps_deferred: bool = True) -> None:
        """Make room. As in Caffe, the values are lost if they do not have it already."""
        if count > self._capacity:
            self._capacity, self._memory, self._provider = count, None, None
        elif not keeps_deferred:
            self._provider = None

    def watch(self, watcher: Watcher) -> None:
        """Tell the watcher before the next change, if it is still alive then."""
        self._watchers = [each for each in self._watchers if each() not in (None, watcher)] + [ref(watcher)]

    def touch(self) -> None:
        """Announce a change, before making it."""
        while self._watchers:
            if watcher := self._watchers.pop()():
                watcher.before_change(self)
        self._version = next(_clock)

    def checksum(self) -> int:
        return zlib.crc32(self.memory(self._provided_shape).data)

    def poll(self) -> int:
        """The version, counting as a change whatever a view may have written since the last poll."""
        held = self._memory is not None and sys.getrefcount(self._memory.base) > _UNHELD  # `held`, without the call
        if held or self._was_held:
            self._version, self._was_held = next(_clock), held
        return self._version


def _fill_with_zeros(array: Array) -> None:
    array.fill(0)


def _refuse(array: Array) -> None:
    raise CaffeError(
        "this diff was not kept; to read it, use observable=True. To zero parameters' diffs, call clear_param_diffs()."
    )


now = _clock.__next__  # a time after every version so far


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

    shape: Shape = property(operator.attrgetter("_shape"))  # type: ignore[assignment]  # read for each blob in each pass

    def reshape(self, *shape: Any) -> None:
        """Change the shape. Values keep their flat positions as long as they fit the memory that the blob has."""
        dims = checked_shape(shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape)
        if dims != self._shape:
            for array in (self.values, self.gradient):
                array.touch()
                array.reserve(math.prod(dims))
            self._shape = dims

    def resize(self, shape: Shape) -> None:
        """Take a checked shape for values that are about to be computed, and forget those not yet fetched."""
        if shape != self._shape:
            self._shape, count = shape, math.prod(shape)
            for array in (self.gradient,) if self.borrows else (self.gradient, self.values):
                array.reserve(count, keeps_deferred=False)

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

    def __copy__(self) -> Blob:
        twin = Blob(self._shape)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle has the values, and no tie to the net that they came from."""
        return _blob_of, (self.values.read(self._shape), self.gradient.read(self._shape))

    def __repr__(self) -> str:
        return f"Blob{self._shape}"


def _blob_of(data: Array, diff: Array) -> Blob:
    blob = Blob(data.shape)
    blob.data[...], blob.diff[...] = data, diff
    return blob


class BlobVec(list[Blob]):
    """A list of blobs, with pycaffe's way to add one."""

    def add_blob(self, *shape: int) -> None:
        self.append(Blob(*shape))
