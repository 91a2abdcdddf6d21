"""The slot cache manages KV memory as one slot per sequence, for runners whose caches cannot be paged."""

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.engines.batching.blocks import BlockPool
from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.prompt_scores import BlockScores
from workbench.engines.batching.sequence import Sequence

_FEW_BLOCKS = 2  # less than this is worth neither a slot of its own nor a step of waiting


@dataclass(frozen=True)
class Slots:
    """Slots lists what a runner can do to its slots between steps. A recurrent state can only be dropped."""

    count: int
    drop: Callable[[int], None]
    trim: Callable[[int, int], None] | None = None  # slot, tokens to keep
    copy: Callable[[int, int, int], None] | None = None  # from, to an empty slot, tokens
    copies_share_memory: bool = False
    has_prefix: Callable[[int, int], bool] = lambda _slot, _tokens: True  # a window may have moved past it
    reuses: bool = True  # a slot's tokens may be kept for a later sequence


@dataclass(eq=False)
class _Slot:
    """This is the bookkeeping for one of the runner's slots."""

    index: int
    holder: Sequence | None = None
    token_ids: list[int] = field(default_factory=list)  # the committed ones
    cache_keys: list[tuple[int, bytes]] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # its share of the budget
    scores: list[BlockScores | None] = field(default_factory=list)  # of each whole, committed block


