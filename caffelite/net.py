"""`Net`, with pycaffe's interface."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array, Blob, BlobVec
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.execution.batches import batches, joined, leading
from caffelite.execution.engine import Executor
from caffelite.execution.trace import ADD_TO_DIFFS, GradientUse
from caffelite.formats.blobs import blob_to_array
from caffelite.formats.prototxt import NetFile, net_from_message, read_net
from caffelite.formats.text import PathLike
from caffelite.formats.weights import StoredBlob, StoredLayer, read_weights, write_weights, write_weights_hdf5
from caffelite.graph.gradients import mark_gradients
from caffelite.graph.phases import net_state
from caffelite.graph.weights import Unloaded, load_weights, pair_by_name
from caffelite.graph.wiring import Wiring
from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter
from caffelite.support.log import log

LayerCallback = Callable[[int], object]


class Net:
    """A net built from a prototxt: `Net(model, phase)`, `Net(model, weights, phase)` or `Net(model, phase, weights=)`.

    `model` may also be a NetParameter. `inputs` gives shapes to blobs that the file reads but does not declare.
    With `observable=False`, passes keep only the outputs and what `forward(blobs=...)` names, to save memory.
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
    ) -> None:
        if arguments and isinstance(arguments[0], (str, bytes, os.PathLike)):
            weights, arguments = arguments[0], arguments[1:]
        require(len(arguments) <= 4, "Net takes a model, a phase, a level, stages and weights")
        settings: list[Any] = [phase, level, stages, weights]
        phase, level, stages, weights = [*arguments, *settings[len(arguments) :]]
        file = net_file(network_file)
        state = net_state(file.message, phase, level, stages)
        self.name, self.phase, self._file, self._state = file.message.name, phase, file, state
        self._wiring = wiring = Wiring(file, state, inputs or {})
        wiring.prepare()
        mark_gradients(wiring.instances, file.message.force_backward)
        self._executor = Executor(wiring, observable, trains=phase == TRAIN)
        self._unloaded = Unloaded(wiring.instances)
        self._callbacks: dict[str, list[LayerCallback]] = {}
        self._hinted = file.message.force_backward

        instances = wiring.instances
        self.layers: list[Any] = [instance.layer.public for instance in instances]
        self._layer_names = [instance.message.name for instance in instances]
        self._layer_indices = {name: index for index, name in reversed(list(enumerate(self._layer_names)))}
        self.blobs: OrderedDict[str, Blob] = OrderedDict(wiring.blobs)
        self.params: OrderedDict[str, BlobVec] = OrderedDict(
            (s.message.name, s.layer.blobs) for s in instances if s.layer.blobs
        )
        self.inputs, self.outputs = list(wiring.inputs), list(wiring.outputs)
        for name in self.outputs:
            log.info("This network produces output %s", name)
        log.info("Network initialization done.")
        inline = [(instance.message.name, instance.message.blobs) for instance in instances if instance.message.blobs]
        if inline:
            stored = [
                StoredLayer(n, [StoredBlob(blob_to_array(b), not b.HasField("shape")) for b in own])
                for n, own in inline
            ]
            load_weights(instances, stored, file.source)
        if weights is not None:
            self.copy_from(weights)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {self.blobs[name].shape}" for name in self.inputs) or "data"
        phase = "TRAIN" if self.phase == TRAIN else "TEST"
        return f"<Net {self.name!r}, {phase}, {len(self.layers)} layers: {inputs} -> {', '.join(self.outputs)}>"

    @property
    def layer_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(zip(self._layer_names, self.layers))

    @property
    def top_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict((instance.message.name, list(instance.message.top)) for instance in self._wiring.instances)

    @property
    def bottom_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict(
            (instance.message.name, list(instance.message.bottom)) for instance in self._wiring.instances
        )

    @property
    def blob_loss_weights(self) -> OrderedDict[str, float]:
        return OrderedDict(
            pair for instance in self._wiring.instances for pair in zip(instance.message.top, instance.loss_weights)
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
        return self._blob_ids(self._wiring.instances[layer].message.top)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._blob_ids(self._wiring.instances[layer].message.bottom)

    def _blob_ids(self, names: Iterable[str]) -> list[int]:
        return list(map(self._blob_names.index, names))

    def _layer_index(self, name: str) -> int:
        if name not in self._layer_indices:
            raise CaffeError(f'the net has no layer "{name}".{suggestion(str(name), self._layer_names)}')
        return self._layer_indices[name]

    def _blob(self, name: str) -> Blob:
        if name not in self.blobs:
            raise CaffeError(f'the net has no blob "{name}".{suggestion(str(name), self.blobs)}')
        return self.blobs[name]

    def _feed(self, arrays: Mapping[str, ArrayLike], names: list[str], part: str) -> None:
        if arrays.keys() != set(names):
            raise CaffeError(f"the arguments name {sorted(arrays)}, but the net needs exactly {names}")
        for name, values in arrays.items():
            blob = self.blobs[name]
            try:
                array = np.asarray(values)
                if array.shape[:1] != blob.shape[:1] or array.dtype.kind not in "biuf":
                    raise ValueError(f"these are {array.dtype} of shape {array.shape}")
                getattr(blob, part)[...] = array
            except ValueError as error:
                raise CaffeError(
                    f'"{name}" takes numbers of shape {blob.shape}: {error}. '
                    f'For another size, call net.blobs["{name}"].reshape() first.'
                ) from None

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`, and return the outputs (or the tops of `end`) and `blobs`, as views."""
        first = 0 if start is None else self._layer_index(start)
        last = len(self.layers) - 1 if end is None else self._layer_index(end)
        names = self.outputs if end is None else self._wiring.instances[last].message.top
        if blobs:
            self._executor.watch(map(self._blob, blobs))
        if inputs:
            self._feed(inputs, self.inputs, "data")
        self._run_forward(first, last + 1)
        return {name: self.blobs[name].data for name in (*names, *(blobs or ()))}

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **outputs: ArrayLike
    ) -> dict[str, Array]:
        """Go back from `start` to `end`, and return the diffs of the inputs (or `end`'s bottoms) and of `diffs`."""
        last = len(self.layers) - 1 if start is None else self._layer_index(start)
        first = 0 if end is None else self._layer_index(end)
        names = self.inputs if end is None else self._wiring.instances[first].message.bottom
        wanted = {name: self._blob(name) for name in (*names, *(diffs or ()))}
        if outputs:
            self._feed(outputs, self.outputs, "diff")
        if not self._hinted and self.inputs and (self.phase == TEST or not self._executor.losses):
            self._hinted = True
            log.warning(
                "The inputs' diffs stay zero. To compute them, add force_backward: true to %s.", self._file.source
            )
        for instance in self._wiring.instances[first : last + 1]:
            if instance.message.type == "Parameter":  # its diff is its top's too, so each call starts it afresh
                instance.layer.blobs[0].gradient.clear(instance.layer.blobs[0].shape)
        self._backward(last, first)
        return {name: blob.diff for name, blob in wanted.items()}

    def _forward(self, start: int, end: int) -> float:
        """Run the layers with indices `start` to `end`, both included, and return their loss."""
        self._check_range(start, end)
        self._run_forward(start, end + 1)
        return self._executor.loss(start, end + 1)

    def _backward(self, start: int, end: int, sink: GradientUse = ADD_TO_DIFFS) -> None:
        self._check_range(end, start)
        if "before_backward" in self._callbacks or "after_backward" in self._callbacks:
            self._layer_by_layer(
                "backward", range(start, end - 1, -1), lambda i: self._executor.backward(i, i + 1, sink)
            )
        else:
            self._executor.backward(end, start + 1, sink)

    def _check_range(self, low: int, high: int) -> None:
        if low < 0 or high >= len(self.layers):
            raise CaffeError(f"the layers' indices run from 0 to {len(self.layers) - 1}")

    def _require_weights(self, start: int, end: int) -> None:
        if self._unloaded.fillers and self._unloaded.sources and self.phase == TEST:
            self._unloaded.refuse_use(start, end)

    def _run_forward(self, start: int, end: int) -> None:
        self._require_weights(start, end)
        if self._callbacks:
            self._layer_by_layer("forward", range(start, end), lambda i: self._executor.forward(i, i + 1))
        elif start < end:
            self._executor.forward(start, end)

    def _layer_by_layer(self, direction: str, indices: range, run: LayerCallback) -> None:
        before, after = (self._callbacks.get(f"{moment}_{direction}", []) for moment in ("before", "after"))
        for index in indices:
            for step in (*before, run, *after):
                step(index)

    def before_forward(self, callback: LayerCallback) -> None:
        """Call `callback(layer_index)` before each layer. With any callback, layers run one by one, unfused."""
        self._callbacks.setdefault("before_forward", []).append(callback)

    def after_forward(self, callback: LayerCallback) -> None:
        self._callbacks.setdefault("after_forward", []).append(callback)

    def before_backward(self, callback: LayerCallback) -> None:
        self._callbacks.setdefault("before_backward", []).append(callback)

    def after_backward(self, callback: LayerCallback) -> None:
        self._callbacks.setdefault("after_backward", []).append(callback)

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
        return self._blob(next(iter(arrays))).num

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs'. `forward` does so too."""
        for instance in self._wiring.instances:
            instance.reshape()

    def clear_param_diffs(self) -> None:
        for parameter in self._wiring.parameters:
            parameter.blob.gradient.clear(parameter.blob.shape)

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the MemoryData layer its samples."""
        instance = next(
            (instance for instance in self._wiring.instances if instance.message.type == "MemoryData"), None
        )
        if instance is None:
            raise CaffeError(f"set_input_arrays needs a MemoryData layer, and {self._file.source} has none")
        with located(instance.place):
            instance.layer.set_arrays(data, labels)  # type: ignore[attr-defined]

    _set_input_arrays = set_input_arrays

    def copy_from(self, weights: PathLike | bytes, *more: PathLike | bytes) -> None:
        """Load the weights of the layers whose names match, from binary or HDF5 files. Later files win."""
        for file in (weights, *more):
            if isinstance(file, bytes) and os.path.isfile(file):  # other bytes are a file's content
                file = os.fsdecode(file)
            source = "the weights" if isinstance(file, bytes) else os.fspath(file)
            stored = read_weights(file)
            self._unloaded.note(load_weights(self._wiring.instances, stored, source), stored, source)
        for instance in self._unloaded.fillers if self.phase == TRAIN else ():
            log.warning("%s It starts from its filler.", self._unloaded.describe(instance))

    load_hdf5 = copy_from

    def share_with(self, other: Net) -> None:
        """Use the very same parameter values as the other net's layers of the same names."""
        sources = ((instance.message.name, instance) for instance in other._wiring.instances if instance.layer.blobs)
        pairs = pair_by_name(self._wiring.instances, sources)
        for instance, source in pairs:
            own, theirs = ([blob.shape for blob in each.layer.blobs] for each in (instance, source))
            require(own == theirs, f"{instance.place} has blobs of shapes {own}, but in the other net it has {theirs}")
        self._executor.move_parameters(
            {a.values: b.values for instance, source in pairs for a, b in zip(instance.layer.blobs, source.layer.blobs)}
        )
        for instance, _ in pairs:
            self._unloaded.fillers.pop(instance, None)

    def _stored_layers(self, part: str = "values") -> list[tuple[LayerParameter, list[Array]]]:
        instances = self._wiring.instances
        return [
            (instance.message, [getattr(blob, part).read(blob.shape) for blob in instance.layer.blobs])
            for instance in instances
        ]

    def save(self, filename: PathLike) -> None:
        """Write a .caffemodel."""
        write_weights(os.fsdecode(filename), self.name, self._stored_layers())

    def save_hdf5(self, filename: PathLike) -> None:
        write_weights_hdf5(os.fsdecode(filename), self.name, self._stored_layers())


def net_file(model: PathLike | NetParameter | NetFile) -> NetFile:
    if isinstance(model, NetParameter):
        return net_from_message(model, model.name or "the net")
    return model if isinstance(model, NetFile) else read_net(os.fsdecode(model))
