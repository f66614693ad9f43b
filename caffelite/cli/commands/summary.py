"""List each layer's shape, parameters, FLOPs and memory. This needs neither weights nor a data set.

FLOPs are those of the products in one forward pass over the batch. Memory is that of parameters and tops as Caffe
keeps them; training needs about twice as much, and predicting less.

Example:
  caffelite summary fc6-fragment.prototxt --input pool5=10,256,6,6
"""

from __future__ import annotations

import argparse

from caffelite.cli.glog import warnings_only
from caffelite.cli.net_flags import add_input_flag, add_net_flags, add_phase_flag
from caffelite.cli.tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="NET", help="the net's prototxt")
    add_input_flag(parser)
    add_phase_flag(parser, "TEST")
    add_net_flags(parser, runs=False)


def run(args: argparse.Namespace) -> None:
    from caffelite.proto.caffe_pb2 import Phase
    from caffelite.summary import summarize

    with warnings_only(args):
        layers = summarize(args.model, Phase.Value(args.phase), args.level, args.stage, dict(args.input), args.fork)
    rows = [["Layer", "Type", "Top shape", "Parameters", "FLOPs", "Memory"]]
    for layer in layers:
        shapes = ", ".join(" x ".join(map(str, shape)) or "scalar" for shape in layer.tops.values())
        rows.append([layer.name, layer.type, shapes, *_amounts(layer.parameters, layer.flops, layer.memory)])
    totals = (sum(getattr(layer, field) for layer in layers) for field in ("parameters", "flops", "memory"))
    print("\n".join(format_table([*rows, ["Total", "", "", *_amounts(*totals)]], text_columns=3)))


def _amounts(parameters: int, flops: int, memory: int) -> list[str]:
    return [
        f"{parameters:,}" if parameters else "",
        _scaled(flops, 1000, ["", "K", "M", "G", "T"]),
        _scaled(memory, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]),
    ]


def _scaled(amount: int, base: int, units: list[str]) -> str:
    power = sum(amount >= base**power for power in range(1, len(units)))
    return f"{amount / base**power:.{bool(power):d}f} {units[power]}".strip() if amount else ""
