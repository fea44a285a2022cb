"""The thread count and the memory limit follow the limits of the process."""

import os
import subprocess
import sys

import pytest

from sepset.runtime import resources
from sepset.runtime.options import Options


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    def write_cgroup_files(membership, files):
        (tmp_path / "cgroup").write_text(membership)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        resources._read_cpu_quotas.cache_clear()
        resources.get_usable_memory.cache_clear()

    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    yield write_cgroup_files
    resources._read_cpu_quotas.cache_clear()
    resources.get_usable_memory.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "300000 100000"}, 3),
        ("0::/\n", {"cpu.max": "max 100000"}, 64),
        ("0::/\n", {"cpu.max": "20000 100000"}, 1),
        ("0::/\n", {"cpu.max": "10000000 100000"}, 64),
        ("0::/jobs/a\n", {"jobs/cpu.max": "150000 100000", "jobs/a/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/a\n", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_threads_follow_cpu_quota(create_cgroups, membership, files, expected):
    create_cgroups(membership, files)
    assert Options({}).threads == expected
    assert Options({"threads": 5}).threads == 5


@pytest.mark.parametrize(("v2_limit", "v1_limit"), [(5000, 7000), (7000, 5000)])
def test_memory_limit_follows_lowest_cgroup_limit(create_cgroups, v2_limit, v1_limit):
    files = {"jobs/memory.max": v2_limit, "jobs/a/memory.max": "max", "memory/b/memory.limit_in_bytes": v1_limit}
    create_cgroups("0::/jobs/a\n4:memory:/b\n1:cpu:/\n", files)
    assert Options({}).memory_limit == 2500


def test_threads_follow_python_cpu_count():
    script = "from sepset.runtime.options import Options; print(Options({}).threads)"
    environment = os.environ | {"PYTHON_CPU_COUNT": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"
