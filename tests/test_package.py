import ast
import importlib
import inspect
import io
import logging
import os
import subprocess
import sys

import pytest

import caffe
import caffelite
from caffelite.support import progress, runtime
from caffelite.support.log import log, stderr_handler


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, env=os.environ | environment
    )


@pytest.mark.parametrize("name", ["io", "proto", "proto.caffe_pb2", "net_spec", "draw", "coord_map", "detector"])
def test_caffes_modules_are_ours(name):
    module = importlib.import_module(f"caffe.{name}")
    assert module is importlib.import_module(f"caffelite.{name}")
    assert module.__spec__.name == f"caffelite.{name}"


def test_pycaffes_private_modules():
    from caffe._caffe import BlobVec
    from caffe.pycaffe import Timer

    assert caffe is caffelite
    assert (BlobVec, Timer) == (caffe._caffe.BlobVec, caffe.Timer)
    with pytest.raises(ModuleNotFoundError, match=r"caffe\.absent"):
        importlib.import_module("caffe.absent")


def test_every_name_is_listed_and_loads():
    names = {}
    exec("from caffe import *", names)
    assert {"Net", "Layer", "AdamSolver", "get_solver", "TRAIN", "io", "layers", "NetSpec"} <= set(names)
    assert set(caffe.__all__) <= set(dir(caffe))
    assert not hasattr(caffe, "absent")


def test_type_checkers_see_every_name():
    tree = ast.parse(inspect.getsource(caffelite))
    assert set(caffe.__all__) <= {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}


def test_submodules_do_not_replace_pycaffes_log_and_layers():
    base = importlib.import_module("caffelite.layers.base")
    assert (caffe.log, caffe.layers) == (runtime.log, caffe.net_spec.layers)
    assert caffelite.layers.base is base


def test_heavy_libraries_wait_until_they_are_needed():
    code = """
import sys
loaded = lambda *names: print([name for name in names if name in sys.modules], file=sys.stderr)
import caffe, caffelite.cli
caffelite.cli.main(["--help"])
loaded("numpy", "google.protobuf", "rich")
caffe.io.Transformer, caffe.NetSpec, caffe.draw, caffe.coord_map
loaded("numba", "h5py", "PIL", "lmdb", "rich", "matplotlib", "pydot")
caffe.log("hidden by the environment")
"""
    assert python(code, GLOG_minloglevel="1").stderr == "[]\n[]\n"


@pytest.fixture
def log_level():
    level = stderr_handler.level
    stderr_handler.setLevel(logging.INFO)
    yield
    stderr_handler.setLevel(level)


def test_log_lines_name_the_caller_and_obey_init_log(capsys, log_level):
    caffe.log("100% done")
    caffe.init_log(1)
    caffe.log("hidden")
    caffe.init_log(0, False)
    log.warning("hidden")
    (line,) = capsys.readouterr().err.splitlines()
    assert "test_package.py:" in line
    assert line.endswith("] 100% done")


def test_asking_for_a_gpu_warns_once(capsys, log_level):
    caffe.set_mode_gpu.cache_clear()
    for _ in range(3):
        caffe.set_mode_gpu()
        caffe.set_device(1)
    assert capsys.readouterr().err.count("runs on the CPU") == 1
    assert not caffe.has_nccl()
    with pytest.raises(caffe.CaffeError, match="NCCL"):
        caffe.NCCL.new_uid()


def test_timer(monkeypatch):
    clock = iter([1.0, 1.25, 5.0, 7.0])
    monkeypatch.setattr(runtime, "perf_counter", lambda: next(clock))
    timer = caffe.Timer()
    assert timer.ms == 0
    timer.start()
    timer.start()
    assert (timer.ms, timer.ms) == (250, 250)
    with timer:
        pass
    assert timer.ms == 2000


def test_progress_is_silent_off_a_terminal(capsys):
    assert list(progress.track(iter("abc"), "Reading")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_progress_on_a_terminal_keeps_text_and_results(capsys, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    for item in progress.track("ab", "[/red] :smile:"):
        print(item)
        print("[/bold] :smile:", file=sys.stderr)
    assert capsys.readouterr().out == "a\nb\n"
    assert all(text in terminal.getvalue() for text in ("[/red] :smile:", "2/2", "[/bold] :smile:\n"))
