"""How many cores and how much memory this process may use, inside a container or a Slurm job too."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_values(controller: str, name: str) -> Iterator[list[str]]:
    """The file `name` in this process's control group and in each parent. `controller` is "" for version 2."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for folder in (relative, *relative.parents):
                path = CGROUP_ROOT / controller / folder / name
                if os.access(path, os.R_OK):
                    yield path.read_text().split()


def memory_limit() -> int:
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(int(limit) for (limit,) in limits if limit.isdigit()), *_ulimits()])


def _ulimits() -> Iterator[int]:
    """`ulimit -d` and `-v`, less what they count that is reserved and not in use."""
    for kind, counted in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            import psutil

            memory = psutil.Process().memory_info()
            yield limit - max(0, getattr(memory, counted, 0) - memory.rss)


def core_ids() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cores() -> int:
    """How many cores this process can keep busy."""
    version_1 = zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), _cgroup_values("cpu", "cpu.cfs_period_us"), strict=False)
    quotas = [*_cgroup_values("", "cpu.max"), *(quota + period for quota, period in version_1)]
    return min([len(core_ids()), *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def _state_folder() -> Path:
    """What the package remembers for this account."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "onefile-rl")
