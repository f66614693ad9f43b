"""Kinds of core and their caches, and what launchers leave a process."""

import os
import struct
import subprocess
import sys

import pytest

from caffelite.errors import CaffeError
from caffelite.solvers.mpi import world
from caffelite.support import launch, processor

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")
SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000"}


@pytest.fixture
def describe(tmp_path, monkeypatch):
    def write(name, values):
        for number, value in enumerate(values):
            (path := tmp_path / f"system/cpu/cpu{number}/{name}").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    monkeypatch.setattr(processor, "DEVICES", tmp_path)
    return write


@pytest.fixture
def environment(monkeypatch):
    return lambda settings: [monkeypatch.setenv(name, str(value)) for name, value in settings.items()]


def threads(count):
    return processor.worthwhile_threads(processor.thread_speeds(set(range(count))))


@on_linux
@pytest.mark.parametrize(
    ("capacities", "count"),
    [([1024] * 4, 4), ([414] * 4 + [1024] * 4, 4), ([544] * 4 + [1024] * 2, 6), ([250] * 4 + [870] * 3 + [1024], 4)],
)
def test_little_cores_are_left_out_where_they_would_hold_the_others_up(describe, capacities, count):
    describe("cpu_capacity", capacities)
    assert threads(len(capacities)) == count


@on_linux
def test_efficiency_cores_keep_up_with_threads_that_share_a_core(describe, tmp_path):
    describe("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5])
    (tmp_path / "cpu_atom").mkdir()
    (tmp_path / "cpu_atom/cpus").write_text("4-5\n")
    assert threads(6) == 6
    assert processor.worthwhile_threads(processor.thread_speeds({0, 2, 4, 5})) == 2


@on_linux
def test_the_cache_is_a_big_cores_share(describe, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    describe("cpu_capacity", [400, 400, 1024, 1024])
    describe("cache/index2/level", [2] * 4)
    describe("cache/index2/size", ["256K", "256K", "2048K", "2048K"])
    describe("cache/index2/shared_cpu_list", ["0-1", "0-1", "2-3", "2-3"])
    assert processor.level2_bytes() == 1 << 20


def test_windows_records():
    cores = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, 0, *core, 0) for core in [(1, 1, 3), (0, 1, 4), (0, 1, 8)])
    caches = [(1, 48 << 10, 3), (2, 4 << 20, 12), (2, 1280 << 10, 3)]
    caches = b"".join(struct.pack("<IIB3xI22xHQH6x", 2, 56, level, size, 1, mask, 0) for level, size, mask in caches)
    assert processor.windows_speeds(cores) == [0.5, 0.5, 0.4, 0.4]
    assert processor.windows_level2(cores, caches) == 1280 << 10


def test_an_m1(monkeypatch):
    numbers = {"optional.arm64": 1, "perflevel1.logicalcpu": 4, "perflevel0.l2cachesize": 12 << 20}
    settings = {f"hw.{name}": struct.pack("<i", n) for name, n in (numbers | {"perflevel0.cpusperl2": 4}).items()}
    settings["hw.perflevel1.name"] = b"Efficiency\0"
    monkeypatch.setattr(processor, "_sysctl", lambda name: settings.get(name, b""))
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        found = threads(8), processor.level2_bytes()
    assert found == (4, 3 << 20)


@on_linux
@pytest.mark.parametrize("more", [{}, {"PMI_RANK": 0, "PMI_SIZE": 4}])
def test_a_command_typed_into_srun_is_no_job(environment, more):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as shell:
        environment(SRUN | more | {"SLURM_TASK_PID": shell.pid})
        assert launch.launch() == (0, 1)
        environment({"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0})
        assert launch.launch() == (0, 2)


@on_linux
def test_a_job_that_was_started_from_there_is_one(environment):
    environment(SRUN | {"SLURM_TASK_PID": os.getpid()})
    assert launch.launch() == (0, 4)


@on_linux
@pytest.mark.parametrize(
    ("own", "settings", "share"),
    [
        ({1, 5}, {}, [2, 6, 3, 7]),
        ({1, 5}, {"OMPI_MCA_hwloc_base_binding_policy": "core"}, None),
        ({0, 1, 2}, {}, None),
        ({1, 5}, {"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, None),
    ],
)
def test_a_rank_on_one_core_takes_its_share_of_whole_cores(describe, environment, monkeypatch, own, settings, share):
    describe("topology/thread_siblings_list", ["0,4", "1,5", "2,6", "3,7"] * 2)
    environment({"OMPI_COMM_WORLD_LOCAL_RANK": 1, "OMPI_COMM_WORLD_LOCAL_SIZE": 2} | settings)
    bound = {}
    monkeypatch.setattr(launch, "_launchers_cores", lambda: set(range(8)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: own)
    monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)
    launch.take_share_of_host()
    assert bound.get(0) == share


def test_a_missing_mpi_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").touch()
    (tmp_path / "mpi4py/MPI.py").write_text("raise RuntimeError('cannot load MPI library\\nlibmpi.so: not found')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("mpi4py", "mpi4py.MPI"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the end of the test puts back what was there
        del sys.modules[name]
    with pytest.raises(CaffeError, match=r"needs an MPI library.*pip install mpich"):
        world.World()
