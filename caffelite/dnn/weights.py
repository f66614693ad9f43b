"""Fits layers to their stored weights. In OpenCV the weights decide, where Caffe demands that the prototxt agrees."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from google.protobuf.message import Message

from caffelite.blob import Shape
from caffelite.dnn.custom import CUSTOM
from caffelite.dnn.graph import Node
from caffelite.errors import CaffeError, require
from caffelite.formats.blobs import StoredBlob, array_to_blob
from caffelite.formats.weights import StoredLayer
from caffelite.graph.wiring import LayerInstance
from caffelite.layers import traits_of
from caffelite.layers.traits import Trait
from caffelite.support.log import log

_CHANNEL_WEIGHTS = ("BatchNorm", "BN", "Bias", "Normalize", "PReLU", "Scale")


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _takes_weights(node: Node) -> bool:
    return node.message.type in _CHANNEL_WEIGHTS or Trait.WEIGHTED in traits_of(node.message)


def hand_out(nodes: Sequence[Node], stored: Sequence[StoredLayer], source: str) -> None:
    """Give each node the stored layer of its name. Where layers share a name, those that take weights go in order."""
    waiting = defaultdict(list)
    for node in sorted(nodes, key=lambda node: not _takes_weights(node))[::-1]:
        waiting[node.message.name].append(node)
    for layer in stored:
        if layer.blobs and waiting[layer.name]:
            node = waiting[layer.name].pop()
            node.stored, node.stored_shapes = layer, [blob.values.shape for blob in layer.blobs]
            if layer.slots is None:
                _fit_settings(node, layer.blobs)
    for message in (node.message for node in nodes if node.message.type == "Normalize" and not node.stored):
        if not (message.HasField("normalize_param") or message.norm_param.HasField("scale_filler")):
            message.norm_param.scale_filler.value = 1  # OpenCV does without the scale
    wanted = [node.message.name for node in nodes if Trait.WEIGHTED in traits_of(node.message)]
    if wanted and not any(node.stored_shapes for node in nodes):
        offered = [layer.name for layer in stored if layer.blobs]
        raise CaffeError(
            f"{source} has weights for none of this net's layers. The net has {', '.join(wanted[:5])}; "
            f"the file has {', '.join(offered[:5]) or 'no weights'}."
        )


def _override(node: Node, settings: Message, name: str, value: int) -> None:
    if getattr(settings, name) != value:
        if settings.HasField(name):
            log.warning("%s: %s is %s, but the weights are for %s.", node.place, name, getattr(settings, name), value)
        setattr(settings, name, value)


def _fit_settings(node: Node, blobs: list[StoredBlob]) -> None:
    message, first = node.message, blobs[0].values
    for block in {"convolution_param", "inner_product_param"} & {field.name for field, _ in message.ListFields()}:
        for filler in ("weight_filler", "bias_filler"):  # which may be a fork's, and will never run
            getattr(message, block).ClearField(filler)
    if CUSTOM in message.type:  # only the file knows their shapes
        del message.blobs[:]
        message.blobs.extend(array_to_blob(blob.values) for blob in blobs)
    elif node.type in ("Convolution", "Deconvolution"):
        _override(node, message.convolution_param, "bias_term", len(blobs) > 1)
        if node.type == "Convolution" and first.ndim > 2:
            _override(node, message.convolution_param, "num_output", len(first))
        elif first.ndim > 2 and first.shape[1] and not message.convolution_param.HasField("group"):
            message.convolution_param.group = max(1, message.convolution_param.num_output // first.shape[1])
        del message.param[len(blobs) :]
    elif message.type in ("PReLU", "Normalize"):
        settings = message.prelu_param if message.type == "PReLU" else message.norm_param
        settings.channel_shared = first.size == 1
    elif message.type == "Scale" and len(message.bottom) == 1 and not message.scale_param.HasField("num_axes"):
        message.scale_param.num_axes = len(_squeezed(first.shape))
    elif message.type == "BatchNorm" and len(blobs) == 2:  # the statistics themselves, with no factor to divide by
        blobs.append(StoredBlob(np.ones(1, np.float32), legacy=False))


def fit_groups(instances: Mapping[Node, LayerInstance]) -> bool:
    """Give convolutions the groups that their weights and their bottoms imply. Returns whether any has changed."""
    changed = False
    # The first layer with weights is left out: there, too many channels mean a colour image for a net of grey ones.
    for node, instance in [(node, instance) for node, instance in instances.items() if instance.shapes][1:]:
        if node.stored and node.message.type == "Convolution":
            stored, needed = node.stored.blobs[0].values.shape, instance.shapes[0]
            if len(stored) == len(needed) and stored[1] and not node.message.convolution_param.HasField("group"):
                groups, rest = divmod(needed[1], stored[1])
                if groups > 1 and not rest and not needed[0] % groups:
                    node.message.convolution_param.group, changed = groups, True
    return changed


def _fits(stored: StoredBlob, shape: Shape, is_matrix: bool) -> bool:
    own = stored.values.shape
    if is_matrix and len(own) > 2 and own[0] == shape[0]:  # filters as large as the bottom
        return stored.values.size == shape[0] * shape[1]
    return stored.fits(shape) or (not len(own) == len(shape) > 1 and _squeezed(own) == _squeezed(shape))


def fitted(stored: StoredLayer, instance: LayerInstance, source: str) -> StoredLayer:
    """The weights in the shapes that the layer has."""
    shapes = instance.shapes
    needed = [shapes[slot] for slot in stored.slots if slot < len(shapes)] if stored.slots else shapes
    counts = f"{instance.place} has {len(shapes)} blobs, but {source} has {len(stored.blobs)} for it"
    require(len(needed) == len(stored.blobs), f"{counts}. Check that the two files are of one model.")
    for blob, shape in zip(stored.blobs, needed):
        if not _fits(blob, shape, instance.message.type == "InnerProduct" and len(shape) == 2):
            raise CaffeError(
                f"{instance.place}: the bottoms {[x.shape for x in instance.bottoms]} call for weights "
                f"of the shape {shape}, but {source} has {blob.values.shape}. Feed the size and the channels that the "
                "model was trained with, and check that the two files are of one model."
            )
    blobs = [
        replace(x, values=x.values.reshape(shape), legacy=False, diff=None) for x, shape in zip(stored.blobs, needed)
    ]
    return replace(stored, blobs=blobs)
