"""Time new processes to a detector's first answer, with an empty kernel cache and with a full one, beside OpenCV 4.

Example:
  first_answer.py --opencv ~/peers/bin/python yunet/deploy.prototxt yunet/weights.caffemodel
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import sys, numpy
from {} import dnn
net = dnn.readNetFromCaffe(*sys.argv[1:])
net.setInput(numpy.random.default_rng(0).random((1, 3, 240, 320), "f"))
net.forward(net.getUnconnectedOutLayersNames())
"""


def seconds(python, module, files, cache):
    """On the clock, and of CPU time."""
    settings = os.environ | {"CAFFELITE_CACHE": cache, "GLOG_minloglevel": "1"}
    start, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([python, "-c", PROGRAM.format(module), *files], env=settings, check=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - used


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("files", nargs=2, help="the net and its weights")
    flags.add_argument("--opencv", required=True, help="a Python that has OpenCV 4")
    flags.add_argument("--rounds", type=int, default=5)
    args = flags.parse_args()
    engines = {
        "cold": (sys.executable, "caffelite"),
        "warm": (sys.executable, "caffelite"),
        "opencv": (args.opencv, "cv2"),
    }
    times = {name: [] for name in engines}
    for _ in range(1 + args.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, engine in engines.items():
                times[name].append(seconds(*engine, args.files, cache))
    medians = {name: [*map(statistics.median, zip(*own[1:]))] for name, own in times.items()}
    for name, (clock, used) in medians.items():
        print(f"{name:6} {clock:5.2f} s, {clock / medians['opencv'][0]:4.1f} times OpenCV's ({used:.2f} s of CPU time)")


if __name__ == "__main__":
    main()
