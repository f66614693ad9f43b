"""A trained net's definition, with a new classifier in place of its own, or on top of its embedding."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Literal

from caffelite.blob import Array, Shape
from caffelite.errors import CaffeError, located, require
from caffelite.formats.prototxt import NetFile
from caffelite.formats.text import PathLike
from caffelite.formats.weights import read_weights
from caffelite.layers import traits_of
from caffelite.layers.batch_norm import BN
from caffelite.layers.settings import settings_with
from caffelite.layers.traits import GEOMETRY, Trait, missing_geometry
from caffelite.methods.surgery import (
    Layers,
    assemble,
    fix_statistics,
    freeze,
    has_filters,
    is_source,
    layers_in,
    name_apart,
    needed_for,
    read_from_outside,
    unused_name,
    weighted_layers,
)
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST, FillerParameter, LayerParameter, NetParameter, NetState, PoolingParameter

Keep = int | Literal["all"] | None

STATISTICS_DECAY = 0.9  # for each batch. BatchNorm's usual 0.999 would lag a short run's weights by all of its steps.


class Adaptation:
    """The layers from the image to the new scores. `keep` matters here only if it takes in the last weighted layer."""

    def __init__(
        self,
        file: NetFile,
        state: NetState,
        weights: PathLike,
        inputs: Mapping[str, Sequence[int]],
        classes: int,
        keep: Keep = None,
    ) -> None:
        everything = layers_in(file, state)
        self.name = file.message.name
        with located(file.source):
            whole, self.ends_in_scores = _up_to_output([layer for layer in everything if not is_source(layer)])
            place = _last_with_filters(whole)
            *body, last = needed_for(whole[: place + 1], whole[place].top)
            read = read_from_outside([*body, last])
            require(len(read) == 1, f"the classifier depends on the inputs {read}; it must depend on one image")
            (self.image,) = read
            self.source = next(
                (each for each in everything if is_source(each) and self.image in each.top), LayerParameter()
            )
            given = inputs.get(self.image)
            self.shape = tuple(given[1:]) if given else self._image_shape([*body, last], weights)
            original = self._built([*body, last])
            goes_on = any(len(each.bottom) > 1 or Trait.NORMALISING in traits_of(each) for each in whole[place + 1 :])
            is_embedding = goes_on and not self.ends_in_scores
            self.replaced: str | None = last.name
            self.constants = _constants(whole, weights)
            if is_embedding or keep in ("all", len(weighted_layers(body, original.params.keys() - self.constants)) + 1):
                body, self.replaced, original = whole, None, self._built(whole)
        self.blob_counts = {name: len(blobs) for name, blobs in original.params.items() if name not in self.constants}
        self.groups = weighted_layers(body, self.blob_counts)
        require(
            self.groups,
            f'{file.source}: the classifier, "{last.name}", is the only weighted layer; to keep it, pass --keep all',
        )
        self.old_outputs = original.blobs[(last if self.replaced else body[-1]).top[0]].shape[1:]
        self.scores = unused_name(f"{self.replaced or 'classifier'}_finetuned", everything)
        bottom = last.bottom[:1] if self.replaced else body[-1].top[:1]
        classifier = LayerParameter(name=self.scores, type="InnerProduct", bottom=bottom, top=[self.scores])
        classifier.inner_product_param.num_output = classes
        if body and Trait.SLIDING in traits_of(last) and math.prod(self.old_outputs[1:]) > 1:
            body = _pooled(body, classifier)
        self.layers = [*body, classifier]
        self.features = classifier.bottom[0]
        self.label, self.probabilities = (unused_name(name, self.layers) for name in ("label", "prob"))

    def _built(self, layers: Layers) -> Net:
        """A net of the layers, after making them fit for both phases and any batch size."""
        for layer in layers:
            _forget_phase(layer)
        net = Net(assemble(self.name, {self.image: (1, *self.shape)}, layers), TEST, observable=False)
        name_apart(layers, net)
        for layer in layers:
            sizes = layer.reshape_param.shape.dim
            if sizes[:1] == [1] and not layer.reshape_param.axis and net.blobs[layer.bottom[0]].shape[:1] == (1,):
                sizes[0] = 0  # converters write a batch of one into their Reshape layers
        return net

    def _image_shape(self, layers: Layers, weights: PathLike) -> Shape:
        """The shape that the settings imply, so that a training net's data need not exist, or else the data's."""
        source, crop = self.source, self.source.transform_param.crop_size
        listed = source.image_data_param
        size = (crop, crop) if crop else (listed.new_height, listed.new_width)
        first = next((each for each in layers if has_filters(each)), layers[0])
        if all(size) and first.type == "Convolution":
            for stored in read_weights(weights):
                if stored.name == first.name and stored.blobs and stored.blobs[0].values.ndim == 4:
                    return (stored.blobs[0].values.shape[1] * first.convolution_param.group, *size)
        try:
            require(source.top, "no layer makes it")
            return Net(NetParameter(layer=[source]), TEST).blobs[self.image].shape[1:]
        except CaffeError as error:
            raise CaffeError(
                f'the size of "{self.image}" is unknown ({error}). Give it, as in --input {self.image}=1,3,224,224'
            ) from None

    def describe(self) -> str:
        """What becomes of the net's end, for the user to check."""
        new = f'"{self.scores}", with {self.layers[-1].inner_product_param.num_output} classes'
        if not self.replaced:
            return f'Keeping every layer, up to "{self.groups[-1][0]}", and adding {new}.'
        doubt = "" if self.ends_in_scores else " If it is an embedding and no classifier, pass --keep all."
        return f'Replacing "{self.replaced}", which has {self.old_outputs[0]} outputs, by {new}.{doubt}'

    def names(self, count: int) -> list[str]:
        """The names of the first `count` weighted layers, and of their companions."""
        return [name for group in self.groups[:count] for name in group]

    def for_training(self, keep: int, frozen: int, keeps_statistics: bool = False) -> Layers:
        """The layers, each frozen or set to learn, and the loss. `keeps_statistics` is about the kept layers."""
        layers, kept, fixed = copy.deepcopy(self.layers), set(self.names(keep)), set(self.names(frozen))
        for layer in layers[:-1]:
            if layer.name in fixed:
                freeze(layer, self.blob_counts[layer.name])
            elif layer.name in self.blob_counts:
                _let_learn(layer, self.blob_counts[layer.name])
                if layer.name not in kept:
                    _start_afresh(layer)
                elif keeps_statistics:
                    fix_statistics(layer)
        loss = unused_name("loss", layers)
        return [
            *layers,
            LayerParameter(name=loss, type="SoftmaxWithLoss", bottom=[self.scores, self.label], top=[loss]),
        ]

    def for_deploying(self) -> Layers:
        name = self.probabilities
        return [*self.layers, LayerParameter(name=name, type="Softmax", bottom=[self.scores], top=[name])]


