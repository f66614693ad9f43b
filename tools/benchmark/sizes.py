"""Time detectors through `setInput` and `forward` beside OpenCV 4, with a size never seen before on every frame.

A model is NAME,PROTOTXT,WEIGHTS,SIDE and perhaps a factor for its pixels. Without WEIGHTS it gets its fillers' values.
Heights and widths lie within a quarter of SIDE. "First 100" is one run from a new net, so all its planning counts.

  sizes.py photo.jpg P-Net,det1.prototxt,det1.caffemodel,120,0.0078 MobileNet-SSD,deploy.prototxt,,300
  sizes.py photo.jpg P-Net,det1.prototxt,det1.caffemodel,120,0.0078 --memory
"""

import statistics
import tempfile
from pathlib import Path

import harness
import numpy as np
from net_jobs import set_statistics
from PIL import Image

import caffelite

ENGINES = (harness.OURS, "opencv")
COUNTS = (500, 1000, 2000)  # of sizes, after which memory is read


def describe(model, photo, folder):
    """The model's name, and the arguments of its job."""
    name, prototxt, weights, side, *scale = model.split(",")
    if not weights:
        caffelite.set_random_seed(0)
        net, weights = caffelite.Net(prototxt, caffelite.TEST), Path(folder, "weights.caffemodel")
        set_statistics(net)
        net.save(weights)
    np.save(pixels := Path(folder, "photo.npy"), np.array(Image.open(photo).convert("RGB")).transpose(2, 0, 1)[::-1])
    return name, (prototxt, weights, pixels, int(side), float(*scale or [1]))


def times(name, description, args):
    """Each engine's milliseconds and our lead: at new sizes, over the first 100 of them, and at one size."""
    cells, side = [], description[3]
    for extra, seconds, rounds in (
        ([None], args.seconds, None),
        ([None, 100], 0, 1),
        ([[side, side]], args.seconds, None),
    ):
        with harness.Bench(type(args)(**vars(args) | {"seconds": seconds})) as bench:
            figures = bench.measure(
                name, {each: ("size_jobs.job", each, *description, *extra) for each in ENGINES}, rounds
            )
        ms = {engine: figure.ms[0] for engine, figure in figures.items()}
        cells += [*map(ms.get, ENGINES), harness.lead(ms)]
    return cells


def memory(description, args):
    """Peak megabytes at the middle size alone, and after each count of sizes."""
    peaks, side = [], description[3]
    warm_ups = ([side, side], 1), (None, 100)  # a process that compiles kernels holds LLVM's memory too
    for fixed, frames in *warm_ups, ([side, side], COUNTS[0]), *((None, count) for count in COUNTS):
        with harness.Bench(type(args)(**vars(args) | {"seconds": 0})) as bench:
            job = ("size_jobs.job", harness.OURS, *description, fixed, frames)
            peaks.append(bench.measure("memory", {harness.OURS: job}, 1)[harness.OURS].megabytes)
    peaks = peaks[len(warm_ups) :]
    return [*peaks, peaks[-1] / peaks[0]]


def main():
    flags = harness.parser(__doc__, rounds=5, seconds=0.05)
    flags.add_argument("--memory", action="store_true", help="print our peak memory instead of times")
    args = harness.parse(flags)
    (photo, *models), leads = args.patterns, []
    if args.memory:
        harness.print_header("peak MB", "one size", *(f"{count:,} sizes" for count in COUNTS), "ratio")
    else:
        columns = [
            f"{kind}: {title}" for kind in ("new sizes", "first 100", "one size") for title in (*ENGINES, "ratio")
        ]
        harness.print_header("ms per frame", *columns)
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            name, description = describe(model, photo, folder)
            cells = memory(description, args) if args.memory else times(name, description, args)
        harness.print_row(name, *cells)
        leads.append(cells[2])
    if not args.memory and all(leads):
        print(f"\nnew sizes: geometric mean {statistics.geometric_mean(leads):.2f}x, worst {min(leads):.2f}x")


if __name__ == "__main__":
    main()
