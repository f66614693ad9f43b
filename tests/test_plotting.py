from pathlib import Path
from xml.etree import ElementTree

import pytest

from caffelite.errors import CaffeError
from caffelite.reports.curves import ACCURACY, LOSS, OTHER, RATE, Curve, Key, read_curves
from caffelite.reports.plots import plot_logs

BVLC_LOG = Path(__file__).parent / "files" / "pycaffe" / "bvlc-train.log"


def write_log(path, *messages):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"I0102 07:22:34.251530 13708 solver.cpp:218] {message}\n" for message in messages))
    return path


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_reads_caffes_log(tmp_path, encoding, newline):
    (tmp_path / "log").write_text(BVLC_LOG.read_text(), encoding, newline=newline)
    assert read_curves(tmp_path / "log") == {
        Key(LOSS, "train"): Curve([0, 2, 4, 6, 8], [2.48591, 2.26061, 2.15393, 2.00027, 1.88414]),
        Key(LOSS, "test"): Curve([0, 4, 8], [2.62573, 1.79116, 1.47677]),
        Key(ACCURACY, "test", "accuracy"): Curve([0, 4, 8], [0, 0.5, 0.25]),
        Key(RATE, "train"): Curve([0, 2, 4, 6], [0.01, 0.01, 0.01, 0.001]),
    }


def test_losses_add_up_outputs_average_and_a_resumed_run_replaces(tmp_path):
    log = write_log(
        tmp_path / "log",
        *(f"Iteration {iteration}, loss = {loss}" for iteration, loss in [(0, 4), (10, 3), (20, 2), (10, "1e-05")]),
        "Iteration 10, Testing net (#1)",
        "    Test net output #0: side = 2 (* 0.5 = 1 loss)",
        "    Test net output #1: main = 3 (* 1 = 3 loss)",
        "    Test net output #2: per class = 0.25",
        "    Test net output #3: per class = 0.75",
    )
    assert read_curves(log) == {
        Key(LOSS, "train"): Curve([0, 10], [4, 1e-5]),
        Key(LOSS, "test #1"): Curve([10], [4]),
        Key(OTHER, "test #1", "per class"): Curve([10], [0.5]),
    }


def test_the_picture_names_runs_as_text_and_shows_divergence(tmp_path):
    falling = [f"Iteration {step}, loss = {0.9**step:g}" for step in range(80)]
    first = write_log(tmp_path / "_$^$" / "log", *falling, "Iteration 80, loss = -nan", "Iteration 90, loss = nan")
    second = write_log(tmp_path / "b" / "log", "Iteration 0, loss = 1")
    plot_logs([first, second], tmp_path / "curves.svg")
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    drawn = {node.text.strip() for node in ElementTree.parse(tmp_path / "curves.svg", parser).iter() if node.text}
    assert {"_$^$/log train: nan from 80", "b/log train: 1", "Loss", "0.01"} <= drawn


def test_wrong_files_are_refused(tmp_path):
    with pytest.raises(CaffeError, match="Give a training log"):
        plot_logs([write_log(tmp_path / "log", "Solving")], tmp_path / "a.png")
    with pytest.raises(CaffeError, match="must end in"):
        plot_logs([BVLC_LOG], tmp_path / "a.docx")
