"""Write an HTML report with a net's first filters, and each channel's nine top patches beside their reconstructions.

Example:
  caffelite visualize --model deploy.prototxt --weights net.caffemodel --mean 104,117,123 --layers conv2,conv5 photos/
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.cli.glog import warnings_only
from caffelite.cli.image_flags import add_image_flags, image_settings
from caffelite.cli.net_flags import add_deploy_flags, comma_list, deployed_net, note_device
from caffelite.support.escaping import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="files, or folders to search")
    add_deploy_flags(parser)
    parser.add_argument("--output", default="visualization", help="the report's folder (default: %(default)s)")
    parser.add_argument("--layers", type=comma_list, help="names, separated by commas (default: 5 on the main path)")
    parser.add_argument("--channels", type=int, default=24, help="how many of each layer, or 0 for all (default: 24)")
    parser.add_argument(
        "--method",
        choices=["deconvnet", "guided", "gradient"],
        help="(default: guided if convolutions shrink the maps, as in a ResNet, else deconvnet)",
    )
    parser.add_argument("--batch_size", type=int, default=16, help="images in one pass (default: 16)")
    add_force(parser)
    add_image_flags(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.image_search import find_images
    from caffelite.methods.record import record_of
    from caffelite.methods.visualize.report import visualize

    note_device(args)
    images = [image.path for image in find_images(args.images)]
    options = {name: getattr(args, name) for name in ("layers", "channels", "method", "batch_size", "force")}
    with warnings_only(args):
        net = deployed_net(args)
        preprocessing = record_of(net).preprocessing.overridden(**image_settings(args))
        print(printable(f"Wrote {visualize(net, images, args.output, preprocessing, **options)}"))
