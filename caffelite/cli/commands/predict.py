"""Print the likeliest classes of images. For an SSD or YOLO detector, print the boxes, and draw them.
For a segmentation net, write masks and overlays.

Example:
  caffelite predict --model deploy.prototxt --weights net.caffemodel --mean 104,117,123 --labels labels.txt photos/
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
from collections.abc import Iterator, Sequence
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
    from caffelite.methods.image_search import FoundImage
    from caffelite.net import Net
    from caffelite.prediction import Prediction

Result = tuple[dict[str, Any], list[str]]  # of one image, for JSON and as lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="files, or folders to search")
    add_deploy_flags(parser)
    parser.add_argument("--labels", help="a text file with one class on each line (default: the model's own)")
    parser.add_argument("--top", type=int, default=5, help="classes to show for each image (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--samples", type=int, help="give the mean and spread over this many nets thinned by dropout")
    parser.add_argument("--blob", help="the blob with the scores (default: the last output)")
    parser.add_argument("--batch_size", type=int, help="images in one pass (default: 16, and 1 for boxes or masks)")
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="the least score of a box, or of a one-channel mask (default: 0.5)"
    )
    parser.add_argument("--output", type=Path, help="write boxes or masks to this image file, or into this folder")
    add_force(parser)
    add_image_flags(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.image_search import find_images
    from caffelite.prediction import read_labels, remembered_labels, segments

    note_device(args)
    with warnings_only(args):
        images, net = find_images(args.images, skip=args.output), deployed_net(args)
        labels = read_labels(args.labels) if args.labels else remembered_labels(net, args.blob)
        results = (_masks if args.output and segments(net, args.blob) else _scores)(net, images, labels, args)
        records = []
        for image, (record, lines) in zip(images, track(results, "Predicting", len(images)), strict=True):
            if args.json:
                records.append({"image": image.path, **record})
            else:
                print(*(printable(line, keep="\t") for line in (image.path, *lines)), sep="\n  ")
    if args.json:
        print(json.dumps(records, indent=2))


def _scores(
    net: Net, images: list[FoundImage], labels: Sequence[str] | None, args: argparse.Namespace
) -> Iterator[Result]:
    from caffelite.prediction import detects, predict, remembered_preprocessing
    from caffelite.reports.boxes import draw_boxes

    require(
        not args.output or detects(net, args.blob),
        "--output takes boxes or masks, and this net has no DetectionOutput and no map for each image",
    )
    outputs = _picture_paths(images, args.output) if args.output else []
    _require_free([outputs], images, args.force)
    preprocessing = remembered_preprocessing(net, args.blob).overridden(**image_settings(args))
    options = {name: getattr(args, name) for name in ("top", "threshold", "samples", "batch_size", "blob")}
    for index, found in enumerate(
        predict(net, [image.path for image in images], preprocessing, labels=labels, **options)
    ):
        if outputs:
            draw_boxes(images[index].path, found, outputs[index])
        record = {"predictions": [_record(each) for each in found]} if args.json else {}
        yield record, [_row(each) for each in found] or ["nothing found"]


def _masks(
    net: Net, images: list[FoundImage], labels: Sequence[str] | None, args: argparse.Namespace
) -> Iterator[Result]:
    from caffelite.prediction import remembered_preprocessing, segment
    from caffelite.reports.masks import draw_overlay, write_mask

    require(args.samples is None, "masks cannot be averaged over thinned nets; leave --samples out")
    require(args.top >= 1, "top must be at least 1")
    pictures = _picture_paths(images, args.output)
    masks = [path.with_name(f"{path.stem}_mask.png") for path in pictures]
    overlays = [path if path == args.output else path.with_stem(f"{path.stem}_overlay") for path in pictures]
    _require_free([masks, overlays], images, args.force)
    preprocessing = remembered_preprocessing(net, args.blob).overridden(**image_settings(args))
    options = {"threshold": args.threshold, "batch_size": 1 if args.batch_size is None else args.batch_size}
    results = segment(net, [image.path for image in images], preprocessing, blob=args.blob, **options)
    for image, mask, mask_path, overlay_path in zip(images, results, masks, overlays):
        shares = mask.shares(labels)
        write_mask(mask_path, mask.classes)
        draw_overlay(image.path, mask.classes, {each.index: each.label for each in shares}, overlay_path)
        record = {"mask": str(mask_path), "overlay": str(overlay_path), "classes": [each._asdict() for each in shares]}
        lines = [f"{each.share:7.1%}  {each.label}" for each in shares[: args.top]]
        yield record, [*lines, f"wrote {mask_path} and {overlay_path}"]


def _picture_paths(images: list[FoundImage], output: Path) -> list[Path]:
    from caffelite.data.images import ENCODINGS

    def is_writable(path: Path) -> bool:
        return path.suffix.lower().lstrip(".") in ENCODINGS

    if is_writable(output):
        require(len(images) == 1, f"there are {len(images)} images, so --output must be a folder")
        return [output]
    return [output / (image.name if is_writable(image.name) else f"{image.name}.png") for image in images]


def _require_free(kinds: list[list[Path]], images: list[FoundImage], force: bool) -> None:
    """Each of `kinds` has a path for each image. Names that differ only in case are one file on many disks."""
    from caffelite.formats.atomic import refuse_existing

    drawn: dict[str, str] = {}
    for paths in kinds:
        for image, path in zip(images, paths):
            name = str(path).casefold()
            require(
                name not in drawn,
                f"{drawn.get(name)} and {image.path} would both be drawn to {path}; give them names of their own",
            )
            drawn[name] = image.path
    existing = [path for paths in kinds for path in paths if os.path.lexists(path)]
    inputs = {_identity(image.path) for image in images} if existing else set()
    for path in existing:
        require(
            _identity(path) not in inputs, f"{path} is one of the images, and would be lost; choose another --output"
        )
        refuse_existing(path, force)


def _identity(path: str | Path) -> object:
    """The same for each name of a file."""
    if not os.path.exists(path):
        return path
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _record(found: Prediction) -> dict[str, Any]:
    record = {name: value for name, value in dataclasses.asdict(found).items() if value is not None}
    numbers = [found.score, found.spread or 0, *(found.box or ())]
    require(all(map(math.isfinite, numbers)), "the net's output is not finite; check the weights, --mean and --scale")
    return record


def _row(found: Prediction) -> str:
    spread = "" if found.spread is None else f" +- {found.spread:.4f}"
    box = "" if found.box is None else f"  [{' '.join(f'{edge:6.3f}' for edge in found.box)}]"
    return f"{found.score:7.4f}{spread}{box}  {found.label}"
