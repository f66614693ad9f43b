import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from caffelite.cli import main

# As in pycaffe, the package fails without its compiled half, and the module around that is not for today's Python.
SOURCES = {
    "src/caffe/proto/caffe.proto": "",
    "tools/caffe.cpp": "",
    "tools/get_image_size.cpp": "",
    "tools/dump_everything.cpp": "",
    "examples/mnist/solver.prototxt": "",
    "python/caffe/__init__.py": "from .pycaffe import Net, SGDSolver\n"
    "from ._caffe import Layer, set_mode_cpu, set_mode_quantum\n"
    "from .proto.caffe_pb2 import TRAIN, TEST\n"
    "from . import io\n"
    "from .net_spec import layers\n",
    "python/caffe/pycaffe.py": "from ._caffe import Net\nprint 'Python 2'\n",
    "python/caffe/helpers.py": "import caffe\nfrom caffe import layers as L\nfrom caffe.proto import caffe_pb2\n",
    "python/caffe/imagenet/mean.txt": "104",
}
BARE_BN = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3, 4, 4] } } }
layer { name: "bn" type: "BN" bottom: "x" top: "y" }
"""
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def fill(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def git(root, *words):
    if not shutil.which("git"):
        pytest.skip("needs git")
    return subprocess.run(["git", *words], cwd=root, capture_output=True, check=True).stdout


def python(root, code, how="insert(0, path)"):
    start = f"import sys; path = {str(root / 'python')!a}; sys.path.{how}\n"
    done = subprocess.run([sys.executable, "-B", "-c", start + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "Zoë's project" / "third party" / "caffe"
    fill(root, SOURCES)
    return root


def test_it_finds_the_checkout_and_says_what_it_wrote(root, capsys):
    assert main(["adopt", root.parents[1]]) == 0
    said = capsys.readouterr().out
    for name in ("build/tools/caffe", ".build_release/tools/caffe.bin", "build/examples/mnist/convert_mnist_data.bin"):
        assert (root / name).is_file()
    assert not (root / "build/examples/cifar10").exists()
    assert not (root / "build/tools/dump_everything").exists()
    assert all(words in said for words in ("get_image_size", "proto/caffe_pb2.py", "of tools/dump_everything.cpp"))


def test_twice_is_as_once_and_undo_leaves_nothing(root):
    before = contents(root)
    assert main(["adopt", root]) == 0
    once = contents(root)
    assert main(["adopt", root]) == 0
    assert contents(root) == once
    assert main(["adopt", root, "--undo"]) == 0
    assert contents(root) == before


@needs_git
def test_git_sees_nothing_and_tracked_files_stay(root, capsys):
    fill(root, {"build/tools/caffe": "committed", "python/caffe/proto/caffe_pb2.py": "raise ImportError"})
    project = root.parents[1]
    git(project, "init")
    git(project, "add", ".")
    assert main(["adopt", root, "--force"]) == 0
    assert "Left build/tools/caffe alone" in capsys.readouterr().out
    assert git(project, "diff") == b""
    untracked = git(root, "ls-files", "--others", "--exclude-standard").decode().split()
    assert all(name.startswith(("build/", "python/caffe/proto/")) for name in untracked)
    python(root, "from caffe.proto import caffe_pb2; caffe_pb2.Datum()")


@needs_git
def test_status_stays_clean_where_nothing_is_ignored(root):
    git(root, "init")
    git(root, "add", ".")
    before = git(root, "status", "--porcelain")
    assert main(["adopt", root]) == 0
    assert git(root, "status", "--porcelain") == before


@pytest.mark.parametrize("built", ["build/tools/caffe", "python/caffe/_caffe.so"])
def test_a_real_build_is_refused_and_never_lost(root, capsys, built):
    fill(root, {built: "machine code"})
    before = contents(root)
    assert main(["adopt", root]) == 1
    assert "--force" in capsys.readouterr().err
    assert contents(root) == before
    assert main(["adopt", root, "--force"]) == 0
    assert main(["adopt", root]) == 0
    assert python(root, "import caffe; caffe.Net").stderr == ""
    assert main(["adopt", root, "--undo"]) == 0
    assert contents(root) == before


def test_a_later_build_is_not_hidden_silently(root):
    main(["adopt", root])
    fill(root, {"python/caffe/_caffe.so": "machine code"})
    assert "--undo" in python(root, "import caffe").stderr


@pytest.mark.needs("symlinks")
def test_links_are_followed_only_inside_the_checkout(root, tmp_path, capsys):
    (root / "build").symlink_to(".build_release")
    (root / "elsewhere").symlink_to(tmp_path / "outside")
    assert main(["adopt", root, "--build_dir", "elsewhere"]) == 0
    assert (root / "build/tools/caffe").is_file()
    assert not (tmp_path / "outside").exists()
    assert "Left elsewhere alone" in capsys.readouterr().out


def test_a_folder_without_caffe(tmp_path, capsys):
    fill(tmp_path, {".gitmodules": ""})
    assert main(["adopt", tmp_path]) == 1
    assert "git submodule update" in capsys.readouterr().err
    assert os.listdir(tmp_path) == [".gitmodules"]


@pytest.mark.parametrize("how", ["insert(0, path)", "append(path)"])
def test_the_package_is_the_checkouts_and_runs_on_caffelite(root, how):
    main(["adopt", root])
    code = """
