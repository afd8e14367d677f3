"""The cores and memory that this process may use, also in a container or a Slurm job, and two tunings of them."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
GPU_WORKERS = "ONEFILE_RL_GPU_WORKERS"  # a sweep sets it for its runs


def _cgroup_files(controller: str, name: str) -> Iterator[str]:
    """The text of the file `name` in this process's control group and in each parent.

    `controller` is "cpu" or "memory" for cgroups version 1, and "" for version 2.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for folder in Path(group.lstrip("/"), name).parents:
                with contextlib.suppress(OSError):
                    yield (CGROUP_ROOT / controller / folder / name).read_text().strip()


def memory_limit() -> int:
    """The bytes that this process may use."""
    limits = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max"), *_ulimits()])


def _ulimits() -> Iterator[int]:
    """`ulimit -d` and `-v`, less the memory that counts towards them but is only reserved."""
    for kind, counted in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            memory = psutil.Process().memory_info()
            yield limit - max(0, getattr(memory, counted, 0) - memory.rss)


def core_ids() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cores() -> int:
    """How many cores this process can keep busy."""
    version_1 = zip(_cgroup_files("cpu", "cpu.cfs_quota_us"), _cgroup_files("cpu", "cpu.cfs_period_us"), strict=False)
    quotas = [*map(str.split, _cgroup_files("", "cpu.max")), *version_1]
    return min([len(core_ids()), *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def workers_on_this_gpu() -> int:
    return int(os.environ.get(GPU_WORKERS) or 1)


def state_folder() -> Path:
    """Where the package keeps what it remembers for this user."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "onefile-rl")


def keep_freed_memory(largest: int = 32 << 20, most: int = 256 << 20) -> None:
    """Stop glibc from handing activations back after each update, only to fault them in again.

    It keeps blocks of up to `largest` bytes, and up to `most` bytes at the top of the heap.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_arena_max = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, largest)
        libc.mallopt(m_trim_threshold, most)
        libc.mallopt(m_arena_max, 1)  # or each thread would hold on to freed memory of its own


def rest_idle_threads() -> None:
    """Put torch's threads to sleep. After an operation they spin for a while, on cores that environments could use."""
    if pause := _openmp_pause():
        pause(1)  # omp_pause_soft


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # torch was built with another OpenMP, or an older one
        return None
