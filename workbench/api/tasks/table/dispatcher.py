"""Keep an engine supplied with rows, and retry those that fail for a passing reason."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from workbench.api.deployment import Deployment
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.task import RowRequests
from workbench.engines.stream import EventStream
from workbench.types.errors import (
    ContextLengthError,
    InputError,
    QueueFullError,
    UnavailableError,
    WorkbenchError,
)
from workbench.types.events import Event, Failed, Finished

_WAIT_S = 0.1
_MAX_BACKOFF_S = 30
_TIMEOUT_S = 300  # how long a full queue is retried while no row succeeds
_MAX_CONSECUTIVE_LOSSES = 3
_MAX_EQUAL_ERRORS = 100  # before the first row succeeds
_OF_ONE_ROW = (None, "prompt", "messages")  # any other option is wrong for all rows
_CANCELLED = RowResult(finish_reason="cancelled", error="Cancelled from a dashboard.")


@dataclass(eq=False)
class _OpenRow:
    """An _OpenRow is a row whose requests are in flight."""

    row: int
    row_requests: RowRequests
    version: str  # of the weights, when it was submitted
    is_alone: bool
    streams: list[EventStream] = field(default_factory=list)


class RowDispatcher:
    """A RowDispatcher keeps up to `width` rows in flight, and collects their results.

    A row that was open when its engine died gets one more try, alone, since it may have been the cause. A
    full queue is retried with backoff.
    """

    def __init__(
        self,
        deployment: Deployment,
        start: Callable[[int], RowRequests],
        rows: Iterable[int],
        width: int,
        version: Callable[[], str],
    ) -> None:
        self._deployment, self._start, self._width, self._version = deployment, start, width, version
        self._waiting, self._suspects = deque(rows), deque[int]()
        self._open: set[_OpenRow] = set()
        self._ended: SimpleQueue[_OpenRow] = SimpleQueue()
        self._num_lost, self._backoff_until, self._retrying_since = 0, 0.0, 0.0
        self._first_errors: Counter[str] | None = Counter()
        self.retry_note = ""
        self.results: list[tuple[int, RowResult, str | None]] = []
        """The caller takes these: row, result, and the version of the weights, or None if that changed."""

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._suspects or self._open)

    def advance(self) -> None:
        """Submit rows and collect finished ones, with a brief wait. Raise an error that affects all rows."""
        self._fill()
        try:
            self._take(self._ended.get(timeout=_WAIT_S))
        except Empty:
            return
        for _ in range(self._ended.qsize()):
            self._take(self._ended.get())

    def close(self) -> None:
        for opened in self._open:
            for stream in opened.streams:
                stream.cancel()

    def _fill(self) -> None:
        while time.monotonic() >= self._backoff_until and not any(opened.is_alone for opened in self._open):
            is_alone = bool(self._suspects)
            queue = self._suspects or self._waiting
            if (
                not queue
                or self._deployment.in_paused_block
                or len(self._open) >= (1 if is_alone else self._width)
            ):
                return
            row = queue.popleft()
            self._open.add(opened := _OpenRow(row, self._start(row), self._version(), is_alone))
            try:
                self._submit(opened, None)
            except InputError as error:  # its file has gone
                self._finish(opened, RowResult(error=str(error)))

    def _submit(self, opened: _OpenRow, events: list[list[Event]] | None) -> None:
        """Send a row's generator the events of its last requests, and submit those that it yields next."""

        def on_event(event: Event) -> None:
            if isinstance(event, Finished | Failed):
                self._ended.put(opened)

        opened.streams = []
        for request in next(opened.row_requests) if events is None else opened.row_requests.send(events):
            opened.streams.append(self._deployment.submit(request))
            opened.streams[-1].listen(on_event)

    def _take(self, opened: _OpenRow) -> None:
        """Once all of a row's requests have ended, continue, finish or fail the row."""
        if opened not in self._open or not all(stream.ended for stream in opened.streams):
            return None
        events = [stream.wait() for stream in opened.streams]
        try:
            for *_, ending in events:
                if isinstance(ending, Failed):
                    raise ending.failure.error()
                if isinstance(ending, Finished) and ending.reason == "cancelled":
                    return self._finish(opened, _CANCELLED)
            self._submit(opened, events)
        except StopIteration as end:
            self._num_lost, self._retrying_since, self._first_errors, self.retry_note = 0, 0, None, ""
            self._finish(opened, end.value)
        except WorkbenchError as error:
            self._fail(opened, error)

    def _fail(self, opened: _OpenRow, error: WorkbenchError) -> None:
        is_lost = isinstance(error, UnavailableError)
        self._num_lost += is_lost and opened.is_alone
        if self._is_fatal(opened, error):
            raise error
        if isinstance(error, QueueFullError) or (is_lost and not opened.is_alone):
            self._open.remove(opened)
            (self._suspects if is_lost or opened.is_alone else self._waiting).append(opened.row)
            now = time.monotonic()
            self._retrying_since = self._retrying_since or now
            self._backoff_until = now + min(_MAX_BACKOFF_S, max(0.5, now - self._retrying_since))
            self.retry_note = f"Trying again: {error.cause}"
        else:
            self._finish(opened, RowResult(error=str(error)))

    def _is_fatal(self, opened: _OpenRow, error: WorkbenchError) -> bool:
        """Return whether an error should end the whole job, and not only its row."""
        if not self._deployment.takes_requests or self._num_lost == _MAX_CONSECUTIVE_LOSSES:
            return True
        if isinstance(error, QueueFullError):
            return 0 < self._retrying_since < time.monotonic() - _TIMEOUT_S
        if self._first_errors is not None and not isinstance(error, ContextLengthError | UnavailableError):
            self._first_errors[error.cause] += 1
            if self._first_errors[error.cause] == _MAX_EQUAL_ERRORS:
                return True
        is_refused = any(len(stream.read(0, 0)) == 1 and stream.ended for stream in opened.streams)
        return is_refused and isinstance(error, InputError) and error.option not in _OF_ONE_ROW

    def _finish(self, opened: _OpenRow, result: RowResult) -> None:
        self._open.remove(opened)
        self.results.append(
            (opened.row, result, opened.version if opened.version == self._version() else None)
        )
