"""An EventStream carries one request's events from an engine to any thread or event loop."""

import threading
from collections.abc import Callable

from workbench.types.errors import Failure, QueueFullError
from workbench.types.events import Event, Failed, Finished
from workbench.types.interrupts import Notifier


class EventStream:
    """An EventStream is an append-only log of one request's events.

    Readers keep their own position, and take no lock, so one that is interrupted loses and blocks nothing.
    """

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        self.cancelled = False
        self._on_cancel: Callable[[], None] | None = on_cancel
        self._events: list[Event] = []
        self._listeners: list[Callable[[Event], None]] = []
        self._writing = threading.RLock()
        self._changed = Notifier()

    @property
    def ended(self) -> bool:
        return bool(self._events) and isinstance(self._events[-1], Finished | Failed)

    @property
    def num_events(self) -> int:
        return len(self._events)

    def put(self, event: Event) -> None:
        """Append an event, unless the stream has ended."""
        with self._writing:
            if self.ended:
                return
            self._events.append(event)
            for listener in self._listeners:
                listener(event)
            if self.ended:  # a stored reply must keep neither its engine nor its input alive
                self._on_cancel, self._listeners = None, []
        self._changed.notify()

    def cancel(self) -> None:
        """Ask the engine to cancel the request. The stream ends when the engine has done so."""
        if on_cancel := self._on_cancel:
            self.cancelled = True
            on_cancel()

    def fail(self, failure: Failure) -> None:
        """End the stream with an error now, and have the engine cancel its request."""
        on_cancel = self._on_cancel
        self.put(Failed(failure))
        if on_cancel:
            on_cancel()

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Call `listener` with every event, past and future. It must not block."""
        with self._writing:
            for event in self._events:
                listener(event)
            if not self.ended:
                self._listeners.append(listener)

    def read(self, start: int, timeout: float | None = None) -> list[Event]:
        """Return the events from position `start` on.

        Wait until there is one, unless the stream has ended.
        """
        self._changed.wait_for(lambda: self._has_news(start), timeout)
        return self._events[start:]

    def wait(self, timeout: float | None = None) -> list[Event]:
        """Wait for the stream to end, and return all its events."""
        self._changed.wait_for(lambda: self.ended, timeout)
        return list(self._events)

    async def wait_async(self) -> list[Event]:
        events: list[Event] = []
        while new := await self.read_async(len(events)):
            events += new
        return events

    async def read_async(self, start: int) -> list[Event]:
        await self._changed.wait_for_async(lambda: self._has_news(start))
        return self._events[start:]

    def _has_news(self, start: int) -> bool:
        return len(self._events) > start or self.ended


class OpenStreams:
    """OpenStreams tracks an engine's unfinished streams.

    Closing it fails them and all later ones, so nobody waits forever.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.failure: Failure | None = None
        self._limit = limit
        self._streams: dict[str, EventStream] = {}
        self._lock = threading.Lock()

    def get(self, request_id: str) -> EventStream | None:
        return self._streams.get(request_id)

    def open(self, request_id: str, on_cancel: Callable[[], None]) -> EventStream:
        """Return a new stream. It has failed already if this set is closed or at its limit."""

        def forget_when_ended(_: Event) -> None:
            if stream.ended:
                self._streams.pop(request_id, None)

        stream = EventStream(on_cancel)
        stream.listen(forget_when_ended)
        with self._lock:
            self._streams[request_id] = stream
            if self.failure:
                stream.put(Failed(self.failure))
            elif self._limit and len(self._streams) > self._limit:
                full = QueueFullError(
                    f"The queue is full: {self._limit} requests are open.",
                    "Try again when some have finished.",
                )
                stream.put(Failed(Failure.of(full)))
        return stream

    def close(self, failure: Failure) -> None:
        with self._lock:
            self.failure = self.failure or failure
            for stream in list(self._streams.values()):
                stream.put(Failed(self.failure))
