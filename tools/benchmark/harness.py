"""What the benchmarks share: engines in processes of their own that take short turns, flags, and Markdown tables.

A shared machine's speed can drift by 2x within seconds, hence the turns. A figure is the median of the best turn.
"""

import argparse
import compileall
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from worker import REPLY

import caffelite
from caffelite.support.log import set_level

HERE = Path(__file__).resolve().parent
OURS = "caffelite"
PEER_ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
AVX2 = {
    "CAFFELITE_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
}


class Figure(NamedTuple):
    ms: list[float]  # for each part of the job
    megabytes: float


def parser(description, rounds, seconds):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.epilog = "Set CAFFE_PYTHON and PEER_PYTHON to the full paths of Pythons with Caffe and requirements.txt."
    flags.add_argument("patterns", nargs="*", help="the rows to run, with * for any text (default: all)")
    flags.add_argument("--rounds", type=int, default=rounds, help="turns of each engine (default: %(default)s)")
    flags.add_argument("--seconds", type=float, default=seconds, help="least length of a turn (default: %(default)s)")
    flags.add_argument("--threads", type=int, help="use only this many cores")
    flags.add_argument("--avx2", action="store_true", help="use no AVX-512; ONNX Runtime has no such switch")
    flags.set_defaults(memory=False)
    return flags


def parse(flags):
    args = flags.parse_args()
    set_level(2)
    compileall.compile_dir(Path(caffelite.__file__).parent, quiet=1)  # as pip does, except in an editable install
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or stopped workers would be left behind
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    return args


def select(names, patterns):
    """The names that start with a pattern, or match it."""
    matches = {pattern: [name for name in names if fnmatchcase(name, f"{pattern}*")] for pattern in patterns or ["*"]}
    for pattern, found in matches.items():
        if not found:
            sys.exit(f'no row matches "{pattern}"; the rows are {", ".join(names)}')
    return [name for name in names if any(name in found for found in matches.values())]


def python_of(engine):
    """None for a peer whose variable is not set."""
    if engine.startswith(OURS):
        return sys.executable
    return os.environ.get("CAFFE_PYTHON" if engine == "caffe" else "PEER_PYTHON")


def _environment(engine, args):
    # A pinned OpenBLAS core type would slow whichever engine uses OpenBLAS.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    threads = str(len(os.sched_getaffinity(0)))
    variables.update(GLOG_minloglevel="2", ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS=threads)
    if not engine.startswith(OURS) and not args.memory:  # an allocator that keeps its pages speeds the peers up
        variables["GLIBC_TUNABLES"] = PEER_ALLOCATOR
    if engine == "caffe" and "avx512f" in Path("/proc/cpuinfo").read_text():  # its OpenBLAS is older than some CPUs
        variables["OPENBLAS_CORETYPE"] = "Haswell" if args.avx2 else "SkylakeX"
    return variables | (AVX2 if args.avx2 else {})


class Worker:
    """An engine's process, stopped between its turns so that its spinning threads cost the others nothing."""

    def __init__(self, engine, args):
        self.process = subprocess.Popen(
            [python_of(engine), "-B", HERE / "worker.py"],
            env=_environment(engine, args),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=(errors := tempfile.TemporaryFile("w+")),  # noqa: SIM115
            text=True,
        )
        self._errors = errors

    def ask(self, **request):
        self.process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            print(json.dumps(request, default=os.fspath), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(REPLY):
                self.process.send_signal(signal.SIGSTOP)
                return json.loads(line.removeprefix(REPLY))
        self._errors.seek(0)
        lines = self._errors.read().strip().splitlines() or ["no message"]
        raise ChildProcessError(next((line for line in lines if "Check failed" in line), lines[-1]))

    def close(self):
        self.process.kill()
        self.process.communicate()
        self._errors.close()


class Bench:
    """Keeps each engine's process from one row to the next, until the block ends."""

    def __init__(self, args):
        self._args, self._workers = args, {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self._workers.values():
            worker.close()

    def measure(self, row, jobs, rounds=None):
        """`jobs` has ("module.function", *arguments) for each engine. One that fails or is missing has no figure."""
        turns = {engine: [] for engine in jobs if python_of(engine)}

        def ask(engine, **request):
            try:
                return self._workers[engine].ask(**request)
            except ChildProcessError as error:
                print(f"{engine} failed on {row}: {error}", file=sys.stderr)
                self._workers.pop(engine).close()
                del turns[engine]

        for engine in list(turns):
            if engine not in self._workers:
                self._workers[engine] = Worker(engine, self._args)
            ask(engine, function=jobs[engine][0], arguments=jobs[engine][1:])
        for _ in range(rounds or self._args.rounds):
            for engine in list(turns):
                if reply := ask(engine, seconds=self._args.seconds):
                    turns[engine].append(reply)
        return {
            engine: Figure([min(part) for part in zip(*(reply["ms"] for reply in own))], own[-1]["megabytes"])
            for engine, own in turns.items()
        }


def lead(figures):
    """The best peer's figure over ours, or None."""
    peers = [value for engine, value in figures.items() if engine != OURS]
    return min(peers) / figures[OURS] if peers and figures.get(OURS) else None


def print_header(*titles):
    print(f"\n| {' | '.join(titles)} |\n|---{'|--:' * (len(titles) - 1)}|", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(_shown, cells))} |", flush=True)


def _shown(cell):
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell >= 100 else f"{cell:.3g}"
    return "-" if cell is None else str(cell)
