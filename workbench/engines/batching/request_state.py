"""A RequestState turns the runner's results into one request's events, trace and record."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from workbench.engines.batching.interface import ChunkT, ResultT, SequenceT
from workbench.engines.stream import EventStream
from workbench.types.errors import Failure
from workbench.types.events import Event, Failed, Finished, FinishReason, Usage
from workbench.types.records import Phase, RequestRecord, Trace
from workbench.types.requests import AnyRequest

LateUpdate = Callable[[], FinishReason | None]  # it returns why the reply ends, if it does


class Submission(NamedTuple):
    """A submission is a request as the engine received it."""

    request: AnyRequest
    stream: EventStream
    time: float
    number: int  # order of arrival


class RequestState(ABC, Generic[SequenceT, ChunkT, ResultT]):
    """A RequestState is the engine's state of one open request.

    Events collect here until they are drained.
    """

    def __init__(self, submission: Submission, sequence: SequenceT, trace: Trace) -> None:
        request, self.stream, self._submitted, self._number = submission
        self.id, self.is_background, self._origin = request.id, request.priority < 0, request.origin
        self.sequence, self._adapter_name = sequence, request.adapter.name if request.adapter else None
        self._trace = trace
        self._events: list[Event] = []
        self._phases: tuple[tuple[Phase, float], ...] = (("queued", self._submitted),)
        self._admitted: float | None = None
        self._first_token: float | None = None
        self._finished: float | None = None
        self._finish_reason: str | None = None

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """Return the token counts so far."""

    @property
    def num_preemptions(self) -> int | None:
        return None

    @property
    def phase(self) -> Phase:
        return "done" if self._finished else self._phases[-1][0]

    @abstractmethod
    def update(self, chunk: ChunkT, result: ResultT) -> tuple[list[int], FinishReason | None]:
        """Take a chunk's result. Return the new tokens of the reply, and why it ends, if it does."""

    def defer_update(self, result: ResultT) -> tuple[int, LateUpdate] | None:
        """Return a decode step's new token and the rest of `update`, if that can wait for the next step."""
        return None

    def enter(self, phase: Phase, at: float) -> None:
        if phase != self.phase:
            self._phases += ((phase, max(at, self._phases[-1][1])),)

    def start_prefill(self, at: float, reused_blocks: list[int] | None) -> None:
        self.enter("prefill", at)
        self._admitted = self._admitted or max(at, self._submitted)
        self._trace.reused_blocks = reused_blocks

    def end(self, ending: FinishReason | Failure) -> None:
        """Add the last event."""
        self._finished = time.time()
        if isinstance(ending, Failure):
            self._finish_reason = "error"
            self._events.append(Failed(ending))
        else:
            finished = self._finish(ending)
            self._finish_reason = finished.reason
            self._events.append(finished)

    def drain(self) -> tuple[list[Event], Trace]:
        """Return what is new, for the stream and for the telemetry."""
        events, trace = self._events, self._trace
        self._events, self._trace = [], Trace()
        for event in events:
            self._add_to_trace(trace, event)
        return events, trace

    def record(self, engine_id: str) -> RequestRecord:
        usage = self.usage
        return RequestRecord(
            engine_id=engine_id,
            request_id=self.id,
            number=self._number,
            origin=self._origin,
            phase=self.phase,
            submitted=self._submitted,
            admitted=self._admitted,
            first_token=self._first_token,
            finished=self._finished,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            num_preemptions=self.num_preemptions,
            finish_reason=self._finish_reason,
            phases=self._phases,
            adapter=self._adapter_name,
        )

    def _finish(self, reason: FinishReason) -> Finished:
        return Finished(reason, self.usage)

    def _add_to_trace(self, trace: Trace, event: Event) -> None:
        if isinstance(event, Failed):
            trace.error = event.failure.message


AnyState = RequestState[Any, Any, Any]
