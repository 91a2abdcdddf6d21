"""A step uses as many threads as there are free cores.

Threads meet at a barrier many times in a step. If one of them must share its core with a busy cell, all
wait for it, and two threads are then several times slower than one.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

_WINDOW_S = 0.2  # the system counts in ticks of 10 ms
_RETRY_WINDOWS = 50  # on a host that is always full, only trying shows what our share is
_RESTING = 0.25  # of a core


class CpuTimes(NamedTuple):
    """CpuTimes holds running totals, in seconds."""

    clock: float
    own: float
    spare: float  # of the cores that we may use


def read_cpu_times() -> CpuTimes:
    cores = psutil.cpu_times(percpu=True)
    process = psutil.Process()
    allowed = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores)))
    mine = [core for index, core in enumerate(cores) if index in allowed]
    # A container may number its cores anew.
    times = mine if len(mine) == len(allowed) else cores
    spare = sum(getattr(core, kind, 0.0) for core in times for kind in ("idle", "iowait", "steal"))
    return CpuTimes(time.monotonic(), time.process_time(), spare)


class Threads:
    """Threads adapts a library's thread count to the free cores, up to `most`. `apply` sets the count."""

    def __init__(self, most: int, apply: Callable[[int], object]) -> None:
        self._most, self._apply, self._count = most, apply, most
        self._before, self._num_short_windows = read_cpu_times(), 0

    def adjust(self) -> None:
        """Update the thread count. Call this before each step."""
        if self._most == 1 or time.monotonic() - self._before.clock < _WINDOW_S:
            return
        before, self._before = self._before, read_cpu_times()
        seconds, own, spare = (now - then for now, then in zip(self._before, before, strict=True))
        count = min(self._most, max(1, int((own + spare) / seconds + 0.45)))
        self._num_short_windows = self._num_short_windows + 1 if count < self._most else 0
        # What others did while we rested says little about now.
        if own < _RESTING * seconds or self._num_short_windows % _RETRY_WINDOWS == 0:
            count = self._most
        if count != self._count:
            self._count = count
            self._apply(count)