def _up_to_output(layers: Layers) -> tuple[Layers, bool]:
    """All that the last loss or softmax reads, and True. For a net with neither, all that its last layer needs."""
    ends = [index for index, layer in enumerate(layers) if traits_of(layer) & (Trait.PROBABILITIES | Trait.LOSS)]
    if ends:
        return needed_for(layers[: ends[-1]], layers[ends[-1]].bottom[:1]), True
    return needed_for(layers, [top for layer in layers[-1:] for top in layer.top]), False


def _last_with_filters(layers: Layers) -> int:
    places = [index for index, layer in enumerate(layers) if has_filters(layer)]
    for layer in layers[max(places, default=-1) + 1 :]:  # one that declares nothing may be the classifier
        remedy = "and add Trait.WEIGHTED if it is the classifier"
        require(traits_of(layer) & GEOMETRY, f'layer "{layer.name}": {missing_geometry(layer)}, {remedy}')
    require(places, "the net has no classifier to replace: no InnerProduct or Convolution leads to its output")
    return places[-1]


def _constants(layers: Layers, weights: PathLike) -> set[str]:
    """Layers whose fixed filters stand for an operation, such as a shuffle or an upsampling, and were never learned."""
    fixed = {
        layer.name: traits_of(layer)
        for layer in layers
        if Trait.WEIGHTED in traits_of(layer) and layer.param and not any(spec.lr_mult for spec in layer.param)
    }
    stored = [each for each in read_weights(weights) if each.name in fixed and each.blobs] if fixed else []

    def has_two_values(values: Array) -> bool:
        return bool(((values == values.min()) | (values == values.max())).all())

    return {
        each.name for each in stored if Trait.TRANSPOSED in fixed[each.name] or has_two_values(each.blobs[0].values)
    }


