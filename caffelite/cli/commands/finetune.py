"""Give a trained net a new classifier, and train it on a folder that has one subfolder of images for each class.

By default every other layer is kept and frozen. The best epoch is written, also after Ctrl-C, with a report.

Example:
  caffelite finetune --model net/deploy.prototxt --weights net/weights.caffemodel --data flowers
"""

from __future__ import annotations

import argparse
import math
import os
from typing import TYPE_CHECKING

from caffelite.cli.flags import add_force
from caffelite.cli.glog import warnings_only
from caffelite.cli.image_flags import add_image_flags, image_settings
from caffelite.cli.net_flags import add_input_flag, add_net_flags, note_device
from caffelite.support.escaping import printable
from caffelite.support.quoting import command_line

if TYPE_CHECKING:
    from caffelite.methods.transfer.learning import Epoch

PASSED_ON = (
    "model weights data output keep freeze epochs batch_size lr weight_decay validation mirror crop balance seed "
    "level fork precision force"
)


def _count_or_all(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f'give a number of layers, or "all", not "{text}"')
    return text if text == "all" else int(text)


def _share_or_folder(text: str) -> float | str:
    try:
        return text if os.path.isdir(text) and not 0 <= float(text) < 1 else float(text)
    except ValueError:
        return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the deploy or train prototxt")
    parser.add_argument("--weights", required=True, help="the caffemodel")
    parser.add_argument("--data", required=True, metavar="DIR", help="one subfolder of images for each class")
    parser.add_argument("--output", default="finetuned", metavar="DIR", help="where to write (default: finetuned)")
    parser.add_argument(
        "--keep",
        type=_count_or_all,
        metavar="N",
        help='keep the first N weighted layers, and start the rest afresh; "all" keeps an embedding too',
    )
    parser.add_argument(
        "--freeze",
        type=int,
        nargs="?",
        const=True,
        default=True,
        metavar="N",
        help="fix the first N kept layers (default: all)",
    )
    parser.add_argument("--nofreeze", "--no_freeze", dest="freeze", action="store_false", help="the same as --freeze 0")
    parser.add_argument("--epochs", type=int, default=20, help="(default: 20)")
    parser.add_argument("--batch_size", type=int, default=32, help="(default: 32)")
    parser.add_argument(
        "--lr", type=float, default=0.001, help="AdamW's top rate, scaled to each layer (default: 0.001)"
    )
    parser.add_argument("--weight_decay", type=float, default=0.05, help="AdamW's (default: 0.05)")
    parser.add_argument(
        "--validation",
        type=_share_or_folder,
        default=0.2,
        metavar="SHARE|DIR",
        help="the share of each class to hold out, or a folder like --data (default: 0.2)",
    )
    parser.add_argument("--mirror", action="store_true", help="flip training images at random")
    parser.add_argument("--crop", action="store_true", help="crop them at random; frozen layers then run each epoch")
    parser.add_argument("--balance", action="store_true", help="show each class equally often, and weigh them alike")
    parser.add_argument("--seed", type=int, default=1, help="of the split, the order and new weights (default: 1)")
    add_force(parser)
    add_input_flag(parser)
    add_net_flags(parser)
    add_image_flags(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.transfer.finetuning import finetune

    note_device(args)
    options = {name: getattr(args, name) for name in PASSED_ON.split()} | image_settings(args)
    with warnings_only(args):
        result = finetune(**options, inputs=dict(args.input), stages=args.stage, after_epoch=_print_epoch, tell=_print)
    command = command_line(["caffelite", "predict", "--model", result.model, "--weights", result.weights])
    _print(f"To use the new net:\n  {command} IMAGE...")


def _print(text: str) -> None:
    print(printable(text), flush=True)


def _print_epoch(epoch: Epoch) -> None:
    validation = f", validation loss {epoch.validation_loss:.4f}, accuracy {epoch.validation_accuracy:.1%}"
    _print(
        f"Epoch {epoch.number}: loss {epoch.train_loss:.4f}{'' if math.isnan(epoch.validation_loss) else validation}"
    )
