"""Nets inside threads, forked and spawned processes, and places where the kernel cache is cold, damaged or absent."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from net_support import build, conv, layer, noise, source

import caffelite

SCRIPT = """
import caffe
spec = caffe.NetSpec()
spec.x = caffe.layers.Input(shape={"dim": [3]})
spec.y = caffe.layers.ReLU(spec.x)
print(caffe.Net(spec.to_proto(), caffe.TEST).forward(x=[-1, 2, 3])["y"].sum())
"""


def wide_net():
    return build(source("x", 4, 16, 24, 24), conv("x", "y", 16, 3), layer("ReLU", "y", "y", name="relu"))


def start(folder=None, first="", **environment):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("CAFFELITE_C", "XDG_", "GLOG"))
    }
    settings = inherited | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, "-c", first + SCRIPT],
        cwd=folder,
        env=settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def compiled(process):
    output, log = process.communicate(timeout=120)
    assert output == "5.0\n", log
    return "Compiling" in log


def test_nets_in_several_threads():
    nets, inputs = [wide_net() for _ in range(4)], [noise([4, 16, 24, 24], seed) for seed in range(4)]

    def passes(net, x):
        return [net.forward(x=x)["y"].copy() for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(passes, nets, inputs))
    for net, x, outputs in zip(nets, inputs, results):
        assert (np.array(outputs) == net.forward(x=x)["y"]).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_after_a_forward_pass():
    net, x, context = wide_net(), noise([4, 16, 24, 24]), multiprocessing.get_context("fork")
    expected = net.forward(x=x)["y"].copy()
    net.forward(x=-x)
    child = context.Process(target=lambda: sys.exit(not np.array_equal(net.forward(x=x)["y"], expected)), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert np.array_equal(net.forward(x=x)["y"], expected)


def test_spawn_after_a_forward_pass(capfd):
    wide_net().forward()
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(SCRIPT, {}), daemon=True)
    child.start()
    child.join(120)
    assert capfd.readouterr().out.split() == ["5.0"]


def test_a_cold_cache_filled_twice_at_once_and_then_damaged(tmp_path):
    both = [start(CAFFELITE_CACHE=tmp_path) for _ in range(2)]
    assert sum(map(compiled, both)) >= 1
    assert not compiled(start(CAFFELITE_CACHE=tmp_path))
    sound = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for path, content in sound.items():
        path.write_bytes(content[:-100] + bytes(100))
    assert compiled(start(CAFFELITE_CACHE=tmp_path))
    assert not compiled(start(CAFFELITE_CACHE=tmp_path))


@pytest.mark.skipif(os.name == "nt", reason="HOME does not place the cache here")
def test_a_read_only_install_with_no_home(tmp_path):
    for name in ("caffe", "caffelite"):
        package = Path(caffelite.__file__).parent.with_name(name)
        shutil.copytree(package, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "file").touch()  # no folder can be made under a file, even by root
    installed = {path: path.stat().st_mode for path in (tmp_path, *tmp_path.rglob("*"))}
    for path, mode in installed.items():
        path.chmod(mode & ~0o222)
    try:
        assert compiled(start(tmp_path, HOME=tmp_path / "file" / "home", PYTHONDONTWRITEBYTECODE=1))
        assert {tmp_path, *tmp_path.rglob("*")} == set(installed)  # root could have written here all the same
    finally:
        for path, mode in installed.items():
            path.chmod(mode)


@pytest.mark.parametrize(
    "settings",
    [
        {"OMP_NUM_THREADS": 0, "NUMBA_CPU_NAME": "junk", "NUMBA_DISABLE_JIT": 1, "GLOG_minloglevel": "INFO"},
        {"OMP_NUM_THREADS": "-2,junk", "NUMBA_OPT": 0, "NUMBA_BOUNDSCHECK": 1, "NUMBA_NUM_THREADS": "junk"},
    ],
)
def test_settings_for_other_programs_stop_nothing(tmp_path, settings):
    assert compiled(start(CAFFELITE_CACHE=tmp_path, **settings))


@pytest.mark.skipif(os.name == "nt", reason="this system cannot limit a file's size")
def test_a_full_kernel_cache_stops_nothing(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert compiled(start(first=full, CAFFELITE_CACHE=tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


SPARE = """
import time
from caffelite.backends.cpu.compiler import jit, store
from caffelite.backends.cpu.kernels.reduction import reduce_rows
jit.SPARE_DELAY = {delay}
reduce_rows.prepare("max")
while jit.SPARE_DELAY < 1 and not list(store.cache_folder().glob("reduce_rows-*")):
    time.sleep(0.01)
"""


@pytest.mark.parametrize(("delay", "count"), [(0, 1), (1000, 0)])
def test_nothing_waits_for_a_variant_that_is_only_prepared(tmp_path, delay, count):
    assert compiled(start(first=SPARE.format(delay=delay), CAFFELITE_CACHE=tmp_path))
    assert len(list(tmp_path.rglob("reduce_rows-*"))) == count
