"""The processors and memory that this process may use, within the limits of containers and job schedulers."""

import math
import os
import sys
from functools import cache
from pathlib import Path

_MEMORY_INFO_FILE = Path("/proc/meminfo")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def get_usable_cpu_count() -> int:
    """Return the CPU count of the affinity mask or PYTHON_CPU_COUNT, or the control group's quota if that is lower."""
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas()])


@cache
def get_usable_memory() -> int:
    """Return the minimum of the machine's memory, the control group's limit and the address-space limit, in bytes."""
    limits = [_read_physical_memory(), *_read_memory_limits()]
    if sys.platform.startswith(("linux", "freebsd")):
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))


@cache
def _read_cpu_quotas() -> tuple[int, ...]:
    """Return each quota of the process's control groups, rounded up to a CPU count."""
    cpu_counts = []
    for directory in _list_cgroup_directories("cpu"):
        quota_and_period = _read_integers(directory / "cpu.max")
        if not quota_and_period:  # cgroup v1 has a file for each
            quota_and_period = _read_integers(directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us")
        if len(quota_and_period) == 2:
            quota, period = quota_and_period
            cpu_counts.append(math.ceil(quota / period))
    return tuple(cpu_counts)


def _read_physical_memory() -> int:
    """Return the machine's memory in bytes. Linux's own report avoids importing psutil, which delays a first query."""
    kilobyte_counts = _read_integers(_MEMORY_INFO_FILE)  # the first is MemTotal
    if kilobyte_counts:
        return 1024 * kilobyte_counts[0]
    import psutil

    return psutil.virtual_memory().total


def _read_memory_limits() -> list[int]:
    limits = []
    for directory in _list_cgroup_directories("memory"):
        limits += _read_integers(directory / "memory.max", directory / "memory.limit_in_bytes")
    return limits


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return the directories of the process's groups and their ancestors, in cgroup v2 and in v1's `controller`."""
    if not os.access(_CGROUP_MEMBERSHIP_FILE, os.R_OK):
        return []
    directories = []
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        hierarchy = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
        group = Path(group_name.lstrip("/"))
        directories += [hierarchy / ancestor for ancestor in (group, *group.parents)]
    return directories


def _read_integers(*paths: Path) -> list[int]:
    """Return the non-negative integers in those files that exist. "max" and -1, which mean no limit, are skipped."""
    tokens = []
    for path in paths:
        if os.access(path, os.R_OK):
            tokens += path.read_text().split()
    return [int(token) for token in tokens if token.isdigit()]
