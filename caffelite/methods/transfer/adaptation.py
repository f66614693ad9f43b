"""A trained net's definition, with a new classifier in place of its own."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence

from caffelite.blob import Shape
from caffelite.errors import CaffeError, located, require
from caffelite.formats.prototxt import NetFile
from caffelite.formats.text import PathLike
from caffelite.formats.weights import read_weights
from caffelite.layers import traits_of
from caffelite.layers.settings import settings_with
from caffelite.layers.traits import GEOMETRY, Trait, missing_geometry
from caffelite.methods.surgery import (
    Layers,
    assemble,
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
from caffelite.proto.caffe_pb2 import TEST, LayerParameter, NetParameter, NetState, PoolingParameter

KEPT_RATE = 0.1  # of the learning rate, for layers that start from trained weights


class Adaptation:
    """The layers from the image to the new scores."""

    def __init__(
        self, file: NetFile, state: NetState, weights: PathLike, inputs: Mapping[str, Sequence[int]], classes: int
    ) -> None:
        everything = layers_in(file, state)
        self.name = file.message.name
        with located(file.source):
            *body, old = _up_to_classifier([layer for layer in everything if not is_source(layer)])
            read = read_from_outside([*body, old])
            require(len(read) == 1, f"the classifier depends on the inputs {read}; it must depend on one image")
            (self.image,) = read
            self.source = next(
                (each for each in everything if is_source(each) and self.image in each.top), LayerParameter()
            )
            given = inputs.get(self.image)
            self.shape = tuple(given[1:]) if given else self._image_shape([*body, old], weights)
            for layer in body:
                _forget_phase(layer)
            original = Net(assemble(self.name, {self.image: (1, *self.shape)}, [*body, old]), TEST, observable=False)
        name_apart(body, original)
        self.groups = weighted_layers(body, original.params)
        require(
            self.groups, f'{file.source}: the classifier, "{old.name}", is the only weighted layer, so none can be kept'
        )
        self.blob_counts = {name: len(blobs) for name, blobs in original.params.items()}
        self.scores = unused_name(f"{old.name}_finetuned", everything)
        classifier = LayerParameter(name=self.scores, type="InnerProduct", bottom=old.bottom, top=[self.scores])
        classifier.inner_product_param.num_output = classes
        if Trait.SLIDING in traits_of(old) and math.prod(original.blobs[old.top[0]].shape[2:]) > 1:
            body = _pooled(body, classifier)
        self.layers = [*body, classifier]
        self.label, self.probabilities = (unused_name(name, self.layers) for name in ("label", "prob"))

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

    def names(self, count: int) -> list[str]:
        """The names of the first `count` weighted layers, and of their companions."""
        return [name for group in self.groups[:count] for name in group]

    def for_training(self, keep: int, frozen: int) -> Layers:
        """The layers with the rates and fillers that their part in the training needs, and the loss."""
        layers, kept, fixed = copy.deepcopy(self.layers), set(self.names(keep)), set(self.names(frozen))
        for layer in layers[:-1]:
            if layer.name in fixed:
                freeze(layer, self.blob_counts[layer.name])
            elif layer.name in self.blob_counts:
                _let_learn(layer, self.blob_counts[layer.name], layer.name in kept)
        loss = unused_name("loss", layers)
        return [
            *layers,
            LayerParameter(name=loss, type="SoftmaxWithLoss", bottom=[self.scores, self.label], top=[loss]),
        ]

    def for_deploying(self) -> Layers:
        name = self.probabilities
        return [*self.layers, LayerParameter(name=name, type="Softmax", bottom=[self.scores], top=[name])]


def _up_to_classifier(layers: Layers) -> Layers:
    """The classifier and all that it needs. It is the last layer with filters before the last loss or softmax."""
    ends = [layer.bottom[:1] for layer in layers if traits_of(layer) & (Trait.PROBABILITIES | Trait.LOSS)]
    needed = needed_for(layers, ends[-1] if ends else [top for layer in layers[-1:] for top in layer.top])
    places = [index for index, layer in enumerate(needed) if has_filters(layer)]
    for layer in needed[max(places, default=-1) + 1 :]:  # one that declares nothing may be the classifier
        remedy = "and add Trait.WEIGHTED if it is the classifier"
        require(traits_of(layer) & GEOMETRY, f'layer "{layer.name}": {missing_geometry(layer)}, {remedy}')
    require(places, "the net has no classifier to replace: no InnerProduct or Convolution leads to its output")
    return needed_for(needed[: places[-1] + 1], needed[places[-1]].top)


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


def _let_learn(layer: LayerParameter, blob_count: int, is_kept: bool) -> None:
    if layer.type == "BatchNorm":
        if not is_kept:
            layer.batch_norm_param.ClearField("use_global_stats")
        if blob_count <= 3:  # statistics alone
            return
    if layer.type == "BN" and not is_kept:
        layer.bn_param.ClearField("frozen")
    while len(layer.param) < blob_count:
        layer.param.add()
    for spec in layer.param:
        spec.lr_mult = (spec.lr_mult or 1) * (KEPT_RATE if is_kept else 1)
    settings = settings_with(layer, "weight_filler") if Trait.WEIGHTED in traits_of(layer) else None
    if not is_kept and settings and not settings.HasField("weight_filler"):
        settings.weight_filler.type = "msra"  # most deploy files name no filler, and zeros would never learn


def fixed_prefix(layers: Layers, learning: set[str]) -> int:
    """How many layers from the start give the same result for an image in every epoch."""

    def varies(layer: LayerParameter) -> bool:
        traits = traits_of(layer)
        is_fixed = traits & GEOMETRY and not traits & (Trait.RANDOM | Trait.OPAQUE)
        return layer.name in learning or not layer.bottom or not is_fixed

    return next(index for index, layer in enumerate(layers) if varies(layer))
