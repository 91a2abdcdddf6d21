"""Send calls to a model, from a number of clients or at a rate, and time them."""

import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from workbench.api.deployment import Deployment
from workbench.api.request_group import RequestGroup
from workbench.benchmarking.workload import Call
from workbench.types.errors import Failure, UnavailableError, WorkbenchError
from workbench.types.events import Delta, Event, Failed, Finished
from workbench.types.interrupts import with_cleanup

_CANCELLED = Failure.of(UnavailableError("The request was cancelled."))


@dataclass
class Timing:
    """A Timing holds the moments of one call. A count that a server does not report is None."""

    due: float
    num_requests: int
    first_token: float | None = None
    ended: float = 0
    failure: Failure | None = None
    endings: list[Event] = field(default_factory=list)

    def count(self, name: str) -> int | None:
        counts = [getattr(each.usage, name) for each in self.endings if isinstance(each, Finished)]
        return None if None in counts else sum(counts)


def arrivals(rate: float, seed: int) -> Iterable[float]:
    """Yield the times of a Poisson process, the first at 0. One seed gives the same pattern at any rate."""
    rng, seconds = random.Random(seed), 0.0
    while True:
        yield seconds
        seconds += rng.expovariate(1) / rate


class Run:
    """A Run sends one load. Each call's time counts from when it was due, however late it is sent."""

    def __init__(self, deployment: Deployment, on_progress: Callable[[int], None]) -> None:
        self._group, self._on_progress = RequestGroup(deployment), on_progress
        self._ended: SimpleQueue[Timing] = SimpleQueue()
        self._timings: list[Timing] = []
        self._num_ended = 0

    def from_clients(self, calls: Iterable[Call], num_clients: int) -> list[Timing]:
        """Have each client send its next call when its last has ended."""

        def send() -> None:
            for index, call in enumerate(calls):
                if index >= num_clients:
                    self._await_one()
                self._send(call, time.perf_counter())

        return self._finish(send)

    def at_times(self, calls: Iterable[Call], offsets: Iterable[float]) -> list[Timing]:
        """Send each call at its time, whether or not the earlier ones have ended."""

        def send() -> None:
            start = time.perf_counter()
            for call, offset in zip(calls, offsets, strict=False):
                while (wait_s := start + offset - time.perf_counter()) > 0:
                    with suppress(Empty):
                        self._await_one(wait_s)
                self._send(call, start + offset)

        return self._finish(send)

    def _finish(self, send: Callable[[], None]) -> list[Timing]:
        def send_and_wait() -> list[Timing]:
            send()
            while self._num_ended < len(self._timings):
                self._await_one()
            return self._timings

        return with_cleanup(send_and_wait, self._group.close)

    def _await_one(self, timeout: float | None = None) -> None:
        self._ended.get(timeout=timeout)
        self._num_ended += 1
        self._on_progress(self._num_ended)

    def _send(self, call: Call, due: float) -> None:
        self._timings.append(timing := Timing(due, len(call)))

        def on_event(event: Event) -> None:
            if isinstance(event, Delta):
                timing.first_token = timing.first_token or time.perf_counter()
            elif isinstance(event, Finished | Failed):
                if isinstance(event, Failed) or event.reason == "cancelled":
                    timing.failure = event.failure if isinstance(event, Failed) else _CANCELLED
                timing.endings.append(event)
                if timing.endings[timing.num_requests - 1 :] and timing.endings[-1] is event:
                    timing.ended = time.perf_counter()
                    self._ended.put(timing)

        for request in call:
            try:
                self._group.submit(request, on_event)
            except WorkbenchError as error:
                on_event(Failed(Failure.of(error)))
