"""The batching engine runs a generating model, of any library, through these types."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Protocol

from workbench.engines.batching.cache import KVCache, States
from workbench.engines.batching.interface import ModelRunner
from workbench.engines.batching.sequence import Sequence
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import Failure
from workbench.types.events import Captured
from workbench.types.internals import Adapter


@dataclass(eq=False, slots=True)  # a frozen one takes several times as long to make, at each token
class Chunk:
    """A Chunk is one sequence's share of a step: its tokens from `start` up to `end` are computed."""

    sequence: Sequence
    start: int
    end: int
    block_table: tuple[int, ...]
    logit_positions: range  # at each, the next token is scored if it is known, and sampled if not
    allowed_tokens: bytes | None = None  # a bit for each token id, the lowest bit first
    window_table: tuple[int, ...] = ()  # for layers with a window, if they have pages of their own
    states: States | None = None  # of the recurrent layers
    captured: tuple[Captured, ...] = ()  # the runner adds these

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def num_draft_tokens(self) -> int:
        return len(self.sequence.draft)

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.start : self.end] + self.sequence.draft

    @property
    def samples(self) -> bool:
        """Return whether the chunk reaches the end of the known tokens, so that a new one is sampled."""
        return bool(self.logit_positions) and self.logit_positions.stop >= len(self.sequence.token_ids)

    @property
    def draws(self) -> list["Chunk"]:
        """Return a chunk for each sampled row, as if the draft tokens before that row had been accepted."""
        draws = [self] if self.samples else []
        for draft_token in self.sequence.draft:
            sequence = copy(draws[-1].sequence)
            sequence.token_ids = [*sequence.token_ids, draft_token]
            draws.append(replace(self, sequence=sequence))
        return draws

    @property
    def scored_ids(self) -> list[int]:
        """Return the known tokens that this chunk's logits score."""
        return self.sequence.token_ids[self.logit_positions.start + 1 : self.logit_positions.stop + 1]

    @property
    def bidirectional_spans(self) -> list[range]:
        """Return the spans of image tokens that attend in both directions. The chunk's end splits none."""
        bidirectional_spans = self.sequence.mm_inputs.bidirectional_spans if self.sequence.mm_inputs else ()
        return [span for span in bidirectional_spans if self.start < span.stop <= self.end]

    @property
    def is_decode(self) -> bool:
        return self.start == len(self.sequence.token_ids) - 1 >= self.sequence.num_prompt_tokens


@dataclass(slots=True)
class Sampled:
    """Sampled holds one sampled or scored token, with any log-probabilities that were requested."""

    token_id: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = field(default_factory=list)


Outcome = list[Sampled] | Failure


class Proposer(Protocol):
    """A Proposer gives a sequence's draft tokens, for speculative decoding."""

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """Return at most `limit` draft tokens."""

    def learn(self, num_drafted: int, num_accepted: int) -> None:
        """Take note of how a draft fared."""


class Runner(ModelRunner[Chunk, list[Sampled]]):
    """A Runner runs a model that generates. It owns positions, embeddings and sampling.

    A chunk's result holds its scored tokens, then its new ones.
    """

    runner_type: ClassVar[Literal["generate"]] = "generate"

    tokenizer: Tokenizer
    cache: KVCache

    is_serial: bool = False
    """The model must see a request as `generate` shows it: a whole prompt, and then one token at a time."""

    recompute_beyond: int | None = None
    """Past this length the model encodes every position differently, so that earlier KV is invalid."""

    proposer: Proposer | None = None
    """It serves all sequences, if the runner has a draft model."""

    def load_adapter(self, adapter: Adapter) -> object:
        """Return a LoRA as a sequence is to carry it. Any thread may call it, if `info` has internals."""
        raise NotImplementedError
