from pathlib import Path

import h5py
import numpy as np
import pytest

from caffelite.errors import CaffeError
from caffelite.formats.solver_state import SolverSnapshot, read_solver_state, solver_state_size, write_solver_state
from caffelite.proto.caffe_pb2 import SolverState

FILES = Path(__file__).parents[1] / "files"


def test_what_caffe_wrote():
    message = SolverState.FromString((FILES / "Adam_iter_8.solverstate").read_bytes())
    state = read_solver_state(FILES / "Adam_iter_8.solverstate")
    assert (state.iter, state.current_step, state.resume_state) == (8, message.current_step, None)
    assert state.learned_net.endswith("Adam_iter_8.caffemodel")
    assert [array.ravel().tolist() for array in state.history] == [list(blob.data) for blob in message.history]


def test_what_caffe_wrote_in_hdf5():
    state = read_solver_state(FILES / "Adam_iter_8.solverstate.h5")
    assert (state.iter, state.resume_state) == (8, None)
    assert state.learned_net.endswith("Adam_iter_8.caffemodel.h5")
    with h5py.File(FILES / "Adam_iter_8.solverstate.h5") as file:
        expected = [file[f"history/{index}"][()].tolist() for index in range(len(file["history"]))]
    assert [array.tolist() for array in state.history] == expected != []


def test_we_write_the_message_that_caffe_wrote(tmp_path):
    original = FILES / "Adam_iter_8.solverstate"
    state = read_solver_state(original)
    write_solver_state(tmp_path / "s", state, hdf5=False)
    assert SolverState.FromString((tmp_path / "s").read_bytes()) == SolverState.FromString(original.read_bytes())
    assert solver_state_size(state) == original.stat().st_size


@pytest.mark.parametrize("hdf5", [False, True])
@pytest.mark.parametrize(("count", "resume_state"), [(12, b"\0\xff\0"), (1, b""), (0, None)])
def test_round_trip(tmp_path, hdf5, count, resume_state):
    history = [np.full((2, 3), index, np.float32) for index in range(count)]
    write_solver_state(tmp_path / "s", SolverSnapshot(300, "é/a.caffemodel", 2, history, resume_state), hdf5)
    got = read_solver_state(tmp_path / "s")
    assert (got.iter, got.learned_net, got.current_step, got.resume_state) == (300, "é/a.caffemodel", 2, resume_state)
    np.testing.assert_array_equal(got.history, history)


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_weights_in_place_of_a_state(suffix):
    with pytest.raises(CaffeError, match=r"is a weights file, not a solver state\. Give it as --weights"):
        read_solver_state(FILES / f"SGD_iter_8.caffemodel{suffix}")
