import os
import subprocess
import sys
from pathlib import Path

import pytest

from caffelite.backends.cpu import target
from caffelite.backends.cpu.compiler import codegen
from caffelite.backends.cpu.compiler.jit import Kernel
from caffelite.errors import CaffeError

NEHALEM = "cx16 popcnt sahf sse3 ssse3 sse4.1 sse4.2"
HASWELL = f"{NEHALEM} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"
NET = 'input: "x" input_shape { dim: 3 } layer { name: "y" type: "ReLU" bottom: "x" top: "y" }'
PREDICT = "import caffe; print(caffe.Net('net.prototxt', caffe.TEST).forward(x=[-1, 2, 3])['y'].sum())"

on_x86 = pytest.mark.skipif(not target.IS_X86, reason="these are x86's features")


def python(*arguments, **settings):
    own = {"CAFFELITE_CACHE": "cache", "GLOG_minloglevel": "0", "CAFFELITE_LANES": "", **settings}
    return subprocess.run([sys.executable, *arguments], env=os.environ | own, capture_output=True, text=True)


@on_x86
@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("sse3 ssse3", "sse2"),
        (NEHALEM, "sse4"),
        (f"{NEHALEM} avx f16c", "avx"),
        (HASWELL, "avx2"),
        (HASWELL.replace(" fma", ""), "avx"),
        (f"{HASWELL} avx512f avx512cd", "avx2"),
        (SKYLAKE, "avx512"),
        (f"{SKYLAKE} avx512bf16 sse4a", "avx512-bf16"),
        (f"{SKYLAKE} avx512bf16 avx512fp16", "avx512"),
    ],
)
def test_features_choose_the_target_whatever_the_name(features, name):
    assert target.best_target("generic", features.split()) == name


@on_x86
@pytest.mark.parametrize(
    ("cpu", "listed", "name"), [("haswell", "+avx,+avx2,+fma", "avx2"), ("generic", None, "sse2"), ("", None, "avx512")]
)
def test_numbas_variables_hold_the_target_down(monkeypatch, cpu, listed, name):
    monkeypatch.setattr(target, "HOST_FEATURES", set(SKYLAKE.split()))
    monkeypatch.setattr(os, "environ", {"NUMBA_CPU_NAME": cpu} | ({"NUMBA_CPU_FEATURES": listed} if listed else {}))
    assert target._default_target() == name


def test_kernels_that_were_warmed_for_another_target_serve_it():
    Path("net.prototxt").write_text(NET)
    oldest, *_, newest = target.TARGETS
    done = python("-m", "caffelite", "warmup", "--model", "net.prototxt", "--target", oldest, "--target", newest)
    assert done.returncode == 0, done.stderr
    assert {folder.name[:-17] for folder in Path("cache").glob("*-*")} == {oldest, newest}
    done = python("-c", PREDICT, CAFFELITE_TARGET=oldest)
    assert done.stdout.split() == ["5.0"]
    assert "Network initialization done" in done.stderr
    assert "Compiling" not in done.stderr


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(target, "HOST_FEATURES", set())
    monkeypatch.setattr(target, "TARGET", [*target.TARGETS.values()][-1])
    with pytest.raises(CaffeError, match="this processor can run only"):
        target.require_runnable()


def test_the_lightly_optimised_kernels_exist():
    modules = [module for name, module in sys.modules.items() if name.startswith("caffelite.backends")]
    names = {each.emit.__name__ for module in modules for each in vars(module).values() if isinstance(each, Kernel)}
    assert names >= codegen.WRITTEN_OUT
