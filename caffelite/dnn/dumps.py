"""A net as text: for Graphviz, and in the form of ONNX's text format that Netron opens."""

from __future__ import annotations

from collections.abc import Sequence

from google.protobuf.text_encoding import CEscape

from caffelite.dnn.custom import settings_of
from caffelite.dnn.graph import Graph
from caffelite.dnn.measures import Measure
from caffelite.support.escaping import printable


def _dot_text(text: str) -> str:
    return printable(text, keep="").replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def as_dot(graph: Graph, measures: Sequence[Measure]) -> str:
    lines, writers = [], {}
    for index, (name, blob) in enumerate(zip([*graph.inputs, *graph.input_blobs], graph.input_blobs)):
        writers[blob] = f"input{index}"
        lines.append(f'input{index} [label="{_dot_text(name)}"]')
    for number, layer in enumerate(graph.layers, 1):
        rows = [layer.name, layer.node.type, *(f"{k}: {v}" for k, v in settings_of(layer.node.message).items())]
        rows += [f"output: {' x '.join(map(str, shape))}" for shape in measures[number].outputs]
        label = "\\n".join(map(_dot_text, rows))
        lines.append(f'layer{number} [label="{label}" shape=box]')
        lines += [f"{writers[blob]} -> layer{number}" for blob in layer.bottoms]
        writers.update(dict.fromkeys(layer.tops, f"layer{number}"))
    return "digraph G {\n" + "".join(f"\t{line}\n" for line in lines) + "}\n"


def _field(name: str, text: object) -> str:
    return f'{name}: "{CEscape(str(text).encode(), as_utf8=False)}"'


def as_pbtxt(graph: Graph, measures: Sequence[Measure]) -> str:
    lines = []
    for name, shape in zip(graph.input_blobs, measures[0].outputs):
        sizes = " ".join(f"dim {{ dim_value: {size} }}" for size in shape)
        lines.append(
            f"input {{ {_field('name', name)} type {{ tensor_type {{ elem_type: 1 shape {{ {sizes} }} }} }} }}"
        )
    for layer in graph.layers:
        fields = [*(_field("input", name) for name in layer.bottoms), *(_field("output", name) for name in layer.tops)]
        fields += [_field("name", layer.name), _field("op_type", layer.node.type)]
        for name, value in settings_of(layer.node.message).items():
            fields.append(f"attribute {{ {_field('name', name)} type: STRING {_field('s', value)} }}")
        lines.append(f"node {{ {' '.join(fields)} }}")
    return 'producer_name: "caffelite"\ngraph {\n' + "".join(f"  {line}\n" for line in lines) + "}\n"
