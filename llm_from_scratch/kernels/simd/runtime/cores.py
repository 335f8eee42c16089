"""How many cores this process can keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

# Between them, each set of files holds a group's CPU time and the period that it is for.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def available_cores(
    cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores that this process may run on, or fewer if a control group above it has a quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores, own = len(affinity(0)) if affinity else os.cpu_count() or 1, Path()
    with suppress(OSError):
        own = Path(membership.read_text().partition("0::/")[2].strip())
    for group in own, *own.parents:
        for files in QUOTA_FILES:
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                numbers = " ".join((cgroup / group / file).read_text() for file in files)
                quota, period = map(int, numbers.split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores
