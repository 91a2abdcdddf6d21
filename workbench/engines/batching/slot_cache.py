"""KV memory as one slot per sequence, for runners whose caches cannot be paged."""

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.engines.batching.blocks import IDLE, BlockPool
from workbench.engines.batching.sequence import Sequence
from workbench.types.records import Block


@dataclass(eq=False)
class _Slot:
    index: int
    token_ids: list[int] = field(default_factory=list)  # the computed ones
    cache_keys: list[tuple[int, bytes]] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # its share of the budget


class SlotCache:
    """A recurrent state cannot be cut back, so a slot is reused only by a sequence that continues all of
    it: the next turn of a conversation, or a preempted request. `drop` empties a slot in the runner."""

    def __init__(
        self, num_blocks: int, block_tokens: int, num_slots: int, drop: Callable[[int], None]
    ) -> None:
        self.pool = BlockPool(num_blocks, block_tokens)
        self._drop = drop
        self._empty = [_Slot(index) for index in range(num_slots)]
        self._idle: list[_Slot] = []  # least recently used first
        self._held: dict[str, _Slot] = {}

    def admit(self, sequence: Sequence) -> int | None:
        if self.pool.blocks_for(sequence.num_tokens) > self.pool.num_available:
            return None
        if continued := [slot for slot in self._idle if _continues(sequence, slot)]:
            slot = max(continued, key=lambda slot: len(slot.token_ids))
            self._idle.remove(slot)
        elif self._empty or self._idle:
            if not self._empty:
                self._evict()
            slot = self._empty.pop()
        else:
            return None
        for block in slot.blocks:
            self.pool.mark(block, Block("owned", sequence.id))
        self._held[sequence.id] = slot
        self.reserve(sequence)
        return len(slot.token_ids)

    def reserve(self, sequence: Sequence) -> bool:
        blocks = self._held[sequence.id].blocks
        num_missing = self.pool.blocks_for(sequence.num_tokens) - len(blocks)
        if num_missing > self.pool.num_available:
            return False
        while num_missing > self.pool.num_free:
            self._evict()
        blocks.extend(self.pool.take(sequence.id) for _ in range(num_missing))
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        slot = self._held[sequence.id]
        slot.token_ids += sequence.token_ids[len(slot.token_ids) : num_tokens]
        slot.cache_keys = list(sequence.cache_keys)

    def trim(self, sequence: Sequence, num_tokens: int) -> int:
        slot = self._held[sequence.id]
        if num_tokens < len(slot.token_ids):
            self._clear(slot)
        return len(slot.token_ids)

    def release(self, sequence: Sequence, *, reusable: bool = True) -> None:
        slot = self._held.pop(sequence.id)
        if not (reusable and sequence.reuse_prefix and slot.token_ids):
            self._clear(slot)
            self._empty.append(slot)
            return
        while len(slot.blocks) > self.pool.blocks_for(len(slot.token_ids)):
            self.pool.give_back(slot.blocks.pop())
        for block in slot.blocks:
            self.pool.mark(block, IDLE)
        self._idle.append(slot)

    def locate(self, sequence: Sequence) -> tuple[int, ...]:
        return (self._held[sequence.id].index,)

    def _evict(self) -> None:
        slot = self._idle.pop(0)
        self._clear(slot)
        self._empty.append(slot)

    def _clear(self, slot: _Slot) -> None:
        self._drop(slot.index)
        slot.token_ids = []
        while slot.blocks:
            self.pool.give_back(slot.blocks.pop())


def _continues(sequence: Sequence, slot: _Slot) -> bool:
    length = len(slot.token_ids)
    return (
        sequence.reuse_prefix
        and length < sequence.num_tokens
        and sequence.cache_keys == slot.cache_keys
        and sequence.token_ids[:length] == slot.token_ids
    )
