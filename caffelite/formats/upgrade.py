"""Bringing nets and solvers of Caffe's earlier formats to today's form."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import Message

from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.formats.normalisations import spell_out_normalisations
from caffelite.formats.vendors import spell_out_engines
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter, V0LayerParameter, V1LayerParameter
from caffelite.support.log import log

# V1 spells a type as today's in capitals with underscores. These do not follow from that by capitalising each word.
_V1_TYPES = {
    "NONE": "", "ABSVAL": "AbsVal", "ARGMAX": "ArgMax", "BNLL": "BNLL", "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output", "IM2COL": "Im2col", "LRN": "LRN", "MVN": "MVN", "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss", "TANH": "TanH", "RELU6": "ReLU6",
}  # fmt: skip
_V1_PARAM_LISTS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_DATA_SETTINGS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
    "ImageSegData": "image_data_param",
}

# Each V0 type's V1 type, and the V0 fields that move to that type's settings.
_V0_TYPES = {
    "conv": ("CONVOLUTION", "num_output biasterm weight_filler bias_filler pad kernelsize group stride"),
    "innerproduct": ("INNER_PRODUCT", "num_output biasterm weight_filler bias_filler"),
    "pool": ("POOLING", "pad kernelsize stride pool"),
    "dropout": ("DROPOUT", "dropout_ratio"),
    "lrn": ("LRN", "local_size alpha beta k"),
    "concat": ("CONCAT", "concat_dim"),
    "data": ("DATA", "source batchsize rand_skip"),
    "hdf5_data": ("HDF5_DATA", "source batchsize"),
    "images": ("IMAGE_DATA", "source batchsize rand_skip shuffle_images new_height new_width"),
    "window_data": (
        "WINDOW_DATA",
        "source batchsize det_fg_threshold det_bg_threshold det_fg_fraction det_context_pad det_crop_mode",
    ),
    "infogain_loss": ("INFOGAIN_LOSS", "source"),
} | {
    name: (name.upper(), "")
    for name in (
        "accuracy", "bnll", "euclidean_loss", "flatten", "hdf5_output", "im2col", "multinomial_logistic_loss", "relu",
        "sigmoid", "softmax", "softmax_loss", "split", "tanh",
    )
}  # fmt: skip
_V0_RENAMED = {
    "biasterm": "bias_term", "kernelsize": "kernel_size", "meanfile": "mean_file", "batchsize": "batch_size",
    "cropsize": "crop_size", "shuffle_images": "shuffle",
}  # fmt: skip

_SOLVER_TYPES = {name.upper(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")}


def upgrade_net(net: NetParameter, places: list[str], input_place: str) -> list[str]:
    """Upgrade in place. Takes the place of each old layer, and returns that of each new one."""
    if net.layers:
        if net.layer:
            raise CaffeError(f'{places[0]}: the net has both "layer" and the older "layers" blocks; use one form')
        places = _upgrade_old_layers(net, places)
    with located(input_place):
        if _add_input_layer(net):
            places = [input_place, *places]
    spell_out_engines(net)
    spell_out_normalisations(net)
    for layer in net.layer:
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for spec in layer.param:  # statistics are never learned, whatever an old file says
                spec.lr_mult = spec.decay_mult = 0
    for layer, place in zip(net.layer, places, strict=True):
        if (settings := layer.convolution_param).HasField("hole"):
            require(not settings.dilation, f'{place}: layer "{layer.name}" has both hole and dilation; keep one')
            settings.dilation.append(settings.hole)
            settings.ClearField("hole")
    return places


def upgrade_solver(solver: SolverParameter) -> None:
    if solver.HasField("solver_type"):
        require(not solver.HasField("type"), "the solver has both type and the older solver_type; keep only type")
        solver.type = _SOLVER_TYPES[SolverParameter.SolverType.Name(solver.solver_type)]
        solver.ClearField("solver_type")


def _assign(message: Message, name: str, value: Any) -> None:
    """Set a field of any sort; a single value joins a repeated field."""
    current = getattr(message, name)
    if isinstance(current, Message):
        current.CopyFrom(value)
    elif hasattr(current, "extend"):
        current.extend(value if hasattr(value, "extend") else [value])
    else:
        setattr(message, name, value)


def _upgrade_old_layers(net: NetParameter, places: list[str]) -> list[str]:
    kept = []
    paddings: dict[str, V1LayerParameter] = {}  # by the blob that they write
    for old, place in zip(net.layers, places, strict=True):
        with located(place):
            _absorb_padding(old, paddings)
            if old.layer.type == "padding":
                require(len(old.bottom) == len(old.top) == 1, "a padding layer has one bottom and one top")
                paddings[old.top[0]] = old
            else:
                _from_v1(_from_v0(old, place) if old.HasField("layer") else old, net.layer.add())
                kept.append(place)
    net.ClearField("layers")
    return kept


def _absorb_padding(old: V1LayerParameter, paddings: dict[str, V1LayerParameter]) -> None:
    for padding in [paddings[bottom] for bottom in old.bottom if bottom in paddings]:
        require(
            old.layer.type in ("conv", "pool") and len(old.bottom) == 1,
            f'only a conv or pool layer with one bottom can read the padding layer "{padding.layer.name}"',
        )
        old.layer.pad, old.bottom[0] = padding.layer.pad, padding.bottom[0]
    for top in old.top:
        paddings.pop(top, None)


def _from_v0(connection: V1LayerParameter, place: str) -> V1LayerParameter:
    old: V0LayerParameter = connection.layer
    if old.type not in _V0_TYPES:
        raise CaffeError(f'"{old.type}" is not a layer type of the oldest format.{suggestion(old.type, _V0_TYPES)}')
    v1_type, settings = _V0_TYPES[old.type]
    new = V1LayerParameter(bottom=connection.bottom, top=connection.top, type=v1_type)
    for field, value in old.ListFields():
        name = _V0_RENAMED.get(field.name, field.name.removeprefix("det_"))
        if field.name in settings.split():
            _assign(getattr(new, f"{v1_type.lower()}_param"), name, value)
        elif name in _TRANSFORM_FIELDS:
            _assign(new.transform_param, name, value)
        elif name in ("name", "blobs", "blobs_lr", "weight_decay", f"{old.type}_param"):
            _assign(new, name, value)
        elif name != "type":
            log.warning(f"{place}: {field.name} has no effect in a layer of type {old.type}")
    return new


def _from_v1(old: V1LayerParameter, new: LayerParameter) -> None:
    for field, value in old.ListFields():
        if field.name == "type":
            name = V1LayerParameter.LayerType.Name(value)
            new.type = _V1_TYPES.get(name, name.title().replace("_", ""))
        elif field.name in _V1_PARAM_LISTS:
            for index, item in enumerate(value):
                spec = new.param[index] if index < len(new.param) else new.param.add()
                setattr(spec, _V1_PARAM_LISTS[field.name], item)
        else:
            _assign(new, field.name, value)
    if new.type == "Crop":  # BVLC's came after this format, so it is the one that lines its bottoms up by itself
        new.fork = "hed"
    if new.type in _DATA_SETTINGS:
        settings = getattr(new, _DATA_SETTINGS[new.type])
        for name in filter(settings.HasField, _TRANSFORM_FIELDS):
            _assign(new.transform_param, name, getattr(settings, name))
            settings.ClearField(name)


def _add_input_layer(net: NetParameter) -> bool:
    layer = LayerParameter(name="input", type="Input", top=net.input)
    count = len(net.input)
    if net.input_shape:
        require(len(net.input_shape) >= count, f"{count} inputs need as many input_shape blocks")
        layer.input_param.shape.extend(net.input_shape[:count])
    elif net.input_dim:
        require(
            len(net.input_dim) >= 4 * count,
            f"each input needs 4 input_dim lines, so {4 * count} here, not {len(net.input_dim)}; "
            "for other ranks write input_shape { dim: ... }",
        )
        if len(net.input_dim) > 4 * count > 0:
            log.warning(f"Only the first {4 * count} input_dim lines count; for other ranks write input_shape")
        for start in range(0, 4 * count, 4):
            layer.input_param.shape.add(dim=net.input_dim[start : start + 4])
    elif count:
        # Caffe drops inputs that have no shape. OpenCV keeps them, and its users' files count on that.
        made = {top for other in net.layer for top in set(other.top).difference(other.bottom)}
        layer.top[:] = [name for name in net.input if name not in made]
    net.ClearField("input")
    net.ClearField("input_shape")
    net.ClearField("input_dim")
    if layer.top:
        net.layer.insert(0, layer)
    return bool(layer.top)
