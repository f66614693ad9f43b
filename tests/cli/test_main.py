import argparse
import os
import subprocess
import sys
from types import ModuleType

import pytest

from caffelite import cli
from caffelite.cli import glog
from caffelite.errors import CaffeError
from caffelite.support.log import log
from caffelite.version import VERSION

DEFAULTS = {"files": [], "stage": "", "resize_width": 0, "scale": 1, "shuffle": False, "cache": True}


@pytest.fixture
def command(monkeypatch):
    """A command in the place of `train` and `test`, which keeps the arguments that it is given."""

    def add_arguments(parser):
        parser.add_argument("files", nargs="*", default=[])
        parser.add_argument("--stage", default="")
        parser.add_argument("--resize_width", type=int, default=0)
        parser.add_argument("--scale", type=float, default=1)
        parser.add_argument("--shuffle", action="store_true")
        parser.add_argument("--cache", action=argparse.BooleanOptionalAction, default=True)

    module = ModuleType("command")
    module.add_arguments = add_arguments
    module.run = lambda args: setattr(module, "args", {name: getattr(args, name) for name in DEFAULTS})
    for name in ("train", "test"):
        monkeypatch.setitem(sys.modules, f"caffelite.cli.commands.{name}", module)
    return module


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("train -stage a", {"stage": "a"}),
        ("train --stage=a=b", {"stage": "a=b"}),
        ("train -stage=a --stage -b", {"stage": "-b"}),
        ("train --stage=", {}),
        ("-stage a train", {"stage": "a"}),
        ("-stage train test", {"stage": "train"}),
        ("-shuffle train test", {"shuffle": True, "files": ["test"]}),
        ("-noshuffle train", {}),
        ("train --resize-width 3", {"resize_width": 3}),
        ("train -resize_width=-3 -scale -1e-3", {"resize_width": -3, "scale": -0.001}),
        ("train a -shuffle b", {"shuffle": True, "files": ["a", "b"]}),
        ("train --shuffle=True", {"shuffle": True}),
        ("train --shuffle --shuffle=false", {}),
        ("train --shuffle --noshuffle", {}),
        ("train --nocache", {"cache": False}),
        ("train -cache=0", {"cache": False}),
        ("train --no-cache --cache=yes", {}),
        ("train -- -shuffle", {"files": ["-shuffle"]}),
        ("-logtostderr train -v 2 --alsologtostderr=1 -nocolorlogtostderr --stderrthreshold=INFO", {}),
    ],
)
def test_gflags_spellings(command, line, changed):
    assert cli.main(line.split()) == 0
    assert command.args == DEFAULTS | changed


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trian", 'Did you mean "train"?'),
        ("-stage a", "no command"),
        ("train -shufle", 'Did you mean "--shuffle"? See caffelite train --help'),
        ("train --nostage", "no flag --nostage"),
        ("train -stage", "-stage needs a value"),
        ("train -shuffle=maybe", "true or false"),
        ("train -scale big", "--scale: invalid float"),
    ],
)
def test_a_bad_line_gives_one_message(command, capsys, line, words):
    assert cli.main(line.split()) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (CaffeError("net.prototxt:3: wrong"), 1, "error: net.prototxt:3: wrong"),
        (PermissionError(13, "Permission denied", "a.txt"), 1, "error: a.txt: Permission denied"),
        (MemoryError(), 1, "out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_failures_give_one_message(command, capsys, error, status, words):
    def fail(args):
        raise error

    command.run = fail
    assert cli.main(["train"]) == status
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message


def test_glog_flags_hide_lines_and_keep_a_file(command, capsys, tmp_path):
    command.run = lambda args: log.info("Solving")
    assert cli.main(["train", "-minloglevel=1", "-log_dir", tmp_path / "logs"]) == 0
    log.error("later")
    assert "Solving" not in capsys.readouterr().err
    (file,) = (tmp_path / "logs").glob("caffe.log.INFO.*")
    assert file.read_text().endswith("] Solving\n")


def test_a_link_leads_to_the_newest_log(command, tmp_path, monkeypatch):
    command.run = lambda args: log.info(args.stage)
    for number, stage in enumerate(["first", "second", "after a clean-up"]):
        monkeypatch.setattr(glog.time, "strftime", lambda *_, number=number: str(number))
        for old in list(tmp_path.glob("caffe.log.*")) if number == 2 else []:
            old.unlink()
        assert cli.main(["train", "-log_dir", tmp_path, "-stage", stage]) == 0
        assert (tmp_path / "caffe.INFO").read_text().endswith(f"] {stage}\n")


def test_overview_and_version(capsys):
    assert [cli.main(line) for line in ([], ["-help"], ["--version"])] == [0, 0, 0]
    printed = capsys.readouterr().out
    assert all(printed.count(f"\n  {name} ") == 2 for name in cli.COMMANDS)
    assert printed.endswith(f"{VERSION}\n")


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help_with_an_example(name, capsys):
    assert cli.main([name, "-help"]) == 0
    assert f"caffelite {name}" in capsys.readouterr().out.partition("Example:")[2]


@pytest.mark.parametrize("package", ["caffelite", "caffe"])
def test_a_closed_pipe_ends_quietly(package):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", package], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_flag_files_stand_where_they_are_named(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("# settings\r\n\r\n  --stage=two words\r\n-scale=3\r\n--flagfile=b", "utf-16")
    (tmp_path / "b").write_text("--shuffle\n--resize_width=4\n")
    assert cli.main(["--scale=2", "-flagfile", "a", "train", "--resize_width=5"]) == 0
    assert command.args == DEFAULTS | {"stage": "two words", "scale": 3, "shuffle": True, "resize_width": 5}


@pytest.mark.parametrize(("text", "words"), [("--flagfile=./a", "includes itself"), ("\n--scale 2", "a:2: write one")])
def test_bad_flag_files(command, tmp_path, monkeypatch, capsys, text, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text(text)
    assert cli.main(["train", "--flagfile=a"]) == 1
    assert words in capsys.readouterr().err
