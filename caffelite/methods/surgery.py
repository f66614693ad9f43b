"""Taking a net's definition apart and putting it together again, for the methods that train variants of it."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence

from caffelite.blob import Shape
from caffelite.errors import located
from caffelite.formats.prototxt import NetFile
from caffelite.graph.phases import is_included
from caffelite.layers import traits_of
from caffelite.layers.batch_norm import BN
from caffelite.layers.traits import Trait
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, NetState

Layers = list[LayerParameter]

# The blobs of such layers, as of BatchNorm, Scale and PReLU, count with the weighted layer before them.
# "The first n layers" then means what it does in the papers.
COMPANION = Trait.POINTWISE | Trait.NORMALISING


def layers_in(file: NetFile, state: NetState) -> Layers:
    """Copies of the layers that belong to this state, without their rules."""
    layers = []
    for layer, place in zip(file.message.layer, file.places):
        with located(f'{place}: layer "{layer.name}"'):
            if is_included(layer, state):
                layers.append(copy.deepcopy(layer))
                del layers[-1].include[:], layers[-1].exclude[:]
    return layers


def is_source(layer: LayerParameter) -> bool:
    return Trait.SOURCE in traits_of(layer)


def has_filters(layer: LayerParameter) -> bool:
    """Whether each unit matches its weights against its input, as in Convolution and InnerProduct."""
    return traits_of(layer) & (Trait.WEIGHTED | Trait.TRANSPOSED) == Trait.WEIGHTED


def needed_for(layers: Sequence[LayerParameter], blobs: Iterable[str]) -> Layers:
    """The layers that the last values of these blobs depend on."""
    wanted, needed = set(blobs), []
    for layer in reversed(layers):
        if wanted.intersection(layer.top):
            wanted = wanted.difference(layer.top).union(layer.bottom)
            needed.append(layer)
    return needed[::-1]


def read_from_outside(layers: Iterable[LayerParameter]) -> list[str]:
    """The blobs that these layers read before any of them has written them."""
    written: set[str] = set()
    outside: dict[str, None] = {}
    for layer in layers:
        outside.update((name, None) for name in layer.bottom if name not in written)
        written.update(layer.top)
    return list(outside)


def unused_name(name: str, layers: Iterable[LayerParameter]) -> str:
    taken = {each for layer in layers for each in (layer.name, *layer.top, *layer.bottom)}
    while name in taken:
        name += "_"
    return name


def name_apart(layers: Layers, net: Net) -> None:
    """Rename each layer without blobs that shares its name with a weighted one, as a ReLU may with its Convolution."""
    weighted = {
        (instance.message.name, instance.message.type) for instance in net.engine.instances if instance.layer.blobs
    }
    for layer in layers:
        if layer.name in net.params and (layer.name, layer.type) not in weighted:
            layer.name = unused_name(layer.name, layers)


def assemble(name: str, inputs: Mapping[str, Shape], layers: Sequence[LayerParameter]) -> NetParameter:
    """A net of an Input layer and copies of the layers."""
    first = LayerParameter(name=unused_name("input", layers), type="Input", top=list(inputs))
    for shape in inputs.values():
        first.input_param.shape.add(dim=shape)
    return NetParameter(name=name, layer=[first, *layers])


def weighted_layers(layers: Iterable[LayerParameter], has_blobs: Collection[str]) -> list[list[str]]:
    """The name of each weighted layer in order, followed by those of its companions."""
    groups: list[list[str]] = [[]]
    has_own = False  # a companion at the very start waits for the first layer
    for layer in layers:
        if layer.name in has_blobs:
            if not traits_of(layer) & COMPANION or layer.type == "DenseBlock":  # which has filters too
                groups += [[]] * has_own
                has_own = True
                groups[-1].insert(0, layer.name)
            else:
                groups[-1].append(layer.name)
    return groups if groups[0] else []


def freeze(layer: LayerParameter, blob_count: int) -> None:
    """Keep the layer's blobs as they are, also the statistics that BatchNorm would go on gathering."""
    while len(layer.param) < blob_count:
        layer.param.add()
    for spec in layer.param:
        spec.lr_mult = spec.decay_mult = 0
    fix_statistics(layer)


def fix_statistics(layer: LayerParameter) -> None:
    """Have a batch normalisation use its stored statistics in training too."""
    if layer.type == "BatchNorm":
        layer.batch_norm_param.use_global_stats = True
    elif layer.type == "BN" and not BN.is_segnets(layer):
        layer.bn_param.frozen = True


def copy_layers(source: Net, target: Net, names: Iterable[str]) -> None:
    for name in names:
        for theirs, ours in zip(source.params[name], target.params[name], strict=True):
            ours.values.overwrite(ours.shape)[...] = theirs.values.read(theirs.shape)
