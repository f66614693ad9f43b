"""Draw a net as a graph. Needs the "draw" extra and Graphviz.

Layers that work in place are stacked under the layer whose top they change. An arrow shows
its blob's name where that differs from the layer's, and the number of outputs.

Example:
  caffelite draw_net train_val.prototxt net.svg --rankdir TB --phase TRAIN
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.draw import RANK_DIRECTIONS, draw_net_to_file
from caffelite.formats.atomic import refuse_existing
from caffelite.formats.prototxt import read_net
from caffelite.proto.caffe_pb2 import TEST, TRAIN
from caffelite.support.escaping import printable

PHASES = {"ALL": None, "TRAIN": TRAIN, "TEST": TEST}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the net prototxt")
    parser.add_argument("output", help="the picture to write: .png, .svg, .pdf, or .raw for Graphviz's source")
    parser.add_argument("--rankdir", type=str.upper, choices=RANK_DIRECTIONS, default="LR", help="default LR")
    parser.add_argument("--phase", type=str.upper, choices=PHASES, default="ALL", help="layers to draw (default ALL)")
    parser.add_argument("--display_lrm", action="store_true", help="show the learning-rate multipliers")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    refuse_existing(args.output, args.force)
    draw_net_to_file(read_net(args.model).message, args.output, args.rankdir, PHASES[args.phase], args.display_lrm)
    print(printable(f"Wrote {args.output}"))
