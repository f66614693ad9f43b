"""Builds the layers of a net, connects them by blobs, and finds their shapes and shared parameters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from caffelite.blob import Blob, BlobVec, Shape, require_valid
from caffelite.errors import CaffeError, located, require
from caffelite.formats.forks import MISSING_MEANINGS
from caffelite.formats.prototxt import NetFile
from caffelite.graph.phases import is_included
from caffelite.graph.positions import align_crops
from caffelite.graph.splits import Entry, with_splits
from caffelite.layers import layer_class
from caffelite.layers.base import MANY, BaseLayer, EagerLayer
from caffelite.layers.planned import BackwardRule, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, NetState, ParamSpec
from caffelite.support.host import require_memory
from caffelite.support.log import log

UNNAMED_LOSS = "(automatic)"


@dataclass(eq=False)
class Parameter:
    """A learnable blob. Layers that share it have blobs of their own, over the same data and diff."""

    owners_blobs: BlobVec
    slot: int
    place: str  # of the owner, which is the first layer that uses it
    spec: ParamSpec = field(default_factory=ParamSpec)
    users: list[int] = field(default_factory=list)  # the layers' indices

    @property
    def blob(self) -> Blob:
        return self.owners_blobs[self.slot]


@dataclass(eq=False)
class LayerInstance:
    """A layer at its place in the net."""

    index: int
    message: LayerParameter
    place: str
    layer: BaseLayer
    bottoms: BlobVec
    tops: BlobVec
    loss_weights: list[float]
    parameters: list[Parameter] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)  # of the layer's blobs, as it made them
    learning: list[bool] = field(default_factory=list)  # for each parameter, whether this layer computes its gradient
    propagates: list[bool] = field(default_factory=list)  # the same for each bottom
    needs_backward: bool = False
    backward_rule: BackwardRule | None = None  # in place of the layer's own, as a deconvnet wants
    exact: bool = False  # whether a later layer tells this one's zeros from rounding noise; see `mark_exact`
    first_shapes: list[Shape] = field(default_factory=list)  # of the tops, as the net was built
    first_flops: int = 0  # of a forward pass at those shapes

    def top_shapes(self, bottoms: list[Shape]) -> list[Shape]:
        assert isinstance(self.layer, PlannedLayer)
        shapes = [tuple(shape) for shape in self.layer.shapes(bottoms)]
        for shape in shapes:
            require_valid(shape)
        require(len(shapes) == len(self.tops), f"it makes {len(shapes)} tops from these bottoms, not {len(self.tops)}")
        return shapes

    def reshape(self) -> None:
        with located(self.place):
            if isinstance(self.layer, EagerLayer):
                self.layer.reshape(self.bottoms, self.tops)
            else:
                for blob, shape in zip(self.tops, self.top_shapes([blob.shape for blob in self.bottoms])):
                    blob.resize(shape)

    def apply_loss_weights(self) -> None:
        """A loss's diff is its weight, which starts the backward pass."""
        for blob, weight in zip(self.tops, self.loss_weights):
            if weight:
                blob.diff[...] = weight


def _check_count(kind: str, count: int, bounds: tuple[int, int], type_name: str) -> None:
    least, most = bounds
    wanted = f"{least}" if least == most else f"at least {least}" if most == MANY else f"{least} to {most}"
    require(
        least <= count <= most, f"{type_name} takes {wanted} {kind}{'s' * (wanted[-2:].strip() != '1')}, not {count}"
    )


def _entries(file: NetFile, state: NetState, inputs: Mapping[str, Sequence[int]]) -> list[Entry]:
    """The included layers as messages of our own. `inputs` gives shapes to missing or declared inputs."""
    entries = []
    for original, line in zip(file.message.layer, file.places):
        place = f'{line}: layer "{original.name}"'
        with located(place):
            if is_included(original, state):
                entries.append(Entry(LayerParameter(), place))
                entries[-1].message.CopyFrom(original)
    declared = {top for entry in entries if entry.message.type == "Input" for top in entry.message.top}
    if missing := [name for name in inputs if name not in declared]:
        entries.insert(0, Entry(LayerParameter(name="input", type="Input", top=missing), f"{file.source}: the inputs"))
    return entries


