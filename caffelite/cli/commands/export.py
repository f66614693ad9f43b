"""Convert a net and its weights to ONNX. Needs the "onnx" extra.

Inputs and outputs keep their blobs' names, and the batch size, height and width are dynamic where
the net allows. --input fixes an input's height and width. If ONNX Runtime is installed, the result
is first checked against caffelite's own forward pass, at two sizes.

Example:
  caffelite export --model deploy.prototxt --weights net.caffemodel --output net.onnx
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.cli.net_flags import add_fork_flag, add_input_flag
from caffelite.cli.terminal import notices_only
from caffelite.onnx import export_onnx
from caffelite.support.escaping import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the deploy prototxt")
    parser.add_argument("--weights", help="the trained weights")
    parser.add_argument("--output", required=True, help="the ONNX file to write")
    add_input_flag(parser)
    add_fork_flag(parser)
    parser.add_argument("--verify", action="store_true", default=True, help="check the result (the default)")
    parser.add_argument("--noverify", "--no_verify", dest="verify", action="store_false", help="skip the check")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    with notices_only():
        difference = export_onnx(
            args.model,
            args.weights,
            args.output,
            inputs=dict(args.input),
            fork=args.fork,
            verify=args.verify,
            force=args.force,
        )
    if difference is not None:
        print(printable(f"Wrote {args.output}. ONNX Runtime agrees within {difference:.1e} of the outputs' scale."))
    else:
        print(printable(f"Wrote {args.output}, unchecked.{' To check it: pip install onnxruntime' * args.verify}"))
