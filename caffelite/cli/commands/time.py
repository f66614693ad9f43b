"""Time a net's forward and backward pass, in all and layer by layer.

Fused layers run as one, and their time is that of the first. Backward computes only the gradients that training
needs: to time them all, add force_backward: true to the net.

Example:
  caffelite time --model lenet_train_test.prototxt --iterations 10
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from caffelite.cli.net_flags import add_input_flag, add_net_flags, add_phase_flag, comma_list, net_options, note_device
from caffelite.cli.tables import format_table
from caffelite.errors import require
from caffelite.support.log import log

if TYPE_CHECKING:
    from caffelite.execution.profiling import LayerTime

DIRECTIONS = ("forward", "backward")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the net's prototxt")
    parser.add_argument("--weights", type=comma_list, default=[], help="caffemodels, since zeros can be quicker")
    parser.add_argument("--iterations", type=int, default=50, help="passes to average over (default: 50)")
    parser.add_argument("--plan", action="store_true", help="also print the operations, and the kernels that run them")
    add_input_flag(parser)
    add_phase_flag(parser, "TRAIN")
    for flag in ("--solver", "--snapshot", "--sigint_effect", "--sighup_effect"):
        parser.add_argument(flag, help=argparse.SUPPRESS)  # Caffe's commands all take one set of flags
    add_net_flags(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.execution.profiling import profile
    from caffelite.net import Net
    from caffelite.proto.caffe_pb2 import Phase

    require(args.iterations >= 1, f"--iterations is {args.iterations}; it must be at least 1")
    note_device(args)
    net = Net(args.model, Phase.Value(args.phase), inputs=dict(args.input), **net_options(args))
    for weights in args.weights:
        net.copy_from(weights)
    for name in net.inputs[:1]:
        net.blobs[name].data[...] = 1  # some kernels skip zeros
    learns = any(instance.needs_backward for instance in net.engine.instances)

    def forward() -> float:
        return net.engine.forward_loss()

    def backward() -> None:
        if learns:
            net.engine.backward()

    log.info("Performing Forward")
    log.info("Initial loss: %g", forward())
    log.info("Performing Backward" if learns else "No layer needs a backward pass.")
    backward()
    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", args.iterations)
    forwards = backwards = 0.0
    for iteration in range(1, args.iterations + 1):
        there, back = _milliseconds(forward), _milliseconds(backward)
        forwards, backwards = forwards + there, backwards + back
        log.info("Iteration: %d forward-backward time: %g ms.", iteration, there + back)
    times = profile(net.engine, lambda: [step() for step in (forward, backward)], args.iterations)
    log.info("Average time per layer: ")
    for index, name in enumerate(net.engine.layer_names):
        for direction in DIRECTIONS:
            entry = times.get((index, direction))
            log.info("%10s\t%s: %g ms.", name, direction, entry.seconds * 1000 if entry else 0)
    log.info("Average Forward pass: %g ms.", forwards / args.iterations)
    log.info("Average Backward pass: %g ms.", backwards / args.iterations)
    log.info("Average Forward-Backward: %g ms.", (forwards + backwards) / args.iterations)
    log.info("Total Time: %g ms.", forwards + backwards)
    log.info("*** Benchmark ends ***")
    if args.plan:
        print(net.engine.describe(), end="\n\n")
    print("\n".join(_table(times, net.engine.layer_names)))


def _milliseconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return (perf_counter() - start) * 1000


def _table(times: dict[tuple[int, str], LayerTime], names: list[str]) -> list[str]:
    rows, total = [["Pass", "Layers", "ms", "Share", "GFLOP/s"]], sum(entry.seconds for entry in times.values())
    for (index, direction), entry in times.items():
        group = " + ".join(names[layer] for layer in (index, *entry.fused))
        rate = f"{entry.flops / entry.seconds / 1e9:.1f}" if entry.flops else ""
        rows.append([direction, group, f"{entry.seconds * 1000:.3f}", f"{entry.seconds / total:.1%}", rate])
    return format_table(rows, text_columns=2)
