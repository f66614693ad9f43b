"""What differs between the shells of Windows and of other systems: quotes, wildcards, encodings and pipes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from shell_words import split_command

from caffelite.cli import parser_for
from caffelite.cli.flags import wildcard_matches
from caffelite.support.quoting import command_line, quote_for_windows

NET = 'layer { name: "猫 ë" type: "Input" top: "x" input_param { shape { dim: 1 } } }'
PRINT_MUCH = (
    "import sys; from caffelite.cli import main; sys.exit(main(dispatch=lambda _: print('x' * 99999, file={})))"
)


def test_a_suggested_command_reaches_the_program_as_it_was_meant(monkeypatch):
    monkeypatch.setenv("PROMPT", "$P$G")
    words = ["plain", "", "two words", "a b\\", "it's", "a&b|c>d^", "%PATH%", "$PATH", "Zoë 猫", "1,2", 'a "b" & c']
    assert split_command(command_line(words)) == words


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\Users\Zoë\a.jpg", r"C:\Users\Zoë\a.jpg"),
        (r"my photos\100%.jpg", r'"my photos\100%.jpg"'),
        ("$(it's)", "'$(it''s)'"),
        ("\u201d; \u2019", "'\u201d; \u2019\u2019'"),
    ],
)
def test_quotes_for_powershell(word, quoted, monkeypatch):
    monkeypatch.delenv("PROMPT", raising=False)
    assert quote_for_windows(word) == quoted


def test_wildcards_match_in_order_and_brackets_are_text():
    for name in ("b.jpg", "a.jpg", "[a].jpg", "-c.png"):
        Path(name).touch()
    assert wildcard_matches("?.jpg") == ["a.jpg", "b.jpg"]
    assert wildcard_matches("[a]*") == wildcard_matches("[a].jpg") == ["[a].jpg"]
    assert wildcard_matches("*.png") == [os.path.join(".", "-c.png")]
    assert wildcard_matches("*.gif") == ["*.gif"]


def test_wildcards_are_expanded_only_where_the_shell_does_not_and_never_in_a_flags_value():
    Path("a.log").touch()
    args = parser_for("plot").parse(["*.log", "--title", "*"])
    assert (args.logs, args.title) == (["a.log" if os.name == "nt" else "*.log"], "*")


@pytest.mark.parametrize(("encoding", "shown"), [("", "猫 ë".encode()), ("cp1252", b"\\u732b \xeb")])
def test_any_name_goes_through_a_pipe(encoding, shown):
    Path("net.prototxt").write_text(NET, "utf-8")
    environment = os.environ | {"PYTHONIOENCODING": encoding, "LC_ALL": "C.UTF-8"}
    command = [sys.executable, "-m", "caffelite", "summary", "net.prototxt"]
    assert shown in subprocess.run(command, env=environment, capture_output=True, check=True).stdout


@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_a_pipe_that_closes_during_long_output_ends_quietly(closed):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writer}
    done = subprocess.run([sys.executable, "-c", PRINT_MUCH.format(f"sys.{closed}")], **streams, check=False)
    os.close(writer)
    assert done.returncode == 141 and not done.stdout and not done.stderr


def test_a_program_without_a_console():
    Path("net.prototxt").write_text(NET, "utf-8")
    code = "import sys; sys.stdout = sys.stderr = None; from caffelite.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", code, "summary", "net.prototxt"], check=True)
