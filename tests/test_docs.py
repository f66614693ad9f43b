"""Runs the manual's examples, page by page and in order, on stand-ins, and compares the output that a page shows.

A `text` block right after an example is its output, in which `...` stands for whatever is left out. Where the page's
numbers come from real data, a comment before the block says so, and any numbers will do.
"""

import argparse
import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
from doc_stand_ins import ROOT, write_stand_ins
from google.protobuf import text_format
from gradient_check import check_gradients, layer, spaced

import caffelite
from caffelite.cli import COMMANDS, main, parser_for
from caffelite.layers.base import REGISTRY
from caffelite.methods.pretrained import checkpoint
from caffelite.proto.caffe_pb2 import NetParameter

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_USERS = [page for page in PAGES if page.stem not in ("architecture", "performance")]  # excerpts and benchmarks
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(BLOCK.pattern + r"(?:\n\n(<!-- numbers vary -->\n)?```text\n(.*?)^```$)?", BLOCK.flags)
NUMBER = re.compile(r"\b\d+(\.\d+)?(e[-+]\d+)?\b")
SHORT_RUN = 4


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    write_stand_ins(folder)
    return folder


def short_training():
    """Solvers start just before their end, so that snapshots have the names that the manual gives."""
    build = caffelite.Solver.__init__

    def build_near_the_end(solver, *arguments, **settings):
        build(solver, *arguments, **settings)
        solver.iter = max(0, solver.param.max_iter - SHORT_RUN)
        solver.param.test_iter[:] = [min(count, SHORT_RUN) for count in solver.param.test_iter]

    return mock.patch.object(caffelite.Solver, "__init__", build_near_the_end)


@pytest.fixture
def custom_layers():
    yield
    caffelite.dnn.unregisterLayer("Crop")


def command_lines(script):
    """The arguments of each `caffelite` command, and whether a launcher starts it."""
    for line in re.split(r"\n|&&", script.replace("\\\n", "")):
        words = shlex.split(re.sub(r"^caffe ", "caffelite ", line), comments=True)
        names = [Path(word).name for word in words]
        if "caffelite" in names:
            yield words[names.index("caffelite") + 1 :], names[0] != "caffelite"


def can_run(words):
    downloads, needs_graphviz = words[0] == "dataset", words[0] == "draw_net"
    is_full_study = words[0] == "study" and any(word.startswith("models/") for word in words)
    return not (downloads or is_full_study or (needs_graphviz and not shutil.which("dot")))


def shows(printed, shown, numbers_vary=False):
    """Whether `shown` is a run of whole lines of `printed`."""
    if numbers_vary:
        printed, shown = NUMBER.sub("0", printed), NUMBER.sub("0", shown)
    return re.search("^" + ".*".join(map(re.escape, shown.split("..."))), printed, re.MULTILINE | re.DOTALL)


def test_shown_output_is_compared():
    printed = "start\nEpoch 1: 0.5\nEpoch 2: 0.25\nend\n"
    assert shows(printed, "start\n...\nend\n") and shows(printed, "Epoch 7: 1e-05\n", numbers_vary=True)
    assert not any(shows(printed, shown) for shown in ("Epoch 7: 0.5\n", "start\nend\n", "end\n...\nstart\n", "5\n"))
    assert not shows(printed, "Step 1: 0.5\n", numbers_vary=True)


@pytest.mark.usefixtures("custom_layers")
@pytest.mark.parametrize("page", [page for page in FOR_USERS if BLOCK.search(page.read_text("utf-8"))], ids=name_of)
def test_examples_run(page, template, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))
    monkeypatch.setattr(checkpoint, "hub_files", lambda repository: (template / "hub").joinpath)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for language, code, numbers_vary, shown in EXAMPLE.findall(page.read_text("utf-8")):
        assert language in ("python", "protobuf", "sh") or not re.search(r"(?m)^caffelite ", code), "mark it as sh"
        if language == "python":
            with short_training():
                exec(compile(code, name_of(page), "exec"), vars(module))
        elif language == "protobuf":
            assert text_format.Parse(code, NetParameter()).layer
        elif language == "sh":
            for words, launched in command_lines(code):
                parser_for(words[0]).parse(words[1:])
                if can_run(words) and not launched:
                    with nullcontext() if words[0] in ("demo", "finetune") else short_training():
                        assert main(words) == 0, shlex.join(words)
        printed = capsys.readouterr().out.replace("\\", "/")  # as Windows writes paths
        assert not shown or shows(printed, shown, numbers_vary), f"{code}printed:\n{printed}"


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)[)"]', prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no heading {anchor}"


def test_readme_lists_every_page():
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} <= {path for path, _ in links(ROOT / "README.md")}


def flags_of(parser):
    """The first spelling of each flag that `--help` shows."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (flag for own in action.choices.values() for flag in flags_of(own))
        elif action.option_strings and action.help != argparse.SUPPRESS and action.dest != "help":
            yield action.option_strings[0]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_listed(command):
    sections = dict(re.findall(r"(?ms)^## `?(.*?)`?\n(.*?)(?=^## |\Z)", (ROOT / "docs/commands.md").read_text("utf-8")))
    own = sections["Upgrading files" if command.startswith("upgrade_") else command]
    inherited = sections["convert_imageset"] if command == "convert_annoset" else ""
    listed = set(re.findall(r"--\w+", own + inherited + sections["Common flags"]))
    assert command in own
    assert {flag for flag in flags_of(parser_for(command)) if not {flag, f"--no{flag[2:]}"} & listed} == set()


def test_readme_counts_the_recordings():
    count = len(list(ROOT.glob("tests/reference/recorded/*.npz")))
    assert f"Of {count} cases" in prose(ROOT / "README.md")


def test_the_architecture_page_shows_the_real_plan_and_layers_that_work(capsys):
    blocks = re.findall(r"(?ms)^ *```(\w+)\n(.*?)^ *```$", (ROOT / "docs/architecture.md").read_text("utf-8"))
    (command,) = (words for language, code in blocks if language == "sh" for words, _ in command_lines(code))
    assert main([str(ROOT / word) if word.startswith("tests/") else word for word in [*command, "--iterations=1"]]) == 0
    printed = capsys.readouterr().out
    for line in (line for language, code in blocks if language == "text" for line in code.splitlines()):
        assert re.sub(r" x\d+$", "", line.strip()) in printed  # the number of tasks depends on the cores
    assert "SumPooling" not in caffelite.layer_type_list()
    with mock.patch.dict(REGISTRY):
        exec("".join(code for language, code in blocks if language == "python"), {})
        x = spaced(2, 3, 5, 6)
        check_gradients(layer("Softsign"), {"x": x})
        check_gradients(layer("SumPooling", settings="pooling_param { kernel_size: 3 stride: 2 pad: 1 }"), {"x": x})
