import os

import pytest

from optim.runtime import cgroups, cores


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Simulate a machine with 64 cores. Returns a function that writes its cgroup files."""
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", tmp_path)
    monkeypatch.setattr(cores, "_thread_count", None)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for variable in cores._THREAD_LIMIT_VARIABLES + cores._LOCAL_RANK_COUNT_VARIABLES:
        monkeypatch.delenv(variable, raising=False)

    def write_files(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(contents + "\n")

    cores._count_machine_cores.cache_clear()
    yield write_files
    cores._count_machine_cores.cache_clear()


def describe_v1_quota(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"membership": "0::/", "cpu.max": "max 100000"}, 64),
        ({"membership": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"membership": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"membership": "0::/", "cpu.max": "99900000 100000"}, 64),
        ({"membership": "0::/a/b", "a/cpu.max": "200 100", "a/b/cpu.max": "400 100"}, 2),
        ({"membership": "3:cpu:/", **describe_v1_quota("cpu", "-1")}, 64),
        ({"membership": "3:cpu,cpuacct:/host/id", **describe_v1_quota("cpu,cpuacct", "400000")}, 4),
        ({"membership": "4:cpuset:/a\n3:cpu:/b", **describe_v1_quota("cpu/b", "500000")}, 5),
    ],
)
def test_default_thread_count_respects_the_cpu_quota(create_cgroups, files, expected):
    create_cgroups(files)
    assert cores.getNumThreads() == expected


def test_mpi_ranks_divide_the_quota(create_cgroups, monkeypatch):
    create_cgroups({"cpu.max": "800000 100000"})
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
    assert cores.getNumThreads() == 2


def test_explicit_thread_count_overrides_the_quota(create_cgroups):
    create_cgroups({"cpu.max": "100000 100000"})
    cores.setNumThreads(3)
    assert cores.getNumThreads() == 3
