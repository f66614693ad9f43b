"""Write the name, the height and the width of each listed image, for SSD's name_size_file.

Each line of the list is an image's path, and then its label or the path of its annotation.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from PIL import Image

from caffelite.data.images import decode_image, open_image, read_file
from caffelite.data.lists import filled_lines, read_pairs, whole_number
from caffelite.errors import located, require
from caffelite.formats.atomic import atomic_path
from caffelite.support.log import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root_folder", metavar="ROOTFOLDER", help="what goes before each path in the list")
    parser.add_argument("list_file", metavar="LISTFILE")
    parser.add_argument("output", metavar="OUTFILE")
    parser.add_argument("--name_id_file", metavar="FILE", help="lines of a name and the number to write in its place")


def _read_ids(path: str) -> dict[str, int | None]:
    ids = {}
    for number, line in filled_lines(path):
        name, *rest = line.rsplit(None, 1)
        ids[name] = whole_number(rest[0]) if rest else None
        require(ids[name] is not None, f"{path}:{number}: a line must be a name, a space and a whole number")
    return ids


def run(args: argparse.Namespace) -> None:
    images, _ = read_pairs(args.list_file, args.root_folder, has_masks=False)
    log.info(f"A total of {len(images)} images.")
    ids = _read_ids(args.name_id_file) if args.name_id_file else {}
    lines = []
    for index in range(len(images)):
        name = Path(images.name(index)).stem
        with located(images.place(index)):
            require(not ids or name in ids, f'{args.name_id_file} has no number for "{name}"')
            height, width = _upright_size(read_file(images.file(index)))
        lines.append(f"{ids.get(name, name)} {height} {width}\n")
    with atomic_path(args.output) as path:
        path.write_bytes("".join(lines).encode())


def _upright_size(data: bytes) -> tuple[int, int]:
    """From the header alone."""
    try:
        image, orientation = open_image(data)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return decode_image(data).shape[:2]  # which says what is wrong
    return (image.width, image.height) if orientation > 4 else (image.height, image.width)
