"""Convert an ONNX model to deploy.prototxt and weights.caffemodel. Needs the "onnx" extra.

The net uses only the layers of BVLC Caffe 1.0 wherever they can express it, and any other layer is
named. If ONNX Runtime is installed, the result is first checked against it, at several sizes.

Example:
  caffelite import mobilenet.onnx mobilenet
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.cli.net_flags import add_input_flag
from caffelite.cli.terminal import notices_only
from caffelite.onnx import import_onnx
from caffelite.support.escaping import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx", help="the model to convert")
    parser.add_argument("folder", metavar="DIR", help="the folder to write the two files into")
    add_input_flag(parser)
    parser.add_argument(
        "--fork_layers",
        action="store_true",
        help="use one layer of a fork, such as ReLU6 or ShuffleChannel, in place of several of BVLC's",
    )
    parser.add_argument("--verify", action="store_true", default=True, help="on by default; --noverify skips the check")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    with notices_only():
        result = import_onnx(
            args.model,
            args.folder,
            inputs=dict(args.input),
            fork_layers=args.fork_layers,
            verify=args.verify,
            force=args.force,
        )
    print(printable(f"Wrote {result.model} and {result.weights}."))
    if result.fork_layers:
        print(f"BVLC Caffe 1.0 lacks these layers or settings of the net: {', '.join(result.fork_layers)}.")
    else:
        print("The net uses only the layers of BVLC Caffe 1.0.")
    if result.difference is None:
        print(f"It is unchecked.{' To check it: pip install onnxruntime' * args.verify}")
    else:
        print(f"ONNX Runtime agrees within {result.difference:.1e} of the outputs' scale.", *result.limits, sep="\n")
