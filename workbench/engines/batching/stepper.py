"""One step at a time: plan, run, record."""

import time
import traceback
from collections.abc import Callable
from itertools import groupby
from uuid import uuid4

from workbench.engines.batching.encoding import Encoding
from workbench.engines.batching.job import Job
from workbench.engines.batching.runner import Borrower, Chunk, Outcome, Runner
from workbench.engines.batching.scheduler import Scheduler
from workbench.engines.batching.sight import Seer
from workbench.engines.diagnosis import diagnose, is_fatal
from workbench.engines.telemetry import Telemetry
from workbench.types.errors import EngineError, Failure, LaunchError, WorkbenchError
from workbench.types.events import FinishReason
from workbench.types.plan import Plan
from workbench.types.records import EngineReport, StepRecord


class Stepper:
    """Lives on the thread that owns the runner. Other threads `post` functions to that."""

    def __init__(
        self, runner: Runner, plan: Plan, telemetry: Telemetry, post: Callable[[Callable[[], None]], None]
    ) -> None:
        if plan.options.speculate and not runner.cache.can_take_back:
            raise LaunchError("This model's cache cannot drop a wrong guess.", "Leave out --speculate.")
        self._engine_id = uuid4().hex[:8]
        self._engine_name = plan.engine
        self._runner = runner
        self._telemetry = telemetry
        self._scheduler = Scheduler(
            runner.cache,
            max_batch=plan.max_batch,
            max_step_tokens=plan.max_step_tokens,
            recompute_beyond=runner.recompute_beyond,
            speculate=plan.options.speculate,
        )
        self._jobs: dict[str, Job] = {}
        self._changed: dict[str, Job] = {}
        self._suspects: set[str] = set()  # they were in a forward pass that raised, and now get their own
        self._num_steps = 0
        self._borrower = runner if isinstance(runner, Borrower) else None
        self._has_newcomer = False
        eyes = runner.eyes if isinstance(runner, Seer) else None
        self._encoding = eyes and Encoding(eyes, plan, telemetry, post, self._go_on)

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, job: Job) -> None:
        self._jobs[job.sequence.id] = self._changed[job.sequence.id] = job
        if self._encoding and job.sequence.sight:
            self._encoding.add(job)
        else:
            self._go_on(job, None)
        if job.stream.cancelled:  # while it was being tokenised
            self._end(job, "cancelled")

    def close(self) -> None:
        if self._encoding:
            self._encoding.close()

    def cancel(self, request_id: str) -> None:
        if job := self._jobs.get(request_id):
            self._end(job, "cancelled")

    def forget(self) -> None:
        """All KV is void. Running sequences keep their tokens, and are computed again."""
        for sequence in list(self._scheduler.running):
            self._scheduler.preempt(sequence, reusable=False)
            self._touch(sequence.id).enter("preempted", time.time())
        self._runner.cache.clear()
        if self._borrower:
            self._borrower.let_go()
        self.publish()

    def step(self) -> None:
        self._advance_encoding()
        if not self.has_work:
            self.publish()
            return
        if self._borrower and self._borrower.has_changed(thoroughly=self._has_newcomer):
            self.forget()
        self._has_newcomer = False
        started, clock = time.time(), time.perf_counter()
        step, cache = self._scheduler.plan(), self._runner.cache
        for sequence in step.preempted:
            self._touch(sequence.id).enter("preempted", started)
        for chunk in step.chunks:
            if self._jobs[chunk.sequence.id].phase in ("queued", "preempted"):
                reused = cache.blocks_of(chunk.sequence)[: cache.pool.blocks_for(chunk.start)]
                self._touch(chunk.sequence.id).start_prefill(started, reused)
        self.publish(at=started)  # a long prefill shows as one while it lasts
        decode_tokens = sum(chunk.is_decode for chunk in step.chunks)
        drafts = [len(chunk.sequence.draft) for chunk in step.chunks]
        used_blocks = cache.pool.num_used
        outcomes = self._run(step.chunks)
        generated = [self._record(*pair) for pair in zip(step.chunks, outcomes, strict=False)]
        for chunk in step.chunks[len(outcomes) :]:
            self._scheduler.preempt(chunk.sequence, reusable=False)
            self._touch(chunk.sequence.id).enter("preempted", time.time())
        self._advance_encoding()  # some may have made room
        self._num_steps += 1
        num_tokens, duration_s = sum(chunk.num_tokens for chunk in step.chunks), time.perf_counter() - clock
        self._scheduler.pace.learn(num_tokens, duration_s)
        self.publish(
            StepRecord(
                engine_id=self._engine_id,
                step=self._num_steps,
                started=started,
                duration_s=duration_s,
                num_requests=len(step.chunks),
                prefill_tokens=num_tokens - decode_tokens - sum(drafts),
                decode_tokens=decode_tokens,
                generated_tokens=sum(generated),
                drafted_tokens=sum(drafts),
                accepted_tokens=sum(
                    count - 1 for count, draft in zip(generated, drafts, strict=False) if count and draft
                ),
                num_preempted=len(step.preempted),
                num_waiting=len(self._scheduler.waiting),
                used_blocks=used_blocks,
            )
        )

    def _advance_encoding(self) -> None:
        if self._encoding and (job := self._encoding.advance()):
            self._touch(job.sequence.id).enter("encoding", time.time())

    def _go_on(self, job: Job, failure: Failure | None) -> None:
        if failure:
            self._end(job, failure)
            return
        self._touch(job.sequence.id).enter("queued", time.time())
        self._scheduler.add(job.sequence)
        self._has_newcomer |= not job.sequence.is_background

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        """Outcomes for the leading chunks. After an exception the rest must start anew: their KV is in an
        unknown state, or builds on blocks that this step was to fill."""
        outcomes: list[Outcome] = []
        for _, grouped in groupby(chunks, lambda chunk: chunk.sequence.id in self._suspects and chunk):
            group = list(grouped)
            try:
                outcomes += self._runner.run(group)
            except Exception as error:
                if is_fatal(error):
                    raise
                failure = self._explain("The model failed", error)
                if len(group) > 1:
                    self._suspects |= {chunk.sequence.id for chunk in group}
                    return outcomes
                self._suspects.clear()  # the culprit is found
                return [*outcomes, failure]
        return outcomes

    def _explain(self, event: str, error: Exception) -> Failure:
        if isinstance(error, WorkbenchError):
            return Failure.of(error)
        self._telemetry.log(traceback.format_exc())
        return Failure.of(diagnose(EngineError, event, error, self._engine_name))

    def _record(self, chunk: Chunk, outcome: Outcome) -> int:
        job = self._touch(chunk.sequence.id)
        if isinstance(outcome, Failure):
            self._end(job, outcome)
            return 0
        try:
            token_ids, reason = job.take(chunk, outcome)
        except WorkbenchError as error:  # its grammar has grown too complex
            self._end(job, Failure.of(error))
            return 0
        except Exception as error:
            self._end(job, self._explain("Decoding failed", error))
            return 0
        self._scheduler.record(chunk, token_ids)
        if reason:
            self._end(job, reason)
        return len(token_ids)

    def _end(self, job: Job, ending: FinishReason | Failure) -> None:
        self._touch(job.sequence.id).end(ending)
        if not (self._encoding and self._encoding.remove(job)):
            self._scheduler.remove(job.sequence, reusable=not isinstance(ending, Failure))
        job.sequence.sight = None  # an idle slot may hold the sequence for long
        del self._jobs[job.sequence.id]
        self._suspects.discard(job.sequence.id)

    def _touch(self, request_id: str) -> Job:
        job = self._changed[request_id] = self._jobs[request_id]
        return job

    def publish(self, *steps: StepRecord, at: float | None = None) -> None:
        jobs, self._changed = self._changed, {}
        blocks = self._runner.cache.pool.drain_changes()
        if not (jobs or blocks or steps):
            return
        news = {request_id: job.drain() for request_id, job in jobs.items()}
        # Records go first: whoever has seen a reply end finds it in the telemetry.
        self._telemetry.apply(
            EngineReport(
                steps=list(steps),
                requests=[job.record(self._engine_id) for job in jobs.values()],
                traces={request_id: trace for request_id, (_, trace) in news.items()},
                blocks=blocks,
                blocks_at=at or time.time(),
            )
        )
        for request_id, (events, _) in news.items():
            for event in events:
                jobs[request_id].stream.put(event)
