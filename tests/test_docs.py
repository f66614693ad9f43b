"""Runs the manual's examples, page by page and in order, in a folder with tiny files of the names that they use."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import pytest
from google.protobuf import text_format
from gradient_check import check_gradients, layer, spaced
from PIL import Image

import caffelite
from caffelite.cli import COMMANDS, main, parser_for
from caffelite.data.writer import write_images
from caffelite.layers.base import REGISTRY
from caffelite.proto.caffe_pb2 import NetParameter

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_USERS = [page for page in PAGES if page.stem not in ("architecture", "performance")]  # excerpts and benchmarks
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHORT_RUN = 4

LAYERS = """
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
        convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "gaussian" std: 0.01 } } }
layer { name: "conv2" type: "Convolution" bottom: "conv1" top: "conv2"
        convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "xavier" } } }
layer { name: "pool" type: "Pooling" bottom: "conv2" top: "pool" pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc6" type: "InnerProduct" bottom: "pool" top: "fc6"
        inner_product_param { num_output: 8 weight_filler { type: "xavier" } } }
layer { name: "drop6" type: "Dropout" bottom: "fc6" top: "fc6" }
layer { name: "fc8" type: "InnerProduct" bottom: "fc6" top: "fc8"
        inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
"""
FILES = {
    "deploy.prototxt": """
        layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }
        """
    + LAYERS
    + 'layer { name: "prob" type: "Softmax" bottom: "fc8" top: "prob" }',
    "train_val.prototxt": """
        layer { name: "data" type: "Data" top: "data" top: "label" data_param { source: "tiny_lmdb" batch_size: 4 } }
        """
    + LAYERS
    + 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc8" bottom: "label" top: "loss" }',
    "solver.prototxt": """
        net: "train_val.prototxt" base_lr: 0.001 lr_policy: "fixed" random_seed: 1
        max_iter: 2 display: 2 test_iter: 2 test_interval: 2
        """,
    "labels.txt": "cat\ndog\nrose\ntulip\n",
    "train.txt": "0.jpg 0\n1.jpg 1\n",
    "val.txt": "2.jpg 0\n",
    "labelmap.prototxt": 'item { name: "background" label: 0 } item { name: "cat" label: 1 }',
    "boxes.txt": "cat.jpg cat.xml\n",
    "cat.xml": "<annotation><object><name>cat</name>"
    "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object></annotation>",
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    albums = ["images", "train", "val", "flowers/rose", "flowers/tulip"]
    for name in ["cat.jpg", "rose.jpg", "photo.jpg", *(f"{album}/{n}.jpg" for album in albums for n in range(5))]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8)).save(folder / name)
    databases = {"tiny_lmdb": (3, 8, 8)} | {f"data/mnist/mnist_{part}_lmdb": (1, 28, 28) for part in ("train", "test")}
    for name, shape in databases.items():
        write_images(folder / name, random.integers(256, size=(8, *shape), dtype=np.uint8), np.arange(8) % 4)
    caffelite.set_random_seed(0)
    caffelite.Net(folder / "deploy.prototxt", caffelite.TEST).save(folder / "net.caffemodel")
    shutil.copy(ROOT / "tests/files/fc6-fragment.prototxt", folder)
    shutil.copytree(ROOT / "models", folder / "models", ignore=shutil.ignore_patterns("*_iter_*"))
    return folder


@pytest.fixture
def short_training(monkeypatch):
    """Solvers start just before their end, so that snapshots have the names that the manual gives."""
    build = caffelite.Solver.__init__

    def build_near_the_end(solver, *arguments, **settings):
        build(solver, *arguments, **settings)
        solver.iter = max(0, solver.param.max_iter - SHORT_RUN)
        solver.param.test_iter[:] = [min(count, SHORT_RUN) for count in solver.param.test_iter]

    monkeypatch.setattr(caffelite.Solver, "__init__", build_near_the_end)


@pytest.fixture
def custom_layers():
    yield
    caffelite.dnn.unregisterLayer("Crop")


def command_lines(script):
    """The arguments of each `caffelite` command, and whether a launcher starts it."""
    for line in re.split(r"\n|&&", script.replace("\\\n", "")):
        words = shlex.split(line, comments=True)
        names = [Path(word).name for word in words]
        if "caffelite" in names:
            yield words[names.index("caffelite") + 1 :], names[0] != "caffelite"


def can_run(words):
    downloads, needs_graphviz = words[0] == "dataset", words[0] == "draw_net"
    is_full_study = words[0] == "study" and any(word.startswith("models/") for word in words)
    return not (downloads or is_full_study or (needs_graphviz and not shutil.which("dot")))


@pytest.mark.usefixtures("short_training", "custom_layers")
@pytest.mark.parametrize("page", [page for page in FOR_USERS if BLOCK.search(page.read_text("utf-8"))], ids=name_of)
def test_examples_run(page, template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        assert language in ("python", "protobuf", "sh") or not re.search(r"(?m)^caffelite ", code), "mark it as sh"
        if language == "python":
            exec(compile(code, name_of(page), "exec"), vars(module))
        elif language == "protobuf":
            assert text_format.Parse(code, NetParameter()).layer
        elif language == "sh":
            for words, launched in command_lines(code):
                parser_for(words[0]).parse(words[1:])
                if can_run(words) and not launched:
                    assert main(words) == 0, shlex.join(words)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no heading {anchor}"


def test_readme_lists_every_page():
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} <= {path for path, _ in links(ROOT / "README.md")}


def test_every_command_is_listed():
    assert set(COMMANDS) <= set(re.findall(r"`(\w+)`", prose(ROOT / "docs/commands.md")))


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
