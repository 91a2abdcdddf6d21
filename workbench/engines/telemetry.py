"""Bounded memory of an engine's reports. Every view of an engine reads from here."""

import threading
import time
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from itertools import islice

from msgspec.structs import replace

from workbench.engines.totals import Totals
from workbench.types.records import Block, Condition, Gauges, Progress, Report, RequestRecord, StepRecord

MAX_STEPS = 10_000
MAX_FINISHED_REQUESTS = 2_000
MAX_GAUGES = 600
MAX_LOG_LINES = 2_000
TEXT_TAIL_CHARS = 400


class Telemetry:
    def __init__(self) -> None:
        self.condition = Condition()
        self.progress: Progress | None = None
        self.version = 0  # rises with each report, so that a view can tell when nothing changed
        self._totals = Totals()
        self._lock = threading.Lock()
        self._steps: deque[StepRecord] = deque(maxlen=MAX_STEPS)
        self._gauges: deque[Gauges] = deque(maxlen=MAX_GAUGES)
        self._open: dict[str, RequestRecord] = {}
        self._finished: deque[RequestRecord] = deque()
        self._texts: dict[str, str] = {}
        self._blocks: dict[int, Block] = {}  # free blocks are left out
        self._log: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self._listeners: list[Callable[[Report], None]] = []

    def apply(self, report: Report) -> None:
        with self._lock:
            self._steps.extend(report.steps)
            self._gauges.extend(report.gauges)
            self._log.extend(report.log)
            self.progress = report.progress or self.progress
            self.condition = report.condition or self.condition
            for request_id, text in report.texts.items():
                self._texts[request_id] = (self._texts.get(request_id, "") + text)[-TEXT_TAIL_CHARS:]
            for record in report.requests:
                self._record(record)
            for index, block in report.blocks.items():
                if block.state == "free":
                    self._blocks.pop(index, None)
                else:
                    self._blocks[index] = block
            self.version += 1
            for listener in self._listeners:
                listener(report)

    def log(self, text: str) -> None:
        self.apply(Report(log=f"{time.strftime('%H:%M:%S')} {text}".splitlines()))

    def totals(self) -> Totals:
        with self._lock:
            return deepcopy(self._totals)

    def last_lines(self, count: int = MAX_LOG_LINES) -> list[str]:
        with self._lock:
            return list(islice(reversed(self._log), count))[::-1]

    def advance(self, progress: Progress) -> None:
        self.apply(Report(progress=progress))

    def abandon(self) -> None:
        """The engine is gone: so are its cache and its open requests."""
        left = self.snapshot(last=0)
        ended = [replace(r, phase="done", finished=time.time(), finish_reason="error") for r in left.requests]
        self.apply(Report(requests=ended, blocks=dict.fromkeys(left.blocks, Block("free"))))

    def snapshot(self, last: int | None = None) -> Report:
        """One report that stands for all so far, or with only the `last` steps and finished requests."""
        with self._lock:
            return self._snapshot(last)

    def follow(self, listener: Callable[[Report], None]) -> None:
        """Give `listener` a snapshot, then every report. It must not block."""
        with self._lock:
            listener(self._snapshot(None))
            self._listeners.append(listener)

    def unfollow(self, listener: Callable[[Report], None]) -> None:
        with self._lock:
            self._listeners = [other for other in self._listeners if other != listener]

    def _snapshot(self, last: int | None) -> Report:
        requests = [*list(islice(reversed(self._finished), last))[::-1], *self._open.values()]
        return Report(
            steps=list(islice(reversed(self._steps), last))[::-1],
            requests=requests,
            gauges=list(self._gauges),
            texts={r.request_id: self._texts[r.request_id] for r in requests if r.request_id in self._texts},
            blocks=dict(self._blocks),
            log=list(self._log),
            progress=self.progress,
            condition=self.condition,
        )

    def _record(self, record: RequestRecord) -> None:
        if record.phase != "done":
            self._open[record.request_id] = record
            return
        self._open.pop(record.request_id, None)
        self._finished.append(record)
        self._totals.add(record)
        if len(self._finished) > MAX_FINISHED_REQUESTS:
            self._texts.pop(self._finished.popleft().request_id, None)
