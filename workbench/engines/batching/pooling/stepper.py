"""One step at a time, each with texts of as many requests as there are."""

import time
import traceback
from collections import deque
from uuid import uuid4

from workbench.engines.batching.pooling.job import PoolJob
from workbench.engines.batching.pooling.pooler import Pooler
from workbench.engines.diagnosis import diagnose, is_fatal
from workbench.engines.telemetry import Telemetry
from workbench.types.errors import EngineError, Failure
from workbench.types.events import FinishReason
from workbench.types.plan import Plan
from workbench.types.records import EngineReport, StepRecord

_Shares = dict[PoolJob, list[int]]


class PoolStepper:
    """Requests give a text each in turn, so a query waits one step at most behind a corpus."""

    def __init__(self, pooler: Pooler, plan: Plan, telemetry: Telemetry) -> None:
        self._pooler, self._plan, self._telemetry = pooler, plan, telemetry
        self._engine_id, self._num_steps = uuid4().hex[:8], 0
        self._jobs: dict[str, PoolJob] = {}  # least recently served first
        self._changed: dict[str, PoolJob] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job: PoolJob) -> None:
        self._jobs[job.id] = self._changed[job.id] = job
        if job.stream.cancelled or not job.waiting:
            self._end(job, "cancelled" if job.waiting else "stop")

    def cancel(self, request_id: str) -> None:
        if job := self._jobs.get(request_id):
            self._end(job, "cancelled")

    def step(self) -> None:
        if not self._jobs:
            return self.publish()
        started, clock, shares = time.time(), time.perf_counter(), self._share_out()
        num_waiting = len(self._jobs) - len(shares)
        for job in shares:
            job.start(started)
            self._changed[job.id] = self._jobs[job.id] = self._jobs.pop(job.id)
        self.publish()
        self._run(shares)
        self._num_steps += 1
        return self.publish(
            StepRecord(
                engine_id=self._engine_id,
                step=self._num_steps,
                started=started,
                duration_s=time.perf_counter() - clock,
                num_requests=len(shares),
                prefill_tokens=sum(len(job.texts[at].token_ids) for job in shares for at in shares[job]),
                decode_tokens=0,
                generated_tokens=0,
                num_preempted=0,
                num_waiting=num_waiting,
                used_blocks=0,
            )
        )

    def publish(self, *steps: StepRecord) -> None:
        jobs, self._changed = list(self._changed.values()), {}
        if not (jobs or steps):
            return
        news = [job.drain() for job in jobs]
        records = [job.record(self._engine_id) for job in jobs]
        traces = {job.id: trace for job, (_, trace) in zip(jobs, news, strict=True)}
        # Records go first: whoever has seen a reply end finds it in the telemetry.
        self._telemetry.apply(EngineReport(steps=list(steps), requests=records, traces=traces))
        for job, (events, _) in zip(jobs, news, strict=True):
            for event in events:
                job.stream.put(event)

    def _share_out(self) -> _Shares:
        turns = deque(sorted(self._jobs.values(), key=lambda job: -job.priority)[: self._plan.max_batch])
        shares: _Shares = {}
        budget = self._plan.max_step_tokens
        while turns:
            job = turns.popleft()
            budget -= len(job.texts[job.waiting[-1]].token_ids)
            if budget < 0 and shares:
                break
            shares.setdefault(job, []).append(job.waiting.pop())
            turns += [job] if job.waiting else []
        return shares

    def _run(self, shares: _Shares) -> None:
        try:
            rows = iter(self._pooler.pool([job.texts[at] for job in shares for at in shares[job]]))
        except Exception as error:
            if is_fatal(error):
                raise
            self._telemetry.log(traceback.format_exc())
            failure = Failure.of(diagnose(EngineError, "The model failed", error, self._plan.engine))
        else:
            for job, indexes in shares.items():
                self._record(job, indexes, [next(rows) for _ in indexes])
            return
        for job, indexes in shares.items():  # each alone, so that only the culprit fails
            if len(shares) == 1:
                self._end(job, failure)
            else:
                self._run({job: indexes})

    def _record(self, job: PoolJob, indexes: list[int], rows: list[bytes | Failure]) -> None:
        if failure := next((row for row in rows if isinstance(row, Failure)), None):
            return self._end(job, failure)
        job.take(indexes, [row for row in rows if isinstance(row, bytes)])
        self._changed[job.id] = job
        return None if job.waiting else self._end(job, "stop")

    def _end(self, job: PoolJob, ending: FinishReason | Failure) -> None:
        job.end(ending)
        self._changed[job.id] = self._jobs.pop(job.id)
