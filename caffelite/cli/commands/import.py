"""Convert an ONNX model to deploy.prototxt and weights.caffemodel. Needs the "onnx" extra.

The net uses only the layers of BVLC Caffe 1.0 wherever they can express it, and any other layer is
named. If ONNX Runtime is installed, the result is first checked against it, at several sizes.
The net remembers the image flags and the labels that are given here.

Example:
  caffelite import mobilenet.onnx mobilenet --rgb --mean 123.675,116.28,103.53 --scale 0.01712,0.01751,0.01743
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.cli.image_flags import add_image_flags, image_settings
from caffelite.cli.net_flags import add_input_flag
from caffelite.cli.terminal import notices_only
from caffelite.onnx import import_onnx
from caffelite.prediction import read_labels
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
    parser.add_argument("--verify", action="store_true", default=True, help="check the result (the default)")
    parser.add_argument("--noverify", "--no_verify", dest="verify", action="store_false", help="skip the check")
    parser.add_argument("--labels", help="a text file with one class on each line, for the net to remember")
    add_force(parser)
    add_image_flags(parser)


def run(args: argparse.Namespace) -> None:
    with notices_only():
        result = import_onnx(
            args.model,
            args.folder,
            inputs=dict(args.input),
            fork_layers=args.fork_layers,
            verify=args.verify,
            force=args.force,
            labels=read_labels(args.labels) if args.labels else None,
            **image_settings(args),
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
