"""No run is lost: snapshots, their pairs, and exact resumption."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from solver_cases import INPUTS, LOSS, assert_same_weights, dense, logged, make_solver, weights_of, write_run

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeError
from caffelite.formats.solver_state import read_solver_state, write_solver_state
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.solvers import snapshots
from caffelite.solvers.resume import ResumeState

STORED = Path(__file__).parent / "stored"
STATE = "saved/tiny_iter_4.solverstate"


def solved(settings="", resume=None):
    solver = caffelite.get_solver(write_run(settings))
    solver.solve(resume)
    return solver


def names(folder="saved"):
    return sorted(os.listdir(folder))


def pairs(*iterations):
    return sorted(f"tiny_iter_{at}.{kind}" for at in iterations for kind in ("caffemodel", "solverstate"))


def assert_same_run(first, second):
    assert_same_weights(first.net, second.net)
    assert (first.iter, first.lr, first.smoothed_loss) == (second.iter, second.lr, second.smoothed_loss)
    assert first.test_scores == second.test_scores


@pytest.mark.parametrize(("settings", "suffix"), [("", ""), ('type: "Adam" iter_size: 2 snapshot_format: HDF5', ".h5")])
def test_resume_is_exact_whatever_the_seed(settings, suffix):
    settings += " average_loss: 11"
    assert_same_run(solved(settings), solved(f"{settings} random_seed: 99", STATE + suffix))


def test_stored_snapshot_of_the_first_format_resumes():
    resumed = solved("random_seed: 99", STORED / "tiny_iter_4.solverstate")
    final = caffelite.Net("net.prototxt", STORED / "tiny_iter_12.caffemodel", caffelite.TEST)
    for ours, stored in zip(weights_of(resumed.net), weights_of(final)):
        np.testing.assert_allclose(ours, stored, atol=1e-5)


def test_moved_folder_uses_the_weights_beside_the_state():
    first = solved()
    os.rename("saved", "moved")
    solved("random_seed: 4")
    assert_same_run(first, solved("", "moved/tiny_iter_4.solverstate"))


def test_weights_of_another_run_are_refused():
    solved()
    solved('random_seed: 4 snapshot_prefix: "other/tiny"')
    shutil.copy("other/tiny_iter_4.caffemodel", "saved")
    with pytest.raises(CaffeError, match="not the weights file that was saved with"):
        solved("", STATE)
    os.remove("saved/tiny_iter_4.caffemodel")
    with pytest.raises(CaffeError, match="needs its weights"):
        solved("", STATE)


def test_state_of_another_solver_type_changes_nothing():
    solved()
    solver, twin = (caffelite.AdamSolver("solver.prototxt") for _ in range(2))
    with pytest.raises(CaffeError, match="has 4 history blobs, but Adam on this net has 8"):
        solver.restore(STATE)
    assert_same_weights(solver.net, twin.net)


def test_latest_passes_over_broken_pairs():
    first = solved(resume="latest")
    Path("saved/tiny_iter_12.caffemodel").write_bytes(b"cut")
    solver = caffelite.get_solver("solver.prototxt")
    solver.restore("latest")
    assert solver.iter == 8
    solver.solve()
    assert_same_run(first, solver)
    assert names("saved/tiny_earlier_1") == pairs(12)
    for path in Path("saved").glob("*.solverstate"):
        path.write_bytes(b"")
    with pytest.raises(CaffeError, match="none of the 3 snapshots"):
        solver.restore("latest")


def test_finished_run_is_not_saved_again():
    solved("max_iter: 5")
    with logged() as lines:
        solved("max_iter: 5", "latest")
    assert not any("Snapshotting" in line for line in lines)


def test_fresh_run_moves_earlier_snapshots_aside():
    solved()
    earlier = Path(STATE).read_bytes()
    with logged() as lines:
        solved("random_seed: 4 max_iter: 5")
    assert names() == sorted(["tiny_earlier_1", *pairs(4, 5), "tiny_iter_8.caffemodel", "tiny_iter_12.caffemodel"])
    assert snapshots.read_pair("saved/tiny_earlier_1/tiny_iter_8.solverstate").weights.parent.name == "tiny_earlier_1"
    assert names("saved/tiny_earlier_1") == pairs(4, 8, 12)
    assert Path("saved/tiny_earlier_1/tiny_iter_4.solverstate").read_bytes() == earlier
    assert any(line.endswith("tiny_earlier_1") for line in lines)


def test_earlier_files_stay_until_they_are_in_the_way():
    solved()
    Path("saved/tiny_iter_12.solverstate").unlink()
    earlier = Path("saved/tiny_iter_12.caffemodel").read_bytes()
    solver = solved("random_seed: 4 snapshot: 0 max_iter: 10")
    assert names() == sorted([*pairs(4, 8, 10), "tiny_iter_12.caffemodel"])
    solver.step(2)
    solver.snapshot()
    solver.snapshot()
    assert names("saved/tiny_earlier_1") == ["tiny_iter_12.caffemodel"]
    assert Path("saved/tiny_earlier_1/tiny_iter_12.caffemodel").read_bytes() == earlier


@pytest.mark.parametrize("max_iter", [5, 8, 12])
@pytest.mark.parametrize(
    "way", ["flag", "solver file", pytest.param("link", marks=pytest.mark.needs("symlinks")), "copy_from"]
)
def test_starting_weights_stay_as_they_are(way, max_iter):
    solved()
    start = Path("saved/tiny_iter_8.caffemodel")
    before = start.read_bytes()
    if way == "link":
        Path("best").symlink_to(start)
    named = {"solver file": f'weights: "./{start.as_posix()}"', "link": 'weights: "best"'}.get(way, "")
    run = write_run(f"max_iter: {max_iter} {named}")
    for _ in range(2):
        if way == "copy_from":
            solver = caffelite.get_solver(run)
            solver.net.copy_from(start)
            solver.solve()
        else:
            assert main(["train", "--solver", run, *["--weights", str(start)] * (way == "flag")]) == 0
        assert start.read_bytes() == before
        latest = caffelite.get_solver(run).snapshots.latest()
        assert latest.state.iter == max_iter
        assert latest.weights.read_bytes() != before


def test_a_resumed_state_stays_whatever_its_name():
    solved()
    renamed = Path(STATE).rename("saved/tiny_iter_99.solverstate")
    solved(resume=renamed)
    assert renamed.is_file()


@pytest.mark.parametrize(("prefix", "expected"), [("", "solver"), ("a/b/", "a/b/solver"), ("a/b/c", "a/b/c")])
def test_prefix(prefix, expected):
    solved(f'snapshot_prefix: "{prefix}"')
    assert Path(f"{expected}_iter_12.solverstate").is_file()


def test_unwritable_folder_is_found_before_training():
    solver = caffelite.get_solver(write_run('snapshot: 0 snapshot_prefix: "net.prototxt/tiny"'))
    with pytest.raises(CaffeError, match="cannot write snapshots"):
        solver.solve()
    assert solver.iter == 0


def test_too_large_a_snapshot_is_found_before_training(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_MESSAGE_BYTES", 1000)
    solver = caffelite.get_solver(write_run())
    with pytest.raises(CaffeError, match="set snapshot_format: HDF5"):
        solver.step(1)
    assert solver.iter == 0


def test_full_disk_is_reported_and_training_goes_on(monkeypatch):
    solver, sync = caffelite.get_solver(write_run()), os.fsync

    def full_at_first(descriptor):
        if solver.iter == 4:
            raise OSError(errno.ENOSPC, "full")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full_at_first)
    with logged() as lines:
        solver.solve()
    assert sum("snapshot of iteration 4 failed" in line for line in lines) == 1
    assert names() == pairs(8, 12)


def test_weights_that_are_not_finite_are_never_saved():
    solver = caffelite.get_solver(write_run())
    solver.add_callback(lambda: None, lambda: solver.iter == 7 and solver.net.params["out"][1].diff.fill(np.inf))
    with pytest.raises(CaffeError, match='"out" has weights that are not finite at iteration 8'):
        solver.solve()
    assert names() == pairs(4)


def test_snapshot_diff():
    solver = make_solver('snapshot_diff: true snapshot_prefix: "x"', observable=False)
    before = weights_of(solver.net)[0]
    solver.step(1)
    solver.snapshot()
    blob = NetParameter.FromString(Path("x_iter_1.caffemodel").read_bytes()).layer[1].blobs[0]
    np.testing.assert_allclose(blob.diff, before.ravel() - blob.data, atol=1e-6)


@pytest.mark.parametrize("during", ["training", "a test"])
def test_sigterm_snapshots_and_stops(during):
    whole = solved('snapshot_prefix: "whole/tiny"')
    solver = caffelite.get_solver(write_run("snapshot: 0 snapshot_after_train: false"))
    net, at = (solver.net, 5) if during == "training" else (solver.test_nets[0], 8)
    read = net.layers[0].forward

    def read_and_signal(bottom, top):
        read(bottom, top)
        if solver.iter == at:
            signal.raise_signal(signal.SIGTERM)

    net.layers[0].forward = read_and_signal
    solver.solve()
    assert names() == pairs(6 if during == "training" else 8)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_same_run(whole, solved("", "latest"))


def test_mutated_state_gives_an_error_or_the_same_run():
    whole = solved("max_iter: 4")
    data, rng, solver = Path(STATE).read_bytes(), random.Random(0), caffelite.get_solver("solver.prototxt")
    refused = 0
    for _ in range(int(os.environ.get("CAFFELITE_MUTATIONS", 200))):
        mutated, at = bytearray(data), rng.randrange(rng.choice((600, len(data))))
        mutated[at : at + rng.choice((0, 1, 1, 9, 10**6))] = rng.randbytes(rng.randrange(2))
        Path(STATE).write_bytes(mutated)
        try:
            solver.restore(STATE)
        except CaffeError:
            refused += 1
        else:
            assert_same_weights(solver.net, whole.net)
    assert refused > 100


@pytest.mark.parametrize("state", [None, 7, "x", [], [1, 2, 3], [1e400, 0], {}, {"seed": -1, "position": 0, "key": 3}])
@pytest.mark.parametrize("layer", ["ImageData data #0", "Dropout drop #0"])
def test_foreign_layer_state_is_refused(layer, state):
    solver = solved("max_iter: 4")
    snapshot = read_solver_state(STATE)
    resume = ResumeState.decode(snapshot.resume_state)
    resume.nets[0][layer] = state
    snapshot.resume_state = resume.encode()
    write_solver_state(STATE, snapshot, hdf5=False)
    with pytest.raises(CaffeError, match="saved state"):
        solver.restore(STATE)


def test_later_format_is_refused():
    with pytest.raises(CaffeError, match="later version"):
        ResumeState.decode(b'{"version": 2}')


def test_killed_runs_end_with_the_weights_of_an_unbroken_one():
    settings, rng = "max_iter: 150 snapshot: 3", random.Random(0)
    whole = solved(f'{settings} snapshot: 0 snapshot_prefix: "whole/tiny"')
    command = [sys.executable, "-m", "caffelite", "train", "-solver", write_run(settings), "-snapshot", "latest"]
    for _ in range(2):
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | {"GLOG_minloglevel": "0"}) as run:
            assert any(b"Snapshotting solver state" in line for line in run.stderr)
            time.sleep(rng.uniform(0, 0.03))
            run.kill()
    assert_same_run(whole, solved(settings, "latest"))


@pytest.mark.parametrize("outputs", [3, 2**12])  # large blobs are read in another way
@pytest.mark.parametrize(("form", "stores"), [("BINARYPROTO", True), ("BINARYPROTO", False), ("HDF5", True)])
def test_stored_diffs_are_loaded_from_binary_files_alone_as_in_caffe(form, stores, outputs):
    solver = make_solver(
        f"snapshot_format: {form} snapshot_diff: {stores}", INPUTS + dense("out", "data", outputs) + LOSS
    )
    blob = solver.net.params["out"][0]
    solver.step(1)
    solver.snapshot()
    stored = blob.diff.copy()
    solver.step(1)
    latest, loads = blob.diff.copy(), stores and form == "BINARYPROTO"
    solver.restore("latest")
    assert np.array_equal(blob.diff, stored if loads else latest)
    blob.diff[...] = 7
    solver.net.copy_from(solver.snapshots.path(1, ".caffemodel"))
    assert (blob.diff == (stored if loads else 7)).all()
