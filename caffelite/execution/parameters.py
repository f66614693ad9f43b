"""Keeps the buffers through which plans see a net's parameters in step with the parameters' blobs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caffelite.backends import new_backend
from caffelite.blob import Blob, Shape, SyncedArray
from caffelite.errors import require
from caffelite.graph.wiring import LayerInstance
from caffelite.ir.tensor import Buffer, Tensor, dense_strides


class ParameterBuffers:
    """One buffer for each array of values or diffs. Plans last as long as `backend` stays the same object."""

    def __init__(self, instances: Sequence[LayerInstance], caches_weights: bool, hands_on: bool) -> None:
        self._hands_on = hands_on  # whether a buffer may pass from a replaced array to the new one
        self._instances, self._caches_weights = [each for each in instances if each.layer.blobs], caches_weights
        self._arrays, self.replacements = self._present_arrays(), 0
        self.forget_plans()

    def forget_plans(self) -> None:
        self._buffers: dict[SyncedArray, Buffer] = {}
        self.backend = new_backend(self._caches_weights)
        self.replacements += 1

    def values(self, blob: Blob, shape: Shape) -> Tensor:
        blob.values.memory(shape)
        tensor = self._tensor(blob.values, shape)
        tensor.buffer.version = blob.values.version
        return tensor

    def diff(self, blob: Blob, shape: Shape) -> Tensor:
        """Its values are there only after `sync`. Planning does without them, since they may not have been kept."""
        return self._tensor(blob.gradient, shape)

    def _tensor(self, array: SyncedArray, shape: Shape) -> Tensor:
        if array not in self._buffers:
            self._buffers[array] = Buffer(math.prod(shape), memory=array.room(shape))
        return Tensor(self._buffers[array], shape, dense_strides(shape, range(len(shape))))

    def buffer_of(self, array: SyncedArray) -> Buffer | None:
        return self._buffers.get(array)

    def sync(self, array: SyncedArray, shape: Shape) -> None:
        """Make the array's buffer, if it has one yet, show its present values."""
        buffer = self._buffers.get(array)
        if buffer is not None:
            memory = array.memory(shape)
            if memory is not buffer.memory:
                self.backend.move(buffer, memory)
            if buffer.version is not None:
                buffer.version = array.version

    def _present_arrays(self) -> list[SyncedArray]:
        return [
            array for each in self._instances for blob in each.layer.blobs for array in (blob.values, blob.gradient)
        ]

    def follow_replacements(self) -> None:
        """After a script has put other blobs in `params`, or `share_with` other values in them, hand the buffers on."""
        arrays = self._present_arrays()
        if arrays == self._arrays:
            return
        for each in self._instances:
            count = len(each.layer.blobs)
            require(
                count == len(each.shapes), f"{each.place} has {len(each.shapes)} parameters, but its list has {count}"
            )
        pairs, self._arrays = set(zip(self._arrays, arrays)), arrays
        self.replacements += 1
        for old, new in pairs:
            if old is not new:
                old.touch()
        if self._hands_on and len(pairs) == len(dict(pairs)) == len(set(arrays)):
            self._buffers = {new: self._buffers[old] for old, new in pairs if old in self._buffers}
        else:  # other ties between layers change what may be fused
            self.forget_plans()
