"""Damaged files give a result or a CaffeError that names the file. CAFFELITE_MUTATIONS sets how many of each to try."""

import os
import random
import re
from pathlib import Path

import pytest

from caffelite.errors import CaffeError
from caffelite.formats.blobs import read_blob
from caffelite.formats.prototxt import read_net, read_solver
from caffelite.formats.solver_state import read_solver_state
from caffelite.formats.weights import read_weights
from caffelite.proto.caffe_pb2 import NetParameter

FILES = Path(__file__).parents[1] / "files"
COUNT = int(os.environ.get("CAFFELITE_MUTATIONS", "150"))

NET = b"""name: "net" input: "a" input_shape { dim: 1 dim: 2 }
layer { name: "c" type: "Convolution" bottom: "a" top: "c" param { lr_mult: 1 } include { phase: TRAIN }
        convolution_param { num_output: 2 kernel_size: [3, 3] bias_term: true weight_filler { std: 0.1 } } }  # note
layer { type: "Clip" clip_param { min: 0 max: 6 } }
"""
OLD_NET = b"""input: "a" input_dim: 1 input_dim: 2 input_dim: 3 input_dim: 4
layers { layer { name: "p" type: "padding" pad: 1 } bottom: "a" top: "p" }
layers { layer { name: "c" type: "pool" pool: AVE kernelsize: 3 blobs_lr: 1 } bottom: "p" top: "c" }
layers { name: "d" type: DATA data_param { scale: 0.5 } weight_decay: 0 }
"""
SOLVER = b'net_param { layer { top: "a" } }\nbase_lr: 1e-2 lr_policy: "step"\nsolver_type: ADAM random_seed: 1\n'
LARGE_BLOB = {"data": range(20_000), "shape": {"dim": [20_000]}}
LARGE_WEIGHTS = NetParameter(name="net", layer=[{"name": "fc", "blobs": [LARGE_BLOB] * 2}]).SerializeToString()
WORDS = [*b"{ } < > [ ] : , - # \\ ' 0 -1 1e999 nan layer layers type \xff \0 \xe2\x80\x9c".split(), b'"', b"9" * 30]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([64, 1024, len(data)])) + 1)
        span = rng.choice([0, 1, 1, 1, 1, 1, 1, 1, 8, len(data)])
        data[at : at + span] = rng.randbytes(1 if span == 1 else rng.choice([0, 1, 8]))
    return data


def mutate_words(data, rng):
    words = re.findall(rb'"\w*"|[\w.]+|\s+|.', data)
    for _ in range(rng.randint(1, 2)):
        words[rng.randrange(len(words))] = rng.choice([b"", rng.choice(words), rng.choice(WORDS)])
    return b"".join(words)


CASES = {
    "net": (read_net, NET, mutate_words),
    "net-bytes": (read_net, NET, mutate_bytes),
    "old-net": (read_net, OLD_NET, mutate_words),
    "solver": (read_solver, SOLVER, mutate_words),
    "mean": (read_blob, (FILES / "mean.binaryproto").read_bytes(), mutate_bytes),
    "weights": (read_weights, (FILES / "SGD_iter_8.caffemodel").read_bytes(), mutate_bytes),
    "weights-large": (read_weights, LARGE_WEIGHTS, mutate_bytes),
    "weights-hdf5": (read_weights, (FILES / "SGD_iter_8.caffemodel.h5").read_bytes(), mutate_bytes),
    "state": (read_solver_state, (FILES / "SGD_iter_8.solverstate").read_bytes(), mutate_bytes),
    "state-hdf5": (read_solver_state, (FILES / "SGD_iter_8.solverstate.h5").read_bytes(), mutate_bytes),
}


@pytest.mark.parametrize("case", CASES)
def test_mutations(tmp_path, case):
    read, original, mutate = CASES[case]
    path, refusals = tmp_path / "mutant", []
    for seed in range(COUNT):
        path.write_bytes(mutate(original, random.Random(seed)))
        try:
            read(path)
        except CaffeError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < COUNT
    assert [message for message in refusals if not message.startswith(str(path))] == []
