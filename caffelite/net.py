"""`Net`, with pycaffe's interface."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from caffelite.blob import Array, Blob, BlobVec
from caffelite.errors import CaffeError, located, require
from caffelite.execution.batches import batches, joined, leading
from caffelite.execution.engine import Engine, LayerCallback
from caffelite.formats import forks
from caffelite.formats.prototxt import NetFile, net_from_message, read_net, with_fork
from caffelite.formats.text import PathLike
from caffelite.formats.weights import write_weights, write_weights_hdf5
from caffelite.graph.fork_weights import with_stored_meanings
from caffelite.graph.phases import net_state
from caffelite.ir.operations import Precision
from caffelite.proto.caffe_pb2 import TEST, TRAIN, NetParameter
from caffelite.support.log import log


class Net:
    """A net built from a prototxt: `Net(model, phase)`, `Net(model, weights, phase)` or `Net(model, phase, weights=)`.

    `model` may also be a NetParameter. `inputs` gives shapes to blobs that the file reads but does not declare.
    With `observable=False`, passes keep only the outputs and what `forward(blobs=...)` names, to save memory.
    `fork` names the fork that the file was written for, where a layer type has several meanings.
    With `precision="bf16"`, products round their operands to bfloat16 wherever that is quicker.
    """

    def __init__(
        self,
        network_file: PathLike | NetParameter | NetFile,
        *arguments: Any,
        phase: int | None = None,
        level: int | None = None,
        stages: Sequence[str] | None = None,
        weights: PathLike | bytes | None = None,
        inputs: Mapping[str, Sequence[int]] | None = None,
        observable: bool = True,
        fork: str | None = None,
        precision: Precision = "float32",
    ) -> None:
        if arguments and isinstance(arguments[0], (str, bytes, os.PathLike)):
            weights, arguments = arguments[0], arguments[1:]
        require(len(arguments) <= 4, "Net takes a model, a phase, a level, stages and weights")
        settings: list[Any] = [phase, level, stages, weights]
        phase, level, stages, weights = [*arguments, *settings[len(arguments) :]]
        file = net_file(network_file, fork)
        if weights is not None:
            file = with_stored_meanings(file, weights)
        self.engine = engine = Engine(file, net_state(file.message, phase, level, stages), inputs or {}, observable)
        self.name, self.phase, self.precision = file.message.name, phase, precision
        self.layers: list[Any] = [instance.layer.public for instance in engine.instances]
        self.blobs: OrderedDict[str, Blob] = OrderedDict(engine.blobs)
        self.params: OrderedDict[str, BlobVec] = OrderedDict(
            (instance.message.name, instance.layer.blobs) for instance in engine.instances if instance.layer.blobs
        )
        self.inputs, self.outputs = list(engine.inputs), list(engine.outputs)
        self._layer_names = list(engine.layer_names)
        self._hinted = file.message.force_backward
        if weights is not None:
            self.copy_from(weights)

    @property
    def precision(self) -> Precision:
        """A change takes effect with the next forward pass."""
        return self.engine.precision

    @precision.setter
    def precision(self, precision: Precision) -> None:
        self.engine.precision = precision

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {self.blobs[name].shape}" for name in self.inputs) or "data"
        phase = "TRAIN" if self.phase == TRAIN else "TEST"
        return f"<Net {self.name!r}, {phase}, {len(self.layers)} layers: {inputs} -> {', '.join(self.outputs)}>"

    @property
    def layer_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(zip(self._layer_names, self.layers))

    @property
    def top_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict((instance.message.name, list(instance.message.top)) for instance in self.engine.instances)

    @property
    def bottom_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict((instance.message.name, list(instance.message.bottom)) for instance in self.engine.instances)

    @property
    def blob_loss_weights(self) -> OrderedDict[str, float]:
        return OrderedDict(
            pair for instance in self.engine.instances for pair in zip(instance.message.top, instance.loss_weights)
        )

    @property
    def _blob_names(self) -> list[str]:
        return list(self.blobs)

    @property
    def _blobs(self) -> BlobVec:
        return BlobVec(self.blobs.values())

    @property
    def _blob_loss_weights(self) -> list[float]:
        return list(self.blob_loss_weights.values())

    @property
    def _inputs(self) -> list[int]:
        return self._blob_ids(self.inputs)

    @property
    def _outputs(self) -> list[int]:
        return self._blob_ids(self.outputs)

    def _top_ids(self, layer: int) -> list[int]:
        return self._blob_ids(self.engine.instances[layer].message.top)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._blob_ids(self.engine.instances[layer].message.bottom)

    def _blob_ids(self, names: Iterable[str]) -> list[int]:
        return list(map(self._blob_names.index, names))

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`, and return the outputs (or the tops of `end`) and `blobs`, as views."""
        engine = self.engine
        first = 0 if start is None else engine.layer_index(start)
        last = len(self.layers) - 1 if end is None else engine.layer_index(end)
        names = self.outputs if end is None else engine.instances[last].message.top
        if blobs:
            engine.watch(map(engine.blob, blobs))
        with engine.turns.lock:
            if inputs:
                engine.feed(inputs, self.inputs)
            engine.forward(first, last + 1)
            results = {}
            for name in (*names, *blobs) if blobs else names:  # a comprehension would cost a tiny net 1% of its pass
                results[name] = self.blobs[name].data
            return results

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **outputs: ArrayLike
    ) -> dict[str, Array]:
        """Go back from `start` to `end`, and return the diffs of the inputs (or `end`'s bottoms) and of `diffs`."""
        engine = self.engine
        last = len(self.layers) - 1 if start is None else engine.layer_index(start)
        first = 0 if end is None else engine.layer_index(end)
        names = self.inputs if end is None else engine.instances[first].message.bottom
        wanted = {name: engine.blob(name) for name in (*names, *(diffs or ()))}
        if not self._hinted and self.inputs and (self.phase == TEST or not engine.losses):
            self._hinted = True
            log.warning(
                "The inputs' diffs stay zero. To compute them, add force_backward: true to %s.", engine.file.source
            )
        with engine.turns.lock:
            if outputs:
                engine.feed(outputs, self.outputs, "diff")
            for instance in engine.instances[first : last + 1]:
                if instance.message.type == "Parameter":  # its diff is its top's too, so each call starts it afresh
                    instance.layer.blobs[0].gradient.clear(instance.layer.blobs[0].shape)
            engine.backward(first, last + 1)
            return {name: blob.diff for name, blob in wanted.items()}

    def _forward(self, start: int, end: int) -> float:
        """Run the layers with indices `start` to `end`, both included, and return their loss."""
        self._check_range(start, end)
        return self.engine.forward_loss(start, end + 1)

    def _backward(self, start: int, end: int) -> None:
        self._check_range(end, start)
        self.engine.backward(end, start + 1)

    def _check_range(self, low: int, high: int) -> None:
        if low < 0 or high >= len(self.layers):
            raise CaffeError(f"the layers' indices run from 0 to {len(self.layers) - 1}")

    def before_forward(self, callback: LayerCallback) -> None:
        """Call `callback(layer_index)` before each layer. With any callback, layers run one by one, unfused."""
        self.engine.callbacks.setdefault("before_forward", []).append(callback)

    def after_forward(self, callback: LayerCallback) -> None:
        self.engine.callbacks.setdefault("after_forward", []).append(callback)

    def before_backward(self, callback: LayerCallback) -> None:
        self.engine.callbacks.setdefault("before_backward", []).append(callback)

    def after_backward(self, callback: LayerCallback) -> None:
        self.engine.callbacks.setdefault("after_backward", []).append(callback)

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> dict[str, Array]:
        """Run any number of samples in batches, and return the outputs and `blobs` for all of them."""
        parts = batches(inputs, self._batch_size(inputs))
        return joined([leading(self.forward(blobs, None, None, **batch), count) for batch, count in parts])

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: ArrayLike
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Like `forward_all` with a backward pass after each batch. `arrays` has the inputs and the outputs' diffs."""
        values, gradients = [], []
        for batch, count in batches(arrays, self._batch_size(arrays)):
            output_diffs = {name: batch.pop(name) for name in self.outputs if name in batch}
            values.append(leading(self.forward(blobs, None, None, **batch), count))
            gradients.append(leading(self.backward(diffs, None, None, **output_diffs), count))
        return joined(values), joined(gradients)

    def _batch(self, blobs: Mapping[str, ArrayLike]) -> Iterator[dict[str, Array]]:
        """The samples in batches of the net's size, the last one padded with zeros."""
        return (batch for batch, _ in batches(blobs, self._batch_size(blobs)))

    def _batch_size(self, arrays: Mapping[str, ArrayLike]) -> int:
        require(arrays, "give at least one array, named after its blob")
        return self.engine.blob(next(iter(arrays))).num

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs'. `forward` does so too."""
        self.engine.reshape()

    def clear_param_diffs(self) -> None:
        with self.engine.turns.lock:
            for blob in (blob for instance in self.engine.instances for blob in instance.layer.blobs):
                blob.gradient.clear(blob.shape)

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the MemoryData layer its samples."""
        instance = next((instance for instance in self.engine.instances if instance.message.type == "MemoryData"), None)
        if instance is None:
            raise CaffeError(f"set_input_arrays needs a MemoryData layer, and {self.engine.file.source} has none")
        with located(instance.place):
            instance.layer.set_arrays(data, labels)  # type: ignore[attr-defined]

    _set_input_arrays = set_input_arrays

    def copy_from(self, weights: PathLike | bytes, *more: PathLike | bytes) -> None:
        """Load the weights of the layers whose names match, from binary or HDF5 files. Later files win."""
        self.engine.load(weights, *more)

    load_hdf5 = copy_from

    def share_with(self, other: Net) -> None:
        """Use the very same parameter values as the other net's layers of the same names."""
        self.engine.share_with(other.engine)

    def save(self, filename: PathLike) -> None:
        """Write a .caffemodel."""
        with self.engine.turns.lock:
            write_weights(os.fsdecode(filename), self.name, self.engine.stored_layers())

    def save_hdf5(self, filename: PathLike) -> None:
        with self.engine.turns.lock:
            write_weights_hdf5(os.fsdecode(filename), self.name, self.engine.stored_layers())


def net_file(model: PathLike | NetParameter | NetFile, fork: str | None = None) -> NetFile:
    if isinstance(model, NetParameter):
        model = net_from_message(model, model.name or "the net")
    return with_fork(model if isinstance(model, NetFile) else read_net(os.fsdecode(model)), fork or forks.assumed)
