"""The scheduler decides which sequences run in the next step, and how many tokens each computes."""

import time
from bisect import insort
from collections import defaultdict
from operator import attrgetter

from workbench.engines.batching.background_budget import BackgroundBudget
from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.capture_cache import CaptureCache
from workbench.engines.batching.interface import SchedulerInterface, SchedulerOutput
from workbench.engines.batching.ngram_proposer import NgramProposer
from workbench.engines.batching.runner import Chunk, Proposer, Runner
from workbench.engines.batching.sequence import Sequence
from workbench.engines.batching.step_limit import StepLimit
from workbench.types.errors import LaunchError
from workbench.types.records import Block

_RANK = attrgetter("rank")
_MAX_SCORED_TOKENS = 256  # in a step: each takes a row of logits, as wide as the vocabulary
_DRAFT_ROWS = 16  # beyond about this many, a CPU pays for each row in full
_LONG = (0, b"long")


_Output = SchedulerOutput[Sequence, Chunk]


class Scheduler(SchedulerInterface[Sequence, Chunk]):
    """The Scheduler spends each step's token budget on the gap between known and computed tokens.

    Prefill, chunked prefill, decode and resuming after preemption are all that one rule. The best-ranked
    sequence is never preempted and any sequence fits the cache alone, so every step makes progress.
    Background work leaves a place in the batch free, stays within the background budget, and delays no other
    request's first token.
    """

    def __init__(
        self,
        cache: KVCache,
        *,
        max_batch: int,
        max_step_tokens: int,
        recompute_beyond: int | None = None,
        speculate: bool = False,
        proposer: Proposer | None = None,
        is_serial: bool = False,
    ) -> None:
        if speculate and not (cache.can_reject_draft or is_serial):
            raise LaunchError(
                "This model's cache cannot drop a rejected draft token.", "Leave out --speculate."
            )
        self.running: list[Sequence] = []  # by rank, as is waiting
        self.waiting: list[Sequence] = []
        self.background_budget = BackgroundBudget(max_step_tokens)
        self._cache, self._captures = cache, CaptureCache(cache.pool.block_tokens)
        self._last_step = (0, 0.0)  # its tokens, and when it was scheduled
        self._max_batch = max_batch
        self._step_limit = StepLimit(max_step_tokens)
        self._recompute_beyond, self._is_serial = recompute_beyond, is_serial
        self._proposers: defaultdict[str, Proposer] | None = (
            defaultdict(lambda: proposer or NgramProposer()) if speculate or proposer else None
        )

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def num_waiting(self) -> int:
        return len(self.waiting)

    @property
    def num_used_blocks(self) -> int:
        return self._cache.pool.num_used

    def add(self, sequence: Sequence) -> None:
        if not self.has_work:
            self._step_limit.reset()
        if self._became_long(sequence):
            sequence.add_cache_key(_LONG)
        self._captures.recall(sequence)
        insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: Sequence, *, reusable: bool = True) -> None:
        sequence.draft = []
        if sequence.scoring:
            sequence.scoring.leave_cache()
        if self._proposers:
            self._proposers.pop(sequence.id, None)
        if sequence in self.running:
            self.running.remove(sequence)
            self._cache.release(sequence, reusable=reusable)
        else:
            self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence, *, reusable: bool = True) -> None:
        self.remove(sequence, reusable=reusable)
        sequence.num_computed_tokens = 0
        sequence.num_preemptions += 1
        insort(self.waiting, sequence, key=_RANK)

    def schedule(self) -> _Output:
        started, output = time.perf_counter(), _Output(self._step_limit.num_tokens)
        self._preempt_for_priority(output)
        # Victims come from the end of `running`, which has no part in this step yet.
        while len(output.chunks) < len(self.running) and self._has_budget(
            self.running[len(output.chunks)], output
        ):
            sequence = self.running[len(output.chunks)]
            if chunk := self._plain_decode(sequence):
                output.chunks.append(chunk)
                output.budget -= 1
            elif self._cache.reserve(sequence):
                self._propose_draft(sequence, output)
                self._add_chunk(sequence, output)
            else:
                self._preempt_last(output)
        # After a preemption, memory is too tight for newcomers.
        while self.waiting and not output.preempted and self._has_budget(self.waiting[0], output):
            if self._should_wait() or not (admitted := self._admit_next()):
                break
            self._add_chunk(admitted, output)
        self._last_step = (sum(chunk.num_tokens for chunk in output.chunks), started)
        return output

    def must_recompute(self, chunk: Chunk) -> bool:
        return bool((scoring := chunk.sequence.scoring) and scoring.has_borrowed_in_vain)

    def record(self, chunk: Chunk, new_token_ids: list[int]) -> None:
        sequence = chunk.sequence
        if chunk.captured:
            self._captures.remember(chunk)
        sequence.num_computed_tokens = chunk.end
        sequence.token_ids += new_token_ids
        if sequence.draft and self._proposers:
            self._proposers[sequence.id].learn(len(sequence.draft), len(new_token_ids) - 1)
            sequence.num_computed_tokens, sequence.draft = sequence.num_tokens - 1, []
            self._cache.reject_draft(sequence)
        self._cache.record(sequence)
        if self._became_long(sequence):
            self.roll_back(sequence, 0)
            sequence.add_cache_key(_LONG)

    def finish_step(self) -> None:
        num_tokens, started = self._last_step
        self.background_budget.learn(num_tokens, time.perf_counter() - started)
        self._step_limit.record_step()

    def shrink_step(self, chunks: list[Chunk]) -> bool:
        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        if not self._is_serial and self._step_limit.shrink(len(chunks), num_tokens):
            return True
        if len(chunks) == 1:  # it fails, and the others need not pay for it
            self._step_limit.reset()
        return False

    def reset_cache(self) -> list[Sequence]:
        preempted = list(self.running)
        for sequence in preempted:
            self.preempt(sequence, reusable=False)
        self._cache.clear()
        self._captures = CaptureCache(self._cache.pool.block_tokens)
        for sequence in self.waiting:
            if sequence.scoring:  # the weights may change, and all scores must come from the same
                sequence.scoring.scores.clear()
            if sequence.capture and not sequence.num_output_tokens:
                sequence.capture.next_position, sequence.capture.recalled = sequence.capture.start, []
        return preempted

    def adapt_to(self, runner: Runner) -> None:
        self._cache, self._is_serial = runner.cache, runner.is_serial
        self._recompute_beyond = runner.recompute_beyond

    def reused_blocks(self, chunk: Chunk) -> list[int]:
        return self._cache.blocks_of(chunk.sequence)[: self._cache.pool.blocks_for(chunk.start)]

    def drain_block_changes(self) -> dict[int, Block]:
        return self._cache.pool.drain_changes()

    def roll_back(self, sequence: Sequence, num_tokens: int) -> None:
        """Have a running sequence computed again from position `num_tokens`, or from before it."""
        sequence.num_computed_tokens = self._cache.trim(
            sequence, min(num_tokens, sequence.num_computed_tokens)
        )

    def _has_budget(self, sequence: Sequence, output: _Output) -> bool:
        """Return whether the step has tokens left for a sequence. A background one lowers `output.budget`."""
        if sequence.is_background and output.budget:
            is_awaited = any(not (c.sequence.is_background or c.is_decode) for c in output.chunks)
            left = self.background_budget.num_tokens - sum(chunk.num_tokens for chunk in output.chunks)
            output.budget = 0 if is_awaited else max(0, min(output.budget, left))
        return output.budget > 0

    def _plain_decode(self, sequence: Sequence) -> Chunk | None:
        """Return the chunk of one token within a block. Most are such, and a GPU idles while we schedule."""
        start, end = sequence.num_computed_tokens, len(sequence.token_ids)
        if end - start != 1 or self._proposers is not None or sequence.scoring:
            return None
        table = self._cache.unchanged_table(sequence)
        return (
            Chunk(sequence, start, end, table, range(start, end), sequence.allowed_tokens) if table else None
        )

    def _propose_draft(self, sequence: Sequence, output: _Output) -> None:
        """Add draft tokens, using only what is spare: rows of a small batch, and memory that is free."""
        is_decoding = sequence.num_output_tokens and sequence.num_computed_tokens == sequence.num_tokens - 1
        if self._proposers is None or not self._cache.can_reject_draft:
            return
        if not is_decoding or sequence.allowed_tokens or sequence.capture or self.waiting:
            return
        limits = [
            min(_DRAFT_ROWS, self._step_limit.num_tokens) // len(self.running) - 1,
            output.budget - len(self.running),
            (sequence.sampling.max_tokens or _DRAFT_ROWS) - sequence.num_output_tokens - 1,
        ]
        if (threshold := self._recompute_beyond or 0) >= sequence.num_tokens:
            limits.append(threshold - sequence.num_tokens)
        sequence.draft = self._proposers[sequence.id].propose(sequence.token_ids, min(limits))
        if self._cache.pool.num_available <= len(self.running) or not self._cache.reserve(sequence):
            sequence.draft = []

    def _became_long(self, sequence: Sequence) -> bool:
        """Return whether the sequence has just passed `recompute_beyond`."""
        limit = self._recompute_beyond
        return limit is not None and sequence.num_tokens > limit and _LONG not in sequence.cache_keys

    def _preempt_for_priority(self, output: _Output) -> None:
        """Admit waiting sequences that outrank running ones, preempting those where room is short."""

        def outranked() -> bool:
            return (
                bool(self.running and self.waiting) and self.waiting[0].priority > self.running[-1].priority
            )

        num_tokens = 0
        while outranked() and num_tokens < output.budget and not self._should_wait():
            while not (admitted := self._admit_next()) and outranked():
                self._preempt_last(output)
            num_tokens += admitted.num_tokens - admitted.num_computed_tokens if admitted else 0

    def _should_wait(self) -> bool:
        return self._cache.should_wait(self.waiting[0], self.running)

    def _admit_next(self) -> Sequence | None:
        limit = max(1, self._max_batch - self.waiting[0].is_background)
        if len(self.running) >= limit or (num_cached := self._cache.admit(self.waiting[0])) is None:
            return None
        sequence = self.waiting.pop(0)
        sequence.num_computed_tokens = num_cached
        if not sequence.num_preemptions:
            sequence.num_cached_tokens = num_cached
        insort(self.running, sequence, key=_RANK)
        return sequence

    def _add_chunk(self, sequence: Sequence, output: _Output) -> None:
        start = sequence.num_computed_tokens
        if sequence.scoring:
            output.budget = min(output.budget, _MAX_SCORED_TOKENS)
        end = sequence.chunk_end(start, output.budget)
        if self._is_serial:  # even beyond the budget
            end = start + 1 if start else self._first_pass_length(sequence)
        logit_positions = range(max(start, sequence.first_logit_position), end)
        self._cache.commit(sequence, min(end, sequence.num_tokens))
        blocks, pages, states = self._cache.place(sequence, end, self.waiting)
        output.chunks.append(
            Chunk(sequence, start, end, blocks, logit_positions, sequence.allowed_tokens, pages, states)
        )
        output.budget = max(0, output.budget - (end - start))

    def _first_pass_length(self, sequence: Sequence) -> int:
        """Return how many tokens `generate` read at once, when it last began this sequence's cache."""
        if self._recompute_beyond is not None and _LONG in sequence.cache_keys:
            return max(sequence.num_context_tokens, self._recompute_beyond + 1)
        return sequence.num_context_tokens

    def _preempt_last(self, output: _Output) -> None:
        output.preempted.append(self.running[-1])
        self.preempt(self.running[-1])