class Wiring:
    def __init__(self, file: NetFile, state: NetState, inputs: Mapping[str, Sequence[int]]) -> None:
        self.instances: list[LayerInstance] = []
        self.blobs: dict[str, Blob] = {}
        self.parameters: list[Parameter] = []
        self._shared: dict[str, Parameter] = {}
        self._unread: dict[str, None] = {}
        entries = with_splits(_entries(file, state, inputs))
        align_crops(entries)
        for message, place in entries:
            if not message.HasField("phase"):
                message.phase = state.phase
            with located(place):
                self._add(message, place, inputs)
        self.outputs = sorted(self._unread)
        self.inputs = [
            top for instance in self.instances if instance.message.type == "Input" for top in instance.message.top
        ]
        self._lend_values()

    def prepare(self) -> None:
        """Get ready to run, which describing the net does not need."""
        self._check_memory()
        for instance in self.instances:
            instance.apply_loss_weights()

    def _lend_values(self) -> None:
        """As in Caffe, the tops of Split, Reshape and the like share the bottom's values, unless written in place."""
        writers = Counter(blob for instance in self.instances for blob in instance.tops)
        for instance in self.instances:
            for top in instance.tops if Trait.SHOWS_BOTTOM in instance.layer.traits else ():
                if writers[top] == 1:
                    top.borrow(instance.bottoms[0])

    def _add(self, message: LayerParameter, place: str, inputs: Mapping[str, Sequence[int]]) -> None:
        if meaning := MISSING_MEANINGS.get((message.fork, message.type)):
            raise CaffeError(
                f'{meaning}, and caffelite\'s does not. To use it all the same, add fork: "bvlc" to this layer'
            )
        kind, names = layer_class(message.type), list(message.top)
        is_loss = Trait.LOSS in kind.traits_for(message)
        if is_loss and not names:
            message.top.append(UNNAMED_LOSS)
        _check_count("bottom", len(message.bottom), kind.bottom_count, message.type)
        _check_count("top", len(message.top), kind.top_count, message.type)
        for name, own, count in (
            ("loss_weight", "top", len(message.top)),
            ("propagate_down", "bottom", len(message.bottom)),
        ):
            given = len(getattr(message, name))
            require(
                given in (0, count),
                f"{name} is given {given} times; give it once for each {own} ({count}), or not at all",
            )
        weights = list(message.loss_weight) or [float(is_loss and not slot) for slot in range(len(message.top))]
        bottoms = BlobVec(self.blobs[name] for name in message.bottom)
        for name in message.bottom:
            self._unread.pop(name, None)
        tops = BlobVec(self._top(name, message.bottom) for name in names)
        if is_loss and not names:  # it counts towards the loss, but is no output
            tops.append(Blob())
            self.blobs[UNNAMED_LOSS] = tops[0]
        bottom_shapes = [blob.shape for blob in bottoms]
        instance = LayerInstance(len(self.instances), message, place, kind(message), bottoms, tops, weights)
        if isinstance(instance.layer, EagerLayer):
            instance.layer.setup(bottoms, tops)
        elif isinstance(instance.layer, PlannedLayer):
            instance.layer.setup(bottom_shapes)
        for name, blob in zip(names, tops):
            if message.type == "Input" and name in inputs:
                blob.reshape(*inputs[name])
        instance.reshape()
        instance.first_shapes = [blob.shape for blob in tops]
        if isinstance(instance.layer, PlannedLayer):
            instance.first_flops = instance.layer.flops(bottom_shapes, instance.first_shapes)
        self._add_parameters(instance)
        self.instances.append(instance)
        shapes = ", ".join(f"{' '.join(map(str, blob.shape))} ({blob.count})".strip() for blob in tops)
        log.info("Setting up %s. Top shape: %s", message.name, shapes or "none")

    def _top(self, name: str, bottoms: Sequence[str]) -> Blob:
        if name in self.blobs and name not in bottoms:
            raise CaffeError(
                f'an earlier layer writes "{name}" too; give this top a name of its own. '
                "A layer can work in place only on a blob that no other layer reads before it"
            )
        self._unread[name] = None
        return self.blobs.setdefault(name, Blob())

    def _add_parameters(self, instance: LayerInstance) -> None:
        specs, blobs = instance.message.param, instance.layer.blobs
        require(len(specs) <= len(blobs), f"there are {len(specs)} param blocks for {len(blobs)} blobs")
        while not instance.layer.learns and len(specs) < len(blobs):
            specs.add()
        for slot, blob in enumerate(blobs):
            spec = specs[slot] if slot < len(specs) else ParamSpec()
            if not instance.layer.learns:
                spec.lr_mult = 0
            parameter = self._shared.get(spec.name)
            if parameter is None:
                parameter = Parameter(blobs, slot, instance.place)
                self.parameters.append(parameter)
                if spec.name:
                    self._shared[spec.name] = parameter
            else:
                _share(parameter, blob, spec)
            parameter.spec.MergeFrom(spec)
            parameter.users.append(instance.index)
            instance.parameters.append(parameter)
            instance.shapes.append(blob.shape)
            instance.learning.append(spec.lr_mult != 0)

    def _check_memory(self) -> None:
        """Whatever is fused or reused, the parameters and any one layer's blobs exist at once."""
        blobs = [sum(blob.count for blob in {*instance.bottoms, *instance.tops[:1]}) for instance in self.instances]
        own = [sum(math.prod(blob.shape) for blob in instance.layer.blobs) for instance in self.instances]
        size = 4 * (sum(parameter.blob.count for parameter in self.parameters) + max(blobs, default=0))
        require_memory(
            size, lambda: max(self.instances, key=lambda instance: blobs[instance.index] + own[instance.index]).place
        )


def _share(parameter: Parameter, blob: Blob, spec: ParamSpec) -> None:
    owner, name = parameter.blob, f'the shared parameter "{spec.name}"'
    fits = owner.count == blob.count if spec.share_mode == ParamSpec.PERMISSIVE else owner.shape == blob.shape
    require(fits, f"{name} has the shape {blob.shape} here, and {owner.shape} where it first appears")
    for multiplier in ("lr_mult", "decay_mult"):
        here, there = getattr(spec, multiplier), getattr(parameter.spec, multiplier)
        agree = here == there or not (spec.HasField(multiplier) and parameter.spec.HasField(multiplier))  # type: ignore[arg-type]
        require(agree, f"{name} has {multiplier} {here:g} here, and {there:g} in an earlier layer")
    blob.values, blob.gradient = owner.values, owner.gradient
