"""Nets as Graphviz drawings: a box for each layer, with the layers that work in place on its top stacked under it."""

from __future__ import annotations

import html
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffelite.errors import CaffeError, import_extra, require
from caffelite.formats.atomic import atomic_path
from caffelite.formats.prototxt import net_from_message
from caffelite.formats.text import PathLike
from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, Phase, PoolingParameter
from caffelite.reports.style import INK, MUTED

RANK_DIRECTIONS = ("LR", "TB", "BT", "RL")
FONT = "Helvetica,Arial,sans-serif"
LONGEST_NAME = 120

# The first family with one of its words in a layer's type gives the colour.
_FAMILIES = {
    "#FBD0D9": ("Loss", "Accuracy"),
    "#E4E7EB": ("Data", "Input"),
    "#BFDDF5": ("Convolution", "Deconvolution"),
    "#FDE0B2": ("Pooling", "SPP"),
    "#DDD0F3": ("InnerProduct", "Embed", "LSTM", "RNN"),
    "#C8ECE9": ("Norm", "LRN", "MVN", "Scale", "Bias"),
    "#D5EDC5": ("ReLU", "ELU", "Sigmoid", "TanH", "Swish", "Clip", "Dropout", "Softmax"),
}
_OTHER_FAMILY = "#F6F1D5"


def choose_color_by_layertype(layertype: str) -> str:
    return next((fill for fill, words in _FAMILIES.items() if any(word in layertype for word in words)), _OTHER_FAMILY)


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in PoolingParameter.PoolMethod.items()}


def _sizes(settings: Any, name: str) -> list[int]:
    """A kernel size, stride or padding, however the file spells it. Empty if it does not."""
    given = {field.name: value for field, value in settings.ListFields()}
    sides = [f"{name.removesuffix('_size')}_{side}" for side in "hw"]
    if given.keys() & sides:
        return [getattr(settings, side) for side in sides]
    value = given.get(name, [])
    return [value] if isinstance(value, int) else list(value)


def _window(settings: Any) -> list[str]:
    kernel = _sizes(settings, "kernel_size")
    words = ["×".join(map(str, kernel * 2 if len(kernel) == 1 else kernel))] if kernel else []
    for name, usual in (("stride", 1), ("pad", 0), ("dilation", 1), ("group", 1)):
        if set(sizes := _sizes(settings, name)) - {usual}:
            words.append(f"{name} {'×'.join(map(str, sizes))}")
    return words


def _settings(layer: LayerParameter) -> list[str]:
    if layer.HasField("convolution_param"):
        return _window(layer.convolution_param)
    if layer.type == "Pooling" or layer.HasField("pooling_param"):
        pooling = layer.pooling_param
        method = get_pooling_types_dict()[pooling.pool].lower()
        return [f"global {method}"] if pooling.global_pooling else [method, *_window(pooling)]
    if layer.type == "Eltwise":
        return [layer.eltwise_param.EltwiseOp.Name(layer.eltwise_param.operation).lower()]
    if layer.type == "Dropout":
        return [f"{layer.dropout_param.dropout_ratio:g}"]
    if layer.type == "Input":
        return ["×".join(map(str, shape.dim)) for shape in layer.input_param.shape]
    if layer.type == "Python":
        return [layer.python_param.layer]
    return []


def _phases(layer: LayerParameter) -> frozenset[int]:
    """The phases that have the layer, at some level and stage."""
    both = frozenset((TRAIN, TEST))
    require(not (layer.include and layer.exclude), f'layer "{layer.name}" has include and exclude rules; keep one kind')
    if layer.include:
        return frozenset().union(*({rule.phase} if rule.HasField("phase") else both for rule in layer.include))
    return both - {rule.phase for rule in layer.exclude if [field.name for field, _ in rule.ListFields()] == ["phase"]}


def _text(words: str) -> str:
    """Text for an HTML-like label, in which Graphviz would act on tags, entities and backslashes."""
    words = words if len(words) <= LONGEST_NAME else f"{words[:LONGEST_NAME]}…"
    visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)
    return html.escape(visible.replace("\\", "\\\\")) or " "


def get_edge_label(layer: LayerParameter) -> str:
    """The number of outputs or the batch size, for a layer that states one."""
    for _, settings in layer.ListFields():
        if getattr(settings, "num_output", 0):
            return str(settings.num_output)
        if getattr(settings, "batch_size", 0):
            return f"batch {settings.batch_size}"
    return ""


def get_layer_label(layer: LayerParameter, rankdir: str, display_lrm: bool = False) -> str:
    """A layer's name, type and main settings, as lines of plain text. Upright drawings have room for longer lines."""
    details = [layer.type, ", ".join(_settings(layer))]
    if len(phases := _phases(layer)) == 1:
        details.append(f"{Phase.Name(*phases)} only")
    if display_lrm and layer.param:
        details.append("lr_mult " + ", ".join(f"{param.lr_mult:g}" for param in layer.param))
    lines = [detail.replace("\n", "\\n") for detail in details if detail]
    return "\n".join([layer.name.replace("\n", "\\n"), *([" · ".join(lines)] if rankdir in ("TB", "BT") else lines)])


