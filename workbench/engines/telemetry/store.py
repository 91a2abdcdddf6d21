"""Store an engine's reports in bounded memory. Every view of an engine reads from here."""

import threading
import time
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from itertools import islice

from msgspec.structs import replace

from workbench.engines.telemetry.history import MAX_BLOCK_CHANGES, BlockHistory, StatusHistory, Traces
from workbench.engines.telemetry.totals import Totals
from workbench.types.records import (
    Block,
    EngineReport,
    EngineStatus,
    Gauges,
    Progress,
    Replica,
    RequestRecord,
    StatusChange,
    StepRecord,
    Trace,
)

MAX_STEPS = 10_000
MAX_FINISHED_REQUESTS = 2_000
MAX_GAUGES = 600
MAX_LOG_LINES = 2_000


class Telemetry:
    """Telemetry stores one model's reports, and passes them on to listeners. Any thread may call it."""

    def __init__(self, *, is_relay: bool = False) -> None:
        """Create an empty store.

        A relay, as in a worker, passes on traces and block history but keeps neither.
        """
        self._is_relay = is_relay
        self.engine_status = EngineStatus()
        self.outage: str | None = None  # why an attached server cannot be reached
        self.replicas: dict[int, Replica] = {}  # replaced on each change, so that a reader needs no lock
        self.progress: Progress | None = None
        self.version = 0  # rises with each report, so that a view can tell when nothing changed
        self._totals = Totals()
        self._lock = threading.Lock()
        self._steps: deque[StepRecord] = deque(maxlen=MAX_STEPS)
        self._gauges: deque[Gauges] = deque(maxlen=MAX_GAUGES)
        self._open: dict[str, RequestRecord] = {}
        self._finished: deque[RequestRecord] = deque()
        self._traces = Traces()
        self._blocks = BlockHistory(0 if is_relay else MAX_BLOCK_CHANGES)
        self._statuses = StatusHistory()
        self._log: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self._listeners: list[Callable[[EngineReport], None]] = []

    def apply(self, report: EngineReport) -> None:
        """Store a report, and call each listener with it while holding the lock."""
        with self._lock:
            self._steps.extend(report.steps)
            self._gauges.extend(report.gauges)
            self._log.extend(report.log)
            self.progress = report.progress or self.progress
            self.engine_status = report.engine_status or self.engine_status
            self.replicas = self.replicas | report.replicas if report.replicas else self.replicas
            if not self._is_relay:
                self._record_statuses(report)
                for request_id, added in report.traces.items():
                    self._traces.extend(request_id, added)
            for record in report.requests:
                self._record(record)
            if report.blocks:
                at = report.blocks_at
                self._blocks.change(report.blocks, at or time.time(), is_snapshot=at is None)
            self.version += 1
            for listener in self._listeners:
                listener(report)

    def log(self, text: str) -> None:
        self.apply(EngineReport(log=f"{time.strftime('%H:%M:%S')} {text}".splitlines()))

    def set_outage(self, outage: str | None) -> None:
        """Record why an attached server is unreachable, or None. Log when an outage starts or ends."""
        was_reached, self.outage = self.outage is None, outage
        if was_reached != (outage is None):
            self.log(outage or "The server answers again.")

    def totals(self) -> Totals:
        with self._lock:
            return deepcopy(self._totals)

    def open_requests(self, *, but_of: str) -> set[str]:
        """Return the ids of the open requests, but for those of one origin."""
        return {request_id for request_id, record in self._open.copy().items() if record.origin != but_of}

    def last_lines(self, count: int = MAX_LOG_LINES) -> list[str]:
        with self._lock:
            return list(islice(reversed(self._log), count))[::-1]

    def advance(self, progress: Progress) -> None:
        self.apply(EngineReport(progress=progress))

    def abandon(self) -> None:
        """Record that the engine is gone: free its blocks, and end its open requests as errors."""
        left, now = self.snapshot(last=0), time.time()
        freed = dict.fromkeys(left.blocks, Block("free"))
        ended = [replace(r, phase="done", finished=now, finish_reason="error") for r in left.requests]
        self.apply(EngineReport(requests=ended, blocks=freed, blocks_at=now))

    def snapshot(self, last: int | None = None) -> EngineReport:
        """Return everything but the traces. `last` limits the steps and the finished requests."""
        with self._lock:
            return self._snapshot(last)

    def traces(self) -> dict[str, Trace]:
        with self._lock:
            return dict(self._traces.by_request)

    def freeze(self) -> tuple[EngineReport, BlockHistory]:
        """Return a snapshot with its traces, and a copy of the block history."""
        with self._lock:
            return replace(self._snapshot(None), traces=dict(self._traces.by_request)), self._blocks.frozen()

    def follow(self, listener: Callable[[EngineReport], None]) -> None:
        """Give `listener` a snapshot, then every report. It must not block."""
        with self._lock:
            listener(replace(self._snapshot(None), traces=self._traces.copies()))
            self._listeners.append(listener)

    def unfollow(self, listener: Callable[[EngineReport], None]) -> None:
        with self._lock:
            self._listeners = [other for other in self._listeners if other != listener]

    def _snapshot(self, last: int | None) -> EngineReport:
        requests = [*list(islice(reversed(self._finished), last))[::-1], *self._open.values()]
        return EngineReport(
            steps=list(islice(reversed(self._steps), last))[::-1],
            requests=requests,
            gauges=list(self._gauges),
            blocks=dict(self._blocks.now),
            log=list(self._log),
            progress=self.progress,
            replicas=self.replicas,
            status_changes=self._statuses.all(),
            engine_status=None if self._is_relay else self.engine_status,  # only the supervisor knows it
        )

    def _record_statuses(self, report: EngineReport) -> None:
        changes, now = list(report.status_changes), time.time()
        if report.engine_status:
            changes.append(StatusChange(now, None, report.engine_status))
        changes += (StatusChange(now, each.name, each.engine_status) for each in report.replicas.values())
        for change in changes:
            self._statuses.add(change)

    def _record(self, record: RequestRecord) -> None:
        if record.phase != "done":
            self._open[record.request_id] = record
            return
        self._open.pop(record.request_id, None)
        self._finished.append(record)
        self._totals.add(record)
        self._traces.finish(record.request_id)
        if len(self._finished) > MAX_FINISHED_REQUESTS:
            self._traces.forget(self._finished.popleft().request_id)
