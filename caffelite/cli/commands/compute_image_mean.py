"""Average the images of a database, for transform_param's mean_file, and log each channel's mean_value.

Example:
  caffelite compute_image_mean train_lmdb mean.binaryproto
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("database", metavar="INPUT_DB")
    parser.add_argument("output", metavar="OUTPUT_FILE", nargs="?", help="the .binaryproto file to write")
    parser.add_argument("--backend", choices=["lmdb", "leveldb"], help="not needed, since the folder shows its kind")
    parser.add_argument("--force", action="store_true", help="replace an existing file")


def run(args: argparse.Namespace) -> None:
    from caffelite.data.mean import mean_image
    from caffelite.formats.atomic import refuse_existing
    from caffelite.formats.blobs import write_blob
    from caffelite.support.log import log

    if args.output:
        refuse_existing(args.output, args.force)
    mean = mean_image(args.database)
    if args.output:
        log.info(f"Write to {args.output}")
        write_blob(args.output, mean)
    log.info(f"Number of channels: {mean.shape[1]}")
    for channel, plane in enumerate(mean[0]):
        log.info(f"mean_value channel [{channel}]: {plane.mean(dtype=float):g}")
