"""A fake clock lets a test pass minutes of a supervisor's time in milliseconds."""

import threading
from math import inf

from workbench.engines.supervisor.clock import Clock

_POLL_S = 0.001


class FakeClock(Clock):
    """Time moves only in `advance`. One other thread may wait on this clock: set `thread` to it."""

    def __init__(self):
        self._now = self._horizon = 10_000.0
        self.thread = None
        self._waiting_for = None  # that thread's event and deadline
        self._lock = threading.Lock()

    def now(self):
        return self._now

    def wait(self, event, seconds):
        with self._lock:
            deadline = inf if seconds is None else self._now + seconds
            self._waiting_for = event, deadline
        while True:
            with self._lock:
                if (is_set := event.is_set()) or deadline <= self._horizon:
                    self._now = self._now if is_set else deadline
                    self._waiting_for = None
                    return is_set
            event.wait(_POLL_S)

    def advance(self, seconds=0):
        """Let `thread` do all that falls due within `seconds`. Return once it waits again, or has ended."""
        with self._lock:
            self._horizon += seconds
        while not self._settle():
            threading.Event().wait(_POLL_S)

    def _settle(self):
        with self._lock:
            if self._waiting_for:
                event, deadline = self._waiting_for
                is_settled = not event.is_set() and deadline > self._horizon
            else:
                is_settled = not (self.thread and self.thread.is_alive())
            if is_settled:
                self._now = self._horizon
            return is_settled
