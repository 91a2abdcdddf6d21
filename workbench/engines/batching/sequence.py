"""A Sequence is the scheduler's view of a generation request."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any

from workbench.engines.batching.multimodal import MultiModalInputs
from workbench.engines.batching.prompt_scores import PromptScores
from workbench.types.events import Captured
from workbench.types.generation import TokenRules
from workbench.types.internals import Capture, SteeringVector
from workbench.types.options import Sampling


@dataclass
class CaptureState:
    """A CaptureState says how far a sequence's capture has come."""

    asked: Capture
    start: int
    next_position: int
    keys: dict[int, Any] = field(default_factory=dict)  # so far, of each layer whose pattern is wanted
    recalled: list[Captured] = field(default_factory=list)  # from the cache, and not yet sent


@dataclass(eq=False, kw_only=True)
class Sequence:
    """A Sequence holds a request's tokens, and counts how many of them have their KV computed."""

    id: str
    number: int  # order of arrival
    token_ids: list[int]  # the prompt, then the reply so far
    sampling: Sampling = field(default_factory=Sampling)
    rules: TokenRules | None = None
    end_ids: frozenset[int] = frozenset()  # which the rules hold back while the reply is too short
    priority: int = 0
    reuse_prefix: bool = True
    cache_keys: list[tuple[int, bytes]] = field(default_factory=list)
    """These name what else the KV depends on, each from a position on: an image, a steering, an adapter."""

    block_hashes: list[bytes] = field(default_factory=list)
    """The hashes of its leading blocks are kept, since a waiting sequence is matched at every step."""

    mm_inputs: MultiModalInputs | None = None

    capture: CaptureState | None = None
    steering: tuple[SteeringVector, ...] = ()  # each has its start
    adapter: Any = None  # as the runner has loaded it
    logprob_temperature: float = 1

    allowed_tokens: bytes | None = None  # for the next one, by its grammar
    score_from: int | None = None  # the first token of the prompt whose log-probability is wanted
    scoring: PromptScores | None = field(init=False, default=None)  # until the prompt is scored

    draft: list[int] = field(default_factory=list)  # draft tokens of the current step

    num_prompt_tokens: int = field(init=False)
    num_context_tokens: int = field(init=False)  # the prompt's, without a continuation that is scored
    num_computed_tokens: int = 0
    num_cached_tokens: int = 0  # of the prompt, at its first admission
    num_preemptions: int = 0

    def __post_init__(self) -> None:
        self.num_prompt_tokens = self.num_context_tokens = len(self.token_ids)
        if self.score_from is not None and self.score_from > 1:
            self.num_context_tokens = self.score_from
        if self.score_from is not None:
            self.scoring = PromptScores(self.token_ids, self.score_from, self.sampling.num_alternatives or 0)

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def num_reusable_tokens(self) -> int:
        """Return how many tokens may come from a cache: neither the last, nor any still to be captured."""
        last = len(self.token_ids) - 1
        return min(last, self.capture.next_position) if self.capture else last

    @property
    def has_interventions(self) -> bool:
        return bool(self.capture or self.steering or self.adapter)

    @property
    def num_reserved_tokens(self) -> int:
        return len(self.token_ids) + len(self.draft)

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.num_prompt_tokens

    @property
    def first_logit_position(self) -> int:
        """Return the first position whose logits are needed, unless the cache has the scores they give."""
        return (self.scoring.next_position if self.scoring else self.num_tokens) - 1

    @property
    def is_reading_prompt(self) -> bool:
        return self.num_computed_tokens < self.num_prompt_tokens

    @property
    def is_background(self) -> bool:
        return self.priority < 0

    @property
    def rank(self) -> tuple[int, int]:
        """Return the sort key. The lowest is served first and preempted last."""
        return -self.priority, self.number

    def add_cache_key(self, key: tuple[int, bytes]) -> None:
        self.cache_keys.append(key)
        self.block_hashes = []

    def block_hash(self, index: int, block_tokens: int) -> bytes:
        """Hash a whole block. Hashes are chained, since a token's KV depends on all before it."""
        while len(self.block_hashes) <= index:
            start = len(self.block_hashes) * block_tokens
            keys = [key for key in self.cache_keys if start <= key[0] < start + block_tokens]
            parent = self.block_hashes[-1] if start else bytes(32)
            tokens = array("q", self.token_ids[start : start + block_tokens]).tobytes()
            self.block_hashes.append(hashlib.sha256(parent + tokens + repr(keys).encode()).digest())
        return self.block_hashes[index]

    def chunk_end(self, start: int, budget: int) -> int:
        """Return where a chunk from `start` ends. An image that attends in both directions stays whole."""
        end = min(self.num_reserved_tokens, start + budget)
        spans = self.mm_inputs.bidirectional_spans if self.mm_inputs else ()
        return next((span.stop for span in spans if span.start < end < span.stop), end)
