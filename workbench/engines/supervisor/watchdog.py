"""Distinguish an engine that hangs from one that is slow."""

import os
from contextlib import suppress
from typing import Literal

import psutil

from workbench.types.plan import Plan
from workbench.types.records import StepRecord

STOPPED_S = 3
ASLEEP_S = 5
ASLEEP_LOADING_S = 60  # a network's disk may take a while
SPINNING_S = 30
UNTIMED_S = 600  # for work whose length cannot be estimated: a server's, a first step, tokenizing
_STEP_MARGIN = 20
_LEAST_WORK = 0.1  # in CPU seconds; a megabyte read counts as much

Activity = Literal["load", "step", "other"]


class Watchdog:
    """A Watchdog detects a hung engine.

    It counts its own ticks and not the clock, so a laptop's sleep is no hang.
    """

    def __init__(self, plan: Plan, pid: int | None) -> None:
        self._plan = plan
        self._is_on = os.environ.get("WORKBENCH_WATCHDOG") != "off"
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = None if plan.in_kernel or pid is None else psutil.Process(pid)
        self._longest_step_s = self._work = 0.0
        self._stalled_s = self._stopped_s = self._asleep_s = 0.0

    def record_progress(self, step: StepRecord | None = None) -> None:
        """Restart the hang timer. A finished `step` also shows how long a step may take."""
        self._stalled_s = self._asleep_s = 0
        if step:  # a short prompt's step says how long a full one may take
            scale = self._plan.max_step_tokens / step.prefill_tokens if step.prefill_tokens >= 64 else 1
            self._longest_step_s = max(self._longest_step_s, step.duration_s * scale)

    def tick(self, seconds: float, awaited: Activity | None) -> str | None:
        """Advance the timers by `seconds`. Return how the engine hangs, or None if it does not.

        `awaited` is the activity that someone is waiting for, if any.
        """
        if not self._is_on:
            return None
        self._stalled_s = self._stalled_s + seconds if awaited else 0
        is_stopped, work = self._read_processes()
        self._stopped_s = self._stopped_s + seconds if is_stopped else 0
        if not self._stalled_s or abs(work - self._work) > _LEAST_WORK:
            self._work, self._asleep_s = work, 0
        elif (
            self._process
            and self._plan.device == "cpu"
            and not (self._plan.python or self._plan.options.hosts)
        ):
            self._asleep_s += seconds  # elsewhere, a process sleeps while its GPU or its children work
        # In the kernel, a busy cell can slow a step a hundred times, and a wrong verdict is final.
        is_timed = awaited == "step" and self._longest_step_s and not self._plan.in_kernel
        limit = max(SPINNING_S, _STEP_MARGIN * self._longest_step_s) if is_timed else UNTIMED_S
        if self._stopped_s >= STOPPED_S:
            return "its process was suspended"
        if self._asleep_s >= (ASLEEP_LOADING_S if awaited == "load" else ASLEEP_S):
            return f"it did no work for {self._asleep_s:.0f} s while requests waited"
        return f"it got no further for {limit:.0f} s" if self._stalled_s >= limit else None

    def _read_processes(self) -> tuple[bool, float]:
        """Return whether a process is suspended, and a count that grows with any work."""
        is_stopped, work = False, 0.0
        with suppress(psutil.Error):
            if self._process:
                # Finding the children reads every process of the machine.
                children = self._process.children(recursive=True) if self._stalled_s > 1 else []
                for process in (self._process, *children):
                    is_stopped |= process.status() == psutil.STATUS_STOPPED
                    work += sum(process.cpu_times()[:2])
                    # Mapped weights come in from the disk. macOS does not count that.
                    if hasattr(process, "io_counters"):
                        with suppress(psutil.AccessDenied):
                            work += process.io_counters().read_bytes / 1e7
        return is_stopped, work
