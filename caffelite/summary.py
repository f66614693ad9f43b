"""Each layer's shapes, parameters, FLOPs and memory, found without running the net and without its data."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from caffelite.blob import Blob, BlobVec, Shape, checked_shape
from caffelite.errors import CaffeError, located
from caffelite.formats.prototxt import NetFile
from caffelite.formats.text import PathLike
from caffelite.graph.phases import is_included, net_state
from caffelite.graph.wiring import LayerInstance, Wiring
from caffelite.layers import layer_class, traits_of
from caffelite.layers.base import EagerLayer
from caffelite.layers.settings import settings_with
from caffelite.layers.traits import Trait
from caffelite.net import net_file
from caffelite.proto.caffe_pb2 import TEST, BlobShape, LayerParameter, NetParameter
from caffelite.support.log import log


@dataclass(frozen=True)
class LayerSummary:
    name: str
    type: str
    tops: dict[str, Shape]
    parameters: int  # shared ones count where they first appear
    flops: int  # of a forward pass over the batch, in products; a multiply-add is two
    memory: int  # bytes of its parameters, and of those tops that have values of their own


def summarize(
    model: PathLike | NetParameter | NetFile,
    phase: int = TEST,
    level: int | None = None,
    stages: Sequence[str] | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    fork: str | None = None,
) -> list[LayerSummary]:
    """The file's own layers, without automatic splits. `inputs` gives shapes to inputs and to data layers' tops."""
    file, inputs = copy.deepcopy(net_file(model, fork)), inputs or {}
    state, types = net_state(file.message, phase, level, stages), {}
    for layer, line in zip(file.message.layer, file.places):
        with located(f'{line}: layer "{layer.name}"'):
            if layer.top and not layer.bottom and is_included(layer, state) and _reads_data(layer, inputs):
                layer.phase = layer.phase if layer.HasField("phase") else state.phase
                shapes = [BlobShape(dim=checked_shape(shape)) for shape in _source_shapes(layer, inputs)]
                types[layer.name], layer.type = layer.type, "Input"
                del layer.input_param.shape[:], layer.param[:]
                layer.input_param.shape.extend(shapes)
    written = {layer.name for layer in file.message.layer}
    return [
        _summary(
            instance,
            instance.message.type if instance.bottoms else types.get(instance.message.name, instance.message.type),
        )
        for instance in Wiring(file, state, inputs).instances
        if instance.message.type != "Split" or instance.message.name in written
    ]


def _summary(instance: LayerInstance, type_name: str) -> LayerSummary:
    parameters = sum(p.blob.count for p, blob in zip(instance.parameters, instance.layer.blobs) if p.blob is blob)
    values = sum(blob.count for blob in instance.tops if blob not in instance.bottoms and not blob.borrows)
    tops = dict(zip(instance.message.top, instance.first_shapes))
    return LayerSummary(
        instance.message.name, type_name, tops, parameters, instance.first_flops, 4 * (parameters + values)
    )


def _reads_data(layer: LayerParameter, inputs: Mapping[str, Sequence[int]]) -> bool:
    """Not every layer without bottoms does: some make constants, or show their weights."""
    return layer.type != "Input" and (layer.top[0] in inputs or Trait.SOURCE in traits_of(layer))


def _source_shapes(layer: LayerParameter, inputs: Mapping[str, Sequence[int]]) -> list[Sequence[int]]:
    """The shapes that were given, then those of the data itself, then those that the settings imply."""
    if all(name in inputs for name in layer.top):
        return [inputs[name] for name in layer.top]
    first = inputs.get(layer.top[0])
    try:
        shapes = _opened_shapes(layer)
    except (CaffeError, ImportError) as error:
        first = first or _implied_shape(layer, error)
        shapes = [first[:1]] * len(layer.top)
    shapes = [first, *([*first[:1], *shape[1:]] for shape in shapes[1:])] if first else shapes
    if first and layer.type == "AnnotatedData":  # its labels are one list of objects for the whole batch
        shapes = [first, (1, 1, first[0], 8)]
    return [inputs.get(name, shape) for name, shape in zip(layer.top, shapes)]


def _opened_shapes(layer: LayerParameter) -> list[Sequence[int]]:
    source, tops = layer_class(layer.type)(layer), BlobVec(Blob() for _ in layer.top)
    if not (isinstance(source, EagerLayer) and source.bottom_count[0] == 0 and len(tops) >= source.top_count[0]):
        raise CaffeError(f"{layer.type} cannot make these tops without a bottom")
    source.setup(BlobVec(), tops)
    source.reshape(BlobVec(), tops)
    return [top.shape for top in tops]


def _implied_shape(layer: LayerParameter, cause: Exception) -> Shape:
    transform, images = layer.transform_param, layer.image_data_param
    height = transform.crop_size or transform.crop_h or transform.resize_param.height or images.new_height
    width = transform.crop_size or transform.crop_w or transform.resize_param.width or images.new_width
    batch = (settings_with(layer, "batch_size") or layer.data_param).batch_size
    if not (batch and height and width):
        remedy = f"--input {layer.top[0]}={batch or 'N'},C,H,W"
        raise CaffeError(f"{str(cause).rstrip('.')}. To do without the data, give its shape: {remedy}") from None
    is_grey = transform.force_gray or not images.is_color
    shape = batch, 1 if is_grey else max(len(transform.mean_value), 3), height, width
    log.warning('The data of "%s" cannot be read, so its shape is taken to be %s.', layer.name, shape)
    return shape
