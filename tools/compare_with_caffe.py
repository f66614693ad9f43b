"""Run seeded random nets here and on BVLC Caffe, and compare every blob, blob diff and parameter diff.

Each net runs two passes, the second often at another size. It runs twice here: as pycaffe's Net, and with
observable=False, which fuses and reuses the most memory and shows only outputs and parameters.

Example: python tools/compare_with_caffe.py /opt/caffe/bin/python --count 300
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TOLERANCE = 2e-4  # of the largest expected magnitude, or of 1 where that is larger


def run(caffe, case, path, **options):
    """The named results of one net. Caffe's Python runs this too, so the file keeps to Python 3.7."""
    rng, results = np.random.RandomState(case["seed"]), {}
    net, shows_all = caffe.Net(str(path), getattr(caffe, case["phase"]), **options), not options
    for layer in net.layers:
        for blob in layer.blobs:
            shape = tuple(blob.shape)
            spread = np.sqrt(np.prod(shape[1:]) if len(shape) > 1 else 2)
            blob.data[...] = (
                rng.uniform(0.5, 1.5, shape) if layer.type == "BatchNorm" else rng.normal(size=shape) / spread
            )
    for turn, inputs in enumerate(case["inputs"], 1):
        for name, shape in inputs.items():
            net.blobs[name].reshape(*shape)
            classes = case["classes"].get(name)
            net.blobs[name].data[...] = rng.randint(0, classes, shape) if classes else rng.normal(size=shape)
        net.reshape()
        for name, blob in net.blobs.items() if shows_all else ():
            if not net.blob_loss_weights[name]:
                blob.diff[...] = 0  # what an earlier size left there is not defined
        net.forward()
        for name in net.blobs if shows_all else net.outputs:
            results[f"pass {turn}: {name}"] = net.blobs[name].data.copy()
        for name in net.outputs:
            if not net.blob_loss_weights[name]:
                net.blobs[name].diff[...] = rng.normal(size=tuple(net.blobs[name].shape))
        net.backward()
        for name in reversed(net.blobs) if shows_all else ():
            if not name.startswith(("flatten", "reshape")):  # Caffe gives these their bottoms' diffs, which may change
                results[f"pass {turn}: diff of {name}"] = net.blobs[name].diff.copy()
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                results[f"pass {turn}: {name}[{index}]"] = blob.data.copy()
                results[f"pass {turn}: diff of {name}[{index}]"] = blob.diff.copy()
            if name.startswith("scale"):  # for a batch of one, Caffe overwrites this diff where it should add
                blobs[0].diff[...] = 0
    return results


def record(folder):
    """Under Caffe's Python: for each seed on standard input, run its net, save the results and answer."""
    import caffe

    for line in sys.stdin:
        path = Path(folder, line.strip())
        case = json.loads(path.with_suffix(".json").read_text())
        np.savez(Path(folder, "results.npz"), **run(caffe, case, path.with_suffix(".prototxt")))
        print(flush=True)


class Caffe:
    """BVLC Caffe in a process of its own, which starts again after Caffe aborts."""

    def __init__(self, python, folder):
        self.command, self.folder, self.process = [python, "-I", __file__, "--record", str(folder)], folder, None

    def results(self, seed):
        self.process = self.process or subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        print(seed, file=self.process.stdin, flush=True)
        if not self.process.stdout.readline():
            self.close()
            return None
        with np.load(self.folder / "results.npz") as results:
            return dict(results)

    def close(self):
        if self.process:
            self.process.communicate()
            self.process = None


def first_difference(got, want, forced):
    for key, values in got.items():
        if "diff of" in key and "[" not in key and not (forced or values.any()):
            continue  # Caffe uses some diffs that nothing needs as scratch memory
        if key not in want or values.shape != want[key].shape:
            return f"{key} has the shape {values.shape}, which is not Caffe's"
        error = np.abs(values - want[key]).max(initial=0) / max(np.abs(want[key]).max(initial=0), 1)
        if not error <= TOLERANCE:
            return f"{key} is off by {error:.2g} of its scale"
    return None


def compare(python, seeds, folder):
    from random_nets import RandomNet

    import caffelite

    caffe, differing, aborted = Caffe(python, folder), 0, 0
    for seed in seeds:
        case, path = dict(RandomNet(seed).case(), seed=seed), folder / f"{seed}.prototxt"
        path.write_text(case["net"])
        path.with_suffix(".json").write_text(json.dumps(case))
        want = caffe.results(seed)
        if want is None:
            aborted += 1
            print(f"seed {seed}: Caffe aborted", flush=True)
            continue
        for options in ({}, {"observable": False}):
            fault = first_difference(run(caffelite, case, path, **options), want, case["forced"])
            if fault:
                differing += 1
                print(f"seed {seed} {options or ''}: {fault}", flush=True)
                break
    caffe.close()
    compared = len(seeds) - aborted
    print(f"{compared - differing} of {compared} nets agree with BVLC Caffe; it aborted on {aborted} more")
    return differing > 0 or not compared


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", nargs="?", help="the Python that imports BVLC Caffe")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="an existing folder to leave the nets in")
    parser.add_argument("--record", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.setdefault("GLOG_minloglevel", "2")
    if args.record:
        return record(args.record)
    if not args.python:
        parser.error("name the Python that imports BVLC Caffe")
    with tempfile.TemporaryDirectory() as scratch:
        return compare(args.python, range(args.first, args.first + args.count), args.keep or Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
