"""Caffe's flags that choose a net's layers and its device."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from caffelite.support import runtime

if TYPE_CHECKING:
    from caffelite.net import Net


def comma_list(text: str) -> list[str]:
    return [part for part in text.split(",") if part]


def add_fork_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fork", help="the fork that the net was written for, such as hed, textboxes or faceboxes")


def add_precision_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=["float32", "bf16"],
        default="float32",
        help="bf16 rounds the operands of products, which is quicker on some processors (default: float32)",
    )


def add_net_flags(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    parser.add_argument("--stage", type=comma_list, default=[], help="the net's stages, separated by commas")
    parser.add_argument("--level", type=int, help="the net's level")
    add_fork_flag(parser)
    parser.add_argument("--gpu", help="accepted; nets run on the CPU")
    if runs:
        add_precision_flag(parser)


def net_options(args: argparse.Namespace) -> dict[str, Any]:
    """What `add_net_flags` gathered, as keywords for `Net`. Commands read few blobs, so passes need not keep all."""
    return {
        "level": args.level,
        "stages": args.stage,
        "fork": args.fork,
        "precision": args.precision,
        "observable": False,
    }


def note_device(args: argparse.Namespace) -> None:
    if args.gpu:
        runtime.set_mode_gpu()


def add_phase_flag(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--phase",
        type=str.upper,
        choices=["TRAIN", "TEST"],
        default=default,
        help=f"the net's phase (default: {default})",
    )


def _named_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not (name and all(size.strip().isdecimal() for size in sizes.split(","))):
        raise argparse.ArgumentTypeError(f'give a blob and its shape, as in data=1,3,224,224, not "{text}"')
    return name, [int(size) for size in sizes.split(",")]


def add_input_flag(parser: argparse.ArgumentParser) -> None:
    """`dict(args.input)` is what `Net` takes as `inputs`."""
    parser.add_argument(
        "--input",
        type=_named_shape,
        action="append",
        default=[],
        metavar="BLOB=N,C,H,W",
        help="the shape of an input; repeat it for several",
    )


def add_deploy_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the deploy prototxt")
    parser.add_argument("--weights", required=True, help="the caffemodel")
    add_input_flag(parser)
    add_net_flags(parser)


def deployed_net(args: argparse.Namespace) -> Net:
    from caffelite.net import Net
    from caffelite.proto.caffe_pb2 import TEST

    return Net(args.model, TEST, weights=args.weights, inputs=dict(args.input), **net_options(args))
