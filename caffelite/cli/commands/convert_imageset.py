"""Pack listed images into a database of Datums, for a Data layer.

Each line of the list is an image's path and its label, such as "cats/1.jpg 0".

Example:
  caffelite convert_imageset --shuffle --resize_height 256 --resize_width 256 images/ train.txt train_lmdb
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caffelite.data.imageset import Packing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root_folder", metavar="ROOTFOLDER", help="what goes before each path in the list")
    parser.add_argument("list_file", metavar="LISTFILE")
    parser.add_argument("database", metavar="DB_NAME", help="the folder to create")
    parser.add_argument("--backend", choices=["lmdb", "leveldb"], default="lmdb")
    parser.add_argument("--gray", action="store_true", help="store one channel instead of three")
    parser.add_argument("--shuffle", action="store_true", help="store the images in a random order")
    parser.add_argument("--resize_height", type=int, default=0, metavar="PIXELS")
    parser.add_argument("--resize_width", type=int, default=0, metavar="PIXELS")
    parser.add_argument("--check_size", action="store_true", help="fail unless all images have one size")
    parser.add_argument("--encoded", action="store_true", help="store compressed files instead of pixels")
    parser.add_argument("--encode_type", default="", metavar="TYPE", help="such as png or jpg; implies --encoded")
    parser.add_argument("--force", action="store_true", help="replace an existing database")


def packing_of(args: argparse.Namespace, min_dim: int = 0, max_dim: int = 0) -> Packing:
    from caffelite.data.imageset import Packing
    from caffelite.errors import require

    size = (max(0, args.resize_height), max(0, args.resize_width))
    require(all(size) == any(size), "give both --resize_height and --resize_width, or neither")
    require(not any(size) or max(min_dim, max_dim) <= 0, "give a size, or --min_dim and --max_dim, but not both")
    encoded = args.encoded or bool(args.encode_type)
    return Packing(not args.gray, size if any(size) else None, encoded, args.encode_type, min_dim, max_dim)


def run(args: argparse.Namespace) -> None:
    from caffelite.data.imageset import pack_images
    from caffelite.data.lists import ImageList
    from caffelite.data.writer import create_database
    from caffelite.support.log import log

    packing = packing_of(args)
    with create_database(args.database, args.backend, args.force) as writer:
        entries = ImageList(args.list_file, args.root_folder)
        log.info(f"A total of {len(entries)} images.")
        pack_images(entries, writer, packing, args.shuffle, args.check_size)
