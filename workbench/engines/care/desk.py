"""Requests go to the engine if there is one, and otherwise wait for the next."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from workbench.engines.base import Engine
from workbench.engines.stream import EventStream, OpenStreams
from workbench.types.errors import Failure
from workbench.types.events import Event, Failed, Finished, Usage
from workbench.types.requests import AnyRequest


@dataclass(eq=False)
class _Ticket:
    request: AnyRequest
    outer: EventStream
    inner: EventStream | None = None
    is_accepted: bool = False


class Desk:
    """`on_event` hears that the engine is alive, and `wake` that the caretaker is needed."""

    def __init__(
        self,
        limit: int,
        explain: Callable[[Failure], Failure],
        on_event: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        self._explain, self._on_event, self._wake = explain, on_event, wake
        self._streams = OpenStreams(limit)
        self._tickets: dict[str, _Ticket] = {}
        self._engine: Engine | None = None
        self._used_at = time.monotonic()
        self._lock = threading.RLock()

    @property
    def is_awaited(self) -> bool:
        return bool(self._tickets)

    @property
    def has_accepted(self) -> bool:
        return any(ticket.is_accepted for ticket in list(self._tickets.values()))

    def submit(self, request: AnyRequest) -> EventStream:
        def forget_when_ended(_: Event) -> None:
            if stream.ended:
                self._used_at = time.monotonic()
                self._tickets.pop(request.id, None)

        stream = self._streams.open(request.id, partial(self.cancel, request.id))
        with self._lock:
            ticket = self._tickets[request.id] = _Ticket(request, stream)
            stream.listen(forget_when_ended)
            if self._engine:
                self._hand_on(self._engine, ticket)
            else:
                ticket.request = replace(request, submitted=time.time())
                self._wake()
        return stream

    def open(self, engine: Engine) -> None:
        with self._lock:
            self._engine, self._used_at = engine, time.monotonic()
            for ticket in list(self._tickets.values()):
                self._hand_on(engine, ticket)

    def pause(self, if_unused_for: float = 0) -> bool:
        """From now on requests wait."""
        with self._lock:
            if if_unused_for and (self._tickets or time.monotonic() - self._used_at < if_unused_for):
                return False
            self._engine = None
            return True

    def fail(self, failure: Failure, *, waiting_too: bool = False) -> None:
        for ticket in list(self._tickets.values()):
            if ticket.inner or waiting_too:
                ticket.outer.put(Failed(failure))

    def close(self, failure: Failure) -> None:
        self.pause()
        self._streams.close(failure)

    def _hand_on(self, engine: Engine, ticket: _Ticket) -> None:
        def relay(event: Event) -> None:
            self._on_event()
            ticket.is_accepted = True
            if not isinstance(event, Failed):
                ticket.outer.put(event)
            elif engine.failure:  # whoever hears of a death must find the model's state changed already
                self._wake()
            else:
                ticket.outer.put(Failed(self._explain(event.failure)))

        if not ticket.outer.ended:
            ticket.inner = engine.submit(ticket.request)
            ticket.inner.listen(relay)

    def cancel(self, request_id: str) -> None:
        with self._lock:
            if ticket := self._tickets.get(request_id):
                if ticket.inner:
                    ticket.inner.cancel()
                else:
                    ticket.outer.put(Finished("cancelled", Usage(None, 0)))