class SlotCache(KVCache):
    """A SlotCache gives each sequence a slot, and reuses prefixes as far as the runner allows.

    A sequence takes over an idle slot that it continues, or copies whole blocks from any slot.

    Only what has been computed can be copied, so a sequence waits while another computes their prefix.
    """

    def __init__(self, num_blocks: int, block_tokens: int, slots: Slots) -> None:
        self.pool = BlockPool(num_blocks, block_tokens)
        self.can_reject_draft = slots.trim is not None
        self._slots = slots
        self._empty = [_Slot(index) for index in reversed(range(slots.count))]
        self._idle: list[_Slot] = []  # least recently used first
        self._held: dict[str, _Slot] = {}
        self._users: dict[int, list[_Slot]] = {}  # of each block

    def admit(self, sequence: Sequence) -> int | None:
        if not (self._empty or self._idle):
            return None
        matches = {slot: self._reusable(sequence, slot) for slot in (*self._held.values(), *self._idle)}
        source = max(reversed(matches), key=matches.__getitem__, default=None)
        num_tokens = matches[source] if source else 0
        prefix = source.blocks[: self.pool.blocks_for(num_tokens)] if source else []
        num_shared = sum(map(self._is_held, prefix)) if self._slots.copies_share_memory else 0
        num_blocks = self.pool.blocks_for(sequence.num_tokens)
        if num_blocks - num_shared > self.pool.num_available or self._should_wait(sequence, num_tokens):
            return None
        if sequence.scoring:
            sequence.scoring.borrow(
                self._scores(sequence, source) if source and num_tokens else [], self.pool.block_tokens
            )
        if not source or not num_tokens:
            slot = self._take_empty()
        elif source.holder or self._is_worth_keeping(source, num_tokens, num_blocks):
            slot = self._copy(source, num_tokens, sequence)
        else:
            self._idle.remove(slot := source)
            self._cut(slot, num_tokens)
        self._set_holder(slot, sequence)
        self._held[sequence.id] = slot
        self.reserve(sequence)
        return num_tokens

    def reserve(self, sequence: Sequence) -> bool:
        slot = self._held[sequence.id]
        num_missing = self.pool.blocks_for(sequence.num_reserved_tokens) - len(slot.blocks)
        if num_missing > self.pool.num_available:
            return False
        self._grow(slot, num_missing, sequence)
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        slot = self._held[sequence.id]
        slot.token_ids += sequence.token_ids[len(slot.token_ids) : num_tokens]
        slot.cache_keys = list(sequence.cache_keys)
        size, scoring = self.pool.block_tokens, sequence.scoring
        for index in range(len(slot.scores), len(slot.token_ids) // size):
            slot.scores.append(scoring.promise(index, size, None) if scoring else None)

    def trim(self, sequence: Sequence, num_tokens: int) -> int:
        slot = self._held[sequence.id]
        if num_tokens < len(slot.token_ids):
            if len(self._users[slot.blocks[num_tokens // self.pool.block_tokens]]) > 1:
                num_tokens = self._whole_blocks(num_tokens)  # a shared block cannot be half rewritten
            self._cut(slot, self._cuttable(slot, num_tokens))
        return len(slot.token_ids)

    def reject_draft(self, sequence: Sequence) -> None:
        assert self._slots.trim
        self.commit(sequence, sequence.num_computed_tokens)
        self._slots.trim((slot := self._held[sequence.id]).index, sequence.num_computed_tokens)
        self._cut(slot, sequence.num_computed_tokens)

    def release(self, sequence: Sequence, *, reusable: bool = True) -> None:
        slot = self._held.pop(sequence.id)
        self._set_holder(slot, None)
        is_kept = reusable and sequence.reuse_prefix and self._slots.reuses
        self._cut(slot, len(slot.token_ids) if is_kept else 0)
        (self._idle if slot.token_ids else self._empty).append(slot)

    def clear(self) -> None:
        while self._idle:
            self._evict()

    def block_table_of(self, sequence: Sequence) -> tuple[int, ...]:
        return (self._held[sequence.id].index,)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return self._held[sequence.id].blocks

    def _reusable(self, sequence: Sequence, slot: _Slot) -> int:
        """Return how many of the sequence's tokens could be reused from a slot."""
        if slot.holder and not (self._slots.copy and slot.holder.reuse_prefix):
            return 0
        length = self._matching(sequence, slot)
        if sequence.scoring and length > sequence.first_logit_position:
            size = self.pool.block_tokens
            length = size * sequence.scoring.num_reusable_blocks(self._scores(sequence, slot), size)
        if not slot.holder and length == len(slot.token_ids):
            return length
        return self._cuttable(slot, self._whole_blocks(length))

    def _matching(self, sequence: Sequence, slot: _Slot) -> int:
        """Return how many of the sequence's tokens have their KV in a slot."""
        length = _common_length(sequence, slot.token_ids, slot.cache_keys)
        return min(length, slot.holder.num_computed_tokens) if slot.holder else length

    def _scores(self, sequence: Sequence, slot: _Slot) -> list[BlockScores | None]:
        return slot.scores[: self._matching(sequence, slot) // self.pool.block_tokens]

    def _cuttable(self, slot: _Slot, num_tokens: int) -> int:
        """Return `num_tokens` if the slot can be trimmed to that length, or else 0."""
        return (
            num_tokens
            if num_tokens and self._slots.trim and self._slots.has_prefix(slot.index, num_tokens)
            else 0
        )

    def _should_wait(self, sequence: Sequence, num_tokens: int) -> bool:
        """Return whether a running sequence is about to compute a longer prefix that this one could reuse."""
        holders = [slot.holder for slot in self._held.values() if slot.holder]
        if not self._slots.copy or any(holder.priority < sequence.priority for holder in holders):
            return False  # the scheduler would take waiting for a lack of room, and preempt
        enough = num_tokens + _FEW_BLOCKS * self.pool.block_tokens
        return any(
            holder.reuse_prefix
            and holder.num_computed_tokens < holder.num_tokens - 1
            and _common_length(sequence, holder.token_ids, holder.cache_keys) >= enough
            and (enough <= sequence.first_logit_position or _scores_as_much(holder, sequence))
            for holder in holders
        )

    def _is_worth_keeping(self, idle: _Slot, num_tokens: int, num_blocks: int) -> bool:
        """Return whether to copy from an idle slot instead of trimming it. Its tail may be a conversation."""
        has_tail = len(idle.token_ids) - num_tokens >= _FEW_BLOCKS * self.pool.block_tokens
        has_slot = bool(self._empty) or len(self._idle) > 1
        has_room = self._slots.copies_share_memory or num_blocks + len(idle.blocks) <= self.pool.num_available
        return bool(self._slots.copy) and has_tail and has_slot and has_room

    def _copy(self, source: _Slot, num_tokens: int, sequence: Sequence) -> _Slot:
        assert self._slots.copy
        if not source.holder:  # now the last to be evicted
            self._idle.remove(source)
            self._idle.append(source)
        slot = self._take_empty()
        prefix = source.blocks[: self.pool.blocks_for(num_tokens)]
        if self._slots.copies_share_memory:
            slot.blocks = prefix
            for block in prefix:
                self._users[block].append(slot)
        else:
            self._grow(slot, len(prefix), sequence)
        self._slots.copy(source.index, slot.index, num_tokens)
        slot.token_ids, slot.cache_keys = source.token_ids[:num_tokens], source.cache_keys
        slot.scores = source.scores[: num_tokens // self.pool.block_tokens]
        return slot

    def _take_empty(self) -> _Slot:
        if not self._empty:
            self._evict()
        return self._empty.pop()

    def _grow(self, slot: _Slot, num_blocks: int, sequence: Sequence) -> None:
        while num_blocks > self.pool.num_free:
            self._evict()
        for _ in range(num_blocks):
            slot.blocks.append(self.pool.take(sequence.id, len(slot.blocks)))
            self._users[slot.blocks[-1]] = [slot]

    def _evict(self) -> None:
        slot = self._idle.pop(0)
        self._cut(slot, 0)
        self._empty.append(slot)

    def _cut(self, slot: _Slot, num_tokens: int) -> None:
        if not num_tokens:
            self._slots.drop(slot.index)
        elif num_tokens < len(slot.token_ids) and self._slots.trim:
            self._slots.trim(slot.index, num_tokens)
        del slot.token_ids[num_tokens:], slot.scores[num_tokens // self.pool.block_tokens :]
        while len(slot.blocks) > self.pool.blocks_for(num_tokens):
            block = slot.blocks.pop()
            self._users[block].remove(slot)
            self._mark(block)

    def _set_holder(self, slot: _Slot, holder: Sequence | None) -> None:
        slot.holder = holder
        for block in slot.blocks:
            self._mark(block)

    def _mark(self, block: int) -> None:
        if users := self._users[block]:
            self.pool.mark(block, [slot.holder.id for slot in users if slot.holder])
        else:
            del self._users[block]
            self.pool.free(block)

    def _is_held(self, block: int) -> bool:
        return any(slot.holder for slot in self._users[block])

    def _whole_blocks(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.pool.block_tokens


def _scores_as_much(holder: Sequence, sequence: Sequence) -> bool:
    """Return whether a running sequence will leave the scores that another needs of their common tokens."""
    given, needed = holder.scoring, sequence.scoring
    if not (given and needed):
        return False
    return given.start <= needed.next_position and given.num_alternatives >= needed.num_alternatives


def _common_length(sequence: Sequence, token_ids: list[int], cache_keys: list[tuple[int, bytes]]) -> int:
    """Return the length of the prefix over which the sequence's KV equals that of these tokens."""
    differing_keys = set(sequence.cache_keys) ^ set(cache_keys)
    limits = [sequence.num_reusable_tokens, len(token_ids), *(position for position, _ in differing_keys)]
    low, high = 0, min(limits) if sequence.reuse_prefix else 0
    while low < high:  # comparing slices is many times faster than a loop over tokens
        middle = (low + high + 1) // 2
        if sequence.token_ids[low:middle] == token_ids[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
