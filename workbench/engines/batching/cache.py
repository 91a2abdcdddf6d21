"""The scheduler's view of KV memory."""

from typing import Protocol

from workbench.engines.batching.blocks import BlockPool
from workbench.engines.batching.sequence import Sequence


class KVCache(Protocol):
    """Bookkeeping only: the runner holds the tensors. Idle prefixes give way to any sequence."""

    pool: BlockPool
    can_reject_draft: bool

    def admit(self, sequence: Sequence) -> int | None:
        """Make room for all known tokens. Returns how many are computed already, or None if there is no
        room. A token whose logits are needed never counts as computed."""

    def reserve(self, sequence: Sequence) -> bool:
        """Make room for the tokens that an admitted sequence has gained, and for its draft."""

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """The step being planned computes the sequence this far; others may build on that."""

    def trim(self, sequence: Sequence, num_tokens: int) -> int:
        """Keep at most `num_tokens` computed tokens. Returns how many were kept."""

    def reject_draft(self, sequence: Sequence) -> None:
        """After a step with a draft: what lies beyond the computed tokens was guessed wrong."""

    def release(self, sequence: Sequence, *, reusable: bool = True) -> None:
        """`reusable=False` says that what was committed cannot be trusted."""

    def clear(self) -> None:
        """Give up all idle prefixes."""

    def block_table_of(self, sequence: Sequence) -> tuple[int, ...]:
        """Where the runner keeps the sequence: its blocks, or its slot."""

    def blocks_of(self, sequence: Sequence) -> list[int]:
        """Its share of the pool, in order."""
