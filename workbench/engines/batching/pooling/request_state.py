"""A PoolingState turns one request's vectors or scores into events."""

from workbench.engines.batching.pooling.runner import PoolingChunk, PoolingSequence
from workbench.engines.batching.request_state import RequestState, Submission
from workbench.types.events import FinishReason, Pooled, Usage
from workbench.types.records import Trace


class PoolingState(RequestState[PoolingSequence, PoolingChunk, list[bytes]]):
    """This state emits each step's rows as they come, and ends with the last text."""

    def __init__(self, submission: Submission, sequence: PoolingSequence, trace: Trace) -> None:
        super().__init__(submission, sequence, trace)
        self._usage = Usage(sum(len(text.token_ids) for text in sequence.texts))

    @property
    def usage(self) -> Usage:
        return self._usage

    def update(self, chunk: PoolingChunk, result: list[bytes]) -> tuple[list[int], FinishReason | None]:
        if result:
            self._events.append(Pooled(chunk.indexes, b"".join(result)))
            self._trace.num_pooled += len(result)
        return [], "stop" if chunk.is_last else None
