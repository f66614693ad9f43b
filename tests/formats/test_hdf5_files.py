"""HDF5 files on a full disk, and those that the script has open too."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from data_layers import Driven, write_hdf5_list

from caffelite.formats.solver_state import SolverSnapshot, read_solver_state, write_solver_state
from caffelite.formats.weights import read_weights, write_weights_hdf5
from caffelite.proto.caffe_pb2 import LayerParameter

LAYERS = [(LayerParameter(name="fc"), [np.arange(3.0)])]
PRELUDE = """
import os, resource, h5py, numpy as np
from caffelite import CaffeError

def room(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
"""
APPENDING = """
from caffelite.blob import Blob
from data_layers import Driven

for width, limit in [(width, limit) for width in (3, 5000, 40_000) for limit in (0, 500, 150_000, 700_000, 3_000_000)]:
    name, rows = f"{width}-{limit}.h5", 2000 if width == 3 else 4
    settings = f'hdf5_output_param {{ file_name: "{name}" }}'
    driven = Driven("HDF5Output", settings, tops=(), bottom=[Blob(rows, width), Blob(rows)])
    driven.bottom[0].data[...] = driven.bottom[1].data[...] = 1
    room(limit)
    try:
        for done in range(1000):
            driven.forward()
    except CaffeError as error:
        assert "cannot write" in str(error) and name in str(error), error
    assert (done > 0 or limit < 3_000_000) and done < 999
    room(2**30)
    for passes in range(max(done, 1), done + 2):
        if passes > done:
            driven.forward()
        with h5py.File(name) as file:
            assert file["data"][:].sum() == passes * rows * width and len(file["label"]) == passes * rows
assert not [name for name in os.listdir() if "old" in name]
"""
SAVING = """
from caffelite.formats.solver_state import SolverSnapshot, write_solver_state
from caffelite.formats.weights import write_weights_hdf5
from caffelite.proto.caffe_pb2 import LayerParameter

arrays = [np.ones(size, "f") for size in (3, 30_000, 5, 300)]
for write in (
    lambda: write_weights_hdf5("out.h5", "net", [(LayerParameter(name=name), arrays) for name in "ab"]),
    lambda: write_solver_state("out.h5", SolverSnapshot(1, "weights", 0, arrays, b"{}"), hdf5=True),
):
    room(2**30)
    write()
    whole = open("out.h5", "rb").read()
    for limit in [*range(0, 12_000, 500), *range(12_000, len(whole), 9000), len(whole) - 1]:
        room(limit)
        try:
            write()
        except CaffeError as error:
            assert "cannot write out.h5" in str(error), error
        else:
            raise AssertionError(limit)
        assert os.listdir() == ["out.h5"] and open("out.h5", "rb").read() == whole
"""


@pytest.mark.skipif(os.name == "nt", reason="files have no size limit here")
@pytest.mark.parametrize("script", [APPENDING, SAVING], ids=["HDF5Output", "snapshots"])
def test_a_full_disk_is_an_error_that_loses_nothing(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    done = subprocess.run([sys.executable, "-c", PRELUDE + script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "r+"}, {"locking": False}, {"locking": True}, {"mode": "r+", "locking": False}, {"swmr": True}],
    ids=str,
)
def test_files_that_the_script_has_open_are_read(options):
    write_weights_hdf5("weights.h5", "net", LAYERS)
    write_solver_state("state.h5", SolverSnapshot(7, "weights.h5", 0, [np.ones(3)]), hdf5=True)
    write_hdf5_list([4])
    with h5py.File("weights.h5", **options) as own, h5py.File("state.h5", **options), h5py.File("0.h5", **options):
        assert read_weights("weights.h5")[0].blobs[0].values.tolist() == [0, 1, 2]
        assert read_solver_state("state.h5").iter == 7
        rows = Driven("HDF5Data", 'hdf5_data_param { source: "hdf5.txt" batch_size: 3 }').forward()[1]
        assert rows.tolist() == own["data/fc/0"][:].tolist() == [0, 1, 2]
