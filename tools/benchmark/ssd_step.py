"""Time a training step of MobileNet-SSD here and on the SSD fork, in alternating turns.

    ssd_step.py MOBILENET_SSD FORK_PYTHON [--turns N] [--steps N]

MOBILENET_SSD is a copy of github.com/chuanqi305/MobileNet-SSD, and FORK_PYTHON a Python that has weiliu89/caffe.
Each step includes reading and augmenting its 24 images. A turn is a new process, so that no thread of the other runs.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_STEPS = 2
TURN = f"""
import sys, time, caffe
solver, steps = caffe.get_solver("timing.prototxt"), int(sys.argv[1])
solver.step({WARM_STEPS})
began = time.perf_counter()
solver.step(steps)
print((time.perf_counter() - began) / steps)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", metavar="MOBILENET_SSD")
    parser.add_argument("fork", type=os.path.abspath, metavar="FORK_PYTHON")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed in each turn")
    args = parser.parse_args()
    os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112
    times = {"caffelite": [], "SSD": []}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, Path(__file__).with_name("make_shapes.py"), args.source, folder], check=True)
        text = Path(args.source, "solver_train.prototxt").read_text().replace("example/", "").replace("GPU", "CPU")
        Path(folder, "timing.prototxt").write_text(re.sub(r"(?m)^(test_|snapshot).*", "", text))
        for _ in range(args.turns):
            for name, python in zip(times, (sys.executable, args.fork)):
                times[name].append(float(subprocess.check_output([python, "-c", TURN, str(args.steps)], cwd=folder)))
                print(f"{name}: {times[name][-1]:.3f} s per step", flush=True)
    ours, theirs = map(statistics.median, times.values())
    print(f"Medians: caffelite {ours:.3f} s, SSD {theirs:.3f} s, a ratio of {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
