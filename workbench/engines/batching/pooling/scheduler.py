"""One step at a time, each with texts of as many requests as there are."""

import time
import traceback
from collections import deque
from uuid import uuid4

from workbench.engines.batching.pooling.request_state import PoolingState
from workbench.engines.batching.pooling.runner import PoolingRunner
from workbench.engines.diagnosis import diagnose, is_fatal
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import EngineError, Failure
from workbench.types.events import FinishReason
from workbench.types.plan import Plan
from workbench.types.records import EngineReport, StepRecord

_Shares = dict[PoolingState, list[int]]


class PoolStepper:
    """Requests give a text each in turn, so a query waits one step at most behind a corpus."""

    def __init__(self, runner: PoolingRunner, plan: Plan, telemetry: Telemetry) -> None:
        self._runner, self._plan, self._telemetry = runner, plan, telemetry
        self._engine_id, self._num_steps = uuid4().hex[:8], 0
        self._states: dict[str, PoolingState] = {}  # least recently served first
        self._changed: dict[str, PoolingState] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._states)

    def add(self, state: PoolingState) -> None:
        self._states[state.id] = self._changed[state.id] = state
        if state.stream.cancelled or not state.waiting:
            self._end(state, "cancelled" if state.waiting else "stop")

    def cancel(self, request_id: str) -> None:
        if state := self._states.get(request_id):
            self._end(state, "cancelled")

    def step(self) -> None:
        if not self._states:
            return self.publish()
        started, clock, shares = time.time(), time.perf_counter(), self._share_out()
        num_waiting = len(self._states) - len(shares)
        for state in shares:
            state.start(started)
            self._changed[state.id] = self._states[state.id] = self._states.pop(state.id)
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
                prefill_tokens=sum(
                    len(state.texts[at].token_ids) for state in shares for at in shares[state]
                ),
                decode_tokens=0,
                generated_tokens=0,
                num_preempted=0,
                num_waiting=num_waiting,
                used_blocks=0,
            )
        )

    def publish(self, *steps: StepRecord) -> None:
        states, self._changed = list(self._changed.values()), {}
        if not (states or steps):
            return
        news = [state.drain() for state in states]
        records = [state.record(self._engine_id) for state in states]
        traces = {state.id: trace for state, (_, trace) in zip(states, news, strict=True)}
        # Records go first: whoever has seen a reply end finds it in the telemetry.
        self._telemetry.apply(EngineReport(steps=list(steps), requests=records, traces=traces))
        for state, (events, _) in zip(states, news, strict=True):
            for event in events:
                state.stream.put(event)

    def _share_out(self) -> _Shares:
        turns = deque(
            sorted(self._states.values(), key=lambda state: -state.priority)[: self._plan.max_batch]
        )
        shares: _Shares = {}
        budget = self._plan.max_step_tokens
        while turns:
            state = turns.popleft()
            budget -= len(state.texts[state.waiting[-1]].token_ids)
            if budget < 0 and shares:
                break
            shares.setdefault(state, []).append(state.waiting.pop())
            turns += [state] if state.waiting else []
        return shares

    def _run(self, shares: _Shares) -> None:
        try:
            rows = iter(self._runner.pool([state.texts[at] for state in shares for at in shares[state]]))
        except Exception as error:
            if is_fatal(error):
                raise
            self._telemetry.log(traceback.format_exc())
            failure = Failure.of(diagnose(EngineError, "The model failed", error, self._plan.engine))
        else:
            for state, indexes in shares.items():
                self._record(state, indexes, [next(rows) for _ in indexes])
            return
        for state, indexes in shares.items():  # each alone, so that only the culprit fails
            if len(shares) == 1:
                self._end(state, failure)
            else:
                self._run({state: indexes})

    def _record(self, state: PoolingState, indexes: list[int], rows: list[bytes | Failure]) -> None:
        if failure := next((row for row in rows if isinstance(row, Failure)), None):
            return self._end(state, failure)
        state.take(indexes, [row for row in rows if isinstance(row, bytes)])
        self._changed[state.id] = state
        return None if state.waiting else self._end(state, "stop")

    def _end(self, state: PoolingState, ending: FinishReason | Failure) -> None:
        state.end(ending)
        self._changed[state.id] = self._states.pop(state.id)
