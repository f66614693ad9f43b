"""Control characters in names, and odd values in other programs' variables."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import caffelite
from caffelite.cli import main
from caffelite.support.launch import Launch, launch
from caffelite.support.progress import progress_bar

NAME = r"a\033[2J\r\302\233"
SHOWN = r"a\x1b[2J\r\x9b"
NET = f'layer {{ name: "{NAME}" type: "DummyData" top: "{NAME}" dummy_data_param {{ shape {{ dim: 1 }} }} }}'


@pytest.mark.parametrize("on_terminal", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "summary net.prototxt",
        "summary broken.prototxt",
        "time --model net.prototxt --iterations 1",
        "train --solver solver.prototxt",
    ],
)
def test_names_are_shown_escaped(line, on_terminal, capsys, monkeypatch):
    Path("net.prototxt").write_text(NET)
    Path("broken.prototxt").write_text(f'layer {{ name: "{NAME}" type: "ReLU" bottom: "x" top: "y" }}')
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1 test_iter: 1 test_interval: 1'
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    main([*line.split(), "--minloglevel=0"])
    text = "".join(capsys.readouterr())
    assert SHOWN in text and "a\x1b[2J" not in text and "\x9b" not in text


def test_an_error_that_a_script_does_not_catch_is_escaped():
    assert str(caffelite.CaffeError("a\x1b\udc9b\nß猫")) == "a\\x1b\\udc9b\nß猫"


def test_a_progress_bar_escapes_its_texts(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("a\x1b[2J", 1) as advance:
        advance(note="b\x1b[2J")
    text = capsys.readouterr().err
    assert r"a\x1b[2J" in text and r"b\x1b[2J" in text


@pytest.mark.parametrize(("value", "shown"), [("WARNING", "WE"), ("error", "E"), ("loud", "IWE"), ("-1", "IWE")])
def test_any_log_level_is_taken(value, shown):
    code = "from caffelite.support.log import log; log.info(''); log.warning(''); log.error('')"
    environment = os.environ | {"GLOG_minloglevel": value}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert "".join(line[0] for line in done.stderr.splitlines()) == shown


def test_an_unwritable_log_folder_stops_only_the_command_that_names_it(monkeypatch, capsys):
    Path("net.prototxt").write_text(NET)
    monkeypatch.setenv("GLOG_log_dir", "net.prototxt/logs")
    assert main(["summary", "net.prototxt", "--minloglevel=1"]) == 0
    assert capsys.readouterr().err.count("No log file is kept") == 1
    assert main(["summary", "net.prototxt", "--log_dir", "net.prototxt/logs"]) == 1


@pytest.mark.parametrize(("rank", "ranks"), [("0", "0"), ("5", "2"), ("-1", "2"), ("one", "2"), ("1", "")])
def test_an_impossible_rank_means_a_single_process(monkeypatch, rank, ranks):
    monkeypatch.setenv("PMI_RANK", rank)
    monkeypatch.setenv("PMI_SIZE", ranks)
    assert launch() == Launch(0, 1)
