"""Requests go to the engine if there is one, and otherwise wait for the next."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from workbench.engines.base import Engine
from workbench.engines.input_budget import InputBudget
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.supervisor.clock import Clock
from workbench.engines.supervisor.watchdog import Activity
from workbench.types.errors import Failure
from workbench.types.events import Delta, Event, Failed, Finished, Pooled, Usage
from workbench.types.requests import AnyRequest, needs_model

_REFUSAL_S = 0.5


@dataclass(eq=False)
class PendingRequest:
    """A PendingRequest pairs the caller's stream (`outer`) with the engine's (`inner`), once it has one."""

    request: AnyRequest
    outer: EventStream
    inner: EventStream | None = None
    is_accepted: bool = False
    age_s: float = 0  # as the supervisor's ticks count it


class RequestQueue:
    """A RequestQueue holds a supervisor's open requests.

    `on_output` is called for each token or vector that the engine gives. `wake` is called when the
    supervisor must act. `explain` adds remedies and the log to a request's failure.
    """

    def __init__(
        self,
        limit: int,
        explain: Callable[[Failure], Failure],
        on_output: Callable[[], None],
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        self._explain, self._on_output, self._wake, self._clock = explain, on_output, wake, clock
        self._streams = OpenStreams(limit)
        self._budget = InputBudget()
        self._pending: dict[str, PendingRequest] = {}
        self._engine: Engine | None = None
        self._used_at = self._clock.now()
        self._lock = threading.RLock()

    @property
    def is_awaited(self) -> bool:
        """Return whether any request is open."""
        return bool(self._pending)

    @property
    def pending(self) -> list[PendingRequest]:
        """Return the open requests, the oldest first."""
        return list(self._pending.values())

    @property
    def oldest_unread(self) -> str | None:
        """Return the id of the oldest request that the engine has been given and has not accepted."""
        return next((each.request.id for each in self.pending if each.inner and not each.is_accepted), None)

    def awaited_activity(self, *, is_server: bool) -> Activity | None:
        """Return what the open requests wait for. Those that only tokenize never wait for a step."""
        computed = (each for each in self.pending if needs_model(each.request))
        if is_server:  # it may accept a request only with its first token, but refuses one at once
            return "step" if any(each.age_s > _REFUSAL_S for each in computed) else None
        return "step" if any(each.is_accepted for each in computed) else "input" if self._pending else None

    def age(self, seconds: float) -> None:
        for pending in self.pending:
            pending.age_s += seconds

    def submit(self, request: AnyRequest) -> EventStream:
        def forget_when_ended(_: Event) -> None:
            if stream.ended and request.id in self._pending:
                self._used_at = self._clock.now()
                inner = self._pending.pop(request.id).inner
                self._budget.remove(request)
                if inner and not inner.ended:  # its reader has failed it
                    inner.cancel()

        stream = self._streams.open(request.id, partial(self.cancel, request.id))
        if stream.ended:
            return stream
        if refusal := self._budget.add(request):
            stream.put(Failed(refusal))
            return stream
        with self._lock:
            pending = self._pending[request.id] = PendingRequest(request, stream)
            stream.listen(forget_when_ended)
            if self._engine:
                self._forward(self._engine, pending)
            else:
                pending.request = replace(request, submitted=time.time())
                self._wake()
        return stream

    def open(self, engine: Engine) -> None:
        """Forward the waiting requests, and all later ones, to `engine`."""
        with self._lock:
            self._engine, self._used_at = engine, self._clock.now()
            for pending in list(self._pending.values()):
                self._forward(engine, pending)

    def pause(self, if_unused_for: float = 0) -> bool:
        """Make new requests wait, and return True.

        With `if_unused_for`, do nothing and return False unless the queue has been empty for that many
        seconds.
        """
        with self._lock:
            if if_unused_for and (self._pending or self._clock.now() - self._used_at < if_unused_for):
                return False
            self._engine = None
            return True

    def fail(self, failure: Failure, *, waiting_too: bool = False) -> None:
        """Fail the requests that an engine has been given, and with `waiting_too` all others."""
        for pending in list(self._pending.values()):
            if pending.inner or waiting_too:
                pending.outer.put(Failed(failure))

    def close(self, failure: Failure) -> None:
        self.pause()
        self._streams.close(failure)

    def _forward(self, engine: Engine, pending: PendingRequest) -> None:
        def relay(event: Event) -> None:
            if isinstance(event, Delta | Pooled) or (
                isinstance(event, Finished) and _has_computed(pending, event)
            ):
                self._on_output()
            pending.is_accepted = True
            if not isinstance(event, Failed):
                pending.outer.put(event)
            elif engine.failure:  # the supervisor fails it, once the model's state has changed
                self._wake()
            else:
                pending.outer.put(Failed(self._explain(event.failure)))

        if not pending.outer.ended:
            pending.inner = engine.submit(pending.request)
            pending.inner.listen(relay)

    def cancel(self, request_id: str) -> None:
        with self._lock:
            if pending := self._pending.get(request_id):
                if pending.inner:
                    pending.inner.cancel()
                else:
                    pending.outer.put(Finished("cancelled", Usage(None, 0)))


def _has_computed(pending: PendingRequest, ending: Finished) -> bool:
    return ending.reason != "cancelled" and needs_model(pending.request)