import os, pytest, caffe, caffe.draw, caffelite
from caffe import helpers
from caffe._caffe import BlobVec
assert (caffe.Net, caffe.io, caffe.NetSpec) == (caffelite.Net, caffelite.io, caffelite.NetSpec)
assert (helpers.L, helpers.caffe_pb2) == (caffelite.layers, caffelite.proto.caffe_pb2)
assert os.path.exists(os.path.join(os.path.dirname(caffe.__file__), "imagenet", "mean.txt"))
assert not hasattr(caffe, "absent")
pytest.raises(caffe.CaffeError, caffe.set_mode_quantum).match("set_mode_quantum")
"""
    python(root, code, how)


def test_the_checkouts_own_io_takes_effect(root, capsys):
    own_io = """
import numpy as np
import library_that_is_absent
GREY = 7
def resize_image(im, new_dims, interp_order=1):
    return np.full((*new_dims, 1), GREY, np.float32)
def load_scan(path):
    return library_that_is_absent.read(path)
"""
    fill(root, {"python/caffe/io.py": own_io})
    main(["adopt", root])
    assert "GREY, load_scan, resize_image in python/caffe/io.py" in capsys.readouterr().out
    code = """
import numpy as np, pytest, caffe
assert caffe.io.Transformer({"x": (1, 1, 1, 1)}).preprocess("x", np.zeros((2, 2, 1))) == 7
pytest.raises(caffe.CaffeError, caffe.io.load_scan, "a").match("library_that_is_absent")
"""
    python(root, code)


def test_the_checkouts_own_methods_of_net_are_added(root):
    own_pycaffe = """
import library_that_is_absent
from collections import Counter
from ._caffe import Net, QuantumSolver
def _Net_types(self):
    return Counter(layer.type for layer in self.layers)
Net.types = property(_Net_types)
Net.blobs = Net.forward = property(_Net_types)
"""
    fill(root, {"python/caffe/pycaffe.py": own_pycaffe, "net.prototxt": BARE_BN})
    main(["adopt", root])
    code = "import caffe; net = caffe.Net(path + '/../net.prototxt', caffe.TEST); print(*net.types, *net.forward())"
    assert python(root, code).stdout.split() == ["Input", "BN", "y"]


def test_stock_definitions_are_left_to_caffelite(tmp_path, monkeypatch):
    from types import ModuleType

    from caffelite.cli.checkout import changes

    stock = "def load(x):\n    return read(x, as_grey=True) / 2\ndef extra():\n    return load(1)\n"
    monkeypatch.setattr(changes, "_stock", lambda: changes.fingerprints(stock.encode()))
    ours = ModuleType("io")
    ours.load = str
    fill(tmp_path, {"io.py": stock.replace("grey", "gray").replace(":\n", ':  # a remark\n    "Words."\n')})
    changes.apply_changes(tmp_path / "io.py", ours, "caffe")
    assert (ours.load, ours.extra()) == (str, "1")


@pytest.mark.parametrize(("flags", "blobs"), [([], 2), (["--fork", "pspnet"], 4)])
def test_the_sources_show_the_fork(root, flags, blobs):
    fill(root, {"src/caffe/proto/caffe.proto": "optional BNMode bn_mode = 3;", "net.prototxt": BARE_BN})
    main(["adopt", root, *flags])
    code = "import caffe; print(len(caffe.Net(path + '/../net.prototxt', caffe.TEST).params['bn']))"
    assert int(python(root, code).stdout) == blobs


@pytest.mark.needs("sh")
def test_programs_need_no_environment_and_ignore_the_working_folder(root):
    fill(root, {"src/caffe/proto/caffe.proto": "optional BNMode bn_mode = 3;", "net.prototxt": BARE_BN})
    fill(root, {"argparse.py": "raise SystemExit(9)"})
    main(["adopt", root])
    moved = root.rename(root.with_name("moved"))

    def caffe(*words):
        return subprocess.run(["build/tools/caffe", *words], cwd=moved, env={"PATH": ""}, capture_output=True)

    assert caffe("summary", "net.prototxt").stdout.split()[-4:-2] == [b"Total", b"6"]  # two blobs, as in SegNet
    failed = caffe("train", "-solver", Path("no such.prototxt"))
    assert (failed.returncode, b"no such.prototxt" in failed.stderr) == (1, True)


def test_undo_finds_a_build_folder_that_it_is_not_told_of(root):
    fill(root, {"cmake_build/tools/caffe": "machine code"})
    before = contents(root)
    assert main(["adopt", root, "--force", "--build_dir", "cmake_build"]) == 0
    assert main(["adopt", root, "--undo"]) == 0
    assert contents(root) == before


def test_undo_names_what_a_later_build_keeps_it_from_restoring(root, capsys):
    fill(root, {"build/tools/caffe": "old code"})
    assert main(["adopt", root, "--force"]) == 0
    fill(root, {"build/tools/caffe": "new code"})
    assert main(["adopt", root, "--undo"]) == 0
    assert "Left build/tools/caffe.before-adopt alone" in capsys.readouterr().out
    assert sorted(filter(None, contents(root / "build").values())) == [b"new code", b"old code"]
