"""One step at a time: plan, run, record."""

import time
import traceback
from collections.abc import Callable
from itertools import groupby
from uuid import uuid4

from workbench.engines.batching.encoder_queue import EncoderQueue
from workbench.engines.batching.multimodal import Seer
from workbench.engines.batching.request_state import RequestState
from workbench.engines.batching.runner import Chunk, Outcome, Runner, SharedWeights
from workbench.engines.batching.scheduler import Scheduler
from workbench.engines.diagnosis import diagnose, is_fatal
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import EngineError, Failure, LaunchError, WorkbenchError
from workbench.types.events import FinishReason
from workbench.types.plan import Plan
from workbench.types.records import EngineReport, StepRecord


class EngineCore:
    """Lives on the thread that owns the runner. Other threads `post` functions to that."""

    def __init__(
        self, runner: Runner, plan: Plan, telemetry: Telemetry, post: Callable[[Callable[[], None]], None]
    ) -> None:
        if plan.options.speculate and not runner.cache.can_reject_draft:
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
        self._states: dict[str, RequestState] = {}
        self._changed: dict[str, RequestState] = {}
        self._suspects: set[str] = set()  # they were in a forward pass that raised, and now get their own
        self._num_steps = 0
        self._borrower = runner if isinstance(runner, SharedWeights) else None
        self._has_newcomer = False
        mm_encoder = runner.mm_encoder if isinstance(runner, Seer) else None
        self._encoding = mm_encoder and EncoderQueue(mm_encoder, plan, telemetry, post, self._go_on)

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, state: RequestState) -> None:
        self._states[state.sequence.id] = self._changed[state.sequence.id] = state
        if self._encoding and state.sequence.mm_inputs:
            self._encoding.add(state)
        else:
            self._go_on(state, None)
        if state.stream.cancelled:  # while it was being tokenized
            self._end(state, "cancelled")

    def close(self) -> None:
        if self._encoding:
            self._encoding.close()

    def cancel(self, request_id: str) -> None:
        if state := self._states.get(request_id):
            self._end(state, "cancelled")

    def forget(self) -> None:
        """All KV is void. Running sequences keep their tokens, and are computed again."""
        for sequence in list(self._scheduler.running):
            self._scheduler.preempt(sequence, reusable=False)
            self._touch(sequence.id).enter("preempted", time.time())
        self._runner.cache.clear()
        if self._borrower:
            self._borrower.free_kv_cache()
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
        step, cache = self._scheduler.schedule(), self._runner.cache
        for sequence in step.preempted:
            self._touch(sequence.id).enter("preempted", started)
        for chunk in step.chunks:
            if self._states[chunk.sequence.id].phase in ("queued", "preempted"):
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
        self._scheduler.background_budget.learn(num_tokens, duration_s)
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
        if self._encoding and (state := self._encoding.advance()):
            self._touch(state.sequence.id).enter("encoding", time.time())

    def _go_on(self, state: RequestState, failure: Failure | None) -> None:
        if failure:
            self._end(state, failure)
            return
        self._touch(state.sequence.id).enter("queued", time.time())
        self._scheduler.add(state.sequence)
        self._has_newcomer |= not state.sequence.is_background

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
        state = self._touch(chunk.sequence.id)
        if isinstance(outcome, Failure):
            self._end(state, outcome)
            return 0
        try:
            token_ids, reason = state.take(chunk, outcome)
        except WorkbenchError as error:  # its grammar has grown too complex
            self._end(state, Failure.of(error))
            return 0
        except Exception as error:
            self._end(state, self._explain("Decoding failed", error))
            return 0
        self._scheduler.record(chunk, token_ids)
        if reason:
            self._end(state, reason)
        return len(token_ids)

    def _end(self, state: RequestState, ending: FinishReason | Failure) -> None:
        self._touch(state.sequence.id).end(ending)
        if not (self._encoding and self._encoding.remove(state)):
            self._scheduler.remove(state.sequence, reusable=not isinstance(ending, Failure))
        state.sequence.mm_inputs = None  # an idle slot may hold the sequence for long
        del self._states[state.sequence.id]
        self._suspects.discard(state.sequence.id)

    def _touch(self, request_id: str) -> RequestState:
        state = self._changed[request_id] = self._states[request_id]
        return state

    def publish(self, *steps: StepRecord, at: float | None = None) -> None:
        states, self._changed = self._changed, {}
        blocks = self._runner.cache.pool.drain_changes()
        if not (states or blocks or steps):
            return
        news = {request_id: state.drain() for request_id, state in states.items()}
        # Records go first: whoever has seen a reply end finds it in the telemetry.
        self._telemetry.apply(
            EngineReport(
                steps=list(steps),
                requests=[state.record(self._engine_id) for state in states.values()],
                traces={request_id: trace for request_id, (_, trace) in news.items()},
                blocks=blocks,
                blocks_at=at or time.time(),
            )
        )
        for request_id, (events, _) in news.items():
            for event in events:
                states[request_id].stream.put(event)
