"""Give a trained net a new classifier, and train it on a folder that has one subfolder of images for each class.

By default every other layer is kept and frozen. A train prototxt's data layer gives the defaults of --mean and --scale.

Example:
  caffelite finetune --model deploy.prototxt --weights net.caffemodel --data flowers --mean 104,117,123
"""

from __future__ import annotations

import argparse
import math
import shlex
from typing import TYPE_CHECKING

from caffelite.cli.flags import add_force
from caffelite.cli.glog import warnings_only
from caffelite.cli.image_flags import add_image_flags
from caffelite.cli.net_flags import add_input_flag, add_net_flags, note_device
from caffelite.support.escaping import printable

if TYPE_CHECKING:
    from caffelite.methods.transfer.finetuning import Epoch, Finetuned

PASSED_ON = (
    "model weights data output keep freeze epochs batch_size lr validation mirror seed "
    "mean scale rgb resize level precision force"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the deploy or train prototxt")
    parser.add_argument("--weights", required=True, help="the caffemodel")
    parser.add_argument("--data", required=True, metavar="DIR", help="one subfolder of images for each class")
    parser.add_argument("--output", default="finetuned", metavar="DIR", help="where to write (default: finetuned)")
    parser.add_argument(
        "--keep", type=int, metavar="N", help="keep the first N weighted layers, and start the rest afresh"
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
        "--lr", type=float, default=0.001, help="Adam's first rate; kept layers get a tenth (default: 0.001)"
    )
    parser.add_argument(
        "--validation", type=float, default=0.2, help="the share of each class to hold out (default: 0.2)"
    )
    parser.add_argument(
        "--mirror", action="store_true", help="flip images at random; frozen layers then run each epoch"
    )
    parser.add_argument("--seed", type=int, default=1, help="of the split, the order and new weights (default: 1)")
    add_force(parser)
    add_input_flag(parser)
    add_net_flags(parser)
    add_image_flags(parser)
    parser.set_defaults(mean=None, scale=None)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.transfer.finetuning import finetune

    note_device(args)
    options = {name: getattr(args, name) for name in PASSED_ON.split()}
    with warnings_only(args):
        result = finetune(
            **options, inputs=dict(args.input), stages=args.stage, fork=args.fork, after_epoch=_print_epoch
        )
    print(printable(f"To use the new net:\n  {shlex.join(_predict_command(result))} IMAGE..."))


def _print_epoch(epoch: Epoch) -> None:
    validation = f", validation loss {epoch.validation_loss:.4f}, accuracy {epoch.validation_accuracy:.1%}"
    print(
        f"Epoch {epoch.number}: loss {epoch.train_loss:.4f}{'' if math.isnan(epoch.validation_loss) else validation}",
        flush=True,
    )


def _predict_command(result: Finetuned) -> list[str]:
    images = result.preprocessing
    flags = {"model": result.model, "weights": result.weights, "labels": result.labels}
    optional = {"mean": images.mean, "scale": images.scale != 1 and images.scale, "resize": images.resize}
    words = ["caffelite", "predict", *["--rgb"] * images.rgb]
    for name, value in (*flags.items(), *optional.items()):
        if value:
            words += [f"--{name}", ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)]
    return words
