"""The best snapshot, and stopping early."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from solver_cases import INPUTS, LOSS, assert_same_weights, dense, logged, make_solver, two_layers, write_run

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeError
from caffelite.solvers.snapshots import read_pair

pytestmark = pytest.mark.usefixtures("in_empty_folder")
RUN = (
    'type: "AdamW" lr_policy: "cosine" base_lr: 0.05 warmup_iter: 3 max_iter: 60 test_interval: 2 snapshot: 5 '
    'keep_best: "loss" patience: 4 random_seed: 2'
)
GIVEN = 'layer { name: "given" type: "Input" top: "given" input_param { shape { dim: 2 } } }'
ACCURACY = 'layer { name: "right" type: "Accuracy" bottom: "out" bottom: "label" top: "right" }'
TESTED = 'test_iter: 1 test_interval: 1 snapshot_prefix: "run" '


def scripted(scores, settings=""):
    """A solver whose test at each iteration has the score of that index."""
    common = f'{TESTED} max_iter: {len(scores) - 1} keep_best: "given[1]" best_is: "highest" '
    solver = make_solver(common + settings, two_layers() + GIVEN)

    def give():
        solver.test_nets[0].blobs["given"].data[1] = scores[solver.iter]

    give()
    solver.after_iteration.append(give)
    return solver


def recorded_tests(solver, output="loss"):
    seen = {}
    solver.after_test.append(lambda: seen.update({solver.iter: float(solver.test_scores[0][output][0])}))
    return seen


def stored_best(path="run_best.solverstate"):
    return read_pair(path).state.iter


@pytest.mark.parametrize(
    ("scores", "settings", "best", "end"),
    [
        ([1, 3, 2, 3, 9], "patience: 2", 1, 3),
        ([1, 3, 2, 4, 0], "patience: 2", 3, 4),
        ([3, 1, 2, 2, 0], 'patience: 2 best_is: "lowest"', 1, 3),
        ([1, 1.25, 1.5, 9], "patience: 2 min_improvement: 0.5", 2, 2),
        ([1, 1.5, 2, 2.5, 3, 0], "patience: 2 min_improvement: 0.75", 4, 5),
        ([math.nan, 1, math.inf, math.nan, 9], "patience: 2", 1, 3),
        ([9, 1, 2], "test_initialization: false", 2, 2),
        ([1, 9, 2, 3], "test_interval: 2", 3, 3),
    ],
)
def test_which_is_best_and_when_training_stops(scores, settings, best, end):
    solver = scripted(scores, settings)
    solver.solve()
    assert solver.best == (best, scores[best], "run_best.caffemodel")
    assert (stored_best(), solver.iter, stored_best(f"run_iter_{end}.solverstate")) == (best, end, end)


@pytest.mark.parametrize(("output", "choose"), [("loss", min), ("accuracy", max)])
def test_the_file_has_the_weights_that_scored_best(output, choose):
    solver = caffelite.get_solver(write_run(f'{RUN} keep_best: "{output}" patience: 0 max_iter: 20 snapshot: 2'))
    seen = recorded_tests(solver, output)
    solver.snapshot()
    solver.solve()
    best = choose(seen, key=seen.get)
    assert solver.best[:2] == (best, seen[best])
    assert Path(solver.best.weights).read_bytes() == Path(f"saved/tiny_iter_{best}.caffemodel").read_bytes()


def test_a_ruined_net_is_never_the_best():
    solver = scripted([1, 2], "snapshot_after_train: false")
    solver.after_iteration.append(lambda: solver.net.params["hidden"][1].data.fill(np.nan))
    solver.solve()
    assert stored_best() == 0


def test_no_finite_score_is_a_warning():
    solver = scripted([math.nan] * 2)
    with logged() as lines:
        solver.solve()
    assert solver.best is None
    assert lines[-1].startswith("No best snapshot")


def test_step_goes_on_and_says_so():
    solver = scripted([2, 1, 1, 1, 1], "patience: 1")
    with logged() as lines:
        solver.step(4)
    assert (solver.iter, solver.out_of_patience) == (4, True)
    assert sum("step() goes on" in line for line in lines) == 1


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_a_kill_at_any_point_changes_nothing(form, monkeypatch, tmp_path_factory):
    path, home, copies = write_run(f"{RUN} snapshot_format: {form}"), Path.cwd(), []
    whole, replace = caffelite.get_solver(path), Path.replace

    def copy_and_replace(source, target):
        copies.append((shutil.copytree(home, tmp_path_factory.mktemp("killed") / "run"), whole.best))
        return replace(source, target)

    scores = recorded_tests(whole)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        whole.solve()
    assert 0 < whole.best.iter < whole.iter < 60
    for folder, best_then in [*copies, (home, whole.best)]:
        monkeypatch.chdir(folder)
        resumed = caffelite.get_solver(path)
        resumed.restore("latest")
        assert not best_then or resumed.best.score <= best_then.score
        again = recorded_tests(resumed)
        resumed.solve()
        assert again.items() <= scores.items()
        assert (resumed.iter, resumed.best) == (whole.iter, whole.best)
        assert_same_weights(whole.net, resumed.net)
        assert Path(whole.best.weights).read_bytes() == (home / whole.best.weights).read_bytes()


@pytest.mark.parametrize("start", ["best", "the end"])
def test_more_patience_continues_the_unbroken_run(start):
    first = caffelite.get_solver(write_run(f"{RUN} snapshot: 0"))
    first.solve()
    state = "saved/tiny_best.solverstate" if start == "best" else "latest"
    resumed = caffelite.get_solver(write_run(f"{RUN} patience: 99"))
    later = recorded_tests(resumed)
    resumed.solve(state)
    whole = caffelite.get_solver(write_run(f'{RUN} patience: 99 snapshot_prefix: "whole"'))
    scores = recorded_tests(whole)
    whole.solve()
    since = first.best.iter if start == "best" else first.iter
    assert later == {iteration: score for iteration, score in scores.items() if iteration > since}
    assert_same_weights(whole.net, resumed.net)


@pytest.mark.parametrize("damage", [lambda: None, lambda: os.remove("run_best.solverstate")])
def test_a_resumed_run_that_does_worse_leaves_the_best(damage):
    scripted([1, 2, 9, 3, 4], "snapshot: 1").solve()
    weights = Path("run_best.caffemodel").read_bytes()
    damage()
    scripted([1, 2, 3, 4, 5], "base_lr: 0.5").solve(
        f"run_iter_{1 if os.path.exists('run_best.solverstate') else 3}.solverstate"
    )
    assert Path("run_best.caffemodel").read_bytes() == weights


def test_the_best_outlasts_a_stretch_without_keep_best():
    scripted([1, 9, 2]).solve()
    make_solver(f"{TESTED} max_iter: 3", two_layers() + GIVEN).solve("latest")
    solver = scripted([0, 0, 0, 3, 4, 5])
    solver.solve("latest")
    assert solver.best.iter == stored_best() == 1


def test_another_runs_best_moves_aside():
    scripted([1, 9, 2]).solve()
    scripted([1, 2, 3]).solve()
    assert (stored_best(), stored_best("run_earlier_1/run_best.solverstate")) == (2, 1)


def test_best_weights_that_a_run_starts_from_stay():
    scripted([1, 9, 2]).solve()
    tuned = scripted([1, 2, 3], 'weights: "run_best.caffemodel"')
    tuned.solve()
    resumed = scripted([1, 2, 3, 4])
    resumed.solve("latest")
    assert (stored_best(), resumed.best) == (1, (3, 4, "run_best.1.caffemodel"))


def test_a_failed_write_keeps_the_best_before_it(monkeypatch):
    solver = scripted([1, 9, 2])
    solver.step(1)
    with monkeypatch.context() as patch, logged() as lines:
        patch.setattr(os, "fsync", lambda descriptor: os.close(-1))
        solver.step(1)
    assert any("iteration 1, failed" in line for line in lines)
    assert stored_best() == 0
    solver.solve()
    assert stored_best() == 2


def test_mean_average_precision_is_best_when_highest():
    rows = 'layer { name: "rows" type: "Input" top: "rows" input_param { shape { dim: [1, 1, 2, 5] } } }'
    solver = make_solver(f'{TESTED} eval_type: "detection" keep_best: "rows"', two_layers() + rows)
    for objects in (4, 1, 2):
        solver.test_nets[0].blobs["rows"].data[0, 0] = [[-1, 1, objects, -1, -1], [0, 1, 0.9, 1, 0]]
        solver.step(1)
    assert solver.best[:2] == (1, 1.0)


def test_one_of_several_test_nets():
    net = INPUTS + dense("out", "data", 3) + LOSS
    solver = make_solver(f'{TESTED} test_iter: 1 keep_best: "loss" best_test_net: 1', net)
    solver.test_nets[1].blobs["data"].data[...] = 0
    solver.step(1)
    assert solver.best.score == solver.test_scores[1]["loss"][0] != solver.test_scores[0]["loss"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('keep_best: "loss"', "needs a test net"),
        (f"{TESTED} patience: 3", "patience needs keep_best"),
        (f'{TESTED} keep_best: "rihgt"', 'Did you mean "right"'),
        (f'{TESTED} keep_best: "given"', r'from "given\[0\]" to "given\[1\]"'),
        (f'{TESTED} keep_best: "given[2]"', "has 2 values"),
        (f'{TESTED} keep_best: "given[0]"', "set best_is"),
        (f'{TESTED} keep_best: "loss" best_is: "max"', '"highest" or "lowest"'),
        (f'{TESTED} keep_best: "loss" test_iter: 1', "set best_test_net to 0 or 1"),
        (f'{TESTED} keep_best: "loss" best_test_net: -1', "best_test_net is -1"),
        (f'{TESTED} keep_best: "loss" patience: -1', "patience is -1"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(CaffeError, match=message):
        make_solver(settings, two_layers() + GIVEN + ACCURACY)


def test_flags_do_what_settings_do_and_cannot_be_forgotten(capsys):
    flags = ["-type=AdamW", "-lr_policy=cosine", "-base_lr=0.05", "-warmup_iter=3", "-keep_best=loss"]
    train = ["train", "-solver", write_run("test_interval: 2 max_iter: 60 random_seed: 2")]
    assert main([*train, *flags, "-patience=4"]) == 0
    resume = [*train, "-snapshot=saved/tiny_iter_4.solverstate", "-patience=4"]
    assert main([*resume, *flags[2:]]) == 1
    assert "was trained with --type=AdamW --lr_policy=cosine." in capsys.readouterr().err
    assert main([*resume, *flags]) == 0
    solver = caffelite.get_solver(write_run(f'{RUN} snapshot_prefix: "file"'))
    solver.solve()
    for name in ("best", f"iter_{solver.iter}"):
        assert Path(f"saved/tiny_{name}.caffemodel").read_bytes() == Path(f"file_{name}.caffemodel").read_bytes()