def _forget_phase(layer: LayerParameter) -> None:
    """One list of layers serves for training and for deploying."""
    layer.ClearField("phase")
    layer.ClearField("loss_weight")
    if layer.type == "BatchNorm" and not layer.batch_norm_param.use_global_stats:
        layer.batch_norm_param.ClearField("use_global_stats")


def _pooled(body: Layers, classifier: LayerParameter) -> Layers:
    """For a net that scores each position and then averages: average first, before a last Dropout.

    The features are then a vector, and no ReLU on the scores can silence a class for good.
    """
    body, dropouts = (body[:-1], body[-1:]) if body[-1].type == "Dropout" else (body, [])
    name = unused_name("pool_finetuned", body)
    pool = LayerParameter(name=name, type="Pooling", bottom=[*dropouts, classifier][0].bottom, top=[name])
    pool.pooling_param.MergeFrom(PoolingParameter(pool=PoolingParameter.AVE, global_pooling=True))
    for dropout in dropouts:
        dropout.bottom[0] = dropout.top[0] = name
    classifier.bottom[0] = name
    return [*body, pool, *dropouts]


def _let_learn(layer: LayerParameter, blob_count: int) -> None:
    if layer.type == "BatchNorm":
        layer.batch_norm_param.ClearField("use_global_stats")
        layer.batch_norm_param.moving_average_fraction = STATISTICS_DECAY
        if blob_count <= 3:  # statistics alone
            return
    elif layer.type == "BN" and not BN.is_segnets(layer):
        layer.bn_param.ClearField("frozen")
        layer.bn_param.momentum = STATISTICS_DECAY
    while len(layer.param) < blob_count:
        layer.param.add()
    for spec in layer.param:
        spec.lr_mult = 1


def _start_afresh(layer: LayerParameter) -> None:
    """Most deploy files name no fillers. Equal weights would stay alike, and a scale of 0 would let nothing through."""
    filters, scales = [], []
    if settings := settings_with(layer, "weight_filler"):
        filters.append(settings.weight_filler)
    if layer.type == "DenseBlock":
        filters.append(layer.denseblock_param.Filter_Filler)
        scales.append(layer.denseblock_param.BN_Scaler_Filler)
    elif layer.type == "BN":
        scales.append(layer.bn_param.scale_filler if BN.is_segnets(layer) else layer.bn_param.slope_filler)
    for filler in filters:
        if filler.type == "constant":
            filler.CopyFrom(FillerParameter(type="msra"))
    for filler in scales:
        if filler.type == "constant" and not filler.value:
            filler.value = 1


def fixed_prefix(layers: Layers, learning: set[str]) -> int:
    """How many layers from the start give the same result for an image in every epoch."""

    def varies(layer: LayerParameter) -> bool:
        traits = traits_of(layer)
        is_fixed = traits & GEOMETRY and not traits & (Trait.RANDOM | Trait.OPAQUE)
        return layer.name in learning or not layer.bottom or not is_fixed

    return next(index for index, layer in enumerate(layers) if varies(layer))
