"""What the batching engine needs of a model library."""

from dataclasses import dataclass, field
from typing import Protocol

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.sequence import Sequence
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import Failure
from workbench.types.records import EngineInfo


@dataclass(frozen=True, eq=False)
class Chunk:
    """One sequence's share of a step: compute its tokens from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    location: tuple[int, ...]
    logit_positions: range  # the next token is sampled at the last one; empty in mid-prompt
    allowed_tokens: bytes | None = None  # a bit for each token id, the lowest bit first

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.start : self.end]

    @property
    def is_decode(self) -> bool:
        return self.start == self.sequence.num_tokens - 1 and self.sequence.num_output_tokens > 0


@dataclass(frozen=True)
class Sampled:
    token_id: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = field(default_factory=list)


Outcome = list[Sampled] | Failure


class Runner(Protocol):
    """Made, run and closed on one thread. It owns positions, embeddings and sampling."""

    info: EngineInfo
    tokenizer: Tokenizer
    cache: KVCache

    recompute_beyond: int | None
    """A length past which the model encodes every position differently, so that earlier KV is void."""

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        """Each chunk's new tokens, or why that one alone failed. If it raises, each starts anew alone."""

    def close(self) -> None:
        """Free the weights and the KV memory."""
