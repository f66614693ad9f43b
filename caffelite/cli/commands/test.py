"""Score a trained net: run its TEST phase for some batches, and give the mean of each output.

A DetectionEvaluate layer gives each class's average precision, and their mean.
A terminal shows a progress bar and then the means. A pipe gets Caffe's log lines, on stderr.

Example:
  caffelite test --model train_val.prototxt --weights lenet_iter_10000.caffemodel --iterations 100
"""

from __future__ import annotations

import argparse
import sys

from caffelite.cli.net_flags import add_net_flags, comma_list, net_options, note_device
from caffelite.cli.terminal import notices_only
from caffelite.errors import require
from caffelite.support.escaping import printable
from caffelite.support.log import log
from caffelite.support.progress import track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the net's prototxt, with a data layer for the TEST phase")
    parser.add_argument("--weights", required=True, type=comma_list, help="trained weights, separated by commas")
    parser.add_argument("--iterations", type=int, default=50, help="how many batches to run (default: 50)")
    parser.add_argument(
        "--ap_version",
        "--ap",
        choices=["11point", "MaxIntegral", "Integral"],
        default="11point",
        help="how a detector's precision is averaged (default: 11point, as for VOC 2007)",
    )
    parser.add_argument("--detection", action="store_true", help=argparse.SUPPRESS)  # Intel's Caffe needs it
    add_net_flags(parser)
    for flag in ("--solver", "--snapshot", "--phase", "--sigint_effect", "--sighup_effect"):
        parser.add_argument(flag, help=argparse.SUPPRESS)  # Caffe's commands all take one set of flags


def run(args: argparse.Namespace) -> None:
    from caffelite.net import Net
    from caffelite.proto.caffe_pb2 import TEST
    from caffelite.solvers.scores import Tally, describe

    require(args.iterations > 0, f"--iterations is {args.iterations}; it must be at least 1")
    require(args.weights, "--weights names no file")
    with notices_only():
        note_device(args)
        net = Net(args.model, TEST, **net_options(args))
        net.copy_from(*args.weights)
        if net.inputs:
            log.warning("Nothing feeds %s, so it is all zeros. Scoring needs a data layer.", ", ".join(net.inputs))
        log.info("Running for %d iterations.", args.iterations)
        tally = Tally(net, args.ap_version, args.detection)
        for batch in track(range(args.iterations), "Testing"):
            for name, values in tally.run_batch().items():
                for value in values.tolist():
                    log.info("Batch %d, %s = %g", batch, name, value)
        log.info("Loss: %g", tally.loss)
        for line in (*tally.describe_classes(), *describe(net, tally.means)):
            log.info("%s", line)
            if sys.stderr.isatty():
                print(printable(line))
