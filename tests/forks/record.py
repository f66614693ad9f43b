"""Records the cases whose names match: FORK/python tests/forks/record.py 'yolo-*' ..."""

import fnmatch
import importlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from forks.harness import all_cases, generator, oracle_pass, passes

os.environ.setdefault("GLOG_minloglevel", "2")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for path, case in all_cases().items():
        if any(fnmatch.fnmatch(path.stem, pattern) for pattern in sys.argv[1:]):
            if "oracle" in case:
                results = oracle_pass(case, generator(path.stem))
            else:
                caffe = importlib.import_module("caffe")
                if "caffelite" in sys.modules:
                    sys.exit("this Python's caffe is caffelite; record with the fork's")
                results = passes(caffe, case, generator(path.stem))
            path.parent.mkdir(exist_ok=True)
            np.savez_compressed(path, **results)
            print("recorded", path.stem)
