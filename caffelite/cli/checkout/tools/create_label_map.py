"""Write SSD's label map from a list of classes. Each line is a name, then perhaps a label, then a name to display."""

from __future__ import annotations

import argparse
import re

from caffelite.data.lists import filled_lines, whole_number
from caffelite.errors import require
from caffelite.formats.prototxt import write_prototxt
from caffelite.proto.caffe_pb2 import LabelMap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("classes", metavar="MAPFILE")
    parser.add_argument("output", metavar="OUTFILE")
    parser.add_argument("--include_background", action="store_true", help="start with none_of_the_above, as label 0")
    parser.add_argument("--delimiter", default=" ", help="the characters that separate fields (default: a space)")


def run(args: argparse.Namespace) -> None:
    require(args.delimiter, "--delimiter needs at least one character")
    labels, count = LabelMap(), 0
    if args.include_background:
        labels.item.add(name="none_of_the_above", label=0, display_name="background")
    for number, line in filled_lines(args.classes):
        fields, place = re.split(f"[{re.escape(args.delimiter)}]", line), f"{args.classes}:{number}"
        count = count or len(fields)
        require(len(fields) <= 3, f"{place}: there are {len(fields)} fields; the most is 3")
        require(len(fields) == count, f"{place}: there are {len(fields)} fields, but the first line has {count}")
        label = whole_number(fields[1]) if count > 1 else len(labels.item)
        require(label is not None, f"{place}: the second field must be a whole number")
        labels.item.add(name=fields[0], label=label, display_name=fields[2 if count == 3 else 0])
    write_prototxt(labels, args.output)
