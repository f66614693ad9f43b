"""One engine's process. It reads a request from each line: to build a job, or to repeat that job for a while.

A job does one iteration, and returns the seconds that each of its parts took. This file and the modules of jobs also
run in the peers' Pythons, of which BVLC Caffe's is 3.8.
"""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

REPLY = "reply "


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timed(work):
    return lambda: [seconds_of(work)]


def peak_megabytes():
    """Unlike getrusage, this leaves out what the parent process had when it forked."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 1024


def burst(job, seconds):
    end = time.perf_counter() + seconds
    times = [job()]
    while time.perf_counter() < end:
        times.append(job())
    return {"ms": [1000 * statistics.median(part) for part in zip(*times)], "megabytes": peak_megabytes()}


def main():
    job = None
    for line in sys.stdin:
        request, reply = json.loads(line), {}
        if "function" in request:
            module, function = request["function"].split(".")
            job = getattr(importlib.import_module(module), function)(*request["arguments"])
        else:
            reply = burst(job, request["seconds"])
        print(f"\n{REPLY}{json.dumps(reply)}", flush=True)


if __name__ == "__main__":
    main()
