"""Keep an engine supplied with rows, and retry those that fail for a passing reason."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.api.request_group import RequestGroup
from workbench.api.tasks.table.backoff import Backoff, may_pass
from workbench.api.tasks.table.failed_rows import FailedRows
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

Computed = list[tuple[str, RowResult, str | None]]  # a key, its result, and the version of the weights

_MAX_CONSECUTIVE_LOSSES = 3
_MAX_EQUAL_ERRORS = 100  # before the first row succeeds
_OF_ONE_ROW = (None, "prompt", "messages")  # any other option is wrong for all rows
_CANCELLED = RowResult(finish_reason="cancelled", error="Cancelled from a dashboard.")


@dataclass(eq=False)
class _OpenRow:
    """An _OpenRow is a row whose requests are in flight. Without a key, it is a health check."""

    key: str | None
    row_requests: RowRequests
    version: str  # of the weights, when it was submitted
    is_alone: bool
    streams: list[EventStream] = field(default_factory=list)


class RowDispatcher:
    """A RowDispatcher keeps up to `width` rows in flight, and collects their results.

    A row that fails with its engine or its server is sent again after the others, with fewer beside it. If
    it may be the cause, it is a suspect, and is tried alone at the end. Only that can give it an error.
    """

    def __init__(
        self, group: RequestGroup, start: Callable[[str], RowRequests], width: int, version: Callable[[], str]
    ) -> None:
        self._group, self._deployment, self._start, self._version = group, group.deployment, start, version
        self._is_attached = self._deployment.plan.remote is not None
        self._width = self._max_width = width
        self._waiting, self._suspects = deque[str](), deque[str]()
        self._open: set[_OpenRow] = set()
        self._ended: SimpleQueue[_OpenRow] = SimpleQueue()
        self._failed_rows, self._is_server_checked = FailedRows(), False
        self._num_lost = 0
        self._first_errors: Counter[str] | None = Counter()
        self._results: Computed = []
        self.backoff = Backoff()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._suspects or self._open)

    def add(self, keys: Iterable[str]) -> None:
        self._waiting.extend(keys)

    def advance(self, timeout: float) -> None:
        """Submit rows, and wait at most `timeout` for one to end. Raise an error that affects all rows."""
        self._fill()
        with suppress(Empty):
            self._take(self._ended.get(timeout=min(timeout, self.backoff.remaining_s or timeout)))
            for _ in range(self._ended.qsize()):
                self._take(self._ended.get())

    def take_results(self) -> Computed:
        """Return the new results. Their version is None if the weights changed while they were computed."""
        results, self._results = self._results, []
        return results

    def close(self) -> None:
        """Cancel the rows in flight. Those that the engine had finished become results."""
        if self._open:
            self._group.close()
        for opened in list(self._open):
            with suppress(WorkbenchError):
                self._take(opened)

    def _fill(self) -> None:
        while not (self.backoff.remaining_s or self._deployment.in_paused_block or self._group.is_cancelled):
            if len(self._open) >= self._width or any(opened.is_alone for opened in self._open):
                return
            if self._waiting:
                key = self._waiting.popleft()
                self._open_row(key, self._start(key), is_alone=False)
            elif self._open or not self._suspects:
                return
            elif self._is_attached and not self._is_server_checked:
                self._open_row(None, self._check_health(), is_alone=True)
            else:
                key = self._suspects.popleft()
                self._open_row(key, self._start(key), is_alone=True)

    def _open_row(self, key: str | None, row_requests: RowRequests, *, is_alone: bool) -> None:
        self._open.add(opened := _OpenRow(key, row_requests, self._version(), is_alone))
        try:
            self._submit(opened, None)
        except InputError as error:  # its file has gone
            self._finish(opened, RowResult(error=str(error)))

    def _check_health(self) -> RowRequests:
        """Ask for one token, to learn whether the server fails all requests or only a row."""
        prepare = prepare_chat if self._deployment.can_chat else prepare_completion
        yield [prepare("Hi", {"max_tokens": 1}, origin="trial").request]
        return RowResult()

    def _submit(self, opened: _OpenRow, events: list[list[Event]] | None) -> None:
        """Send a row's generator the events of its last requests, and submit those that it yields next."""

        def on_event(event: Event) -> None:
            if isinstance(event, Finished | Failed):
                self._ended.put(opened)

        opened.streams = []
        requests = next(opened.row_requests) if events is None else opened.row_requests.send(events)
        if not self._group.is_cancelled:
            opened.streams = [self._group.submit(request, on_event) for request in requests]

    def _take(self, opened: _OpenRow) -> None:
        """Once all of a row's requests have ended, continue, finish or fail the row."""
        if opened not in self._open or not (
            opened.streams and all(stream.ended for stream in opened.streams)
        ):
            return
        events = [stream.wait() for stream in opened.streams]
        try:
            for *_, ending in events:
                if isinstance(ending, Failed):
                    raise ending.failure.error()
                if isinstance(ending, Finished) and ending.reason == "cancelled":
                    if not self._group.is_cancelled:
                        self._finish(opened, _CANCELLED)
                    return
            self._submit(opened, events)
        except StopIteration as end:
            self._is_server_checked = True
            if opened.key:
                self._note_answer(opened.key, was_alone=opened.is_alone)
            self._finish(opened, end.value)
        except WorkbenchError as error:
            if not self._group.is_cancelled:
                self._fail(opened, error)

    def _note_answer(self, key: str, *, was_alone: bool) -> None:
        self.backoff.record_success()
        self._failed_rows.record_answer(key)
        self._num_lost, self._first_errors = 0, None
        self._width = min(self._max_width, self._width + 1)
        if was_alone and self._is_attached:  # it was an outage, so the others may run together again
            tried = self._failed_rows.was_tried_alone
            self._waiting.extend(other for other in self._suspects if not tried(other))
            self._suspects = deque(filter(tried, self._suspects))

    def _fail(self, opened: _OpenRow, error: WorkbenchError) -> None:
        if not self._deployment.takes_requests:
            raise error
        self._is_server_checked = not may_pass(error)
        if opened.key is None:
            self._open.remove(opened)
            if may_pass(error):
                self.backoff.record_failure(error)
        elif isinstance(error, QueueFullError):
            is_suspect = opened.is_alone and not self._is_attached
            self._retry(opened, error, self._suspects.append if is_suspect else self._waiting.append)
        elif self._is_attached and may_pass(error):
            self._judge(opened, opened.key, error)
        elif (may_pass(error) or isinstance(error, UnavailableError)) and not opened.is_alone:
            # Our own engine is restarted only a few times, so a row gets just one more chance to kill it.
            self._retry(opened, error, self._suspects.append)
        else:
            self._give_up(opened, error)

    def _judge(self, opened: _OpenRow, key: str, error: WorkbenchError) -> None:
        """Send a row again that an attached server has failed, unless the row has proved to be at fault."""
        failed_rows = self._failed_rows
        count = failed_rows.record_failure(key, is_alone=opened.is_alone)
        if not opened.is_alone:
            self._retry(opened, error, self._suspects.append if count > 1 else self._waiting.append)
        elif failed_rows.is_at_fault(key, error):
            self._give_up(opened, error)
        elif failed_rows.needs_no_wait(key, error) and not error._retry_after_s:
            self._open.remove(opened)
            self._suspects.appendleft(key)
        else:
            self._retry(opened, error, self._suspects.appendleft)

    def _retry(self, opened: _OpenRow, error: WorkbenchError, put_back: Callable[[str], None]) -> None:
        assert opened.key
        self._open.remove(opened)
        put_back(opened.key)
        self._width = max(1, self._width // 2)
        self.backoff.record_failure(error)

    def _give_up(self, opened: _OpenRow, error: WorkbenchError) -> None:
        """Give a row its error, or raise one that should end the whole job."""
        self._raise_if_of_all_rows(opened, error)
        if self._is_attached and may_pass(error):
            self._num_lost += not self._failed_rows.are_few
        else:
            self._num_lost += isinstance(error, UnavailableError)
        if self._num_lost == _MAX_CONSECUTIVE_LOSSES:
            raise error
        self.backoff.record_success()  # the job has got on
        hint = " model.split() cuts long texts into chunks." if isinstance(error, ContextLengthError) else ""
        self._finish(opened, RowResult(error=f"{error}{hint}"))

    def _raise_if_of_all_rows(self, opened: _OpenRow, error: WorkbenchError) -> None:
        if self._first_errors is not None and not isinstance(error, ContextLengthError | UnavailableError):
            self._first_errors[error.cause] += 1
            if self._first_errors[error.cause] == _MAX_EQUAL_ERRORS:
                raise error
        is_refused = any(len(stream.read(0, 0)) == 1 and stream.ended for stream in opened.streams)
        if is_refused and isinstance(error, InputError) and error.option not in _OF_ONE_ROW:
            raise error

    def _finish(self, opened: _OpenRow, result: RowResult) -> None:
        self._open.remove(opened)
        if opened.key:
            version = opened.version if opened.version == self._version() else None
            self._results.append((opened.key, result, version))
