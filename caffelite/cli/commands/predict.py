"""Print the likeliest classes of images. For an SSD or YOLO detector, print the boxes, and draw them.

Example:
  caffelite predict --model deploy.prototxt --weights net.caffemodel --mean 104,117,123 --labels labels.txt *.jpg
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caffelite.cli.flags import add_force
from caffelite.cli.glog import warnings_only
from caffelite.cli.image_flags import add_image_flags, image_settings
from caffelite.cli.net_flags import add_deploy_flags, deployed_net, note_device
from caffelite.errors import require
from caffelite.support.escaping import printable
from caffelite.support.progress import track

if TYPE_CHECKING:
    from caffelite.prediction import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    add_deploy_flags(parser)
    parser.add_argument("--labels", help="a text file with one class on each line")
    parser.add_argument("--top", type=int, default=5, help="classes to show for each image (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--samples", type=int, help="give the mean and spread over this many nets thinned by dropout")
    parser.add_argument("--blob", help="the blob with the scores (default: the last output)")
    parser.add_argument("--batch_size", type=int, help="images in one pass (default: 16, and 1 for a detector)")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score of a box (default: 0.5)")
    parser.add_argument("--output", type=Path, help="draw the boxes to this image file, or into this folder")
    add_force(parser)
    add_image_flags(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.record import Record, recall
    from caffelite.prediction import detects, predict, read_labels
    from caffelite.reports.boxes import draw_boxes

    note_device(args)
    with warnings_only(args):
        net, record = deployed_net(args), recall(args.model, args.weights) or Record()
        require(not args.output or detects(net, args.blob), "--output draws boxes, and this net has no DetectionOutput")
        outputs = _output_paths(args.images, args.output, args.force) if args.output else None
        results = predict(
            net,
            args.images,
            record.preprocessing.overridden(**image_settings(args)),
            labels=read_labels(args.labels) if args.labels else record.labels,
            **{name: getattr(args, name) for name in ("top", "threshold", "samples", "batch_size", "blob")},
        )
        records = []
        for index, found in enumerate(track(results, "Predicting", len(args.images))):
            if outputs:
                draw_boxes(args.images[index], found, outputs[index])
            if args.json:
                records.append({"image": args.images[index], "predictions": [_record(each) for each in found]})
            else:
                lines = [args.images[index], *([_row(each) for each in found] or ["nothing found"])]
                print(*(printable(line, keep="\t") for line in lines), sep="\n  ")
    if args.json:
        print(json.dumps(records, indent=2))


def _output_paths(images: list[str], output: Path, force: bool) -> list[Path]:
    from caffelite.data.images import ENCODINGS
    from caffelite.formats.atomic import refuse_existing

    def is_writable(path: Path) -> bool:
        return path.suffix.lower().lstrip(".") in ENCODINGS

    if is_writable(output):
        require(len(images) == 1, f"there are {len(images)} images, so --output must be a folder")
        paths = [output]
    else:
        paths = [output / (path.name if is_writable(path) else f"{path.name}.png") for path in map(Path, images)]
    for path, count in Counter(paths).items():
        require(count == 1, f"{count} images would be drawn to {path}; give them names of their own")
        refuse_existing(path, force)
    return paths


def _record(found: Prediction) -> dict[str, Any]:
    record = {name: value for name, value in dataclasses.asdict(found).items() if value is not None}
    numbers = [found.score, found.spread or 0, *(found.box or ())]
    require(all(map(math.isfinite, numbers)), "the net's output is not finite; check the weights, --mean and --scale")
    return record


def _row(found: Prediction) -> str:
    spread = "" if found.spread is None else f" +- {found.spread:.4f}"
    box = "" if found.box is None else f"  [{' '.join(f'{edge:6.3f}' for edge in found.box)}]"
    return f"{found.score:7.4f}{spread}{box}  {found.label}"
