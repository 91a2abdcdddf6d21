"""The hybrid cache pages the KV of a model that also has recurrent layers, or layers with a window."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from workbench.engines.batching.cache import Placement, States
from workbench.engines.batching.paged_cache import BlockTable, PagedCache
from workbench.engines.batching.sequence import Sequence
from workbench.engines.batching.state_slots import StateSlots
from workbench.engines.batching.window_pages import WindowPages

_LEAST_BLOCKS = 2  # fewer are not worth a slot, or a step of waiting
_COMPARED_SEQUENCES = 32  # of those that wait
_TURN_HEADER_TOKENS = 64  # at most, between the last whole turn and a prompt's end

_Reason = Literal["shared", "turn", "latest"]


class _Copy(NamedTuple):
    """The current step makes this copy of a sequence's state."""

    digest: bytes
    slot: int
    reason: _Reason


@dataclass
class _Running:
    """This is what a running sequence has besides its blocks."""

    start: int = 0  # where it was resumed
    resume_points: dict[int, _Reason] = field(default_factory=dict)  # the positions where others may resume
    pages: list[int] = field(default_factory=list)
    slot: int | None = None
    source: int | None = None  # the kept state from which its first chunk starts
    copies: list[_Copy] = field(default_factory=list)
    latest: bytes = b""  # the hash of the state that was kept at its last whole block


