"""The paged cache manages KV memory as hashed, reference-counted blocks."""

from collections import OrderedDict
from dataclasses import dataclass, field

from workbench.engines.batching.blocks import BlockPool
from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.prompt_scores import BlockScores
from workbench.engines.batching.sequence import Sequence


@dataclass
class BlockTable:
    """This is one sequence's block table."""

    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of the leading, committed blocks


class PagedCache(KVCache):
    """A PagedCache allocates KV blocks, and shares prefixes between sequences by the blocks' hashes.

    Only full blocks are shared, and none is written twice, so nothing is ever copied.

    A block can be shared in the very step that fills it: each layer stores the whole step's keys and values
    before it attends. That is how requests that arrive together share their prefix.
    """

    can_reject_draft = True

    def __init__(self, num_blocks: int, block_tokens: int) -> None:
        self.pool = BlockPool(num_blocks, block_tokens)
        self._tables: dict[str, BlockTable] = {}
        self._holders: dict[int, list[str]] = {}
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._scores: dict[int, BlockScores | None] = {}  # only of blocks that have a hash
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def admit(self, sequence: Sequence) -> int | None:
        table = self._match(sequence)
        self._skip(sequence, table, len(table.blocks))
        return self._hold(sequence, table) if self._has_room(sequence, table) else None

    def reserve(self, sequence: Sequence) -> bool:
        blocks = self._tables[sequence.id].blocks
        num_missing = self.pool.blocks_for(sequence.num_reserved_tokens) - len(blocks)
        if num_missing > self.pool.num_available:
            return False
        for _ in range(num_missing):
            if not self.pool.num_free:
                self._evict()
            blocks.append(self.pool.take(sequence.id, len(blocks)))
            self._holders[blocks[-1]] = [sequence.id]
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        if not sequence.reuse_prefix:
            return
        table = self._tables[sequence.id]
        for index in range(len(table.hashes), num_tokens // self.pool.block_tokens):
            digest = sequence.block_hash(index, self.pool.block_tokens)
            table.hashes.append(digest)
            self._register(digest, table.blocks[index])
            if sequence.scoring:
                block = self._block_by_hash[digest]  # perhaps another sequence's, which did not score it
                known = self._scores.get(block)
                self._scores[block] = sequence.scoring.promise(index, self.pool.block_tokens, known)

    def unchanged_table(self, sequence: Sequence) -> tuple[int, ...] | None:
        table, num_whole = self._tables[sequence.id], len(sequence.token_ids) // self.pool.block_tokens
        is_committed = len(table.hashes) == num_whole or not sequence.reuse_prefix
        return tuple(table.blocks) if is_committed and len(table.blocks) > num_whole else None

    def trim(self, sequence: Sequence, num_tokens: int) -> int:
        table = self._tables[sequence.id]
        num_whole = num_tokens // self.pool.block_tokens
        if num_whole < len(table.hashes):  # others may read a committed block: leave it as it is
            num_tokens = num_whole * self.pool.block_tokens
            del table.hashes[num_whole:]
        self._free_blocks(sequence, keep=self.pool.blocks_for(num_tokens))
        return num_tokens

    def reject_draft(self, sequence: Sequence) -> None:
        self.commit(sequence, sequence.num_computed_tokens)  # the rest is overwritten before it is read
        self._free_blocks(sequence, keep=self.pool.blocks_for(sequence.num_computed_tokens))

    def release(self, sequence: Sequence, *, reusable: bool = True) -> None:
        if not reusable:
            for block in self._tables[sequence.id].blocks:
                self._forget(block)
        self._free_blocks(sequence, keep=0)
        del self._tables[sequence.id]

    def clear(self) -> None:
        while self._idle:
            self._evict()

    def block_table_of(self, sequence: Sequence) -> tuple[int, ...]:
        return tuple(self._tables[sequence.id].blocks)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence.id].blocks

    def _match(self, sequence: Sequence) -> BlockTable:
        """Return the cached blocks with which the sequence begins."""
        table = BlockTable()
        if not sequence.reuse_prefix:
            return table
        for index in range(sequence.num_reusable_tokens // self.pool.block_tokens):
            digest = sequence.block_hash(index, self.pool.block_tokens)
            if digest not in self._block_by_hash:
                break
            table.hashes.append(digest)
            table.blocks.append(self._block_by_hash[digest])
        return table

    def _num_skipped(self, sequence: Sequence, blocks: list[int]) -> int:
        """Return how many of these matching blocks the sequence can skip."""
        if not sequence.scoring:
            return len(blocks)
        return sequence.scoring.num_reusable_blocks(
            list(map(self._scores.get, blocks)), self.pool.block_tokens
        )

    def _skip(self, sequence: Sequence, table: BlockTable, count: int) -> None:
        """Cut the table to what the sequence can skip of its first `count` blocks."""
        if sequence.scoring:
            scores = list(map(self._scores.get, table.blocks[:count]))
            count = sequence.scoring.borrow(scores, self.pool.block_tokens)
        del table.hashes[count:], table.blocks[count:]

    def _has_room(self, sequence: Sequence, table: BlockTable) -> bool:
        num_held_by_others = sum(block in self._holders for block in table.blocks)
        return self.pool.blocks_for(sequence.num_tokens) - num_held_by_others <= self.pool.num_available

    def _hold(self, sequence: Sequence, table: BlockTable) -> int:
        """Give the sequence the cached blocks of `table`, and new ones. Return how many tokens are cached."""
        for block in table.blocks:
            self._idle.pop(block, None)
            self._holders.setdefault(block, []).append(sequence.id)
            self.pool.mark(block, self._holders[block])
        self._tables[sequence.id] = table
        self.reserve(sequence)
        return len(table.hashes) * self.pool.block_tokens

    def _register(self, digest: bytes, block: int) -> None:
        if digest not in self._block_by_hash:
            self._block_by_hash[digest], self._hash_by_block[block] = block, digest

    def _free_blocks(self, sequence: Sequence, keep: int) -> None:
        blocks = self._tables[sequence.id].blocks
        while len(blocks) > keep:  # from the end, so that a tail is evicted before the prefix it needs
            block = blocks.pop()
            self._holders[block].remove(sequence.id)
            if self._holders[block]:
                self.pool.mark(block, self._holders[block])
                continue
            del self._holders[block]
            if block in self._hash_by_block:
                self._idle[block] = None
                self.pool.mark(block, [])
            else:
                self.pool.free(block)

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        self._forget(block)
        self.pool.free(block)

    def _forget(self, block: int) -> None:
        if (digest := self._hash_by_block.pop(block, None)) is not None:
            del self._block_by_hash[digest]
            self._scores.pop(block, None)
