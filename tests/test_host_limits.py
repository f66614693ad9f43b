import os

import pytest

from caffelite.support import host


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "memberships")
    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "2000000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
    ],
)
def test_a_quota_caps_the_cores(cgroup, monkeypatch, files, cores):
    monkeypatch.setattr(host, "allowed_cores", lambda: set(range(8)))
    cgroup(files)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    "files",
    [
        {
            "memberships": "0::/job/step/task",
            "job/cpu.max": "300000 100000",
            "job/step/cpu.max": "500000 100000",
            "job/step/memory.max": 2**20,
            "job/step/task/memory.max": "max",
            "other/memory.max": 1,
        },
        {
            "memberships": "4:memory:/slurm/job\n2:cpu,cpuacct:/job\n0::/",
            "cpu/job/cpu.cfs_quota_us": 300000,
            "cpu/job/cpu.cfs_period_us": 100000,
            "memory/slurm/memory.limit_in_bytes": 2**20,
        },
        {"memberships": "0::/docker/name/on/the/host", "cpu.max": "300000 100000", "memory.max": 2**20},
    ],
)
def test_the_least_limit_of_nested_groups_counts(cgroup, monkeypatch, files):
    monkeypatch.setattr(host, "allowed_cores", lambda: set(range(8)))
    cgroup(files)
    assert (host.usable_cores(), host.memory_limit.__wrapped__()) == (3, 2**20)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_share_caps_the_memory(cgroup, name):
    cgroup({name: "max"})
    assert host.memory_limit.__wrapped__() > 2**20
    cgroup({name: 2**20})
    assert host.memory_limit.__wrapped__() == 2**20


@pytest.mark.skipif(os.name == "nt", reason="devices have no major and minor number here")
@pytest.mark.parametrize(("kind", "shared"), [("ext4", False), ("nfs4", True), ("lustre", True)])
def test_network_file_systems_are_known_by_their_mounts(tmp_path, monkeypatch, kind, shared):
    device = tmp_path.stat().st_dev
    own = f"{os.major(device)}:{os.minor(device)}"
    (tmp_path / "mounts").write_text(f"1 0 999:9 / /home rw - nfs a:/b rw\n2 0 {own} / /data rw - {kind} disk rw\n")
    monkeypatch.setattr(host, "MOUNTS", tmp_path / "mounts")
    assert host.is_on_network(tmp_path) == shared