class HybridCache(PagedCache):
    """A HybridCache resumes a prefix only where it has kept the recurrent state and the window's pages.

    It keeps them where prompts part, after a prompt's first and last whole turns, and at a sequence's last
    whole block. A state can be reused from the step after the one that computes it.
    """

    def __init__(
        self,
        num_blocks: int,
        block_tokens: int,
        *,
        num_states: int,
        window_pages: WindowPages | None,
        max_step_tokens: int,
    ) -> None:
        super().__init__(num_blocks, block_tokens)
        self.can_reject_draft = not num_states
        self._states = StateSlots(num_states, self._unmark) if num_states else None
        self._windows, self._max_step_tokens = window_pages, max_step_tokens
        self._running: dict[str, _Running] = {}

    def should_wait(self, sequence: Sequence, running: list[Sequence]) -> bool:
        ahead = [
            other for other in running if other.priority >= sequence.priority and other.is_reading_prompt
        ]
        if not (self._states and ahead):
            return False
        least = self._resume_point(sequence, self._match(sequence))[1] + _LEAST_BLOCKS
        size = self.pool.block_tokens
        return any(
            self._shares(other, sequence, max(least, other.num_computed_tokens // size + 1))
            for other in ahead
        )

    def admit(self, sequence: Sequence) -> int | None:
        table, size = self._match(sequence), self.pool.block_tokens
        num_shared = self._num_skipped(sequence, table.blocks) or len(table.blocks)
        self._skip(sequence, table, self._resume_point(sequence, table)[0])
        if not self._has_room(sequence, table):
            return None
        own = _Running(start=len(table.hashes) * size)
        if not self._resume(sequence, own, table.hashes):
            self._give_back(own)
            return None
        if (first_turn := _end_of_first_turn(sequence) // size) >= _LEAST_BLOCKS:
            own.resume_points[first_turn * size] = "turn"
        if not sequence.is_background:
            own.resume_points[_end_of_last_turn(sequence) // size * size] = "turn"
        own.resume_points[own.start] = "shared"
        if num_shared >= len(table.hashes) + _LEAST_BLOCKS:
            own.resume_points[num_shared * size] = "shared"
        self._running[sequence.id] = own
        return self._hold(sequence, table)

    def reserve(self, sequence: Sequence) -> bool:
        return super().reserve(sequence) and self._reserve_pages(sequence, self._running[sequence.id])

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        hashes = self._tables[sequence.id].hashes
        first = len(hashes)
        super().commit(sequence, num_tokens)
        if self._windows:
            for digest, page in zip(hashes[first:], self._running[sequence.id].pages[first:], strict=False):
                self._windows.register(digest, page)

    def place(self, sequence: Sequence, end: int, waiting: list[Sequence]) -> Placement:
        own, states = self._running[sequence.id], None
        if sequence.reuse_prefix and sequence.is_reading_prompt:
            self._find_partings(sequence, end, waiting[:_COMPARED_SEQUENCES])
        if own.slot is not None:
            source = own.slot if sequence.num_computed_tokens > own.start else own.source
            states = States(own.slot, source, self._plan_copies(sequence, end))
        return Placement(self.block_table_of(sequence), tuple(own.pages), states)

    def unchanged_table(self, sequence: Sequence) -> None:
        """Any token may move a window on, or have its state kept."""

    def record(self, sequence: Sequence) -> None:
        own = self._running[sequence.id]
        for copy in own.copies:
            self._keep(own, copy)
        self._end_step(own)
        if self._windows:
            self._windows.pass_over(own.pages, sequence.num_computed_tokens, own.resume_points)

    def trim(self, sequence: Sequence, num_tokens: int) -> int:
        own = self._running[sequence.id]
        self._end_step(own)
        if self._windows:
            self._windows.release(own.pages)
        own.start = 0
        return super().trim(sequence, 0)

    def release(self, sequence: Sequence, *, reusable: bool = True) -> None:
        own = self._running.pop(sequence.id)
        if self._windows and not reusable:
            for page in own.pages:
                self._windows.forget(page)
        self._give_back(own)
        super().release(sequence, reusable=reusable)

    def _resume_point(self, sequence: Sequence, table: BlockTable) -> tuple[int, int]:
        """Return how many of the matching blocks the sequence uses, and how many of those it skips.

        One that scores its prompt may take only a score from the last.
        """
        has_pages = self._windows.resumable(table.hashes) if self._windows else [True] * len(table.hashes)
        for count in range(self._num_skipped(sequence, table.blocks), 0, -1):
            if has_pages[count - 1] and (not self._states or self._has_state(table.hashes[count - 1])):
                for num_used in (count, count + 1):
                    if self._num_skipped(sequence, table.blocks[:num_used]) == count:
                        return num_used, count
        return 0, 0

    def _has_state(self, digest: bytes) -> bool:
        return bool(self._states and self._states.find(digest) is not None)

    def _register(self, digest: bytes, block: int) -> None:
        """A block that is computed again takes its idle twin's place, so that they are not both kept."""
        if (twin := self._block_by_hash.get(digest)) in self._idle:
            assert twin is not None
            del self._idle[twin], self._block_by_hash[digest], self._hash_by_block[twin]
            self._scores[block] = self._scores.pop(twin, None)
            self.pool.free(twin)
            self.pool.mark_state(block, self._has_state(digest))
        super()._register(digest, block)

    def _forget(self, block: int) -> None:
        if digest := self._hash_by_block.get(block):
            if self._states:
                self._states.drop(digest)
            if self._windows:
                self._windows.forget_block(digest)
        super()._forget(block)

    def _unmark(self, digest: bytes) -> None:
        self.pool.mark_state(self._block_by_hash[digest], False)

    def _resume(self, sequence: Sequence, own: _Running, hashes: list[bytes]) -> bool:
        """Take the pages and the slots to go on after these blocks. Return whether there was room."""
        if self._windows:
            own.pages = self._windows.resume(hashes)
        if not self._reserve_pages(sequence, own):
            return False
        if not self._states:
            return True
        if hashes and (source := self._states.find(hashes[-1])) is not None:
            own.source = source
            self._states.hold(source)
            self._states.share(hashes[-1])
        own.slot = self._states.take()
        return own.slot is not None

    def _reserve_pages(self, sequence: Sequence, own: _Running) -> bool:
        """Make room in the windowed layers for the sequence's next chunk, however long that will be."""
        if not self._windows:
            return True
        start = max(own.start, sequence.num_computed_tokens)
        end = sequence.chunk_end(start, self._max_step_tokens)
        # A chunk that would not fit even alone then fails in the runner, and does not wait for ever.
        most = self._windows.first_read(start) + self._windows.num_pages
        num_missing = min(most, self.pool.blocks_for(end)) - len(own.pages)
        if num_missing > self._windows.num_available:
            return False
        own.pages += [self._windows.take() for _ in range(num_missing)]
        return True

    def _shares(self, sequence: Sequence, later: Sequence, num_blocks: int) -> bool:
        """Return whether `later` could resume after so many blocks of `sequence`."""
        end = num_blocks * self.pool.block_tokens
        if not (sequence.reuse_prefix and later.reuse_prefix) or end > later.num_reusable_tokens:
            return False
        own_keys, other_keys = (
            [key for key in each.cache_keys if key[0] < end] for each in (sequence, later)
        )
        end += bool(later.scoring)  # it needs the score of the next token too
        return own_keys == other_keys and sequence.token_ids[:end] == later.token_ids[:end]

    def _find_partings(self, sequence: Sequence, end: int, waiting: list[Sequence]) -> None:
        """Note where, in the sequence's next chunk, it parts from those that wait."""
        own, size = self._running[sequence.id], self.pool.block_tokens
        first = max(sequence.num_computed_tokens // size + 1, own.start // size + _LEAST_BLOCKS)
        counts = range(first, end // size + 1)
        for later in waiting if counts else ():
            if self._shares(sequence, later, first) and not self._shares(sequence, later, counts.stop):
                own.resume_points[self._last_shared(sequence, later, counts) * size] = "shared"

    def _last_shared(self, sequence: Sequence, later: Sequence, counts: range) -> int:
        return counts[
            bisect_left(counts, True, key=lambda count: not self._shares(sequence, later, count)) - 1
        ]

    def _plan_copies(self, sequence: Sequence, end: int) -> tuple[tuple[int, int], ...]:
        """Take a slot for each state that the next chunk is to leave. Return their positions and slots."""
        assert self._states
        if not sequence.reuse_prefix:
            return ()
        own, size, hashes = (
            self._running[sequence.id],
            self.pool.block_tokens,
            self._tables[sequence.id].hashes,
        )
        reasons: dict[int, _Reason] = {end // size * size: "latest", **own.resume_points}
        planned = []
        for position in sorted(at for at in reasons if sequence.num_computed_tokens < at <= end):
            digest = hashes[position // size - 1]
            if self._has_state(digest):
                if reasons[position] == "shared":
                    self._states.share(digest)
            elif (slot := self._states.take()) is not None:
                own.copies.append(_Copy(digest, slot, reasons[position]))
                planned.append((position, slot))
        return tuple(planned)

    def _keep(self, own: _Running, copy: _Copy) -> None:
        assert self._states
        if copy.digest not in self._block_by_hash:  # it was another sequence's block, which failed
            return
        if not self._has_state(copy.digest):
            self._states.keep(copy.digest, copy.slot)
            self.pool.mark_state(self._block_by_hash[copy.digest], True)
            self._states.drop_unless_shared(own.latest)
            own.latest = copy.digest if copy.reason == "latest" else b""
        if copy.reason == "shared":
            self._states.share(copy.digest)

    def _end_step(self, own: _Running) -> None:
        """Let go of the slots that a sequence needed for one step."""
        for slot in (own.source, *(copy.slot for copy in own.copies)):
            if self._states and slot is not None:
                self._states.release(slot)
        own.source, own.copies = None, []

    def _give_back(self, own: _Running) -> None:
        self._end_step(own)
        if self._states and own.slot is not None:
            self._states.release(own.slot)
        if self._windows:
            self._windows.release(own.pages)


def _end_of_first_turn(sequence: Sequence) -> int:
    """Return the length of a prompt's system message, which other conversations may share."""
    return next((at + 1 for at, token_id in enumerate(sequence.token_ids) if token_id in sequence.end_ids), 0)


def _end_of_last_turn(sequence: Sequence) -> int:
    """Return how much of a prompt the next turn's will repeat. Templates often rewrite a reply's opening."""
    last = sequence.num_prompt_tokens - 1
    ends = range(last, max(0, last - _TURN_HEADER_TOKENS), -1)
    return next((end for end in ends if sequence.token_ids[end - 1] in sequence.end_ids), last)
