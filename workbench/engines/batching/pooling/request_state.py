"""The outward side of one request's texts: its events and its record."""

import time

from workbench.engines.batching.lanes import Submission
from workbench.engines.batching.pooling.runner import PoolingInput
from workbench.types.errors import Failure
from workbench.types.events import Event, Failed, Finished, FinishReason, Pooled, Usage
from workbench.types.records import Phase, RequestRecord, Trace


class PoolingState:
    def __init__(self, submission: Submission, texts: list[PoolingInput], trace: Trace) -> None:
        request, self.stream, self._submitted, self._number = submission
        self.id, self.priority, self._origin = request.id, request.priority, request.origin
        self.texts, self._trace = texts, trace
        # Taken from the end: texts of one length share a pass, and a lack of memory shows at once.
        self.waiting = sorted(range(len(texts)), key=lambda index: len(texts[index].token_ids))
        self.num_tokens = sum(len(text.token_ids) for text in texts)
        self._admitted: float | None = None
        self._finished: float | None = None
        self._finish_reason: str | None = None
        self._events: list[Event] = []

    def start(self, at: float) -> None:
        self._admitted = self._admitted or max(at, self._submitted)

    def take(self, indexes: list[int], rows: list[bytes]) -> None:
        self._events.append(Pooled(indexes, b"".join(rows)))
        self._trace.num_pooled += len(indexes)

    def end(self, ending: FinishReason | Failure) -> None:
        self._finished = time.time()
        if isinstance(ending, Failure):
            self._finish_reason, self._trace.error = "error", ending.message
            self._events.append(Failed(ending))
        else:
            self._finish_reason = ending
            self._events.append(Finished(ending, Usage(self.num_tokens)))

    def drain(self) -> tuple[list[Event], Trace]:
        news, self._events, self._trace = (self._events, self._trace), [], Trace()
        return news

    def record(self, engine_id: str) -> RequestRecord:
        starts: dict[Phase, float | None] = {"queued": self._submitted, "prefill": self._admitted}
        return RequestRecord(
            engine_id=engine_id,
            request_id=self.id,
            number=self._number,
            origin=self._origin,
            phase="done" if self._finished else "prefill" if self._admitted else "queued",
            submitted=self._submitted,
            admitted=self._admitted,
            first_token=None,
            finished=self._finished,
            prompt_tokens=self.num_tokens,
            cached_tokens=None,
            completion_tokens=None,
            num_preemptions=None,
            finish_reason=self._finish_reason,
            phases=tuple((phase, start) for phase, start in starts.items() if start),
        )
