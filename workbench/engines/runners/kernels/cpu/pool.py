"""A ThreadPool runs the kernels' jobs on the calling thread, with the help of others."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.library import Library

Array = NDArray[Any]

_ARENA_BYTES = 2**26
_MAX_YIELDS = 4000  # about a millisecond, which bridges the gap between two steps


def zeros(count: int, dtype: DTypeLike = np.float32, *, is_dense: bool = False) -> Array:
    """Return an aligned array that takes memory only where it is written, and gives it back when it is freed.

    One that `is_dense` is written from its start on, so it may have huge pages.
    """
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), mmap.MAP_PRIVATE)
    if is_dense and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count)


def address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


class Arguments:
    """Arguments is a record of `jobs`. It keeps alive the arrays whose addresses it holds."""

    def __init__(self, dtype: np.dtype[Any], **fields: object) -> None:
        self._record, self._values = np.zeros(1, dtype), dict[str, object]()
        self.address = address(self._record)
        self.update(**fields)

    def update(self, **fields: object) -> None:
        self._values |= fields
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                value = address(value)
            self._record[name] = value.address if isinstance(value, Arguments) else value or 0

    def replace(self, *fields: int) -> None:
        """Set all fields in their order, which is quicker than `update`. It keeps nothing alive."""
        self._record[0] = fields

    def release(self, *names: str) -> None:
        """Let go of arrays that are replaced before the next run."""
        for name in names:
            del self._values[name]


Job = tuple[int, Arguments]  # its kind, and its arguments


class Program:
    """A Program is a series of jobs, which all work on the same number of rows."""

    def __init__(self, series: Sequence[Job]) -> None:
        self._series = list(series)
        self.records = np.array([(kind, arguments.address, 0) for kind, arguments in series], jobs.JOB)
        self.address = address(self.records)


class ThreadPool:
    """A ThreadPool belongs to one model. Its helpers spin between jobs, and soon fall asleep without any."""

    def __init__(self, library: Library, num_threads: int) -> None:
        self.target, self.num_threads, self._main = library.target, num_threads, library.main
        self._control = zeros(jobs.CONTROL_SIZE, np.int64)
        self._control[jobs.YIELD_FUNCTION] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        self._scratch = zeros(jobs.SCRATCH_BYTES, np.uint8)
        self._addresses = address(self._control), address(self._scratch)
        self._helpers = [_Helper(library, self._control) for _ in range(num_threads - 1)]
        self._arena = zeros(0, np.uint8)
        self._running = threading.Lock()
        weakref.finalize(self, _dismiss, self._control, self._helpers)

    def allocate(self, num_bytes: int) -> Array:
        """Return zeroed bytes for weights. Small matrices lie side by side, to get huge pages too."""
        if num_bytes > _ARENA_BYTES // 4:
            return zeros(num_bytes, np.uint8, is_dense=True)
        if num_bytes > len(self._arena):
            self._arena = zeros(_ARENA_BYTES, np.uint8, is_dense=True)
        own, self._arena = self._arena[:num_bytes], self._arena[num_bytes + -num_bytes % 64 :]
        return own

    def run(self, program: Program, num_rows: int) -> None:
        if not num_rows:
            return
        with self._running:
            program.records["num_rows"] = num_rows
            for helper in self._helpers[: self.num_threads - 1]:
                helper.wake()
            self._main(*self._addresses, program.address, len(program.records), self.num_threads, 0)

    def use(self, num_threads: int) -> None:
        """Change the number of threads. Those that are no longer wanted go to sleep."""
        if num_threads < self.num_threads:
            self._control[jobs.IS_CLOSED] = 1
            for helper in self._helpers:
                helper.is_asleep.wait()
            self._control[jobs.IS_CLOSED] = 0
        self.num_threads = num_threads


class _Helper:
    def __init__(self, library: Library, control: Array) -> None:
        self.is_asleep, self.calls = threading.Event(), SimpleQueue[bool]()
        self.is_asleep.set()
        threading.Thread(
            target=self._serve, args=(library, control), name="workbench-kernels", daemon=True
        ).start()

    def wake(self) -> None:
        if self.is_asleep.is_set():
            self.is_asleep.clear()
            self.calls.put(True)

    def _serve(self, library: Library, control: Array) -> None:
        scratch = zeros(jobs.SCRATCH_BYTES, np.uint8)
        while self.calls.get():
            library.main(address(control), address(scratch), 0, 0, 0, _MAX_YIELDS)
            self.is_asleep.set()


def _dismiss(control: Array, helpers: list[_Helper]) -> None:
    control[jobs.IS_CLOSED] = 1
    for helper in helpers:
        helper.calls.put(False)
