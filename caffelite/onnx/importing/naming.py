"""Names layers and blobs, lets layers work in place, and writes them as Caffe's messages."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from caffelite.blob import Array
from caffelite.net_spec import Function
from caffelite.onnx.importing.draft import Layer, Top
from caffelite.onnx.importing.tidying import PRODUCTS, readers
from caffelite.proto.caffe_pb2 import NetParameter

# Those of version 1.0 that converters use.
BVLC_LAYERS = (
    "AbsVal", "ArgMax", "BNLL", "BatchNorm", "BatchReindex", "Bias", "Concat", "Convolution", "Crop", "Deconvolution",
    "ELU", "Eltwise", "Embed", "Exp", "Flatten", "InnerProduct", "Input", "LRN", "LSTM", "Log", "PReLU", "Parameter",
    "Pooling", "Power", "RNN", "ReLU", "Reduction", "Reshape", "Scale", "Sigmoid", "Silence", "Slice", "Softmax",
    "Split", "TanH", "Threshold", "Tile",
)  # fmt: skip
IN_PLACE = ("BatchNorm", "Scale", "Bias", "ReLU", "PReLU", "Sigmoid", "TanH")  # Power's gradient would be wrong
SHORT_NAMES = {
    "Convolution": "conv",
    "Deconvolution": "deconv",
    "InnerProduct": "fc",
    "BatchNorm": "bn",
    "Pooling": "pool",
}


@dataclass
class Converted:
    message: NetParameter
    weights: list[list[Array]]  # for each layer

    @property
    def fork_layers(self) -> list[str]:
        kinds = {layer.type for layer in self.message.layer if layer.type not in BVLC_LAYERS}
        if any(layer.pooling_param.HasField("round_mode") for layer in self.message.layer):
            kinds.add("Pooling's round_mode")
        return sorted(kinds)


def _plain(name: str) -> str:
    return re.sub(r"[^\w./-]+", "_", name, flags=re.ASCII).strip("_./")


def scope_of(node: onnx.NodeProto) -> str:
    """The name that a node's layers go by, such as `layer1.0.conv2`, or nothing."""
    for own in node.metadata_props:
        if own.key == "pkg.torch.onnx.name_scopes":  # the modules that it lies in, and last its own name
            return _plain(["", "", *re.findall(r"'([^']*)'", own.value)][-2])
    if node.name.startswith("/"):  # as in /layer1/layer1.0/conv2/Conv
        parts = node.name.split("/")[1:-1]
        return _plain(".".join(a for a, b in zip(parts, [*parts[1:], ""]) if not b.startswith(f"{a}.")))
    name = re.sub(rf"(^node_.*|(^|/){re.escape(node.op_type)}_?\d*)$", "", node.name)
    weights = [own.removesuffix(".weight") for own in node.input if own.endswith(".weight")]
    return _plain(name or "".join(weights[:1]))


class _Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken, self.counts = set(taken), Counter[str]()

    def fresh(self, name: str, numbered: bool = False) -> str:
        unique = name
        while unique in self.taken or (numbered and unique == name):
            self.counts[name] += 1
            unique = f"{name}{self.counts[name]}" if numbered else f"{name}_{self.counts[name] + 1}"
        self.taken.add(unique)
        return unique


def _layer_names(layers: list[Layer], inputs: Mapping[str, Top]) -> dict[Layer, str]:
    """Of a module's layers, the first with weights or else the last has its name, and the others add their type."""
    pool, names = _Names(inputs), {top.layer: name for name, top in inputs.items()}
    for scope, members in itertools.groupby((own for own in layers if own not in names), lambda own: own.scope):
        group = list(members)
        main = next((own for own in group if own.learns), group[-1])
        for layer in group:
            kind = layer.role or SHORT_NAMES.get(layer.type, layer.type.lower())
            if scope:
                names[layer] = pool.fresh(scope if layer is main and not layer.role else f"{scope}/{kind}")
            else:
                names[layer] = pool.fresh(kind, numbered=True)
    return names


def _is_linear(layer: Layer) -> bool:
    if layer.type in ("Power", "Eltwise"):
        return layer.settings.keys().isdisjoint(("power", "operation"))
    return layer.type in ("BatchNorm", "Scale", "Bias") and len(layer.bottoms) == 1


def _may_overwrite(layer: Layer) -> bool:
    """Whether Caffe's gradients stay right in place: neither this layer nor the last may need what is overwritten."""
    if len(layer.bottoms) != 1:
        return False
    last, slope = layer.bottoms[0].layer, layer.settings.get("negative_slope", 0)
    works_in_place = layer.type in IN_PLACE and slope >= 0
    return works_in_place and (last.type in PRODUCTS or _is_linear(last))


def named(name: str, layers: list[Layer], inputs: Mapping[str, Top], outputs: Mapping[str, Top]) -> Converted:
    names, counts = _layer_names(layers, inputs), readers(layers, outputs.values())
    owners: dict[Top, Top] = {}  # the first top in each one's blob
    for layer in layers:
        in_place = _may_overwrite(layer) and counts[layer.bottoms[0]] == 1
        owners.update((top, owners[layer.bottoms[0]] if in_place else top) for top in layer.tops)
    blobs = {owners[top]: name for name, top in (*outputs.items(), *inputs.items())}
    pool, message = _Names(blobs.values()), NetParameter(name=_plain(name))
    for layer in layers:
        for slot, top in enumerate(layer.tops, 1):
            if owners[top] not in blobs:
                blobs[top] = pool.fresh(f"{names[layer]}_{slot}" if layer.tops[1:] else names[layer])
        bottoms, tops = ([blobs[owners[top]] for top in side] for side in (layer.bottoms, layer.tops))
        own = message.layer.add(name=names[layer], type=layer.type, bottom=bottoms, top=tops)
        settings = {key: value for key, value in layer.settings.items() if value is not None}
        Function(layer.type, (), settings).write_settings(own)
        for _ in () if layer.learns else layer.weights:
            own.param.add(lr_mult=0, decay_mult=0)
    return Converted(message, [[np.asarray(own, np.float32, order="C") for own in layer.weights] for layer in layers])
