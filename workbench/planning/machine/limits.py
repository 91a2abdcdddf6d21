"""Read the cgroup limits of a container or a cluster job. Every group above this process may set one."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = {  # the limit, and what counts against it and cannot be reclaimed; version 2, then 1
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def memory_left() -> Iterator[int]:
    for group in _groups("memory"):
        for file, keys in _MEMORY_FILES.items():
            with suppress(OSError, ValueError):  # another version, or no limit
                usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                yield max(0, int((group / file).read_text()) - sum(int(usage.get(key, 0)) for key in keys))


def cores() -> Iterator[int]:
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _groups(controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_ROOT / controllers / part for part in (own, *own.parents))
