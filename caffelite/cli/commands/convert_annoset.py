"""Pack images and their boxes into a database, for SSD's AnnotatedData layer.

Each line of the list is an image's path and its annotation's, such as "images/1.jpg labels/1.xml".
A list that ends in .json is a whole COCO file, such as instances_val2017.json.

Example:
  caffelite convert_annoset --label_map_file labelmap.prototxt --encoded --shuffle VOCdevkit/ train.txt train_lmdb
"""

from __future__ import annotations

import argparse

from caffelite.cli.commands import convert_imageset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    convert_imageset.add_arguments(parser)
    parser.add_argument(
        "--anno_type",
        choices=["detection", "classification"],
        help="boxes, or one label for each image (default: detection, if there is a label map or a label type)",
    )
    parser.add_argument("--label_type", choices=["xml", "json", "txt"], help="VOC (the default), COCO, or plain text")
    parser.add_argument("--label_map_file", default="", metavar="FILE", help="the classes' names and numbers")
    parser.add_argument("--check_label", action="store_true", help="fail if the label map repeats a name")
    parser.add_argument("--min_dim", type=int, default=0, metavar="PIXELS", help="enlarge images with a shorter side")
    parser.add_argument("--max_dim", type=int, default=0, metavar="PIXELS", help="shrink images with a longer side")
    parser.add_argument("--name_size_file", metavar="FILE", help="also write each image's name, height and width")


def run(args: argparse.Namespace) -> None:
    from caffelite.data.annoset import AnnotatedSet, read_classification_list, read_detection_list
    from caffelite.data.annotations import LabelNames
    from caffelite.data.imageset import pack_entries
    from caffelite.data.writer import create_database
    from caffelite.formats.atomic import atomic_path, refuse_existing
    from caffelite.support.log import log

    packing = convert_imageset.packing_of(args, args.min_dim, args.max_dim)
    implied = args.label_map_file or args.label_type or args.list_file.lower().endswith(".json")
    if args.name_size_file:
        refuse_existing(args.name_size_file, args.force)
    with create_database(args.database, args.backend, args.force) as writer:
        if args.anno_type == "detection" or (implied and not args.anno_type):
            names = LabelNames(args.label_map_file, args.check_label) if args.label_map_file else None
            entries = read_detection_list(args.list_file, args.root_folder, args.label_type or "xml", names)
        else:
            entries = read_classification_list(args.list_file, args.root_folder)
        images = AnnotatedSet(args.list_file, entries, packing)
        log.info(f"A total of {len(images)} images.")
        order = pack_entries(images, images.record, writer, args.shuffle, args.check_size, expects_sizes=True)
        if args.name_size_file:
            with atomic_path(args.name_size_file) as path:
                lines = ("{} {} {}\n".format(entries[index].title, *images.sizes[index]) for index in order)
                path.write_bytes("".join(lines).encode())
