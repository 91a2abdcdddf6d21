"""This scheduler fills each step with texts of as many pooling requests as there are."""

from collections import deque

from workbench.engines.batching.interface import SchedulerInterface, SchedulerOutput
from workbench.engines.batching.pooling.runner import PoolingChunk, PoolingSequence


class PoolingScheduler(SchedulerInterface[PoolingSequence, PoolingChunk]):
    """This scheduler takes one text from each request in turn.

    So a query waits one step at most behind a corpus.
    """

    def __init__(self, *, max_batch: int, max_step_tokens: int) -> None:
        self._max_batch, self._max_step_tokens = max_batch, max_step_tokens
        self._sequences: dict[str, PoolingSequence] = {}  # least recently served first
        self._num_waiting = 0

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    @property
    def num_waiting(self) -> int:
        return self._num_waiting

    def add(self, sequence: PoolingSequence) -> None:
        self._sequences[sequence.id] = sequence

    def remove(self, sequence: PoolingSequence, *, reusable: bool = True) -> None:
        del self._sequences[sequence.id]

    def preempt(self, sequence: PoolingSequence, *, reusable: bool = True) -> None:
        """Do nothing: a text stays among the remaining ones until its result is recorded."""

    def schedule(self) -> SchedulerOutput[PoolingSequence, PoolingChunk]:
        by_priority = sorted(self._sequences.values(), key=lambda sequence: -sequence.priority)
        turns = deque(map(PoolingChunk, by_priority[: self._max_batch]))
        output = SchedulerOutput[PoolingSequence, PoolingChunk](self._max_step_tokens)
        while turns:
            chunk = turns.popleft()
            sequence, num_taken = chunk.sequence, len(chunk.indexes)
            next_indexes = sequence.remaining[num_taken : num_taken + 1]  # none, if the request is empty
            output.budget -= sum(len(sequence.texts[index].token_ids) for index in next_indexes)
            if output.budget < 0 and output.chunks:
                break
            if not num_taken:
                output.chunks.append(chunk)
                self._sequences[sequence.id] = self._sequences.pop(sequence.id)
            chunk.indexes += next_indexes
            if not chunk.is_last:
                turns.append(chunk)
        self._num_waiting = len(self._sequences) - len(output.chunks)
        return output

    def record(self, chunk: PoolingChunk, new_token_ids: list[int]) -> None:
        del chunk.sequence.remaining[: len(chunk.indexes)]