@dataclass(eq=False)
class _Box:
    node: str
    layers: list[LayerParameter]
    phases: frozenset[int]
    read: bool = False

    def label(self, rankdir: str, display_lrm: bool) -> str:
        rows: list[str] = []
        for layer in self.layers:
            name, *details = get_layer_label(layer, rankdir if not rows else "TB", display_lrm).split("\n")
            small = [f'<font point-size="9">{_text(detail)}</font>' for detail in details]
            text = " ".join([_text(name), *small]) if rows else "<br/>".join([f"<b>{_text(name)}</b>", *small])
            rows.append(f'<tr><td bgcolor="{choose_color_by_layertype(layer.type)}">{text}</td></tr>')
        frame = f'border="0" cellborder="1" cellspacing="0" cellpadding="5" color="{MUTED}"'
        return f"<<table {frame}>{''.join(rows)}</table>>"


def _connect(layers: list[LayerParameter]) -> tuple[list[_Box], list[tuple[_Box, str, _Box | None]]]:
    """The boxes, and each blob's way from a writer to a reader, or to None if it is an output."""
    boxes: list[_Box] = []
    edges: list[tuple[_Box, str, _Box | None]] = []
    writers: dict[str, list[_Box]] = defaultdict(list)
    for layer in layers:
        phases = _phases(layer)
        sources = [(box, blob) for blob in layer.bottom for box in writers[blob] if box.phases & phases]
        if len(sources) == 1 and layer.top == layer.bottom == sources[0][0].layers[0].top:
            below = sources[0][0]
            if not below.read and phases <= below.phases:
                below.layers.append(layer)
                continue
        boxes.append(box := _Box(f"layer{len(boxes)}", [layer], phases))
        for source, blob in sources:
            source.read = True
            edges.append((source, blob, box))
        for blob in layer.top:
            replaced = phases if blob in layer.bottom else frozenset()
            writers[blob] = [*(writer for writer in writers[blob] if writer.phases - replaced), box]
    used = {(source, blob) for source, blob, _ in edges}
    return boxes, edges + [(box, blob, None) for box in boxes for blob in box.layers[0].top if (box, blob) not in used]


def get_pydot_graph(
    caffe_net: NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """The net as a `pydot.Dot`: of one phase, or of both. `display_lrm` adds the learning-rate multipliers."""
    pydot = import_extra("pydot", "draw", "Drawing a net")
    require(rankdir in RANK_DIRECTIONS, f'rankdir is "{rankdir}"; it must be one of {", ".join(RANK_DIRECTIONS)}')
    net = net_from_message(caffe_net, "the net").message
    boxes, edges = _connect([layer for layer in net.layer if phase is None or phase in _phases(layer)])
    require(boxes, "the net has no layer to draw")

    graph = pydot.Dot("net", graph_type="digraph", rankdir=rankdir, pad=0.2, nodesep=0.25, ranksep=0.3, fontname=FONT)
    if net.name:
        graph.set("label", f"<{_text(net.name)}>")
        graph.set("labelloc", "t")
    graph.set_node_defaults(shape="plain", fontname=f'"{FONT}"', fontsize=11, fontcolor=INK)
    graph.set_edge_defaults(color=MUTED, arrowsize=0.6, fontname=f'"{FONT}"', fontsize=9, fontcolor=MUTED)
    for box in boxes:
        graph.add_node(pydot.Node(box.node, label=box.label(rankdir, display_lrm)))
    for index, (source, blob, reader) in enumerate(edges):
        first = source.layers[0]
        words = [blob if reader and blob != first.name else "", get_edge_label(first) if label_edges else ""]
        if reader is None:
            outline = {"shape": "box", "style": "rounded", "color": MUTED, "height": 0.3}
            graph.add_node(pydot.Node(f"output{index}", label=f"<{_text(blob)}>", **outline))
        text = "<br/>".join(f" {_text(word)} " for word in words if word)
        label = {"label": f"<{text}>"} if text else {}
        graph.add_edge(pydot.Edge(source.node, reader.node if reader else f"output{index}", **label))
    return graph


def draw_net(
    caffe_net: NetParameter, rankdir: str, ext: str = "png", phase: int | None = None, display_lrm: bool = False
) -> bytes:
    """The drawing in one of Graphviz's formats, such as png, svg or pdf. "raw" gives its source, without Graphviz."""
    source = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm).to_string().encode()
    if ext == "raw":
        return source
    require(shutil.which("dot"), "Drawing a net needs Graphviz's dot program. Install graphviz, or write a .raw file.")
    result = subprocess.run(["dot", f"-T{ext}"], input=source, capture_output=True, check=False)
    if result.returncode:
        raise CaffeError(f"Graphviz could not draw the net: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def draw_net_to_file(
    caffe_net: NetParameter,
    filename: PathLike,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Save the drawing in the format that the file's extension names."""
    extension = Path(filename).suffix[1:].lower()
    require(extension, f"{filename}: the name needs an extension that gives the format, such as .png or .svg")
    picture = draw_net(caffe_net, rankdir, extension, phase, display_lrm)
    with atomic_path(filename) as temporary:
        temporary.write_bytes(picture)
