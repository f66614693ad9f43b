"""The train, test and demo commands."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from shell_words import split_command
from solver_cases import dense, write_run

from caffelite.cli import main, terminal
from caffelite.formats.weights import read_weights
from caffelite.reports.curves import ACCURACY, LOSS, RATE, Key, read_curves
from caffelite.solvers import Solver


def snapshot_iterations():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("saved").glob("*.solverstate"))


def test_pipe_gets_a_log_to_plot_and_test_scores_the_weights(capsys):
    assert main(["train", "-solver", write_run(), "-gpu", "0"]) == 0
    output = capsys.readouterr()
    assert not output.out
    assert "] Solving tiny\n" in output.err
    Path("train.log").write_text(output.err)
    curves = read_curves("train.log")
    assert curves[Key(ACCURACY, "test", "accuracy")].iterations == [0, 4, 8, 12]
    assert curves[Key(RATE, "train")].values == [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025]

    assert main(["test", "-model", "net.prototxt", "-weights=saved/tiny_iter_12.caffemodel", "-iterations", "3"]) == 0
    log = capsys.readouterr().err
    losses = [float(value) for value in re.findall(r"\] Batch \d, loss = (\S+)", log)]
    assert len(losses) == 3
    assert float(re.search(r"\] loss = (\S+) \(\* 1 = ", log)[1]) == pytest.approx(sum(losses) / 3, rel=1e-4)


def test_terminal_gets_a_bar_and_leaves_a_log(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(terminal, "REFRESH_SECONDS", 0)
    assert main(["train", "-solver", write_run()]) == 0
    shown = capsys.readouterr().err
    assert re.search(r"12/12.*loss \S+ accuracy \S+ \S+ images/s", shown)
    assert "Iteration 8, test: accuracy = " in shown
    assert "Train net output" not in shown
    assert read_curves("saved/tiny.log")[Key(LOSS, "train")].iterations == [0, 2, 4, 6, 8, 10, 12]


def test_stage_level_and_several_weights(capsys):
    assert main(["train", "-solver", write_run()]) == 0
    with open("net.prototxt", "a") as net:
        net.write(dense("extra", "data", 1, 'include { stage: "a" stage: "b" min_level: 2 }'))
    Path("tune.prototxt").write_text('net: "net.prototxt" base_lr: 0 lr_policy: "fixed" max_iter: 1')
    weights = "saved/tiny_iter_4.caffemodel,saved/tiny_iter_8.caffemodel"
    assert main(["train", "-solver", "tune.prototxt", "-weights", weights, "-stage", "a,b", "-level", "2"]) == 0
    tuned, last = (
        {layer.name: layer.blobs for layer in read_weights(path)}
        for path in ("tune_iter_1.caffemodel", "saved/tiny_iter_8.caffemodel")
    )
    assert "extra" in tuned
    assert (tuned["out"][0].values == last["out"][0].values).all()
    assert capsys.readouterr().err.count('"extra" has no weights') == 1


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
@pytest.mark.parametrize(
    ("name", "flags", "iterations"),
    [
        ("SIGTERM", [], [4, 6]),
        ("SIGINT", [], [4, 6]),
        ("SIGHUP", [], [4, 6, 8, 12]),
        ("SIGINT", ["-sigint_effect", "snapshot"], [4, 6, 8, 12]),
        ("SIGINT", ["-sigint_effect", "none"], [4, 8, 12]),
        ("SIGHUP", ["-sighup_effect", "stop"], [4, 6]),
    ],
)
def test_signal_effects(monkeypatch, name, flags, iterations):
    iterate = Solver._iterate

    def signalled(solver):
        if solver.iter == 5:
            signal.raise_signal(signal.Signals[name])
        iterate(solver)

    monkeypatch.setattr(Solver, "_iterate", signalled)
    assert main(["train", "-solver", write_run(), *flags]) == 0
    assert snapshot_iterations() == iterations


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-snapshot", "saved/tiny_iter_4.caffemodel"], "--weights"),
        (["-weights", "saved/tiny_iter_4.solverstate"], "--snapshot"),
        (["-snapshot", "a", "-weights", "b"], "not both"),
    ],
)
def test_mixed_up_flags(capsys, flags, message):
    assert main(["train", "-solver", write_run("max_iter: 4")]) == 0
    assert main(["train", "-solver", "solver.prototxt", *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_divergence_exits_with_1_and_keeps_good_snapshots(capsys):
    assert main(["train", "-solver", write_run("base_lr: 1e15 weight_decay: 1 snapshot: 1")]) == 1
    assert re.search(r"error: .*iteration \d", capsys.readouterr().err)
    assert 0 < len(snapshot_iterations()) < 12


def test_demo_learns_and_names_the_next_command(capsys):
    assert main(["demo"]) == 0
    accuracy, command = capsys.readouterr().out.splitlines()
    assert float(accuracy.removeprefix("accuracy = ")) >= 0.84
    words = split_command(command.partition("caffelite predict ")[2])
    assert words[:-1:2] == ["--model", "--weights", "--labels", "--scale"]
    assert all(Path(words[index]).is_file() for index in (1, 3, 5, 8))
    assert main(["demo"]) == 1
    assert "--force" in capsys.readouterr().err


def test_several_gpus_train_on_all_their_batches():
    write_run("clip_gradients: 0.1")
    plain = Path("net.prototxt").read_text().replace("mirror: true crop_size: 6", "").replace('"Dropout"', '"TanH"')
    results = []
    for batch, flags in ((2, ["-gpu", "0,1"]), (4, [])):
        Path("net.prototxt").write_text(plain.replace("batch_size: 4", f"batch_size: {batch}"))
        assert main(["train", "-solver", "solver.prototxt", *flags]) == 0
        layers = read_weights("saved/tiny_iter_12.caffemodel")
        results.append(next(layer.blobs[0].values.copy() for layer in layers if layer.name == "out"))
    assert results[0] == pytest.approx(results[1], abs=1e-6)


def test_training_outlives_the_reader_of_its_log(monkeypatch):
    def refuse(text):
        raise BrokenPipeError

    monkeypatch.setattr(sys.stderr, "write", refuse)
    assert main(["train", "-solver", write_run()]) == 0
    assert snapshot_iterations() == [4, 8, 12]
